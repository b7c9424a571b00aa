"""Which cores and how many threads a rank takes, on a fake machine of two NUMA nodes with four cores each."""

import os

import pytest
import torch

from inference.distributed import cores
from inference.system import container

ALL_CPUS = set(range(16))


@pytest.fixture
def pin_rank(tmp_path, monkeypatch):
    """Return a function that pins a rank and returns its cores and its thread count.

    Even CPUs are on one node and odd CPUs on the other. CPUs n and n + 8 share a core.
    """
    for cpu in ALL_CPUS:
        (tmp_path / f"cpu{cpu}/node{cpu % 2}").mkdir(parents=True)
        (tmp_path / f"cpu{cpu}/topology").mkdir()
        (tmp_path / f"cpu{cpu}/topology/thread_siblings_list").write_text(f"{cpu % 8},{cpu % 8 + 8}\n")
    monkeypatch.setattr(cores, "_CPUS", tmp_path)

    def pin_rank(
        rank, ranks, launcher=ALL_CPUS, bound=None, threads=8, quota=None, chosen=False, torchruns=False, **variables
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

    return pin_rank


def test_ranks_take_whole_cores_by_node(pin_rank):
    assert [pin_rank(rank, 2) for rank in range(2)] == [([0, 2, 4, 6], 4), ([1, 3, 5, 7], 4)]
    assert [pin_rank(rank, 4) for rank in range(4)] == [([0, 2], 2), ([4, 6], 2), ([1, 3], 2), ([5, 7], 2)]
    assert [pin_rank(rank, 3) for rank in range(3)] == [([0, 2], 2), ([1, 4, 6], 3), ([3, 5, 7], 3)]
    assert pin_rank(1, "", LOCAL_SIZE=2) == ([1, 3, 5, 7], 4)


def test_more_ranks_than_cores_share_them_all(pin_rank):
    assert pin_rank(0, 9) == pin_rank(8, 9) == (list(range(8)), 1)


def test_threads_follow_the_cores_and_the_quota(pin_rank):
    assert pin_rank(0, 2, threads=1, torchruns=True, OMP_NUM_THREADS=1)[1] == 4
    assert pin_rank(0, 1, threads=1, torchruns=True, OMP_NUM_THREADS=1)[1] == 8
    assert pin_rank(0, 2, quota=6)[1] == 3


@pytest.mark.parametrize("default", [{}, {"threads": 1, "torchruns": True, "OMP_NUM_THREADS": 1}])
def test_chosen_cores_are_neither_idle_nor_crowded(pin_rank, default):
    half = {0, 1, 2, 3, 8, 9, 10, 11}
    assert [pin_rank(rank, 2, launcher=half, **default) for rank in range(2)] == [([0, 2], 2), ([1, 3], 2)]
    assert pin_rank(0, 2, bound={0, 1, 8, 9}, **default) == ([0, 1], 2)
    assert pin_rank(0, 4, bound=half, **default) == ([0, 1, 2, 3], 2)
    assert pin_rank(0, 2, OMP_PROC_BIND="false", **default) == (list(range(8)), 4)


def test_a_thread_count_that_the_user_set_is_kept(pin_rank):
    assert pin_rank(0, "") == (list(range(8)), 8)
    assert pin_rank(0, 2, threads=1, OMP_NUM_THREADS=1)[1] == 1
    assert pin_rank(0, 2, threads=6, OMP_NUM_THREADS=6)[1] == 6
    assert pin_rank(0, 2, threads=2)[1] == 2
    assert pin_rank(0, 2, threads=1, torchruns=True, chosen=True, OMP_NUM_THREADS=1)[1] == 1
