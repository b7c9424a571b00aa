import copy

import pytest
import torch
import transformers

from inference import init_inference

from .. import tiny


@pytest.mark.slow
def test_gpt_neo_beyond_its_window():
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
