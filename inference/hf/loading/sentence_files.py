"""The files that sentence-transformers keeps beside a model. Only that library interprets their settings."""

import glob
import json
import shutil
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

import huggingface_hub

from .location import Location

_MODULES, _MODEL_SETTINGS = "modules.json", "config_sentence_transformers.json"
# Early releases named the Transformer module's settings after the model's family.
_FAMILIES = ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")
_ROOT_FILES = (_MODULES, _MODEL_SETTINGS, *(f"sentence_{family}_config.json" for family in _FAMILIES))


@dataclass(frozen=True)
class SavedModule:
    """An entry of modules.json."""

    class_path: str
    folder: str

    @property
    def class_name(self) -> str:
        return self.class_path.rpartition(".")[2]


class SentenceFiles:
    def __init__(self, location: Location) -> None:
        self.location = location
        try:
            entries = self._read(_MODULES) or []
            self.modules = [SavedModule(str(entry["type"]), str(entry.get("path", ""))) for entry in entries]
            settings = (self._read(_MODEL_SETTINGS) or {}) if entries else {}
            self.saved_as: str | None = settings.get("model_type", "SentenceTransformer") if entries else None
            """The name of the sentence-transformers class that wrote the files, or None if there are none."""
        except (ValueError, TypeError, KeyError, AttributeError) as error:
            raise ValueError(f"{_MODULES} or {_MODEL_SETTINGS} of {location.name} is damaged: {error!r}") from error

    @property
    def pools(self) -> bool:
        """Whether a Pooling module reads the model's hidden states, so that the model needs no head."""
        return any(module.class_name == "Pooling" for module in self.modules)

    def check(self) -> None:
        """Refuse modules that need the repository's own code, or that lie outside the model's folder."""
        name = self.location.name
        for module in self.modules:
            if not module.class_path.startswith("sentence_transformers."):
                raise ValueError(
                    f"{name} needs the module {module.class_path}, which is not part of sentence-transformers, and no "
                    "remote code is run here. Load the model yourself, and call init_inference."
                )
            if (folder := PurePosixPath(module.folder)).is_absolute() or ".." in folder.parts:
                raise ValueError(f"{_MODULES} of {name} names the folder {module.folder}, which is outside the model")

    def copy_to(self, destination: Path) -> None:
        """Copy the settings, the prompts, and every module after the transformer, with its weights."""
        self.check()
        files = {name: path for name in _ROOT_FILES if self.modules and (path := self.location.find(name))}
        for module in self.modules:
            files |= self._files_of(module) if PurePosixPath(module.folder).parts else {}
        for name, path in files.items():
            (destination / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, destination / name)

    def _files_of(self, module: SavedModule) -> dict[str, Path]:
        root = self.location.folder or self._download(module.folder)
        paths = [path for path in (root / module.folder).rglob("*") if path.is_file()]
        if not paths and module.class_name != "Normalize":  # Most releases save nothing for Normalize.
            raise FileNotFoundError(f"{self.location.name} lacks the files of its module {module.folder}")
        return {path.relative_to(root).as_posix(): path for path in paths}

    def _download(self, folder: str) -> Path:
        patterns = [f"{glob.escape(folder)}/*"]
        return Path(huggingface_hub.snapshot_download(self.location.name, allow_patterns=patterns))

    def _read(self, name: str) -> Any:
        path = self.location.find(name)
        return path and json.loads(path.read_bytes())
