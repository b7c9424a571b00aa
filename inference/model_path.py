"""Explains why a path holds no loadable model. The commands check this before they import transformers."""

import os
import re
from fnmatch import fnmatch
from pathlib import Path

ADAPTER_CONFIG = "adapter_config.json"
_WEIGHT_FILES = ("model*.safetensors", "pytorch_model*.bin", "packed.safetensors")


def check(name: str) -> None:
    """Reject a missing path, or a file that is not GGUF. A Hub id is accepted."""
    path = Path(name)
    if is_gguf(name):
        if not path.is_file():
            raise FileNotFoundError(
                f"There is no file {name}. For one on the Hub, give its repository, and gguf_file or --gguf-file"
            )
    elif os.path.isfile(name):
        raise NotADirectoryError(
            f"{name} is a file: give the folder that holds config.json and the weights, or a .gguf file"
        )
    elif not os.path.isdir(name):
        if match := re.fullmatch(r"(?:hf\.co/|huggingface\.co/)?(\w[\w.-]*/[\w.-]+):([\w.-]+)", name):
            raise ValueError(
                f"A model's name takes no tag: give the repository {match[1]}, and name its {match[2]} file with "
                "gguf_file or --gguf-file"
            )
        if path.is_absolute() or name.startswith((".", "~")) or name.count("/") > 1:
            raise FileNotFoundError(f"There is no model folder {name}")


def is_gguf(name: str) -> bool:
    """Return whether `name` is that of a GGUF file, rather than of a folder or a repository."""
    return name.lower().endswith(".gguf") and not os.path.isdir(name)


def is_weight_file(name: str) -> bool:
    """Return whether a folder's file of this name holds the weights of a checkpoint or of a packed model."""
    return any(fnmatch(name, pattern) for pattern in _WEIGHT_FILES)
