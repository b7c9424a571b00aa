"""Write the inputs that all engines share, and fp32 transformers' answer: `python -m peers.reference ...`."""

import argparse
import shutil
import subprocess
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
from transformers import AutoTokenizer

from inference.evaluate import requests, texts
from inference.hf.checkpoint import MEASURED_KINDS, Checkpoint
from inference.hf.images import from_file

from . import accuracy
from .catalog import ACCURACY, MODELS, Model, Workload, workloads_of
from .engines.base import Setting
from .engines.stock import Stock
from .photographs import photographs, pixels
from .workspace import Workspace

MAX_CHARACTERS = 100_000  # several times what the longest workload reads
PASSAGES = WINDOWS = 32  # an encoder-decoder's scored inputs; with few, one near tie would decide the figure


def read_text(path: Path | None) -> str:
    """Read plain text, or JSON lines with a `text` key. The default is prose that ships with Python: its data model."""
    if path is None:
        return " ".join((topics["objects"] + topics["execmodel"] + topics["types"]).split())
    return "\n".join(texts.passages(path))[:MAX_CHARACTERS]


def inputs(model: Model, text: str) -> dict[str, np.ndarray]:
    """Return each workload's token ids, `[batch, length]`, taken from consecutive passages of the text."""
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


def task_inputs(model: Model, text: str, args: argparse.Namespace) -> dict[str, np.ndarray]:
    """Return the inputs of an encoder-decoder or a vision model. The timed workloads use the first scored input."""
    if model.kind == "vision":
        images = [np.asarray(from_file(path)) for path in args.images or ()]
        scored = pixels(model.hub_id, images) if images else photographs(model.hub_id, 16, seed=0)
    elif model.kind == "speech":
        sounds = args.audio or [speak(text, args.scratch / "speech.wav")]
        windows = requests.from_audio(Checkpoint(model.hub_id, MEASURED_KINDS), sounds, WINDOWS)
        scored = np.concatenate([window["input_features"] for window in windows])
    else:
        tokenizer = AutoTokenizer.from_pretrained(model.hub_id)
        tokens, instruction = (
            tokenizer(string, add_special_tokens=False, verbose=False).input_ids for string in (text, "summarize:")
        )
        size = workloads_of(model)[0].length - len(instruction) - 1
        starts = range(0, len(tokens) - size + 1, size)[:PASSAGES]
        if not starts:
            raise SystemExit(f"--text gives {model.label} {len(tokens)} tokens, and it needs {size}")
        scored = np.array([[*instruction, *tokens[start : start + size], tokenizer.eos_token_id] for start in starts])
    return {ACCURACY: scored} | dict.fromkeys(model.workloads, scored[:1])


def speak(text: str, path: Path) -> Path:
    if not shutil.which("espeak-ng"):
        raise SystemExit("Give --audio, or install espeak-ng to read the text aloud")
    words = " ".join(text.split()[: 100 * WINDOWS])
    subprocess.run(["espeak-ng", "-v", "en-us", "-w", path, "--stdin"], input=words.encode(), check=True)
    return path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root", type=Path)
    parser.add_argument("scratch", type=Path)
    parser.add_argument("--models", nargs="+", required=True)
    parser.add_argument("--threads", type=int, required=True)
    parser.add_argument("--text", type=Path)
    parser.add_argument("--audio", type=Path, action="append")
    parser.add_argument("--images", type=Path, action="append")
    args = parser.parse_args()
    text = read_text(args.text)
    for model in (MODELS[name] for name in args.models):
        batches = inputs(model, text) if model.kind in ("decoder", "encoder") else task_inputs(model, text, args)
        if not model.is_random:
            stock = Stock(Setting(Workspace(args.root), model, "fp32", args.threads))
            batches["reference"] = accuracy.outputs(stock, model, batches[ACCURACY])
        for name, array in batches.items():
            np.save(args.scratch / f"{model.name}-{name}.npy", array)


if __name__ == "__main__":
    main()
