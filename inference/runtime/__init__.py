"""Loads the native kernels, and records and replays calls to them."""
