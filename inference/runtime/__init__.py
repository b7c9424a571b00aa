"""Loads the native kernels and launches them: directly, as recorded plans, or as CUDA graphs."""
