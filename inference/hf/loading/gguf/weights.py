"""Finds each of a model's weights in a GGUF file, and undoes what llama.cpp's converter did to it."""

import mmap
import re
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from math import prod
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
from . import latent, rope
from .blocks import FLOAT_TYPES
from .file import GgufFile
from .tensors import FileTensor

_PAIRED_ROPE = ("granite", "granitehybrid", "llama", "mistral3", "smollm3")
"""The architectures whose queries and keys are reordered, so that RoPE turns neighbouring values together."""
_NORMS_PLUS_ONE = ("gemma", "gemma2", "gemma3", "qwen35", "qwen35moe")

_LAYER_NAMES = {
    "experts.down_proj": "ffn_down_exps.weight",
    "experts.down_proj_bias": "ffn_down_exps.bias",
    "experts.gate_up_proj": "ffn_gate_up_exps.weight",
    "experts.gate_up_proj_bias": "ffn_gate_up_exps.bias",
    "feed_forward.expert_bias": "exp_probs_b.bias",
    "gate.e_score_correction_bias": "exp_probs_b.bias",
    "layer_scalar": "layer_output_scale.weight",
    "linear_attn.dt_bias": "ssm_dt.bias",
    "mamba.dt_bias": "ssm_dt.bias",
    "block_sparse_moe.router.weight": "ffn_gate_inp.weight",
    "router.per_expert_scale": "ffn_down_exps.scale",
    "router.scale": "ffn_gate_inp.scale",
    "self_attn.sinks": "attn_sinks.weight",
    "shared_mlp.input_linear.weight": "ffn_gate_up_shexp.weight",
    "shared_mlp.output_linear.weight": "ffn_down_shexp.weight",
}
"""The parameters that the `gguf` library has no name for, by the end of their path."""
_MERGED = {
    "attn_qkv": ("attn_q", "attn_k", "attn_v"),
    "attn_qkv_gate": ("attn_qkv", "attn_gate"),
    "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
}
"""The tensors that some converters make by stacking the rows of others."""
_HALVES = {"ffn_gate_up": ("ffn_gate", "ffn_up"), "attn_kv_b": ("attn_k_b", "attn_v_b")}
"""The parameters that a file may hold as two tensors."""
_LAYER_TABLE = "per_layer_token_embd.weight"


def read_weights(file: GgufFile, skeleton: Any, dtype: torch.dtype) -> FileWeights:
    """Return the state of `skeleton`, a causal language model. Weights that the file lacks are left out."""
    shapes = {name: like.shape for name, like in skeleton.state_dict().items()}
    reader = _WeightReader(file, skeleton.config, dtype)
    reader.split_merged(shapes)
    weights = {name: reader.read(name, shape) for name, shape in shapes.items()}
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
        self.unused, self.mapped = dict(file.tensors), list(file.mapped)

    def split_merged(self, shapes: dict[str, torch.Size]) -> None:
        """Replace each merged tensor by its parts, if the parameters with these `shapes` are those parts."""
        rows = {self._stored_name(name): shape[0] for name, shape in shapes.items() if shape}
        for name, tensor in self._file.tensors.items():
            kind = name.rpartition(".")[0].rpartition(".")[2]
            parts = [name.replace(kind, part) for part in _MERGED.get(kind, ())]
            sizes = [rows.get(part, 0) for part in parts]
            if all(sizes) and sum(sizes) == tensor.shape[0]:
                self.unused |= dict(zip(parts, self.unused.pop(name).split(sizes), strict=True))

    def read(self, name: str, shape: Sequence[int]) -> Tensor | None:
        """Return the parameter `name`. If it has another shape than `shape`, loading the model reports that."""
        stored_name = self._stored_name(name)
        if not (tensors := self._take(stored_name)):
            return None
        if stored_name.endswith("_exps.weight"):
            return self._experts(stored_name, tensors)
        if stored_name.endswith("gate_up_exps.bias"):  # gpt-oss's alternate between gate and up.
            return torch.stack([tensor.read() for tensor in tensors], -1).flatten(-2)
        if len(tensors) == 2 and "attn_kv_b" in stored_name:
            return LazyMatrix(latent.join_halves(*tensors), self._dtype)
        tensor = tensors[0] if len(tensors) == 1 else tensors[0].concatenate(tensors[1])
        if stored_name == _LAYER_TABLE:
            return LazyMatrix(self._float_table(tensor), self._dtype)
        if re.search(r"\.c_(attn|fc|proj)\.weight", name):  # GPT-2's Conv1D.
            return tensor.lazy(self._dtype, transposed=True)
        return self._restored(name, tensor, shape)

    def _take(self, stored_name: str) -> list[FileTensor]:
        """Return a tensor, or the two halves that the file has in its place, or nothing."""
        halves = [
            stored_name.replace(whole, half) for whole in _HALVES if whole in stored_name for half in _HALVES[whole]
        ]
        names = [stored_name] if stored_name in self.unused else halves
        return [self.unused.pop(name) for name in names] if all(name in self.unused for name in names) else []

    def _restored(self, name: str, tensor: FileTensor, shape: Sequence[int]) -> Tensor:
        is_matrix = len(shape) == 2 and shape[0] > 1
        if tensor.shape != tuple(shape) if is_matrix else prod(tensor.shape) != prod(shape):
            return torch.zeros((), dtype=self._dtype, device="cpu").expand(tensor.shape)
        order = self._row_order(name, shape[0])
        if is_matrix:
            if name.endswith("linear_attn.out_proj.weight"):
                tensor = replace(tensor, column_order=self._value_head_order(1))
            return (tensor if order is None else tensor.reorder_rows(order)).lazy(self._dtype)
        values = self._original_values(name, tensor.read().view(*shape))
        return values if order is None else values[order]

    def _stored_name(self, name: str) -> str:
        if layer := re.search(r"layers\.(\d+)\.", name):
            for ending, stored in _LAYER_NAMES.items():
                if name.endswith(f".{ending}"):
                    # Without other experts, Granite's shared MLP is stored as an ordinary one.
                    return (
                        f"blk.{layer[1]}.{stored if self._file.get('expert_count') else stored.replace('_shexp', '')}"
                    )
        return self._names.get_name(name, try_suffixes=(".weight", ".bias")) or name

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
