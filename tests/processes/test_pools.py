"""Converted models in real worker processes. The examples come from docs/processes.md."""

import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
import torch
from huggingface_hub import constants

from inference import env, init_inference

from .. import tiny
from .test_pickling import NEW_TOKENS, TOKENS

ROOT = Path(__file__).parents[2]
PAGE = (ROOT / "docs" / "processes.md").read_text(encoding="utf-8")
POOL, DATASETS, RAY = re.findall(r"^```python\n(.*?)^```", PAGE, re.MULTILINE | re.DOTALL)
MINILM = "sentence-transformers/all-MiniLM-L6-v2"


def run(script, folder, *before, **variables):
    """Run the script in a new process, and return the last line that it printed."""
    (folder / "script.py").write_text(script)
    environment = os.environ | {"PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1", **variables}
    command = [*before, sys.executable, "script.py"]
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "cannot fuse" not in done.stderr and "couldn't be hashed" not in done.stderr
    return done.stdout.splitlines()[-1]


def test_datasets_workers_generate():
    from datasets import Dataset

    def continued(row, model):
        tokens = model.generate(torch.tensor([row["ids"]]), **NEW_TOKENS)[0]
        return {"tokens": tokens, "process": os.getpid(), "coverage": model.coverage}

    engine = init_inference(tiny.model("llama"), dtype="int8")
    rows = Dataset.from_dict({"ids": TOKENS.tolist()}).map(continued, fn_kwargs={"model": engine}, num_proc=2)[:]
    assert rows["tokens"] == engine.generate(TOKENS, **NEW_TOKENS).tolist()
    assert rows["coverage"] == ["fused"] * 2 and os.getpid() not in rows["process"]


@pytest.mark.slow
def test_a_sentence_transformers_pool_matches_one_process(tmp_path):
    check = """
    import torch
    alone = encoder.encode(["Bread is good.", "So is soup."] * 100)
    torch.testing.assert_close(embeddings, alone, rtol=0, atol=1e-6)  # Its pooling sums over other padding.
    print(embeddings.shape)
"""
    assert run(POOL + check, tmp_path) == "(200, 384)"


@pytest.mark.slow
def test_a_cross_encoder_pool_works_under_a_low_file_limit(tmp_path):
    script = """
import resource
from sentence_transformers import CrossEncoder
from inference import init_inference

if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_NOFILE, (48, 48))  # The model has over 100 weights.
    ranker = CrossEncoder("cross-encoder/ms-marco-MiniLM-L6-v2", device="cpu")
    init_inference(ranker, dtype="int8")
    pairs = [("What is bread?", "Bread is food."), ("What is bread?", "It rains.")]
    before = ranker.predict(pairs).tolist()
    print(ranker.predict(pairs, device=["cpu"], chunk_size=2).tolist() == before == ranker.predict(pairs).tolist())
"""
    assert run(script, tmp_path) == "True"


@pytest.mark.slow
def test_a_second_run_of_datasets_has_the_same_fingerprint(tmp_path):
    check = """
assert reviews["label"][:] == ["POSITIVE", "NEGATIVE"] * 100
print(reviews._fingerprint)
"""
    assert run(DATASETS + check, tmp_path, PYTHONHASHSEED="1") == run(DATASETS + check, tmp_path, PYTHONHASHSEED="2")


@pytest.mark.slow
def test_a_process_with_no_compiler_runs_a_pickle_on_the_fallback(tmp_path):
    engine = init_inference(tiny.model("llama"))
    torch.save((engine, TOKENS), tmp_path / "sent")
    script = f"""
import json, torch
engine, tokens = torch.load("sent", weights_only=False)
print(json.dumps([engine.backend, engine.generate(tokens, **{NEW_TOKENS}).tolist()]))
"""
    printed = run(script, tmp_path, DS_KI_FALLBACK="True", DS_KI_CACHE_DIR=str(tmp_path / "cache"), CXX="/bin/false")
    assert json.loads(printed) == ["torch", engine.generate(TOKENS, **NEW_TOKENS).tolist()]


_BEFORE_RAY = """
import os, ray
ray.init("local", num_cpus=3, include_dashboard=False, object_store_memory=400 << 20, _temp_dir=os.environ["HOME"])
"""
_AFTER_RAY = """
import numpy as np, pyarrow.parquet, torch

rows = pyarrow.parquet.read_table("embeddings").sort_by("id").to_pydict()
expected = encoder.encode(rows["text"])
torch.testing.assert_close(np.array(rows["embedding"], np.float32), expected, rtol=0, atol=1e-6)

clone = ray.get(ray.put(encoder))
spans = [line.split()[0].split("-") for line in open("/proc/self/maps") if "plasma" in line]
addresses = [matrix.data.data_ptr() for matrix in clone._runner.model.store.matrices.values()]
assert all(any(int(start, 16) <= address < int(end, 16) for start, end in spans) for address in addresses)
ray.shutdown()
assert np.array_equal(clone.encode(rows["text"][:8]), encoder.encode(rows["text"][:8]))
print(rows["id"] == list(range(3000)))
"""


@pytest.mark.slow
def test_ray_data_workers_match_one_process_and_share_the_weights(tmp_path):
    """Ray runs in a network namespace that has only loopback."""
    import pyarrow.parquet
    from sentence_transformers import SentenceTransformer

    pytest.importorskip("ray")
    isolated = ["unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "-"]
    if not shutil.which("unshare") or subprocess.run([*isolated, "true"]).returncode:
        pytest.skip("needs a network namespace, and iproute2")
    SentenceTransformer(MINILM)  # Into the cache.
    (tmp_path / "texts").mkdir()
    for start in range(0, 3000, 1000):
        ids = range(start, start + 1000)
        table = pyarrow.table({"id": ids, "text": [f"Row {row} is{' very' * (row % 7)} short." for row in ids]})
        pyarrow.parquet.write_table(table, tmp_path / "texts" / f"{start}.parquet")
    with tempfile.TemporaryDirectory() as home:  # A socket's path must be short.
        # Without this file Ray asks the clouds' metadata servers where it is, even if it reports no usage.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        quiet = {"HOME": home, "RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}  # Loopback.
        caches = {"DS_KI_CACHE_DIR": str(env.read().cache_dir), "HF_HUB_CACHE": constants.HF_HUB_CACHE}
        assert run(_BEFORE_RAY + RAY + _AFTER_RAY, tmp_path, *isolated, **quiet, **caches, HF_HUB_OFFLINE="1") == "True"
