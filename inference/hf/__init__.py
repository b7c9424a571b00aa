"""The seam to transformers: the model keeps its class and module tree, and a few forwards are replaced."""

from .conversion.convert import init_inference

__all__ = ["init_inference"]
