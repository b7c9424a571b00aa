"""Which cores and how many threads a rank takes, on a made-up machine of two nodes with four cores each."""

import os

import pytest
import torch

from inference.distributed import cores
from inference.system import container

EVERY = set(range(16))


@pytest.fixture
def take(tmp_path, monkeypatch):
    """Even processors are on one node and odd ones on the other. Each shares a core with that numbered 8 higher."""
    for cpu in EVERY:
        (tmp_path / f"cpu{cpu}/node{cpu % 2}").mkdir(parents=True)
        (tmp_path / f"cpu{cpu}/topology").mkdir()
        (tmp_path / f"cpu{cpu}/topology/thread_siblings_list").write_text(f"{cpu % 8},{cpu % 8 + 8}\n")
    monkeypatch.setattr(cores, "_CPUS", tmp_path)

    def take(
        rank, ranks, launcher=EVERY, bound=None, threads=8, quota=None, chosen=False, torchruns=False, **variables
    ):
        state = {"cpus": bound or launcher, "threads": threads}
        for name in "OMP_NUM_THREADS", "MKL_NUM_THREADS", "OMP_PROC_BIND", "OMP_PLACES", "LOCAL_SIZE":
            monkeypatch.delenv(name, raising=False)
        for name, value in {"LOCAL_RANK": rank, "LOCAL_WORLD_SIZE": ranks, **variables}.items():
            monkeypatch.setenv(name, str(value))
        monkeypatch.setattr(os, "sched_getaffinity", lambda process: launcher if process else state["cpus"])
        monkeypatch.setattr(os, "sched_setaffinity", lambda _, cpus: state.update(cpus=cpus))
        monkeypatch.setattr(torch, "get_num_threads", lambda: state["threads"])
        monkeypatch.setattr(torch, "set_num_threads", lambda count: state.update(threads=count))
        monkeypatch.setattr(container, "cpu_quota", lambda: quota)
        monkeypatch.setattr(cores, "_chosen_threads", chosen)
        monkeypatch.setattr(cores, "_set_by_torchrun", lambda: torchruns)
        cores.pin_rank_to_cores()
        return sorted(cpu for cpu in state["cpus"] if cpu < 8 and cpu + 8 in state["cpus"]), state["threads"]

    return take


def test_ranks_take_whole_cores_by_node(take):
    assert [take(rank, 2) for rank in range(2)] == [([0, 2, 4, 6], 4), ([1, 3, 5, 7], 4)]
    assert [take(rank, 4) for rank in range(4)] == [([0, 2], 2), ([4, 6], 2), ([1, 3], 2), ([5, 7], 2)]
    assert [take(rank, 3) for rank in range(3)] == [([0, 2], 2), ([1, 4, 6], 3), ([3, 5, 7], 3)]
    assert take(1, "", LOCAL_SIZE=2) == ([1, 3, 5, 7], 4)


def test_more_ranks_than_cores_share_them_all(take):
    assert take(0, 9) == take(8, 9) == (list(range(8)), 1)


def test_threads_follow_the_cores_and_the_quota(take):
    assert take(0, 2, threads=1, torchruns=True, OMP_NUM_THREADS=1)[1] == 4
    assert take(0, 1, threads=1, torchruns=True, OMP_NUM_THREADS=1)[1] == 8
    assert take(0, 2, quota=6)[1] == 3


@pytest.mark.parametrize("default", [{}, {"threads": 1, "torchruns": True, "OMP_NUM_THREADS": 1}])
def test_chosen_cores_are_neither_idle_nor_crowded(take, default):
    half = {0, 1, 2, 3, 8, 9, 10, 11}
    assert [take(rank, 2, launcher=half, **default) for rank in range(2)] == [([0, 2], 2), ([1, 3], 2)]
    assert take(0, 2, bound={0, 1, 8, 9}, **default) == ([0, 1], 2)
    assert take(0, 4, bound=half, **default) == ([0, 1, 2, 3], 2)
    assert take(0, 2, OMP_PROC_BIND="false", **default) == (list(range(8)), 4)


def test_the_users_threads_stay(take):
    assert take(0, "") == (list(range(8)), 8)
    assert take(0, 2, threads=1, OMP_NUM_THREADS=1)[1] == 1
    assert take(0, 2, threads=6, OMP_NUM_THREADS=6)[1] == 6
    assert take(0, 2, threads=2)[1] == 2
    assert take(0, 2, threads=1, torchruns=True, chosen=True, OMP_NUM_THREADS=1)[1] == 1
