"""Several models and adapters in one server."""

from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
import torch
import transformers
from openai.types import Model
from sentence_transformers.sentence_transformer.modules import Pooling

from inference.cache.manager import CacheManager
from inference.cli import main
from inference.distributed.ranks import Ranks
from inference.runtime.abi import PAGE_SLOTS
from inference.serve import worker
from inference.serve.server import Server
from inference.system import budget
from inference.system.cooperative import pause

from ..adapters import models as lora
from . import running
from .running import serving, stock_text, wait_for
from .test_encoders import TEXTS, embedder, stock_vectors

PROMPT = "A prompt that is long enough for the prefix cache"


def other_decoder():
    """Return a model of the same shape, so that nothing but its identity keeps its cache entries apart."""
    model = running.decoder()
    for weight in model.parameters():
        weight.data = weight.data.flip(-1)
    return model


def save_adapter(folder, base, **options):
    stock = lora.adapted(transformers.AutoModelForCausalLM.from_pretrained(base), {"default": options})
    stock.save_pretrained(folder)
    return stock.get_base_model()


def complete(server, model, prompt=PROMPT, **options):
    return server.openai.completions.create(model=model, prompt=prompt, temperature=0, **{"max_tokens": 8} | options)


def test_each_name_gets_its_own_model(folder, stock, tmp_path):
    stocks = {"tiny": stock, "other": other_decoder()}
    stocks |= {name: save_adapter(tmp_path / name, folder, **lora.CONFIGS[name]) for name in ("all", "qv")}
    expected = {name: stock_text(model, PROMPT, 8) for name, model in stocks.items()}
    assert len(set(expected.values())) == 4
    others = {
        "other": running.save(tmp_path / "other", stocks["other"]),
        "vectors": embedder(tmp_path, Pooling(48, "mean")),
    }
    with serving(folder, others=others, adapters={name: tmp_path / name for name in ("all", "qv")}) as server:
        cards = [Model.model_validate(card, strict=True) for card in server.http.get("/v1/models").json()["data"]]
        assert [card.id for card in cards] == ["tiny", "other", "vectors", "all", "qv"]
        assert server.openai.models.retrieve("qv").parent == "tiny"
        with ThreadPoolExecutor(8) as pool:
            for answer in pool.map(lambda name: complete(server, name), [*stocks] * 4):
                assert answer.choices[0].text == expected[answer.model]
        assert len({id(engine.runner.prefix_cache) for engine in server.models.engines}) == 1

        unnamed = server.http.post("/v1/embeddings", json={"input": TEXTS}).json()
        assert unnamed["model"] == "vectors"
        vectors = torch.tensor([item["embedding"] for item in unnamed["data"]])
        torch.testing.assert_close(vectors, stock_vectors(others["vectors"]))
        with pytest.raises(openai.BadRequestError, match="vectors is not a model for /v1/completions"):
            complete(server, "vectors")
        with pytest.raises(openai.NotFoundError, match="'tiny', 'other', 'vectors', 'all', 'qv'"):
            complete(server, "gpt-4")
        assert "has no model" in server.http.post("/v1/rerank", json={"query": "a", "documents": ["b"]}).text


def test_models_wait_for_each_others_memory(folder, stock, tmp_path, monkeypatch):
    """There is room for one sequence. If each model kept its own account, both would start at once."""
    second, admitted, admit = other_decoder(), [], CacheManager.admit

    def admit_and_count(manager, *args, **options):
        count = admit(manager, *args, **options)
        admitted.append(sum(len(request.running) for request in requests()) + count)
        return count

    with serving(folder, others={"other": running.save(tmp_path, second)}, prefix_cache_mb=0) as server:
        engines = server.models.engines

        def requests():
            return [request for engine in engines for request in engine.core.scheduler.requests]

        room = 1.2 * engines[0].runner.model.internal_cache_layout.paged.page_bytes * 256 / PAGE_SLOTS
        monkeypatch.setattr(budget, "available", lambda *args: room - sum(e.load().kv_bytes for e in engines))
        monkeypatch.setattr(CacheManager, "admit", admit_and_count)
        options = {"max_tokens": 200, "extra_body": {"ignore_eos": True}}
        with ThreadPoolExecutor(4) as pool:
            answers = list(pool.map(lambda name: complete(server, name, **options), ["tiny", "other"] * 2))
    assert [answer.usage.completion_tokens for answer in answers] == [200] * 4
    assert max(admitted) == 1 and len(admitted) > 4


