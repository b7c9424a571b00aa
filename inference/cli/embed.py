"""`embed`: writes the embedding of every text of a file."""

from argparse import Namespace

from . import bulk, settings
from .startup import importing


def run(args: Namespace) -> int:
    config = settings.resolve(args, args.dtype)
    job = bulk.open_job(bulk.read_input(args), args.output, config)

    with importing():
        from ..bulk.embedding import Embedding
        from ..hf.checkpoint import Checkpoint

    checkpoint = Checkpoint(args.model, gguf_file=args.gguf_file)
    task = Embedding(checkpoint, config, args.prompt_name, args.dimensions, args.truncate)
    return bulk.run(args, job, task, checkpoint, config)
