"""Tiny multimodal models, and requests with an image of four tokens."""

import copy

import pytest
import torch
import transformers

from .. import tiny
from ..families.variants import every_expert

IMAGE, VIDEO, AUDIO = 98, 99, 100
NEW_TOKENS = {"max_new_tokens": 6, "min_new_tokens": 6, "do_sample": False, "suppress_tokens": [IMAGE, VIDEO, AUDIO]}
_VIT = {"hidden_size": 32, "intermediate_size": 40, "num_hidden_layers": 1, "num_attention_heads": 2, "patch_size": 8}
_QWEN_VIT = {"depth": 1, "hidden_size": 32, "intermediate_size": 40, "num_heads": 2, "out_hidden_size": 48}
_QWEN = {
    "vision_config": _QWEN_VIT | {"patch_size": 4, "num_position_embeddings": 16},
    "image_token_id": IMAGE,
    "video_token_id": VIDEO,
}
_GEMMA_TOKENS = {"image_token_id": IMAGE, "video_token_id": VIDEO, "audio_token_id": AUDIO}
_GEMMA_VIT = {"num_key_value_heads": 2, "head_dim": 16, "pooling_kernel_size": 2, "position_embedding_size": 4}
_GEMMA = _GEMMA_TOKENS | {"vision_config": _VIT | _GEMMA_VIT | {"model_type": "gemma4_vision"}}
_CONFORMER = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "output_proj_dims": 32}
_PATCHES = {"patch_size": 8, "pooling_kernel_size": 1, "mm_embed_dim": 32, "output_proj_dims": 32, "mm_posemb_size": 4}
_TILES = {"vision_config": _VIT | {"image_size": 32}, "image_token_id": IMAGE, "pad_token_id": 0}
_QWEN3_VL = _QWEN | {"vision_config": _QWEN["vision_config"] | {"depth": 2, "deepstack_visual_indexes": [0, 1]}}
_WINDOWS = {"depth": 2, "patch_size": 4, "window_size": 16, "fullatt_block_indexes": [1]}
_CLIP = _VIT | {"model_type": "clip_vision_model", "image_size": 16, "num_hidden_layers": 2}
_SQUARE = {"vision_config": _VIT | {"image_size": 16}, "image_token_index": IMAGE}
_EMBEDDER = tiny.CONFIGS["gemma4_unified_text"] | {"hidden_size_per_layer_input": 8, "embedding_dim": 24}
KINDS = {
    "embedding_gemma2": ("embedding_gemma2_text", _GEMMA),
    "gemma3": ("gemma3_text", _SQUARE | {"mm_tokens_per_image": 4}),
    "gemma4": ("gemma4_text", _GEMMA | {"audio_config": _CONFORMER | {"subsampling_conv_channels": [16, 8]}}),
    "gemma4_unified": ("gemma4_unified_text", _GEMMA_TOKENS | {"vision_config": _PATCHES}),
    "idefics3": ("llama", _TILES),
    "llava": ("llama", {"vision_config": _CLIP, "image_token_index": IMAGE}),
    "mistral3": ("mistral", _SQUARE | {"spatial_merge_size": 1}),
    "qwen2_5_vl": ("qwen2_5_vl_text", _QWEN | {"vision_config": _QWEN_VIT | _WINDOWS}),
    "qwen3_5": ("qwen3_5_text", _QWEN),
    "qwen3_5_moe": ("qwen3_5_moe_text", _QWEN),
    "qwen3_vl": ("qwen3_vl_text", _QWEN3_VL),
    "smolvlm": ("llama", _TILES),
}
"""For each model type, its text family and the rest of its config."""
UNDESCRIBED = {"vipllava": ("llama", KINDS["llava"][1] | {"vision_feature_layers": [0, -1]})}


def _multi_axis(*sections):
    return {"rope_parameters": {"rope_type": "default", "rope_theta": 30.0, "mrope_section": list(sections)}}


TEXT_MODELS = {
    "embedding_gemma2_text": _EMBEDDER,
    "qwen2_5_vl_text": tiny.CONFIGS["qwen2"] | _multi_axis(2, 1, 3),
    "qwen3_vl_text": tiny.CONFIGS["qwen3"] | _multi_axis(4, 2, 2) | {"num_hidden_layers": 3},
}
"""The text families that exist only inside a wrapper."""
DECODERS = [kind for kind in KINDS if kind != "embedding_gemma2"]


def quick(kinds, *chosen):
    """Parametrize a test by `kind`. All but the chosen kinds are slow."""
    cases = [pytest.param(kind, marks=() if kind in chosen else pytest.mark.slow) for kind in kinds]
    return pytest.mark.parametrize("kind", cases)


def model(kind, task=None, text_family=None, tied=True, **text):
    family, options = copy.deepcopy((KINDS | UNDESCRIBED)[kind])  # Some configs write to the dicts of their parts.
    if kind not in transformers.CONFIG_MAPPING:
        pytest.skip(f"this release of transformers has no {kind}")
    family = text_family or family
    sizes = (tiny.CONFIGS | TEXT_MODELS)[family]
    text_config = {"model_type": family, "tie_word_embeddings": tied} | copy.deepcopy(tiny._SPECIAL | sizes | text)
    config = transformers.AutoConfig.for_model(kind, text_config=text_config, tie_word_embeddings=tied, **options)
    task = task or (transformers.AutoModel if kind == "embedding_gemma2" else transformers.AutoModelForImageTextToText)
    with torch.random.fork_rng(devices=[]):  # CLIP's class embedding is random, and every rank must build the same.
        torch.manual_seed(0)
        return tiny.randomized(task.from_config(config))


def no_routing(kind):
    """Return options under which rounding cannot change a token's experts."""
    return every_expert(KINDS[kind][0]) if KINDS[kind][0] in tiny.MIXTURES else {}


def text(kind, lengths=(3, 9)):
    """Return a padded batch of text as the model's processor would, with token types that are all zero."""
    batch = tiny.padded(list(lengths), "right" if kind == "embedding_gemma2" else "left")
    batch["input_ids"].clamp_(max=IMAGE - 1)
    return batch | _token_types(kind, batch["input_ids"])


def with_images(kind, ids=None, seed=0):
    """Return a request with two images, by default in two rows."""
    ids = torch.tensor(ids or [[0, 0, 5, *[IMAGE] * 4, 7, 8], [4, *[IMAGE] * 4, 9, 10, 11, 12]])
    shape, more = (2, 3, 16, 16), {}
    if kind == "mistral3":
        more = {"image_sizes": torch.tensor([[16, 16]] * 2)}
    elif kind.startswith("qwen"):
        shape, more = (32, 96), {"image_grid_thw": torch.tensor([[1, 4, 4]] * 2)}
    elif kind in ("idefics3", "smolvlm"):
        shape = (len(ids), 2 // len(ids), 3, 32, 32)
    elif "gemma4" in kind or kind == "embedding_gemma2":
        side = torch.arange(2 if kind == "gemma4_unified" else 4)
        shape, more = (2, len(side) ** 2, 192), {"image_position_ids": torch.cartesian_prod(side, side).repeat(2, 1, 1)}
    pixels = torch.rand(shape, generator=torch.Generator().manual_seed(seed))
    batch = {"input_ids": ids, "attention_mask": (ids > 0).long(), "pixel_values": pixels}
    return batch | more | _token_types(kind, ids)


def _token_types(kind, ids):
    if not kind.startswith(("gemma", "qwen")):
        return {}
    return {"token_type_ids" if kind == "gemma3" else "mm_token_type_ids": (ids == IMAGE).long()}
