"""Calls with LoRA adapters give what PEFT gives, and stay on the fused path."""

import copy
import pickle

import peft
import pytest
import torch
import transformers

from inference import init_inference
from inference.engine.draft_costs import DraftCosts
from inference.engine.shared_passes import PassQueue

from .. import tiny
from ..families.backends import TOLERANCE, on_main_backends
from ..hf.compare import assert_same
from .models import BASE, CONFIGS, NEW_TOKENS, adapted, adapters_in, check_generate, lora, pair

NAMES = ["qv", BASE, "all", "patterned", "qv"]
BATCH = tiny.padded([4, 9, 2, 7, 9], "left")
REAL = BATCH["attention_mask"].bool()


@on_main_backends
def test_each_row_of_a_step_has_its_own_adapter(device):
    (stock, engine), batch = pair(device=device), {name: value.to(device) for name, value in BATCH.items()}
    assert engine.coverage == "fused"
    assert_same(engine(**batch, adapter_names=NAMES).logits, stock(**batch, adapter_names=NAMES).logits, REAL)
    steps = check_generate(engine, stock, **batch, adapter_names=NAMES)
    assert len(adapters_in(steps[-1])) == 4 and None in adapters_in(steps[-1])


@pytest.mark.parametrize("dtype", ["bf16", "fp16", "int8", "int4"])
def test_every_weight_format_takes_adapters(dtype):
    """The oracle has the packed weights' own values, so that only the rounding of activations is left."""
    engine = init_inference(base := tiny.model("llama"), dtype=dtype)
    (unpacked := tiny.model("llama")).load_state_dict(base.state_dict())
    stock, ours = adapted(unpacked), adapted(engine.module)
    expected, logits = (model(**BATCH, adapter_names=NAMES).logits[REAL] for model in (stock, ours))
    assert tiny.relative_error(logits, expected) < TOLERANCE["int8" if dtype == "int4" else dtype]
    assert tiny.relative_error(stock(**BATCH, adapter_names=[BASE] * 5).logits[REAL], expected) > 0.3


def test_a_row_has_the_same_bits_alone_and_among_other_adapters():
    _, engine = pair(settings={"dtype": "int8", "prefix_cache_mb": 0})
    options = NEW_TOKENS | {"output_logits": True, "return_dict_in_generate": True}
    together = torch.stack(engine.generate(**BATCH, adapter_names=NAMES, **options).logits)
    for row, name in enumerate(NAMES):
        alone = engine.generate(input_ids=BATCH["input_ids"][row, REAL[row]][None], adapter_names=[name], **options)
        assert torch.equal(torch.stack(alone.logits)[:, 0], together[:, row])


def test_equal_prompts_under_different_adapters_stay_apart():
    stock, engine = pair()
    check_generate(engine, stock, input_ids=BATCH["input_ids"][1].repeat(3, 1), adapter_names=["qv", "all", BASE])


def test_beams_and_returned_sequences_follow_their_row():
    stock, engine = pair()
    check_generate(engine, stock, **BATCH, adapter_names=NAMES, num_beams=3, num_return_sequences=2)
    sampled = engine.generate(
        **BATCH, adapter_names=NAMES, **NEW_TOKENS | {"do_sample": True, "top_k": 1}, num_return_sequences=2
    )
    assert_same(sampled, stock.generate(**BATCH, adapter_names=NAMES, **NEW_TOKENS).repeat_interleave(2, 0))


def test_drafts_are_checked_under_the_adapter():
    (stock, engine), ids = pair(), torch.tensor([[5, 6, 7, 8] * 4])
    expected = stock.generate(input_ids=ids, adapter_names=["qv"], max_new_tokens=20)
    assistant, engine._runner.draft_costs = init_inference(tiny.model("llama")).module, DraftCosts(0.01)
    engine._runner.draft_costs.pass_cost = lambda rows: 0.01
    for drafts in {"prompt_lookup_num_tokens": 3}, {"assistant_model": assistant}:
        assert_same(engine.generate(input_ids=ids, adapter_names=["qv"], max_new_tokens=20, **drafts), expected)


def test_generate_batch_takes_a_name_for_each_prompt():
    stock, engine = pair()
    prompts = [ids[real].tolist() for ids, real in zip(BATCH["input_ids"], REAL, strict=True)]
    outputs = engine.generate_batch(prompts, adapter_names=NAMES, **NEW_TOKENS).values()
    expected = stock.generate(**BATCH, adapter_names=NAMES, **NEW_TOKENS)[:, -6:]
    assert [output.generated_tokens for output in outputs] == expected.tolist()


def test_a_cache_chunks_and_attention_weights_follow_the_adapters():
    stock, engine = pair()
    engine._runner.chunk_size, ids = 4, BATCH["input_ids"].clamp(min=3)
    for options in {}, {"output_attentions": True, "output_hidden_states": True}, {"use_cache": False}:
        assert_same(*(model(ids, adapter_names=NAMES, **options) for model in (engine, stock)))
    request = {"input_ids": ids, "adapter_names": NAMES, "return_dict_in_generate": True} | NEW_TOKENS
    first = [model.generate(**request) for model in (engine, stock)]
    ours, theirs = (
        model(output.sequences[:, -1:], past_key_values=output.past_key_values, adapter_names=NAMES).logits
        for model, output in zip((engine, stock), first, strict=True)
    )
    assert_same(ours, theirs)


def test_several_active_adapters_add_up():
    stock, engine = pair()
    for model in stock, engine:
        model.base_model.set_adapter(["qv", "all"])
    check_generate(engine, stock, **BATCH)


