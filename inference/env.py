"""The environment flags. No other module reads them."""

import os
from dataclasses import dataclass, replace
from pathlib import Path

import platformdirs

OPS = (
    "all_reduce", "attention", "conv", "embedding", "latent_attention", "layer_norm", "linear", "mask", "moe",
    "residual", "rms_norm", "rope", "sample", "scan", "softmax",
)  # fmt: skip
ISAS = ("avx512", "avx2", "neon", "portable")
_TRUE = ("true", "1", "yes", "on")
_FALSE = ("false", "0", "no", "off", "")


@dataclass(frozen=True)
class Flags:
    fallback: frozenset[str]
    cache_dir: Path
    cpu_isa: str
    verbose: bool
    cxx: str
    cxx_is_set: bool
    cuda_home: str
    cuda_archs: str
    cuda_overlap: bool
    max_jobs: int

    @property
    def no_kernels(self) -> bool:
        return len(self.fallback) == len(OPS)

    def without_kernels(self) -> "Flags":
        """As under DS_KI_FALLBACK=True."""
        return replace(self, fallback=frozenset(OPS))


def read() -> Flags:
    """The flags as they stand now. A value with no meaning is an error."""
    return Flags(
        fallback=_fallback(),
        cache_dir=Path(_text("DS_KI_CACHE_DIR")).expanduser() if _text("DS_KI_CACHE_DIR") else _default_cache(),
        cpu_isa=_choice("DS_KI_CPU_ISA", ("", *ISAS)) or ISAS[0],
        verbose=_choice("DS_KI_VERBOSE", _TRUE + _FALSE) in _TRUE,
        cxx=_text("CXX") or "c++",
        cxx_is_set=bool(_text("CXX")),
        cuda_home=_text("CUDA_HOME"),
        cuda_archs=_text("TORCH_CUDA_ARCH_LIST"),
        cuda_overlap=(_choice("DS_KI_CUDA_OVERLAP", _TRUE + _FALSE) or "true") in _TRUE,
        max_jobs=integer("MAX_JOBS") or os.cpu_count() or 1,
    )


def integer(name: str) -> int | None:
    """A whole number that a user or a launcher set, or None."""
    value = _text(name)
    if value and not value.isdecimal():
        raise ValueError(f"{name}={value!r} is not a whole number")
    return int(value) if value else None


def binds_threads() -> bool:
    """Whether the user has told OpenMP where its threads run, or that they may run anywhere."""
    return any(map(_text, ("OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY", "KMP_AFFINITY")))


def sets_threads() -> bool:
    return any(map(_text, ("OMP_NUM_THREADS", "MKL_NUM_THREADS")))


def under_torchrun() -> bool:
    return bool(_text("TORCHELASTIC_RUN_ID"))


def api_key() -> str | None:
    """The server's. Unlike an argument, it does not show in the list of processes."""
    return os.environ.get("DS_KI_API_KEY")


def wants_tracebacks() -> bool:
    """DS_KI_VERBOSE alone, for reporting an error that may lie in another flag."""
    return _text("DS_KI_VERBOSE").lower() in _TRUE


def _text(name: str) -> str:
    return os.environ.get(name, "").strip()


def _default_cache() -> Path:
    try:
        return Path(platformdirs.user_cache_dir("fused-inference")).expanduser()
    except RuntimeError:  # A user with no home can still run a wheel's kernels.
        return Path("/.cache/fused-inference")


def _choice(name: str, valid: tuple[str, ...]) -> str:
    value = _text(name)
    if value.lower() not in valid:
        raise ValueError(f"{name}={value!r} is not one of: {', '.join(filter(None, valid))}")
    return value.lower()


def _fallback() -> frozenset[str]:
    value = _text("DS_KI_FALLBACK")
    if value.lower() in _TRUE:
        return frozenset(OPS)
    if value.lower() in _FALSE:
        return frozenset()
    names = frozenset(filter(None, map(str.strip, value.lower().split(","))))
    if not names or not names <= set(OPS):
        raise ValueError(
            f"DS_KI_FALLBACK={value!r} is not valid. Use {'/'.join(_TRUE)} for every op, "
            f"{'/'.join(filter(None, _FALSE))} for none, or a comma list of: {', '.join(OPS)}"
        )
    return names
