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
from . import model_classes
from .adapter import AdapterFolder


class Pretrained:
    weights_dtype: torch.dtype | None = None
    """The weight format, if the weights are already packed."""
    quantization: str | None = None
    """The name of another program's quantization, such as "GGUF Q4_K_M" or "AWQ", if the weights have one."""
    adapter: AdapterFolder | None = None
    """The adapter that was asked for, if this is its base model. The caller attaches it."""

    def __init__(self, name: str, config: Any, dtype: torch.dtype) -> None:
        self.name, self.config, self.dtype = name, config, dtype
        self._model_class: Any = None

    @property
    def saved_class(self) -> str | None:
        return (self.config.architectures or [None])[0]

    def use_class(self, model_class: Any) -> None:
        """Load the model as this model class or auto class, instead of its default one."""
        self._model_class = model_classes.resolve(self.name, self.config, self.saved_class, model_class)
        self.config = model_classes.config_for(self._model_class, self.config)

    def use_adapter(self, adapter: AdapterFolder) -> None:
        """Load the model as the class that this adapter was trained on."""
        self.adapter = adapter
        if adapter.auto_class is not None:
            self.use_class(adapter.auto_class)
        if (labels := adapter.num_labels) and labels != self.config.num_labels:
            self.config.num_labels = labels

    @property
    def model_class(self) -> Any:
        if self._model_class is None:
            self.use_class(model_classes.default_class(self.name, self.config, self.saved_class))
        return self._model_class

    @property
    def kind(self) -> model_classes.Kind:
        return model_classes.kind_of(self.model_class, self.config)

    @cached_property
    def skeleton(self) -> Any:
        return self.new_skeleton(self.dtype)

    def new_skeleton(self, dtype: torch.dtype) -> Any:
        with building():
            model = without_weights(self.model_class, copy.deepcopy(self.config))
            for parameter in model.parameters():
                parameter.data = parameter.data.to(dtype)
        return model

    def _load_state(self, state: dict[str, torch.Tensor], dtype: torch.dtype, **options: Any) -> tuple[Any, Any]:
        """Have transformers build the model from `state`. Return it with the loading info, from which the caller
        reports missing tensors and wrong shapes. Call this under `building()`."""
        return self.model_class.from_pretrained(
            None,
            config=self.config,
            state_dict=state,
            dtype=dtype,
            ignore_mismatched_sizes=True,
            output_loading_info=True,
            **options,
        )

    def settings(self, requested: InferenceConfig) -> InferenceConfig:
        """Return `requested`, checked against the files and completed with the settings that they decide."""
        try:  # Before any weight is fetched.
            families.check_known(self.config)
        except UnsupportedModel as error:
            if requested.replace_with_kernel_inject or requested.mp_size > 1:
                refuse_or_explain(error, requested)
        return requested

    def origin(self, requested: InferenceConfig) -> Origin:
        """Return a new model to convert, whose weights are still in their files."""
        raise NotImplementedError

    def stock_model(self, dtype: torch.dtype | None = None) -> Any:
        """Return a new, ordinary model on the CPU, by default in its saved dtype."""
        raise NotImplementedError


class LoadingOrigin(Origin):
    owns_weights = True

    def progress(self, entries: Sequence[Entry]) -> Iterable[Entry]:
        return terminal.progress(entries, "Packing")


@contextmanager
def no_loading_bar() -> Iterator[None]:
    """Hide transformers' loading bar, which would show, even in a log file, for a step that only maps the files."""

    def hide(factory: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        kwargs = kwargs | ({"disable": True} if kwargs.get("desc") == "Loading weights" else {})
        return factory(*args, **kwargs) if previous is None else previous(factory, args, kwargs)

    previous = transformers.logging.set_tqdm_hook(hide)
    try:
        yield
    finally:
        transformers.logging.set_tqdm_hook(previous)
