"""How a model's hidden states become one embedding, as the files of sentence-transformers say."""

import json
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Any

import torch

from .loading.location import Location

_MODULES, _SETTINGS = "modules.json", "sentence_bert_config.json"
_OLD_NAMES = {"cls_token": "cls", "mean_tokens": "mean", "max_tokens": "max"}
_MODES = ("cls", "mean", "max", "lasttoken", "mean_sqrt_len_tokens")


@dataclass(frozen=True)
class Pooling:
    mode: str = "mean"
    length: int | None = None
    """The most tokens that it was made for."""
    lower_case: bool = False

    def __call__(self, hidden: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        """Unit vectors from right-padded `[rows, length, width]`. So the mean and any multiple of it are one mode."""
        hidden, padding = hidden.float(), mask[..., None] == 0
        if self.mode in ("cls", "lasttoken"):
            pooled = hidden[range(len(hidden)), 0 if self.mode == "cls" else mask.sum(1) - 1]
        elif self.mode == "max":
            pooled = hidden.masked_fill(padding, -torch.inf).amax(1)
        else:
            pooled = hidden.masked_fill(padding, 0).sum(1)
        return torch.nn.functional.normalize(pooled)


def files(location: Location) -> list[str]:
    """Those that `read` needs."""
    folders = [PurePosixPath(each["path"]) for each in _json(location, _MODULES) or ()]
    inside = [each for each in folders if each.parts and not each.is_absolute() and ".." not in each.parts]
    return [_MODULES, _SETTINGS, *(f"{each}/config.json" for each in inside)] if folders else []


def read(location: Location) -> Pooling | None:
    """None if the model has no such files."""
    modules = {each["type"].rpartition(".")[2]: each["path"] for each in _json(location, _MODULES) or ()}
    if not modules:
        return None
    if modules.keys() - {"Normalize"} != {"Transformer", "Pooling"} or modules["Transformer"]:
        raise ValueError(f"{location.name} has the modules {', '.join(modules)}, and only pooling can follow the model")
    config = _json(location, f"{modules['Pooling']}/config.json") or {}
    old = [key.removeprefix("pooling_mode_") for key, on in config.items() if key.startswith("pooling_mode_") and on]
    modes = config.get("pooling_mode") or [_OLD_NAMES.get(name, name) for name in old]
    mode = modes if isinstance(modes, str) else "+".join(modes)
    if mode not in _MODES:
        raise ValueError(f"{location.name} pools by {mode!r}, which is not one of {', '.join(_MODES)}")
    settings = _json(location, _SETTINGS) or {}
    if "message" in settings.get("modality_config", ()):
        raise ValueError(f"{location.name} embeds text through its chat template, which needs sentence-transformers")
    return Pooling(mode, settings.get("max_seq_length"), bool(settings.get("do_lower_case")))


def _json(location: Location, name: str) -> Any:
    path = location.find(name)
    try:
        return path and json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from None
