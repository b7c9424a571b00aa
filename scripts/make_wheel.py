"""Makes a wheel for this Python and architecture that holds every variant of the CPU kernels."""

import argparse
import re
import shutil
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

from inference import env
from inference.build import builder, cpu_recipe, lookup
from inference.cli import guarded
from inference.cli.arguments import Parser

ROOT = Path(__file__).resolve().parent.parent
# setuptools tags a wheel for one Python and platform if it has extension modules.
SETUP = """
from setuptools import Distribution, setup

class Binary(Distribution):
    def has_ext_modules(self):
        return True

setup(distclass=Binary)
"""


def libraries(flags: env.Flags) -> list[Path]:
    recipes = cpu_recipe.all_recipes(flags)
    plain = cpu_recipe.recipe(replace(flags, cxx="c++", cxx_is_set=False))
    if builder.identity(plain) != builder.identity(cpu_recipe.recipe(flags)):
        raise ValueError(f"CXX={flags.cxx!r} has options, so the wheel would serve only those who set the same ones")
    return [builder.build(recipe, flags) for recipe in recipes]


def pack(built: list[Path], out: Path) -> Path:
    """Build the wheel from a copy, so that nothing compiled is left in the checkout for `pip install .` to find."""
    with tempfile.TemporaryDirectory() as directory:
        copy = Path(directory)
        for name in "inference", "csrc":
            shutil.copytree(ROOT / name, copy / name, ignore=shutil.ignore_patterns("__pycache__"))
        for name in "pyproject.toml", "README.md":
            shutil.copy(ROOT / name, copy)
        (copy / "setup.py").write_text(SETUP)
        prebuilt = copy / lookup.PREBUILT.relative_to(ROOT)
        prebuilt.mkdir()
        for path in (*built, *map(builder.checksum_file, built)):
            shutil.copy(path, prebuilt)
        command = [sys.executable, "-c", "from setuptools import build_meta; build_meta.build_wheel('dist')"]
        result = subprocess.run(command, cwd=copy, capture_output=True, text=True, errors="replace")
        if result.returncode:
            error = RuntimeError("Packing the wheel failed. It needs setuptools 77 or later.")
            error.add_note(result.stderr[-2000:])
            raise error
        (wheel,) = copy.glob("dist/*.whl")
        return Path(shutil.copy(wheel, out))


def required_versions(built: list[Path]) -> list[str]:
    """Return the newest symbol versions that the libraries need from glibc and libstdc++."""
    pattern = re.compile(rb"\0(GLIBC|GLIBCXX|CXXABI)_(\d+(?:\.\d+)*)(?=\0)")
    versions = {match for path in built for match in pattern.findall(path.read_bytes())}
    newest = dict(sorted(versions, key=lambda pair: [int(part) for part in pair[1].split(b".")]))
    return sorted(f"{name.decode()}_{version.decode()}" for name, version in newest.items())


def make(args: argparse.Namespace) -> int:
    args.out.mkdir(parents=True, exist_ok=True)
    built = libraries(env.read())
    wheel = pack(built, args.out)
    print(f"{wheel} ({wheel.stat().st_size / 1e6:.1f} MB)")
    print("It holds", ", ".join(path.name.rsplit("-", 2)[0] for path in built))
    print("It needs", ", ".join(required_versions(built)))
    return 0


if __name__ == "__main__":
    parser = Parser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("dist"), metavar="FOLDER", help="default: %(default)s")
    sys.exit(guarded(lambda: make(parser.parse_args())))
