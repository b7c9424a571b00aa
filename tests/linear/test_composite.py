"""A language model that we fuse, inside a model that we do not know."""

import pytest
import torch
import transformers

from inference import from_pretrained

from .. import tiny
from ..families.backends import TOLERANCE
from ..hf.compare import assert_same
from . import shrink
from .compare import NEW_TOKENS, converted, packed_names

IMAGE, FUSED = 90, "and a fused model.language_model"
_VISION = {"hidden_size": 32, "intermediate_size": 40, "num_hidden_layers": 2, "num_attention_heads": 2}
TEXT = {"llava": "llama", "gemma3": "gemma3_text"}


pytestmark = pytest.mark.usefixtures("unknown_wrapper")


def vision_language(kind, **text):
    config = transformers.AutoConfig.for_model(
        kind,
        text_config=tiny.model(TEXT[kind], **text).config.to_dict(),
        vision_config=_VISION | {"image_size": 16, "patch_size": 8},
        image_token_index=IMAGE,
        **{"mm_tokens_per_image": 4} if kind == "gemma3" else {},
    )
    built = transformers.AutoModelForImageTextToText.from_config(config).eval().requires_grad_(False)
    return shrink.with_large_weights(built)


def request(kind):
    """Return a batch with images.

    Gemma 3's image tokens attend to each other, so it makes a mask for each layer type.
    """
    ids = torch.tensor([[0, 0, 5, *[IMAGE] * 4, 7, 8], [4, *[IMAGE] * 4, 9, 10, 11, 12]])
    types = {"token_type_ids": (ids == IMAGE).long()} if kind == "gemma3" else {}
    pixels = torch.randn(2, 3, 16, 16, generator=torch.Generator().manual_seed(0))
    return {"input_ids": ids, "attention_mask": (ids > 0).long(), "pixel_values": pixels, **types}


@pytest.mark.filterwarnings("error:fused-inference cannot fuse")
@pytest.mark.parametrize("kind", TEXT)
def test_the_language_model_is_fused(kind, device):
    stock, batch = vision_language(kind), request(kind)
    real, expected, tokens = batch["attention_mask"].bool(), stock(**batch), stock.generate(**batch, **NEW_TOKENS)
    engine = converted(stock, FUSED)
    assert engine.coverage == "linear" and "model.language_model is fused" in repr(engine)
    assert "model.vision_tower is fused" in repr(engine)
    assert any("projector" in name for name in packed_names(engine)) == (kind == "llava")
    assert_same(engine(**batch).logits, expected.logits, real)
    assert_same(engine.generate(**batch, **NEW_TOKENS), tokens)


def test_a_language_model_that_cannot_be_fused_says_why():
    stock, batch = vision_language("llava", hidden_act="mish"), request("llava")
    engine = converted(stock, r"a fused model.vision_tower\. .* In model.language_model: .*'mish'")
    assert_same(engine(**batch).logits, stock(**batch).logits)


@pytest.mark.filterwarnings("ignore:.*keeps its stock forward")
@pytest.mark.parametrize("kind", TEXT)
def test_a_composite_model_is_loaded_and_saved_packed(kind, tmp_path):
    stock, batch = vision_language(kind), request(kind)
    stock.save_pretrained(tmp_path / "stock")
    engine, real = from_pretrained(tmp_path / "stock", dtype="int8"), batch["attention_mask"].bool()
    assert tiny.relative_error(engine(**batch).logits[real], stock(**batch).logits[real]) < TOLERANCE["int8"]
    engine.save_packed(tmp_path / "packed")
    opened = from_pretrained(tmp_path / "packed")
    assert "language_model is fused" in repr(opened) and repr(opened) == repr(engine)
    assert torch.equal(opened(**batch).logits, engine(**batch).logits)
