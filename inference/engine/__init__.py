"""Runs a transformer over batches and decodes from it. Nothing here knows transformers."""

from .wrapper import InferenceEngine

__all__ = ["InferenceEngine"]
