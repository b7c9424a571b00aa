"""packed.json, which says what a packed folder holds. docs/loading.md describes the format.

Whatever a release has written must open in every later one. So this schema is the format's own, apart from the spec;
a change to it, to the store's names or to a weight format raises VERSION, and keeps a reader for the old one. A field
with a default may be added without that.
"""

import json
import math
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import xxhash
from pydantic import BaseModel, ConfigDict, ValidationError, model_validator

from ...architecture import summarize
from ...families.family import Family
from ...spec import Frequencies, StackSpec
from ...weights.file import MatrixRecord

MANIFEST, TENSORS = "packed.json", "packed.safetensors"
CONFIG, GENERATION_CONFIG = "config.json", "generation_config.json"
FORMAT, VERSION = "fused-inference", 5
STOCK, SELF_CHECK = "stock.", "self_check."
"""Prefixes of the tensors that are not a store's."""
FIRST_HASHED_VERSION = 5
"""From this version on, the manifest has a hash of itself and a copy of the config, and checksums are XXH3-128."""
LINEAR = "linear:"
"""The prefix of the linear tier's names."""


class _Record(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, protected_namespaces=())


class FrequenciesRecord(_Record):
    angles: tuple[float, ...]
    factor: float
    after: int | None = None
    """For longrope's second set of frequencies: the positions that a pass must exceed to use them."""


class StackRecord(_Record):
    architecture: dict[str, Any]
    """The public config's architecture fields, as `summarize` reports them."""
    frequencies: list[FrequenciesRecord]
    """One record for each rotary embedding, or two for longrope."""
    tied_head: bool
    others: "list[StackRecord]" = []
    """The model's further stacks, such as its encoder or its vision tower, in the order of their names."""

    @model_validator(mode="before")
    @classmethod
    def _read_single_other(cls, fields: Any) -> Any:
        """Older folders have one optional record, named `other`."""
        if isinstance(fields, dict) and "other" in fields:
            fields = dict(fields)
            fields["others"] = [] if (other := fields.pop("other")) is None else [other]
        return fields

    def restore(self, family: Family) -> Family:
        if len(self.others) != len(family.others):
            raise ValueError(
                f"it holds {1 + len(self.others)} of the model's stacks, but this model class has {len(family.stacks)}"
            )
        others = tuple(record.restore(stack) for record, stack in zip(self.others, family.others, strict=True))
        return replace(family, stack=self._restore(family.stack), others=others)

    def _restore(self, stack: StackSpec) -> StackSpec:
        """Turn the spec that the config gives into the one that was saved. They may differ only by rounding: the
        embedding scale and the frequencies depend on the dtype that the model was loaded in, and on the processor."""
        described = summarize(stack).model_dump(mode="json")
        for name, saved in self.architecture.items():
            found = described.get(name)
            if not (_close(saved, found) if name == "embedding_scale" else saved == found):
                raise ValueError(f"its weights were packed for {name}={saved!r}, but its config gives {found!r}")
        records = frequency_records(stack)
        if len(records) != len(self.frequencies) or not all(map(_same_frequencies, self.frequencies, records)):
            raise ValueError("its weights were packed for other RoPE frequencies than its config gives")

        tables = (Frequencies(record.angles, record.factor) for record in self.frequencies)
        ropes = tuple(
            replace(rope, frequencies=next(tables), long_frequencies=rope.long_frequencies and next(tables))
            for rope in stack.ropes
        )
        scale = self.architecture.get("embedding_scale", stack.embedding.scale)
        return replace(stack, ropes=ropes, embedding=replace(stack.embedding, scale=scale))


class LinearRecord(_Record):
    reason: str
    transposed: dict[str, bool]
    """For each parameter that is packed, whether its last axes are `[inputs, outputs]`."""


