"""Which library is loaded, with the CPU's real recipes on sources that only report their compiler's macros."""

import os
import platform
import pwd
import shutil
import sysconfig
from functools import partial

import pybind11
import pytest

from inference import env
from inference.build import builder, cpu_recipe, lookup

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="compiles the x86-64 variants")

BINDINGS = """
#include <Python.h>
const char* macros();
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "kernels", nullptr, -1};
PyMODINIT_FUNC PyInit_kernels() {
  PyObject* module = PyModule_Create(&definition);
  PyModule_AddStringConstant(module, "macros", macros());
  return module;
}
"""
MACROS = ("__AVX2__", "__AVXVNNI__", "__AVX512F__", "__AVX512VNNI__", "__AVX512BF16__", "OTHER")
DEFINED = "".join(f'#ifdef {macro}\n"{macro.strip("_")} "\n#endif\n' for macro in MACROS)
KERNEL = f'#include "version.h"\nconst char* macros() {{ return ""\n{DEFINED}; }}'
AVX2 = {"avx2", "fma", "f16c"}
AVX512 = AVX2 | {"avx512f", "avx512bw", "avx512dq", "avx512vl"}
ZEN4 = AVX512 | {"avx512_vnni", "avx512_bf16"}


class Machine:
    """A fake installation with its own copy of the sources, an empty wheel and an empty cache."""

    def __init__(self, folder, monkeypatch):
        self.folder, self.patch = folder, monkeypatch
        self.sources, self.wheel, self.cache = folder / "sources", folder / "wheel", folder / "the [cache]"
        (self.sources / "cpu").mkdir(parents=True)
        (self.sources / "bindings.cpp").write_text(BINDINGS)
        (self.sources / "cpu" / "kernel.cpp").write_text(KERNEL)
        (self.sources / "version.h").write_text("// 1\n")
        monkeypatch.setattr(cpu_recipe, "SOURCES", self.sources)
        monkeypatch.setattr(cpu_recipe, "Recipe", partial(builder.Recipe, root=self.sources))
        monkeypatch.setattr(lookup, "PREBUILT", self.wheel)
        monkeypatch.setenv("DS_KI_CACHE_DIR", str(self.cache))
        for flag in "CXX", "DS_KI_CPU_ISA", "DS_KI_VERBOSE":
            monkeypatch.delenv(flag, raising=False)
        self.has(ZEN4)

    def has(self, features):
        self.patch.setattr(cpu_recipe, "features", lambda: frozenset(features))

    def without_compiler(self):
        self.patch.setenv("PATH", "")

    def compiler(self, script):
        path = self.folder / "bin" / "c++"
        path.parent.mkdir()
        path.write_text(f"#!/bin/sh\n{script.replace('REAL', shutil.which('c++'))}\n")
        path.chmod(0o755)
        return path

    def load(self):
        flags = env.read()
        return lookup.load(cpu_recipe.recipe(flags), flags, cpu_recipe.weaker_recipes(flags))

    def library(self, name):
        (path,) = self.wheel.glob(f"{name}-*.so")
        return path


@pytest.fixture(scope="module")
def variants(tmp_path_factory):
    with pytest.MonkeyPatch.context() as monkeypatch:
        Machine(tmp_path_factory.mktemp("builder"), monkeypatch).has(())
        return [builder.build(recipe, env.read()) for recipe in cpu_recipe.all_recipes(env.read())]


@pytest.fixture
def machine(variants, tmp_path, monkeypatch):
    """Return a `Machine` that has every variant in its wheel."""
    machine = Machine(tmp_path, monkeypatch)
    machine.wheel.mkdir()
    for path in (*variants, *map(builder.checksum_file, variants)):
        shutil.copy(path, machine.wheel)
    return machine


@pytest.mark.parametrize("compiler", [True, False])
@pytest.mark.parametrize(
    ("features", "cap", "name", "macros"),
    [
        ((), "", "cpu-portable", ""),
        (AVX2 - {"f16c"}, "", "cpu-portable", ""),
        (AVX2, "", "cpu-avx2", "AVX2"),
        (AVX2 | {"avx512f"}, "", "cpu-avx2", "AVX2"),
        (AVX2 | {"avx_vnni"}, "", "cpu-avx2+vnni", "AVX2 AVXVNNI"),
        (AVX512, "", "cpu-avx512", "AVX2 AVX512F"),
        (AVX512 | {"avx512_vnni"}, "", "cpu-avx512+vnni", "AVX2 AVX512F AVX512VNNI"),
        (ZEN4 | {"avx_vnni"}, "", "cpu-avx512+vnni+bf16", "AVX2 AVX512F AVX512VNNI AVX512BF16"),
        (ZEN4, "avx2", "cpu-avx2", "AVX2"),
        (ZEN4, "portable", "cpu-portable", ""),
    ],
)
def test_the_best_variant_is_loaded_with_no_build(machine, capsys, compiler, features, cap, name, macros):
    machine.has(features)
    machine.patch.setenv("DS_KI_CPU_ISA", cap)
    if not compiler:
        machine.without_compiler()
    library = machine.load()
    assert (str(library), library.module.macros.strip()) == (f"{name}, from the wheel", macros)
    assert capsys.readouterr().err == "" and not machine.cache.exists()


def test_a_cache_serves_another_install_with_no_tools(machine):
    machine.wheel.rename(machine.cache)
    machine.without_compiler()
    machine.patch.setattr(sysconfig, "get_paths", lambda: {"include": str(machine.folder / "absent")})
    machine.patch.setattr(pybind11, "get_include", lambda: str(machine.folder / "elsewhere"))
    machine.patch.setattr(pybind11, "__version__", "99.0")
    before = set(machine.cache.iterdir())
    assert str(machine.load()) == "cpu-avx512+vnni+bf16, from the build cache"
    assert set(machine.cache.iterdir()) == before


