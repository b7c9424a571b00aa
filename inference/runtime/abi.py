"""Python's copy of the structs and enums in csrc/inference/params, checked against the kernels when they load."""

from types import ModuleType
from typing import get_args

import numpy as np
import torch
from numpy.typing import NDArray

from ..config import Activation

STEP = np.dtype([(name, np.int64) for name in ("count", "two_sided", "decoded")])
TOKEN = np.dtype([(name, np.int64) for name in ("id", "type", "position", "row", "slot", "first", "last")])
Table = NDArray[np.void]
"""One `TOKEN` record for each token of a step."""
CACHE_LAYER = np.dtype([(name, np.int64) for name in ("keys", "values", "capacity", "pages")])
STATE_LINK = np.dtype([(name, np.int64) for name in ("previous", "next", "is_padding", "state_in", "state_out")])
LORA_MATRIX = np.dtype([(name, np.int64) for name in ("a", "b", "starts", "rank", "window")])
LORA_ROW = np.dtype([(name, np.int64) for name in ("adapter", "row")])
LORA_STRIP = 16
PAGE_SLOTS = 64
MAX_TOP_LOGPROBS = 20
BIAS_PADDING = 16
SAMPLE_SETTINGS = np.dtype(
    [
        *((name, np.float64) for name in ("uniform", "temperature", "top_k", "top_p", "min_p")),
        *((name, np.float64) for name in ("repetition_penalty", "presence_penalty", "frequency_penalty")),
        *((name, np.int64) for name in ("history", "history_length", "prompt_length")),
        *((name, np.int64) for name in ("bias_ids", "bias_values", "bias_count")),
        *((name, np.int64) for name in ("banned_ids", "banned_count", "mask", "top_logprobs")),
    ]
)
MAX_DRAFT_DEPTH = 8
MAX_DRAFT_STOPS = 4
CONFIDENCE_BINS = 8
DRAFT_LOOP = np.dtype(
    [
        *((name, np.int64) for name in ("running", "sequences", "passes", "max_passes")),
        *((name, np.float64) for name in ("pass_cost", "row_cost")),
    ]
)
DRAFT_SEQUENCE = np.dtype(
    [
        ("uniforms", np.float64, MAX_DRAFT_DEPTH),
        *((name, np.int64, MAX_DRAFT_DEPTH) for name in ("states", "token_ids")),
        ("logprobs", np.float64, MAX_DRAFT_DEPTH),
        ("stop_ids", np.int64, MAX_DRAFT_STOPS),
        ("hit_rates", np.float64, CONFIDENCE_BINS),
        *((name, np.float64) for name in ("mean_hit_rate", "accept_prob")),
    ]
)
MAILBOX = np.dtype([("round", np.int64), ("sizes", np.int64, 2), ("fault", np.int64), ("peer", np.int64)])
MAILBOX_BYTES = 128

_ELEMENTS = {torch.float32: "fp32", torch.float16: "fp16", torch.bfloat16: "bf16", torch.bool: "bool"}
ELEMENT_TYPES = {dtype: number for number, dtype in enumerate(_ELEMENTS)}
NORM_KINDS = ("no_norm", "layer_norm", "rms_norm")
ACTIVATIONS = get_args(Activation)
FAULTS = ("no_fault", "peer_ended", "peer_late", "peer_failed", "other_size", "abandoned")

_STRUCTS = dict(
    Step=STEP,
    Token=TOKEN,
    CacheLayer=CACHE_LAYER,
    StateLink=STATE_LINK,
    SampleSettings=SAMPLE_SETTINGS,
    Mailbox=MAILBOX,
    LoraMatrix=LORA_MATRIX,
    LoraRow=LORA_ROW,
    DraftLoop=DRAFT_LOOP,
    DraftSequence=DRAFT_SEQUENCE,
)
_ENUMS = dict(ElementType=tuple(_ELEMENTS.values()), NormKind=NORM_KINDS, Activation=ACTIVATIONS, Fault=FAULTS)


def check(kernels: ModuleType) -> None:
    ours: dict[str, object] = {}
    for name, dtype in _STRUCTS.items():
        fields = dtype.names or ()
        ours[name] = dtype.itemsize, list(fields), [field[1] for field in (dtype.fields or {}).values()]
    for name, members in _ENUMS.items():
        ours[name] = ["k" + member.title().replace("_", "") for member in members]
    for name, theirs in (kernels.structs | kernels.enums).items():
        if ours.get(name) != theirs:
            raise RuntimeError(f"{name} is {theirs} in the kernels, but {ours.get(name)} in runtime/abi.py")
