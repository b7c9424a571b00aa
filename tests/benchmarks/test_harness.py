"""The benchmark harness, on tiny models and without the other engines."""

import itertools
import re
from dataclasses import replace

import numpy as np
import pytest
import torch

from benchmarks import report, scores, workloads
from benchmarks.__main__ import VERSIONS, main
from benchmarks.cases import TABLES
from benchmarks.contenders import TRANSFORMERS, calling, ours
from benchmarks.inputs import read_words
from benchmarks.measure import Bench, Results
from benchmarks.records import Case, Model
from benchmarks.workspace import REPOSITORY, Workspace
from inference.bench import timer
from tests.cli import saved

CASES = [case for table in TABLES.values() for case in table]


def test_runs_take_turns_and_the_warm_up_is_dropped():
    ticks = itertools.count()
    runs = {"a": ticks.__next__, "b": ticks.__next__}
    assert timer.interleave(runs, 2) == {"a": [2, 4], "b": [3, 5]}
    assert timer.interleave(runs, 1, warm_up=False) == {"a": [6], "b": [7]}


def test_a_call_is_timed_whole_unless_it_returns_seconds(monkeypatch):
    monkeypatch.setattr(timer, "perf_counter", itertools.count(step=5).__next__)
    assert (timer.seconds(lambda: 0.25), timer.seconds(lambda: timer.Seconds(0.25))) == (5, 0.25)


def test_a_speedup_ignores_a_drift_that_both_share():
    assert timer.speedup([1, 10, 4], [2, 20, 400]) == 2


def test_scores_match_torchs():
    actual, expected = torch.randn(2, 3, 5, 7, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    divergence = torch.nn.functional.kl_div(actual[0].log_softmax(-1), expected[0].softmax(-1), reduction="batchmean")
    assert scores.kl_divergence(actual[0].numpy(), expected[0].numpy()) == pytest.approx(divergence.item())
    cosine = torch.cosine_similarity(actual.mean(1), expected.mean(1)).min()
    assert scores.lowest_cosine(actual.numpy(), expected.numpy()) == pytest.approx(cosine.item())
    assert scores.top1_agreement(np.eye(4), np.eye(4)[[0, 1, 3, 2]]) == 50


def test_each_block_in_the_docs_is_a_table_and_stands_once():
    names = report.block_names()
    assert len(names) == len(set(names)) and set(names) <= {*TABLES, VERSIONS}


def test_all_figures_are_of_one_commit_and_one_processor():
    text = "".join(page.read_text(encoding="utf-8") for page in report.pages())
    assert len(set(re.findall(r"^\*.*, commit \w+\*$", text, re.MULTILINE))) == 1


def test_each_contender_has_the_methods_of_its_workloads():
    """The adapters are read and not imported, since the other engines are not installed."""
    parents = {"ours": ["stock"]}
    for case in CASES:
        assert len({contender.label for contender in case.contenders}) == len(case.contenders)
        for contender, workload in itertools.product(case.contenders, case.workloads):
            module = contender.adapter.partition(".")[0]
            paths = [
                REPOSITORY / f"benchmarks/adapters/{name}.py" for name in (module, "base", *parents.get(module, []))
            ]
            methods = {name for path in paths for name in re.findall(r"^    def (\w+)", path.read_text(), re.MULTILINE)}
            assert workload.score or (contender.method or "{}").format(workload.method) in methods


def test_a_case_is_measured_once_and_a_failure_spares_the_others(tmp_path, capsys):
    model = Model("Tiny", str(saved.save(tmp_path / "model", "llama", max_position_embeddings=512)))
    decode = replace(workloads.decode(), rounds=1)
    good = Case(model, "fp32", [ours("fp32"), TRANSFORMERS], [decode, workloads.KL])
    broken = Case(model, "broken", [calling(ours("fp32"), "Ours", "absent")], [decode])
    results = Results(tmp_path / "results")
    with Bench(Workspace(tmp_path), read_words(None)) as bench:
        assert not bench.run([broken, good], results)
        assert "Tiny, broken FAILED" in capsys.readouterr().err
        assert bench.run([good], results) and not capsys.readouterr().err
    timed, scored = (results.get(good, workload) for workload in good.workloads)
    speedup = timed["figures"]["Ours"] / timed["figures"]["transformers"]
    assert timed["speedups"] == {"transformers": pytest.approx(speedup)}
    assert scored["figures"] == pytest.approx({"Ours": 0, "transformers": 0}, abs=1e-8)
    heading, _, first, _ = report.table([broken, good], results).splitlines()
    assert heading == "| Model | Setting | Work | Ours | transformers |"
    assert first.startswith("| Tiny | fp32 | decode, tokens/s |") and first.endswith(f"({speedup:.2f}x) |")


def test_writing_a_block_leaves_the_rest_of_the_page(tmp_path, monkeypatch):
    blocks = "<!-- figures: a -->\n{}<!-- end -->\nText\n<!-- figures: b -->\nkept\n<!-- end -->\n"
    (page := tmp_path / "page.md").write_text(blocks.format("old\n"))
    monkeypatch.setattr(report, "pages", lambda: [page])
    report.write("a", r"new \1")
    assert page.read_text() == blocks.format("new \\1\n")


@pytest.mark.parametrize(
    ("line", "cause"),
    [("run absent", "no table 'absent'"), ("figures ops", "every table"), ("run --text absent.txt", "no file")],
)
def test_mistakes_are_named(line, cause, capsys):
    with pytest.raises(SystemExit):
        main(line.split())
    assert cause in capsys.readouterr().err
