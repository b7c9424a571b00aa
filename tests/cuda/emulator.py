"""Builds the CUDA sources for the CPU (see emulator.h), and puts the result where the real module would be."""

import ctypes
import hashlib
import os
import platform
import re
import subprocess
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from pathlib import Path

import torch

from inference import env
from inference.build import builder, cuda_recipe
from inference.runtime import backend

from . import graphs

HERE = Path(__file__).parent
ORDERS = ["forward", "reverse", "shuffled"]
MULTIPROCESSORS = 4
# Fibers switch stacks behind the sanitizer's back, so it must leave stacks alone.
SANITIZERS = ("-O1", "-g1", "-fsanitize=address,alignment,bounds", "-fno-sanitize-recover=all", "--param=asan-stack=0")


@cache
def missing():
    """Return the reason why the emulator cannot be built here, or None."""
    if platform.machine() != "x86_64":
        return "the CUDA emulator needs an x86-64 processor"
    try:
        cuda_recipe.toolkit(env.read())
    except builder.BuildError as error:
        return str(error)
    return None


def recipe(options, mutant=None):
    """Return the emulator's build recipe. `mutant` is a changed source file that replaces the one of its name."""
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


def mutant(name, right, wrong):
    """Write a copy of a CUDA source file with `right` replaced by `wrong`, and return its path."""
    source = (builder.SOURCES / "cuda" / name).read_text()
    assert source.count(right) == 1
    path = env.read().cache_dir / "mutants" / hashlib.sha256(wrong.encode()).hexdigest()[:12] / name
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(source.replace(right, wrong))
    return path


@cache
def build(options=("-O2",), mutant=None):
    return backend.Backend(builder.import_library(builder.build(recipe(options, mutant), env.read())))


def install(monkeypatch, emulated=None):
    """Make ops take CPU tensors down their CUDA path. The kernel check runs only on a build passed as `emulated`."""
    emulated = emulated or replace(build(), trusted={torch.device("cpu")})
    monkeypatch.setattr(backend, "describe", lambda device: "the emulator")
    monkeypatch.setattr(backend, "kind", lambda device: "cuda" if device.type == "cpu" else None)
    monkeypatch.setattr(backend, "load", lambda name, flags: emulated)
    monkeypatch.setattr(backend, "multiprocessors", lambda device: MULTIPROCESSORS)
    graphs.install(monkeypatch)


@contextmanager
def schedule(order="forward", dropped=("", 0), architecture=90):
    """Run threads in `order`, as code for `architecture`, skipping the barrier at the `dropped` file and line."""
    configure = ctypes.CDLL(build().module.__file__).configure
    configure(ORDERS.index(order), dropped[0].encode(), dropped[1], architecture)
    try:
        yield
    finally:
        configure(0, b"", 0, 90)


def kernels():
    """Map the name of every `__global__` function in the build to whether it has run under the current `schedule`."""
    path = build().module.__file__
    symbols = subprocess.run(["nm", "--demangle", path], capture_output=True, text=True, check=True).stdout
    found = re.findall(
        r"^(\w+) t (?:void )?fi::\(anonymous namespace\)::(\w+_kernel(?:<.*?>)?)\([^{\n]*\)$", symbols, re.M
    )
    return {name: bool(ctypes.CDLL(path).was_launched(ctypes.c_size_t(int(address, 16)))) for address, name in found}
