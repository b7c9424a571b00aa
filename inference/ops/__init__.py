"""The fused ops. Each has one torch reference and one native binding, and none needs transformers."""

from .base import BaseOp

__all__ = ["BaseOp"]
