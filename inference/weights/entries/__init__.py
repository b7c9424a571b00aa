"""Every weight that a spec needs: its name in the store, its shape, and the part of it that one rank keeps.

Packed folders hold these names, so they must not change.
"""

from .attention import attention_entries, share_heads
from .entry import EMBEDDING, HEAD, Entry
from .recurrent import share_scan
from .stack import LAYER_TABLE, is_mapped, model_entries, sublayer_names

__all__ = [
    "EMBEDDING",
    "HEAD",
    "LAYER_TABLE",
    "Entry",
    "attention_entries",
    "is_mapped",
    "model_entries",
    "share_heads",
    "share_scan",
    "sublayer_names",
]
