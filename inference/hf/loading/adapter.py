"""A PEFT adapter's folder or repository, which names its base model."""

import importlib.util
import json
import os
import textwrap
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import SafetensorError, safe_open
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME

from ... import model_path
from ...cached import cached_property
from .location import Location
from .manifest import CONFIG, MANIFEST

_WEIGHTS = "adapter_model.safetensors"
_WHOLE_MODEL_FILES = MANIFEST, SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME
_MAX_CAUSE_CHARS = 300  # PEFT lists every weight that is at fault.
_HEAD_WEIGHTS = "classifier.weight", "classifier.out_proj.weight", "score.weight", "qa_outputs.weight"
_CHANGES_BASE_MODEL = {"init_lora_weights": ("pissa", "olora", "corda", "astra", "loftq"), "bias": ("all", "lora_only")}
# The tasks whose head a base checkpoint may lack, or has no use for.
_AUTO_CLASSES = {
    "FEATURE_EXTRACTION": "AutoModel",
    "QUESTION_ANS": "AutoModelForQuestionAnswering",
    "SEQ_CLS": "AutoModelForSequenceClassification",
    "TOKEN_CLS": "AutoModelForTokenClassification",
}


class AdapterFolder:
    def __init__(self, location: Location, config_file: Path) -> None:
        """Check all that can be known before the base model is fetched."""
        self.name, self._location = location.name, location
        try:
            self._config = config = json.loads(config_file.read_bytes())
            base_name, revision = config.get("base_model_name_or_path"), config.get("revision")
        except (ValueError, AttributeError) as error:
            raise ValueError(f"The {config_file.name} of {self.name} is not a JSON object") from error
        if not base_name or not isinstance(base_name, str):
            raise ValueError(
                f"The adapter {self.name} names no base model: set base_model_name_or_path in its {config_file.name}, "
                "or open the base model and call its load_adapter"
            )
        if config.get("num_virtual_tokens"):
            raise ValueError(
                f"{self.name} holds a learned prompt ({config.get('peft_type')}), which only a PeftModel applies: open "
                f"{base_name}, and give it to PeftModel.from_pretrained"
            )
        for field, values in _CHANGES_BASE_MODEL.items():
            if str(config.get(field)).startswith(values):
                raise ValueError(
                    f"{self.name} has {field}={config[field]!r}, and so changes its base model: open it with PEFT, and "
                    "give that model to init_inference"
                )
        if importlib.util.find_spec("peft") is None:
            raise ValueError(f"{self.name} is a PEFT adapter, and loading it needs peft: pip install peft")
        options = {name: value for name, value in location.options.items() if name not in ("revision", "subfolder")}
        self.base = Location(base_name, options | ({"revision": revision} if revision else {}))
        if self.base.folder is not None and _is_adapter(self.base):
            raise ValueError(f"The base model of the adapter {self.name} is itself an adapter, {base_name}")

    @classmethod
    def find(cls, location: Location) -> "AdapterFolder | None":
        """Return the adapter at this location, unless there is none, or there is a whole model."""
        config_file = location.find(model_path.ADAPTER_CONFIG) if _is_adapter(location) else None
        return None if config_file is None else cls(location, config_file)

    @contextmanager
    def naming_its_base(self) -> Iterator[None]:
        """Say in an error about the base model why that one was opened."""
        try:
            yield
        except OSError as error:
            raise OSError(f"The base model of the adapter {self.name} does not open: {error}") from error

    @property
    def sentence_location(self) -> Location:
        """Where the modules of sentence-transformers are: with the adapter, if that library saved it."""
        return self._location if self._location.find("modules.json") else self.base

    @property
    def auto_class(self) -> Any:
        """The auto class of the adapter's task, or None if the base checkpoint's own class will do."""
        if self.sentence_location is self._location and self.num_labels is None:
            return transformers.AutoModel
        return getattr(transformers, _AUTO_CLASSES.get(self._config.get("task_type"), ""), None)

    @property
    def num_labels(self) -> int | None:
        """The number of outputs of the task head that the adapter brings, if it brings one."""
        return next((shape[0] for name, shape in self._shapes.items() if name.endswith(_HEAD_WEIGHTS)), None)

    @cached_property
    def _shapes(self) -> dict[str, list[int]]:
        if (path := self._location.find(_WEIGHTS)) is None:
            raise FileNotFoundError(
                f"Found no {_WEIGHTS} of {self.name}. If it has only a .bin file, which is a pickle, open its base "
                "model and call load_adapter."
            )
        try:
            with safe_open(path, "pt") as file:
                return {name: file.get_slice(name).get_shape() for name in file.keys()}  # noqa: SIM118
        except SafetensorError as error:
            raise ValueError(f"{path} is damaged: {error}") from error

    def attach(self, model: Any, name: str = "default") -> None:
        """Put the adapter into `model` under this name, or refuse it if it does not fit.

        PEFT loads it, since transformers' `load_adapter` leaves out the magnitudes of DoRA."""
        from peft import PeftModel

        weights = self._location.find(_WEIGHTS)
        assert weights is not None
        try:
            with torch.inference_mode(False), warnings.catch_warnings():
                warnings.filterwarnings("ignore", "Already found a `peft_config`")
                PeftModel.from_pretrained(
                    model, str(weights.parent), name, torch_device=str(model.device), strict_adapter_check="error"
                )
        except (RuntimeError, ValueError) as error:
            cause = textwrap.shorten(str(error), _MAX_CAUSE_CHARS)
            raise ValueError(f"The adapter {self.name} does not fit a {type(model).__name__}: {cause}") from error
        model._hf_peft_config_loaded = True  # transformers' own adapter methods then take it for theirs.


def _is_adapter(location: Location) -> bool:
    if (folder := location.folder) is None:
        if location.find(model_path.ADAPTER_CONFIG) is None:
            return False
        return not (location.find(CONFIG) and any(map(location.find, _WHOLE_MODEL_FILES)))
    is_whole = (folder / CONFIG).is_file() and any(map(model_path.is_weight_file, os.listdir(folder)))
    return (folder / model_path.ADAPTER_CONFIG).is_file() and not is_whole
