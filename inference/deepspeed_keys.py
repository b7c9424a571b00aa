"""DeepSpeed's config keys, turned into ours. A key that would change results and that we lack is refused.

DeepSpeed has two classes named DeepSpeedInferenceConfig, one for `init_inference` and one for its ops. Both are read.
"""

from collections.abc import Iterator, Mapping
from typing import Any

TENSOR_PARALLEL = ("tensor_parallel", "tp")
_ALIASES = {
    "kernel_inject": "replace_with_kernel_inject",
    "max_tokens": "max_out_tokens",
    "epsilon": "layer_norm_eps",
    "tm": "triangular_masking",
}

# These choose among DeepSpeed's implementations, so no value of theirs changes an answer.
_WITHOUT_EFFECT = frozenset(
    {"replace_method", "return_tuple", "min_out_tokens", "min_tokens", "use_triton", "triton_autotune"}
    | {"tp_grain_size", "keep_module_on_host", "transposed_mode", "set_empty_params", "ep_size"}
    | {"local_rank", "stochastic_mode", "return_single_tuple"}
    | {"moe", "moe_experts", "moe_type", "ep_group", "expert_group", "ep_mp_group", "expert_mp_group"}
)

_LOAD = "load it with inference.from_pretrained"
_POLICY = "no model needs a policy"
_INT8 = "use dtype='int8' or 'int4', whose options are calibrate and keep_precision"
_REFUSED_IF_SET = {
    **dict.fromkeys(["checkpoint", "base_dir", "checkpoint_config", "ckpt_config", "training_mp_size"], _LOAD),
    **dict.fromkeys(["injection_policy", "injection_dict", "injection_policy_tuple"], _POLICY),
    **dict.fromkeys(["quant", "quantization_setting", "enable_qkv_quantization"], _INT8),
    **dict.fromkeys(["config", "args"], "the model's own config is used; ours is init_inference's second argument"),
    "mpu": "pass its process group as tensor_parallel.tp_group",
    "save_mp_checkpoint_path": "call save_packed at mp_size=1; the folder opens at any mp_size",
    "zero": "weights are not offloaded; use mp_size or dtype='int8' to fit a large model",
    "bigscience_bloom": "use alibi=True",
    "mlp_act_func_type": "use activation and gated_mlp",
    "mlp_after_attn": "use parallel_residual=True",
    "use_mup": "scores are scaled by 1/sqrt(head size), or not at all with scale_attention=False",
}
KEYS = (*TENSOR_PARALLEL, "rotate_half", *_ALIASES, *sorted(_WITHOUT_EFFECT), *_REFUSED_IF_SET)

# The values that ask for nothing, where that is not simply an empty one. They are DeepSpeed's defaults.
_NEUTRAL: dict[str, tuple[Any, ...]] = {
    "training_mp_size": (1,),
    "enabled": (True,),
    "num_bits": (8,),
    "q_type": ("symmetric",),
    "q_groups": (1,),
    "mlp_act_func_type": (1,),
    "mlp_after_attn": (True,),
}


def translate(values: Mapping[str, Any]) -> dict[str, Any]:
    """The same settings under our field names. Unknown keys pass through, for the config to name."""
    result: dict[str, Any] = {}
    for key, value in _flatten(values):
        if key in _REFUSED_IF_SET:
            if _asks_for_something(key, value):
                raise ValueError(f"{key}={value!r} is not supported: {_REFUSED_IF_SET[key]}")
        elif key not in _WITHOUT_EFFECT:
            name = _ALIASES.get(key, key)
            earlier = result.setdefault(name, value)
            if name == "mp_size" and 1 in (earlier, value):  # A dumped DeepSpeed config has both keys, one at default.
                result[name] = value if earlier == 1 else earlier
            elif earlier is not value and earlier != value:
                raise ValueError(f"{name} is given twice, as {earlier!r} and as {value!r}: keep one")
    return result


def _given(values: Mapping[str, Any]) -> dict[str, Any]:
    """DeepSpeed reads "auto" as unset. Our dtype keeps it, so that it can override a file's."""
    unset = {key for key, value in values.items() if isinstance(value, str) and value == "auto"} - {"dtype"}
    return {key: value for key, value in values.items() if key not in unset}


def _flatten(values: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    for key, value in _given(values).items():
        if key == "rotate_half":
            if value:
                yield "rotate_every_two", False
        elif key not in TENSOR_PARALLEL:
            yield key, value
        elif isinstance(value, Mapping):
            section = _given(value)
            enabled = section.pop("enabled", True)
            if enabled not in (True, False):
                raise ValueError(f"{key}.enabled must be true or false, not {enabled!r}")
            names = {"tp_size": "mp_size", "tp_group": "tp_group", "mpu": "mpu", "tp_grain_size": "tp_grain_size"}
            for inner, setting in (section if enabled else section | {"tp_size": 1}).items():
                yield names.get(inner, f"{key}.{inner}"), setting
        elif value is not None:
            raise ValueError(f"{key} must be a dict such as {{'tp_size': 2}}, not {value!r}")


def _asks_for_something(key: str, value: Any) -> bool:
    if not isinstance(value, Mapping):
        return value not in (None, *_NEUTRAL[key]) if key in _NEUTRAL else bool(value)
    section = _given(value)
    if key == "zero":  # Its dozens of other keys tune what these two turn on.
        offload = section.get("offload_param")
        device = offload.get("device") if isinstance(offload, Mapping) else offload
        return bool(section.get("stage")) or device not in (None, "none")
    if key in ("injection_policy", "injection_dict", "post_init_quant", "quantized_initialization"):
        return bool(section)  # Their keys are the request.
    return bool(section.get("enabled", True)) and any(_asks_for_something(*item) for item in section.items())
