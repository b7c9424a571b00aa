"""Tiny models with LoRA adapters whose weights are large enough to change every token."""

import copy
from contextlib import contextmanager
from unittest import mock

import peft
import torch

from inference import init_inference
from inference.engine.batch import ScheduledBatch

from .. import tiny

BASE = "__base__"
NEW_TOKENS = {"max_new_tokens": 6, "min_new_tokens": 6, "do_sample": False}
CONFIGS = {
    "all": {"target_modules": "all-linear", "r": 4, "lora_alpha": 4},
    "qv": {"target_modules": ["q_proj", "v_proj"], "r": 8, "lora_alpha": 3, "use_rslora": True, "lora_dropout": 0.5},
    "patterned": {
        "target_modules": ["k_proj", "up_proj", "gate_proj", "down_proj"],
        "r": 3,
        "rank_pattern": {"up_proj": 20, "layers.1.self_attn.k_proj": 1},
        "alpha_pattern": {"down_proj": 1},
    },
}


def lora(**options):
    return peft.LoraConfig(init_lora_weights=False, **copy.deepcopy(options))


def adapted(model, configs=CONFIGS, **common):
    """Attach these adapters, with the same weights at every call. The first is active."""
    torch.manual_seed(0)
    (first, options), *others = configs.items()
    wrapped = peft.get_peft_model(model, lora(**options | common), first)
    for name, options in others:
        wrapped.add_adapter(name, lora(**options | common))
    return wrapped.eval().requires_grad_(False)


def pair(model=None, configs=CONFIGS, device="cpu", settings=None, **common):
    """Return an unmodified PEFT model, by default a Llama, and an engine made from a copy of it."""
    if model is None:
        model, common = tiny.model("llama"), common | {"task_type": "CAUSAL_LM"}
    stock = adapted(model, configs, **common).to(device)
    return stock, init_inference(copy.deepcopy(stock), allow_linear=False, **settings or {})


@contextmanager
def recorded_steps():
    """Give a list that receives each of the scheduler's steps."""
    steps, run = [], ScheduledBatch.run
    with mock.patch.object(ScheduledBatch, "run", lambda step, *args: (steps.append(step), run(step, *args))):
        yield steps


def adapters_in(step):
    return {sequence.prompt.adapter for sequence in step.requests}


def check_generate(engine, stock, **request):
    """Assert that our scheduler gives PEFT's tokens, and return its steps."""
    with recorded_steps() as steps:
        tokens = engine.generate(**NEW_TOKENS | request)
    assert steps and tokens.tolist() == stock.generate(**NEW_TOKENS | request).tolist()
    return steps
