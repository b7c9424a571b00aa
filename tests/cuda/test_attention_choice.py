"""Which of torch's attention kernels the torch path calls, with stand-ins for those that only a GPU has."""

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend
from torch.utils._python_dispatch import TorchDispatchMode

from inference.ops.plan import sdpa
from inference.ops.plan.heads import Heads

from ..ops import test_attention
from .test_kernels import LONG_STEPS

aten = torch.ops.aten
HEADS = Heads(3, 2, 16, 2, 1)


@pytest.fixture
def on_sdpa(emulated, monkeypatch):
    monkeypatch.setenv("DS_KI_FALLBACK", "attention")
    return emulated


@pytest.mark.emulated
@pytest.mark.parametrize("case", LONG_STEPS)
def test_sdpa_matches_float64_when_long_steps_are_split(on_sdpa, case, monkeypatch):
    monkeypatch.setattr(sdpa, "_MAX_MASKED_QUERIES", 64)
    sequences, options = LONG_STEPS[case]
    for dtype in torch.float32, torch.bfloat16:
        test_attention.check(on_sdpa, dtype, HEADS, sequences, **options)


@pytest.mark.emulated
@pytest.mark.parametrize("case", test_attention.CASES)
def test_sdpa_matches_float64(on_sdpa, case):
    test_attention.test_matches_float64(case, torch.float32, on_sdpa)


@pytest.mark.emulated
def test_a_token_with_no_key_gets_zeros(on_sdpa):
    test_attention.test_a_token_with_no_key_gets_zeros(20, True, on_sdpa)


class FakeHopper(TorchDispatchMode):
    """Acts as a GPU that prefers cuDNN, and records the kernels called.

    Flash and efficient attention run on the CPU.
    """

    def __init__(self):
        super().__init__()
        self.called = set()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if op is aten._fused_sdp_choice.default:
            return SDPBackend.CUDNN_ATTENTION.value
        if op is aten._scaled_dot_product_flash_attention.default:
            return self.attend("flash", *args[:3], None, *args[3:], **kwargs), None, None, None, 0, 0, None, None, None
        if op is aten._scaled_dot_product_efficient_attention.default:
            return self.attend("efficient", *args[:4], *args[5:], **kwargs), *[None] * 3
        if op is aten._scaled_dot_product_flash_attention_for_cpu.default:
            self.called.add("torch's choice")
        return op(*args, **kwargs)

    def attend(self, name, query, keys, values, bias, dropout=0.0, causal=False, *, scale):
        assert torch.backends.cuda.cudnn_sdp_enabled()  # For other threads.
        if bias is not None:
            assert bias.dtype == query.dtype and bias.shape == (*query.shape[:3], keys.shape[2])
            assert bias.stride(3) == 1 and all(stride % 8 == 0 for stride in bias.stride()[:3])
        self.called.add(name)
        return F.scaled_dot_product_attention(query, keys, values, bias, dropout, causal, scale=scale)


@pytest.mark.emulated
@pytest.mark.parametrize(
    ("case", "enabled", "expected"),
    [
        ("causal", {"flash", "efficient"}, "flash"),
        ("even encoder", {"flash", "efficient"}, "flash"),
        ("after a cache", {"flash", "efficient"}, "efficient"),
        ("windowed", {"flash", "efficient"}, "efficient"),
        ("ragged encoder", {"flash", "efficient"}, "efficient"),
        ("causal", {"efficient"}, "efficient"),
        ("causal", set(), "torch's choice"),
    ],
)
def test_cudnn_is_passed_over_unless_nothing_else_is_enabled(on_sdpa, monkeypatch, case, enabled, expected):
    def can_use_flash(params):
        return "flash" in enabled and params.attn_mask is None

    monkeypatch.setattr(torch.backends.cuda, "can_use_flash_attention", can_use_flash)
    monkeypatch.setattr(torch.backends.cuda, "can_use_efficient_attention", lambda params: "efficient" in enabled)
    sequences, options = LONG_STEPS[case]
    with FakeHopper() as gpu:
        test_attention.check(on_sdpa, torch.bfloat16, HEADS, sequences, **options)
    assert gpu.called == {expected}


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.gpu
@pytest.mark.parametrize("case", ["causal", "after a cache", "ragged encoder"])
def test_a_gpu_runs_no_cudnn_attention(case, monkeypatch):
    monkeypatch.setenv("DS_KI_FALLBACK", "attention")
    sequences, options = LONG_STEPS[case]
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        test_attention.check(torch.device("cuda", 0), torch.float16, Heads(2, 2, 64, 1), sequences, **options)
    kernels = {event.name for event in profile.events() if "_scaled_dot_product" in event.name}
    assert kernels and not any("cudnn" in name for name in kernels)
