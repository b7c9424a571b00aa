"""`InferenceConfig`: what the model is, and how to run it."""

import difflib
import json
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Literal, Self

import torch
from pydantic import BaseModel, ConfigDict, Field, ValidationInfo, field_serializer, field_validator, model_validator

from .deepspeed_keys import KEYS, TENSOR_PARALLEL, translate

Activation = Literal["none", "gelu", "gelu_tanh", "relu", "relu2", "silu", "quick_gelu"]

INT4_DTYPE: torch.dtype = torch.int4  # type: ignore[attr-defined]  # torch's stubs lack it.
DTYPE_NAMES = {torch.float32: "fp32", torch.float16: "fp16", torch.bfloat16: "bf16"}
DTYPE_NAMES |= {torch.int8: "int8", INT4_DTYPE: "int4"}
"""The short name of each dtype, from the most precise to the least."""
DTYPES = {
    **{name: dtype for dtype, name in DTYPE_NAMES.items()},
    **{"float32": torch.float32, "float": torch.float32, "float16": torch.float16, "half": torch.float16},
    **{"bfloat16": torch.bfloat16, "bfloat": torch.bfloat16},
}


def floating_dtype(requested: torch.dtype | None, model_dtype: torch.dtype, device: torch.device | None) -> torch.dtype:
    """Return the dtype of the outputs when a model in `model_dtype` is run in the `requested` weight format."""
    if requested is not None and requested.is_floating_point:
        return requested
    on_gpu = device is not None and device.type == "cuda"
    return torch.float16 if requested is not None and on_gpu and model_dtype == torch.float32 else model_dtype


class Batches:
    """The user's inputs for calibration: a dict of keyword arguments, a tuple of positional ones, or one tensor for
    each call. A config compares them by identity."""

    def __init__(self, batches: Any) -> None:
        if isinstance(batches, str | bytes) or not isinstance(batches, Iterable):
            raise ValueError(f"calibrate takes True, False, 'thorough' or batches of model inputs, not {batches!r:.60}")
        self.inputs = list([batches] if isinstance(batches, Mapping | torch.Tensor) else batches)
        if not self.inputs:
            raise ValueError("calibrate was given no batches. A generator is used up by the first config that reads it")
        for batch in self.inputs:
            if not isinstance(batch, Mapping | tuple | torch.Tensor):
                raise ValueError(
                    "A batch for calibrate is a dict of the model's inputs, as from tokenizer(text, "
                    f"return_tensors='pt'), a tuple of its arguments or one tensor; not a {type(batch).__name__}"
                )

    def __repr__(self) -> str:
        return f"<{len(self.inputs)} batches>"


