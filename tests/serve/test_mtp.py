"""The server drafts with a checkpoint's multi-token prediction head."""

from inference.engine.draft_costs import DraftCosts

from ..engine.mtp_checkpoints import checkpoint
from .running import VOCABULARY, serving, stock_text, tokenizer


def test_a_completion_takes_fewer_steps_and_matches_stock(tmp_path, monkeypatch):
    stock, _ = checkpoint(tmp_path, options={"vocab_size": VOCABULARY})
    tokenizer().save_pretrained(tmp_path)
    steps = []
    monkeypatch.setattr(DraftCosts, "step_cost", lambda self, rows: 1 + 0.1 * rows)
    monkeypatch.setattr(DraftCosts, "pass_cost", lambda self, rows: 0.1)
    monkeypatch.setattr(DraftCosts, "record", lambda self, rows, seconds: steps.append(rows))
    with serving(tmp_path) as server:
        steps.clear()
        assert server.complete("A", max_tokens=30).choices[0].text == stock_text(stock, "A", 30)
    assert len(steps) < 18
