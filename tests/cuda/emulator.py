"""Builds the CUDA sources for the CPU (see emulator.h), and puts the result where the real module would be."""

import ctypes
import hashlib
import os
import platform
from contextlib import contextmanager
from functools import cache
from pathlib import Path

from inference import env
from inference.build import builder, cuda_recipe
from inference.runtime import backend

HERE = Path(__file__).parent
ORDERS = ["forward", "reverse", "shuffled"]
MULTIPROCESSORS = 4
# Fibers switch stacks behind the sanitizer's back, so it must leave stacks alone.
SANITIZERS = ("-O1", "-g1", "-fsanitize=address,alignment,bounds", "-fno-sanitize-recover=all", "--param=asan-stack=0")


@cache
def missing():
    """Why the emulator cannot be built here, or None."""
    if platform.machine() != "x86_64":
        return "the CUDA emulator needs an x86-64 processor"
    try:
        cuda_recipe.toolkit(env.read())
    except builder.BuildError as error:
        return str(error)
    return None


def recipe(options, mutant=None):
    """`mutant` is a changed copy of the source file of that name."""
    flags = env.read()
    compiler, header = builder.host_compiler(flags), HERE / "emulator.h"
    # The builder hashes the command, but does not follow -include.
    version = f"-DFI_EMULATOR={hashlib.sha256(header.read_bytes()).hexdigest()[:16]}"
    includes = (
        "-isystem",
        str(cuda_recipe.toolkit(flags).headers),
        "-include",
        os.path.relpath(header, builder.SOURCES),
    )
    command = (*compiler, *options, "-fcf-protection=none", version, *includes, "-x", "c++")
    paths = [builder.SOURCES / source for source in cuda_recipe.sources()] + [HERE / "emulator.cpp"]
    paths = [mutant if mutant and mutant.name == path.name else path for path in paths]
    units = [builder.Unit(os.path.relpath(path.resolve(), builder.SOURCES), command) for path in paths]
    return builder.Recipe("emulated", (builder.bindings(flags), *units), (*compiler, *options))


@cache
def build(options=("-O2",), mutant=None):
    return backend.Backend(builder.import_library(builder.build(recipe(options, mutant), env.read())))


def install(monkeypatch, emulated=None):
    """From here on, ops take CPU tensors down their CUDA path."""
    emulated = emulated or build()
    monkeypatch.setattr(backend, "kind", lambda device: "cuda" if device.type == "cpu" else None)
    monkeypatch.setattr(backend, "load", lambda name, flags: emulated)
    monkeypatch.setattr(backend, "multiprocessors", lambda device: MULTIPROCESSORS)


@contextmanager
def schedule(order, dropped=("", 0), emulated=None):
    """Runs threads in this order, without the barrier at the `dropped` file and line."""
    configure = ctypes.CDLL((emulated or build()).module.__file__).configure
    configure(ORDERS.index(order), dropped[0].encode(), dropped[1])
    try:
        yield
    finally:
        configure(0, b"", 0)
