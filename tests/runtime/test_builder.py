"""The builder, on an extension of a few lines that compiles at once."""

import os
import shlex
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from inference.build import builder

SOURCE = """
#include "inner/outer.h"
extern "C" int answer() { return ANSWER + EXTRA; }
"""
MODULE = """
#include <Python.h>
extern "C" int answer();
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "kernels", nullptr, -1};
PyMODINIT_FUNC PyInit_kernels() {
  PyObject* module = PyModule_Create(&definition);
  PyModule_AddIntConstant(module, "answer", answer());
  return module;
}
"""
# A compiler that logs each call. While the file `hold` exists it waits, having written half an output.
COMPILER = """#!/bin/sh
here=$(dirname "$0")
if [ "$1" = --version ]; then exec cat "$here/version"; fi
echo "$*" >> "$here/log"
for output; do :; done
while [ -e "$here/hold" ]; do echo half > "./$output"; sleep 0.05; done
exec c++ "$@"
"""
LOADER = """
import sys, sysconfig
from pathlib import Path
from inference import env
from inference.build import builder

def load(root, extra=0):
    flags = env.read()
    compiler = builder.host_compiler(flags)
    units = (
        builder.Unit("answer.cpp", (*compiler, f"-DEXTRA={extra}")),
        builder.Unit("module.cpp", (*compiler, "-I", sysconfig.get_paths()["include"])),
    )
    return builder.import_library(builder.build(builder.Recipe("tiny", units, compiler, root=Path(root)), flags))

if __name__ == "__main__":
    print(load(sys.argv[1]).answer)
"""


class Project:
    def __init__(self, folder):
        self.folder, self.sources, self.cache = folder, folder / "my $ources", folder / "the cache's; [folder]"
        (self.sources / "inner").mkdir(parents=True)
        self.header = self.sources / "inner" / "value.h"
        self.header.write_text("#define ANSWER 42\n")
        (self.sources / "inner" / "outer.h").write_text('#include "value.h"\n')
        (self.sources / "answer.cpp").write_text(SOURCE)
        (self.sources / "module.cpp").write_text(MODULE)
        (folder / "version").write_text("1.0")
        (folder / "log").touch()
        (folder / "cxx").write_text(COMPILER)
        (folder / "cxx").chmod(0o755)

    def load(self, **options):
        builder.compiler_version.cache_clear()
        scope = {"__name__": "loader"}
        exec(LOADER, scope)
        return scope["load"](self.sources, **options)

    def start(self):
        """Start loading in another process, with warnings as errors and a PATH that lacks the environment's bin."""
        command = [sys.executable, "-W", "error", "-c", LOADER, self.sources]
        path = [folder for folder in os.get_exec_path() if Path(folder) != Path(sys.executable).parent]
        return subprocess.Popen(
            command,
            cwd=Path(__file__).parents[2],
            env=os.environ | {"PATH": os.pathsep.join(path)},
            stdout=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )

    def calls(self, word):
        return (self.folder / "log").read_text().count(word)

    def start_and_hold(self):
        (self.folder / "hold").touch()
        process, deadline = self.start(), time.monotonic() + 120
        while not self.calls("answer.cpp"):
            assert process.poll() is None and time.monotonic() < deadline
            time.sleep(0.02)
        return process

    def release(self):
        (self.folder / "hold").unlink(missing_ok=True)


@pytest.fixture
def project(tmp_path, monkeypatch):
    project = Project(tmp_path / "with spaces")
    monkeypatch.setenv("CXX", str(project.folder / "cxx"))
    monkeypatch.setenv("DS_KI_CACHE_DIR", str(project.cache))
    monkeypatch.setenv("MAX_JOBS", "1")
    monkeypatch.delenv("DS_KI_VERBOSE", raising=False)
    yield project
    project.release()


def test_builds_once_and_says_so(project, capsys):
    assert project.load().answer == 42
    assert capsys.readouterr() == ("", "fused-inference: building the tiny kernels (first use only)\n")
    assert project.load().answer == 42
    assert capsys.readouterr() == ("", "") and project.calls("-shared") == 1


