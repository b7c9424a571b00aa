"""DeepSpeed's config keys, turned into ours. A key that would change results and that we lack is refused."""

from collections.abc import Iterator, Mapping
from typing import Any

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
)

_LOAD = "load the weights with from_pretrained, then wrap the model"
_POLICY = "supported families need no policy, and others cannot be injected"
_MOE = "mixture-of-experts models are not supported"
_REFUSED_IF_SET = {
    **dict.fromkeys(["checkpoint", "base_dir", "checkpoint_config", "ckpt_config", "training_mp_size"], _LOAD),
    **dict.fromkeys(["injection_policy", "injection_dict", "injection_policy_tuple"], _POLICY),
    **dict.fromkeys(["moe", "moe_experts", "moe_type", "ep_group", "expert_group"], _MOE),
    **dict.fromkeys(["ep_mp_group", "expert_mp_group"], _MOE),
    "config": "pass the config as the second argument of init_inference",
    "mpu": "pass its process group as tensor_parallel.tp_group",
    "quant": "use dtype='int8'",
    "save_mp_checkpoint_path": "save with save_pretrained before sharding",
    "zero": "weights are not offloaded; use mp_size or dtype='int8' to fit a large model",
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


def _flatten(values: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    for key, value in values.items():
        if key not in ("tensor_parallel", "tp"):
            yield key, value
            continue
        if not isinstance(value, Mapping):
            raise ValueError(f"{key} must be a dict such as {{'tp_size': 2}}, not {value!r}")
        for inner, setting in value.items():
            if inner == "tp_size":
                yield "mp_size", setting if value.get("enabled", True) else 1
            elif inner in ("tp_group", "mpu", "tp_grain_size"):
                yield inner, setting
            elif inner != "enabled":
                yield f"{key}.{inner}", setting


def _asks_for_something(key: str, value: Any) -> bool:
    if key == "training_mp_size":
        return value != 1
    if key == "moe_experts":
        return value not in (1, [1])
    if key == "moe_type":
        return value != "standard"
    if not isinstance(value, Mapping):
        return bool(value)
    # DeepSpeed's own defaults have `enabled: true` in the moe and quant sections, with nothing under it.
    if key == "moe":
        return bool(value.get("enabled", True)) and _asks_for_something("moe_experts", value.get("moe_experts", 1))
    if key == "quant":
        weight = value.get("weight")
        post_init = isinstance(weight, Mapping) and weight.get("post_init_quant")
        return bool(value.get("enabled", True) and post_init)
    if key == "zero":
        return bool(value.get("stage") or value.get("offload_param"))
    return any(value.values())
