"""The Mamba-2 mixer, which several hybrid families have."""

import math
from typing import Any

from ..spec import NormSpec, Ref, ScanShape, ScanSpec
from .family import UnsupportedModel, linear, require_silu, vector


def mixer(model: Any, path: str, act: str, bias: str) -> ScanSpec:
    """Describe the module at `path`. `act` and `bias` name the config's fields for its activation and its biases."""
    config, module = model.config, model.get_submodule(path)
    require_silu(config, act)
    if getattr(config, bias):  # Stock's results then depend on how much padding a prompt has.
        raise UnsupportedModel(f"{bias}=True is not supported for {config.model_type}")
    if tuple(limit := config.time_step_limit or ()) != (0, math.inf):  # Stock applies it to prompts alone.
        raise UnsupportedModel(f"time_step_limit={limit!r} is not supported for {config.model_type}, only (0, inf)")
    shape = ScanShape(False, module.num_heads, module.n_groups, module.ssm_state_size, module.head_dim)
    gates, time_steps = shape.inner_width, shape.inner_width + shape.channels
    order = range(gates, time_steps), range(gates), range(time_steps, shape.projected_width)
    return ScanSpec(
        shape,
        Ref((f"{path}.in_proj",), order=order),
        linear(f"{path}.conv1d"),
        module.conv_kernel_size,
        vector(path, "A_log"),
        vector(path, "dt_bias"),
        NormSpec(f"{path}.norm", "rms_norm", module.norm.variance_epsilon),
        linear(f"{path}.out_proj"),
        skips=vector(path, "D"),
    )
