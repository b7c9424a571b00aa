"""A launch that does not fit, or a rank that is lost, is an error and never a hang."""

import os
import pickle

import pytest
import torch
import transformers

from inference import InferenceConfig, init_inference
from inference.distributed import groups
from inference.distributed.ranks import RankError
from inference.layers import TensorParallelAttention

from .. import tiny
from ..families.backends import MAIN, on_torch
from ..layers import reference
from .launcher import Launcher


@on_torch
@pytest.mark.parametrize(
    ("variables", "settings", "message"),
    [
        ({}, {"mp_size": 2}, "torchrun --nproc-per-node 2"),
        ({"RANK": "0", "WORLD_SIZE": "3"}, {"mp_size": 2}, "mp_size=2 does not fit a world size of 3"),
        ({"RANK": "0", "WORLD_SIZE": "1"}, {"mp_size": 2}, "mp_size=2 does not fit a world size of 1"),
        ({"RANK": "2", "WORLD_SIZE": "2"}, {"mp_size": 2}, "RANK=2 is not below"),
        ({"RANK": "first", "WORLD_SIZE": "2"}, {"mp_size": 2}, "RANK='first'"),
        ({"RANK": "0", "WORLD_SIZE": "2"}, {"mp_size": 2}, "MASTER_ADDR"),
        ({"DS_KI_RANK_TIMEOUT": "0"}, {"mp_size": 2}, "DS_KI_RANK_TIMEOUT"),
        ({}, {"mp_size": 5}, "more than the model's 4 attention heads"),
        ({}, {"mp_size": 2, "tp_group": -100}, "tp_group must be a process group"),
    ],
)
def test_a_launch_that_does_not_fit_mp_size_is_refused(variables, settings, message, device, monkeypatch):
    for name in "RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT":
        monkeypatch.delenv(name, raising=False)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    model = tiny.model("gpt2")
    with pytest.raises(ValueError, match=message):
        init_inference(model, **settings)
    assert all(type(parameter) is torch.nn.Parameter for parameter in model.parameters())


def wrong_sizes(rank, device):
    world = init_inference(tiny.model("gpt2"), mp_size=3).mp_group
    with pytest.raises(ValueError, match="does not fit a world size of 3"):
        init_inference(tiny.model("gpt2"), mp_size=2)
    with pytest.raises(ValueError, match="mp_size=2, but tp_group has 3 ranks"):
        init_inference(tiny.model("gpt2"), mp_size=2, tp_group=world)
    return world.size()


def test_a_running_group_of_another_size_is_refused(ranks):
    assert ranks(3).run(wrong_sizes) == [3] * 3


def lose_a_rank(rank, device, how):
    init_inference(tiny.model("gpt2"), mp_size=2)
    os.environ["DS_KI_RANK_TIMEOUT"] = "3" if how == "idles" and rank == 0 else "120"
    torch.distributed.barrier()
    engine, batch = init_inference(tiny.model("gpt2"), mp_size=2), tiny.padded([5], "left")
    engine(**batch)
    if rank and how == "dies":
        os._exit(1)
    if rank:
        return None
    messages = []
    for _ in range(2):
        with pytest.raises(RankError) as caught:
            engine.generate(**batch, max_new_tokens=4)
        messages.append(str(caught.value))
    return messages


@pytest.mark.parametrize("how", ["dies", "idles"])
@pytest.mark.parametrize("backend", [MAIN[0], "torch"])
def test_a_lost_rank_is_an_error_from_then_on(how, backend):
    with Launcher(2) as group:
        (first, second), _ = group.run(lose_a_rank, how, backend=backend)
    assert first.startswith("Rank 0 of 2 lost the others")
    assert second == first


def start_alone(rank, device):
    with pytest.raises(RankError) as caught:
        init_inference(tiny.model("gpt2"), mp_size=2)
    return str(caught.value)


def test_a_rank_that_never_starts_is_an_error():
    with Launcher(1, WORLD_SIZE=2, DS_KI_RANK_TIMEOUT=1) as group:
        assert "Rank 0 of 2 did not meet the others" in group.run(start_alone)[0]


