from dataclasses import replace

import pytest
import torch

from inference import env
from inference.build import builder, cuda_recipe, lookup

from . import emulator

pytestmark = pytest.mark.emulated
STRICT = ("-Xptxas=--warn-on-spills,--warn-on-local-memory-usage,--warning-as-error",)
OTHER_ARCHITECTURES = "7.5", "8.0", "8.9", "12.0"


@pytest.mark.skipif(bool(emulator.missing()), reason="needs nvcc")
@pytest.mark.parametrize(
    "architecture", ["9.0", *(pytest.param(arch, marks=pytest.mark.slow) for arch in OTHER_ARCHITECTURES)]
)
def test_the_module_builds_without_spills_and_imports(architecture, monkeypatch):
    flags = replace(env.read(), cuda_archs=architecture)
    module = builder.import_library(builder.build(cuda_recipe.recipe(flags, STRICT), flags))
    assert dir(module) == dir(emulator.build().module)
    if not torch.cuda.is_available():
        calls = module.sample_fp32(step=0, rows=0, vocabulary=1, logits=0, settings=0, out=0, workspace=0, row_bytes=0)
        with pytest.raises(RuntimeError, match="Finding the GPU failed"):
            calls.run(1, 0)
    monkeypatch.setattr(cuda_recipe, "_candidates", lambda flags, major: [])
    monkeypatch.setenv("PATH", "")
    bare = replace(flags, cxx="c++", cxx_is_set=False, cuda_home="")
    recipe = cuda_recipe.recipe(bare, STRICT)
    assert "nvcc was not found" in recipe.unavailable_reason and dir(lookup.load(recipe, bare).module) == dir(module)


@pytest.mark.parametrize(
    ("text", "expected"),
    [("9.0", ("9.0",)), ("9.0a+ptx; 8.0 8.0", ("8.0", "9.0a+PTX")), ("Ampere", ("8.0", "8.6+PTX"))],
)
def test_architectures_are_read_as_torch_writes_them(text, expected):
    assert cuda_recipe.requested_architectures(replace(env.read(), cuda_archs=text)) == expected


def test_architectures_default_to_the_gpus_present(monkeypatch):
    flags = replace(env.read(), cuda_archs="")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda index: (8, 9))
    for count, expected in (0, ("8.0", "9.0+PTX")), (2, ("8.9",)):
        monkeypatch.setattr(torch.cuda, "device_count", lambda count=count: count)
        assert cuda_recipe.requested_architectures(flags) == expected


def test_a_bad_architecture_or_toolkit_is_named(tmp_path):
    with pytest.raises(builder.BuildError, match="TORCH_CUDA_ARCH_LIST='sm_90'"):
        cuda_recipe.requested_architectures(replace(env.read(), cuda_archs="sm_90"))
    with pytest.raises(builder.BuildError, match=r"nvcc was not found in CUDA_HOME.*DS_KI_FALLBACK"):
        cuda_recipe.recipe(replace(env.read(), cuda_home=str(tmp_path)))
