"""Whether the driver, GPUs, torch and nvcc are compatible: over a table of machines, and with a fake driver."""

import json
import re
import subprocess

import pytest
import torch

from inference import env
from inference.build import builder, cuda_fit
from inference.build.cuda_fit import Build, Driver, parse
from inference.cli import main

from .test_toolkit import WHEEL, install  # noqa: F401

pytestmark = pytest.mark.emulated
TORCH_CODE = "sm_75 sm_80 sm_86 sm_90 sm_100 sm_120 compute_120"
NVCC_ARCHITECTURES = frozenset({75, 80, 86, 87, 89, 90, 100, 103, 110, 120, 121})


def find_incompatibilities(
    driver="13.0", gpus=(90,), fault="", torch="13.0", torchs=TORCH_CODE, nvcc="13.0", ours="sm_90"
):
    theirs = Build(parse(torch), tuple(torchs.split()) if torch else ())
    planned = Build(
        parse(nvcc), tuple(ours.split()), NVCC_ARCHITECTURES if nvcc else frozenset(), "" if nvcc else "No nvcc."
    )
    return list(cuda_fit.incompatibilities(Driver(parse(driver), gpus, fault), theirs, planned))


@pytest.mark.parametrize(
    ("machine", "expected"),
    [
        ({}, []),
        ({"torch": "13.2", "nvcc": "13.4"}, []),
        ({"torch": "12.8", "nvcc": "12.8"}, []),
        ({"torchs": ""}, []),
        ({"driver": "12.8"}, [r"CUDA 12\.8, .* old for torch \(13\.0\) and nvcc \(13\.0\)\. Update .* of CUDA 12\."]),
        ({"torch": None}, [r"torch has no CUDA\. Install one for CUDA 13\."]),
        ({"driver": "12.8", "torch": None}, [r"Install one for CUDA 12\.", r"too old for nvcc \(13\.0\)\."]),
        ({"nvcc": None}, ["Only a cached build can load: No nvcc"]),
        ({"nvcc": None, "ours": "sm_80"}, ["No nvcc", r"Add 9\.0"]),
        ({"driver": None, "gpus": (), "fault": "No driver.", "nvcc": None}, ["No driver", "No nvcc"]),
        ({"driver": None, "gpus": (), "fault": "No driver.", "nvcc": None, "torch": None}, ["No driver"]),
        ({"driver": "12.8", "gpus": (), "fault": "No GPU."}, ["No GPU", "too old for torch"]),
        ({"ours": "sm_80 compute_80"}, []),
        ({"ours": "compute_80", "driver": "13.10", "nvcc": "13.2"}, []),
        ({"ours": "compute_80", "nvcc": "13.2"}, [r"only PTX of our .* Add 9\.0 .* driver to CUDA 13\.2\."]),
        ({"ours": "sm_90 compute_90", "nvcc": "13.2"}, []),
        ({"gpus": (130,), "ours": "compute_121", "nvcc": "13.2"}, ["only PTX of our .* Use an nvcc that knows it"]),
        ({"gpus": (130,), "ours": "compute_121", "torch": "13.2"}, [r"only PTX of torch's .* to CUDA 13\.2\."]),
        ({"gpus": (130,)}, [r"Add 13\.0"]),
        ({"gpus": (90, 86, 86)}, [r"sm_86 runs none of our code \(sm_90\)\. Add 8\.6 to TORCH_CUDA_ARCH_LIST"]),
        ({"gpus": (90, 61)}, ["sm_61 runs none of torch's .* Install", r"sm_61 is too old for nvcc 13\.0\. Use"]),
        ({"gpus": (120,), "ours": "sm_120", "torchs": "sm_80 sm_90"}, [r"sm_120 runs none of torch's code \(sm_80"]),
        ({"gpus": (87,), "ours": "sm_80", "torch": "13.2", "nvcc": "13.2"}, []),
    ],
    ids=str,
)
def test_each_incompatibility_is_named_with_its_remedy(machine, expected):
    found = find_incompatibilities(**machine)
    assert len(found) == len(expected) and all(map(re.search, expected, found)), found


