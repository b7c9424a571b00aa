"""Reads a model's weights by its family's map, and then swaps them for handles on our packed copy."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import nn
from transformers.activations import ACT2FN
from transformers.pytorch_utils import Conv1D

from ...families import rope
from ...families.family import BlockMap, Matrix, ModelMap, UnsupportedModel
from ...layers.attention import AttentionWeights
from ...layers.mlp import MlpWeights
from ...layers.storage import Affine
from ...layers.transformer import Transformer, TransformerWeights
from ...weights.packed import Weight
from ..patching.parameter import PackedParameter, Source, refuse_loading, unpack_state
from .audit import EDITED, remedy

_STOCK_ACTIVATIONS = {"none": "linear", "gelu_tanh": "gelu_pytorch_tanh"}
_ACTIVATION_FIELDS = ("act", "act_fn", "activation", "activation_fn", "gelu_impl")


class WeightReader:
    def __init__(self, base: nn.Module, layout: ModelMap, head: Any) -> None:
        self._base, self._layout, self._head = base, layout, head
        self._small: list[torch.Tensor] = []

    def read(self) -> TransformerWeights:
        """Blocks are read one at a time, so that only one block's joined matrices exist at once."""
        layout = self._layout
        return TransformerWeights(
            words=self._module(layout.words, nn.Embedding).weight,
            blocks=map(self._block, layout.blocks),
            positions=self._table(layout.positions),
            types=None if layout.types == layout.words else self._table(layout.types),
            embedding_norm=self._norm(layout.embedding_norm),
            final_norm=self._norm(layout.final_norm),
            project_in=self._matrix(layout.project_in) if layout.project_in else None,
            project_out=self._matrix(layout.project_out) if layout.project_out else None,
            head=self._head and self._affine(_checked(self._head, "The LM head", nn.Linear)),
            frequencies=layout.frequencies,
        )

    def replace(self, model: nn.Module, packed: Transformer) -> None:
        """Leaves `model` with no second copy of a matrix, and no tensor whose change would go unnoticed."""
        storage = packed.storage
        sources: dict[int, Source] = {
            id(small): small.detach().to(storage.device, storage.dtype, copy=True).clone for small in self._small
        }
        sources.update(self._sources(packed))
        handles = {
            old: PackedParameter(sources[id(old)], old.shape, storage.dtype, storage.device)
            for old in model.parameters()
            if id(old) in sources
        }
        for module in model.modules():
            slots: dict[str, Any] = module._parameters
            slots.update({name: handles[old] for name, old in slots.items() if old in handles})
        for module in self._base.modules():
            for name, old in module._buffers.items():
                if old is not None and name not in rope.rewritten(module):
                    own = old.to(storage.device, copy=True)
                    module._buffers[name] = PackedParameter(own.clone, own.shape, own.dtype, own.device, False)
        for owner in {model, self._base}:
            owner.register_state_dict_post_hook(unpack_state)
            owner.register_load_state_dict_pre_hook(refuse_loading)

    def _sources(self, packed: Transformer) -> Iterator[tuple[int, Source]]:
        layout, dtype = self._layout, packed.storage.dtype
        yield id(self._module(layout.words, nn.Embedding).weight), partial(packed.words.unpack, dtype)
        if packed.head is not None:
            yield id(self._head.weight), partial(packed.head.unpack, dtype)
        pairs: list[tuple[Matrix | None, Weight | None, bool]] = [
            (layout.project_in, packed.project_in, True),
            (layout.project_out, packed.project_out, True),
        ]
        whole = packed.storage.ranks.size == 1
        for names, block in zip(layout.blocks, packed.blocks, strict=True):
            pairs += [(names.qkv, block.attention.qkv, whole), (names.attention_out, block.attention.out.weight, whole)]
            pairs += [(names.up, block.mlp.up, whole), (names.down, block.mlp.down.weight, whole)]
        for matrix, weight, complete in pairs:
            if matrix is None or weight is None:
                continue
            start = 0
            for module in self._linears(matrix):
                rows = slice(start, start := start + module.weight.shape[matrix.transposed])
                yield id(module.weight), partial(_unpack, weight, matrix, rows, dtype) if complete else _sharded

    def _block(self, names: BlockMap) -> tuple[AttentionWeights, MlpWeights]:
        self._check_activation(names.up.paths[0].rpartition(".")[0])
        norms = map(self._norm, (names.attention_norm, names.query_norm, names.key_norm))
        attention = AttentionWeights(self._matrix(names.qkv), self._matrix(names.attention_out), *norms)
        return attention, MlpWeights(self._matrix(names.up), self._matrix(names.down), self._norm(names.mlp_norm))

    def _check_activation(self, mlp: str) -> None:
        """The architecture comes from the config, which an edit after loading can leave at odds with the modules."""
        name = self._layout.architecture.activation
        x = torch.linspace(-8, 8, 65, dtype=torch.float32, device="cpu")
        expected = ACT2FN[_STOCK_ACTIVATIONS.get(name, name)](x)
        for field, module in self._base.get_submodule(mlp).named_children():
            if field.endswith(_ACTIVATION_FIELDS) and (list(module.parameters()) or not _computes(module, x, expected)):
                raise UnsupportedModel(f"{mlp}.{field} is a {type(module).__name__}, not the config's {name}. {EDITED}")

    def _module(self, path: str, kind: type) -> Any:
        try:
            return _checked(self._base.get_submodule(path), path, kind)
        except AttributeError:
            raise UnsupportedModel(f"The model has no module {path}, so it is not its family's stock model") from None

    def _linears(self, matrix: Matrix) -> list[Any]:
        return [self._module(path, Conv1D if matrix.transposed else nn.Linear) for path in matrix.paths]

    def _affine(self, module: Any) -> Affine:
        bias = getattr(module, "bias", None)
        self._small += [] if bias is None else [bias]
        return Affine(module.weight, bias)

    def _table(self, path: str | None) -> torch.Tensor | None:
        if path is None:
            return None
        self._small.append(self._module(path, nn.Embedding).weight)
        return self._small[-1]

    def _norm(self, path: str | None) -> Affine | None:
        if path is None:
            return None
        module, expected = self._module(path, nn.Module), self._layout.architecture.layer_norm_eps
        found = getattr(module, "variance_epsilon", getattr(module, "eps", None))
        if found != expected:
            raise UnsupportedModel(
                f"{path} ({type(module).__name__}) has the epsilon {found}, not the config's {expected}. {EDITED}"
            )
        norm = self._affine(module)
        self._small += [] if norm.weight is None else [norm.weight]
        return norm

    def _matrix(self, matrix: Matrix) -> Affine:
        modules = self._linears(matrix)
        weights = [module.weight.T if matrix.transposed else module.weight for module in modules]
        biases = [self._affine(module).bias for module in modules]
        bias = None
        if any(part is not None for part in biases):
            filled = [w.new_zeros(len(w)) if b is None else b for w, b in zip(weights, biases, strict=True)]
            bias = _join(filled, matrix.order)
        return Affine(_join(weights, matrix.order), bias)


