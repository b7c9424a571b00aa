"""Opens a packed folder. Any fault in it is reported here, by name, before a kernel reads anything."""

import inspect
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any, cast

import torch
import transformers

from ... import env, families
from ...cached import cached_property
from ...config import DTYPE_NAMES, DTYPES, InferenceConfig, load_config
from ...distributed.ranks import Ranks
from ...families.family import Family, UnsupportedModel
from ...runtime.target import Target
from ...spec import StackSpec
from ...spec.mtp import mtp_stack
from ...weights import file, regrouping
from ...weights.entries import EMBEDDING, HEAD, Entry
from ...weights.entries.mtp import MTP, mtp_entries
from ...weights.formats import WeightFormat
from ...weights.groupwise import GROUPWISE
from ...weights.packed import PackedWeight
from ...weights.precision import FORMATS, Precision
from ...weights.source import TensorSource
from ...weights.store import WeightStore, is_allowed_format, matrix_owners
from ..conversion import audit, layers
from ..conversion.check_inputs import AUDIO, Reference, Sample
from ..conversion.handles import PackedPart, make_handles
from ..conversion.mtp_head import expected_mtp_head
from ..conversion.origin import Origin
from ..conversion.source import family_entries, read_model
from ..patching.parameter import PackedParameter
from ..skeleton import building
from .location import Location
from .manifest import (
    CONFIG,
    FIRST_HASHED_VERSION,
    GENERATION_CONFIG,
    LINEAR,
    MANIFEST,
    SELF_CHECK,
    STOCK,
    TENSORS,
    LinearRecord,
    Manifest,
    StackRecord,
    read_json,
    stack_prefix,
)
from .packed_config import checked_config
from .pretrained import LoadingOrigin, Pretrained, no_loading_bar
from .tokenizer import open_tokenizer


class BadFolder(ValueError):
    def __init__(self, name: str, cause: str) -> None:
        super().__init__(f"Cannot open the packed folder {name}: {cause}")
        self.cause = cause


@dataclass(frozen=True)
class _Part:
    """The packed weights of one fused model or, if `family` is None, of the linear tier."""

    family: Family | None
    entries: list[Entry]
    weights: TensorSource
    references: list[Reference]
    mtp: TensorSource | None = None
    """The weights of the multi-token prediction head, if there is one."""


@dataclass(frozen=True)
class _Contents:
    parts: dict[str, _Part]
    """The packed parts, by the path of their model."""
    stock: dict[str, torch.Tensor]
    """The tensors that are not packed, such as a task head's, under transformers' names."""


