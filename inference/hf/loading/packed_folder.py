"""Opens a packed folder. Whatever is wrong with it is refused here, by name, before a kernel reads anything."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cached_property
from json import JSONDecodeError
from pathlib import Path
from typing import Any

import torch
import transformers

from ... import families
from ...config import DTYPE_NAMES, InferenceConfig, load_config
from ...distributed.ranks import Ranks
from ...families.family import Family
from ...weights import file
from ...weights.entries import EMBEDDING, HEAD, Entry, model_entries
from ...weights.formats import FORMATS, Precision
from ...weights.packed import PackedWeight
from ...weights.source import TensorSource
from ...weights.store import WeightStore
from ..conversion.handles import parameter_sources
from ..conversion.origin import Origin
from ..conversion.self_check import Reference, Sample
from ..conversion.source import model_spec, read_model
from ..skeleton import building
from .location import Location
from .manifest import CONFIG, GENERATION_CONFIG, MANIFEST, SELF_CHECK, STOCK, TENSORS, Manifest, read_json
from .pretrained import LoadingOrigin, Pretrained, no_loading_bar


class BadFolder(ValueError):
    def __init__(self, name: str, cause: str) -> None:
        super().__init__(f"Cannot open the packed folder {name}: {cause}")
        self.cause = cause


@dataclass(frozen=True)
class _Contents:
    family: Family
    entries: list[Entry]
    matrices: dict[str, PackedWeight]
    tensors: dict[str, torch.Tensor]
    stock: dict[str, torch.Tensor]
    """What our path does not replace, such as a task head, under transformers' names."""
    sample: Sample


class PackedFolder(Pretrained):
    def __init__(self, location: Location) -> None:
        self._location = location
        self._stamp = self._read_stamp()
        with self._refusing():
            self._manifest = manifest = Manifest.read(self._file(MANIFEST))
            config = transformers.AutoConfig.from_pretrained(self._file(CONFIG), trust_remote_code=False)
        super().__init__(location.name, config, FORMATS[manifest.dtype].dtype)
        self._format = FORMATS[manifest.weights]
        self.weights_dtype = self._format.dtype

    @property
    def saved_class(self) -> str:
        return self._manifest.model_class

    def settings(self, requested: InferenceConfig) -> InferenceConfig:
        if self._format.quantized and requested.dtype not in (None, self.weights_dtype):
            raise ValueError(
                f"{self.name} is packed in {self._format.name}, and dtype={DTYPE_NAMES[requested.dtype]!r} cannot "
                "bring its precision back: leave dtype out, or pack the original again"
            )
        return load_config(requested, dtype=requested.dtype or self.weights_dtype)

    def origin(self, requested: InferenceConfig, dtype: torch.dtype | None = None) -> Origin:
        if not requested.replace_with_kernel_inject and requested.mp_size == 1:
            return Origin(self.stock_model())
        contents = self._contents
        # The parameters that handles will replace take no memory.
        model = self._model(self.dtype, lambda unpack, shape: torch.zeros((), dtype=self.dtype).expand(shape))
        advice = f"If {CONFIG} was edited after packing, undo that"
        reference = Reference("the results saved with it", contents.sample, format=self._format.name, advice=advice)
        return _FromFolder(model, contents.family, TensorSource(contents.matrices, contents.tensors), reference)

    def check(self) -> None:
        """Raises if the packed weights are damaged, or are not those that the config describes."""
        self._contents  # noqa: B018

    def stock_model(self, dtype: torch.dtype | None = None) -> Any:
        return self._model(dtype or self.dtype, lambda unpack, shape: unpack().contiguous())

    def _model(self, dtype: torch.dtype, values: Callable[[Any, torch.Size], torch.Tensor]) -> Any:
        """transformers builds it, so that buffers, tied weights and renamed keys are as in any model that it loads."""
        contents, skeleton = self._contents, self.skeleton
        store = WeightStore(Precision(self._format, dtype), Ranks(), contents.matrices, contents.tensors)
        sources = parameter_sources(skeleton, contents.entries, store)
        same_class = self.model_class.__name__ == self.saved_class
        options = {}
        if same_class and "add_pooling_layer" in inspect.signature(self.model_class.__init__).parameters:
            options["add_pooling_layer"] = any(name.startswith("pooler.") for name in contents.stock)
        with self._refusing(), building(), no_loading_bar():
            state = {
                name: values(sources[each], each.shape) for name, each in skeleton.named_parameters() if each in sources
            }
            model, found = self.model_class.from_pretrained(
                None,
                config=self.config,
                state_dict={name: each.clone() for name, each in contents.stock.items()} | state,
                dtype=dtype,
                ignore_mismatched_sizes=True,  # They are named below.
                output_loading_info=True,
                **options,
            )
            wrong = {"has another shape than its config gives": [name for name, *_ in found["mismatched_keys"]]}
            if same_class:  # Under another class, as in transformers: a warning.
                wrong |= {"is missing": found["missing_keys"], "is not in its config's model": found["unexpected_keys"]}
            for fault, names in wrong.items():
                if names:
                    raise ValueError(f"{min(names)} {fault}")
            if self._manifest.generation_config and model.can_generate():
                fields = read_json(self._file(GENERATION_CONFIG))
                model.generation_config = transformers.GenerationConfig.from_dict(fields)
        model.name_or_path = model.config.name_or_path = self.name
        return model

    @cached_property
    def _contents(self) -> _Contents:
        manifest, skeleton = self._manifest, self.skeleton
        with self._refusing():
            family = families.describe(skeleton.base_model)
            family = replace(family, stack=manifest.restore(family.stack))
            tensors = file.read(self._file(TENSORS), manifest.checksums)
            matrices = {name: file.take_matrix(name, record, tensors) for name, record in manifest.matrices.items()}
            stock, recorded = _take_prefixed(tensors, STOCK), _take_prefixed(tensors, SELF_CHECK)
            entries = model_entries(model_spec(skeleton, family))
            expected = read_model(skeleton, entries)
            if HEAD not in expected.matrices:
                matrices.pop(HEAD, None)
                tensors.pop(f"{HEAD}.bias", None)
            elif expected.matrices[HEAD] is expected.matrices[EMBEDDING] and HEAD in matrices:
                raise ValueError("it holds an LM head of its own, but its config has tie_word_embeddings")
            elif manifest.tied_head or expected.matrices[HEAD] is expected.matrices[EMBEDDING]:
                matrices[HEAD] = matrices[EMBEDDING]
            _check_shapes(expected.matrices, matrices)
            _check_shapes(expected.tensors, tensors)
            for entry in (each for each in entries if each.is_matrix):
                weight = matrices[entry.name]
                if weight.layout.gated != entry.gated or weight.format.selected != self._format:
                    raise ValueError(f"{entry.name} is not packed as {MANIFEST} and the config say")
            return _Contents(family, entries, matrices, tensors, stock, _sample(recorded, matrices[EMBEDDING].inputs))

    def _file(self, name: str) -> Path:
        if (path := self._location.find(name)) is None:
            raise ValueError(f"{name} is missing")
        return path

    @contextmanager
    def _refusing(self) -> Iterator[None]:
        try:
            yield
        except MemoryError:
            raise
        except Exception as error:  # transformers has errors of many kinds for a config.
            syntax = f" ({error.__context__})" if isinstance(error.__context__, UnicodeError | JSONDecodeError) else ""
            raise BadFolder(self._location.name, " ".join(f"{error}{syntax}".split())) from error
        finally:
            if self._read_stamp() != self._stamp:  # Its files may be of two models, which would look like damage.
                raise BadFolder(self._location.name, "it was saved over while it was being opened. Open it again.")

    def _read_stamp(self) -> bytes | None:
        with suppress(OSError):
            if path := self._location.find(MANIFEST):
                return path.read_bytes()
        return None


