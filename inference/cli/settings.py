"""Turns a command's options into an `InferenceConfig`, before transformers is imported."""

from argparse import Namespace
from pathlib import Path

import torch

from .. import env, model_path
from ..config import InferenceConfig, load_config
from ..distributed import cores, groups
from ..runtime import backend

KINDS = {
    "decoder": "a decoder",
    "encoder": "an encoder",
    "text-to-text": "a text-to-text model",
    "speech": "a speech model",
    "vision": "a vision model",
}


def resolve(args: Namespace, dtype: str | None) -> InferenceConfig:
    """Build the config, and run the checks that need no model. Under a launcher, every process gets a shard."""
    env.read()
    if args.model is not None:
        _check_folder(args.model)
    elif args.gguf_file is not None:
        raise ValueError("--gguf-file needs --model, the repository or folder that holds the file")
    options = {name: getattr(args, name) for name in ("device", "calibrate", "keep_precision", "kv_dtype")}
    options |= {"dtype": dtype, "draft_model": getattr(args, "draft_model", None)}
    config = load_config(args.config, **{name: value for name, value in options.items() if value is not None})
    processes = env.integer("WORLD_SIZE") or 1
    if config.mp_size not in (1, processes):
        launch = f"torchrun --nproc-per-node {config.mp_size} -m inference {args.command} ..."
        raise ValueError(f"mp_size={config.mp_size} needs as many processes, not {processes}: run {launch}")
    if args.threads:
        cores.use_threads(args.threads)
    config = load_config(config, mp_size=processes)
    device = groups.local_device(config, torch.device("cpu"))
    backend.check_present(device)
    return load_config(config, device=device)


def check_media(args: Namespace, kind: str, required: bool) -> None:
    for option, option_kind in ("audio", "speech"), ("images", "vision"):
        if getattr(args, option) and kind != option_kind:
            raise ValueError(f"--{option} needs {KINDS[option_kind]}, and {args.model} is {KINDS[kind]}")
        if required and kind == option_kind and not getattr(args, option):
            raise ValueError(f"{args.model} is {KINDS[kind]}: give it files with --{option}")


def _check_folder(name: str) -> None:
    path = Path(name)
    if not name.strip():
        raise ValueError("--model is empty")
    model_path.check(name)
    files = "config.json", model_path.ADAPTER_CONFIG, "*.gguf", "*/*.gguf"
    if path.is_dir() and not any(any(path.glob(file)) for file in files):
        raise ValueError(
            f"{name} holds no config.json: --model takes a folder written by save_pretrained, or a .gguf file"
        )