@pytest.mark.parametrize(
    ("code", "gpus"),
    [
        ("sm_80", {80, 86, 89}),
        ("sm_86", {86, 89}),
        ("sm_87", {87}),
        ("sm_100", {100, 103}),
        ("sm_100f", {100, 103}),
        ("sm_100a", {100}),
        ("compute_87", {87, 89, 90, 100, 103, 110, 120, 121}),
        ("compute_100f", {100, 103}),
        ("compute_121f", {121}),
        ("compute_90a", {90}),
    ],
)
def test_which_gpus_run_which_code(code, gpus):
    assert {gpu for gpu in NVCC_ARCHITECTURES if not find_incompatibilities(gpus=(gpu,), ours=code, torchs="")} == gpus


DRIVER = """
static const int gpus[] = {GPUS};
extern "C" {
int cuDriverGetVersion(int* out) { *out = VERSION; return VERSION ? 0 : STATUS; }
static bool started;
int cuInit(unsigned) { started = !STATUS; return STATUS; }
int cuDeviceGetCount(int* out) { *out = sizeof gpus / sizeof *gpus; return started ? 0 : 3; }
int cuDeviceGet(int* out, int index) { *out = 1000 + index; return 0; }
int cuDeviceGetAttribute(int* out, int which, int device) {
  *out = which == 75 ? gpus[device - 1000] / 10 : gpus[device - 1000] % 10;
  return which != 75 && which != 76;
}
}
"""


@pytest.fixture
def driver(tmp_path, monkeypatch):
    """Hide the machine's driver, and return a function that builds a fake one in its place."""
    library, compiler = tmp_path / "driver.so", builder.host_compiler(env.read())
    monkeypatch.setattr(cuda_fit, "_LIBRARY", str(library))

    def driver(version, gpus="90", status=0):
        values = f"-DVERSION={version}", f"-DGPUS={gpus}", f"-DSTATUS={status}", "-fvisibility=default"
        subprocess.run([*compiler, *values, "-shared", "-xc++", "-", "-o", library], input=DRIVER.encode(), check=True)

    return driver


@pytest.mark.parametrize(
    ("answers", "release", "gpus", "fault"),
    [
        (None, (), (), ".* does not load.*"),
        ((12080, "86,120"), (12, 8), (86, 120), ""),
        ((13000, "90", 100), (13, 0), (), ".* CUDA_VISIBLE_DEVICES .*"),
        ((13020, "90", 999), (13, 2), (), ".* CUDA error 999.*"),
        ((0, "90", 34), (), (), ".* stub.*"),
    ],
)
def test_the_driver_is_asked_directly(driver, answers, release, gpus, fault):
    if answers:
        driver(*answers)
    found = cuda_fit.driver()
    assert (found.release, found.gpus) == (release, gpus) and re.fullmatch(fault, found.fault)


@pytest.fixture
def report(driver, request, monkeypatch, capsys):
    """Return a function that runs `report` with the given fake driver, and with a torch and an nvcc of CUDA 13.0."""

    def refuse(index):
        raise RuntimeError("The NVIDIA driver on your system is too old")

    def report(version, gpus, usable=True, architectures=""):
        driver(version, gpus)
        request.getfixturevalue("install")(WHEEL)  # It hides the compiler, which the driver needed.
        monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", architectures)
        monkeypatch.setattr(torch.cuda, "get_arch_list", TORCH_CODE.split)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: usable)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)  # NVML counts GPUs that CUDA cannot use.
        monkeypatch.setattr(torch.cuda, "get_device_capability", refuse)
        assert main(["report", "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    return report


def test_report_names_what_torch_cannot_see_behind_an_old_driver(report):
    found = report(12080, "86,86", usable=False)
    assert found["NVIDIA driver"] == "for CUDA 12.8, with sm_86 sm_86"
    assert found["torch's CUDA"] == f"13.0, compiled for {TORCH_CODE}"
    assert found["nvcc"].endswith("compiling for 8.6")
    assert re.fullmatch(r"no: The driver supports CUDA 12\.8, .*", found["CUDA fit"])


@pytest.mark.parametrize(
    ("machine", "verdict"),
    [
        ((13000, "75,120"), "yes: .*"),
        ((13000, "90", False), "no: .* torch cannot use a GPU.*"),
        ((13000, "70"), "no: sm_70 runs none of torch's .*\nno: sm_70 is too old for nvcc.*"),
        ((13000, "100", True, "8.0;9.0a+PTX"), r"no: sm_100 runs none of our code \(compute_90a sm_80 sm_90a\).*"),
    ],
)
def test_report_checks_the_architectures_that_would_be_compiled(report, machine, verdict):
    assert re.fullmatch(verdict, report(*machine)["CUDA fit"])
