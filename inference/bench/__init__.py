"""Measures speed and memory, beside stock transformers and the hardware's limits."""
