"""Runs a model on every row of a file."""
