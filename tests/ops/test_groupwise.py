"""The kernels for the codes of quantized checkpoints, against float64 on the dequantized weights."""

import pytest
import torch
import torch.nn.functional as F

from inference.ops.plan.embedding import EmbeddingOp
from inference.ops.plan.linear import LinearOp
from inference.ops.plan.moe import Experts, GroupedLinearOp, RouteOp, Routing, RoutingRule
from inference.ops.plan.norm import Norm
from inference.weights.groupwise import VARIANTS
from inference.weights.packed import Packer
from inference.weights.precision import FORMATS

from ..weights.random_codes import RandomCodes, regrouped
from ..weights.test_groupwise import mixed_matrix
from .exact import threads
from .steps import error, step_of, step_with, target

TOLERANCE = 0.01  # Rounding normal activations to 8 bits in groups of 32 gives 0.005 to 0.007.
every_variant = pytest.mark.parametrize("format", VARIANTS, ids=lambda format: format.name)


def packed(format, rows, inputs, device, gated=False, order=None):
    matrix = RandomCodes(format.scheme, rows, inputs, order)
    weight = regrouped(matrix, Packer.for_target(target(device)), gated)
    assert weight.format is format
    return weight, matrix.weights


def product(x, weight, device, **options):
    out = torch.full((len(x), weight.outputs), torch.nan, device=device)
    LinearOp(target(device))(x.to(device), weight, out, **options)
    return out.cpu()


@every_variant
def test_every_tile_height_matches_float64(format, device):
    weight, matrix = packed(format, 70, 150, device)
    for rows in 1, 2, 3, 6, 27:
        x = torch.randn(rows, 150) + 0.5
        assert error(product(x, weight, device), x.double() @ matrix.T) < TOLERANCE


@every_variant
def test_the_largest_codes_and_inputs_do_not_overflow(format, device):
    matrix = RandomCodes(format.scheme, 2, 128)
    levels = format.scheme.levels(torch.arange(2**format.scheme.bits).byte())
    matrix.stored.codes[0], matrix.stored.codes[1] = levels.argmax(), levels.argmin()
    matrix.stored.scales.fill_(1)
    weight = regrouped(matrix, Packer.for_target(target(device)))
    for rows in 1, 28:
        x = torch.tensor([1.0, -1.0]).repeat(14)[:rows, None].expand(rows, 128).contiguous()
        assert error(product(x, weight, device), x.double() @ matrix[0:2].double().T) < TOLERANCE


@pytest.mark.parametrize("reordered", [False, True])
@pytest.mark.parametrize("rows", [1, 5])
def test_a_norm_a_bias_and_a_gate_are_fused(rows, reordered, device):
    order = torch.randperm(200) if reordered else None
    weight, matrix = packed(FORMATS["q4_g64_offset"], 2 * 37, 200, device, True, order)
    x, gain, shift, bias = torch.randn(rows, 200) + 3, torch.randn(200), torch.randn(200), torch.randn(2 * 37)
    normed = F.layer_norm(x.double(), [200], gain.double(), shift.double(), 1e-5)
    gate, up = (normed @ matrix.T + bias).chunk(2, 1)
    norm = Norm("layer_norm", gain.to(device), shift.to(device), 1e-5)
    out = product(x, weight.with_bias(bias.to(device)), device, norm=norm, activation="silu")
    assert error(out, F.silu(gate) * up) < 1.5 * TOLERANCE  # The errors of two products.


@pytest.mark.parametrize("rows", [1, 5, 70])
def test_a_matrix_of_several_formats_matches_float64(rows, device):
    (matrix, weights), x, bias = mixed_matrix(), torch.randn(rows, 128), torch.randn(62)
    weight = regrouped(matrix, Packer.for_target(target(device)), can_split=True).with_bias(bias.to(device))
    out, expected = product(x, weight, device), x.double() @ weights.T + bias
    assert error(out[:, :59], expected[:, :59]) < TOLERANCE
    assert error(out[:, 59:], expected[:, 59:]) < 1e-6


@pytest.mark.large
@every_variant
def test_several_cache_blocks_match_float64(format, device):
    weight, matrix = packed(format, 290, 4200, device)
    x = torch.randn(301, 4200)
    with threads(3):
        for rows in 1, 14, 301:
            assert error(product(x[:rows], weight, device), x[:rows].double() @ matrix.T) < TOLERANCE


@pytest.mark.large
@every_variant
def test_a_row_has_the_same_bits_among_any_others(format, device):
    if target(device).backend_of("linear") != "cpu":
        pytest.skip("torch and CUDA choose their method by the number of rows")
    (weight, _), x = packed(format, 160, 4200, device), torch.randn(40, 4200)
    together = product(x, weight, device)
    for rows in range(1, 13):
        assert torch.equal(product(x[:rows], weight, device), together[:rows])


@pytest.mark.parametrize("name", ["fp4_g32", "q6_g16_offset"])
@pytest.mark.parametrize("tokens", [1, 9])
def test_experts_match_float64(name, tokens, device):
    weight, matrix = packed(FORMATS[name], 3 * 32, 100, device)
    x, logits = torch.randn(tokens, 100), torch.randn(tokens, 3)
    routing = Routing.within(torch.zeros(tokens, Routing.row_size(3, 2), device=device), 3, 2)
    RouteOp(target(device))(step_with(tokens, device), logits.to(device), routing, RoutingRule())
    out, experts = torch.empty(2 * tokens, 32, device=device), Experts(weight, 3, 32, LinearOp(target(device)))
    GroupedLinearOp(target(device))(x.to(device), experts, routing, out, from_tokens=True)
    expected = torch.einsum("ti,tkoi->tko", x.double(), matrix.view(3, 32, 100)[routing.chosen.cpu().long()])
    assert error(out[routing.places.long()], expected) < TOLERANCE


@every_variant
def test_an_embedding_is_exact(format, device):
    table, matrix = packed(format, 70, 150, device)
    ids, out = [0, 69, 33, 31], torch.empty(4, 150, device=device)
    EmbeddingOp(target(device))(step_of([(token_id, *[0] * 6) for token_id in ids], device), out, table, scale=1.5)
    assert error(out, 1.5 * matrix[ids]) < 2e-7