def test_a_user_with_no_home_runs_the_wheel(machine):
    for name in "HOME", "XDG_CACHE_HOME", "DS_KI_CACHE_DIR":
        machine.patch.delenv(name, raising=False)
    machine.patch.setattr(pwd, "getpwuid", {}.__getitem__)
    assert machine.load().path.parent == machine.wheel


def test_a_processor_that_no_variant_fits_gets_a_build(machine):
    machine.has(AVX512 | {"avx512_bf16"})
    library = machine.load()
    assert str(library) == "cpu-avx512+bf16, from the build cache" and "AVX512BF16" in library.module.macros


@pytest.mark.parametrize("cause", ["No C++ compiler", "Python.h is not in", "does not run", "DS_KI_CACHE_DIR"])
def test_where_nothing_can_be_built_a_weaker_variant_runs_and_says_so_once(machine, capsys, cause):
    machine.has(AVX512 | {"avx512_bf16"})
    if cause == "No C++ compiler":
        machine.without_compiler()
    elif cause == "Python.h is not in":
        machine.patch.setattr(sysconfig, "get_paths", lambda: {"include": str(machine.folder)})
    elif cause == "does not run":
        machine.patch.setenv("PATH", str(machine.compiler("exit 1").parent))
    else:
        machine.cache.touch()
    assert [machine.load().module.macros for _ in range(2)] == ["AVX2 AVX512F "] * 2
    (line,) = capsys.readouterr().err.splitlines()
    assert "using cpu-avx512, from the wheel. cpu-avx512+bf16 would be faster" in line and cause in line


def test_a_failed_compile_is_not_hidden_by_a_weaker_variant(machine):
    machine.has(AVX512 | {"avx512_bf16"})
    broken = machine.compiler('[ "$1" = --version ] || { echo "error: not today"; exit 1; }')
    machine.patch.setenv("PATH", str(broken.parent))
    with pytest.raises(builder.BuildError, match="not today"):
        machine.load()


def test_a_stronger_variant_is_never_loaded(machine):
    machine.has(AVX2)
    machine.without_compiler()
    for name in "cpu-avx2", "cpu-portable":
        machine.library(name).unlink()
    with pytest.raises(builder.BuildError, match=r"no build of cpu-avx2 .* No C\+\+ compiler.*DS_KI_FALLBACK"):
        machine.load()


@pytest.mark.parametrize("change", ["header", "new source", "Python", "machine"])
def test_a_library_for_something_else_is_never_loaded(machine, change):
    if change == "header":
        (machine.sources / "version.h").write_text("// 2\n")
    elif change == "new source":
        (machine.sources / "cpu" / "more.cpp").touch()
    elif change == "Python":
        machine.patch.setitem(sysconfig.get_config_vars(), "SOABI", "cpython-399-x86_64-linux-gnu")
    else:
        machine.patch.setattr(platform, "machine", lambda: "riscv64")
    machine.without_compiler()
    with pytest.raises(builder.BuildError, match="no build of"):
        machine.load()


@pytest.mark.parametrize(
    ("fault", "words"), [("cut", "is damaged"), ("renamed", "is damaged"), ("unloadable", "do not load")]
)
def test_a_bad_library_is_passed_over(machine, fault, words):
    best = machine.library("cpu-avx512+vnni+bf16")
    if fault == "cut":
        os.truncate(best, best.stat().st_size // 2)
    elif fault == "renamed":
        for suffix in ".so", ".sum":
            shutil.copy(machine.library("cpu-portable").with_suffix(suffix), best.with_suffix(suffix))
    else:  # As one from a newer system.
        patched = machine.folder / "made.so"
        patched.write_bytes(best.read_bytes().replace(b"PyModule_Create2", b"PyModule_Create9"))
        builder._publish(patched, best)
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv("PATH", "")
        weaker = machine.load()
    assert weaker.name == "cpu-avx512+vnni" and words in weaker.shortfall
    assert str(machine.load()) == "cpu-avx512+vnni+bf16, from the build cache"


def test_cxx_gets_its_own_build_which_others_do_not_prefer(machine):
    machine.patch.setenv("CXX", str(machine.compiler('exec REAL -DOTHER "$@"')))
    assert "OTHER" in machine.load().module.macros
    machine.patch.delenv("CXX")
    assert "OTHER" not in machine.load().module.macros
    machine.patch.setenv("CXX", "absent++")
    with pytest.raises(builder.BuildError, match=r"'absent\+\+' was not found"):
        machine.load()


def test_a_build_with_options_in_cxx_is_found_only_with_them(machine):
    shutil.rmtree(machine.wheel)
    machine.has(())
    machine.patch.setenv("CXX", "c++ -march=haswell")
    assert machine.load().module.macros == "AVX2 "
    machine.patch.delenv("CXX")
    assert machine.load().module.macros == ""


def test_a_compiler_that_assumes_avx2_still_makes_portable_code(machine):
    machine.has(())
    machine.patch.setenv("CXX", str(machine.compiler('exec REAL -march=haswell "$@"')))
    assert machine.load().module.macros == ""


def test_an_old_compiler_is_refused_before_any_variant_is_built(machine):
    old = machine.compiler('case "$*" in *-mavxvnni*) echo "unrecognized option -mavxvnni" >&2; exit 1;; esac')
    machine.patch.setenv("CXX", str(old))
    with pytest.raises(builder.BuildError, match=r"the cpu-avx2\+vnni kernels \(unrecognized option.* GCC 11"):
        cpu_recipe.all_recipes(env.read())
