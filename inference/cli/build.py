"""`build`: compiles the kernels ahead of their first use."""

import time
from argparse import Namespace

from .. import env
from ..runtime import backend


def run(args: Namespace) -> int:
    start = time.perf_counter()
    library = backend.load(args.device, env.read()).module.__file__
    print(f"The {args.device} kernels are ready after {time.perf_counter() - start:.1f} s: {library}")
    return 0
