"""Translates DeepSpeed's config keys into ours. An unsupported key that would change the results is rejected.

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

# These keys only choose among DeepSpeed's implementations, so they never change the results.
_IGNORED_KEYS = frozenset(
    {"replace_method", "return_tuple", "min_out_tokens", "min_tokens", "use_triton", "triton_autotune"}
    | {"tp_grain_size", "keep_module_on_host", "transposed_mode", "set_empty_params", "ep_size"}
    | {"local_rank", "stochastic_mode", "return_single_tuple"}
    | {"moe", "moe_experts", "moe_type", "ep_group", "expert_group", "ep_mp_group", "expert_mp_group"}
)

_LOAD_HINT = "load it with inference.from_pretrained"
_POLICY_HINT = "no model needs a policy"
_QUANTIZE_HINT = "use dtype='int8' or 'int4', whose options are calibrate and keep_precision"
_REFUSED_IF_SET = {
    **dict.fromkeys(["checkpoint", "base_dir", "checkpoint_config", "ckpt_config", "training_mp_size"], _LOAD_HINT),
    **dict.fromkeys(["injection_policy", "injection_dict", "injection_policy_tuple"], _POLICY_HINT),
    **dict.fromkeys(["quant", "quantization_setting", "enable_qkv_quantization"], _QUANTIZE_HINT),
    **dict.fromkeys(["config", "args"], "the model's own config is used; ours is init_inference's second argument"),
    "mpu": "pass its process group as tensor_parallel.tp_group",
    "save_mp_checkpoint_path": "call save_packed at mp_size=1; the folder opens at any mp_size",
    "zero": "weights are not offloaded; use mp_size or dtype='int8' to fit a large model",
    "bigscience_bloom": "use alibi=True",
    "mlp_act_func_type": "use activation and gated_mlp",
    "mlp_after_attn": "use parallel_residual=True",
    "use_mup": "scores are scaled by 1/sqrt(head size), or not at all with scale_attention=False",
}
KEYS = (*TENSOR_PARALLEL, "rotate_half", *_ALIASES, *sorted(_IGNORED_KEYS), *_REFUSED_IF_SET)

# The values that turn nothing on, for keys where that is not simply a falsy value. They are DeepSpeed's defaults.
_NO_OP_VALUES: dict[str, tuple[Any, ...]] = {
    "training_mp_size": (1,),
    "enabled": (True,),
    "num_bits": (8,),
    "q_type": ("symmetric",),
    "q_groups": (1,),
    "mlp_act_func_type": (1,),
    "mlp_after_attn": (True,),
}


def translate(values: Mapping[str, Any]) -> dict[str, Any]:
    """Return the settings under our field names. Unknown keys pass through, so that the config can report them."""
    result: dict[str, Any] = {}
    for key, value in _flatten(values):
        if key in _REFUSED_IF_SET:
            if _enables_feature(key, value):
                raise ValueError(f"{key}={value!r} is not supported: {_REFUSED_IF_SET[key]}")
        elif key not in _IGNORED_KEYS:
            name = _ALIASES.get(key, key)
            earlier = result.setdefault(name, value)
            if name == "mp_size" and 1 in (earlier, value):  # A dumped DeepSpeed config has both keys, one at default.
                result[name] = value if earlier == 1 else earlier
            elif earlier is not value and earlier != value:
                raise ValueError(f"{name} is given twice, as {earlier!r} and as {value!r}: keep one")
    return result


def _without_auto(values: Mapping[str, Any]) -> dict[str, Any]:
    """Drop "auto" values, which DeepSpeed reads as unset. `dtype` keeps "auto", so that it can override a file's."""
    unset = {key for key, value in values.items() if isinstance(value, str) and value == "auto"} - {"dtype"}
    return {key: value for key, value in values.items() if key not in unset}


def _flatten(values: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    for key, value in _without_auto(values).items():
        if key == "rotate_half":
            if value:
                yield "rotate_every_two", False
        elif key not in TENSOR_PARALLEL:
            yield key, value
        elif isinstance(value, Mapping):
            section = _without_auto(value)
            enabled = section.pop("enabled", True)
            if enabled not in (True, False):
                raise ValueError(f"{key}.enabled must be true or false, not {enabled!r}")
            names = {"tp_size": "mp_size", "tp_group": "tp_group", "mpu": "mpu", "tp_grain_size": "tp_grain_size"}
            for inner, setting in (section if enabled else section | {"tp_size": 1}).items():
                yield names.get(inner, f"{key}.{inner}"), setting
        elif value is not None:
            raise ValueError(f"{key} must be a dict such as {{'tp_size': 2}}, not {value!r}")


def _enables_feature(key: str, value: Any) -> bool:
    if not isinstance(value, Mapping):
        return value not in (None, *_NO_OP_VALUES[key]) if key in _NO_OP_VALUES else bool(value)
    section = _without_auto(value)
    if key == "zero":  # Its dozens of other keys only tune what `stage` and `offload_param` turn on.
        offload = section.get("offload_param")
        device = offload.get("device") if isinstance(offload, Mapping) else offload
        return bool(section.get("stage")) or device not in (None, "none")
    if key in ("injection_policy", "injection_dict", "post_init_quant", "quantized_initialization"):
        return bool(section)  # In these sections, any key turns the feature on.
    return bool(section.get("enabled", True)) and any(_enables_feature(*item) for item in section.items())
