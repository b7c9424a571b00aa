"""What a family says about a Hugging Face base model: its spec, and the conventions of its forward.

Paths are relative to the base model. A family reads the model and never changes it. It reads no weight, so a model
without weights will do; but it may read modules, since those are what transformers follows.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from ..batching.packing import Inputs
from ..cached import cached_property
from ..config import Activation
from ..spec import (
    UNSCALED_LOGITS,
    AttentionSpec,
    Layer,
    LogitsSpec,
    MlpSpec,
    MoeSpec,
    NormSpec,
    Op,
    Ref,
    StackSpec,
    Sublayer,
)


class UnsupportedModel(ValueError):
    """The model cannot be run correctly, or not fused if that was demanded. It was left as it was."""


Arguments = dict[str, Any]
"""The arguments of a forward, by name."""


@dataclass(frozen=True)
class Stem:
    """The modules that turn an image or a sound into embeddings. They stay in torch."""

    argument: str
    """The name of the forward's argument that holds the image or sound."""
    embed: Callable[[Any, Arguments], torch.Tensor]
    """Maps the body and its arguments to `[batch, length, width]` embeddings."""
    blocks: str
    """The path of the list of blocks, from the body."""
    cos_sin: Callable[[Arguments], torch.Tensor] | None = None
    """Returns each token's cosines and then its sines, if the model makes those of its rotary embedding itself."""


@dataclass(frozen=True)
class Wrapper:
    """What a multimodal base model adds to the text model inside it."""

    is_described: bool
    """Whether it is known to leave text as it is. Otherwise its own forward prepares every input."""
    arguments: frozenset[str]
    """The arguments of its forward that the text model lacks, such as images and their token types."""
    ignores: tuple[str, ...]
    """Those of the `arguments` that have no effect on text."""
    placeholders: frozenset[int]
    """The tokens that it does not embed as the text model does."""
    position_offsets: str
    """The name of an attribute that it may add to the positions of the tokens after a cache."""
    config_arguments: tuple[str, ...]
    """The arguments whose defaults come from its own config, and not from the text model's."""
    loads_towers: bool
    """Its users nearly always pass images, so its vision tower is packed with the text model and not on first use."""
    split_images: Callable[[Arguments], Iterable[Arguments]] | None
    """Splits the arguments of its `get_image_features` into those for each image."""

    def find_placeholder(self, token_ids: Iterable[int]) -> int | None:
        return min(self.placeholders.intersection(token_ids), default=None)


def _pooler(body: Any, hidden: torch.Tensor, given: Arguments) -> torch.Tensor | None:
    pooler = body._modules.get("pooler")
    return None if pooler is None else pooler(hidden)


