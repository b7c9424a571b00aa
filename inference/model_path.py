"""Explains why a path holds no loadable model. The commands check this before they import transformers."""

import json
import os
from contextlib import suppress
from pathlib import Path

ADAPTER_CONFIG = "adapter_config.json"
_WEIGHT_FILES = ("model*.safetensors", "pytorch_model*.bin", "packed.safetensors")


def check(name: str) -> None:
    """Reject a file, a missing folder, or a folder with only GGUF files or a PEFT adapter. A Hub id is accepted."""
    path = Path(name)
    if name.lower().endswith(".gguf") and not os.path.isdir(name):
        raise gguf_error(name)
    if os.path.isfile(name):
        raise NotADirectoryError(f"{name} is a file: give the folder that holds config.json and the weights")
    if not os.path.isdir(name):
        if path.is_absolute() or name.startswith((".", "~")) or name.count("/") > 1:
            raise FileNotFoundError(f"There is no model folder {name}")
    elif not ((path / "config.json").is_file() and any(any(path.glob(pattern)) for pattern in _WEIGHT_FILES)):
        if (path / ADAPTER_CONFIG).is_file():
            raise adapter_error(name, path / ADAPTER_CONFIG)
        if any(path.glob("*.gguf")):
            raise gguf_error(name)


def gguf_error(name: str) -> ValueError:
    return ValueError(
        f"{name} is in the GGUF format, which is not supported: give the Hugging Face model that it was made from, "
        "and quantize that with the dtype int8 or int4"
    )


def adapter_error(name: str, config_file: Path) -> ValueError:
    base = None
    with suppress(ValueError, AttributeError):
        base = json.loads(config_file.read_bytes()).get("base_model_name_or_path")
    return ValueError(
        f"{name} is a PEFT adapter, not a whole model: load it on {base or 'its base model'} with peft, call "
        "merge_and_unload(), and give the folder where you save_pretrained the result and its tokenizer. In Python, "
        "init_inference also takes the PEFT model itself."
    )
