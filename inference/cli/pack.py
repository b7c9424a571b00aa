"""`pack`: writes a model as a packed folder, with its tokenizer."""

from argparse import Namespace

from .. import terminal
from . import settings


def run(args: Namespace) -> int:
    config = settings.resolve(args, args.dtype)
    if config.mp_size > 1:
        raise ValueError("pack runs in one process, with no launcher: its folder opens at any mp_size")

    from ..hf.checkpoint import ALL_KINDS, Checkpoint
    from ..hf.loading.save import check_destination, save_packed

    check_destination(args.out)
    checkpoint = Checkpoint(args.model, ALL_KINDS, args.gguf_file)
    checkpoint.sentence_files.check()
    tokenizer = checkpoint.tokenizer_if_any
    checkpoint.check_request(config, 1, 1)
    engine = checkpoint.engine(config)
    save_packed(engine.module, args.out, checkpoint.save_preprocessing)
    without = ", without a tokenizer" if tokenizer is None else ""
    terminal.say(f"Packed {args.model} into {args.out}{without}\n{engine!r}")
    return 0