def test_forwards_that_share_a_pass_keep_their_adapters(monkeypatch):
    (stock, engine), passes = pair(tiny.model("llama", transformers.AutoModel)), []
    calls = [{"input_ids": BATCH["input_ids"][1:3], "adapter_names": names} for names in (NAMES[:2], NAMES[2:4])]
    calls.insert(1, {"input_ids": BATCH["input_ids"][4:], "adapter_names": [BASE]})
    monkeypatch.setattr(PassQueue, "run", lambda queue, request, *_: passes.append(request))
    for call in calls:
        engine(**call, use_cache=False)
    engine._runner._run_together(passes)
    assert_same([queued.result for queued in passes], [stock(**call).last_hidden_state for call in calls])


def test_a_classifier_takes_each_adapter_with_its_own_head():
    configs = {"all": CONFIGS["all"], "qv": {"target_modules": ["query", "value"]}}
    stock = adapted(tiny.model("bert", transformers.AutoModelForSequenceClassification), configs, task_type="SEQ_CLS")
    stock.classifier.modules_to_save["qv"].weight.mul_(-2)
    engine, batch = init_inference(copy.deepcopy(stock), allow_linear=False), tiny.padded([4, 9, 2], "right")
    for names in None, ["qv", BASE, "all"]:
        assert_same(*(model(**batch, adapter_names=names).logits for model in (engine, stock)))


@pytest.mark.parametrize(
    ("names", "error", "message"),
    [
        (["qv"] * 4, ValueError, "4 names, but the input has 5 rows"),
        (["qv"] * 4 + ["other"], ValueError, "'other', but the model has no LoRA adapter"),
        ("qv", TypeError, "must be a list"),
    ],
)
def test_wrong_names_are_refused_and_leave_no_trace(names, error, message):
    stock, engine = pair()
    for call in engine, engine.generate, engine.get_base_model():
        with pytest.raises(error, match=message):
            call(**BATCH, adapter_names=names)
    check_generate(engine, stock, **BATCH)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda engine: pickle.loads(pickle.dumps(engine))])
def test_a_copy_has_adapters_of_its_own(clone):
    stock, engine = pair()
    engine(**BATCH, adapter_names=NAMES)
    other = clone(engine)
    engine.delete_adapter("qv")
    check_generate(other, stock, **BATCH, adapter_names=NAMES)
    with pytest.raises(ValueError, match="no LoRA adapter"):
        engine(**BATCH, adapter_names=NAMES)


UNFUSED = {
    "DoraLinearVariant": {"target_modules": ["q_proj"], "use_dora": True},
    "lora_bias=True": {"target_modules": ["q_proj"], "lora_bias": True},
}


@pytest.mark.filterwarnings("ignore:.*has no bias")
@pytest.mark.parametrize("kind", UNFUSED)
def test_a_variant_of_lora_takes_the_stock_forward_and_the_others_stay_fused(kind):
    stock, engine = pair()
    for model in stock, engine:
        torch.manual_seed(1)
        model.add_adapter("variant", lora(**UNFUSED[kind]))
        model.set_adapter("variant", inference_mode=True)
    assert engine.coverage == "linear" and kind in repr(engine)
    with pytest.warns(UserWarning, match=f"{kind}.*stock forward"):
        assert_same(*(model.generate(**BATCH, **NEW_TOKENS) for model in (engine, stock)))
    check_generate(engine, stock, **BATCH, adapter_names=NAMES)


@pytest.mark.filterwarnings("ignore:.*tie_word_embeddings")
def test_an_adapter_on_the_lm_head_keeps_the_blocks_fused():
    stock, engine = pair(configs=CONFIGS | {"head": {"target_modules": ["lm_head", "o_proj"]}})
    request = BATCH | NEW_TOKENS | {"adapter_names": ["head", *NAMES[1:]]}
    assert_same(engine.generate(**request), stock.generate(**request))
    check_generate(engine, stock, **BATCH, adapter_names=NAMES)


def test_the_stock_forward_gets_the_names_too():
    (stock, engine), seen = pair(), []
    engine.get_base_model().model.layers[0].mlp.up_proj.lora_B["all"].register_forward_hook(lambda *_: seen.append(1))
    with pytest.warns(UserWarning, match="a hook.*stock forward"):
        assert_same(*(model(**BATCH, adapter_names=NAMES).logits for model in (engine, stock)), REAL)
    assert seen


def test_a_trainable_adapter_gets_its_gradient():
    stock, engine = pair()
    for model in stock, engine:
        model.set_adapter("qv")
    with torch.no_grad():
        assert_same(engine(**BATCH).logits, stock(**BATCH).logits, REAL)
    with pytest.warns(UserWarning, match="a gradient through the adapter 'qv'"):
        for model in stock, engine:
            model(**BATCH).logits[REAL].square().mean().backward()
    assert_same(*([weight.grad for weight in model.parameters() if weight.requires_grad] for model in (engine, stock)))


def test_a_peft_model_that_init_inference_never_saw_stays_right():
    stock = adapted(tiny.model("llama"))
    ours = copy.deepcopy(stock)
    init_inference(ours.get_base_model())
    assert_same(ours(**BATCH).logits, stock(**BATCH).logits, REAL)
    with pytest.warns(UserWarning, match="a hook.*stock forward"):
        assert_same(*(model(**BATCH, adapter_names=NAMES).logits for model in (ours, stock)), REAL)
    assert isinstance(ours, peft.PeftModel)
