"""LoRA adapters are split over the ranks with the matrices that they update."""

import peft
import pytest

from inference import init_inference
from inference.distributed.ranks import OutOfStep

from .. import tiny
from ..adapters.models import BASE, NEW_TOKENS, adapted
from ..hf.compare import assert_same

REQUEST = tiny.padded([5, 5, 5], "left") | {"adapter_names": ["patterned", BASE, "all"]}


def results(model):
    return model(**REQUEST).logits, model.generate(**REQUEST, **NEW_TOKENS)


def sharded_results(rank, device, folder):
    model = init_inference(tiny.model("llama"), mp_size=2).module
    model = peft.PeftModel.from_pretrained(model, folder / "all", "all")
    model.load_adapter(folder / "patterned", "patterned")
    return results(model)


def test_two_ranks_give_pefts_results(ranks, tmp_path):
    (stock := adapted(tiny.model("llama"))).save_pretrained(tmp_path)
    for found in ranks(2).run(sharded_results, tmp_path):
        assert_same(found, results(stock))


def with_other_weights(rank, device):
    engine = init_inference(adapted(tiny.model("llama")), mp_size=2)
    engine.get_base_model().model.layers[0].mlp.up_proj.lora_B["all"].weight[0, 0] = rank
    with pytest.raises(OutOfStep, match="not given the same input"):
        engine(**REQUEST)
    engine(**REQUEST | {"adapter_names": ["qv", BASE, "qv"]})


def test_ranks_whose_adapters_differ_raise_an_error(ranks):
    ranks(2).run(with_other_weights)