class Clocked:
    """A service whose work advances a fake clock. A job is a number of pieces, all in one step if it pauses."""

    def __init__(self, clock, piece_seconds, pauses):
        self.jobs, self._clock, self._piece_seconds, self._pauses = {}, clock, piece_seconds, pauses

    def add(self, key, job):
        self.jobs[key] = job

    def cancel(self, key, choice=None):
        del self.jobs[key]

    def step(self, listeners):
        key = next(iter(self.jobs))
        while key in self.jobs:
            self._clock[0] += self._piece_seconds
            self.jobs[key] -= 1
            if not self.jobs[key]:
                del self.jobs[key]
                listeners.tell(key, self._clock[0])
            if not self._pauses:
                break
            pause()
        return True


@pytest.mark.parametrize("pauses", [False, True])
def test_services_get_equal_time_whatever_their_steps_cost(pauses, monkeypatch):
    clock, ends = [0.0], {}
    monkeypatch.setattr(worker, "time", type("Clock", (), {"perf_counter": lambda: clock[0]}))
    slow, quick, late = Clocked(clock, 10, pauses), Clocked(clock, 1, False), Clocked(clock, 1, False)
    loop = worker.Worker([slow, quick, late], Ranks())

    def start_late(now):
        ends["quick"] = now
        loop.submit(late, 100, lambda now: ends.update(late=now))

    loop.submit(slow, 100, lambda now: (ends.update(slow=now), loop.stop()))
    loop.submit(quick, 100, start_late)
    loop.run()
    assert ends == pytest.approx({"quick": 200, "late": 400, "slow": 1200}, abs=20)


def test_a_model_that_is_not_fused_holds_up_no_other(folder, stock, tmp_path):
    config = transformers.MambaConfig(vocab_size=running.VOCABULARY, hidden_size=16, num_hidden_layers=1)
    others = {"slow": running.save(tmp_path, transformers.MambaForCausalLM(config))}
    with pytest.warns(match="stock forward"), serving(folder, others=others) as server:
        with complete(server, "slow", max_tokens=10**7, stream=True, extra_body={"ignore_eos": True}) as endless:
            next(endless)
            assert complete(server, "tiny").choices[0].text == stock_text(stock, PROMPT, 8)
        wait_for(lambda: server.load() == (0, 0))


def test_the_command_gives_each_adapter_to_its_base(folder, tmp_path, monkeypatch, capsys):
    other, seen = running.save(tmp_path / "other", other_decoder()), {}
    save_adapter(tmp_path / "lora", other, **lora.CONFIGS["qv"])
    save_adapter(tmp_path / "dora", other, use_dora=True, **lora.CONFIGS["qv"])
    monkeypatch.setattr(Server, "__init__", lambda server, models, *args: seen.update(models))
    monkeypatch.setattr(Server, "run", lambda server: None)

    def serve(*options):
        status = main(["serve", "--port", "0", "--model", str(folder), *map(str, options)])
        return status, capsys.readouterr().err

    both = "--model", other, "--name", "a", "--name", "b"
    assert serve(*both, "--adapter", f"c={tmp_path / 'lora'}")[0] == 0
    assert {name: model.served.name for name, model in seen.items()} == {"a": "a", "b": "b", "c": "b"}
    for options, cause in [
        ((*both, "--adapter", f"a={tmp_path / 'lora'}"), "Two models or adapters are called 'a'"),
        ((*both, "--adapter", f"c={tmp_path / 'dora'}"), "give it as a --model"),
        ((*both, "--adapter", f"c={other}"), "is not one"),
        (both[:-2], "name every model or none"),
        (("--model", folder, "--name", "a", "--name", "b", "--adapter", f"c={tmp_path / 'lora'}"), "is its base"),
    ]:
        status, error = serve(*options)
        assert status == 2 and cause in error
