"""Convert models for the peers. Runs in their environment: `python -m peers.export ROOT --models ... --engines ...`."""

import argparse
import shutil
import sys
import time
import traceback
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
import transformers

from .catalog import ENGINES, MODELS, Model
from .engines import runner_class
from .workspace import Workspace


def save_checkpoint(model: Model, target: Path) -> None:
    """Give the weights their canonical names (the GGUF converter needs them) and drop BERT's masked-LM head."""
    loader = getattr(transformers, model.auto_class)
    loader.from_pretrained(model.hub_id, dtype=torch.float32).save_pretrained(target)
    transformers.AutoProcessor.from_pretrained(model.hub_id).save_pretrained(target)


def produce(target: Path, write: Callable[[Path], None]) -> bool:
    """Fill `target` unless it exists. It appears only when complete, so an interrupted setup can be run again."""
    if target.exists():
        return True
    staging = target.with_name(target.name + "-partial")
    shutil.rmtree(staging, ignore_errors=True)
    staging.mkdir(parents=True)
    start = time.perf_counter()
    try:
        write(staging)
    except Exception:
        traceback.print_exc()
        print(f"FAILED {target}", flush=True)
        return False
    staging.rename(target)
    print(f"Wrote {target} in {time.perf_counter() - start:.0f} s", flush=True)
    return True


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root", type=Path)
    parser.add_argument("--models", nargs="+", required=True)
    parser.add_argument("--engines", nargs="+", required=True)
    args = parser.parse_args()
    workspace = Workspace(args.root)
    succeeded = True
    for model in (MODELS[name] for name in args.models):
        if not model.is_random:
            succeeded &= produce(workspace.checkpoint(model), partial(save_checkpoint, model))
        for name in (engine for engine in args.engines if engine in model.engines):
            export = runner_class(ENGINES[name]).export
            succeeded &= produce(workspace.model_dir(model, name), partial(export, model, workspace))
    return 0 if succeeded else 1


if __name__ == "__main__":
    sys.exit(main())