@dataclass(frozen=True)
class Family:
    stack: StackSpec
    output: str = "BaseModelOutputWithPast"
    """The class that the forward returns: a name in `transformers.modeling_outputs`, or else "models.module:name"."""
    body: str = ""
    """The module whose forward is replaced, if not the base model itself."""
    positions: Callable[[Inputs], torch.Tensor] | None = None
    """Each token's row of the position table, where that is not `position_ids` or a count from 0. Its mask is 2-D."""
    generates_past_padding: bool = False
    """An encoder-decoder's `generate` counts positions over the decoder's mask, as that of a decoder alone does."""
    types_are_tokens: bool = False
    """`token_type_ids`, if given, are looked up among the token embeddings."""
    packed_sequences: bool = True
    """Whether a restart of `position_ids` begins another sequence."""
    always_causal: bool = False
    """The causal mask and the windows hold whatever the caller's mask and `is_causal` say."""
    may_see_ahead: bool = True
    """`is_causal=False` has the same effect under every attention implementation."""
    logits: LogitsSpec = UNSCALED_LOGITS
    scales_embeddings: bool = False
    """The forward applies the embedding's scale, and so to `inputs_embeds` too. Otherwise the table's module does."""
    takes_deepstack: bool = False
    """The forward adds `deepstack_visual_embeds` to the outputs of its first layers."""
    always_caches: bool = False
    """The forward follows `use_cache` even if the stack is not causal."""
    pool: Callable[[Any, torch.Tensor, Arguments], torch.Tensor | None] = _pooler
    """Computes `pooler_output`, if the body has one."""
    pools_padding: bool = False
    """The pooler may read a padded position, so padding is never skipped."""
    always_pools: bool = False
    """With no pooler, the tuple of outputs has None in that place."""
    flattens: bool = False
    """The outputs have one axis for the batch, however many `input_ids` has."""
    stem: Stem | None = None
    kept: tuple[str, ...] = ("pooler",)
    """The body's children that `stem` and `pool` call, and that so stay as they are."""
    ignores: tuple[str, ...] = ()
    """Arguments that the forward takes and does not use."""
    ties_last_state: bool = True
    """The last of `hidden_states` comes after the final norm."""
    logits_bias: str = ""
    """The name of a buffer that a language model adds to the result of its head."""
    others: "tuple[Family, ...]" = ()
    """The model's further stacks, such as a decoder's encoder, or the vision tower beside a text tower."""
    name: str = ""
    """The name of a further stack, which packed folders store. The main stack has none."""
    wrapper: Wrapper | None = None
    """Set if the base model is multimodal. `body` is then its text model, and the spec's paths start from there."""

    @property
    def unwrapped(self) -> "Family":
        """The family with paths that start where the spec's do."""
        return self if self.wrapper is None else replace(self, body="", wrapper=None)

    @property
    def multi_axis_positions(self) -> bool:
        """Whether `position_ids` may have a leading axis for time, height and width."""
        return any(rope.axes for rope in self.stack.ropes)

    @property
    def stacks(self) -> tuple["Family", ...]:
        return (self, *self.others)

    @property
    def prefix(self) -> str:
        """The prefix of this stack's weights in the model's store."""
        return f"{self.name}." if self.name else ""

    def fuses(self, path: str) -> bool:
        """Whether our kernels stand for the module at this path, which is then never called."""
        inside = f"{path}.".startswith(f"{self.body}.".lstrip("."))
        if inside and not path.removeprefix(self.body).lstrip(".").startswith(self.kept):
            return True
        return any(stack.fuses(path) for stack in self.others)

    def follows(self, is_causal: bool | None) -> bool:
        """Tell whether our kernels match stock under the `is_causal` of a call or of the config.

        In an encoder, only SDPA on a batch with no padding heeds `is_causal=True`."""
        return is_causal in (None, self.stack.causal) or (self.stack.causal and self.may_see_ahead)

    @cached_property
    def longrope_switch(self) -> int | None:
        """The number of positions beyond which longrope changes its frequencies; None without longrope."""
        return min((rope.long_after for rope in self.stack.ropes if rope.long_after is not None), default=None)


def combine_stacks(main: Family | None, **named: Family | None) -> Family:
    """Join a model's stacks. Some of its classes lack some of them; the first that is present is the main one."""
    present = [(name, stack) for name, stack in [("", main), *named.items()] if stack is not None]
    if not present:
        raise UnsupportedModel("It has none of its family's stacks: convert the whole model")
    (_, first), *others = present
    return replace(first, others=tuple(replace(stack, name=name) for name, stack in sorted(others)))


def linear(*paths: str) -> Ref:
    return Ref(paths)


def vector(path: str, name: str) -> Ref:
    """Describe a small parameter or buffer of the module at `path`."""
    return Ref((path,), parameter=name, bias=False)


def interleaved_qkv(path: str, kv_heads: int, head_size: int, group: int = 1) -> Ref:
    """Describe a module that holds the first KV head's `group` of queries, its key and its value, then the second's."""
    starts, keys = range(0, kv_heads * (group + 2) * head_size, (group + 2) * head_size), group * head_size
    parts = (0, keys), (keys, keys + head_size), (keys + head_size, keys + 2 * head_size)
    return Ref((path,), order=tuple(range(start + a, start + b) for a, b in parts for start in starts))


