"""The integration with transformers: a model keeps its class and module tree, and a few forwards are replaced."""

from .api import from_pretrained, init_inference, load_tokenizer

__all__ = ["from_pretrained", "init_inference", "load_tokenizer"]
