"""MXFP4 experts, as gpt-oss is published. The file has `[experts, outputs, inputs / 32, 16]` bytes and an exponent for
each 16 of them. The model's parameter is `[experts, inputs, outputs]`."""

import torch

from .matrices import Fp4Matrix
from .method import Method, Tensors


class Mxfp4(Method):
    name = "MXFP4"

    def read(self, tensors: Tensors) -> None:
        for name in tensors.prefixes("_blocks", (torch.uint8,)):
            with tensors.reading(name):
                blocks = tensors.take(f"{name}_blocks", None, None, None, None, 16)
                exponents = tensors.take(f"{name}_scales", (torch.uint8,), *blocks.shape[:3])
                tensors.put_experts(name, list(map(Fp4Matrix, blocks.flatten(2), exponents)), transposed=True)
