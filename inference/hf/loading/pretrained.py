"""What a checkpoint and a packed folder have in common: a config and a model class, known without weights."""

import copy
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import transformers

from ... import families, terminal
from ...cached import cached_property
from ...config import InferenceConfig
from ...families.family import UnsupportedModel
from ...weights.entries import Entry
from ..conversion.convert import refuse_or_explain
from ..conversion.origin import Origin
from ..skeleton import building, without_weights


class Pretrained:
    weights_dtype: torch.dtype | None = None
    """The weight format, if the weights are already packed."""
    pools = False
    """Whether sentence-transformers pools the model's hidden states."""

    def __init__(self, name: str, config: Any, dtype: torch.dtype) -> None:
        if getattr(config, "quantization_config", None):
            raise UnsupportedModel(f"{name} is already quantized (quantization_config): load its unquantized original")
        self.name, self.config, self.dtype = name, config, dtype
        self._chosen: Any = None

    @property
    def is_encoder(self) -> bool:
        masked = type(self.config) in transformers.MODEL_FOR_MASKED_LM_MAPPING
        return masked and not getattr(self.config, "is_decoder", False)

    @property
    def saved_class(self) -> str | None:
        """Some sentence embedders, such as all-mpnet-base-v2, still name the head that was cut off."""
        name = (self.config.architectures or [None])[0]
        return None if self.pools and str(name).endswith("ForMaskedLM") else name

    def use_class(self, model_class: Any) -> None:
        """A model class or an auto class, in place of the one that was saved."""
        kind = type(self.config)
        if (mapping := getattr(model_class, "_model_mapping", None)) is not None:
            if kind not in mapping:
                raise ValueError(f"{model_class.__name__} has no class for the {self.config.model_type!r} family")
            found = mapping[kind] if isinstance(mapping[kind], tuple) else [mapping[kind]]  # DeiT has two.
            model_class = next((each for each in found if each.__name__ == self.saved_class), found[0])
        if not (isinstance(model_class, type) and issubclass(model_class, transformers.PreTrainedModel)):
            raise TypeError(f"model_class must be a transformers model class or auto class, not {model_class!r}")
        # Some families have a config of their own, and borrow the classes of another.
        borrowed = getattr(transformers.MODEL_MAPPING.get(kind, None), "config_class", kind)
        if getattr(model_class, "config_class", None) not in (kind, borrowed):
            raise ValueError(f"{model_class.__name__} cannot load {self.name}, a {self.config.model_type!r} model")
        self._chosen = model_class

    @property
    def model_class(self) -> Any:
        if self._chosen is None:
            usual = transformers.AutoModel if self.is_encoder else transformers.AutoModelForCausalLM
            if (found := getattr(transformers, self.saved_class, None) if self.saved_class else usual) is None:
                raise ValueError(
                    f"{self.name} was saved as {self.saved_class}, which transformers lacks: pass model_class"
                )
            self.use_class(found)
        return self._chosen

    @cached_property
    def skeleton(self) -> Any:
        return self.new_skeleton(self.dtype)

    def new_skeleton(self, dtype: torch.dtype) -> Any:
        with building():
            model = without_weights(self.model_class, copy.deepcopy(self.config))
            for parameter in model.parameters():
                parameter.data = parameter.data.to(dtype)
        return model

    def settings(self, requested: InferenceConfig) -> InferenceConfig:
        """`requested`, with what the files decide."""
        try:  # Before any weight is fetched.
            families.check_known(self.config.model_type)
        except UnsupportedModel as error:
            if requested.replace_with_kernel_inject or requested.mp_size > 1:
                refuse_or_explain(error, requested)
        return requested

    def origin(self, requested: InferenceConfig, dtype: torch.dtype | None = None) -> Origin:
        """A new model to convert, whose weights are still in their files. Unless they are packed, it counts as loaded
        in `dtype`."""
        raise NotImplementedError

    def stock_model(self, dtype: torch.dtype | None = None) -> Any:
        """A new, ordinary model on the CPU, by default in its own dtype."""
        raise NotImplementedError


class LoadingOrigin(Origin):
    def progress(self, entries: Sequence[Entry]) -> Iterable[Entry]:
        return terminal.progress(entries, "Packing")


@contextmanager
def no_loading_bar() -> Iterator[None]:
    """transformers' bar would show, even in a log file, for a step that only maps the files."""

    def hide(factory: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        kwargs = kwargs | ({"disable": True} if kwargs.get("desc") == "Loading weights" else {})
        return factory(*args, **kwargs) if previous is None else previous(factory, args, kwargs)

    previous = transformers.logging.set_tqdm_hook(hide)
    try:
        yield
    finally:
        transformers.logging.set_tqdm_hook(previous)
