"""All-reduce and all-gather, over shared memory and through gloo, and what happens when a rank is lost."""

import os
import random
import signal
import time
from datetime import timedelta
from pathlib import Path

import pytest
import torch

from inference import InferenceConfig, init_inference
from inference.distributed import groups
from inference.distributed.link import GroupLink
from inference.distributed.ranks import RankError
from inference.distributed.segment import SLOT_BYTES, Segment, SharedLink
from inference.ops.plan.collectives import all_gather, all_reduce
from inference.runtime.plan import Plan
from inference.runtime.target import Target

from .. import tiny
from ..families.backends import MAIN
from ..ops.exact import threads
from ..ops.steps import step_of
from .launcher import Launcher

BEST = MAIN[0]
FLOATS_PER_SLOT = SLOT_BYTES // 4
# One thread or all of them; summed at once or in slices; exactly one slot, and several with a remainder.
WIDTHS = [1, 7, 2048, 4099, 9001, FLOATS_PER_SLOT, 2 * FLOATS_PER_SLOT + 5]


def join_group(size):
    config = InferenceConfig(mp_size=size, heads=size, hidden_size=size)
    return groups.join(config, Target.resolve(config))


def values(seed, *shape):
    """Return random values of very different magnitudes, so that the order of a sum changes its result."""
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(shape, generator=generator) * 10 ** (4 * torch.rand(shape, generator=generator))


def exchange(rank, device, size):
    """Run every collective at every width. The ranks have different thread counts, and are sometimes late."""
    ranks, sums, pauses = join_group(size), [], random.Random(rank)
    with threads(1 + rank % 2), torch.inference_mode(), ranks.call():
        for width in WIDTHS:
            time.sleep(pauses.choice([0, 0, 0.004]))
            ranks.all_reduce(x := values(rank, width))
            sums.append(x)
            ranks.broadcast(first := values(rank, width).double())
            assert torch.equal(first, values(0, width).double())
            for rows, dtype in (1, torch.float32), (3, torch.bfloat16):
                full, shard = values(0, rows, width).to(dtype), ranks.shard_range(width)
                ranks.all_gather(full[:, shard.start : shard.stop].contiguous(), out := torch.zeros_like(full))
                assert torch.equal(out, full)
    return type(ranks.link), sums


@pytest.mark.parametrize(("backend", "size"), [(BEST, 2), (BEST, 3), (BEST, 4), ("portable", 3), ("torch", 3)])
def test_every_rank_gets_the_same_bits(backend, size, ranks):
    links, results = zip(*ranks(size).run(exchange, size, backend=backend), strict=True)
    assert set(links) == {GroupLink if backend == "torch" else SharedLink}
    for width, first, *others in zip(WIDTHS, *results, strict=True):
        terms = torch.stack([values(rank, width) for rank in range(size)]).double()
        assert ((first - terms.sum(0)).abs() <= size * 2**-24 * terms.abs().sum(0)).all()
        assert all(torch.equal(first, other) for other in others)


def replayed(rank, device):
    ranks, step = join_group(3), step_of([(0,) * 7] * 5, device)
    x, part, out = torch.empty(5, 9000), torch.empty(5, len(ranks.shard_range(50))), torch.empty(5, 50)

    def body():
        all_reduce(ranks, step, x)
        all_gather(ranks, step, part, out)

    plan, owners = Plan(body), torch.tensor([0.0] * 16 + [1.0] * 17 + [2.0] * 17)
    for count in 5, 2, 0:
        x.fill_(rank + 1), part.fill_(rank), out.fill_(-1), step.narrow(count)
        with ranks.forward_pass():
            plan()
        assert (x[:count] == 6).all() and (x[count:] == rank + 1).all()
        assert (out[:count] == owners).all() and (out[count:] == -1).all()
    return plan.native


@pytest.mark.parametrize("backend", [BEST, "torch"])
def test_a_plan_exchanges_the_steps_rows(backend, ranks):
    assert ranks(3).run(replayed, backend=backend) == [backend != "torch"] * 3


