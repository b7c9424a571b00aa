"""Under a launcher, the commands shard the model over every process, and only rank 0 prints."""

import contextlib
import io
import json

from inference import env
from inference.build import cpu_recipe
from inference.cli import main
from tests.cli import saved
from tests.distributed.launcher import Launcher


def command(rank, device, *arguments):
    with contextlib.redirect_stdout(io.StringIO()) as out:
        return main([str(argument) for argument in arguments]), out.getvalue()


def test_two_ranks_print_once(gpt2):
    best = cpu_recipe.instruction_set(env.read())
    with Launcher(2) as ranks:

        def run(*arguments, backend=best):
            (status, out), second = ranks.run(command, *arguments, "--model", gpt2, backend=backend)
            assert (status, second) == (0, (0, ""))
            return out

        text = run("generate", "--prompt", "Hi", "--max-new-tokens", 8)
        assert text.startswith(f"Hi{saved.stock_text(gpt2, 'Hi', 8)}\n") and "rank 0 of 2" in text
        _, *ours = json.loads(run("accuracy", "--samples", 2, "--length", 16, "--layers", "--json"))["results"]
        assert len(ours) == 2 and all("rank 0 of 2" in row["engine"] and row["kl"] < 1e-9 for row in ours)
        bench = run("bench", "--workloads", "decode", "--new-tokens", 2, "--repeats", 1, "--json", backend="torch")
        assert json.loads(bench)["ranks"] == 2