class PackedFolder(Pretrained):
    def __init__(self, location: Location) -> None:
        self._location = location
        self._manifest_bytes = self._read_manifest_bytes()
        with self._as_bad_folder():
            self._manifest = manifest = Manifest.read(self._file(MANIFEST))
            config = checked_config(read_json(self._file(CONFIG)), manifest.config)
            if manifest.eager_attention:
                config._attn_implementation = "eager"
        super().__init__(location.name, config, FORMATS[manifest.dtype].dtype)
        self._format = FORMATS[manifest.weights]
        self.weights_dtype = DTYPES.get(manifest.weights)
        self.quantization = self._format.name if self._format is GROUPWISE else None

    @property
    def saved_class(self) -> str:
        return self._manifest.model_class

    def settings(self, requested: InferenceConfig) -> InferenceConfig:
        if self._format.quantized and requested.dtype not in (None, self.weights_dtype):
            raise ValueError(
                f"{self.name} is packed in {self._format.name}, and dtype={DTYPE_NAMES[requested.dtype]!r} cannot "
                "bring its precision back: leave dtype out, or pack the original again"
            )
        if self.quantization is not None and requested.calibrate:
            raise ValueError(f"{self.name} was packed from a file that was already quantized: leave calibrate out")
        calibrated = any(record.balanced for record in self._manifest.matrices.values())
        if self._format.quantized and requested.calibrate and not calibrated:
            raise ValueError(f"{self.name} was quantized without calibration: pack the original again with it")
        return load_config(requested, dtype=requested.dtype or self.weights_dtype)

    def origin(self, requested: InferenceConfig) -> Origin:
        if not requested.replace_with_kernel_inject and requested.mp_size == 1:
            return Origin(self.stock_model())
        if requested.dtype not in (None, self.weights_dtype) and self._manifest.linear:
            return LoadingOrigin(self.stock_model())  # Another format packs other layers.
        if self._has_patched_code():  # The stacks cannot be fused, and the linear tier packs other matrices.
            return LoadingOrigin(self.stock_model())
        # The parameters that handles will replace take no memory. They hold NaN, as transformers ties equal ones.
        model = self._model(self.dtype, lambda handle: torch.full((), torch.nan, dtype=self.dtype).expand(handle.shape))
        return _PackedFolderOrigin(
            model,
            "",
            self._contents.parts,
            self._manifest.linear.reason if self._manifest.linear else "",
            Precision(self._format, self.dtype),
            self._location,
        )

    def _has_patched_code(self) -> bool:
        """Tell whether this process has patched a function that the folder's fused stacks would skip."""
        try:
            for path, part in self._contents.parts.items():
                if part.family is not None:
                    audit.check_code(self.skeleton.get_submodule(path), part.family)
        except UnsupportedModel:
            return True
        return False

    def check(self) -> None:
        """Raise if the packed weights are damaged, or are not those that the config describes."""
        self._contents  # noqa: B018

    def stock_model(self, dtype: torch.dtype | None = None) -> Any:
        return self._model(dtype or self.dtype, PackedParameter.unpack)

    def _model(self, dtype: torch.dtype, values: Callable[[PackedParameter], torch.Tensor]) -> Any:
        """Build the model, with `values(handle)` for each packed parameter. transformers builds it, so that buffers,
        tied weights and renamed keys are as in any model that it loads."""
        contents = self._contents
        same_class = self.model_class.__name__ == self.saved_class
        options, packed = {}, self._manifest.linear.transposed if self._manifest.linear else ()
        if same_class and "add_pooling_layer" in inspect.signature(self.model_class.__init__).parameters:
            options["add_pooling_layer"] = any(name.startswith("pooler.") for name in chain(contents.stock, packed))
        with self._as_bad_folder(), building(), no_loading_bar():
            state = {name: values(handle) for name, handle in self._handles(dtype)}
            # A conversion copies what it needs, and leaves a multimodal model's towers in the file.
            state |= {name: x.clone() if values is PackedParameter.unpack else x for name, x in contents.stock.items()}
            model, loading_info = self._load_state(state, dtype, **options)
            faults = {"has another shape than its config gives": [name for name, *_ in loading_info["mismatched_keys"]]}
            if same_class:  # Under another class these only cause a warning, as in transformers.
                faults |= {
                    "is missing": loading_info["missing_keys"],
                    "is not in its config's model": loading_info["unexpected_keys"],
                }
            for fault, names in faults.items():
                if names:
                    raise ValueError(f"{min(names)} {fault}")
            if self._manifest.generation_config and model.can_generate():
                fields = read_json(self._file(GENERATION_CONFIG))
                model.generation_config = transformers.GenerationConfig.from_dict(fields)
        # transformers loads some buffers in fp32, even from a model that was cast as a whole.
        for name, buffer in model.named_buffers():
            if name in contents.stock and contents.stock[name].dtype == dtype:
                buffer.data = buffer.to(dtype)
        model.name_or_path = model.config.name_or_path = self.name
        return model

    def _handles(self, dtype: torch.dtype) -> Iterator[tuple[str, PackedParameter]]:
        """Yield a handle for each packed parameter, with the parameter's name."""
        target = Target(torch.device("cpu"), env.read())
        for path, part in self._contents.parts.items():
            model, matrices = self.skeleton.get_submodule(path), cast(Any, part.weights.matrices)
            store = WeightStore(Precision(self._format, dtype), Ranks(), matrices, dict(part.weights.tensors))
            if part.family is None:  # One by one, since the skeleton ties what its config says, even if they differ.
                for entry in part.entries:
                    yield from ((entry.name, handle) for handle in make_handles(model, [entry], store, target).values())
            else:
                handles = make_handles(model, part.entries, store, target)
                yield from (
                    (name, handles[weight]) for name, weight in model.named_parameters(path) if weight in handles
                )

    @cached_property
    def _contents(self) -> _Contents:
        manifest = self._manifest
        with self._as_bad_folder():
            if manifest.linear and self.model_class.__name__ != self.saved_class:
                raise ValueError(f"it is not fused, so it opens only as the {self.saved_class} that was saved")
            stacks = {path: self._family(path, record) for path, record in manifest.stacks.items()}
            tensors = file.read(self._file(TENSORS), manifest.checksums, manifest.version < FIRST_HASHED_VERSION)
            matrices = {name: file.take_matrix(name, record, tensors) for name, record in manifest.matrices.items()}
            stock, parts = _take_prefixed(tensors, STOCK), {}
            for path, family in stacks.items():
                part_tables = (_take_prefixed(table, stack_prefix(path)) for table in (matrices, tensors))
                parts[path] = self._stack(path, family, *part_tables)
            if manifest.linear:
                part_tables = (_take_prefixed(table, LINEAR) for table in (matrices, tensors))
                parts[""] = self._linear(manifest.linear, *part_tables)
            _check_shapes({}, matrices | tensors)
            return _Contents(parts, stock)

    def _family(self, path: str, record: StackRecord) -> Family:
        model = self.skeleton.get_submodule(path)
        family, head = record.restore(families.describe(model.base_model)), model.get_output_embeddings()
        if family.others and head and not record.tied_head and stack_prefix(path) + HEAD in self._manifest.matrices:
            head.weight = torch.nn.Parameter(head.weight.clone())  # T5's config says that it is tied, whatever it is.
        return family

    def _stack(self, path: str, family: Family, matrices: dict[str, Any], tensors: dict[str, Any]) -> _Part:
        model = self.skeleton.get_submodule(path)
        recorded = [_take_prefixed(tensors, stack_family.prefix + SELF_CHECK) for stack_family in family.stacks]
        mtp = self._mtp_head(model, family, _take_prefixed(matrices, MTP), _take_prefixed(tensors, MTP))
        entries = family_entries(model, family)
        expected = read_model(model, entries)
        owners = matrix_owners(entries, expected)
        if HEAD not in owners:
            matrices.pop(HEAD, None)
            tensors.pop(f"{HEAD}.bias", None)
        elif owners[EMBEDDING] == HEAD and HEAD in matrices:
            raise ValueError("it holds an LM head of its own, but its config has tie_word_embeddings")
        elif (self._manifest.stacks[path].tied_head or owners[EMBEDDING] == HEAD) and EMBEDDING in matrices:
            matrices[HEAD] = matrices[EMBEDDING]
        matrices = {name: matrices[owner] for name, owner in owners.items() if owner in matrices} | matrices
        self._check(entries, expected, matrices, tensors)
        widths = (
            matrices["project_out"].outputs if stack_family.stack.project_out else stack_family.stack.hidden_size
            for stack_family in family.stacks
        )
        references = [self._reference(_sample(*pair)) for pair in zip(recorded, widths, strict=True)]
        return _Part(family, entries, TensorSource(matrices, tensors), references, mtp)

    def _mtp_head(
        self, model: Any, family: Family, matrices: dict[str, Any], tensors: dict[str, Any]
    ) -> TensorSource | None:
        if not matrices and not tensors:
            return None
        if (stack := mtp_stack(family.stack)) is None:
            raise ValueError("it holds a multi-token prediction head, but its config's model can have none")
        entries = mtp_entries(stack, Precision(self._format, self.dtype))
        self._check(entries, expected_mtp_head(model, stack, entries), matrices, tensors)
        return TensorSource(matrices, tensors)

    def _linear(self, record: LinearRecord, matrices: dict[str, Any], tensors: dict[str, Any]) -> _Part:
        recorded = _take_prefixed(tensors, SELF_CHECK)
        mean_centered = {name for name, matrix in self._manifest.matrices.items() if matrix.conditioned}
        entries = [
            layers.entry(name, transposed, LINEAR + name in mean_centered)
            for name, transposed in record.transposed.items()
        ]
        self._check(entries, read_model(self.skeleton, entries), matrices, tensors)
        if (output := recorded.pop("hidden", None)) is None:
            raise ValueError("its self-check tensors are missing")
        return _Part(None, entries, TensorSource(matrices, tensors), [self._reference(Sample(recorded, output))])

    def _check(self, entries: list[Entry], expected: TensorSource, matrices: Any, tensors: Any) -> None:
        _check_shapes(expected.matrices, matrices)
        _check_shapes(expected.tensors, tensors)
        precision = Precision(self._format, self.dtype)
        for entry in (entry for entry in entries if entry.is_matrix):
            weight = matrices[entry.name]
            if weight.layout.gated != entry.gated or not is_allowed_format(entry, weight.format, precision):
                raise ValueError(f"{entry.name} is not packed as {MANIFEST} and the config say")

    def _reference(self, sample: Sample) -> Reference:
        advice = f"If {CONFIG} was edited after packing, undo that"
        return Reference("the results saved with it", sample, format=self._format.name, advice=advice)

    def _file(self, name: str) -> Path:
        if (path := self._location.find(name)) is None:
            raise ValueError(f"{name} is missing")
        return path

    @contextmanager
    def _as_bad_folder(self) -> Iterator[None]:
        try:
            yield
        except MemoryError:
            raise
        except Exception as error:  # transformers has errors of many kinds for a config.
            raise BadFolder(self._location.name, " ".join(str(error).split())) from error
        finally:
            if (
                self._read_manifest_bytes() != self._manifest_bytes
            ):  # Its files may be of two models, which would look like damage.
                raise BadFolder(self._location.name, "it was saved over while it was being opened. Open it again.")

    def _read_manifest_bytes(self) -> bytes | None:
        with suppress(OSError):
            if path := self._location.find(MANIFEST):
                return path.read_bytes()
        return None


