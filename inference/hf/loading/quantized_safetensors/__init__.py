"""Reads safetensors checkpoints that another program has quantized. Each quantization method has a file."""

from .checkpoint import QuantizedCheckpoint, open_safetensors

__all__ = ["QuantizedCheckpoint", "open_safetensors"]
