import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from inference.build import cpu_recipe


def test_report_finds_what_build_made(cli):
    built = cli("build")
    library = built.out.strip().partition(" s: ")[2]
    assert built.status == 0 and Path(library).is_file()
    report = cli("report", "--json").json()
    assert report["CPU kernels"] == library
    assert report["CPU variant"].endswith(", from the build cache") and f"({report['CPU variant']})" in built.out
    assert torch.__version__.startswith(report["torch"])
    assert not any("unavailable" in report[name] for name in ("C++ compiler", "CPU", "GPUs", "Cache"))


def test_what_build_made_runs_where_there_is_no_compiler(cli, gpt2, monkeypatch, tmp_path):
    monkeypatch.delenv("CXX", raising=False)
    library_path = Path(cli("build").out.strip().partition(" s: ")[2])
    for path in library_path, library_path.with_suffix(".sum"):
        shutil.copy(path, tmp_path)
    monkeypatch.setenv("DS_KI_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("PATH", "")
    report = cli("report", "--json").json()
    assert report["CPU kernels"] == str(tmp_path / library_path.name) and "No C++ compiler" in report["C++ compiler"]
    result = cli("generate", "--model", gpt2, "--max-new-tokens", 2)
    assert "backend=cpu" in result.out and "fused-inference:" not in result.err


def test_a_weaker_variant_is_reported_but_does_not_satisfy_build(cli, monkeypatch, tmp_path):
    monkeypatch.delenv("CXX", raising=False)
    monkeypatch.setenv("DS_KI_CPU_ISA", "portable")
    library_path = Path(cli("build").out.strip().partition(" s: ")[2])
    for path in library_path, library_path.with_suffix(".sum"):
        shutil.copy(path, tmp_path)
    monkeypatch.delenv("DS_KI_CPU_ISA")
    monkeypatch.setattr(cpu_recipe, "features", lambda: frozenset({"avx2", "fma", "f16c"}))
    monkeypatch.setenv("DS_KI_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("PATH", "")
    variant = cli("report", "--json").json()["CPU variant"]
    assert variant.startswith("cpu-portable, from the build cache. cpu-avx2 would be faster.")
    assert "No C++ compiler" in cli("build").error()


def test_all_variants_are_listed_and_are_for_the_cpu(cli, monkeypatch):
    monkeypatch.setenv("DS_KI_CPU_ISA", "portable")
    variant, ready = cli("build", "--all-variants").out.splitlines()
    assert variant == f"cpu-portable: {ready.partition(' s: ')[2]}"
    assert "TORCH_CUDA_ARCH_LIST" in cli("build", "--all-variants", "--device", "cuda").error()


def test_report_compiles_nothing(cli, monkeypatch, tmp_path):
    monkeypatch.setenv("DS_KI_CACHE_DIR", str(tmp_path / "cache"))
    assert "not built yet" in cli("report").out
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize(
    "flag, value, remedy",
    [("CXX", "absent++", "Install g++"), ("DS_KI_CACHE_DIR", "{file}/cache", "DS_KI_CACHE_DIR")],
    ids=["no compiler", "unwritable cache"],
)
def test_a_machine_that_cannot_build_is_told_the_remedy(cli, gpt2, monkeypatch, tmp_path, flag, value, remedy):
    (tmp_path / "file").touch()  # Nobody can make a folder under a file, not even root.
    monkeypatch.setenv(flag, value.format(file=tmp_path / "file"))
    report = cli("report")
    assert report.status == 0 and remedy in report.out
    generate = ("generate", "--model", gpt2, "--max-new-tokens", 2)
    for command in (("build",), generate):
        error = cli(*command).error()
        assert remedy in error and "DS_KI_FALLBACK=True" in error
    monkeypatch.setenv("DS_KI_FALLBACK", "True")
    assert cli(*generate).status == 0


def test_a_cuda_build_without_nvcc_names_cuda_home(cli, monkeypatch, tmp_path):
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    assert cli("report").status == 0
    error = cli("build", "--device", "cuda").error()
    assert "nvcc" in error and "CUDA_HOME" in error


def test_report_names_a_bad_flag(cli, monkeypatch):
    monkeypatch.setenv("DS_KI_CPU_ISA", "sse9")
    result = cli("report")
    assert result.status == 0 and "DS_KI_CPU_ISA='sse9'" in result.out


def test_report_runs_where_torch_does_not_import():
    script = "import runpy, sys; sys.modules['torch'] = None; runpy.run_module('inference')"
    root = Path(__file__).parents[2]
    done = subprocess.run([sys.executable, "-c", script, "report"], cwd=root, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    assert "GPUs             unavailable" in done.stdout and " kernels (" in done.stdout