def decode_segments(rank, device):
    engine = init_inference(tiny.model("olmoe"), mp_size=2)
    engine.generate(**tiny.padded([5], "left"), max_new_tokens=3, min_new_tokens=3)
    return [(plan.native, len(plan.segments)) for plan in engine._runner._buckets[1].plans.values()]


def test_a_sharded_decode_step_is_one_native_call(ranks):
    assert ranks(2).run(decode_segments) == [[(True, 1)]] * 2


def lose_one_in_a_pass(rank, device, how):
    ranks, x = join_group(3), torch.ones(20_000)
    if how == "is late" and rank == 0:
        ranks.link = SharedLink(groups._segments[ranks.group], ranks.link.kernels, timedelta(seconds=1))
    if rank == 2 and how == "has ended":
        if not os.fork():  # A child that outlives it, as a data loader's worker may, must not hide its death.
            time.sleep(5)
            os._exit(0)
        os.kill(os.getpid(), signal.SIGKILL)
    if rank == 2 and how == "has given up":
        with pytest.raises(MemoryError), ranks.forward_pass():
            raise MemoryError
    if rank == 2 and how != "is in a collective of another size":
        return None
    step, messages = step_of([(0,) * 7], device), []
    plan = Plan(lambda: [all_reduce(ranks, step, x[None, rank // 2 :]) for _ in range(3)])
    for _ in range(2):
        with threads(2), pytest.raises(RankError) as caught, ranks.forward_pass():
            plan()
        messages.append(str(caught.value))
    return messages


@pytest.mark.parametrize("how", ["has ended", "is late", "has given up", "is in a collective of another size"])
def test_a_rank_that_is_lost_in_a_pass_is_named_at_once(how):
    """The time limit is an hour, so only noticing the loss ends the wait."""

    with Launcher(3, DS_KI_RANK_TIMEOUT=3600) as group:
        (first, again), second, _ = group.run(lose_one_in_a_pass, how)
    assert first == again and first.endswith(f"rank 2 {how}")
    assert second[0].endswith("rank 0 has given up" if how == "is late" else f"rank 2 {how}")


def test_the_segment_has_no_name_and_is_private():
    segment = Segment.create(2)
    found = os.stat(segment.address.path)
    assert (found.st_nlink, found.st_mode & 0o777) == (0, 0o600)
    assert found.st_dev != Path("/dev/shm").stat().st_dev
    with pytest.raises(FileNotFoundError, match="another process's"):
        Segment.open(segment.address._replace(name="of another machine"), 1, 2)


def open_as_another_user(rank, device):
    segment = Segment.create(2)
    if not (child := os.fork()):
        try:
            os.setuid(65534)
            os.open(segment.address.path, os.O_RDONLY)
        except PermissionError:
            os._exit(7 * (os.getuid() == 65534))
        finally:
            os._exit(1)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


@pytest.mark.skipif(os.getuid() != 0, reason="only root can become another user")
def test_another_user_cannot_open_the_segment(ranks):
    assert ranks(1).run(open_as_another_user) == [7]


def without_shared_memory(rank, device):
    def refuse(*_):
        raise PermissionError("not ours")

    with pytest.MonkeyPatch.context() as patch, pytest.warns(UserWarning, match="talk through gloo"):
        patch.setattr(groups, "_segments", {})
        patch.setattr(Segment, "open", refuse)
        ranks = join_group(2)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("DS_KI_FALLBACK", "all_reduce" * rank)
        return type(ranks.link), ranks.all_min(rank + 3), type(join_group(2).link)


def test_all_ranks_use_gloo_if_one_does_not_use_shared_memory(ranks):
    assert ranks(2).run(without_shared_memory) == [(GroupLink, 3, GroupLink)] * 2


def wait_for_the_first(rank, device):
    ranks = join_group(2)
    if rank:
        ranks.link = SharedLink(groups._segments[ranks.group], ranks.link.kernels, timedelta(seconds=2))
    ranks.timeout = timedelta(seconds=0.2)
    return ranks.compute_on_rank0(lambda: time.sleep(2.5) or rank + 5)


def test_other_ranks_wait_past_their_timeout_for_work_on_rank_0(ranks):
    assert ranks(2).run(wait_for_the_first) == [5, 5]
