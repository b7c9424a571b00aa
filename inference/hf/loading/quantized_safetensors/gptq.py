"""GPTQ, as AutoGPTQ, GPTQModel and auto-round write it.

`qweight` is `[inputs, outputs]`, packed along the inputs. `qzeros` is `[groups, outputs]`, packed along the outputs.
`g_idx` has each input's group, and with `desc_act` a group's inputs are not consecutive.
"""

import torch
from torch import Tensor

from ....families.family import UnsupportedModel
from .bits import unpack, unpack_columns, word_count
from .matrices import BlockGrid, IntegerMatrix, ReadRows
from .method import FLOATS, Method, Settings, Tensors, first_setting, group_sizes, refuse_extras

_BITS = 2, 3, 4, 8
_WORDS = (torch.int32,)


class Gptq(Method):
    name, default_dtype = "GPTQ", torch.float16

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        layout = first_setting(settings, "checkpoint_format", "format", default="gptq")
        layout = "marlin" if settings.get("is_marlin_format") else layout
        if layout not in ("gptq", "gptq_v2"):
            raise UnsupportedModel(f"its GPTQ format is {layout!r}, and only 'gptq' and 'gptq_v2' are supported")
        if settings.get("bits", 4) not in _BITS:
            raise UnsupportedModel(f"it has {settings['bits']} bits, and GPTQ is supported with 2, 3, 4 or 8")
        refuse_extras(settings)
        self._zeros_minus_one = layout == "gptq"
        self._by_gptqmodel = "gptqmodel" in str((settings.get("meta") or {}).get("quantizer")).lower()
        self._group_sizes = group_sizes(settings)
        stems = (
            settings.get("model_file_base_name"),
            f"gptq_model-{settings.get('bits')}bit-{settings.get('group_size')}g",
        )
        self.file_names = [f"{stem}.safetensors" for stem in stems if stem]

    def read(self, tensors: Tensors) -> None:
        for module in tensors.prefixes(".qweight"):
            with tensors.reading(module):
                tensors.put_layer(module, self._matrix(tensors, module))

    def _matrix(self, tensors: Tensors, module: str) -> IntegerMatrix:
        qweight = tensors.take(f"{module}.qweight", _WORDS, None, None)
        words, outputs = qweight.shape
        scales = tensors.take(f"{module}.scales", FLOATS, None, outputs)
        qzeros = tensors.take(f"{module}.qzeros", _WORDS, len(scales), None)
        g_idx = (
            tensors.take(f"{module}.g_idx", (torch.int32, torch.int64), None) if f"{module}.g_idx" in tensors else None
        )
        bits = 32 * qzeros.shape[1] // outputs if g_idx is None else 32 * words // len(g_idx)
        if bits not in _BITS or qzeros.shape[1] != word_count(outputs, bits):
            shapes = f"qweight {list(qweight.shape)} and qzeros {list(qzeros.shape)}"
            raise ValueError(f"{shapes} are not GPTQ's with 2, 3, 4 or 8 bits")
        inputs = 32 * words // bits if g_idx is None else len(g_idx)
        grid = BlockGrid(scales.T, (outputs, inputs), self._group_sizes)
        zeros = self._zero_points(qzeros, bits)
        matrix = IntegerMatrix(self.name, bits, lambda rows: unpack(qweight[:, rows].T, bits), grid, zeros, g_idx)
        if self._settings.get("sym") and matrix.scheme.has_offsets and len(zeros(slice(0, outputs)).unique()) == 1:
            raise ValueError("it is symmetric, but no zero point is the middle code: is its checkpoint_format right?")
        return matrix

    def _zero_points(self, qzeros: Tensor, bits: int) -> ReadRows:
        """The format "gptq" stores each zero point minus one, so that 0 wraps around. GPTQModel subtracts from whole
        words, and a 0 then also borrows from the next zero point."""
        if not self._zeros_minus_one:
            return lambda rows: unpack_columns(qzeros, bits, rows).T
        mask = (1 << bits) - 1
        if self._by_gptqmodel and 32 % bits == 0:
            return lambda rows: unpack_columns(qzeros, bits, rows, added=0xFFFFFFFF // mask).T
        return lambda rows: (unpack_columns(qzeros, bits, rows).T + 1) & mask