class Manifest(_Record):
    format: str = FORMAT
    version: int = VERSION
    model_class: str
    weights: Literal["fp32", "fp16", "bf16", "int8", "int4", "groupwise"]
    dtype: Literal["fp32", "fp16", "bf16"]
    stacks: dict[str, StackRecord]
    """The fused models, by path: the model itself under "", or those inside it."""
    linear: LinearRecord | None = None
    eager_attention: bool = False
    """The model had transformers' eager attention, which differs from SDPA in soft caps and in fully masked rows."""
    generation_config: bool
    matrices: dict[str, MatrixRecord]
    checksums: dict[str, str]
    other_files: list[str]
    """The files that were saved with the model, such as the tokenizer's."""
    file_hashes: dict[str, str] = {}
    """The hashes of the configs and the other files as they were saved. Only saving over the folder reads them."""
    config: str | None = None
    """The text of config.json as it was saved."""

    def write(self, path: Path) -> None:
        fields = self.model_dump(mode="json")
        path.write_text(json.dumps(fields | {"hash": fields_hash(fields)}, indent=1) + "\n", encoding="utf-8")

    @classmethod
    def read(cls, path: Path) -> "Manifest":
        fields = read_json(path)
        if not isinstance(fields, dict) or fields.get("format") != FORMAT:
            raise ValueError(f'{MANIFEST} is another program\'s: its "format" is not "{FORMAT}"')
        if type(version := fields.get("version")) is not int or not 1 <= version <= VERSION:
            advice = ": upgrade fused-inference" if type(version) is int and version > VERSION else ""
            raise ValueError(f"it has the format version {version!r}, and this release reads up to {VERSION}{advice}")
        if version >= FIRST_HASHED_VERSION and fields.pop("hash", None) != fields_hash(fields):
            raise ValueError(f"{MANIFEST} does not match its hash: it was edited or is damaged")
        if version == 1:  # It had one stack, whose fields stood among the others.
            fields["stacks"] = {"": {name: fields.pop(name) for name in StackRecord.model_fields if name in fields}}
        try:
            manifest = cls.model_validate(fields)
        except ValidationError as error:
            first = error.errors()[0]
            raise ValueError(f"{'.'.join(map(str, first['loc']))} in {MANIFEST}: {first['msg']}") from None
        if (manifest.linear is None) != (list(manifest.stacks) == [""]) or (manifest.linear and "" in manifest.stacks):
            raise ValueError(f"{MANIFEST} must have either the model's own stack, or its linear layers")
        return manifest


def fields_hash(fields: dict[str, Any]) -> str:
    """Hash a manifest's JSON values, whatever their layout and key order.

    The hash covers the fields that the file has, not those of the schema, so optional fields can be added later."""
    canonical = json.loads(json.dumps(fields), parse_float=_canonical_number)
    return xxhash.xxh3_128_hexdigest(json.dumps(canonical, sort_keys=True, separators=(",", ":")).encode())


def _canonical_number(text: str) -> int | float:
    """Some JSON tools write 1.0 as 1."""
    number = float(text)
    return int(number) if number.is_integer() else number


def stack_prefix(path: str) -> str:
    """Return the prefix of the stored weights of the fused model at this path."""
    return f"{path}:" if path else ""


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path.name} is not valid JSON ({error})") from error


def frequency_records(stack: StackSpec) -> list[FrequenciesRecord]:
    return [
        FrequenciesRecord(angles=table.angles, factor=table.factor, after=after)
        for rope in stack.ropes
        for table, after in ((rope.frequencies, None), (rope.long_frequencies, rope.long_after))
        if table is not None
    ]


def _same_frequencies(saved: FrequenciesRecord, found: FrequenciesRecord) -> bool:
    same_angles = len(saved.angles) == len(found.angles) and all(map(_close, saved.angles, found.angles))
    return same_angles and _close(saved.factor, found.factor) and saved.after == found.after


def _close(saved: Any, found: Any) -> bool:
    """Compare within the rounding of bf16, and the smallest step of fp16."""
    return isinstance(saved, int | float) and math.isclose(saved, found, rel_tol=2**-7, abs_tol=2**-24)
