import json
from dataclasses import dataclass

import huggingface_hub
import pytest
import transformers

from inference.cli import main
from tests.cli import saved


@dataclass
class Result:
    status: int
    out: str
    err: str

    def json(self):
        return json.loads(self.out, parse_constant=pytest.fail)

    def error(self):
        """Assert that the command was refused, and return its one line of error, ignoring warnings."""
        assert (self.status, self.out) == (2, "")
        (line,) = [line for line in self.err.splitlines() if not line.startswith("fused-inference: warning: ")]
        return line


@pytest.fixture
def cli(capsys, monkeypatch):
    """Return a function that runs a command line in this process, with the model hub offline."""
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    for flag in ("DS_KI_VERBOSE", "DS_KI_FALLBACK"):
        monkeypatch.delenv(flag, raising=False)

    def run(*arguments, entry=main):
        capsys.readouterr()
        try:
            status = entry([str(argument) for argument in arguments])
        except SystemExit as stop:
            status = stop.code
        return Result(status, *capsys.readouterr())

    return run


@pytest.fixture(scope="session")
def gpt2(tmp_path_factory):
    return saved.save(tmp_path_factory.mktemp("gpt2") / "my [bold] model", "gpt2")


@pytest.fixture(scope="session")
def chat(tmp_path_factory):
    return saved.save(tmp_path_factory.mktemp("chat"), "llama", chat_template=saved.CHAT_TEMPLATE)


@pytest.fixture(scope="session")
def bert(tmp_path_factory):
    return saved.save(tmp_path_factory.mktemp("bert"), "bert", transformers.AutoModelForSequenceClassification)