def multi_head(qkv: Ref, out: Ref, width: int, heads: int, **fields: Any) -> AttentionSpec:
    """Describe multi-head attention whose heads divide the width, by default with the usual scale."""
    if not 0 < heads <= width or width % heads:
        raise ValueError(f"hidden_size={width} is not a multiple of heads={heads}")
    size = width // heads
    return AttentionSpec(qkv, out, heads, heads, size, **{"scale": size**-0.5} | fields)


def projections(at: str, width: int, heads: int, out: str = "out_proj", **fields: Any) -> AttentionSpec:
    """Describe the attention of a module that has `q_proj`, `k_proj` and `v_proj`."""
    return multi_head(linear(*(f"{at}.{part}_proj" for part in "qkv")), linear(f"{at}.{out}"), width, heads, **fields)


def pre_norm(mixer: Op, mlp: MlpSpec | MoeSpec, norms: Sequence[NormSpec | None], parallel: bool = False) -> Layer:
    return Sublayer(mixer, pre_norm=norms[0]), Sublayer(mlp, pre_norm=norms[1], reads_block_input=parallel)


def post_norm(attention: AttentionSpec, mlp: MlpSpec, norms: list[NormSpec]) -> Layer:
    return Sublayer(attention, post_norm=norms[0]), Sublayer(mlp, post_norm=norms[1])


def positive(config: Any, field: str) -> float:
    """Read a bound or a soft cap. Where the config has None, a spec has 0."""
    if (value := getattr(config, field, None)) is not None and not value > 0:
        raise UnsupportedModel(f"{field}={value!r} is not supported: it must be above 0, or None")
    return float(value or 0)


def is_sliding(kind: str) -> bool:
    if kind not in ("full_attention", "sliding_attention"):
        raise UnsupportedModel(f"layer_types has {kind!r}; only full_attention and sliding_attention are supported")
    return kind == "sliding_attention"


def is_linear_attention(kind: str) -> bool:
    if kind not in ("full_attention", "linear_attention"):
        raise UnsupportedModel(f"layer_types has {kind!r}; only full_attention and linear_attention are supported")
    return kind == "linear_attention"


def window(config: Any, field: str) -> int:
    """Read the size of a sliding window that some layer uses."""
    if (size := getattr(config, field)) is None or size < 1:
        raise UnsupportedModel(f"{field}={size!r} leaves the sliding layers with no keys")
    return size


_ACTIVATIONS: dict[str, Activation] = {
    **dict.fromkeys(["gelu", "gelu_python"], "gelu"),
    **dict.fromkeys(["gelu_new", "gelu_fast", "gelu_pytorch_tanh", "gelu_python_tanh", "gelu_accurate"], "gelu_tanh"),
    **dict.fromkeys(["silu", "swish"], "silu"),
    "quick_gelu": "quick_gelu",
    "relu": "relu",
    "relu2": "relu2",
    "linear": "none",
}


def activation(config: Any, field: str) -> Activation:
    name = getattr(config, field)
    if not isinstance(name, str) or name not in _ACTIVATIONS:
        raise UnsupportedModel(f"{field}={name!r} is not supported; these are: {', '.join(_ACTIVATIONS)}")
    return _ACTIVATIONS[name]


def require_silu(config: Any, field: str) -> None:
    if activation(config, field) != "silu":
        raise UnsupportedModel(
            f"{field}={getattr(config, field)!r} is not supported for {config.model_type}, only 'silu'"
        )


def require(config: Any, **expected: Any) -> None:
    """Refuse a config in which one of these fields is present with another value."""
    for field, value in expected.items():
        if (found := getattr(config, field, value)) != value:
            raise UnsupportedModel(f"{field}={found!r} is not supported for {config.model_type}, only {value!r}")
