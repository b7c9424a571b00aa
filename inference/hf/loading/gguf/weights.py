"""Finds each of a model's weights in a GGUF file, and undoes what llama.cpp's converter did to it."""

import mmap
import re
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import gguf
import torch
from torch import Tensor

from ....families.family import UnsupportedModel
from ....system.resident import MappedPages
from ....weights.joined import Joined
from ....weights.layout import row_chunks
from ....weights.lazy import LazyMatrix
from ..prequantized import FileWeights
from . import rope
from .blocks import FLOAT_TYPES
from .file import GgufFile
from .tensors import FileTensor

_PAIRED_ROPE = ("granite", "llama", "mistral3", "smollm3")
"""The architectures whose queries and keys are reordered, so that RoPE turns neighbouring values together."""
_NORMS_PLUS_ONE = ("gemma", "gemma2", "gemma3", "qwen35", "qwen35moe")

_LAYER_NAMES = {
    "experts.down_proj": "ffn_down_exps.weight",
    "experts.down_proj_bias": "ffn_down_exps.bias",
    "experts.gate_up_proj": "ffn_gate_up_exps.weight",
    "experts.gate_up_proj_bias": "ffn_gate_up_exps.bias",
    "layer_scalar": "layer_output_scale.weight",
    "linear_attn.dt_bias": "ssm_dt.bias",
    "router.per_expert_scale": "ffn_down_exps.scale",
    "router.scale": "ffn_gate_inp.scale",
    "self_attn.sinks": "attn_sinks.weight",
}
"""The parameters that the `gguf` library has no name for, by the end of their path."""
_LAYER_TABLE = "per_layer_token_embd.weight"


def read_weights(file: GgufFile, skeleton: Any, dtype: torch.dtype) -> FileWeights:
    """Return the state of `skeleton`, a causal language model. Weights that the file lacks are left out."""
    reader = _WeightReader(file, skeleton.config, dtype)
    weights = {name: reader.read(name, like.shape) for name, like in skeleton.state_dict().items()}
    if unused := sorted(name for name in reader.unused if not _is_harmless(name, file, skeleton.config)):
        raise UnsupportedModel(
            f"{file.name} has {len(unused)} tensors that {type(skeleton).__name__} has no place for: {unused[:3]}"
        )
    return FileWeights({name: weight for name, weight in weights.items() if weight is not None}, reader.mapped)


def _is_harmless(name: str, file: GgufFile, config: Any) -> bool:
    if not (match := re.match(r"blk\.(\d+)\.(\w+)", name)):
        return name in rope.TENSORS
    layer, layers = int(match[1]), config.num_hidden_layers
    is_mtp_head = layers <= layer < file["block_count"]
    # Gemma 4's checkpoints have key and value projections even in the layers that read another layer's cache.
    shares_kv = layers - getattr(config, "num_kv_shared_layers", 0) <= layer < layers
    return is_mtp_head or (shares_kv and match[2] in ("attn_k", "attn_k_norm", "attn_v"))


