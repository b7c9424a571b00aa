"""Real checkpoints in fp32, padded, against the stock model. `pytest -rP` shows the measured errors."""

import pytest
import torch
import transformers

from inference import from_pretrained, init_inference

from .. import tiny
from ..conftest import select_backend

TEXTS = ["Hello", "The capital of France is", "In a shocking finding, scientists discovered a herd of unicorns"]
CHECKPOINTS = {
    "openai-community/gpt2": transformers.AutoModelForCausalLM,
    "HuggingFaceTB/SmolLM2-135M-Instruct": transformers.AutoModelForCausalLM,
    "google-bert/bert-base-uncased": transformers.AutoModelForMaskedLM,
}


@torch.no_grad()
def results(model, tokenizer):
    """Return the logits and last hidden states at the unpadded positions, and the greedy tokens."""
    batch = tokenizer(TEXTS, padding=True, padding_side="right", return_tensors="pt")
    output, real = model(**batch, output_hidden_states=True), batch.attention_mask.bool()
    tokens = output.logits[real].argmax(-1)
    if model.can_generate():
        prompts = tokenizer(TEXTS, padding=True, padding_side="left", return_tensors="pt")
        tokens = model.generate(**prompts, max_new_tokens=8, do_sample=False, pad_token_id=tokenizer.pad_token_id)
    return output.logits[real], output.hidden_states[-1][real], tokens


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * ("Smol" not in name)) for name in CHECKPOINTS]
)
def test_fp32_matches_stock(name, monkeypatch):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    expected = None
    for backend in "native", "torch":
        select_backend(backend, monkeypatch)
        model = CHECKPOINTS[name].from_pretrained(name, dtype=torch.float32, attn_implementation="eager")
        expected = expected or results(model, tokenizer)
        logits, hidden, tokens = results(init_inference(model), tokenizer)
        errors = tiny.relative_error(logits, expected[0]), tiny.relative_error(hidden, expected[1])
        print(f"{name}, {backend}: logits {errors[0]:.1e}, hidden states {errors[1]:.1e}")
        assert max(errors) < 1e-4
        assert torch.equal(tokens, expected[2])


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["fp16", "bf16", "int8"])
@pytest.mark.parametrize("name", [*CHECKPOINTS, "EleutherAI/gpt-neo-125m"])
def test_narrow_formats_pass_the_self_check_and_come_back_from_a_folder(name, dtype, tmp_path):
    engine, tokens = from_pretrained(name, dtype=dtype), torch.arange(5, 25)[None]
    assert engine.inference_config.self_check and dtype in repr(engine)
    engine.save_packed(tmp_path)
    assert torch.equal(from_pretrained(tmp_path)(tokens).logits, engine(tokens).logits)
