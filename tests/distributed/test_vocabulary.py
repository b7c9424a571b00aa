"""The token embedding and the LM head, split by vocabulary."""

import pytest
import torch

from inference import from_pretrained, init_inference
from inference.hf.conversion.origin import Origin

from .. import tiny
from ..families.backends import MAIN, TOLERANCE

BEST = MAIN[0]


def through_the_modules(rank, device, family, dtype):
    stock, engine = tiny.model(family), init_inference(tiny.model(family), mp_size=3, dtype=dtype)
    ids, x = torch.arange(tiny.VOCABULARY).flip(0).view(1, -1), torch.randn(2, 3, stock.config.hidden_size)

    def results(model):
        table, head = model.get_input_embeddings(), model.get_output_embeddings()
        bias = torch.arange(tiny.VOCABULARY) / 100
        logits_from_embeddings = model(inputs_embeds=table(ids[:, ::9])).logits
        return (
            table(ids),
            table.weight + 0,
            head(x),
            torch.nn.functional.linear(x, head.weight, bias),
            logits_from_embeddings,
        )

    errors = [tiny.relative_error(*pair) for pair in zip(results(engine), results(stock), strict=True)]
    return max(errors), engine._runner.model.head.outputs, engine._runner.model.embed_tokens.outputs


@pytest.mark.parametrize(
    ("family", "dtype", "backend"), [("gpt2", "fp32", BEST), ("phi", "fp32", "torch"), ("phi", "int8", BEST)]
)
def test_the_stock_modules_see_the_whole_vocabulary(family, dtype, backend, ranks):
    errors, heads, tables = zip(*ranks(3).run(through_the_modules, family, dtype, backend=backend), strict=True)
    assert max(errors) < TOLERANCE[dtype]
    assert heads == tables and sum(heads) == tiny.VOCABULARY and max(heads) - min(heads) <= 1


def misused(rank, device):
    engine, ids = init_inference(tiny.model("gpt2"), mp_size=2), torch.tensor([[3, 4]])
    if not rank:
        with pytest.raises(RuntimeError, match="only its shard"):
            engine.state_dict()
    with pytest.raises(ValueError, match="not given the same input of the embedding"):
        engine.get_input_embeddings()(ids + rank)
    with pytest.raises(ValueError, match="failed on ranks" if rank else "tokens in its vocabulary"):
        engine.get_input_embeddings()(ids if rank else ids + tiny.VOCABULARY)
    hidden = engine.transformer(ids)[0][0]
    with pytest.raises(ValueError, match="not given the same input of the LM head"):
        engine.lm_head(hidden[rank])
    rounded = engine.lm_head(hidden.bfloat16().float() if rank else hidden)
    assert tiny.relative_error(rounded, engine.lm_head(hidden)) < TOLERANCE["bf16"]
    with pytest.raises(ValueError, match="mp_size=2 is more than the 1 tokens"):
        init_inference(tiny.model("gpt2", vocab_size=1), mp_size=2, self_check=False)
    return engine(ids).logits.shape


def test_misuse_is_an_error_and_the_next_call_works(ranks):
    assert ranks(2).run(misused) == [(1, 2, tiny.VOCABULARY)] * 2


def rows_read(rank, device, folder, runs_stock):
    """Load on this rank, and return the fraction of values that it read from each matrix that is split by rows."""
    touched, read = {}, Origin.read

    def recording_read(origin, values):
        for name, weight in origin.model.named_parameters():
            start = (values.data_ptr() - weight.data_ptr()) // 4
            if 0 <= start < weight.numel() and any(part in name for part in ("embed", "lm_head", "q_proj", "up_proj")):
                touched.setdefault(name, torch.zeros(weight.numel()))[start : start + values.numel()] = 1
        return read(origin, values)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Origin, "read", recording_read)
        from_pretrained(folder, mp_size=2, dtype="int8", calibrate=runs_stock, self_check=runs_stock)
    return [mask.mean().item() for mask in touched.values()]


@pytest.mark.parametrize("runs_stock", [False, True])
def test_a_rank_reads_only_its_own_rows(runs_stock, ranks, tmp_path):
    """Rank 0 is the exception when it runs the stock model for the self-check and calibration."""
    tiny.model("llama", tie_word_embeddings=False).save_pretrained(tmp_path)
    first, second = ranks(2).run(rows_read, tmp_path, runs_stock)
    assert len(second) >= 4 and all(0.48 < share < 0.52 for share in second)
    assert max(first) == 1 if runs_stock else all(0.48 < share < 0.52 for share in first)
