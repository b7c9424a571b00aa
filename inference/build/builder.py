"""Compiles a `Recipe` into a Python extension, once, and imports it.

An object file is named by a hash of all its inputs, and a library by its `identity` and a hash of its compilers. Both
are built in a private directory, and renamed into the cache with their checksum under a file lock, so a build may
safely be killed at any point.
"""

import hashlib
import importlib.util
import itertools
import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from dataclasses import dataclass
from functools import cache
from importlib import metadata
from pathlib import Path
from types import ModuleType

import filelock
import ninja
import pybind11

from ..env import Flags

_PACKAGE = Path(__file__).resolve().parent.parent
SOURCES = _PACKAGE / "csrc" if (_PACKAGE / "csrc").is_dir() else _PACKAGE.parent / "csrc" / "inference"
FALLBACK_HINT = "Set DS_KI_FALLBACK=True to run on plain torch, without our kernels."
_NO_COMPILER = "No C++ compiler: {!r} was not found. Install g++, or point CXX at a compiler."
_UNWRITABLE = "Cannot build in {} ({}). Point DS_KI_CACHE_DIR at a writable directory."
_INCLUDE = re.compile(rb'^\s*#\s*include\s+"([^"]+)"', re.MULTILINE)


class BuildError(RuntimeError):
    """The kernels could not be built or loaded."""

    def __init__(self, cause: str) -> None:
        super().__init__(f"{cause} {FALLBACK_HINT}")

    @property
    def cause(self) -> str:
        return str(self).removesuffix(f" {FALLBACK_HINT}")


@dataclass(frozen=True)
class Unit:
    """One source file, relative to the recipe's root, and the command that compiles it (less `-c` and `-o`)."""

    source: str
    command: tuple[str, ...]
    local: tuple[str, ...] = ()
    """Extra options that describe this machine's tools, and so are not part of a library's identity."""


@dataclass(frozen=True)
class Recipe:
    name: str
    units: tuple[Unit, ...]
    link: tuple[str, ...]
    libraries: tuple[str, ...] = ()
    root: Path = SOURCES
    unavailable_reason: str = ""
    """Why this machine cannot build the recipe, or "". It still identifies a library that was built elsewhere."""
    pinned: bool = False
    """Whether the user named a compiler, so that a library from any other compiler is not accepted."""


def program(command: tuple[str, ...]) -> tuple[str, ...]:
    """Return the words before the first option: the compiler, after a launcher such as ccache if there is one."""
    return tuple(itertools.takewhile(lambda word: not word.startswith("-"), command))


def _options(command: tuple[str, ...]) -> tuple[str, ...]:
    return command[len(program(command)) :]


@cache
def compiler_version(*words: str) -> str:
    try:
        result = subprocess.run([*words, "--version"], capture_output=True, text=True, errors="replace", check=True)
    except (OSError, subprocess.CalledProcessError) as error:
        raise BuildError(f"The compiler {shlex.join(words)!r} does not run ({error}).") from None
    return result.stdout.strip()


def host_compiler(flags: Flags) -> tuple[str, ...]:
    """Return the C++ compiler with the options for every host file. Unless CXX names it, it need not be installed."""
    try:
        name, *rest = [flags.cxx] if shutil.which(flags.cxx) else shlex.split(flags.cxx)
    except ValueError as error:
        raise BuildError(f"CXX={flags.cxx!r} is not a command ({error}).") from None
    found = shutil.which(name)
    if found is None and flags.cxx_is_set:
        raise BuildError(_NO_COMPILER.format(name))
    command = (os.path.abspath(found) if found else name, *rest)
    # Some distributions' compilers assume AVX2. An -march in CXX comes later, and wins.
    baseline = ("-march=x86-64",) if platform.machine() == "x86_64" else ()
    common = ("-std=c++17", "-fPIC", "-fvisibility=hidden", "-fno-strict-aliasing")
    return (*program(command), *baseline, *_options(command), *common)


def missing_host_tools(flags: Flags) -> str:
    """Return why this machine cannot compile `bindings`, or "" if it can."""
    name, headers = host_compiler(flags)[0], sysconfig.get_paths()["include"]
    if shutil.which(name) is None:
        return _NO_COMPILER.format(name)
    if not Path(headers, "Python.h").exists():
        return f"Python.h is not in {headers}. Install Python's development headers (python3-dev)."
    return ""