class _PackedFolderOrigin(LoadingOrigin):
    """An origin whose model has only placeholders for its packed weights. The weights, the family and the self-check's
    reference results all come from the folder."""

    def __init__(
        self,
        model: Any,
        path: str,
        parts: dict[str, _Part],
        linear_reason: str,
        precision: Precision,
        location: Location,
    ) -> None:
        super().__init__(model.get_submodule(path))
        self._part, self._parts, self._linear_reason = parts[path], parts, linear_reason
        self._precision, self.calibrates = precision, not precision.weights.quantized
        self.weights_format = precision.weights
        self.only_fused = self._part.family is not None
        self._location = location

    def family(self) -> Family:
        if self._part.family is None:
            model_type = self.model.config.model_type
            if model_type in families.FAMILIES and self._linear_reason.startswith(families.no_fused_path(model_type)):
                raise UnsupportedModel("It was packed before its family could be fused: pack the original model again")
            raise UnsupportedModel(self._linear_reason)
        return self._part.family

    def inside(self, known: Iterable[str]) -> dict[str, Origin]:
        return {
            path: _PackedFolderOrigin(self.model, path, self._parts, "", self._precision, self._location)
            for path in self._parts
            if path
        }

    def linear_entries(self, precision: Precision, target: Target) -> dict[torch.nn.Parameter, Entry]:
        return {self.model.get_parameter(entry.name): entry for entry in self._part.entries}

    def weights(self, entries: Sequence[Entry]) -> TensorSource:
        if not self.only_fused and len(entries) < len(self._part.entries):
            raise ValueError("In this dtype, transformers keeps some of the packed layers in fp32: leave dtype out")
        return self._part.weights

    def mtp_weights(self, stack: StackSpec, entries: list[Entry]) -> TensorSource | None:
        return self._part.mtp

    def tokenizer(self) -> Any:
        return open_tokenizer(self._location)

    def existing_format(self, entry: Entry) -> WeightFormat | None:
        if self.calibrates:
            return None
        weight = cast(PackedWeight, self._part.weights.matrices[entry.name])
        return GROUPWISE if regrouping.is_quantized(weight) else weight.format.selected

    def recorded_references(self) -> list[Reference]:
        return self._part.references

    def packed_parts(self) -> list[PackedPart]:
        weights = self._part.weights
        store = WeightStore(self._precision, Ranks(), cast(Any, weights.matrices), dict(weights.tensors))
        return [PackedPart(self.model, self._part.entries, store, Target(torch.device("cpu"), env.read()))]


