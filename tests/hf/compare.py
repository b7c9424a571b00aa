import dataclasses
import inspect

import torch
import transformers

from inference.hf import compat

from .. import tiny

FAMILIES = ["gpt2", "llama", "bert"]
DECODERS = ["gpt2", "llama"]
CACHE = "cache" if "cache" in inspect.signature(transformers.GPT2Model.forward).parameters else "past_key_values"


def ids(*shape):
    return torch.randint(3, tiny.VOCABULARY, shape)


def cache_of(output):
    return compat.pop_cache({field.name: getattr(output, field.name) for field in dataclasses.fields(output)})


def assert_same(actual, expected, real=None):
    """Compare tensors, or outputs or tuples of them. The mask `real` selects positions of batch-shaped tensors."""
    if isinstance(expected, dict):
        assert type(actual) is type(expected) and list(actual) == list(expected)
        for name in expected.keys() - set(compat.CACHE_NAMES):
            assert_same(actual[name], expected[name], real)
    elif isinstance(expected, tuple | list):
        for ours, theirs in zip(actual, expected, strict=True):
            assert_same(ours, theirs, real)
    elif isinstance(expected, torch.Tensor):
        assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
        if real is not None and expected.shape[: real.dim()] == real.shape:
            assert actual.isfinite().all()
            actual, expected = actual[real], expected[real]
        torch.testing.assert_close(actual, expected, rtol=1e-4, atol=3e-5)
    else:
        assert type(actual) is type(expected)
