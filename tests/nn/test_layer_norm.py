import pytest
import torch
from torch.nn import functional

from inference.nn import LayerNorm1P, LPLayerNorm

from ..ops.exact import assert_rounded_once, norm64


@torch.no_grad()
def test_a_small_zero_centred_weight_survives_bf16(device):
    norm, x = LayerNorm1P(256).to(device, torch.bfloat16), torch.randn(8, 256).to(device, torch.bfloat16)
    assert list(norm.state_dict()) == ["weight", "bias"]
    plain = norm(x)
    assert_rounded_once(plain, norm64(x), atol=1e-6)
    norm.weight.fill_(0.003)  # In bf16, 1 + 0.003 is 1.
    assert_rounded_once(norm(x), norm64(x, 1 + norm.weight.double()), atol=1e-6)
    assert not torch.equal(norm(x), plain)
    norm.reset_parameters()
    assert torch.equal(norm(x), plain)


@pytest.mark.parametrize("options", [{}, {"bias": False}, {"elementwise_affine": False}], ids=str)
@pytest.mark.parametrize("shape", [40, (5, 40)], ids=str)
@pytest.mark.parametrize("autocast", [False, True])
@torch.no_grad()
def test_low_precision_norm_matches_torch(device, options, shape, autocast):
    stock, norm = torch.nn.LayerNorm(shape, 1e-3, **options), LPLayerNorm(shape, 1e-3, device=device, **options)
    for parameter in stock.parameters():
        parameter.normal_()
    norm.load_state_dict(stock.state_dict())
    x = torch.randn(3, 5, 40)
    with torch.autocast(device.type, torch.bfloat16, enabled=autocast):
        got = norm(x.to(device))
    assert isinstance(norm, torch.nn.LayerNorm)
    assert got.dtype == (torch.bfloat16 if autocast else torch.float32)
    assert_rounded_once(got, stock.double()(x.double()), atol=3e-6)


def test_float64_stays_float64():
    x = torch.randn(2, 8, dtype=torch.float64)
    assert torch.equal(LPLayerNorm(8, dtype=torch.float64)(x), functional.layer_norm(x, [8]))


@pytest.mark.parametrize("kind", [LayerNorm1P, LPLayerNorm])
def test_training_gives_torchs_gradients(kind):
    norm, stock, (x, weights) = kind(8), torch.nn.LayerNorm(8), torch.randn(2, 3, 8)
    torch.testing.assert_close(
        *(torch.autograd.grad((m(x) * weights).sum(), [m.weight, m.bias]) for m in (norm, stock))
    )


@pytest.mark.parametrize("kind", [LayerNorm1P, LPLayerNorm])
@torch.no_grad()
def test_a_device_with_no_kernels_takes_the_torch_path(kind):
    assert kind(8).to("meta")(torch.empty(2, 8, device="meta")).shape == (2, 8)


@pytest.mark.parametrize("norm", [LayerNorm1P(8), LPLayerNorm(8, elementwise_affine=False), LPLayerNorm((4, 4))])
def test_a_wrong_shape_is_named(norm):
    with pytest.raises(ValueError, match="input must have a shape that ends in"):
        norm(torch.zeros(2, 4))
