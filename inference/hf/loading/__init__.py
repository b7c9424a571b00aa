"""Loads a checkpoint or a packed folder as a model to convert, and saves a converted model as a packed folder."""

from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME

from ... import model_path
from . import atomic, model_classes
from .adapter import AdapterFolder
from .gguf import locate
from .location import Location
from .manifest import MANIFEST, TENSORS
from .packed_folder import BadFolder, PackedFolder
from .pretrained import Pretrained
from .quantized_safetensors import open_safetensors
from .sentence_files import SentenceFiles


def open_pretrained(location: Location, gguf_file: str | None = None) -> Pretrained:
    """Open a checkpoint, a GGUF file, a packed folder or an adapter's base. This reads the config, but no weights."""
    model_path.check(str(location.folder or location.name))
    if (adapter := AdapterFolder.find(location)) is None:
        return _open_model(location, gguf_file)
    with adapter.naming_its_base():
        pretrained = _open_model(adapter.base, gguf_file)
    pretrained.use_adapter(adapter)
    return pretrained


def _open_model(location: Location, gguf_file: str | None) -> Pretrained:
    name, folder = location.name, location.folder
    model_path.check(str(folder or name))
    if chosen := locate.choose(location, gguf_file):
        from .gguf.checkpoint import GgufCheckpoint

        return GgufCheckpoint(*chosen)
    if not location.find(MANIFEST) and not (folder and atomic.current(folder, TENSORS).exists()):
        return _open_checkpoint(location)
    if folder and (location.find(SAFE_WEIGHTS_NAME) or location.find(SAFE_WEIGHTS_INDEX_NAME)):
        raise BadFolder(name, "it also holds an ordinary checkpoint, which may be of another model. Keep one of them.")
    return PackedFolder(location)


def _open_checkpoint(location: Location) -> Pretrained:
    checkpoint = open_safetensors(location)
    if SentenceFiles(location).pools:
        checkpoint.use_class(model_classes.embedder_class(location, checkpoint.config, checkpoint.saved_class))
    return checkpoint
