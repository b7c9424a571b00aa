"""Every family against stock transformers."""

import copy
from unittest import mock

import pytest
import torch
import transformers

from inference import families, init_inference
from inference.families import multimodal

from .. import tiny
from ..cases import cases
from ..hf.test_generate import in_loop
from ..multimodal.models import TEXT_MODELS
from ..speech import models as speech
from ..tasks.models import MODELS
from .backends import MAIN, TOLERANCE, on_main_backends, on_torch
from .variants import CHANGED, OTHERS, every_expert, longrope

NEW_TOKENS = {"max_new_tokens": 8, "min_new_tokens": 8}
WITH_OPS_OF_THEIR_OWN = {"bloom", "deberta-v2", "deepseek_v3", "gemma2", "gemma4_text", "gpt_oss", "lfm3", "mpnet"}
WITH_OPS_OF_THEIR_OWN |= {"granitemoehybrid", "ministral3", "qwen3_5_text"}
# The head is more than one matrix, or the RoPE frequencies change during generation.
ONLY_STOCK_LOOP = {"bert-decoder", "electra-decoder", "roberta-decoder", "llama-longrope"}
ONLY_STOCK_LOOP |= {f"phi3-switch-{when}" for when in ("in-prompt", "after-prompt", "on-the-way")}


def check_scoring(stock, engine, device, tolerance, sides=("right", "left")):
    for side in sides:
        batch = tiny.padded([2, 5, 9], side, device)
        real = batch["attention_mask"].bool()
        # Only real tokens are compared, so the pass stays on the kernels even where padding sees no key.
        with mock.patch("inference.hf.patching.masked_rows.averages_masked_rows", return_value=False):
            logits = engine(**batch).logits
        assert logits.isfinite().all()
        assert tiny.relative_error(logits[real], stock(**batch).logits[real]) < tolerance


def check_generation(stock, engine, device, loops=("ours", "stock")):
    """Compare the generated tokens with stock's, and the logits too, since a tiny model often repeats one token."""
    request = tiny.padded([2, 5, 9], "left", device) | NEW_TOKENS
    details = {"return_dict_in_generate": True, "output_logits": True}
    cached = stock.config.model_type != "phi3"  # Before 5.20, stock Phi-3 loses its context when it rebuilds a cache.
    expected = stock.generate(**request, **details, use_cache=cached)
    for loop in loops:
        with in_loop(loop, engine.module):
            tokens, actual = engine.generate(**request), engine.generate(**request, **details)
        assert torch.equal(tokens, expected.sequences)
        assert tiny.relative_error(torch.stack(actual.logits), torch.stack(expected.logits)) < TOLERANCE["fp32"]


def test_the_tables_cover_every_family():
    others = {model.config_class.model_type for model, _ in (MODELS | speech.MODELS).values()}
    others |= {*TEXT_MODELS, *multimodal.MODEL_TYPES}
    assert set(families.FAMILIES) - others == set(tiny.CONFIGS) == set(CHANGED)


def is_quick_case(family, dtype, backend):
    """Return whether a case is among the quick tests. Few are, as a format's kernels are the same in every family."""
    if family in ("gpt2", "llama", "bert", "olmoe"):
        return True
    if backend == "emulated":  # It is slow, so these stand for the families that share their ops.
        return dtype == "fp32" and family in WITH_OPS_OF_THEIR_OWN
    return dtype == "fp32" or (dtype, backend) == ("int8", MAIN[0])


@pytest.mark.parametrize(
    ("family", "dtype", "device"), cases(CHANGED, TOLERANCE, MAIN, quick=is_quick_case), indirect=["device"]
)
def test_every_dtype_scores_and_generates(family, dtype, device):
    options = CHANGED[family] | (every_expert(family) if dtype != "fp32" else {})
    stock, engine = tiny.pair(family, device, dtype=dtype, **options)
    check_scoring(stock, engine, device, TOLERANCE[dtype], sides=["right"])
    if family in tiny.ENCODERS:
        return
    prompts = tiny.padded([2, 5, 9], "left", device)
    tokens = engine.generate(**prompts, **NEW_TOKENS)
    if dtype == "fp32":
        assert torch.equal(tokens, stock.generate(**prompts, **NEW_TOKENS))
        return
    # Rounding can change which of two close logits wins, so check each token against stock's logits for its prefix.
    mask = torch.nn.functional.pad(prompts["attention_mask"], (0, 8), value=1)
    logits = stock(tokens, attention_mask=mask, position_ids=(mask.cumsum(1) - 1).clamp(min=0)).logits[:, 8:-1]
    spread = logits.square().mean().sqrt()
    logits[..., stock.config.eos_token_id] = -torch.inf
    shortfall = logits.amax(2) - logits.gather(2, tokens[:, 9:, None])[..., 0]
    assert shortfall.max() < 3 * TOLERANCE[dtype] * spread


@on_torch
@pytest.mark.parametrize("changed", [False, True], ids=["defaults", "changed"])
@pytest.mark.parametrize("family", tiny.CONFIGS)
def test_both_padding_sides_and_both_generate_loops_match_stock(family, changed, device):
    stock, engine = tiny.pair(family, device, **(CHANGED[family] if changed else {}))
    check_scoring(stock, engine, device, TOLERANCE["fp32"])
    if family in tiny.DECODERS:
        check_generation(stock, engine, device)


@on_torch
@pytest.mark.parametrize("name", OTHERS)
def test_other_config_options_match_stock(name, device):
    family, options = OTHERS[name]
    stock, engine = tiny.pair(family, device, transformers.AutoModelForCausalLM, **options)
    check_scoring(stock, engine, device, TOLERANCE["fp32"])
    check_generation(stock, engine, device, ["stock"] if name in ONLY_STOCK_LOOP else ["ours", "stock"])


@on_main_backends
def test_a_zero_embedding_as_the_first_token_stays_zero_in_int8(device):
    """The first norm would amplify any rounding error in the zero row to full size."""
    stock = tiny.model("llama").to(device)
    stock.model.embed_tokens.weight.add_(0.1)[0] = 0
    tokens, engine = torch.tensor([[0, 5, 6, 7]], device=device), init_inference(copy.deepcopy(stock), dtype="int8")
    logits = engine(tokens).logits
    assert not logits[:, 0].any() and tiny.relative_error(logits, stock(tokens).logits) < TOLERANCE["int8"]


@on_torch
def test_longrope_counts_the_padding_as_the_stock_model_does(device):
    stock, engine = tiny.pair("phi3", device, **longrope(8))
    batch = {name: rows[:2] for name, rows in tiny.padded([2, 5, 9], "right", device).items()}
    real = batch["attention_mask"].bool()
    assert tiny.relative_error(engine(**batch).logits[real], stock(**batch).logits[real]) < TOLERANCE["fp32"]


@on_torch
@pytest.mark.parametrize("family", CHANGED)
def test_the_weights_read_back_as_they_were(family, device):
    stock, engine = tiny.pair(family, device, **CHANGED[family])
    torch.testing.assert_close(engine.module.state_dict(), stock.state_dict(), rtol=0, atol=0)
