"""The package as users install it: into another environment, run away from the checkout."""

import os
import shutil
import site
import subprocess
import sys
import venv
import zipfile
from pathlib import Path

import pytest

from tests.cli import saved

ROOT = Path(__file__).parent.parent


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done


@pytest.fixture
def source(tmp_path):
    """A copy to build from, since a build leaves files behind that would find their way into the next."""
    copy = tmp_path / "source"
    for folder in ("inference", "csrc"):
        shutil.copytree(ROOT / folder, copy / folder, ignore=shutil.ignore_patterns("__pycache__"))
    for path in ROOT.iterdir():
        if path.is_file() and path.name != ".git":
            shutil.copy(path, copy)
    return copy


def install_and_generate(requirement, folder, **variables):
    """Returns what `generate` wrote to stderr. The new environment borrows only our dependencies from this one."""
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
    return done.stderr


def test_the_wheel_is_whole_and_generates(source, tmp_path):
    expected = {f"inference/{path.relative_to(source / 'inference')}" for path in source.glob("inference/**/*.*")}
    native = source / "csrc" / "inference"
    expected |= {f"inference/csrc/{path.relative_to(native)}" for path in native.glob("**/*.*")}
    run(sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path, source, cwd=tmp_path)  # By the sdist.
    (wheel,) = tmp_path.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        assert {name for name in archive.namelist() if ".dist-info/" not in name} == expected
    install_and_generate(wheel, tmp_path)


@pytest.mark.slow
def test_a_git_url_installs_and_builds_from_cold(source, tmp_path):
    identity = ("-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false")
    for command in (["init"], ["add", "."], ["commit", "-m", "All"]):
        run("git", *identity, *command, cwd=source)
    messages = install_and_generate(f"git+{source.as_uri()}", tmp_path, DS_KI_CACHE_DIR=str(tmp_path / "a cache"))
    assert "(first use only)" in messages
