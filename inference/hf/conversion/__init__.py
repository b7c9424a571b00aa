"""Checks a transformers model, packs its weights, and installs our forwards in it."""
