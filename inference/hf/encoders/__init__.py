"""Embeds, reranks and classifies texts, for the server and the commands."""
