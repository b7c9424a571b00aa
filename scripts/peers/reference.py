"""Write the inputs that all engines share, and fp32 transformers' answer: `python -m peers.reference ...`."""

import argparse
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
from transformers import AutoTokenizer

from inference.evaluate import texts

from . import accuracy
from .catalog import ACCURACY, MODELS, Model, Workload, workloads_of
from .engines.base import Setting
from .engines.stock import Stock
from .workspace import Workspace

MAX_CHARACTERS = 100_000  # several times what the longest workload reads


def read_text(path: Path | None) -> str:
    """Plain text or JSON lines with a `text` key. The default is prose that ships with Python: its data model."""
    if path is None:
        return " ".join((topics["objects"] + topics["execmodel"] + topics["types"]).split())
    return "\n".join(texts.passages(path))[:MAX_CHARACTERS]


def inputs(model: Model, text: str) -> dict[str, np.ndarray]:
    """For each workload, consecutive passages of the text as `[batch, length]`."""
    tokenizer = AutoTokenizer.from_pretrained(model.hub_id)
    tokens = tokenizer(text, add_special_tokens=False, verbose=False).input_ids
    batches = {}
    scored = Workload(ACCURACY, "", "", *((4, 256) if model.is_decoder else (8, 128)))
    for workload in [*workloads_of(model), scored]:
        length = workload.length if model.is_decoder else workload.length - 2
        needed = workload.batch * length
        if len(tokens) < needed:
            raise SystemExit(f"--text gives {model.label} {len(tokens)} tokens; {workload.name} needs {needed}")
        rows = np.array(tokens[:needed], np.int64).reshape(workload.batch, length)
        if not model.is_decoder:
            rows = np.insert(rows, [0, length], [tokenizer.cls_token_id, tokenizer.sep_token_id], axis=1)
        batches[workload.name] = rows
    return batches


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root", type=Path)
    parser.add_argument("scratch", type=Path)
    parser.add_argument("--models", nargs="+", required=True)
    parser.add_argument("--threads", type=int, required=True)
    parser.add_argument("--text", type=Path)
    args = parser.parse_args()
    text = read_text(args.text)
    for model in (MODELS[name] for name in args.models):
        batches = inputs(model, text)
        if not model.is_random:
            stock = Stock(Setting(Workspace(args.root), model, "fp32", args.threads))
            batches["reference"] = accuracy.outputs(stock, model, batches[ACCURACY])
        for name, array in batches.items():
            np.save(args.scratch / f"{model.name}-{name}.npy", array)


if __name__ == "__main__":
    main()
