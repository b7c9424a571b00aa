"""Random quantized matrices, with their weights in float64."""

import math

import torch

from inference.weights import regrouping
from inference.weights.prequantized import Groups, QuantizedMatrix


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


def regrouped(matrix, packer, gated=False, columns=None):
    format = regrouping.format_for(matrix, columns)
    return regrouping.regroup(matrix, format, packer, gated, columns or range(matrix.shape[1]))
