"""Turns padded batches into the token tables that kernels read in each step."""
