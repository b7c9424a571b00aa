"""SmolVLM-256M-Instruct on scikit-learn's two sample photographs."""

import pytest
import torch
import transformers
from PIL import Image
from sklearn.datasets import load_sample_images

from inference import from_pretrained

NAME = "HuggingFaceTB/SmolVLM-256M-Instruct"
pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def cases():
    """Return requests, each with stock's output in fp32."""
    processor = transformers.AutoProcessor.from_pretrained(NAME, padding_side="left")
    temple, flower = map(Image.fromarray, load_sample_images().images)

    def request(rows, **options):
        chats = [
            [{"role": "user", "content": [*({"type": "image"} for _ in images), {"type": "text", "text": text}]}]
            for images, text in rows
        ]
        texts = processor.apply_chat_template(chats, add_generation_prompt=True)
        return processor(text=texts, images=[row[0] for row in rows], padding=True, return_tensors="pt", **options)

    narrow = flower.crop((200, 0, 420, 427))
    requests = [
        request([([temple], "Describe this picture.")], size={"longest_edge": 1024}),
        request([([temple], "What colour is the roof?")], size={"longest_edge": 1024}),
        request([([flower], "What is this?"), ([narrow, temple], "How do these differ?")], do_image_splitting=False),
    ]
    stock = transformers.AutoModelForImageTextToText.from_pretrained(NAME, dtype=torch.float32)
    details = {"max_new_tokens": 32, "output_logits": True, "return_dict_in_generate": True}
    return [(inputs, stock.generate(**inputs, **details)) for inputs in requests]


def test_fp32_gives_stocks_tokens(cases):
    engine = from_pretrained(NAME, dtype="fp32")
    assert "vision_model is fused" in repr(engine)
    for inputs, expected in cases:
        before = engine._runner.decode_steps
        assert torch.equal(engine.generate(**inputs, max_new_tokens=32), expected.sequences)
        assert engine._runner.decode_steps > before


def test_int8_stays_close_to_stock_and_its_packed_folder_has_its_bits(cases, tmp_path):
    engine, divergences = from_pretrained(NAME, dtype="int8"), []
    for inputs, expected in cases:
        length, ids = inputs["input_ids"].shape[1], expected.sequences[:, :-1]
        mask = torch.nn.functional.pad(inputs["attention_mask"], (0, ids.shape[1] - length), value=1)
        positions = (mask.cumsum(1) - 1).clamp(min=0)
        logits = engine(**dict(inputs, input_ids=ids, attention_mask=mask, position_ids=positions)).logits
        ours, theirs = logits[:, length - 1 :].float().log_softmax(-1), torch.stack(expected.logits, 1).log_softmax(-1)
        is_answer = expected.sequences[:, length:] != engine.generation_config.pad_token_id
        divergences.append((theirs.exp() * (theirs - ours)).sum(-1)[is_answer])
    print(f"{NAME} in int8: mean KL {torch.cat(divergences).mean():.4f}")
    assert torch.cat(divergences).mean() < 0.02
    engine.save_packed(tmp_path)
    request = dict(cases[2][0], max_new_tokens=16)
    assert torch.equal(from_pretrained(tmp_path).generate(**request), engine.generate(**request))