def _take_prefixed(tensors: dict[str, Any], prefix: str) -> dict[str, Any]:
    return {name.removeprefix(prefix): tensors.pop(name) for name in list(tensors) if name.startswith(prefix)}


def _check_shapes(expected: Any, found: Any) -> None:
    for name in sorted(expected.keys() | found.keys()):
        wanted, actual = (list(table[name].shape) if name in table else None for table in (expected, found))
        if wanted != actual:
            needs = f"the shape {wanted}" if wanted else "none"
            raise ValueError(
                f"it holds {f'{name} of shape {actual}' if actual else f'no {name}'}, but its config needs {needs}"
            )


def _sample(recorded: dict[str, torch.Tensor], width: int) -> Sample:
    hidden, logits = recorded.pop("hidden", None), recorded.pop("logits", None)
    inputs, mask = recorded.get("input_ids", recorded.get("inputs_embeds")), recorded.get("attention_mask")
    inputs = mask if AUDIO in recorded else inputs  # The mask is that of the audio's frames.
    if (
        inputs is None
        or mask is None
        or hidden is None
        or (inputs.shape[:2], hidden.shape) != (mask.shape, (*mask.shape, width))
    ):
        raise ValueError("its self-check tensors are missing or have the wrong shapes")
    return Sample(recorded, hidden, logits)
