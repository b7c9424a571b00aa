"""Reads reasoning and tool calls from a chat model's reply, and writes the grammars that constrain them."""

from .deltas import ReplyDelta, ToolCallDelta, join_deltas
from .format import ReplyFormat, parse_reply
from .stream import ReplyStream

__all__ = ["ReplyDelta", "ReplyFormat", "ReplyStream", "ToolCallDelta", "join_deltas", "parse_reply"]
