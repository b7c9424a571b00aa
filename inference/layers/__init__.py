"""The transformer that a spec describes, written once from the ops. The ops choose the kernels."""

from .parallel_attention import TensorParallelAttention

__all__ = ["TensorParallelAttention"]
