import copy

import pytest
import torch
import transformers

from inference import init_inference
from inference.hf.patching.parameter import PackedParameter, Values

from . import shrink

TOKENS = torch.randint(3, 100, (2, 7), generator=torch.Generator().manual_seed(0))
NEW_TOKENS = {"max_new_tokens": 4, "min_new_tokens": 4, "do_sample": False}


def model(kind, task=transformers.AutoModelForCausalLM, **options):
    return shrink.model(kind, task, **options)


def converted(stock, announcement=r"with \d+ packed linear layers", **settings):
    """Convert a copy of the model, and assert that one warning announces the linear tier."""
    with pytest.warns(UserWarning, match=announcement) as warned:
        engine = init_inference(copy.deepcopy(stock), **settings)
    assert sum("stock forward" in str(warning.message) for warning in warned) == 1
    return engine


def packed_names(engine):
    return {name for name, parameter in engine.module.named_parameters() if isinstance(parameter, PackedParameter)}


def record_unpacking(monkeypatch):
    """Return a list that records the shape of each matrix unpacked from now on.

    Each is a product that missed our kernels.
    """
    shapes, read = [], Values.read

    def recording(self):
        if (values := read(self)).dim() > 1 and min(values.shape) > 1:
            shapes.append(tuple(values.shape))
        return values

    monkeypatch.setattr(Values, "read", recording)
    return shapes
