"""No access to a weight handle reads invalid memory or silently loses a write."""

import copy
import pickle
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pytest
import safetensors.torch
import torch

from .. import tiny
from .compare import assert_same, ids

READS = {
    "share_memory_": lambda w: w.share_memory_(),
    "sent to a process": lambda w: pickle.loads(ForkingPickler.dumps(w)),
    "numpy": lambda w: torch.tensor(np.asarray(w)),
    "set_": lambda w: torch.empty(0).set_(w),
    "parameter": lambda w: torch.nn.Parameter(w, requires_grad=False),
    "chunk": lambda w: w.chunk(2)[1],
    "row": lambda w: next(iter(w)),
    "bits": lambda w: w.view(torch.int32),
    "flattened": lambda w: w.t().reshape(-1),
    "cast, then written": lambda w: w.double().add_(1),
    "moved nowhere": lambda w: w.to("cpu"),
    "copy": copy.deepcopy,
}
REFUSED = {
    "dlpack": torch.from_dlpack,
    "numpy's dlpack": np.from_dlpack,
    "capsule": torch.utils.dlpack.to_dlpack,
    "address": lambda w: w.data_ptr(),
    "storage": lambda w: w.untyped_storage(),
    "safetensors": lambda w: safetensors.torch.save({"w": w}),
    "another's data": lambda w: setattr(torch.zeros(w.shape), "data", w.data),
    "numpy write": lambda w: w.numpy().fill(0),
    "array write": lambda w: np.asarray(w).fill(0),
    "apply_": lambda w: w.apply_(abs),
    "split write": lambda w: w.split(2)[0].zero_(),
    "row write": lambda w: next(iter(w)).zero_(),
    "bits write": lambda w: w.view(torch.int32).zero_(),
    "out": lambda w: torch.zeros(w.shape, out=w),
    "foreach": lambda w: torch._foreach_zero_([w]),
    "divide": lambda w: w.__itruediv__(4),
    "swap": lambda w: torch.utils.swap_tensors(w, torch.zeros(w.shape)),
}


@pytest.mark.parametrize("inference_mode", [False, True])
@pytest.mark.parametrize("path", ["layers.0.mlp.up_proj.weight", "norm.weight", "rotary_emb.inv_freq"])
def test_reads_give_the_weight_and_writes_are_refused(path, inference_mode, device, subtests):
    stock, engine = tiny.pair("llama", device)
    owner, _, name = path.rpartition(".")
    handle, real = (getattr(model.model.get_submodule(owner), name) for model in (engine, stock))
    assert (handle.device, handle.is_cpu, handle.is_meta) == (real.device, True, False)
    assert isinstance(handle, torch.nn.Parameter) == isinstance(real, torch.nn.Parameter)
    with torch.inference_mode(inference_mode):
        for way, read in READS.items():
            with subtests.test(way):
                assert torch.equal(read(handle), read(real))
        for way, use in REFUSED.items():
            with (
                subtests.test(way),
                pytest.raises((RuntimeError, ValueError), match=r"init_inference|read-only|Cannot|incompatible"),
            ):
                use(handle)
    tokens = ids(1, 5)
    assert_same(engine.share_memory()(tokens), stock(tokens))
