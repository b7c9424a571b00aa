"""torchrun on simulated machines. Each has its own network, processes, host name and one-page /dev/shm."""

import json
import os
import shutil
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path

import pytest
import torch
import transformers

from inference.distributed import cores

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(os.getuid() != 0 or not shutil.which("ip"), reason="needs root and iproute2"),
]
MODEL, ADDRESSES, TIMEOUT_SECONDS = "openai-community/gpt2", ["192.0.2.1", "192.0.2.2"], 300
# A machine's name is its address, since there is no name server.
_BOOT = 'mount -t tmpfs -o size=4k tmpfs /dev/shm && echo "$0" > /proc/sys/kernel/hostname && exec "$@"'


def ip(*words):
    subprocess.run(["ip", *words], check=True)


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    """Return a checkpoint folder, since the machines cannot reach the hub, and the stock model's tokens."""
    model, folder = transformers.AutoModelForCausalLM.from_pretrained(MODEL), tmp_path_factory.mktemp("model")
    model.save_pretrained(folder)
    return folder, model.generate(torch.arange(1, 9)[None], max_new_tokens=32, eos_token_id=None).tolist()


class Machines:
    def __init__(self, stack, model, folder):
        self._stack, self._model, self._folder, self._processes = stack, model, folder, []
        self.names = [f"fused-{os.getpid()}-{index}" for index in range(2)]
        for name in self.names:
            ip("netns", "add", name)
            stack.callback(ip, "netns", "delete", name)
        ip("-n", self.names[0], "link", "add", "wire", "type", "veth", "peer", "name", "wire", "netns", self.names[1])
        for name, address in zip(self.names, ADDRESSES, strict=True):
            ip("-n", name, "address", "add", f"{address}/30", "dev", "wire")
            ip("-n", name, "link", "set", "wire", "up")
            ip("-n", name, "link", "set", "lo", "up")

    def start(self, nodes, ranks_per_node, until_lost=False, **variables):
        inherited = {name: value for name, value in os.environ.items() if name != "OMP_NUM_THREADS"}
        variables = inherited | {"GLOO_SOCKET_IFNAME": "wire", "HF_HUB_OFFLINE": "1", **variables}
        for index, name in enumerate(self.names[:nodes]):
            command = ["ip", "netns", "exec", name, "unshare", "--pid", "--uts", "--mount-proc", "--kill-child"]
            command += ["sh", "-c", _BOOT, ADDRESSES[index], sys.executable, "-m", "torch.distributed.run"]
            command += [f"--nnodes={nodes}", f"--node-rank={index}", f"--nproc-per-node={ranks_per_node}"]
            command += [f"--master-addr={ADDRESSES[0]}", "--master-port=29500", "-m", "tests.distributed.node"]
            command += [self._model, self._folder, str(until_lost)]
            process = subprocess.Popen(command, env=variables, cwd=Path(__file__).parents[2])
            self._processes.append(process)
            self._stack.callback(process.wait)
            self._stack.callback(process.kill)

    def reports(self, name, ranks):
        paths, deadline = (
            [self._folder / f"{name}-{rank}.json" for rank in range(ranks)],
            time.monotonic() + TIMEOUT_SECONDS,
        )
        while not all(path.exists() for path in paths):
            assert time.monotonic() < deadline, f"Not every rank reported that it {name}"
            assert not any(process.poll() for process in self._processes), "torchrun failed"
            time.sleep(0.1)
        return [json.loads(path.read_text()) for path in paths]


@pytest.fixture
def machines(checkpoint, tmp_path):
    with ExitStack() as stack:
        yield Machines(stack, checkpoint[0], tmp_path)


def test_two_machines_match_stock_and_notice_a_cut_link(machines, checkpoint):
    machines.start(2, 1, until_lost=True, OMP_NUM_THREADS="1", DS_KI_RANK_TIMEOUT="30")
    ran = machines.reports("ran", 2)
    print(f"GPT-2 in fp32 on two machines of one thread: {ran[0]['ms']:.1f} ms a token")
    assert [(report["link"], report["tokens"]) for report in ran] == [("GroupLink", checkpoint[1])] * 2
    ip("-n", machines.names[1], "link", "set", "wire", "down")
    assert all("lost the others" in report["error"] for report in machines.reports("lost", 2))


def test_ranks_on_one_machine_share_memory_without_dev_shm(machines, checkpoint):
    machines.start(1, 2)
    first, second = ran = machines.reports("ran", 2)
    assert [(report["link"], report["tokens"], report["shm"]) for report in ran] == [
        ("SharedLink", checkpoint[1], [])
    ] * 2
    all_cpus = os.sched_getaffinity(0)
    if len(cores._cores(all_cpus)) > 1:
        assert sorted(first["cpus"] + second["cpus"]) == sorted(all_cpus)
