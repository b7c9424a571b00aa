"""The blocks of vision towers are fused, and give stock's features."""

import copy
import pickle
from unittest import mock

import pytest
import torch
from torch.utils._pytree import tree_leaves

from inference import from_pretrained, init_inference
from inference.batching.patches import pack_patches
from inference.engine.tower_runner import TowerRunner
from inference.families import vision_towers
from inference.weights.quantized import INT8

from .. import tiny
from ..families.backends import TOLERANCE, on_main_backends, on_torch
from . import models
from .models import KINDS, quick

WITH_BLOCKS = [kind for kind in KINDS if kind != "gemma4_unified"]


def image_arguments(kind):
    request = models.with_images(kind)
    return {name: x for name, x in request.items() if name.startswith(("pixel", "image"))}


def features(model, arguments, **options):
    """Return the features for the text model, and how many blocks ran fused."""
    arguments = {name: x.to(model.device) for name, x in arguments.items()}
    with mock.patch.object(TowerRunner, "run", autospec=True, side_effect=TowerRunner.run) as run:
        output = model.base_model.get_image_features(**arguments, return_dict=True, **options)
    parts = tree_leaves([output.pooler_output, output.get("deepstack_features", [])])
    return torch.cat([part.flatten() for part in parts]).float(), run.call_count


def check(stock, arguments, dtype="fp32"):
    engine = init_inference(copy.deepcopy(stock), dtype=dtype)
    ours, fused_calls = features(engine, arguments)
    assert fused_calls and " is fused" in repr(engine)
    assert tiny.relative_error(ours, features(stock, arguments)[0]) < TOLERANCE[dtype]
    return engine


@on_main_backends
@quick(WITH_BLOCKS, "gemma4", "qwen2_5_vl")
def test_the_features_match_stock(kind, device):
    check(models.model(kind).to(device), image_arguments(kind))


@pytest.mark.parametrize("dtype", ["int8", pytest.param("bf16", marks=pytest.mark.slow)])
@quick(WITH_BLOCKS, "gemma4", "mistral3", "qwen3_vl", "smolvlm")
def test_the_features_are_close_in_narrow_formats_and_survive_pickling(kind, dtype):
    engine = check(models.model(kind), image_arguments(kind), dtype)
    for clone in pickle.loads(pickle.dumps(engine)), copy.deepcopy(engine):
        assert torch.equal(features(clone, image_arguments(kind))[0], features(engine, image_arguments(kind))[0])


@on_main_backends
def test_a_tile_that_is_narrower_than_its_canvas(device):
    mask = torch.zeros(2, 1, 32, 32, dtype=torch.bool)
    mask[0, :, :, :16] = mask[1, :, :24] = True
    check(models.model("idefics3").to(device), image_arguments("idefics3") | {"pixel_attention_mask": mask})


@on_torch
def test_gemma_4_pads_a_smaller_image(device):
    arguments = image_arguments("gemma4")
    arguments["image_position_ids"][1, 8:] = -1
    check(models.model("gemma4"), arguments)


def clipped_gemma4(monkeypatch):
    monkeypatch.setitem(KINDS["gemma4"][1]["vision_config"], "use_clipped_linears", True)
    stock = models.model("gemma4")
    for module in stock.model.vision_tower.modules():
        if hasattr(module, "input_min"):
            module.input_min.fill_(-0.9), module.input_max.fill_(1.3)
            module.output_min.uniform_(-1.0, -0.3), module.output_max.uniform_(0.3, 1.0)
    return stock


@on_main_backends
def test_gemma_4_clamps_its_products_to_learned_bounds(device, monkeypatch):
    check(clipped_gemma4(monkeypatch).to(device), image_arguments("gemma4"))


def test_learned_bounds_are_saved_and_may_differ_between_stacked_layers(monkeypatch, tmp_path):
    stock, arguments = clipped_gemma4(monkeypatch), image_arguments("gemma4")
    engine = check(stock, arguments, "int8")
    engine.save_packed(tmp_path)
    assert torch.equal(features(from_pretrained(tmp_path), arguments)[0], features(engine, arguments)[0])
    stock.model.vision_tower.encoder.layers[0].self_attn.k_proj.input_max.fill_(0.5)
    engine = init_inference(copy.deepcopy(stock))
    assert "clamp the same input to different bounds" in repr(engine)
    assert tiny.relative_error(features(engine, arguments)[0], features(stock, arguments)[0]) < TOLERANCE["fp32"]


