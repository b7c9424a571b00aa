import numpy as np
import pytest
import torch

from inference import InferenceConfig, env
from inference.runtime import abi
from inference.runtime.target import Target
from inference.weights.precision import Precision


def test_a_target_keeps_the_flags_that_it_was_resolved_under(monkeypatch):
    monkeypatch.setenv("DS_KI_FALLBACK", "rope")
    target = Target.resolve(InferenceConfig())
    monkeypatch.setenv("DS_KI_FALLBACK", "True")
    assert (target.name, target.backend_of("rope"), target.backend_of("linear")) == ("cpu", "torch", "cpu")


def test_kernels_are_turned_off_without_touching_the_environment(monkeypatch):
    monkeypatch.setenv("DS_KI_FALLBACK", "False")
    by_config = Target.resolve(InferenceConfig(replace_with_kernel_inject=False))
    assert by_config == Target.resolve(InferenceConfig(), flags=env.read().without_kernels())
    assert by_config.name == by_config.backend_of("linear") == "torch" and not env.read().fallback


@pytest.mark.parametrize(
    ("requested", "model_dtype", "device", "expected"),
    [
        (None, torch.bfloat16, "cpu", ("bf16", torch.bfloat16)),
        (None, torch.float32, "cuda", ("fp32", torch.float32)),
        (torch.float16, torch.float32, "cpu", ("fp16", torch.float16)),
        (torch.int8, torch.float32, "cpu", ("int8", torch.float32)),
        (torch.int8, torch.float32, "cuda", ("int8", torch.float16)),
        (torch.int8, torch.bfloat16, "cuda", ("int8", torch.bfloat16)),
    ],
)
def test_precision_follows_the_request_the_model_and_the_device(requested, model_dtype, device, expected):
    precision = Precision.resolve(requested, model_dtype, torch.device(device))
    assert (precision.weights.name, precision.dtype) == expected


@pytest.mark.parametrize(
    ("table", "name", "wrong"),
    [
        (abi._STRUCTS, "Token", np.dtype([*abi.TOKEN.descr, ("more", np.int64)])),
        (abi._STRUCTS, "CacheLayer", np.dtype(abi.CACHE_LAYER.descr[::-1])),
        (abi._ENUMS, "Activation", abi.ACTIVATIONS[::-1]),
    ],
)
def test_a_layout_that_the_kernels_do_not_share_is_refused(table, name, wrong, monkeypatch):
    kernels = Target.resolve(InferenceConfig()).kernels().module
    monkeypatch.setitem(table, name, wrong)
    with pytest.raises(RuntimeError, match=f"{name} is .* in the kernels"):
        abi.check(kernels)
