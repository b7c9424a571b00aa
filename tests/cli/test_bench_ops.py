import pytest
import torch

from inference.bench import ops

CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def small_shapes_without_compile(monkeypatch):
    monkeypatch.setattr(ops, "SCORES", (2, 3, 20, 20))
    monkeypatch.setattr(ops, "SPECTROGRAM", (2, 40, 80))
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)


def test_each_op_is_timed_against_its_own_formula():
    for case in (*ops.dense_cases(CPU, torch.float32), *ops.span_cases(CPU)):
        ours, formula = case.ours(case.x.clone()), case.formula(case.x.clone())
        kept = (ours != 0) & (formula != 0) if "dropout" in case.name else ...
        torch.testing.assert_close(ours[kept], formula[kept])
        if "spans" in case.name:
            assert (ours == 0).float().mean() == pytest.approx(case.share)


def test_the_report_holds_every_time(cli):
    report = cli("bench", "--ops", "--json").json()
    assert len(report["rows"]) == 23
    assert all(row[f"{name}_ms"] > 0 for row in report["rows"] for name in ("ours", "eager", "compiled", "copy"))
    softmax = report["rows"][0]
    assert softmax["vs_copy"] == pytest.approx(softmax["copy_ms"] / softmax["out_ms"])
    assert report["spans"]["masked_ratio"] == pytest.approx(0.4375 / 0.049375, rel=0.01)


def test_the_table_says_when_torch_cannot_compile(monkeypatch, cli):
    def refuse(*_, **__):
        raise RuntimeError("no compiler")

    monkeypatch.setattr(torch, "compile", refuse)
    text = cli("bench", "--ops").out
    assert "torch.compile failed: no compiler" in text
    assert "layer_norm_residual" in text
