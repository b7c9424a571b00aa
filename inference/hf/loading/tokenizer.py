"""Opens the tokenizer of a checkpoint, a GGUF file or a packed folder."""

from typing import Any

import transformers

from ... import model_path
from .adapter import AdapterFolder
from .gguf import locate
from .location import Location
from .manifest import MANIFEST, read_json


class UnknownTokenizer(ValueError):
    """A GGUF file's tokenizer cannot be built, though its weights may run."""

    def __init__(self, cause: str) -> None:
        super().__init__(f"{cause}. Pack the file, and save the original model's tokenizer into the packed folder.")


def open_tokenizer(location: Location, gguf_file: str | None = None) -> Any:
    """Load a model's tokenizer. Return None for a GGUF file without a vocabulary."""
    model_path.check(str(location.folder or location.name))
    if not location.find("tokenizer_config.json") and (adapter := AdapterFolder.find(location)):
        with adapter.naming_its_base():
            return open_tokenizer(adapter.base, gguf_file)
    if not (chosen := locate.choose(location, gguf_file)):
        return _tokenizer_class(location).from_pretrained(location.name, trust_remote_code=False, **location.options)
    from .gguf.file import GgufFile
    from .gguf.tokenizer import read_tokenizer

    return read_tokenizer(GgufFile(locate.fetch(*chosen)))


def _tokenizer_class(location: Location) -> Any:
    """A packed folder keeps a GGUF file's tokenizer as a `TokenizersBackend`. For some families `AutoTokenizer` would
    load it as their own class, whose normalizer and split give other ids."""
    path = location.find(MANIFEST) and location.find("tokenizer_config.json")
    is_generic = path and read_json(path).get("tokenizer_class") == "TokenizersBackend"
    return transformers.TokenizersBackend if is_generic else transformers.AutoTokenizer