def test_windows_of_uneven_sizes_and_images_longer_than_a_chunk():
    grids = torch.tensor([[1, 26, 22], [1, 2, 6], [2, 6, 10]])
    check(models.model("qwen2_5_vl"), {"pixel_values": torch.rand(704, 96), "image_grid_thw": grids})


def test_pixtral_joins_images_of_different_sizes():
    check(models.model("mistral3"), image_arguments("mistral3") | {"image_sizes": torch.tensor([[16, 8], [16, 16]])})


@pytest.mark.parametrize("seed", range(8))
def test_a_mask_is_packed_exactly_or_not_at_all(seed):
    generator = torch.Generator().manual_seed(seed)
    segments = torch.randint(3, (2, 9), generator=generator)
    segments = segments.sort().values if seed % 2 else segments
    mask = (segments[:, :, None] == segments[:, None, :]) if seed < 4 else (segments > 0)[:, None].expand(-1, 9, -1)
    patches = pack_patches(2, 9, mask[:, None], None)
    assert (patches is None) == (seed in (0, 2))
    if patches is not None:
        order = torch.arange(18) if patches.order is None else patches.order
        for index, token in enumerate(patches.batch.table):
            row, query = divmod(int(order[index]), 9)
            keys = order[9 * row + token["first"] : 9 * row + token["last"]] % 9
            assert sorted(keys.tolist()) == mask[row, query].nonzero().flatten().tolist()


def test_hooks_attention_weights_and_gradients_take_the_stock_blocks(recwarn):
    stock, pixels = models.model("llava"), image_arguments("llava")["pixel_values"]
    stock.set_attn_implementation("eager")
    towers = [model.model.vision_tower for model in (init_inference(copy.deepcopy(stock)).module, stock)]

    def results(tower):
        attention = tower(pixels, output_attentions=True).attentions[-1]
        (gradient,) = torch.autograd.grad(tower(x := pixels.clone().requires_grad_())[0].square().sum(), x)
        tower.encoder.layers[0].mlp.register_forward_hook(lambda module, inputs, output: 2 * output)
        return attention, gradient, tower(pixels)[0]

    for ours, expected in zip(*map(results, towers), strict=True):
        assert tiny.relative_error(ours, expected) < TOLERANCE["fp32"]
    assert len({str(warning.message) for warning in recwarn if "vision tower" in str(warning.message)}) == 3
    recwarn.clear()


def test_a_block_that_fails_the_self_check_gives_way_to_stock(monkeypatch, recwarn):
    monkeypatch.setattr(vision_towers, "_gemma4_channels", lambda size: list(range(size)))
    stock, arguments = models.model("gemma4"), image_arguments("gemma4")
    ours, _ = features(init_inference(copy.deepcopy(stock)), arguments)
    assert tiny.relative_error(ours, features(stock, arguments)[0]) < TOLERANCE["fp32"]
    assert "differs from stock" in str(recwarn.pop().message)
    recwarn.clear()


def test_a_tower_that_cannot_be_fused_says_why():
    stock = models.model("llava")
    stock.model.vision_tower.encoder.layers[1].layer_norm1.eps = 0.5
    engine = init_inference(copy.deepcopy(stock))
    assert "vision_tower has only packed linear layers" in repr(engine) and "the epsilon 0.5" in repr(engine)
    ours, expected = (features(model, image_arguments("llava"))[0] for model in (engine, stock))
    assert tiny.relative_error(ours, expected) < TOLERANCE["fp32"]


def test_a_4_bit_model_has_an_8_bit_tower_but_for_what_keep_precision_names():
    engine = init_inference(models.model("llava"), dtype="int4", keep_precision=["*vision_tower*.1.mlp"])
    stores = [block.forward.transformer().store for block in engine.model.vision_tower.encoder.layers]
    assert [[matrix.format is INT8 for matrix in store.matrices.values()].count(False) for store in stores] == [0, 2]