def bindings(flags: Flags) -> Unit:
    """Return the unit of the one pybind11 file, which is the same for every back end."""
    abi = f"-DFI_ABI={sys.implementation.cache_tag}{sys.abiflags}-pybind{pybind11.__version__}"
    local = (abi, "-I", pybind11.get_include(), "-I", sysconfig.get_paths()["include"])
    return Unit("bindings.cpp", (*host_compiler(flags), "-O1"), local)


def identity(recipe: Recipe) -> str:
    """Return the name that all builds of the recipe for this Python share, whatever their compiler or machine."""
    units = [_unit_key(unit.source, _options(unit.command), recipe.root) for unit in recipe.units]
    link = (*_options(recipe.link), *map(os.path.basename, recipe.libraries))
    return f"{recipe.name}-{_digest(platform.machine(), sysconfig.get_config_var('SOABI'), *units, *link)}"


def compilers_tag(recipe: Recipe) -> str:
    """Return the suffix of a library's name that identifies its compilers. This runs them to get their versions."""
    programs = dict.fromkeys(map(program, (*(unit.command for unit in recipe.units), recipe.link)))
    return _digest(*(part for words in programs for part in (*words, compiler_version(*words))))[:8]


def is_writable(folder: Path) -> bool:
    """Return whether files could be created in `folder`, which need not exist yet."""
    folder = folder.absolute()
    nearest = next(filter(os.path.exists, (folder, *folder.parents)))
    return nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)


def fallback_reason(recipe: Recipe, flags: Flags) -> str:
    """Return why a build could not even start, or "" if it could."""
    if recipe.unavailable_reason:
        return recipe.unavailable_reason
    try:
        compilers_tag(recipe)
    except BuildError as error:
        return error.cause
    return "" if is_writable(flags.cache_dir) else _UNWRITABLE.format(flags.cache_dir.absolute(), "not writable")


def import_library(library: Path) -> ModuleType:
    """Import a built library. Import torch first: the library then uses torch's libgomp.so.1, not the system's."""
    # The last part names the init function; the first keeps modules of one process apart.
    spec = importlib.util.spec_from_file_location(f"{library.stem}.kernels", library)
    assert spec is not None and spec.loader is not None
    try:
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
    except ImportError as error:
        raise BuildError(f"The built kernels do not load: {error}.") from error
    return module


def build(recipe: Recipe, flags: Flags) -> Path:
    """Return the path of the library from this machine's compilers, and compile it unless a valid copy is cached."""
    if recipe.unavailable_reason:
        raise BuildError(recipe.unavailable_reason)
    library = flags.cache_dir.absolute() / f"{identity(recipe)}-{compilers_tag(recipe)}.so"
    try:
        if not has_valid_checksum(library):
            (library.parent / "objects").mkdir(parents=True, exist_ok=True)
            with _acquire_lock(library.with_suffix(".lock"), recipe.name):
                if not has_valid_checksum(library):
                    _compile(recipe, library, flags)
    except OSError as error:
        raise BuildError(_UNWRITABLE.format(library.parent, error)) from error
    return library


def _objects(recipe: Recipe) -> dict[str, Unit]:
    def key(unit: Unit) -> str:
        words = (compiler_version(*program(unit.command)), *unit.command, *unit.local)
        return _unit_key(unit.source, words, recipe.root)

    return {f"{key(unit)}.o": unit for unit in recipe.units}


def _acquire_lock(path: Path, name: str) -> filelock.AcquireReturnProxy:
    lock = filelock.FileLock(path)
    try:
        return lock.acquire(timeout=1)
    except filelock.Timeout:
        print(f"fused-inference: waiting for another process to build the {name} kernels", file=sys.stderr, flush=True)
        return lock.acquire()


def _digest(*parts: str | bytes) -> str:
    return hashlib.sha256(b"\0".join(map(os.fsencode, parts))).hexdigest()[:20]


def _unit_key(source: str, words: tuple[str, ...], root: Path) -> str:
    """Return a hash of the command's words, the source file, and every project header that it includes."""
    texts: dict[Path, bytes] = {}
    pending = [root / source]
    while pending:
        path = pending.pop()
        if path not in texts and path.is_file():
            texts[path] = path.read_bytes()
            for name in map(os.fsdecode, _INCLUDE.findall(texts[path])):
                pending += [Path(os.path.normpath(folder / name)) for folder in (path.parent, root)]
    return _digest(*words, source, *texts.values())


