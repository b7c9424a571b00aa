"""The limits of a container, in the layouts that Docker, Kubernetes and systemd make."""

import pytest
import torch

from inference.ops import SoftmaxOp
from inference.runtime import backend
from inference.system import container, threads

from .. import tiny
from ..hf.compare import ids
from ..ops import exact

V1 = "5:cpu,cpuacct:/pods/a\n4:memory:/pods/a\n0::/\n"
V1_LIMITS = {
    "memory/{}memory.limit_in_bytes": "300000000\n",
    "memory/{}memory.stat": "cache 150000000\ntotal_rss 190000000\ntotal_shmem 10000000\n",
    "cpu/{}cpu.cfs_quota_us": "250000\n",
    "cpu/{}cpu.cfs_period_us": "100000\n",
}
V2_LIMITS = {
    "{}memory.max": "300000000\n",
    "{}memory.stat": "anon 190000000\nfile 150000000\nshmem 10000000\n",
    "{}cpu.max": "250000 100000\n",
}
V1_UNLIMITED = V1_LIMITS | {"memory/{}memory.limit_in_bytes": "9223372036854771712\n", "cpu/{}cpu.cfs_quota_us": "-1\n"}
V2_UNLIMITED = V2_LIMITS | {"{}memory.max": "max\n", "{}cpu.max": "max 100000\n"}
LAYOUTS = {
    "v1": (V1, {"pods/a/": V1_LIMITS, "": V1_UNLIMITED}),
    "v1 mounted at the root": (V1, {"": V1_LIMITS}),
    "v2 in a namespace": ("0::/\n", {"": V2_LIMITS}),
    "v2 nested": (
        "0::/jobs/a:b/step\n",
        {"jobs/a:b/step/": V2_UNLIMITED, "jobs/a:b/": V2_LIMITS, "jobs/": V2_UNLIMITED},
    ),
}


@pytest.fixture
def machine(tmp_path, monkeypatch):
    def make(membership, groups):
        files = {"proc/self/cgroup": membership, "proc/meminfo": "MemAvailable: 8000000 kB\nSwapFree: 0 kB\n"}
        for folder, group in groups.items():
            files |= {f"sys/fs/cgroup/{name.format(folder)}": text for name, text in group.items()}
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)

    monkeypatch.setattr(container, "_ROOT", tmp_path)
    container.cpu_quota.cache_clear()
    yield make
    container.cpu_quota.cache_clear()


@pytest.mark.parametrize("layout", LAYOUTS)
def test_limits_are_read(layout, machine):
    machine(*LAYOUTS[layout])
    assert container.free_memory() == 100e6
    for wanted, granted in (1, 1), (8, 2):
        with exact.threads(wanted):
            assert threads.count() == granted


@pytest.mark.parametrize(("membership", "group"), [(V1, V1_UNLIMITED), ("0::/\n", V2_UNLIMITED), ("", {})])
def test_without_limits_the_whole_machine_is_available(membership, group, machine):
    machine(membership, {"": group})
    assert (container.free_memory(), container.cpu_quota()) == (8_192e6, None)


def test_a_request_past_the_limit_is_refused(machine):
    machine(*LAYOUTS["v2 nested"])
    with pytest.raises(MemoryError, match=r"0\.1 GB are free"):
        tiny.pair("llama")[1].generate(ids(1000, 2), max_new_tokens=1000, return_dict_in_generate=True)


def test_kernels_get_the_quota(machine, monkeypatch):
    machine("0::/\n", {"": {"cpu.max": "50000 100000"}})
    asked, run = [], backend.Backend.run

    class Counted:
        def run(self, count, stream):
            asked.append(count)

    monkeypatch.setattr(backend.Backend, "run", lambda self, calls, *rest: run(self, Counted(), *rest))
    with exact.threads(4):
        SoftmaxOp()(torch.zeros(1, 4, 256, 256))
    assert asked == [1]
