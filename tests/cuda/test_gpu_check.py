"""Runs the timings of scripts/gpu_check.py on the emulator, so that a typo wastes no GPU time."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from inference import InferenceConfig
from inference.ops.verify import verdicts
from inference.ops.verify.probe import Probe
from inference.runtime.target import Target
from scripts import gpu_speed

from . import emulator

pytestmark = pytest.mark.emulated


@pytest.mark.slow
@pytest.mark.parametrize(
    ("part", "last"),
    [
        ("prompts", "worst"),
        ("decode", "without overlapping"),
        ("formats", "q8_g16_offset"),
        ("thresholds", "MAX_EXPERT_MMA_ROWS"),
    ],
)
def test_the_timings_run_to_their_end(emulated, part, last, capsys, monkeypatch):
    small = {"num_attention_heads": 2, "num_key_value_heads": 1, "num_hidden_layers": 1, "head_dim": 16}
    monkeypatch.setattr(gpu_speed, "_TINY", gpu_speed._TINY | small)
    monkeypatch.setattr(
        gpu_speed.limits, "bandwidth", lambda device: SimpleNamespace(read=lambda: 1e9)
    )  # A CPU kernel.
    with torch.no_grad():
        getattr(gpu_speed, part)(emulated)
    assert last in capsys.readouterr().out.splitlines()[-1]


@pytest.mark.parametrize("own_cache", [True, False])
def test_a_failed_check_is_waived_only_in_the_scripts_own_cache(emulated, own_cache, tmp_path, monkeypatch, capsys):
    def wrong(side):
        return [torch.full((1,), 1.0 + side.target.on_torch("mask"))]

    def check(run):
        emulator.install(monkeypatch, replace(build, trusted=set()))
        run(Target.resolve(InferenceConfig()))

    build = emulator.build()
    monkeypatch.setenv("DS_KI_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(gpu_speed, "GPU_CHECK_CACHE", tmp_path if own_cache else None)
    monkeypatch.setattr(verdicts, "PROBES", {"mask": lambda: [Probe("mask_fp32", "made up", wrong, 0.01)]})
    with pytest.raises(verdicts.KernelError):
        check(lambda target: gpu_speed.kernels(target.device))
    if own_cache:
        assert "mask_fp32 (made up): 25 times its tolerance" in capsys.readouterr().out
        check(verdicts.require)
    else:
        with pytest.raises(verdicts.KernelError):
            check(verdicts.require)
