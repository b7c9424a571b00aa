"""All ranks generate the same tokens, and ranks that were given different work raise an error."""

import copy
import io
from contextlib import redirect_stdout
from unittest import mock

import pytest
import torch
import transformers

from inference import from_pretrained, init_inference
from inference.cli import main
from inference.runtime.plan import submit_python

from .. import tiny
from ..cli import saved
from ..hf.compare import CACHE, cache_of
from ..hf.test_generate import Collector, in_loop

REQUESTS = {
    "our-loop": ("ours", {}),
    "our-loop-with-logits": ("ours", {"typical_p": 0.9}),
    "our-beams": ("ours", {"num_beams": 3, "num_return_sequences": 2}),
    "stock-loop": ("stock", {}),
    "beams": ("stock", {"num_beams": 3, "num_return_sequences": 2}),
    "prompt-lookup": ("stock", {"prompt_lookup_num_tokens": 2}),
    "assistant": ("stock", {"assistant_model": "gpt2"}),
}


def sample(rank, device, size, loop, request):
    engine = init_inference(tiny.model("llama"), mp_size=size)
    if "assistant_model" in request:
        request["assistant_model"] = tiny.model(request["assistant_model"])
    torch.manual_seed(rank)
    before = torch.get_rng_state()
    with in_loop(loop, engine.module):
        tokens = engine.generate(**tiny.padded([6], "left"), do_sample=True, max_new_tokens=12, **request)
    assert torch.equal(torch.get_rng_state(), before) == (rank > 0)
    return tokens.tolist()


@pytest.mark.parametrize("name", REQUESTS)
def test_ranks_seeded_differently_sample_what_the_first_would_alone(name, ranks):
    [alone] = ranks(1).run(sample, 1, *REQUESTS[name])
    assert ranks(2).run(sample, 2, *REQUESTS[name]) == [alone, alone]


def with_other_logits(rank, device, request):
    engine = init_inference(tiny.model("llama"), mp_size=2)
    if rank:
        engine._runner.model.scale_logits.forward = lambda logits, *_: submit_python(logits.neg_)
    return engine.generate(**tiny.padded([6], "left"), max_new_tokens=6, **request).tolist()


@pytest.mark.parametrize("options", [{}, {"num_beams": 2}], ids=["greedy", "beams"])
def test_the_first_ranks_logits_decide(options, ranks):
    expected = tiny.model("llama").generate(**tiny.padded([6], "left"), max_new_tokens=6, **options).tolist()
    assert ranks(2).run(with_other_logits, options) == [expected, expected]


class StopAtNine(transformers.StoppingCriteria):
    def __call__(self, input_ids, scores, **kwargs):
        return torch.full((len(input_ids),), input_ids.shape[1] >= 9)


def stopped_by_one(rank, device, loop):
    engine = init_inference(tiny.model("llama"), mp_size=2)
    ids = tiny.padded([6], "left")["input_ids"]
    criteria = transformers.StoppingCriteriaList([StopAtNine()] if rank else [])
    with in_loop(loop, engine.module):
        stopped = engine.generate(ids, None, None, criteria, min_new_tokens=9, max_new_tokens=9)
    # One rank's clock has run out before the first token.
    with pytest.MonkeyPatch.context() as patch, in_loop(loop, engine.module):
        patch.setattr(transformers.MaxTimeCriteria, "__call__", lambda self, ids, *_, **__: torch.tensor([rank == 1]))
        late = engine.generate(ids, max_time=100.0, min_new_tokens=9, max_new_tokens=9)
    return stopped.shape[1], late.shape[1]


@pytest.mark.parametrize("loop", ["ours", "stock"])
def test_one_ranks_reason_to_stop_stops_all(loop, ranks):
    assert ranks(2).run(stopped_by_one, loop) == [(9, 7)] * 2


