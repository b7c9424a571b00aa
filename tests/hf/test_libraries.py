"""The libraries that people hand a model to."""

import copy

import pytest
import torch
import transformers

from inference import init_inference

from .. import tiny
from .compare import assert_same, ids
from .test_generate import count_stock_loops
from .test_model import assert_refused

TEXTS = ["The capital of France is", "Once", "Water boils at one hundred degrees, and ice melts at"]


@pytest.fixture(scope="module")
def tokenizer():
    return transformers.AutoTokenizer.from_pretrained("openai-community/gpt2", pad_token="<|endoftext|>")


def small_gpt2():
    return tiny.pair("gpt2", vocab_size=50257, pad_token_id=50256, eos_token_id=50256, bos_token_id=50256)


def test_generation_pipeline_takes_our_loop(tokenizer, monkeypatch):
    stock, engine = small_gpt2()
    pipes = [transformers.pipeline("text-generation", m, tokenizer=tokenizer) for m in (stock, engine, engine.module)]
    pipes.append(transformers.pipeline("text-generation", copy.deepcopy(stock), tokenizer=tokenizer))
    pipes[-1].model = init_inference(pipes[-1].model)
    calls = count_stock_loops(monkeypatch)
    greedy = {"do_sample": False, "max_new_tokens": 6}
    text = pipes[0](TEXTS[0], **greedy, return_full_text=False)[0]["generated_text"]
    stop = {"stop_strings": [text[:3]], "tokenizer": tokenizer}
    expected = [pipes[0](TEXTS, **greedy, batch_size=2), pipes[0](TEXTS[0], **greedy, **stop)]
    assert len(expected[1][0]["generated_text"]) < len(TEXTS[0] + text)
    for pipe in pipes[1:]:
        assert pipe(TEXTS, **greedy, batch_size=2) == expected[0]
        assert pipe(TEXTS[0], max_new_tokens=4)[0]["generated_text"].startswith(TEXTS[0])  # It samples by default.
    assert pipes[-1](TEXTS[0], **greedy, **stop) == expected[1]
    assert not calls


@pytest.mark.parametrize(
    ("task", "head"),
    [
        ("fill-mask", transformers.AutoModelForMaskedLM),
        ("text-classification", transformers.AutoModelForSequenceClassification),
        ("token-classification", transformers.AutoModelForTokenClassification),
    ],
)
def test_encoder_pipelines(task, head):
    words = transformers.AutoTokenizer.from_pretrained("google-bert/bert-base-uncased")
    texts = [f"{text} [MASK]." for text in TEXTS]
    expected, actual = (
        transformers.pipeline(task, model, tokenizer=words)(texts, batch_size=3)
        for model in tiny.pair("bert", task=head, vocab_size=len(words))
    )
    if task != "text-classification":
        expected, actual = ([each for row in rows for each in row] for rows in (expected, actual))
    assert actual == [each | {"score": pytest.approx(each["score"], rel=1e-4)} for each in expected]


def test_sentence_transformers():
    from sentence_transformers import SentenceTransformer

    encoder = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", device="cpu")
    expected = encoder.encode(TEXTS, convert_to_tensor=True)
    engine = init_inference(encoder[0].auto_model)
    for assign in False, True:
        if assign:
            setattr(encoder[0], next(name for name, each in encoder[0].named_children()), engine)
        engine.destroy()
        assert_same(encoder.encode(TEXTS, convert_to_tensor=True), expected)
        assert engine._runner._programs


def test_lm_eval(tokenizer, monkeypatch):
    from lm_eval.api.instance import Instance
    from lm_eval.models.huggingface import HFLM

    def ask(model, kind, arguments):
        harness = HFLM(model, tokenizer=tokenizer, batch_size=2, max_length=64)
        return getattr(harness, kind)([Instance(kind, {}, each, i) for i, each in enumerate(arguments)])

    stock, engine = small_gpt2()
    pairs = [(text, " Paris today") for text in TEXTS]
    prompts = [(text, {"until": ["."], "max_gen_toks": 5}) for text in TEXTS]
    scores, texts = ask(stock, "loglikelihood", pairs), ask(stock, "generate_until", prompts)
    calls = count_stock_loops(monkeypatch)
    for model in engine, engine.module:
        assert ask(model, "loglikelihood", pairs) == [(pytest.approx(score, rel=1e-5), top) for score, top in scores]
        calls.clear()
        assert ask(model, "generate_until", prompts) == texts
        assert not calls


def test_peft_is_refused_until_merged():
    import peft

    config = peft.LoraConfig(target_modules=["q_proj", "down_proj"], init_lora_weights=False)
    adapted, tokens = peft.get_peft_model(tiny.model("llama"), config).eval().requires_grad_(False), ids(1, 5)
    expected = adapted(tokens).logits
    assert_refused(adapted, "merge_and_unload")
    assert_refused(adapted.get_base_model(), "merge_and_unload")
    assert_same(init_inference(adapted.merge_and_unload())(tokens).logits, expected)


def test_accelerate_hooks_are_refused_until_removed():
    from accelerate import hooks

    stock, tokens = tiny.model("llama"), ids(1, 5)
    model = copy.deepcopy(stock)
    hooks.attach_align_device_hook(model, execution_device=torch.device("cpu"))
    assert_refused(model, "accelerate")
    hooks.remove_hook_from_submodules(model)
    assert_same(init_inference(model)(tokens), stock(tokens))
