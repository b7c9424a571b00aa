"""`build`: compiles the kernels ahead of their first use."""

import time
from argparse import Namespace

from .. import env
from ..build import builder, cpu_recipe, cuda_recipe, lookup
from ..runtime import abi


def run(args: Namespace) -> int:
    start, flags = time.perf_counter(), env.read()
    if args.all_variants:
        if args.device != "cpu":
            raise ValueError("--all-variants is for the CPU. For several GPUs, list them in TORCH_CUDA_ARCH_LIST")
        for recipe in cpu_recipe.all_recipes(flags):  # Not loaded, since this processor may not run them.
            print(f"{recipe.name}: {builder.build(recipe, flags)}", flush=True)
    library = lookup.load((cuda_recipe if args.device == "cuda" else cpu_recipe).recipe(flags), flags)
    abi.check(library.module)
    print(f"The {args.device} kernels ({library}) are ready after {time.perf_counter() - start:.1f} s: {library.path}")
    return 0
