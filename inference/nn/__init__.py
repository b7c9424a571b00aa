"""Modules with the arguments and state-dict keys that NeMo, Apex and torch_npu users know, on the fused ops."""

from .layer_norm import LayerNorm1P, LPLayerNorm
from .softmax import MatchedScaleMaskSoftmax, fuse_add_softmax_dropout
from .spec_augment import SpecAugment

__all__ = ["LPLayerNorm", "LayerNorm1P", "MatchedScaleMaskSoftmax", "SpecAugment", "fuse_add_softmax_dropout"]
