"""The public ops, which take tensors of any strides and dtype and run eagerly. A block's internal ops are in `plan`.

Each has one torch reference and one native binding, and none needs transformers.
"""

from .base import BaseOp
from .layer_norm import LayerNormOp, RMSNormOp
from .mask import MaskOp
from .softmax import SoftmaxOp

__all__ = ["BaseOp", "LayerNormOp", "MaskOp", "RMSNormOp", "SoftmaxOp"]
