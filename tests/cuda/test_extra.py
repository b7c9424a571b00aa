"""The `cuda` extra as a user installs it: from the package index, where no other toolkit is in reach."""

import os
import shlex
import shutil
import subprocess
import venv
from pathlib import Path

import pytest

from ..test_packaging import run, source  # noqa: F401

UNSHARE = ("unshare", "--map-root-user", "--mount")


def without_toolkits():
    """Return a command prefix that hides the toolkits in /usr/local and any nvcc on PATH."""
    if not shutil.which("unshare") or subprocess.run([*UNSHARE, "true"], capture_output=True).returncode:
        pytest.skip("needs a private mount namespace")
    programs = {path.resolve() for folder in os.get_exec_path() for path in Path(folder).glob("nvcc")}
    folders = {path.resolve() for path in Path("/usr/local").glob("cuda*") if path.is_dir()}
    mounts = [f"mount --bind /dev/null {shlex.quote(str(path))}" for path in programs]
    mounts += [f"mount -t tmpfs none {shlex.quote(str(path))}" for path in folders]
    return (*UNSHARE, "sh", "-ec", "; ".join([*mounts, 'exec "$@"']), "sh")


@pytest.mark.slow
def test_the_extra_alone_builds_the_module(source, tmp_path):  # noqa: F811
    hide_toolkits, home = without_toolkits(), tmp_path / "environment"
    venv.create(home, symlinks=True, with_pip=True)
    python = home / "bin" / "python"
    search_paths = ("PYTHONPATH", "CUDA_HOME", "CPATH", "CPLUS_INCLUDE_PATH", "LIBRARY_PATH", "LD_LIBRARY_PATH")
    variables = {name: value for name, value in os.environ.items() if name not in search_paths}
    variables |= {"DS_KI_CACHE_DIR": str(tmp_path / "cache"), "DS_KI_VERBOSE": "1", "TORCH_CUDA_ARCH_LIST": "9.0"}
    outside = {"cwd": tmp_path, "env": variables}
    install = (python, "-m", "pip", "install", "--no-compile")
    build = (*hide_toolkits, python, "-m", "inference", "build", "--device", "cuda")

    run(*install, "torch==2.13.0", source, **outside)
    assert "nvcc was not found" in subprocess.run(build, capture_output=True, text=True, **outside).stderr

    run(*install, f"{source}[cuda]", **outside)
    done = run(*build, **outside)
    assert "are ready" in done.stdout  # The command imports what it built.
    (wheel_nvcc,) = home.resolve().glob("lib/*/site-packages/nvidia/cu*/bin/nvcc")
    assert str(wheel_nvcc) in done.stderr and str(wheel_nvcc.parents[1] / "lib" / "libcudart_static.a") in done.stderr
