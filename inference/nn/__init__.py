"""Drop-in modules on the fused ops, with the arguments and state-dict keys of NeMo, Apex and torch_npu."""

from .layer_norm import LayerNorm1P, LPLayerNorm
from .softmax import MatchedScaleMaskSoftmax, fuse_add_softmax_dropout
from .spec_augment import SpecAugment

__all__ = ["LPLayerNorm", "LayerNorm1P", "MatchedScaleMaskSoftmax", "SpecAugment", "fuse_add_softmax_dropout"]
