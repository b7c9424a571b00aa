"""Turns sound files into transcripts."""