class _FromFolder(LoadingOrigin):
    """The model has no weights of its own: all three come from the folder."""

    def __init__(self, model: Any, family: Family, weights: TensorSource, reference: Reference) -> None:
        super().__init__(model)
        self._family, self._weights, self._reference = family, weights, reference

    def family(self) -> Family:
        return self._family

    def weights(self, entries: Sequence[Entry]) -> TensorSource:
        return self._weights

    def reference(self, family: Family, weights: TensorSource, generates: bool) -> Reference:
        return self._reference


def _take_prefixed(tensors: dict[str, torch.Tensor], prefix: str) -> dict[str, torch.Tensor]:
    return {name.removeprefix(prefix): tensors.pop(name) for name in list(tensors) if name.startswith(prefix)}


def _check_shapes(expected: Any, found: Any) -> None:
    for name in sorted(expected.keys() | found.keys()):
        wanted, held = (list(each[name].shape) if name in each else None for each in (expected, found))
        if wanted != held:
            needs = f"the shape {wanted}" if wanted else "none"
            raise ValueError(
                f"it holds {f'{name} of shape {held}' if held else f'no {name}'}, but its config needs {needs}"
            )


def _sample(recorded: dict[str, torch.Tensor], width: int) -> Sample:
    ids, mask, hidden, logits = (recorded.get(name) for name in ("input_ids", "attention_mask", "hidden", "logits"))
    if ids is None or mask is None or hidden is None or (mask.shape, hidden.shape) != (ids.shape, (*ids.shape, width)):
        raise ValueError("its self-check tensors are missing or have the wrong shapes")
    return Sample({"input_ids": ids, "attention_mask": mask}, hidden, logits)
