import copy
from statistics import median

import pytest
import torch
import transformers

from inference import init_inference
from inference.cli import accuracy
from inference.cli.arguments import parse

from .. import tiny


@pytest.mark.slow
def test_gpt_neo_matches_stock_beyond_its_window():
    name = "EleutherAI/gpt-neo-125m"
    stock = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).requires_grad_(False)
    engine = init_inference(copy.deepcopy(stock))
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    texts = [" ".join(f"On day {i} the ferry took {i * i % 97} people." for i in range(days)) for days in (34, 24)]
    batch = tokenizer(texts, return_tensors="pt", padding=True)
    longer, shorter = batch["attention_mask"].sum(1).tolist()
    assert longer > 300 and shorter < stock.config.window_size < shorter + 48

    real = batch["attention_mask"].bool()
    error = tiny.relative_error(engine(**batch).logits[real], stock(**batch).logits[real])
    print(f"{name}: {longer} tokens, relative error {error:.1e}")
    assert error < 1e-4
    request = {**batch, "max_new_tokens": 48, "min_new_tokens": 48, "pad_token_id": tokenizer.pad_token_id}
    assert torch.equal(engine.generate(**request), stock.generate(**request))


TEXTS = [
    "Tea?",
    "The ferry leaves at seven, unless the fog has not lifted.",
    "def area(radius): return math.pi * radius ** 2",
    "Les enfants jouent dans le jardin pendant que le soleil se couche.",
    "Shares fell 3.2% on Tuesday after the company cut its forecast for the third quarter.",
    " ".join(f"On day {i} the ferry took {i * i % 97} people." for i in range(32)),  # Past the window and the biases.
]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "aggregate"), [("sentence-transformers/all-mpnet-base-v2", min), ("answerdotai/ModernBERT-base", median)]
)
def test_encoders_match_stock_in_fp32_and_int8(name, aggregate):
    """ModernBERT is judged by its median text, as any rounding flips some of its near ties (docs/accuracy.md)."""
    stock = transformers.AutoModel.from_pretrained(name, dtype=torch.float32).requires_grad_(False)
    batch = transformers.AutoTokenizer.from_pretrained(name)(TEXTS, return_tensors="pt", padding=True)
    real, expected = batch["attention_mask"].bool(), stock(**batch)[0]
    assert real.shape[1] > 256
    exact, quantized = (
        init_inference(copy.deepcopy(stock), dtype=dtype, allow_linear=False) for dtype in ("fp32", "int8")
    )
    error, states = tiny.relative_error(exact(**batch)[0][real], expected[real]), quantized(**batch)[0]
    cosines = torch.cosine_similarity(*((hidden * real[..., None]).sum(1) for hidden in (states, expected)))
    by_token = torch.cosine_similarity(states[real], expected[real])
    print(f"{name}: fp32 error {error:.1e}; int8 cosine of texts {cosines.tolist()}, of tokens {by_token.mean():.5f}")
    assert error < 1e-4 and aggregate(cosines.tolist()) >= 0.999


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "int4", "int8"),
    [("HuggingFaceTB/SmolLM2-135M-Instruct", 0.12, 0.003), ("openai-community/gpt2", 0.06, 0.002)],
)
def test_calibrated_decoders_stay_within_their_kl_limits(name, int4, int8):
    """The KL divergence is measured on the built-in text, which calibration does not use."""
    options = ["--dtype", "int4", "int8", "--calibrate", "--kv-dtype", "int8", "--backends", "native"]
    rows = accuracy.measure(parse(["accuracy", "--model", name, *options]))["results"][1:]
    print(name, {row["dtype"]: row["kl"] for row in rows})
    assert rows[0]["kl"] < int4 and rows[1]["kl"] < int8
