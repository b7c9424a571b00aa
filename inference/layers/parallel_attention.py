"""`TensorParallelAttention`: the attention of a block by itself, for models that are not from transformers."""

import torch
from torch import nn

from ..architecture import standalone_attention
from ..batching.packing import Batch, Inputs, pack_batch
from ..cache.dense import KVCache
from ..cache.layout import CacheLayout, ModelStates
from ..cache.view import DenseView
from ..config import DTYPE_NAMES, InferenceConfig
from ..distributed import groups
from ..runtime import backend
from ..runtime.target import Target
from ..runtime.tracing import refuse_tracing, transform
from ..weights.entries import attention_entries
from ..weights.precision import Precision
from ..weights.source import TensorSource
from ..weights.store import pack
from .arena import Arena
from .attention import Attention
from .positions import RotaryEmbedding

_CHUNK = 512


class TensorParallelAttention(nn.Module):
    """Self-attention whose heads are split over `config.mp_size` ranks, with one all-reduce after the projection.

    Every rank passes the full weights, laid out as in `nn.Linear`, and keeps a packed copy of its own heads alone.
    `qkv_weight` is `[(heads + 2 * num_kv) * head_dim, hidden_size]`: all query heads, then all key heads, then all
    value heads. `out_weight` is `[hidden_size, heads * head_dim]`. `layer` is the index that `local_layers` and
    `scale_attn_by_inverse_layer_idx` read.
    """

    def __init__(
        self,
        config: InferenceConfig,
        qkv_weight: torch.Tensor,
        out_weight: torch.Tensor,
        qkv_bias: torch.Tensor | None = None,
        out_bias: torch.Tensor | None = None,
        *,
        layer: int = 0,
    ) -> None:
        super().__init__()
        if not isinstance(config, InferenceConfig):
            raise TypeError(f"TensorParallelAttention takes an InferenceConfig, not {type(config).__name__}")
        if config.hidden_size <= 0 or config.heads <= 0:
            raise ValueError("TensorParallelAttention needs hidden_size and heads in its config")
        if layer < 0:
            raise ValueError(f"layer={layer} is negative")
        _check_floating(qkv_weight=qkv_weight, out_weight=out_weight)
        biases = {name: bias for name, bias in (("qkv", qkv_bias), ("out", out_bias)) if bias is not None}
        _check_floating(**{f"{name}_bias": bias for name, bias in biases.items()})
        device = groups.local_device(config, qkv_weight.device)
        self._target = target = Target.resolve(config, backend.indexed(device))
        self.config, self._ranks = config, groups.join(config, target)
        precision = Precision.resolve(config.dtype, qkv_weight.dtype, device, config.kv_dtype)

        spec, ropes = standalone_attention(config, layer)
        name, states = "layers.0.attention", ModelStates(target.device)
        matrices = {f"{name}.qkv": qkv_weight.detach(), f"{name}.out": out_weight.detach()}
        source = TensorSource(matrices, {f"{name}.{part}.bias": bias for part, bias in biases.items()})
        entries = list(attention_entries(name, spec, config.hidden_size, self._ranks))
        with torch.inference_mode(False), torch.autocast(device.type, enabled=False):
            store = pack(entries, source, precision, self._ranks, target)
            self._attention = Attention(spec, name, 0, states, store, target, ropes)
        self._layout = CacheLayout(states, precision.cache)
        self._ropes = [RotaryEmbedding(rope) for rope in ropes]

    @property
    def heads(self) -> range:
        """The query heads that this rank holds."""
        return self._attention.own_heads

    def new_cache(self) -> KVCache:
        """An empty cache for this rank's KV heads. It grows as calls add to it; its `length` counts the tokens."""
        return KVCache.empty(1)

    def forward(
        self,
        hidden_states: torch.Tensor,
        attention_mask: torch.Tensor | None = None,
        *,
        residual: torch.Tensor | None = None,
        position_ids: torch.Tensor | None = None,
        cache: KVCache | None = None,
    ) -> torch.Tensor:
        """`attention(hidden_states) @ out_weight.T + out_bias + residual`, `[B, T, hidden_size]`, on every rank.

        `attention_mask` is `[B, cached + T]` with 0 at padding, or an additive 4-D mask that replaces the config's
        causal mask and window. `position_ids`, for RoPE, count on from the cached tokens by default.
        """
        refuse_tracing("TensorParallelAttention")
        if not torch.compiler.is_dynamo_compiling() and (active := transform()):
            raise RuntimeError(f"TensorParallelAttention cannot run under {active}")
        with self._ranks.call():
            return self._attend(hidden_states, attention_mask, residual, position_ids, cache)

    def _attend(
        self,
        hidden_states: torch.Tensor,
        attention_mask: torch.Tensor | None,
        residual: torch.Tensor | None,
        position_ids: torch.Tensor | None,
        cache: KVCache | None,
    ) -> torch.Tensor:
        self._check(hidden_states, residual, cache)
        rows, length, width = hidden_states.shape
        result = hidden_states.new_empty(rows, length, width)
        if not result.numel():
            return result
        cache = cache or self.new_cache()
        inputs = Inputs(
            rows,
            length,
            mask=attention_mask,
            positions=position_ids,
            past=cache.length,
            causal=self.config.triangular_masking,
            keep_padding=True,
        )
        batch = pack_batch(inputs, result.device)
        view = cache.reserve(self._layout.kv_shapes, rows, batch.past + length)
        with torch.no_grad(), torch.autocast(result.device.type, enabled=False), self._ranks.forward_pass():
            self._run(batch, view, hidden_states, residual, result.view(-1, width))
        cache.commit(view, batch.past + length)
        return result

    def _run(
        self, batch: Batch, cache: DenseView, x: torch.Tensor, residual: torch.Tensor | None, out: torch.Tensor
    ) -> None:
        attention, rotary_dims = self._attention, [rope.dim for rope in self._ropes]
        x, residual = x.flatten(0, 1), None if residual is None else residual.flatten(0, 1)
        rows = slice(0, 0)
        for table in batch.chunks(_CHUNK, whole_sequences=not batch.causal):
            self._ranks.agree("input", table.tobytes(), batch.rows, batch.length)
            rows = slice(rows.stop, rows.stop + len(table))
            arena = Arena(len(table), self.config.hidden_size, attention.scratch, self._layout, rotary_dims)
            cos_sin = [rope.cos_sin(table["position"], batch.past + batch.length) for rope in self._ropes]
            arena.step.load(table, cache, cos_sin, batch.dense)
            added = None if residual is None else residual[rows].float().contiguous()
            attention.begin(arena, arena.hidden.copy_(x[rows]), None)
            attention.end(arena, added, arena.middle)
            out[rows] = arena.middle

    def _check(self, x: torch.Tensor, residual: torch.Tensor | None, cache: KVCache | None) -> None:
        tensors = {"hidden_states": x} | ({} if residual is None else {"residual": residual})
        _check_floating(**tensors)
        width, device = self.config.hidden_size, self._target.device
        for name, tensor in tensors.items():
            if tensor.dim() != 3 or tensor.shape != (*x.shape[:2], width):
                raise ValueError(f"{name} has shape {list(tensor.shape)}, not [batch, length, {width}]")
            if tensor.device != device:
                raise ValueError(f"{name} is on {tensor.device}, but the weights are on {device}")
            if tensor.requires_grad and torch.is_grad_enabled():
                raise RuntimeError(f"{name} needs a gradient, and this block has no backward: use torch.no_grad()")
        if cache is not None and not isinstance(cache, KVCache):
            raise TypeError(f"cache must come from new_cache(), not be a {type(cache).__name__}")


def _check_floating(**tensors: torch.Tensor) -> None:
    for name, tensor in tensors.items():
        if not isinstance(tensor, torch.Tensor) or tensor.dtype not in DTYPE_NAMES or not tensor.is_floating_point():
            found = getattr(tensor, "dtype", type(tensor).__name__)
            raise TypeError(f"{name} must be an fp32, fp16 or bf16 tensor, not {found}")
