import itertools
from types import SimpleNamespace

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from inference.bench import footprint, limits, random_model, tasks, timer, workloads
from inference.cache.prefix import PrefixCache
from inference.engine.speculative import NgramDrafter
from tests import tiny
from tests.cli import saved

QUICK = ("--new-tokens", 4, "--repeats", 1, "--batch", 2)


@pytest.fixture(autouse=True)
def known_machine(monkeypatch):
    """Fake a clock that advances 10 ms at every reading, and hardware limits of 1 GB/s and 2 GFLOP/s."""
    ticks = itertools.count()
    monkeypatch.setattr(timer, "perf_counter", lambda: next(ticks) / 100)
    monkeypatch.setattr(limits, "bandwidth", lambda device: fake_gauge(1e9))
    monkeypatch.setattr(limits, "arithmetic", lambda device, dtype: fake_gauge(2e9))


def fake_gauge(*rates):
    readings = itertools.cycle(rates)
    return SimpleNamespace(read=lambda tries: next(readings))


def test_the_hardware_limit_is_the_median_of_its_readings(cli, bert, monkeypatch):
    monkeypatch.setattr(limits, "bandwidth", lambda device: fake_gauge(7e9, 9e9, 1e9, 3e9))  # One warms up.
    report = cli("bench", "--model", bert, "--repeats", 3, "--no-stock", "--json").json()
    assert report["limits"] == {"gb_per_s": 3, "gflop_per_s": 2}


def test_decoder_figures_match_their_formulas(cli, tmp_path):
    model = tiny.model("llama", vocab_size=128, hidden_size=128, intermediate_size=64)  # Packing pads none of these.
    model.save_pretrained(tmp_path)
    report = cli("bench", "--model", tmp_path, *QUICK, "--json").json()
    rows = {row["name"]: row for row in report["workloads"]}
    assert list(rows) == ["decode", "sample", "batch", "prefill"]
    streamed = 4 * (model.num_parameters() - model.get_input_embeddings().weight.numel())
    assert report["weight_bytes"] == streamed

    decode, prefill = rows["decode"], rows["prefill"]
    assert (decode["ms"], decode["call_ms"]) == pytest.approx((10, 60))
    assert (decode["tokens_per_s"], rows["batch"]["tokens_per_s"]) == pytest.approx((100, 200))
    assert (decode["speedup"], report["sampling_over_greedy"]) == pytest.approx((1, 1))
    assert decode["share_of_limit"] == pytest.approx(100 * report["weight_bytes"] / 1e9)
    assert prefill["tokens_per_s"] == pytest.approx(64 / 0.03)
    assert prefill["share_of_limit"] == pytest.approx(prefill["gflop_per_s"] / 2)
    assert report["init_seconds"] > 0 and set(report["memory"]) == {"ours", "stock"}


def test_an_encoder_gets_a_table_of_encode_workloads(cli, bert):
    result = cli("bench", "--model", bert, *QUICK, "--dtype", "int8")
    assert result.status == 0
    for part in ("in int8, beside stock fp32", "encode 2 x 64", "encode 1 x 16", "Of limit", "1.0 GB/s", "Peak"):
        assert part in result.out


def test_a_random_model_is_timed_without_stock(cli, monkeypatch):
    assert random_model.random_llama().skeleton.num_parameters() == 1_235_814_400
    sizes = {"vocab_size": 101, "hidden_size": 64, "intermediate_size": 32, "num_hidden_layers": 1}
    monkeypatch.setattr(random_model, "SHAPE", random_model.SHAPE | sizes)
    report = cli("bench", "--random-1b", *QUICK, "--workloads", "decode", "--no-stock", "--json").json()
    (row,) = report["workloads"]
    assert report["dtype"] == "bf16" and "speedup" not in row and list(report["memory"]) == ["ours"]


def test_the_fallback_compiles_nothing(cli, gpt2, monkeypatch):
    monkeypatch.setenv("DS_KI_FALLBACK", "True")
    monkeypatch.setenv("CXX", "absent++")
    result = cli("bench", "--model", gpt2, *QUICK, "--workloads", "decode", "sample")
    assert result.status == 0 and "backend=torch" in result.out and "Of limit" not in result.out


def test_flops_match_torchs_count():
    model = tiny.model("bert").base_model
    with FlopCounterMode(display=False) as counter:
        model(torch.ones(3, 20, dtype=torch.long))
    assert workloads.Workload("encode", 3, 20).flops(model) == counter.get_total_flops()


def test_peak_memory_counts_from_its_reset():
    cpu = torch.device("cpu")
    torch.ones(200_000_000, dtype=torch.uint8)
    before = footprint.in_use(cpu)
    if not footprint.reset_peak(cpu):
        pytest.skip("this system cannot reset the peak")
    torch.ones(80_000_000, dtype=torch.uint8)
    assert footprint.peak(cpu) - before == pytest.approx(80e6, rel=0.1)


def test_drafts_and_reuse_are_timed_apart(cli, tmp_path, monkeypatch):
    folder = saved.save(tmp_path, "llama", chat_template=saved.CHAT_TEMPLATE, max_position_embeddings=2048)
    options = ("bench", "--model", folder, "--no-stock", "--repeats", 1, "--new-tokens", 40)
    with monkeypatch.context() as patch:
        patch.setattr(NgramDrafter, "propose", pytest.fail)
        patch.setattr(PrefixCache, "find", pytest.fail)
        assert "drafts" not in cli(*options, "--workloads", "decode", "prefill", "--json").json()
    report = cli(*options, "--json").json()
    assert [row["task"] for row in report["drafts"]] == list(tasks.prompts())
    assert all(row["text"] == "the same" and row["tokens_per_step"] >= 1 for row in report["drafts"])
    assert report["reuse"]["speedup"] == pytest.approx(1)
    out = cli(*options, "--workloads", "reuse").out
    assert "1,500 tokens seen before" in out and "Tokens/s" not in out
