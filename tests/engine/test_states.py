"""Specs that no family has yet: layers that share KV, and layers of any sublayers."""

import copy
from dataclasses import replace

import pytest
import torch
import transformers

from inference import InferenceConfig, families
from inference.batching.packing import Inputs, pack_batch
from inference.cache.dense import KVCache
from inference.distributed.ranks import Ranks
from inference.engine.runner import Runner
from inference.hf.conversion.source import family_entries, model_spec, read_model
from inference.layers.transformer import Transformer
from inference.spec import Ref
from inference.weights.precision import Precision
from inference.weights.store import pack

from .. import tiny
from ..ops.steps import target
from .running import run_alone
from .test_cache_manager import text


def runner_for(stock, layers, device):
    family = families.describe(stock.base_model)
    family = replace(family, stack=replace(family.stack, layers=layers(family.stack.layers)))
    entries, precision = family_entries(stock, family), Precision.resolve(None, torch.float32, device)
    store = pack(entries, read_model(stock, entries), precision, Ranks(), target(device))
    runner = Runner(Transformer(model_spec(stock, family), store, target(device)), InferenceConfig())
    runner.chunk_size = 64
    return runner


def check(runner, reference, length=150):
    """Compare generation, with and without a reused prefix, and a forward, with and without a cache."""
    for _ in range(2):
        tokens, logits = run_alone(runner, text(length), 5, return_logits=True)
        ids = torch.tensor([tokens])
        expected = reference(ids, use_cache=False).logits[0]
        assert tiny.relative_error(torch.stack(logits).cpu(), expected[length - 1 : -1]) < 1e-5
    for cache in None, KVCache.empty(len(runner.model.states.kv)):
        hidden = runner.forward(pack_batch(Inputs(1, len(tokens), ids), runner.device), cache)
        assert tiny.relative_error(runner.logits(hidden)[0].cpu(), expected) < 1e-5


def sharing(layer, source):
    attention = replace(layer[0].op, qkv=Ref(layer[0].op.qkv.paths[:1]), kv_source=source)
    return replace(layer[0], op=attention), *layer[1:]


def test_layers_share_the_kv_of_a_windowed_and_of_a_full_layer(device):
    kinds = ["sliding_attention", "full_attention", "full_attention", "sliding_attention", "full_attention"]
    options = {"use_sliding_window": True, "sliding_window": 20, "layer_types": kinds, "num_hidden_layers": 5}
    stock, sources = tiny.model("qwen3", max_position_embeddings=256, **options), {3: 0, 4: 1}

    def shared_layers(layers):
        return tuple(sharing(layer, sources[at]) if at in sources else layer for at, layer in enumerate(layers))

    reference, outputs = copy.deepcopy(stock), {}
    for reader, source in sources.items():
        for name in "k_norm", "v_proj":
            ours, theirs = (getattr(reference.model.layers[at].self_attn, name) for at in (reader, source))
            theirs.register_forward_hook(lambda module, args, output: outputs.update({module: output}))
            ours.register_forward_hook(lambda module, args, output, theirs=theirs: outputs[theirs])
    runner = runner_for(stock, shared_layers, device)
    assert len(runner.model.states.kv) == 3
    check(runner, reference)


def test_a_layer_may_hold_any_sublayers_in_any_number(device):
    stock = tiny.model("lfm2", num_hidden_layers=4, layer_types=["conv", "full_attention"] * 2)

    def regrouped(layers):
        sublayers = [sublayer for layer in layers for sublayer in layer]
        return (sublayers[0],), tuple(sublayers[1:7]), (sublayers[7],)

    check(runner_for(stock, regrouped, device), stock)


def test_a_model_may_have_no_attention(device):
    stock = tiny.model("lfm2", layer_types=["conv", "conv"])
    check(runner_for(stock, lambda layers: layers, device), stock)


@pytest.mark.parametrize(
    ("reader", "source", "cause"), [(0, 1, "must be earlier"), (1, 0, "a wider window")], ids=["later", "narrower"]
)
def test_kv_that_cannot_be_shared_is_refused(reader, source, cause):
    stack = families.describe(tiny.model("gemma2", transformers.AutoModel)).stack
    with pytest.raises(ValueError, match=cause):
        replace(
            stack,
            layers=tuple(sharing(layer, source) if at == reader else layer for at, layer in enumerate(stack.layers)),
        )
