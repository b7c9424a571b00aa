"""Every decoder family in the engine and in the server, on prompts that pass its windows, pages and chunks."""

import copy

import pytest
import torch

from inference import from_pretrained, init_inference

from .. import tiny
from ..cases import cases
from ..engine.running import run_alone
from ..engine.test_schedules import check_schedule
from ..serve import running
from .variants import CHANGED

# Phi-3's variant changes its RoPE frequencies on the way, and the others have a table of 64 positions here.
ROTARY = [family for family in tiny.DECODERS if family not in ("phi3", "gpt2", "gpt_neo", "gptj", "gpt_bigcode", "opt")]
each_family = pytest.mark.parametrize(("family",), cases(ROTARY, quick=lambda family: family == "qwen3_next"))


def options_of(family):
    return CHANGED[family] | {"max_position_embeddings": 1024, "eos_token_id": None}


@each_family
def test_long_prompts_match_stock_with_padding_beams_drafts_and_a_reused_prefix(family):
    stock = tiny.model(family, **options_of(family))
    engine = init_inference(copy.deepcopy(stock))
    engine._runner.chunk_size = 64
    batch = tiny.padded([3, 150], "left") | {"max_new_tokens": 6}
    long_prompt = batch["input_ids"][1:]
    assert tiny.relative_error(engine(long_prompt).logits, stock(long_prompt).logits) < 1e-4
    for options in {}, {"num_beams": 3}:
        assert torch.equal(engine.generate(**batch, **options), stock.generate(**batch, **options))

    repeated = torch.cat([long_prompt, long_prompt[:, :20]], 1)  # Its start is cached, and its end suggests a draft.
    expected = stock.generate(repeated, max_new_tokens=6)
    assert torch.equal(engine.generate(repeated, max_new_tokens=6, prompt_lookup_num_tokens=4), expected)
    assert run_alone(engine._runner, repeated[0].tolist(), 6)[0] == expected[0].tolist()
    check_schedule(engine._runner, seed=0, exact=False)


@each_family
def test_the_server_gives_the_text_of_a_packed_folder(family, tmp_path):
    options = options_of(family) | (
        {"vocab_size_per_layer_input": running.VOCABULARY} if family == "gemma4_text" else {}
    )
    running.save(tmp_path / "stock", running.decoder(family, **options).bfloat16())
    from_pretrained(tmp_path / "stock", dtype="int4").save_packed(tmp_path / "packed")
    running.tokenizer().save_pretrained(tmp_path / "packed")
    prompt = "A prompt that is longer than a page. " * 3
    with running.serving(tmp_path / "packed") as clients:
        text = clients.complete(prompt, max_tokens=8).choices[0].text
    assert text == running.stock_text(from_pretrained(tmp_path / "packed"), prompt, 8)