class _Frozen(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", arbitrary_types_allowed=True, allow_inf_nan=False)


class Architecture(_Frozen):
    """What the model is. A size of 0 (or DeepSpeed's -1) means "not given"."""

    hidden_size: int = Field(default=0, ge=-1)
    intermediate_size: int = Field(default=0, ge=-1)
    heads: int = Field(default=0, ge=-1)
    num_kv: int = Field(default=0, ge=-1, description="Key and value heads; by default one for each query head")
    head_dim: int = Field(default=0, ge=-1, description="By default hidden_size / heads")
    num_hidden_layers: int = Field(default=0, ge=-1)

    layer_norm_eps: float = Field(default=1e-12, ge=0)
    pre_layer_norm: bool = True
    norm_type: Literal["layer_norm", "rms_norm"] = "layer_norm"
    zero_centered_norm: bool = Field(default=False, description="The gain of every norm is 1 + weight")

    scale_attention: bool = True
    scale_attn_by_inverse_layer_idx: bool = False
    triangular_masking: bool = True
    local_attention: bool = False
    window_size: int = Field(default=256, ge=1)
    local_layers: tuple[int, ...] | None = Field(
        default=None, description="The layers that keep the window; by default all"
    )
    alibi: bool = False
    rotary_dim: int = Field(default=0, ge=-1)
    rope_theta: float = Field(default=10000.0, gt=0)
    rotate_every_two: bool = Field(default=False, description="RoPE pairs neighbouring channels, not the two halves")

    activation: Activation = "gelu"
    gated_mlp: bool = False
    parallel_residual: bool = Field(default=False, description="The attention and the MLP both read the block's input")
    embedding_scale: float = 1.0

    @property
    def kv_heads(self) -> int:
        return self.num_kv if self.num_kv > 0 else self.heads

    @property
    def head_size(self) -> int:
        return self.head_dim if self.head_dim > 0 else self.hidden_size // max(self.heads, 1)

    def window(self, layer: int) -> int:
        """Return how many keys a query of this layer sees, itself included, or 0 for all."""
        local = self.local_attention and (self.local_layers is None or layer in self.local_layers)
        return self.window_size if local else 0

    @field_validator("norm_type", mode="before")
    @classmethod
    def _parse_norm_type(cls, value: Any) -> Any:
        name = str(getattr(value, "name", value)).lower()
        return {"layernorm": "layer_norm", "rmsnorm": "rms_norm"}.get(name, name)

    @model_validator(mode="after")
    def _check_sizes(self) -> Self:
        if self.heads <= 0:
            return self
        if self.heads % self.kv_heads:
            raise ValueError(f"heads={self.heads} is not a multiple of num_kv={self.num_kv}")
        if self.hidden_size > 0 and self.head_dim <= 0 and self.hidden_size % self.heads:
            raise ValueError(f"hidden_size={self.hidden_size} is not a multiple of heads={self.heads}: set head_dim")
        if self.rotary_dim > 0 and (self.rotary_dim % 2 or self.rotary_dim > self.head_size > 0):
            raise ValueError(f"rotary_dim={self.rotary_dim} must be even and at most the head size, {self.head_size}")
        return self


class Execution(_Frozen):
    """How to run the model."""

    dtype: torch.dtype | None = Field(default=None, description="The weight format; by default the model's own")
    calibrate: bool | Literal["thorough"] | Batches | None = Field(
        default=None, description="Measure activations before quantizing; on by default. 'thorough' adds error feedback"
    )
    keep_precision: tuple[str, ...] = Field(default=(), description="Globs of the modules that are not quantized")
    kv_dtype: torch.dtype | None = Field(default=None, description="The cache's format: a floating dtype or int8")
    device: torch.device | None = Field(default=None, description="By default the model's own")
    mp_size: int = Field(default=1, ge=1)
    tp_group: Any = Field(default=None, exclude=True)
    replace_with_kernel_inject: bool = True
    enable_cuda_graph: bool = True
    max_out_tokens: int = Field(
        default=1024, ge=1, description="The most cache slots reserved ahead of need; never a limit"
    )
    speculate: bool = Field(
        default=True, description="Draft from the text and a checkpoint's MTP head; the tokens stay the same"
    )
    draft_model: Any = Field(
        default=None, description="A small model that drafts for every request: an id, a path or a converted model"
    )
    prefix_cache_mb: float = Field(
        default=512, ge=0, description="Memory for keys and values kept from earlier requests; 0 turns reuse off"
    )
    self_check: bool = Field(default=True, description="Compare with the stock model in init_inference")
    allow_linear: bool = Field(
        default=True, description="Run a model that cannot be fused on packed linear layers, and do not refuse it"
    )
    skip_padding: bool | Literal["auto"] = Field(
        default="auto", description="Leave zeros at padded positions: always, never, or where nothing can read them"
    )
    stock_sampling: bool = Field(default=False, description="Sample in transformers' loop, for its exact seeded stream")

    @property
    def activation_dtype(self) -> torch.dtype:
        """The floating dtype of the tensors that a standalone op makes."""
        return floating_dtype(self.dtype, torch.float32, self.device)

    @property
    def calibrates(self) -> bool:
        if self.dtype is None or self.dtype.is_floating_point:
            return False
        return self.calibrate is None or bool(self.calibrate)

    @field_validator("dtype", "kv_dtype", mode="before")
    @classmethod
    def _parse_dtype(cls, value: Any, info: ValidationInfo) -> torch.dtype | None:
        name = str(value).strip().lower().removeprefix("torch.")
        if value is None or name == "auto":
            return None
        allowed = [choice for choice in DTYPE_NAMES.values() if choice != "int4" or info.field_name == "dtype"]
        if name not in DTYPES or DTYPE_NAMES[DTYPES[name]] not in allowed:
            raise ValueError(f"{info.field_name} {value!r} is not supported: use {', '.join(allowed)} or auto")
        return DTYPES[name]

    @field_validator("calibrate", mode="before")
    @classmethod
    def _parse_calibrate(cls, value: Any) -> Any:
        if isinstance(value, str):
            if value.strip().lower() == "thorough":
                return "thorough"
            value = {"auto": None, "true": True, "false": False}.get(value.strip().lower(), value)
        return value if value is None or isinstance(value, int | Batches) else Batches(value)

    @field_validator("draft_model", mode="before")
    @classmethod
    def _parse_draft_model(cls, value: Any) -> Any:
        value = os.fspath(value) if isinstance(value, os.PathLike) else value
        if not (value is None or isinstance(value, torch.nn.Module) or (isinstance(value, str) and value.strip())):
            raise ValueError(f"draft_model takes a model's id, a path or a converted model, not {value!r:.60}")
        return value

    @field_validator("keep_precision", mode="before")
    @classmethod
    def _parse_patterns(cls, value: Any) -> Any:
        return () if value is None else (value,) if isinstance(value, str) else value

    @field_validator("skip_padding", mode="before")
    @classmethod
    def _parse_skip_padding(cls, value: Any) -> Any:
        return value.strip().lower() if isinstance(value, str) else value

    @field_validator("device", mode="before")
    @classmethod
    def _parse_device(cls, value: Any) -> torch.device | None:
        try:
            return None if value is None else torch.device(value.strip().lower() if isinstance(value, str) else value)
        except (RuntimeError, TypeError) as error:
            raise ValueError(f"{value!r} is not a torch device such as 'cpu' or 'cuda:0'") from error

    @field_serializer("calibrate", when_used="json-unless-none")
    def _serialize_calibrate(self, value: bool | str | Batches) -> bool | str:
        return value if isinstance(value, str) else bool(value)

    @field_serializer("draft_model", when_used="json-unless-none")
    def _serialize_draft_model(self, value: Any) -> str | None:
        return value if isinstance(value, str) else getattr(value, "name_or_path", None) or None

    @field_serializer("dtype", "kv_dtype", "device", when_used="json-unless-none")
    def _serialize_as_str(self, value: torch.dtype | torch.device) -> str:
        return str(value)


class InferenceConfig(Architecture, Execution):
    """The one flat, frozen config that every op takes. It reads DeepSpeed's keys too."""

    @model_validator(mode="before")
    @classmethod
    def _deepspeed_keys(cls, values: Any) -> Any:
        if not isinstance(values, Mapping):
            return values
        values = translate(values)
        if unknown := [key for key in values if key not in cls.model_fields]:
            raise ValueError("; ".join(_unknown_key(str(key), [*cls.model_fields, *KEYS]) for key in unknown))
        return values


def _unknown_key(key: str, known: list[str]) -> str:
    close = difflib.get_close_matches(key.strip().lower(), known, n=1, cutoff=0.7)
    return f"unknown config key {key!r}" + (f" (did you mean {close[0]!r}?)" if close else "")


DeepSpeedInferenceConfig = InferenceConfig
ConfigSource = InferenceConfig | Mapping[str, Any] | str | os.PathLike[str] | None


def load_config(source: ConfigSource, **overrides: Any) -> InferenceConfig:
    """Build a config from another config, a dict or a JSON file. The keyword arguments override its values."""
    values: Mapping[str, Any]
    if isinstance(source, InferenceConfig):
        values = {name: getattr(source, name) for name in source.model_fields_set}
    elif isinstance(source, str | os.PathLike):
        values = _read_json(Path(source))
    elif source is None or isinstance(source, Mapping):
        values = source or {}
    else:
        raise TypeError(f"config must be an InferenceConfig, a dict or a JSON file's path, not {type(source).__name__}")
    kept = {key: value for key, value in values.items() if key not in overrides or key in TENSOR_PARALLEL}
    return InferenceConfig.model_validate(translate(kept) | translate(overrides))


def _read_json(path: Path) -> dict[str, Any]:
    data = path.read_bytes()
    if not data.strip():
        raise ValueError(f"{path} is empty: a config with no settings is {{}}")
    try:
        values = json.loads(data)
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(values, dict):
        raise ValueError(f"{path} must hold a JSON object of config keys")
    return values