class _WeightReader:
    def __init__(self, file: GgufFile, config: Any, dtype: torch.dtype) -> None:
        self._file, self._config, self._dtype = file, config, dtype
        architecture = next(key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == file.architecture)
        self._names = gguf.get_tensor_name_map(architecture, config.num_hidden_layers)
        self.unused, self.mapped = set(file.tensors), list(file.mapped)

    def read(self, name: str, shape: Sequence[int]) -> Tensor | None:
        """Return the parameter `name`. If it has another shape than `shape`, loading the model reports that."""
        stored_name = self._stored_name(name)
        if stored_name not in self._file.tensors and "ffn_gate_up_exps" in stored_name:
            parts = [self._take(stored_name.replace("gate_up", half)) for half in ("gate", "up")]
        else:
            parts = [self._take(stored_name)]
        tensors = [part for part in parts if part is not None]
        if len(tensors) < len(parts):
            return None
        if stored_name.endswith("_exps.weight"):
            return self._experts(stored_name, tensors)
        if len(tensors) == 2:  # gpt-oss's biases alternate between gate and up.
            return torch.stack([tensor.read() for tensor in tensors], -1).flatten(-2)
        tensor = tensors[0]
        if [size for size in tensor.shape if size != 1] != [size for size in shape if size != 1]:
            return torch.zeros((), dtype=self._dtype, device="cpu").expand(tensor.shape)
        if stored_name == _LAYER_TABLE:
            return LazyMatrix(self._float_table(tensor), self._dtype)
        order = self._row_order(name, shape[0])
        if len(shape) == 2 and shape[0] > 1:
            if name.endswith("linear_attn.out_proj.weight"):
                tensor = replace(tensor, column_order=self._value_head_order(1))
            return (tensor if order is None else tensor.take_rows(order)).lazy(self._dtype)
        values = self._original_values(name, tensor.read().view(*shape))
        return values if order is None else values[order]

    def _stored_name(self, name: str) -> str:
        if layer := re.search(r"layers\.(\d+)\.", name):
            for ending, stored in _LAYER_NAMES.items():
                if name.endswith(f".{ending}"):
                    return f"blk.{layer[1]}.{stored}"
        return self._names.get_name(name, try_suffixes=(".weight", ".bias")) or name

    def _take(self, stored_name: str) -> FileTensor | None:
        self.unused.discard(stored_name)
        return self._file.tensors.get(stored_name)

    def _experts(self, stored_name: str, stacks: list[FileTensor]) -> Tensor:
        """Join the experts of one tensor, or of a gate and an up tensor."""
        if len(stacks[0].shape) != 3 or stacks[0].shape != stacks[-1].shape:
            raise ValueError(f"{stored_name} of {self._file.name} has the shape {list(stacks[0].shape)}")
        experts = list(zip(*(stack.unbind() for stack in stacks), strict=True))
        is_gpt_oss = self._file.architecture == "gpt-oss"
        if is_gpt_oss and "gate_up" in stored_name:
            if len(stacks) == 1:
                raise UnsupportedModel(f"{self._file.name} has fused gate and up tensors, which gpt-oss does not take")
            experts = [(gate.interleave(up),) for gate, up in experts]
        return Joined([[part.lazy(self._dtype) for part in expert] for expert in experts], transposed=is_gpt_oss)

    def _original_values(self, name: str, values: Tensor) -> Tensor:
        if name.endswith(".A_log"):
            return values.neg().log()
        is_shifted = name.endswith("norm.weight") and not name.endswith("linear_attn.norm.weight")
        return values - 1 if is_shifted and self._file.architecture in _NORMS_PLUS_ONE else values

    def _row_order(self, name: str, rows: int) -> Tensor | None:
        """Return the stored row of each of the parameter's rows, or None if they are in order."""
        config = self._config
        if self._file.architecture in _PAIRED_ROPE and re.search(r"\.[qk]_proj\.", name):
            return torch.arange(rows, device="cpu").view(-1, config.head_dim // 2, 2).mT.flatten()
        if re.search(r"linear_attn\.(in_proj_[ab]\.|A_log|dt_bias)", name):
            return self._value_head_order(1)
        if re.search(r"linear_attn\.(in_proj_qkv|in_proj_z|conv1d)\.", name):
            values = self._value_head_order(config.linear_value_head_dim)
            before = rows - len(values)  # The queries and keys come first.
            return torch.cat([torch.arange(before, device="cpu"), before + values])
        return None

    def _value_head_order(self, head_size: int) -> Tensor:
        """Qwen3.5 keeps the value heads of a key head together. The file has the first of each, then the second."""
        values = torch.arange(self._config.linear_num_value_heads * head_size, device="cpu")
        return values.view(-1, self._config.linear_num_key_heads, head_size).transpose(0, 1).flatten()

    def _float_table(self, tensor: FileTensor) -> Tensor:
        """Return Gemma 4's per-layer embeddings, which the kernels read as floats from a mapped file. They are half of
        the model, so quantized ones are unpacked into a temporary file of 16-bit floats, and not into memory."""
        if tensor.type_name in FLOAT_TYPES:
            return tensor.rows[0 : tensor.shape[0]].view(FLOAT_TYPES[tensor.type_name])
        dtype = torch.bfloat16 if self._dtype is torch.bfloat16 else torch.float16
        lazy, pages = tensor.lazy(dtype), MappedPages(self.mapped)
        with tempfile.TemporaryFile() as scratch:
            for rows in row_chunks(len(lazy), lazy.shape[1], lazy.device):
                pages.reading(scratch.write(lazy[rows].view(torch.uint8).numpy().data))
            scratch.flush()
            table = torch.frombuffer(mmap.mmap(scratch.fileno(), 0, access=mmap.ACCESS_COPY), dtype=dtype)
        self.mapped.append(table)
        return table.view(tensor.shape)
