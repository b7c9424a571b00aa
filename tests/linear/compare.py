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
    """A copy of it."""
    with pytest.warns(UserWarning, match=announcement) as said:
        engine = init_inference(copy.deepcopy(stock), **settings)
    assert sum("stock forward" in str(each.message) for each in said) == 1
    return engine


def packed_names(engine):
    return {name for name, each in engine.module.named_parameters() if isinstance(each, PackedParameter)}


def record_unpacking(monkeypatch):
    """The shapes of the matrices that are unpacked from here on. Each is a product that missed our kernels."""
    shapes, read = [], Values.read

    def recording(self):
        if (values := read(self)).dim() > 1 and min(values.shape) > 1:
            shapes.append(tuple(values.shape))
        return values

    monkeypatch.setattr(Values, "read", recording)
    return shapes
