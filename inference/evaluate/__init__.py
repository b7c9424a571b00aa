"""Measures how closely an engine agrees with stock transformers."""