def disagree(rank, device):
    with pytest.raises(ValueError, match=r"same model and dtype: ranks \[1\] differ"):
        init_inference(tiny.model("gpt2"), mp_size=2, dtype=["fp32", "int8"][rank])
    model = tiny.model("gpt2")
    model.transformer.wte.weight += rank
    with pytest.raises(ValueError, match="same model"):
        init_inference(model, mp_size=2)

    engine, batch = init_inference(tiny.model("gpt2"), mp_size=2), tiny.padded([6], "left")
    for ids in batch["input_ids"] - rank, batch["input_ids"][:, rank:]:
        with pytest.raises(ValueError, match="same input"):
            engine(ids)
        with pytest.raises(ValueError, match="same input"):
            engine.generate(ids, max_new_tokens=2)
    with pytest.raises(ValueError, match="same arguments to generate"):
        engine.generate(**batch, max_new_tokens=2 + rank)
    with pytest.raises(ValueError, match="same inputs_embeds"):
        engine(inputs_embeds=torch.full((1, 6, 48), 1.0 + rank))
    with pytest.raises(ValueError, match="same attention_mask"):
        engine(batch["input_ids"], attention_mask=torch.ones(1, 1, 6, 6).bool().tril(rank))
    prompts = [batch["input_ids"][:, :3] - shift for shift in (0, 1)]
    returned = {"max_new_tokens": 1, "return_dict_in_generate": True}
    for fill in engine, lambda ids: engine.generate(ids, **returned):
        caches = [cache_of(fill(ids)) for ids in prompts]
        with pytest.raises(ValueError, match="same cache"):
            engine(batch["input_ids"][:, 3:], **{CACHE: caches[rank]})
        with pytest.raises(ValueError, match="same cache"):
            engine.generate(**batch, max_new_tokens=2, **{CACHE: caches[rank]})
        continued = engine(batch["input_ids"][:, 3:], **{CACHE: copy.deepcopy(caches[0])}).logits
        assert tiny.relative_error(continued, engine(**batch).logits[:, 3:]) < 1e-5
    with pytest.raises(RuntimeError, match="shard"):
        engine.module.state_dict()
    return tiny.relative_error(engine(**batch).logits, tiny.model("gpt2")(**batch).logits)


def test_different_work_is_an_error_on_every_rank_and_the_engine_goes_on(ranks):
    assert max(ranks(2).run(disagree)) < 1e-5


def assisted(rank, device):
    model, draft = (init_inference(tiny.model(family), mp_size=2).module for family in ("llama", "gpt2"))
    return model.generate(**tiny.padded([6], "left"), max_new_tokens=8, assistant_model=draft).tolist()


def test_a_sharded_assistant_model_changes_no_token(ranks):
    expected = tiny.model("llama").generate(**tiny.padded([6], "left"), max_new_tokens=8).tolist()
    assert ranks(2).run(assisted) == [expected] * 2


def with_a_named_draft_model(rank, device, folder):
    engine = from_pretrained(folder, mp_size=2, draft_model=folder)
    engine._runner.draft_costs._row_cost, engine._runner.draft_costs.pass_cost = 0.02, lambda rows: 0.02
    tokens = engine.generate(torch.tensor([[5, 6, 7]]), max_new_tokens=30).tolist()
    return tokens, engine._runner.draft_model.runner.ranks.size, engine._runner.decode_steps < 25


def test_a_named_draft_model_is_sharded_too(ranks, tmp_path):
    (stock := tiny.model("llama", eos_token_id=None)).save_pretrained(tmp_path)
    expected = stock.generate(torch.tensor([[5, 6, 7]]), max_new_tokens=30).tolist()
    assert ranks(2).run(with_a_named_draft_model, tmp_path) == [(expected, 2, True)] * 2


def on_the_scheduler(rank, device):
    stock = tiny.model("llama", eos_token_id=None)
    engine, assistant = (init_inference(tiny.model("llama", eos_token_id=None), mp_size=2) for _ in range(2))
    engine._runner.chunk_size, engine._runner.draft_costs.pass_cost = 16, lambda rows: 0.05
    batch, prompts = tiny.padded([4, 30], "left") | {"max_new_tokens": 8}, [[5, 6, 7] * 6, [5, 6, 7] * 7, [9]]
    assert torch.equal(engine.generate(**batch, streamer=None if rank else Collector()), stock.generate(**batch))
    for prompt, result in zip(prompts, engine.generate_batch(prompts, max_new_tokens=20).values(), strict=True):
        expected = stock.generate(torch.tensor([prompt]), max_new_tokens=20)
        assert prompt + result.generated_tokens == expected[0].tolist()
        assert torch.equal(
            engine.generate(torch.tensor([prompt]), max_new_tokens=20, assistant_model=assistant), expected
        )


def test_chunks_drafts_and_reused_prefixes_keep_the_ranks_in_step(ranks):
    ranks(2).run(on_the_scheduler)


def chat(rank, device, folder):
    with mock.patch("sys.stdin", io.StringIO("" if rank else "Hi\n")), redirect_stdout(io.StringIO()) as out:
        return main(["chat", "--model", str(folder), "--max-new-tokens", "6"]), out.getvalue()


def test_the_first_rank_reads_and_writes_a_chat(ranks, tmp_path):
    folder = saved.save(tmp_path, "llama", chat_template=saved.CHAT_TEMPLATE)
    assert ranks(2).run(chat, folder) == [(0, saved.stock_text(folder, "Q:Hi A:", 6) + "\n"), (0, "")]
