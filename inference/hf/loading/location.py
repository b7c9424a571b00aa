"""A folder or a hub repository, and the files in it."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from transformers.utils import cached_file

from ... import model_path
from . import atomic

HUB_OPTIONS = ("cache_dir", "force_download", "local_files_only", "proxies", "revision", "subfolder", "token")


@dataclass(frozen=True)
class Location:
    name: str
    options: dict[str, Any] = field(default_factory=dict, repr=False)
    """Values for some of the `HUB_OPTIONS`."""
    _fetched: dict[str, Path | None] = field(default_factory=dict, init=False, repr=False)

    @property
    def folder(self) -> Path | None:
        """The local folder, or None for a hub repository."""
        return Path(self.name, self.options.get("subfolder") or "") if os.path.isdir(self.name) else None

    def find(self, file: str) -> Path | None:
        """Return the file's local path, downloading it if needed. Return None if there is no such file, or if the hub
        is unreachable and the file is not cached."""
        if (folder := self.folder) is not None:
            path = atomic.current(folder, file)
            return path if path.is_file() else None
        if model_path.is_gguf(self.name):  # It is a single file, and its neighbours may be of other models.
            return None
        if file not in self._fetched:
            quiet = {"_raise_exceptions_for_missing_entries": False, "_raise_exceptions_for_connection_errors": False}
            found = cached_file(self.name, file, **self.options, **quiet)
            self._fetched[file] = None if found is None else Path(found)
        return self._fetched[file]
