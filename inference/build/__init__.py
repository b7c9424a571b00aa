"""Compiles the kernels on first use, and caches them."""
