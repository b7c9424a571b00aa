"""From a checkpoint or a packed folder to a model to convert, and from a converted model to a packed folder."""

import os

from transformers.utils import ADAPTER_CONFIG_NAME, SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME

from . import atomic
from .location import Location
from .manifest import CONFIG, MANIFEST, TENSORS
from .packed_folder import BadFolder, PackedFolder
from .stream import StockCheckpoint


def open_pretrained(location: Location) -> StockCheckpoint | PackedFolder:
    """Reads the config, and no weight."""
    name, folder = location.name, location.folder
    if os.path.isfile(name):
        raise NotADirectoryError(f"{name} is a file: give the folder that holds config.json and the weights")
    if folder is None and (os.path.isabs(name) or name.startswith((".", "~")) or name.count("/") > 1):
        raise FileNotFoundError(f"There is no model folder {name}")
    if not location.find(MANIFEST) and not (folder and atomic.current(folder, TENSORS).exists()):
        if not location.find(CONFIG) and location.find(ADAPTER_CONFIG_NAME):
            raise ValueError(f"{name} is a PEFT adapter: load it with peft, and call init_inference")
        checkpoint, modules = StockCheckpoint(location), location.find("modules.json")
        checkpoint.pools = modules is not None and b'.Pooling"' in modules.read_bytes()
        return checkpoint
    if folder and (location.find(SAFE_WEIGHTS_NAME) or location.find(SAFE_WEIGHTS_INDEX_NAME)):
        raise BadFolder(name, "it also holds an ordinary checkpoint, which may be of another model. Keep one of them.")
    return PackedFolder(location)
