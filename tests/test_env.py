import pytest

from inference import env


@pytest.mark.parametrize(
    "values, expected",
    [
        (["True", "TRUE", "1", "yes", "On", " true\r"], set(env.OPS)),
        (["False", "0", "NO", "off", "", " "], set()),
        (["softmax,layer_norm", "Layer_Norm, SOFTMAX,"], {"softmax", "layer_norm"}),
    ],
)
def test_the_fallback_flag_takes_booleans_and_lists_of_ops(monkeypatch, values, expected):
    for value in values:
        monkeypatch.setenv("DS_KI_FALLBACK", value)
        assert env.read().fallback == expected


@pytest.mark.parametrize(
    "flag, value, valid",
    [
        ("DS_KI_FALLBACK", "ture", "true/1/yes/on .* layer_norm"),
        ("DS_KI_FALLBACK", "softmax,gelu", "softmax"),
        ("DS_KI_FALLBACK", ",", "comma list"),
        ("DS_KI_CPU_ISA", "sve", "avx512, avx2, neon, portable"),
        ("DS_KI_VERBOSE", "2", "true, 1"),
        ("MAX_JOBS", "-1", "whole number"),
    ],
)
def test_a_meaningless_value_is_an_error(monkeypatch, flag, value, valid):
    monkeypatch.setenv(flag, value)
    with pytest.raises(ValueError, match=f"{flag}='{value}'.*{valid}"):
        env.read()


def test_unset_flags_have_their_defaults(monkeypatch):
    for flag in ("DS_KI_FALLBACK", "DS_KI_CACHE_DIR", "DS_KI_CPU_ISA", "DS_KI_VERBOSE", "CXX", "MAX_JOBS"):
        monkeypatch.delenv(flag, raising=False)
    flags = env.read()
    assert (flags.fallback, flags.cpu_isa, flags.verbose, flags.cxx) == (set(), "avx512", False, "c++")
    assert flags.cache_dir.name == "fused-inference" and flags.max_jobs >= 1


def test_set_flags_are_parsed(monkeypatch, tmp_path):
    values = {"HOME": str(tmp_path), "DS_KI_CACHE_DIR": "~/my builds", "DS_KI_CPU_ISA": "AVX2", "MAX_JOBS": "3"}
    for flag, value in values.items():
        monkeypatch.setenv(flag, value)
    flags = env.read()
    assert (flags.cache_dir, flags.cpu_isa, flags.max_jobs) == (tmp_path / "my builds", "avx2", 3)
