"""Detects a config change that affects the results. Users are free to set most of the config's fields."""

import copy
import dataclasses
from types import SimpleNamespace
from typing import Any

from ... import families
from .. import compat
from . import stock_code
from .watch import equal


class ConfigWatch:
    """Caches its result while the config is unchanged, as `Watch` does. Ask it only if `Watch` finds no change."""

    def __init__(self, body: Any, path: str) -> None:
        """`path` leads from the base model to `body`."""
        self._path = path
        self._expected = self._used_settings(body)
        self._last: tuple[Any, str | None] = None, None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_last": (None, None)}

    def fallback_reason(self, body: Any) -> str | None:
        config = body.config
        fields, (last_values, reason) = compat.config_fields(config), self._last
        name = fields.get("_attn_implementation_internal") or "eager"
        functions = [
            (registry._local_mapping.get(name), registry._global_mapping.get(name))
            for registry in stock_code.REGISTRIES
        ]
        if not equal([*fields.values(), functions], last_values):
            reason = stock_code.foreign_function(config) or self._find_change(body)
            self._last = [*map(_copied, fields.values()), functions], reason
        return reason

    def _used_settings(self, body: Any) -> Any:
        """Return everything that the fused forward takes from the config."""
        base = SimpleNamespace(config=body.config, **{self._path: body}) if self._path else body
        family = families.describe(base)
        stack = family.stack
        # The frequencies come from a buffer, which `Watch` covers, and which `model.to(dtype)` may round.
        ropes = [(rope.dim, rope.theta, rope.interleaved) for rope in stack.ropes]
        settings = {field.name: getattr(stack, field.name) for field in dataclasses.fields(stack)} | {"ropes": ropes}
        return settings, family.logits, copy.deepcopy(getattr(body.config, "rope_parameters", None))

    def _find_change(self, body: Any) -> str | None:
        try:
            same = self._used_settings(body) == self._expected
        except (ValueError, TypeError, LookupError):
            same = False
        return None if same else "a config that was changed after init_inference"


def _copied(value: Any) -> Any:
    return copy.deepcopy(value) if isinstance(value, list | dict) else value
