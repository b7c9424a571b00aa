"""Builds a `SentenceTransformer` or a `CrossEncoder` around a model of ours. The library loads its own modules, prompts
and settings, but never the transformer's weights, so it also works on a packed folder."""

import copy
from typing import Any, Literal

import torch

from .loading.location import HUB_OPTIONS
from .loading.pretrained import Pretrained
from .loading.sentence_files import SentenceFiles

ClassName = Literal["SentenceTransformer", "CrossEncoder"]


def class_name_of(model_class: Any) -> ClassName | None:
    """Return the name of `model_class` if it is one of the two classes, without importing their library."""
    if getattr(model_class, "__module__", "").startswith("sentence_transformers."):
        return next((name for name in ("SentenceTransformer", "CrossEncoder") if name == model_class.__name__), None)
    return None


def build(class_name: ClassName, pretrained: Pretrained, files: SentenceFiles) -> Any:
    """Return the library's model around a skeleton without weights. It can tokenize now, and run after `attach`."""
    try:
        import sentence_transformers
        from sentence_transformers.sentence_transformer.modules import Transformer
    except ModuleNotFoundError as error:
        raise ValueError(f'{error.name} is not installed: pip install "fused-inference[serve]"') from error

    _check(class_name, pretrained, files)
    library_class, transformer_class = (
        getattr(sentence_transformers, class_name),
        _skeleton_transformer_class(pretrained),
    )
    name, hub_options = _name_and_hub_options(files)
    # Without this, the library asks the hub about the model, even about a local one, to fill in a model card.
    options = {"device": "cpu", "model_card_data": library_class.model_card_data_class(local_files_only=True)}
    if files.saved_as == class_name:
        classes = {files.modules[0].class_path: transformer_class}
        holder = library_class._load_with_module_classes(name, classes, **options, **hub_options)
        del holder._module_classes  # A local class cannot be pickled.
    else:  # The library's defaults for a plain checkpoint. Its own loader for them would read the weights.
        task = "sequence-classification" if class_name == "CrossEncoder" else "feature-extraction"
        transformer = transformer_class(name, transformer_task=task, processor_kwargs=_tokenizer_options(hub_options))
        holder = library_class(modules=_default_modules(transformer, pretrained), **options)
    holder[0].__class__ = Transformer  # From here on it moves, pickles and saves as the library's own.
    return holder.eval()


def attach(holder: Any, model: Any) -> None:
    """Replace the skeleton by `model`. `holders.follow` then gives the other modules its device and dtype."""
    holder[0].model = _model_for_task(holder[0].transformer_task, model)


def is_media_reference(holder: Any, text: str) -> bool:
    """Tell whether the library would take `text` for the URL or path of an image, audio or video, and fetch it."""
    from sentence_transformers.base.modality import infer_modality

    return not set(holder.modalities) <= {"text", "message"} and infer_modality(text) != "text"


def _default_modules(transformer: Any, pretrained: Pretrained) -> list[Any]:
    from sentence_transformers.sentence_transformer.modules import Pooling

    if transformer.transformer_task == "feature-extraction":
        mode = "lasttoken" if pretrained.kind == "decoder" else "mean"
        return [transformer, Pooling(transformer.get_embedding_dimension(), mode)]
    try:
        transformer.preprocess([("query", "document")])
    except ValueError:  # The chat template was inherited from a chat model, and has no place for a query or a document.
        transformer.modality_config.pop("message", None)
    return [transformer]


def _model_for_task(transformer_task: str, model: Any) -> Any:
    return model.base_model if transformer_task == "feature-extraction" else model


def _check(class_name: ClassName, pretrained: Pretrained, files: SentenceFiles) -> None:
    files.check()
    name, model_class = pretrained.name, pretrained.model_class.__name__
    if files.saved_as not in (None, "SentenceTransformer", class_name):
        raise ValueError(f"{name} was saved as a {files.saved_as} of sentence-transformers, not as a {class_name}")
    if files.modules and (files.modules[0].class_name, files.modules[0].folder) != ("Transformer", ""):
        raise ValueError(f"The first module of {name} must be a Transformer whose files are beside modules.json")
    needs_classifier = class_name == "CrossEncoder" and files.saved_as != class_name
    if needs_classifier and not model_class.endswith("ForSequenceClassification"):
        raise ValueError(f"{name} is a {model_class}, and a CrossEncoder needs a sequence classifier")


def _name_and_hub_options(files: SentenceFiles) -> tuple[str, dict[str, Any]]:
    """Return the model's name and hub options, as sentence-transformers spells them."""
    if folder := files.location.folder:
        return str(folder), {"local_files_only": True}
    hub_options = files.location.options
    if hub_options.get("subfolder"):
        raise ValueError("sentence-transformers cannot load a subfolder of a hub repository: download it first")
    options = {key: hub_options[key] for key in ("revision", "token", "local_files_only") if key in hub_options}
    return files.location.name, options | {"cache_folder": hub_options.get("cache_dir")}


def _tokenizer_options(hub_options: dict[str, Any]) -> dict[str, Any]:
    options = {"cache_dir" if key == "cache_folder" else key: value for key, value in hub_options.items()}
    return options | {"trust_remote_code": False}


def _skeleton_transformer_class(pretrained: Pretrained) -> Any:
    """Return a subclass of the library's Transformer module that takes a skeleton instead of loading a model."""
    from sentence_transformers.sentence_transformer.modules import Transformer

    class SkeletonTransformer(Transformer):  # type: ignore[misc]
        def _load_config(self, name: str, backend: str, overrides: dict[str, Any]) -> tuple[Any, bool]:
            for key in sorted(overrides.keys() - {*HUB_OPTIONS, "trust_remote_code", "use_cache"}):
                if overrides[key] != getattr(pretrained.config, key, overrides[key]):
                    raise ValueError(
                        f"The sentence-transformers settings of {name} override {key!r} of its config.json: put that "
                        "value in config.json itself"
                    )
            return copy.deepcopy(pretrained.config), False

        def _load_model(self, name: str, transformer_task: str, *args: Any, **kwargs: Any) -> Any:
            # The library casts the later modules to this dtype, so a narrower one would round their weights.
            return _model_for_task(transformer_task, pretrained.new_skeleton(torch.float32))

        def _apply(self, *args: Any, **kwargs: Any) -> Any:
            """Skip the move to a device, which meta tensors do not allow."""
            return self

    return SkeletonTransformer
