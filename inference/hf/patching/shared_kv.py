"""The forward's arguments that concern layers which share an earlier layer's keys and values."""

from typing import Any

from ...spec import StackSpec


def fallback_reason(arguments: dict[str, Any]) -> str | None:
    """An assistant model attends to keys and values that it takes from the stock layers."""
    if arguments.get("shared_kv_states") is not None:
        return "shared_kv_states"
    return "return_shared_kv_states=True" if arguments.get("return_shared_kv_states") else None


def kept_tokens(stack: StackSpec, arguments: dict[str, Any]) -> int:
    """Return how many of each row's last tokens the forward returns, or 0 for all.

    The sharing layers write no state, so transformers runs them only on the tokens that `logits_to_keep` counts."""
    count = arguments.get("logits_to_keep")
    return count if stack.shares_kv and type(count) is int and count > 0 else 0
