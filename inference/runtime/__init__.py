"""Builds, loads and replays the native kernels."""
