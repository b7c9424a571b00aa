"""Checks a transformers model, packs its weights and installs our path in it."""
