"""Loads a checkpoint or a packed folder as a model to convert, and saves a converted model as a packed folder."""

from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME

from ... import model_path
from . import atomic, model_classes
from .location import Location
from .manifest import CONFIG, MANIFEST, TENSORS
from .packed_folder import BadFolder, PackedFolder
from .sentence_files import SentenceFiles
from .stream import StockCheckpoint


def open_pretrained(location: Location) -> StockCheckpoint | PackedFolder:
    """Open a checkpoint or a packed folder. This reads the config, but no weights."""
    name, folder = location.name, location.folder
    model_path.check(str(folder or name))
    if not location.find(MANIFEST) and not (folder and atomic.current(folder, TENSORS).exists()):
        return _open_checkpoint(location)
    if folder and (location.find(SAFE_WEIGHTS_NAME) or location.find(SAFE_WEIGHTS_INDEX_NAME)):
        raise BadFolder(name, "it also holds an ordinary checkpoint, which may be of another model. Keep one of them.")
    return PackedFolder(location)


def _open_checkpoint(location: Location) -> StockCheckpoint:
    if location.folder is None and not location.find(CONFIG):
        if adapter_config := location.find(model_path.ADAPTER_CONFIG):
            raise model_path.adapter_error(location.name, adapter_config)
        if "gguf" in location.name.lower():  # The convention for such repositories.
            raise model_path.gguf_error(location.name)
    checkpoint = StockCheckpoint(location)
    if SentenceFiles(location).pools:
        checkpoint.use_class(model_classes.embedder_class(location, checkpoint.config, checkpoint.saved_class))
    return checkpoint
