"""The transformer, written once from the ops. It has no branch on device or family."""

from .parallel_attention import TensorParallelAttention

__all__ = ["TensorParallelAttention"]
