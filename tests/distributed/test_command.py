import contextlib
import io

from inference.cli import main

from ..cli import saved


def generate(rank, device, folder):
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        status = main(["generate", "--model", str(folder), "--prompt", "Bread is", "--max-new-tokens", "8"])
    return status, printed.getvalue()


def test_generate_prints_once(ranks, tmp_path):
    folder = saved.save(tmp_path, "gpt2")
    (status, text), other = ranks(2).run(generate, folder)
    assert (status, other) == (0, (0, ""))
    assert text.count("Bread is" + saved.stock_text(folder, "Bread is", 8)) == 1
    assert "rank 0 of 2" in text
