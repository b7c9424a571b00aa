"""Random quantized matrices, with their weights in float64."""

import math

import torch

from inference.weights import regrouping
from inference.weights.formats import FP32
from inference.weights.prequantized import Groups, QuantizedMatrix
from inference.weights.source import Stacked


class RandomCodes(QuantizedMatrix):
    """Its scales and offsets are fp16 values of either sign, and `weights` has about unit gain."""

    def __init__(self, scheme, rows, inputs, order=None):
        super().__init__(scheme, (rows, inputs), order)
        groups, half = math.ceil(inputs / scheme.group), 2 ** (scheme.bits - 1)
        codes = torch.randint(2 * half, (rows, inputs), dtype=torch.uint8)
        levels = torch.tensor(scheme.table or range(-half, half), dtype=torch.float64)
        scales = (torch.randn(rows, groups) / (levels.std().item() * math.sqrt(inputs))).half().float()
        offsets = (torch.randn(rows, groups) / math.sqrt(4 * inputs)).half().float() * scheme.has_offsets
        self.stored = Groups(codes, scales, offsets if scheme.has_offsets else None)
        group_of = torch.arange(inputs) // scheme.group
        self.weights = levels[codes.long()] * scales[:, group_of] + offsets[:, group_of]
        if order is not None:
            self.weights = self.weights[:, order.argsort()]

    def groups(self, rows):
        return Groups(*(part if part is None else part[rows] for part in self.stored))


def stacked(*matrices):
    return Stacked([(matrix, range(matrix.shape[0])) for matrix in matrices])


def regrouped(matrix, packer, gated=False, columns=None, can_split=False):
    return regrouping.pack_pieces(regrouping.choose_pieces(matrix, columns, FP32, can_split), columns, packer, gated)
