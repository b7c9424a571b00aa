"""Which nvcc is chosen and what it is asked for, among scripts that answer as nvcc does."""

import os
import shutil
import sys
from dataclasses import replace

import pytest
import torch

from inference import env
from inference.build import builder, cuda_recipe

pytestmark = pytest.mark.emulated
NVCC = """#!/bin/sh
case $1 in
--version) echo "Cuda compilation tools, release {release}, V{release}.88";;
--list-gpu-code) printf 'sm_%s\\n' 75 80 86 90;;
esac
"""
WHEEL, ON_PATH, DEFAULT = "site/nvidia/cu13", "path", "local/cuda"
RUNTIME_HEADER = "include/cuda_runtime_api.h"


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Hide the machine's toolkits. Return a function that installs a fake one in a folder and returns its nvcc."""
    (tmp_path / "tools").mkdir()
    (tmp_path / "tools" / "c++").touch(0o755)
    for flag in "CUDA_HOME", "CXX", "TORCH_CUDA_ARCH_LIST":
        monkeypatch.delenv(flag, raising=False)
    monkeypatch.setenv("PATH", os.pathsep.join([str(tmp_path / ON_PATH / "bin"), str(tmp_path / "tools")]))
    monkeypatch.setattr(sys, "path", [str(tmp_path / "site")])
    monkeypatch.setattr(cuda_recipe, "_SYSTEM", tmp_path / "local")
    monkeypatch.setattr(torch.version, "cuda", "13.0")

    def install(folder, release="13.0"):
        for name in "include/cuda_fp16.h", "include/nv/target", "lib/libcudart_static.a", "bin/nvcc":
            path = tmp_path / folder / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.touch(0o755)
        path.write_text(NVCC.format(release=release))
        major, minor = map(int, release.split("."))
        (tmp_path / folder / RUNTIME_HEADER).write_text(f"#define CUDART_VERSION  {1000 * major + 10 * minor}")
        return path

    return install


@pytest.mark.parametrize(
    ("torch_cuda", "releases", "expected"),
    [
        ("13.0", {WHEEL: "13.0"}, WHEEL),
        ("13.0", {WHEEL: "13.0", ON_PATH: "13.0"}, WHEEL),
        ("13.0", {ON_PATH: "13.0", DEFAULT: "13.0"}, ON_PATH),
        ("13.0", {WHEEL: "13.2", ON_PATH: "13.0"}, ON_PATH),
        ("13.0", {ON_PATH: "12.8", DEFAULT: "13.2"}, DEFAULT),
        ("12.8", {WHEEL: "13.0", DEFAULT: "13.0", "local/cuda-12.6": "12.6"}, "local/cuda-12.6"),
        (None, {ON_PATH: "12.8", DEFAULT: "13.0"}, ON_PATH),
    ],
)
def test_the_toolkit_nearest_to_torchs_is_chosen(install, monkeypatch, torch_cuda, releases, expected):
    monkeypatch.setattr(torch.version, "cuda", torch_cuda)
    installed = {folder: install(folder, release) for folder, release in releases.items()}
    assert cuda_recipe.toolkit(env.read()).nvcc == installed[expected]


def test_another_major_version_is_refused(install, monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", "12.8")
    install(ON_PATH)
    with pytest.raises(builder.BuildError, match=r"CUDA 13\.0, but torch .* CUDA 12\.8\. .* CUDA 12 toolkit\. Set DS"):
        cuda_recipe.toolkit(env.read())


def test_cuda_home_is_never_passed_over(install, monkeypatch):
    install(WHEEL)
    monkeypatch.setenv("CUDA_HOME", str(install("old", "12.8").parents[1]))
    with pytest.raises(builder.BuildError, match=r"old/bin/nvcc is of CUDA 12\.8.* unset it"):
        cuda_recipe.toolkit(env.read())


def test_a_missing_or_partial_toolkit_points_to_the_extra(install):
    with pytest.raises(builder.BuildError, match=r"nvcc was not found in site-packages.*`cuda` extra"):
        cuda_recipe.toolkit(env.read())
    shutil.rmtree(install(WHEEL).parents[1] / "include" / "nv")
    with pytest.raises(builder.BuildError, match=r"has no nv/target\. Point .*`cuda` extra"):
        cuda_recipe.toolkit(env.read())
    complete = install(DEFAULT)
    assert cuda_recipe.toolkit(env.read()).nvcc == complete


def test_an_nvcc_left_beside_the_runtime_of_another_torch_is_refused(install):
    (install(WHEEL, "13.5").parents[1] / RUNTIME_HEADER).write_text("#define CUDART_VERSION  13000")
    with pytest.raises(builder.BuildError, match=r"CUDA 13\.5, but its runtime is of CUDA 13\.0\. .*`cuda` extra"):
        cuda_recipe.toolkit(env.read())


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("8.6;9.0a", ("8.6", "9.0a")),
        ("8.9", ("8.6+PTX",)),
        ("9.0;10.0a;12.0+PTX", ("9.0+PTX",)),
        ("6.1;8.0", ("8.0",)),
    ],
)
def test_architectures_are_capped_at_what_nvcc_knows(install, text, expected):
    install(WHEEL)
    assert cuda_recipe.architectures(replace(env.read(), cuda_archs=text)) == expected


def test_a_gpu_newer_than_nvcc_gets_ptx_and_an_older_one_an_error(install, monkeypatch):
    install(WHEEL)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda index: (12, 0))
    targets = [word for word in cuda_recipe.recipe(env.read()).units[-1].command if word.startswith("-gencode")]
    assert targets == ["-gencode=arch=compute_90,code=compute_90", "-gencode=arch=compute_90,code=sm_90"]
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda index: (7, 0))
    with pytest.raises(builder.BuildError, match=r"compiles for 7\.5 and later, not for 7\.0"):
        cuda_recipe.recipe(env.read())


def test_nvcc_keeps_its_host_compiler_unless_cxx_is_set(install, monkeypatch):
    install(WHEEL)
    unset = cuda_recipe.recipe(env.read())
    assert "-ccbin" not in (*unset.units[-1].command, *unset.units[-1].local)
    monkeypatch.setenv("CXX", "c++")
    named = cuda_recipe.recipe(env.read())
    assert named.units[-1].local == ("-ccbin", shutil.which("c++"))
    assert (named.pinned, unset.pinned) == (True, False)


def test_a_library_has_the_same_identity_without_nvcc(install, monkeypatch):
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "8.0;9.0+PTX")
    bare = cuda_recipe.recipe(env.read())
    assert "nvcc was not found" in bare.unavailable_reason
    install(WHEEL)
    complete = cuda_recipe.recipe(env.read())
    assert not complete.unavailable_reason and builder.identity(complete) == builder.identity(bare)
    monkeypatch.setattr(torch.version, "cuda", "13.2")
    other_torch = builder.identity(cuda_recipe.recipe(env.read()))
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "8.0")
    assert len({builder.identity(complete), other_torch, builder.identity(cuda_recipe.recipe(env.read()))}) == 3