def checksum_file(path: Path) -> Path:
    return path.with_suffix(".sum")


def has_valid_checksum(path: Path) -> bool:
    """Return whether a file matches its checksum, which also covers the name, as that identifies sources and CPU."""
    try:
        return checksum_file(path).read_bytes() == _digest(path.name, path.read_bytes()).encode()
    except OSError:
        return False


def _publish(built: Path, path: Path) -> None:
    checksum_file(built).write_text(_digest(path.name, built.read_bytes()))
    built.replace(path)
    checksum_file(built).replace(checksum_file(path))


def _compile(recipe: Recipe, library: Path, flags: Flags) -> None:
    for killed_build in library.parent.glob(f"{library.stem}.build-*"):
        shutil.rmtree(killed_build, ignore_errors=True)
    object_dir, objects = library.parent / "objects", _objects(recipe)
    missing = {name: unit for name, unit in objects.items() if not has_valid_checksum(object_dir / name)}
    with tempfile.TemporaryDirectory(prefix=f"{library.stem}.build-", dir=library.parent) as directory:
        build_dir = Path(directory)
        (build_dir / "src").symlink_to(recipe.root)  # Relative names keep users' paths out of the build file.
        rules = ["rule run\n  command = $line\n"]
        for name, unit in missing.items():
            command = [*unit.command, *unit.local, "-Isrc", "-c", f"src/{unit.source}", "-o", name]
            rules.append(_rule(name, [], command))
        inputs = [name if name in missing else f"../objects/{name}" for name in objects]
        rules.append(_rule("lib.so", list(missing), [*recipe.link, "-shared", *inputs, *recipe.libraries, "-olib.so"]))
        (build_dir / "build.ninja").write_bytes(os.fsencode("".join(rules)))
        _run_ninja(build_dir, recipe.name, flags)
        # Otherwise the new code would be cached permanently under the old code's hash.
        if _objects(recipe) != objects or not library.name.startswith(identity(recipe)):
            raise BuildError(f"The sources in {recipe.root} changed while they were being compiled: try again.")
        for name in missing:
            _publish(build_dir / name, object_dir / name)
        _publish(build_dir / "lib.so", library)


def _rule(output: str, inputs: list[str], command: list[str]) -> str:
    return f"build {output}: run {' '.join(inputs)}\n  line = {shlex.join(command).replace('$', '$$')}\n"


def _ninja() -> str:
    """Return the path of ninja.

    The package looks only in the running environment. If it is inherited from another, its metadata has the path.
    """
    recorded = [str(file.locate()) for file in metadata.files("ninja") or () if file.name == "ninja"]
    found = next(filter(None, map(shutil.which, [os.path.join(ninja.BIN_DIR, "ninja"), *recorded])), None)
    if found is None:
        raise BuildError("The ninja package has lost its program: pip install --force-reinstall ninja.")
    return os.path.abspath(found)


def _run_ninja(build_dir: Path, name: str, flags: Flags) -> None:
    title = f"fused-inference: building the {name} kernels (first use only)"
    show_progress = sys.stderr.isatty() and not flags.verbose
    print(title, end="" if show_progress else "\n", file=sys.stderr, flush=True)
    command = [_ninja(), "-j", str(flags.max_jobs), *(["-v"] if flags.verbose else [])]
    log = []
    with subprocess.Popen(
        command, cwd=build_dir, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace"
    ) as process:
        for line in process.stdout or ():
            progress = re.match(r"\[\d+/\d+\]", line)
            if flags.verbose:
                print(line, end="", file=sys.stderr)
            if not progress:
                log.append(line)
            elif show_progress:
                print(f"\r{title} {progress[0]}", end="", file=sys.stderr, flush=True)
    if show_progress:
        print(file=sys.stderr)
    if process.returncode:
        # The linker gives its reason without the word "error"; the driver then says only that it failed.
        reasons = (line for line in log if re.search(r"\b(error|fatal)\b *:|\bld(\.\w+)?: (?!warning)", line))
        cause = next(reasons, "".join(log[-2:]))
        error = BuildError(f"Compiling the {name} kernels failed ({cause.strip()}).")
        error.add_note(f"{''.join(log[:40])}DS_KI_VERBOSE=1 shows all of the output.")
        raise error