def test_a_changed_header_or_flag_rebuilds_only_what_it_reaches(project):
    first = project.load()
    project.header.write_text("#define ANSWER 43\n")
    assert (project.load().answer, project.load(extra=10).answer, first.answer) == (43, 53, 42)
    assert (project.calls("answer.cpp"), project.calls("module.cpp")) == (3, 1)


@pytest.mark.parametrize("launcher", ["", "env "])
def test_a_changed_compiler_rebuilds(project, monkeypatch, launcher):
    monkeypatch.setenv("CXX", launcher + shlex.quote(str(project.folder / "cxx")))
    first = project.load()
    (project.folder / "version").write_text("2.0")
    assert project.load().__file__ != first.__file__ and project.calls("answer.cpp") == 2


@pytest.mark.parametrize("patterns", [["*.so"], ["*.sum"], ["*.so", "objects/*.o"]])
def test_truncated_files_are_rebuilt(project, patterns):
    assert project.start().communicate()[0] == "42\n"  # Elsewhere, as cutting a mapped library kills its process.
    for pattern in patterns:
        for path in project.cache.glob(pattern):
            os.truncate(path, path.stat().st_size // 2)
    assert project.load().answer == 42 and project.calls("-shared") == 2


def test_after_a_killed_build_four_loaders_build_once(project):
    with project.start_and_hold() as killed:
        os.killpg(killed.pid, signal.SIGKILL)
    project.release()
    loaders = [project.start() for _ in range(4)]
    assert [loader.communicate(timeout=120)[0] for loader in loaders] == ["42\n"] * 4
    assert (project.calls("module.cpp"), project.calls("-shared")) == (1, 1)
    assert not list(project.cache.glob("*.build-*"))


def test_a_source_edited_mid_compile_is_not_cached_under_its_old_hash(project):
    with project.start_and_hold() as process:
        project.header.write_text("#define ANSWER 7\n")
        project.release()
    assert process.returncode == 1
    project.header.write_text("#define ANSWER 42\n")
    assert project.load().answer == 42


def test_a_finished_build_loads_without_writing(project):
    project.load()
    for path in project.cache.glob("*.lock"):
        path.unlink()
    before = {path: path.stat().st_mtime_ns for path in [project.cache, *project.cache.rglob("*")]}
    assert project.load().answer == 42
    assert {path: path.stat().st_mtime_ns for path in before} == before


def test_a_compile_error_gives_the_cause_and_leaves_the_cache_usable(project):
    project.header.write_text("#error not today\n")
    with pytest.raises(builder.BuildError) as caught:
        project.load()
    assert "not today" in str(caught.value) and "DS_KI_FALLBACK=True" in str(caught.value)
    project.header.write_text("#define ANSWER 1\n")
    assert project.load().answer == 1


def test_a_disk_that_fills_while_linking_is_reported(project, monkeypatch):
    full = project.folder / "full"
    full.write_text('#!/bin/sh\ncase " $* " in *" -shared "*) exec c++ "$@" -o /dev/full;; esac\nexec c++ "$@"\n')
    full.chmod(0o755)
    monkeypatch.setenv("CXX", shlex.quote(str(full)))
    monkeypatch.setenv("LC_ALL", "C")
    with pytest.raises(builder.BuildError) as caught:
        project.load()
    assert "No space left on device" in str(caught.value)


@pytest.mark.parametrize("cxx, cause", [("absent++", "No C++ compiler"), ("false", "does not run"), ('"g', "CXX=")])
def test_an_unusable_compiler_is_reported_with_the_remedy(project, monkeypatch, cxx, cause):
    monkeypatch.setenv("CXX", cxx)
    with pytest.raises(builder.BuildError) as caught:
        project.load()
    assert cause in str(caught.value) and "DS_KI_FALLBACK=True" in str(caught.value)
