"""`serve` as a process, alone and under torchrun."""

import fcntl
import io
import os
import re
import shutil
import signal
import socket
import struct
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, redirect_stdout

import pytest
import transformers

from inference.cli import main
from inference.cli import serve as command
from inference.serve.server import Server

from ..distributed.launcher import Launcher
from . import running
from .running import Clients, stock_text, wait_for


@contextmanager
def started(folder_or_options, launcher=(), **variables):
    options = (
        folder_or_options if isinstance(folder_or_options, list) else ["--model", folder_or_options, "--name", "tiny"]
    )
    arguments = [*launcher, "-m", "inference", "serve", *options, "--port", "0"]
    with subprocess.Popen(
        [sys.executable, *arguments], stdout=subprocess.PIPE, text=True, env=os.environ | variables
    ) as process:
        try:
            port = next(found[1] for line in process.stdout if (found := re.search(r"http://127.0.0.1:(\d+)/v1", line)))
            yield process, Clients(int(port), "secret")
        finally:
            process.terminate()


def check_stream_finishes_on_sigterm(process, server, length):
    with server.complete(
        "Hi", max_tokens=length, stream=True, stream_options={"include_usage": True}, extra_body={"ignore_eos": True}
    ) as stream:
        next(stream)
        process.send_signal(signal.SIGTERM)
        *_, last = stream
    assert last.usage.completion_tokens == length
    return process.wait(60)


def test_the_key_comes_from_the_environment_and_sigterm_lets_requests_finish(tmp_path):
    with started(running.save(tmp_path, running.decoder(max_position_embeddings=8192)), DS_KI_API_KEY="secret") as (
        process,
        server,
    ):
        assert server.http.get("/v1/models").status_code == 401
        assert check_stream_finishes_on_sigterm(process, server, 5000) == 0


def check_sharded(server, stock):
    with server.chat("Hi", stream=True) as leaving:
        next(leaving), next(leaving)
    prompts = [f"{'shared ' * 3}{at}" for at in range(4)]
    with ThreadPoolExecutor(4) as pool:
        answers = pool.map(lambda at: server.complete(prompts[at], logprobs=at % 2 or None).choices[0].text, range(4))
        assert list(answers) == [stock_text(stock, prompt, 16) for prompt in prompts]
    assert server.complete("Hi", temperature=1).choices
    wait_for(lambda: server.load() == (0, 0))


def serve_on_a_rank(rank, device, folder):
    """Serve on this rank. Rank 0 is its own client, and rank 1 gets SIGTERM early, as it may from a launcher."""
    stock, out = running.decoder(), io.StringIO()

    def drive():
        wait_for(lambda: signal.getsignal(signal.SIGTERM) != signal.SIG_DFL)
        try:
            if not rank:
                wait_for(lambda: "/v1" in out.getvalue())
                check_sharded(Clients(int(re.search(r":(\d+)/v1", out.getvalue())[1])), stock)
        finally:
            os.kill(os.getpid(), signal.SIGTERM)

    with ThreadPoolExecutor(1) as pool, redirect_stdout(out):
        client = pool.submit(drive)
        status = main(["serve", "--model", str(folder), "--name", "tiny", "--port", "0"])
    client.result()
    return status, "rank 0 of 2" in out.getvalue()


@pytest.mark.slow
def test_two_ranks_serve_stocks_text(folder):
    with Launcher(2) as ranks:
        assert ranks.run(serve_on_a_rank, folder, backend="native") == [(0, True), (0, False)]


def under_torchrun(folder):
    set_flags, up = 0x8914, 1
    with socket.socket() as handle:
        fcntl.ioctl(handle, set_flags, struct.pack("16sH22x", b"lo", up))
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1", "--master-port=29500"]
    with started(folder, launcher, GLOO_SOCKET_IFNAME="lo") as (process, server):
        check_sharded(server, transformers.AutoModelForCausalLM.from_pretrained(folder))
        check_stream_finishes_on_sigterm(process, server, 200)


@pytest.mark.slow
def test_torchrun_serves_stocks_text_and_finishes_on_sigterm(folder):
    """The server runs in a network namespace, since torchrun listens on every interface."""
    isolated = ["unshare", "--map-root-user", "--net"]
    if not shutil.which("unshare") or subprocess.run([*isolated, "true"]).returncode:
        pytest.skip("cannot make a network namespace")
    script = f"import sys, {__name__} as test; test.under_torchrun(sys.argv[1])"
    assert subprocess.run([*isolated, sys.executable, "-c", script, folder], timeout=300).returncode == 0


@pytest.mark.parametrize(
    ("options", "warns"), [([], False), (["--host", "0.0.0.0"], True), (["--host", "0.0.0.0", "--api-key", "k"], False)]
)
def test_the_server_warns_if_it_is_exposed_without_a_key(options, warns, folder, monkeypatch, capsys):
    class Unbound(socket.socket):
        def bind(self, address):
            self.address = address

        def getsockname(self):
            return self.address

        def listen(self):
            pass

    monkeypatch.delenv("DS_KI_API_KEY", raising=False)
    monkeypatch.setattr(command.socket, "socket", Unbound)
    monkeypatch.setattr(Server, "run", lambda server: None)
    assert main(["serve", "--model", str(folder), *options]) == 0
    out, err = capsys.readouterr()
    assert ("set --api-key" in err) == warns
    assert f"http://{'0.0.0.0' if options else '127.0.0.1'}:8000/v1" in out


def test_a_port_in_use_and_an_empty_key_are_refused(folder, capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert main(["serve", "--model", str(folder), "--port", str(taken.getsockname()[1])]) == 2
    assert "Address already in use" in capsys.readouterr().err
    assert main(["serve", "--model", str(folder), "--api-key", ""]) == 2
    assert "key is empty" in capsys.readouterr().err
