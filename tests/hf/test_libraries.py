"""Converted models inside other libraries: pipelines, sentence-transformers, Trainer, lm-eval, PEFT, accelerate."""

import copy
import functools

import pytest
import torch
import transformers

from inference import init_inference

from .. import tiny
from .compare import assert_same, ids
from .test_generate import count_stock_loops
from .test_model import assert_refused
from .test_padding import record_skipping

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
        ("feature-extraction", transformers.AutoModel),
        ("text-classification", transformers.AutoModelForSequenceClassification),
        ("token-classification", transformers.AutoModelForTokenClassification),
    ],
)
def test_encoder_pipelines_match_stock(task, head, monkeypatch):
    words = transformers.AutoTokenizer.from_pretrained("google-bert/bert-base-uncased")
    texts, stock = [f"{text} [MASK]." for text in TEXTS], tiny.model("bert", head, vocab_size=len(words))
    pipe, converted = (transformers.pipeline(task, model, tokenizer=words) for model in (stock, copy.deepcopy(stock)))
    engine, passes = init_inference(converted), record_skipping(monkeypatch)
    assert engine.module is converted and "backend=cpu" in repr(engine)
    expected, actual = (run(texts, batch_size=3) for run in (pipe, engine))
    assert passes == [task != "feature-extraction"]
    if task == "feature-extraction":
        assert_same(torch.tensor(actual), torch.tensor(expected))
        return
    if task != "text-classification":
        expected, actual = ([prediction for row in rows for prediction in row] for rows in (expected, actual))
    assert actual == [prediction | {"score": pytest.approx(prediction["score"], rel=1e-4)} for prediction in expected]


def test_a_sentence_transformer_matches_stock_and_skips_unread_padding(monkeypatch):
    from sentence_transformers import SentenceTransformer

    encoder = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", device="cpu")
    expected = encoder.encode(TEXTS, convert_to_tensor=True)
    tokens = encoder(encoder.preprocess(TEXTS))["token_embeddings"]
    inner = copy.deepcopy(encoder)
    setattr(inner[0], next(name for name, _ in inner[0].named_children()), init_inference(inner[0].auto_model))
    engine, passes = init_inference(encoder), record_skipping(monkeypatch)
    for model in encoder, engine, copy.deepcopy(encoder), inner:
        assert_same(model.encode(TEXTS, convert_to_tensor=True), expected)
    assert_same(engine(engine.preprocess(TEXTS))["token_embeddings"], tokens)
    with monkeypatch.context() as patch:
        patch.setattr(encoder[0].auto_model, "forward", functools.partial(encoder[0].auto_model.forward))
        encoder.encode(TEXTS)
    assert passes == [True, True, True, False, False, False]
    assert len(engine) == 3 and engine[0] is encoder[0]


def test_a_cross_encoder_matches_stock_and_skips_padding(tmp_path, monkeypatch):
    from sentence_transformers import CrossEncoder

    words = transformers.AutoTokenizer.from_pretrained("google-bert/bert-base-uncased")
    model = tiny.model("bert", transformers.AutoModelForSequenceClassification, vocab_size=len(words), num_labels=1)
    for part in words, model:
        part.save_pretrained(tmp_path)
    ranker, pairs = CrossEncoder(str(tmp_path), device="cpu"), [(TEXTS[1], text) for text in TEXTS]
    expected = ranker.predict(pairs, convert_to_tensor=True)
    engine, passes = init_inference(ranker), record_skipping(monkeypatch)
    assert_same(engine.predict(pairs, convert_to_tensor=True), expected)
    assert passes == [True]


class Towers(torch.nn.Module):
    def __init__(self, *models):
        super().__init__()
        self.towers, self.out = torch.nn.ModuleList(models), torch.nn.Linear(48, 3)

    def forward(self, tokens):
        return self.out(sum(tower(tokens)[0] for tower in self.towers))


def test_models_inside_a_plain_module_are_converted():
    bert, llama = (tiny.model(family, transformers.AutoModel) for family in ("bert", "llama"))
    t5 = transformers.UMT5Model(transformers.UMT5Config(vocab_size=8, d_model=8, d_ff=8, num_layers=1, num_heads=2))
    assert_refused(Towers(bert, t5), "'umt5' family")
    assert_refused(Towers(), "Only transformers models have a fused path")
    towers, tokens = Towers(bert, llama, bert), ids(2, 5)
    expected = towers(tokens)
    engine = init_inference(towers, dtype="fp16")
    assert len(engine._runners) == 2 and engine(tokens).dtype == torch.float16
    assert tiny.relative_error(engine(tokens), expected) < 0.01


@pytest.mark.parametrize("task", ["SequenceClassification", "QuestionAnswering"])
def test_trainer_finds_the_labels(task, tmp_path):
    labels = {"labels": 1} if task == "SequenceClassification" else {"start_positions": 1, "end_positions": 2}
    data = [{"input_ids": row, "unused": 0, **labels} for row in ids(3, 5)]
    arguments = transformers.TrainingArguments(tmp_path, use_cpu=True, report_to=[], disable_tqdm=True)
    expected, actual = (
        transformers.Trainer(model, arguments, compute_metrics=lambda found: {"seen": 1}).predict(data).metrics
        for model in tiny.pair("bert", task=getattr(transformers, f"AutoModelFor{task}"))
    )
    assert (actual["test_loss"], actual["test_seen"]) == (pytest.approx(expected["test_loss"], rel=1e-4), 1)


def test_lm_eval_matches_stock_and_takes_our_loop(tokenizer, monkeypatch):
    from lm_eval.api.instance import Instance
    from lm_eval.models.huggingface import HFLM

    def ask(model, kind, arguments):
        harness = HFLM(model, tokenizer=tokenizer, batch_size=2, max_length=64)
        return getattr(harness, kind)([Instance(kind, {}, argument, i) for i, argument in enumerate(arguments)])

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


@pytest.mark.parametrize("converted_first", [True, False])
@pytest.mark.parametrize("kind", ["PromptTuningConfig", "PrefixTuningConfig"])
def test_peft_prompts_steer_generate(kind, converted_first, device):
    import peft

    def adapted(model):
        torch.manual_seed(0)
        return peft.get_peft_model(model, getattr(peft, kind)(task_type="CAUSAL_LM", num_virtual_tokens=4)).eval()

    request = tiny.padded([6], "left") | {"max_new_tokens": 6}
    stock, model = adapted(tiny.model("llama")), tiny.model("llama")
    ours = adapted(init_inference(model).module) if converted_first else init_inference(adapted(model))
    expected, plain = (generator.generate(**request) for generator in (stock, tiny.model("llama")))
    assert not torch.equal(expected, plain)
    assert torch.equal(ours.generate(**request), expected)
    assert torch.equal(model.generate(**request), plain)


def test_accelerate_hooks_are_refused_until_removed():
    from accelerate import hooks

    stock, tokens = tiny.model("llama"), ids(1, 5)
    model = copy.deepcopy(stock)
    hooks.attach_align_device_hook(model, execution_device=torch.device("cpu"))
    assert_refused(model, "accelerate")
    hooks.remove_hook_from_submodules(model)
    assert_same(init_inference(model)(tokens), stock(tokens))