def _checked(module: Any, name: str, kind: type) -> Any:
    """Subclasses of the linear layers are how adapters and quantizers change the arithmetic."""
    weight = getattr(module, "weight", None)
    stock_class = type(module) is kind if kind in (nn.Linear, Conv1D) else isinstance(module, kind)
    if not stock_class or (weight is not None and (type(weight) is not nn.Parameter or not weight.is_floating_point())):
        raise UnsupportedModel(
            f"{name} is a {type(module).__module__}.{type(module).__name__} with a {type(weight).__name__} weight, "
            f"not a stock floating-point layer. {remedy(module)}"
        )
    if weight is not None and weight.is_meta:
        raise UnsupportedModel(f"{name} has no values: it is on the meta device. Load the model without offloading.")
    return module


def _computes(module: nn.Module, x: torch.Tensor, expected: torch.Tensor) -> bool:
    return torch.allclose(module.forward(x.clone()), expected, rtol=0, atol=2e-5)  # The two GELUs differ by 5e-4.


def _join(parts: list[torch.Tensor], order: torch.Tensor | None) -> torch.Tensor:
    joined = parts[0] if len(parts) == 1 else torch.cat(parts)
    return joined if order is None else joined[order]


def _unpack(weight: Weight, matrix: Matrix, rows: slice, dtype: torch.dtype) -> torch.Tensor:
    values = weight.unpack(dtype)
    values = (values if matrix.order is None else values[matrix.order.argsort()])[rows]
    return (values.T if matrix.transposed else values).clone(memory_format=torch.contiguous_format)


def _sharded() -> torch.Tensor:
    raise RuntimeError("This rank holds only its shard of the block weights. Save or read the model before sharding.")