@pytest.mark.parametrize(
    ("requested", "model_device", "gpus", "expected"),
    [
        ("cuda", "cpu", 4, "cuda:2"),
        (None, "cuda:0", 4, "cuda:2"),
        (None, "cuda:3", 4, "cuda:3"),
        ("cuda:0", "cpu", 4, "cuda:0"),
        ("cuda", "cpu", 1, "cuda"),
        (None, "cpu", 4, "cpu"),
        ("cuda", "cpu", 2, None),
    ],
)
def test_each_rank_takes_the_gpu_of_its_local_rank(requested, model_device, gpus, expected, monkeypatch):
    monkeypatch.setenv("LOCAL_RANK", "2")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    config = InferenceConfig(mp_size=4, device=requested)
    if expected is None:
        with pytest.raises(ValueError, match="LOCAL_RANK=2 has no GPU"):
            groups.local_device(config, torch.device(model_device))
    else:
        assert groups.local_device(config, torch.device(model_device)) == torch.device(expected)


class FailingStreamer:
    """A streamer that raises at the third token if `breaks` is true."""

    def __init__(self, breaks):
        self.left = 3 if breaks else -1

    def put(self, tokens):
        if not self.left:
            raise ConnectionResetError
        self.left -= 1

    def end(self):
        pass


def fail_alone(rank, device):
    model = tiny.model("gpt2")
    with pytest.MonkeyPatch.context() as patch, pytest.raises(ZeroDivisionError if rank else ValueError):
        if rank:
            patch.setattr("inference.hf.conversion.fused.pack", lambda *args: 1 / 0)
        init_inference(model, mp_size=2)
    stock, engine = tiny.model("gpt2"), init_inference(model, mp_size=2)
    config, weights = reference.case("encoder", mp_size=2)
    block = TensorParallelAttention(config, *weights)
    ids, plain = tiny.padded([6], "left")["input_ids"], {"max_new_tokens": 6}
    expected = stock.generate(ids, **plain)
    ends = [expected[0, 7].item() if rank else 2]
    stop = transformers.StoppingCriteriaList([transformers.EosTokenCriteria(ends)])
    messages = []
    for call in [
        lambda: engine(ids + 200 * rank),
        lambda: engine.transformer(ids + 200 * rank),
        lambda: block(torch.zeros(1, 2, 48 + rank)),
        lambda: engine.generate(ids + 200 * rank, **plain),
        lambda: engine.generate(ids, **plain, streamer=FailingStreamer(rank)),
        lambda: engine.generate(ids, **plain, streamer=FailingStreamer(rank), prompt_lookup_num_tokens=1),
        lambda: engine.generate(ids, **plain, eos_token_id=ends),
        lambda: engine.generate(ids, **plain, stopping_criteria=stop),
    ]:
        with pytest.raises((ValueError, ConnectionResetError)) as caught:
            call()
        messages.append(repr(caught.value))
        assert torch.equal(engine.generate(ids, **plain), expected)
    return messages


@pytest.mark.parametrize("backend", [MAIN[0], "torch"])
def test_one_rank_fails_alone_and_the_next_call_works(backend, ranks):
    first, second = ranks(2).run(fail_alone, backend=backend)
    causes = ["out of range"] * 2 + ["has shape", "out of range"] + ["ConnectionResetError"] * 2
    assert all("failed on ranks [1]" in message for message in first[:6])
    assert all(cause in message for cause, message in zip(causes, second, strict=False))
    assert all("not given the same" in message for message in first[6:] + second[6:])


def fork_and_call(rank, device):
    engine, ids = init_inference(tiny.model("gpt2"), mp_size=2), torch.tensor([[3, 4]])
    if not (child := os.fork()):
        try:
            engine(ids)
        except RankError as error:
            os._exit(7 * ("forked process" in str(error)))
        finally:
            os._exit(1)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), engine(ids).logits.shape


def test_a_forked_child_cannot_call_a_sharded_engine(ranks):
    assert ranks(2).run(fork_and_call) == [(7, (1, 2, tiny.VOCABULARY))] * 2


def pickle_a_shard(rank, device):
    engine = init_inference(tiny.model("llama"), mp_size=2)
    for target in engine, engine.module, engine.module.generate:
        with pytest.raises(TypeError, match="sharded over 2 ranks cannot be pickled"):
            pickle.dumps(target)
    return engine(torch.tensor([[3, 4]])).logits.shape


def test_a_shard_is_not_pickled(ranks):
    assert ranks(2).run(pickle_a_shard) == [(1, 2, tiny.VOCABULARY)] * 2
