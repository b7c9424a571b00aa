"""Notices a change to the config that matters. Most of its fields are the user's to set."""

import copy
import dataclasses
from types import SimpleNamespace
from typing import Any

from ... import families
from . import stock_code
from .watch import equal


class ConfigWatch:
    """Like `Watch`, it keeps its verdict while the config stays as it was. Ask it only if `Watch` finds nothing."""

    def __init__(self, body: Any, path: str) -> None:
        """`path` leads from the base model to `body`."""
        self._path = path
        self._expected = self._taken(body)
        self._last: tuple[Any, str | None] = None, None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_last": (None, None)}

    def fallback_reason(self, body: Any) -> str | None:
        config = body.config
        fields, (seen, verdict) = vars(config), self._last
        name = fields.get("_attn_implementation_internal") or "eager"
        functions = [(each._local_mapping.get(name), each._global_mapping.get(name)) for each in stock_code.REGISTRIES]
        if not equal([*fields.values(), functions], seen):
            verdict = stock_code.foreign_function(config) or self._judge(body)
            self._last = [*map(_copied, fields.values()), functions], verdict
        return verdict

    def _taken(self, body: Any) -> Any:
        """All that our path takes from the config."""
        base = SimpleNamespace(config=body.config, **{self._path: body}) if self._path else body
        family = families.describe(base)
        stack = family.stack
        # The frequencies come from a buffer, which the other watch sees, and which `model.to(dtype)` may round.
        ropes = [(rope.dim, rope.theta, rope.interleaved) for rope in stack.ropes]
        taken = {field.name: getattr(stack, field.name) for field in dataclasses.fields(stack)} | {"ropes": ropes}
        return taken, family.logits, copy.deepcopy(getattr(body.config, "rope_parameters", None))

    def _judge(self, body: Any) -> str | None:
        try:
            same = self._taken(body) == self._expected
        except (ValueError, TypeError, LookupError):
            same = False
        return None if same else "a config that was changed after init_inference"


def _copied(value: Any) -> Any:
    return copy.deepcopy(value) if isinstance(value, list | dict) else value
