"""`init_inference`, `from_pretrained` and `load_tokenizer`."""

import os
from collections.abc import Sequence
from functools import partial
from typing import Any

from torch import nn

from .. import env
from ..config import ConfigSource, InferenceConfig, load_config
from ..engine import InferenceEngine
from ..families.family import UnsupportedModel
from . import sentence_models
from .conversion import drafting, holders
from .conversion.convert import convert
from .conversion.origin import Origin
from .generation.structured import TOKENIZER_LOADER
from .loading import open_pretrained
from .loading.adapter import AdapterFolder
from .loading.location import HUB_OPTIONS, Location
from .loading.save import save_packed
from .loading.sentence_files import SentenceFiles
from .loading.tokenizer import open_tokenizer
from .patching import peft_layers, peft_model


def init_inference(model: Any, config: ConfigSource = None, **kwargs: Any) -> InferenceEngine:
    """Convert a model in place to run on our kernels, and put it in eval mode. `model` is a transformers model, or
    holds such models, as a pipeline, a `SentenceTransformer`, a `CrossEncoder` or a `PeftModel` does. Any other
    `nn.Module` gets the linear tier.

    `config` is an `InferenceConfig`, a dict or the path of a JSON file; keywords override it. A model that cannot be
    fused keeps its forward, on packed linear layers. One that cannot be run at all is refused and left as it was."""
    requested = load_config(config, **kwargs)
    return make_engine(model, [Origin(held) for held in holders.held_models(model)], requested, env.read())


def from_pretrained(
    name_or_path: str | os.PathLike[str],
    config: ConfigSource = None,
    *,
    model_class: Any = None,
    gguf_file: str | None = None,
    **kwargs: Any,
) -> InferenceEngine:
    """Return an engine for a Hugging Face model id, a folder written by `save_pretrained`, a packed folder or a GGUF
    file. `gguf_file` chooses among the GGUF files of a repository or a folder. For a PEFT adapter, return its base
    model with the adapter attached.

    The result is that of transformers' `from_pretrained` and then `init_inference`, but the unpacked model is never in
    memory. `model_class` is a transformers class or auto class; by default the one that the model was saved as. With
    `SentenceTransformer` or `CrossEncoder`, the engine wraps that object, with its saved modules and prompts. Keywords
    are config keys, or hub options such as `revision`, `token` and `cache_dir`. No remote code is run, and no pickled
    transformer is read."""
    if not isinstance(name_or_path, str | os.PathLike):
        raise TypeError(
            f"from_pretrained takes a name or a path, not {type(name_or_path).__name__}: use init_inference"
        )
    if kwargs.pop("trust_remote_code", False):
        raise ValueError(
            "from_pretrained runs no remote code: load the model with transformers and call init_inference"
        )
    hub_options = {name: kwargs.pop(name) for name in HUB_OPTIONS if name in kwargs}
    requested, flags = load_config(config, **kwargs), env.read()
    location = Location(os.fspath(name_or_path), hub_options)
    pretrained, holder = open_pretrained(location, gguf_file), None
    if class_name := sentence_models.class_name_of(model_class):
        holder = sentence_models.build(
            class_name,
            pretrained,
            SentenceFiles(pretrained.adapter.sentence_location if pretrained.adapter else location),
        )
    elif model_class is not None:
        pretrained.use_class(model_class)
    requested = pretrained.settings(requested)
    origin = pretrained.origin(requested)
    if holder is None:
        engine = make_engine(origin.model, [origin], requested, flags, pretrained.adapter, hub_options)
        # A pickle of the model must hold no credentials.
        public = {name: value for name, value in hub_options.items() if name not in ("token", "proxies")}
        vars(origin.model)[TOKENIZER_LOADER] = partial(open_tokenizer, Location(location.name, public), gguf_file)
        return engine
    origin.model.config.use_cache = False  # As in the models that sentence-transformers loads.
    sentence_models.attach(holder, origin.model)
    engine = make_engine(holder, [origin], requested, flags, pretrained.adapter)
    holders.follow(holder, origin.model.device, origin.model.config.dtype)
    return engine


def load_tokenizer(name_or_path: str | os.PathLike[str], *, gguf_file: str | None = None, **hub_options: Any) -> Any:
    """Return the tokenizer of the model that `from_pretrained` opens for these arguments, with its chat template.

    For a GGUF file, and for a folder packed from one, it gives llama.cpp's token ids, which `AutoTokenizer` does not
    always do. For any other model it is `AutoTokenizer`'s."""
    if unknown := sorted(hub_options.keys() - set(HUB_OPTIONS)):
        raise TypeError(f"load_tokenizer does not take {', '.join(unknown)}")
    location = Location(os.fspath(name_or_path), hub_options)
    if (tokenizer := open_tokenizer(location, gguf_file)) is None:
        raise ValueError(f"{location.name} has no tokenizer")
    return tokenizer


def make_engine(
    model: Any,
    origins: Sequence[Origin],
    config: InferenceConfig,
    flags: env.Flags,
    adapter: AdapterFolder | None = None,
    hub_options: dict[str, Any] | None = None,
) -> InferenceEngine:
    """Convert the origins' models. `adapter` is attached to the first afterwards, when all its weights are real.
    `hub_options` are for a draft model."""
    draft_model = None
    if config.draft_model is not None and config.speculate:
        draft_model = drafting.prepare(origins[0], config, partial(_load_draft_model, flags, hub_options or {}))
    with peft_layers.lora_detached([origin.model for origin in origins]):
        settings, runners, linear, towers = convert(model, origins, config, flags)
    if draft_model is not None:
        drafting.attach(origins[0].model, draft_model)
    peft_model.connect_wrappers(model if isinstance(model, nn.Module) else model.model)
    if adapter is not None:
        adapter.attach(origins[0].model)
        if not config.allow_linear and (change := holders.change(model)):
            raise UnsupportedModel(f"{adapter.name} cannot be fused: its model then has {change}")
    return InferenceEngine(
        model, settings, *runners, linear=linear, towers=towers, save=save_packed, change=holders.change
    )


def _load_draft_model(
    flags: env.Flags, hub_options: dict[str, Any], name: str, settings: InferenceConfig, check: drafting.Check
) -> InferenceEngine:
    """Open a draft model, and `check` it before it is packed. One that is already quantized keeps its weights."""
    options = {key: value for key, value in hub_options.items() if key not in ("revision", "subfolder")}
    pretrained = open_pretrained(Location(name, options))
    if pretrained.weights_dtype or pretrained.quantization:
        settings = load_config(settings, dtype=None)
    settings = pretrained.settings(settings)
    check(origin := pretrained.origin(settings))
    return make_engine(origin.model, [origin], settings, flags, pretrained.adapter)
