"""The package as users install it: into another environment, run away from the checkout."""

import json
import os
import platform
import shutil
import site
import subprocess
import sys
import venv
import zipfile
from pathlib import Path

import pytest

from inference import env
from inference.build import builder, cpu_recipe
from tests.cli import saved

ROOT = Path(__file__).parent.parent


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done


@pytest.fixture
def source(tmp_path):
    """Return a copy of the repository to build from, since a build leaves files that would get into the next."""
    copy = tmp_path / "source"
    for folder in ("inference", "csrc", "scripts"):
        shutil.copytree(ROOT / folder, copy / folder, ignore=shutil.ignore_patterns("__pycache__"))
    for path in ROOT.iterdir():
        if path.is_file() and path.name != ".git":
            shutil.copy(path, copy)
    return copy


def install_and_generate(requirement, folder, **variables):
    """Install into a new environment and run `generate`. Return its stderr, and a function that runs programs there.

    The new environment borrows only our dependencies from this one.
    """
    home = folder / "an environment"
    venv.create(home, symlinks=True)
    (next(home.glob("lib/*/site-packages")) / "dependencies.pth").write_text("\n".join(site.getsitepackages()))
    python = home / "bin" / "python"
    clean = {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "DS_KI_FALLBACK")}
    outside = {"cwd": folder, "env": clean | variables}
    offline = ("--no-deps", "--no-index", "--no-build-isolation", "--ignore-installed")
    run(python, "-m", "pip", "install", *offline, requirement, **outside)

    model = saved.save(folder / "model", "gpt2")
    done = run(python, "-m", "inference", "generate", "--model", model, "--prompt=Hi", "--max-new-tokens=8", **outside)
    assert done.stdout.startswith(f"Hi{saved.stock_text(model, 'Hi', 8)}\n") and "backend=cpu" in done.stdout
    assert str(home) in run(home / "bin" / "fused-inference", "report", **outside).stdout.splitlines()[0]
    return done.stderr, lambda program, *words: run(home / "bin" / program, *words, **outside).stdout


def test_the_wheel_is_complete_and_generates(source, tmp_path):
    expected = {f"inference/{path.relative_to(source / 'inference')}" for path in source.glob("inference/**/*.*")}
    native = source / "csrc" / "inference"
    expected |= {f"inference/csrc/{path.relative_to(native)}" for path in native.glob("**/*.*")}
    run(sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path, source, cwd=tmp_path)  # By the sdist.
    (wheel,) = tmp_path.glob("*-py3-none-any.whl")
    with zipfile.ZipFile(wheel) as archive:
        assert {name for name in archive.namelist() if ".dist-info/" not in name} == expected
    install_and_generate(wheel, tmp_path)


def make_wheel(source, **variables):
    command = [sys.executable, "-m", "scripts.make_wheel", "--out", source.parent / "my wheels"]
    environment = os.environ | {"PYTHONPATH": str(source)} | variables
    return subprocess.run(command, cwd=source, env=environment, capture_output=True, text=True)


def test_a_platform_wheel_is_tagged_and_leaves_the_checkout_clean(source, tmp_path):
    before = set(source.rglob("*"))
    done = make_wheel(source, DS_KI_CPU_ISA="portable", PYTHONDONTWRITEBYTECODE="1")
    assert done.returncode == 0 and "It holds cpu-portable\n" in done.stdout and "GLIBCXX_3.4." in done.stdout
    assert set(source.rglob("*")) == before
    python = "cp{}{}".format(*sys.version_info)
    (wheel,) = tmp_path.glob(f"my wheels/*-{python}-{python}{sys.abiflags}-linux_{platform.machine()}.whl")
    shutil.unpack_archive(wheel, tmp_path / "unpacked", "zip")
    (library,) = tmp_path.glob("unpacked/inference/build/prebuilt/*.so")
    recipe = cpu_recipe.recipe(env.read(), variant=cpu_recipe.Variant("portable"))
    assert builder.has_valid_checksum(library) and library.name.startswith(builder.identity(recipe))


def test_a_platform_wheel_is_not_made_with_options_that_its_users_would_lack(source):
    done = make_wheel(source, CXX="c++ -march=native")
    assert done.returncode == 2 and "CXX='c++ -march=native' has options" in done.stderr


@pytest.mark.slow
@pytest.mark.skipif(platform.machine() != "x86_64", reason="counts the x86-64 variants")
def test_the_platform_wheel_generates_with_no_compiler_and_no_home(source, tmp_path, monkeypatch):
    monkeypatch.delenv("DS_KI_CPU_ISA", raising=False)
    done = make_wheel(source)
    assert done.returncode == 0, done.stderr
    (wheel,) = tmp_path.glob("my wheels/*.whl")
    with zipfile.ZipFile(wheel) as archive:
        assert sum(name.endswith(".so") for name in archive.namelist()) == 6
    (tmp_path / "file").touch()  # Nobody can make a folder under a file, not even root.
    bare = {"PATH": "", "CXX": "", "DS_KI_CACHE_DIR": "", "XDG_CACHE_HOME": "", "HOME": str(tmp_path / "file")}
    messages, installed = install_and_generate(wheel, tmp_path, **bare)
    assert "fused-inference:" not in messages
    report = json.loads(installed("fused-inference", "report", "--json"))
    assert report["CPU variant"] == f"{cpu_recipe.best_variant(env.read()).name}, from the wheel"
    assert "No C++ compiler" in report["C++ compiler"] and "not writable" in report["Cache"]
    mapped = installed(
        "python", "-c", "from inference.cli import main; main(['build']); print(*open('/proc/self/maps'))"
    )
    (runtime,) = {line.split(maxsplit=5)[-1] for line in mapped.splitlines() if "libgomp" in line}
    assert runtime.startswith(tuple(site.getsitepackages()))


@pytest.mark.slow
def test_a_git_url_installs_and_builds_from_cold(source, tmp_path):
    identity = ("-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false")
    for command in (["init"], ["add", "."], ["commit", "-m", "All"]):
        run("git", *identity, *command, cwd=source)
    messages, _ = install_and_generate(f"git+{source.as_uri()}", tmp_path, DS_KI_CACHE_DIR=str(tmp_path / "a cache"))
    assert "(first use only)" in messages
