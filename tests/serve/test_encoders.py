"""Embeddings, reranking and classification, against sentence-transformers and transformers' pipeline."""

import json
import pickle
import random
import string
import threading
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
import tokenizers
import torch
import transformers
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.cross_encoder.modules import LogitScore
from sentence_transformers.sentence_transformer.modules import Dense, Normalize, Pooling, Transformer

from inference import families, from_pretrained
from inference.cli import main
from inference.hf.checkpoint import Checkpoint
from inference.hf.encoders import models
from inference.serve import encoder_routes, encoders
from inference.serve.json_chunks import json_chunks
from inference.serve.worker import Listeners

from .. import tiny
from . import running
from .running import serving

TEXTS = ["Bread is good.", "a", "So is soup, and so are many other things 😀"]
PROMPTS = {"prompts": {"query": "Q: ", "passage": "Text: "}, "default_prompt_name": "query"}
CLASSIFIER = transformers.AutoModelForSequenceClassification
PAIR_TEMPLATE = "{% for m in messages %}{{ m.role[0] }}:{{ m.content }};{% endfor %}"


def save(folder, task=transformers.AutoModel, family="bert", chat_template=None, **options):
    """Save a tiny model with a tokenizer that, like BERT's, puts special tokens around every text."""
    tiny.model(family, task, vocab_size=running.VOCABULARY, **options).save_pretrained(folder)
    tokenizer = running.tokenizer(chat_template)
    tokenizer.backend_tokenizer.post_processor = tokenizers.processors.BertProcessing(("</s>", 2), ("<s>", 1))
    tokenizer.save_pretrained(folder)
    return folder


def embedder(folder, pooling, *later_modules, body=None, **settings):
    transformer = Transformer(str(save(folder / "body", **body or {})), max_seq_length=60)
    model = SentenceTransformer(modules=[transformer, pooling, *later_modules], **settings)
    model.save(str(folder / "whole"), create_model_card=False)
    return folder / "whole"


@pytest.fixture(scope="module")
def elaborate(tmp_path_factory):
    """Return an embedder with a Dense module, prompts that the pooling leaves out, and truncated vectors."""
    pooling = Pooling(48, ("mean", "max"), include_prompt=False)
    return embedder(tmp_path_factory.mktemp("elaborate"), pooling, Dense(96, 24), truncate_dim=16, **PROMPTS)


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def pack(folder, out):
    assert main(["pack", "--model", str(folder), "--out", str(out)]) == 0
    return out


def embed(server, texts, **fields):
    data = server.openai.embeddings.create(model="tiny", input=texts, extra_body=fields).data
    return torch.tensor([item.embedding for item in data])


def stock_vectors(folder, **options):
    return SentenceTransformer(str(folder), local_files_only=True).encode(TEXTS, convert_to_tensor=True, **options)


def assert_ranks_as(server, logits):
    results = server.http.post("/v1/rerank", json={"query": "Food?", "documents": TEXTS}).json()["results"]
    order = logits.argsort(descending=True)
    assert [result["index"] for result in results] == order.tolist()
    scores = torch.tensor([result["relevance_score"] for result in results], dtype=torch.float64)
    torch.testing.assert_close(scores.logit().float(), logits[order], atol=1e-4, rtol=0)


def stock_logits(folder):
    """Score each pair alone, so that no padding is involved."""
    model, tokenizer = CLASSIFIER.from_pretrained(folder), transformers.AutoTokenizer.from_pretrained(folder)
    return torch.cat([model(**tokenizer("Food?", text, return_tensors="pt")).logits for text in TEXTS]).detach()


@pytest.mark.parametrize("packed", [False, True])
def test_an_embedder_is_served_with_its_modules_prompts_and_size(elaborate, packed, tmp_path):
    with serving(pack(elaborate, tmp_path) if packed else elaborate) as server:
        torch.testing.assert_close(embed(server, TEXTS, dimensions=16), stock_vectors(elaborate))
        expected = stock_vectors(elaborate, prompt_name="passage")
        torch.testing.assert_close(embed(server, TEXTS, prompt_name="passage"), expected)
        ids = transformers.AutoTokenizer.from_pretrained(elaborate)(TEXTS).input_ids
        torch.testing.assert_close(embed(server, ids, prompt_name="passage"), expected)
        with pytest.raises(openai.BadRequestError, match=r"It has: .*passage"):
            embed(server, TEXTS, prompt_name="other")
        with pytest.raises(openai.BadRequestError, match="61 tokens, and the model takes at most 60"):
            embed(server, "x" * 56)


def test_a_packed_embedder_opens_in_python(elaborate, tmp_path):
    engine = from_pretrained(pack(elaborate, tmp_path), model_class=SentenceTransformer)
    assert engine.coverage == "fused" and type(engine.module) is SentenceTransformer
    for model in engine, pickle.loads(pickle.dumps(engine)):
        torch.testing.assert_close(model.encode(TEXTS, convert_to_tensor=True), stock_vectors(elaborate))


@pytest.mark.filterwarnings("ignore:.*keeps its stock forward")
@pytest.mark.parametrize("coverage", ["fused", "linear"])
def test_the_later_modules_take_the_requested_dtype(elaborate, coverage, monkeypatch):
    if coverage == "linear":
        monkeypatch.delitem(families.FAMILIES, "bert")
    engine = from_pretrained(elaborate, model_class=SentenceTransformer, dtype="bf16")
    assert engine.coverage == coverage
    with serving(elaborate, dtype="bf16") as server:
        for vectors in torch.tensor(engine.encode(TEXTS)), embed(server, TEXTS):
            torch.testing.assert_close(vectors, stock_vectors(elaborate), atol=0.05, rtol=0)


def test_requests_with_different_prompts_share_a_step(elaborate):
    with serving(elaborate) as server:
        encoder = server.served.encoder.model
        service = encoders.Encoding(encoder)
        results, listeners = {"query": {}, "passage": {}}, Listeners()
        for key, name in enumerate(results):
            service.add(key, encoders.Inputs(encoder.rows(TEXTS, encoder.prompt(name), False)))
            listeners[key] = lambda event, name=name: results[name].update([event])
        service.step(listeners)
    for name, vectors in results.items():
        actual = torch.stack([torch.from_numpy(vectors[index][:16]) for index in range(len(TEXTS))])
        torch.testing.assert_close(actual, stock_vectors(elaborate, prompt_name=name))


def test_a_folder_packed_by_an_earlier_release_is_served(tmp_path):
    """Such a folder has modules.json, sentence_bert_config.json and each module's config.json, in their old form."""
    folder = embedder(tmp_path, Pooling(48, "cls"), Normalize())
    packed = tmp_path / "packed"
    from_pretrained(folder).save_packed(packed)
    transformers.AutoTokenizer.from_pretrained(folder).save_pretrained(packed)
    paths = {"Transformer": "", "Pooling": "1_Pooling", "Normalize": "2_Normalize"}
    modules = [
        {"name": name, "path": path, "type": f"sentence_transformers.models.{name}"} for name, path in paths.items()
    ]
    (packed / "modules.json").write_text(json.dumps(modules))
    (packed / "sentence_bert_config.json").write_text('{"max_seq_length": 60, "do_lower_case": false}')
    (packed / "1_Pooling").mkdir()
    pooling = {"word_embedding_dimension": 48, "pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False}
    (packed / "1_Pooling" / "config.json").write_text(json.dumps(pooling))
    with serving(packed) as server:
        torch.testing.assert_close(embed(server, TEXTS), stock_vectors(folder))


@pytest.mark.parametrize("saved_as", ["MistralModel", "MistralForCausalLM"])
def test_a_headless_decoder_only_embeds(saved_as, tmp_path):
    body = {"family": "mistral", "tie_word_embeddings": False, "pad_token_id": -1, "chat_template": PAIR_TEMPLATE}
    folder = embedder(tmp_path, Pooling(48, "lasttoken"), Normalize(), body=body)
    edit_json(folder / "config.json", architectures=[saved_as])
    with serving(folder) as server:
        torch.testing.assert_close(embed(server, TEXTS), stock_vectors(folder))
        with pytest.raises(openai.BadRequestError, match="not a model for /v1/completions"):
            server.complete("Hi")


def test_an_embedder_that_has_its_lm_head_also_generates(tmp_path):
    folder, model = embedder(tmp_path, Pooling(48, "lasttoken"), body={"family": "llama"}), running.decoder()
    model.save_pretrained(folder)
    running.tokenizer(None).save_pretrained(folder)
    with serving(folder) as server:
        torch.testing.assert_close(embed(server, TEXTS), stock_vectors(folder))
        assert server.complete("Hi", max_tokens=4).choices[0].text == running.stock_text(model, "Hi", 4)


def test_a_plain_encoder_gives_the_mean(tmp_path):
    with serving(save(tmp_path)) as server:
        expected = stock_vectors(tmp_path)
        torch.testing.assert_close(embed(server, TEXTS[2], encoding_format="float"), expected[2:])
        torch.testing.assert_close(embed(server, TEXTS * 40), expected.repeat(40, 1))
        assert server.openai.embeddings.create(model="tiny", input=["ab", "c"]).usage.total_tokens == 7
        for texts, fields in ([], {}), ("a", {"dimensions": 49}), (["a"] * 2049, {}), ("x" * 63, {}), ([1, 999, 2], {}):
            with pytest.raises(openai.BadRequestError):
                embed(server, texts, **fields)
        assert server.http.post("/v1/rerank", json={"query": "a", "documents": ["b"]}).status_code == 400


def test_token_ids_must_evidently_be_the_models_own(tmp_path):
    with serving(save(tmp_path)) as server:
        ids = transformers.AutoTokenizer.from_pretrained(tmp_path)(TEXTS).input_ids
        torch.testing.assert_close(embed(server, ids), stock_vectors(tmp_path))
        for foreign in [50, 60, 70], [[1, 60, 70]], [ids[0], [90_000]]:
            with pytest.raises(openai.BadRequestError, match="check_embedding_ctx_length=False"):
                embed(server, foreign)
        hidden = transformers.AutoModel.from_pretrained(tmp_path)(torch.tensor([[50, 60, 70]]))[0]
        torch.testing.assert_close(embed(server, [50, 60, 70], trust_token_ids=True), hidden.mean(1))


def test_health_answers_while_a_large_request_is_parsed_tokenized_and_serialized(tmp_path, monkeypatch):
    with serving(save(tmp_path)) as server:
        statuses = []

        def after_asking_for_health(function):
            def wrapper(*arguments, **options):
                statuses.append(server.http.get("/health", timeout=10).status_code)
                return function(*arguments, **options)

            return wrapper

        for owner, name in (
            (encoder_routes.EmbeddingBody, "parse"),
            (models.Embedder, "rows"),
            (encoder_routes, "_encode"),
        ):
            monkeypatch.setattr(owner, name, after_asking_for_health(getattr(owner, name)))
        embed(server, "a", user="a" * 3000)
    assert statuses == [200] * 3


def test_a_small_request_waits_for_the_tokenizer_without_blocking_the_server(tmp_path, monkeypatch):
    rows, began, may_end, calls = models.Embedder.rows, threading.Event(), threading.Event(), []

    def slow_rows(self, texts, **options):
        calls.append(len(texts))
        began.set()
        assert may_end.wait(30)
        return rows(self, texts, **options)

    with serving(save(tmp_path)) as server, ThreadPoolExecutor() as clients:
        expected = embed(server, TEXTS[0])
        monkeypatch.setattr(models.Embedder, "rows", slow_rows)
        large = clients.submit(embed, server, TEXTS * 3)
        assert began.wait(30)
        small = clients.submit(embed, server, TEXTS[0])
        running.wait_for(lambda: server.load()[0] == 2)
        calls_while_busy = list(calls)
        may_end.set()
        torch.testing.assert_close(small.result(), expected)
        torch.testing.assert_close(large.result()[:1], expected)
    assert (calls_while_busy, calls) == ([9], [9, 1])


def test_a_vector_in_json_has_exactly_its_values():
    vector = torch.tensor([0.0, -0.0, 1.0, 1 / 3, 1e-45, -1e-7, 3e38]).numpy()
    document = {"data": iter([{"embedding": vector[::-1], "index": 0}])}
    assert json.loads("".join(json_chunks(document))) == {"data": [{"embedding": vector.tolist()[::-1], "index": 0}]}


def test_text_that_names_an_image_is_never_fetched(tmp_path, monkeypatch):
    image = tmp_path / "a.png"
    image.touch()
    with serving(save(tmp_path / "model", max_position_embeddings=512)) as server:
        assert embed(server, str(image)).shape == (1, 48)
        monkeypatch.setattr(SentenceTransformer, "modalities", ["text", "image"])
        with pytest.raises(openai.BadRequestError, match="takes only text"):
            embed(server, str(image))


@pytest.mark.parametrize(
    ("entry", "cause"), [({"type": "custom.Pooling"}, "no remote code"), ({"path": "../body"}, "outside the model")]
)
def test_foreign_modules_are_refused(entry, cause, tmp_path, capsys):
    folder = embedder(tmp_path, Pooling(48))
    (folder / "custom.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    first, second = json.loads((folder / "modules.json").read_text())
    (folder / "modules.json").write_text(json.dumps([first, second | entry]))
    with pytest.raises(ValueError, match=cause), serving(folder):
        pass
    with pytest.raises(ValueError, match=cause):
        from_pretrained(folder, model_class=SentenceTransformer)
    assert main(["pack", "--model", str(folder), "--out", str(tmp_path / "packed")]) == 2
    assert cause in capsys.readouterr().err and not (tmp_path / "ran").exists()


def test_a_saved_override_of_the_config_is_not_ignored(tmp_path):
    folder = embedder(tmp_path, Pooling(48))
    edit_json(folder / "sentence_bert_config.json", config_kwargs={"hidden_act": "relu"})
    with pytest.raises(ValueError, match="override 'hidden_act'"), serving(folder):
        pass


def test_rerank_matches_a_cross_encoder(tmp_path):
    folder = save(tmp_path, CLASSIFIER, num_labels=1)
    expected = CrossEncoder(str(folder), local_files_only=True).rank("Food?", TEXTS, top_k=2)
    with serving(folder) as server:
        body = {"query": "Food?", "documents": TEXTS, "top_n": 2, "return_documents": True}
        results = server.http.post("/v1/rerank", json=body).json()["results"]
        assert server.http.post("/v1/rerank", json=body | {"documents": []}).status_code == 400
    order, scores = [hit["corpus_id"] for hit in expected], pytest.approx([hit["score"] for hit in expected], abs=1e-5)
    assert [(result["index"], result["document"]["text"]) for result in results] == [(i, TEXTS[i]) for i in order]
    assert [result["relevance_score"] for result in results] == scores
    assert [hit["score"] for hit in from_pretrained(folder, model_class=CrossEncoder).rank("Food?", TEXTS, 2)] == scores


@pytest.mark.parametrize("bias", [19, 50])
def test_large_logits_keep_their_order(bias, tmp_path):
    model = CLASSIFIER.from_pretrained(save(tmp_path / "plain", CLASSIFIER, num_labels=1))
    model.classifier.bias.data.fill_(bias)
    model.save_pretrained(save(tmp_path / "large"))
    order = stock_logits(tmp_path / "large")[:, 0].argsort().tolist()
    with serving(tmp_path / "large") as server:
        body = {"query": "Food?", "documents": [TEXTS[index] for index in order]}
        results = server.http.post("/v1/rerank", json=body).json()["results"]
    assert [result["index"] for result in results] == [2, 1, 0]
    assert bias > 30 or len({result["relevance_score"] for result in results}) == 3


@pytest.mark.parametrize("pad_token_id", [None, -1, 5])
def test_a_causal_classifier_reranks_whatever_its_pad_token(pad_token_id, tmp_path):
    template = "{% for m in messages if m.role == 'user' %}{{ m.content }}{% endfor %}"
    folder = save(tmp_path, CLASSIFIER, "qwen3", template, num_labels=1, pad_token_id=pad_token_id)
    with serving(folder) as server:
        assert_ranks_as(server, stock_logits(folder)[:, 0])
        with pytest.raises(openai.BadRequestError, match="not a model for /v1/completions"):
            server.complete("Hi")


def test_a_packed_cross_encoder_keeps_its_modules(tmp_path):
    body = save(
        tmp_path / "body", transformers.AutoModelForCausalLM, "qwen3", PAIR_TEMPLATE, max_position_embeddings=99
    )
    modules = [Transformer(str(body), transformer_task="text-generation"), LogitScore(7, 9)]
    stock = CrossEncoder(modules=modules, **PROMPTS)
    stock.save(str(tmp_path / "whole"), create_model_card=False)
    pairs = [("Food?", text) for text in TEXTS]
    with serving(pack(tmp_path / "whole", tmp_path / "packed")) as server:
        assert_ranks_as(server, stock.predict(pairs, activation_fn=torch.nn.Identity(), convert_to_tensor=True))


def test_two_labels_make_a_reranker_only_if_one_is_relevance(tmp_path):
    folder = save(tmp_path, CLASSIFIER, num_labels=2)
    with serving(folder) as server:
        response = server.http.post("/v1/rerank", json={"query": "a", "documents": ["b"]})
        assert response.status_code == 400 and "not a model for /v1/rerank" in response.text
    edit_json(folder / "config.json", id2label={0: "irrelevant", 1: "relevant"})
    with serving(folder) as server:
        assert_ranks_as(server, stock_logits(folder).softmax(1)[:, 1].logit())


@pytest.mark.parametrize(
    "options",
    [
        {"id2label": {0: "bad", 1: "fair", 2: "good"}},
        {"num_labels": 3, "problem_type": "multi_label_classification"},
        {"num_labels": 1, "problem_type": "regression"},
        {"num_labels": 1},
        {"num_labels": 2, "family": "qwen3", "chat_template": PAIR_TEMPLATE, "pad_token_id": None},
    ],
    ids=["softmax", "multi-label", "regression", "one label", "causal"],
)
def test_classify_gives_the_pipelines_scores(options, tmp_path):
    pipeline = transformers.pipeline("text-classification", str(save(tmp_path, CLASSIFIER, **options)), top_k=None)
    texts, pairs = [*TEXTS, "long " * 99], [["Food?", text] for text in TEXTS]
    pipeline.tokenizer.model_max_length = 64
    cases = (texts, texts), (pairs, [{"text": first, "text_pair": second} for first, second in pairs])
    with serving(tmp_path, truncate=True) as server:
        for inputs, stock_inputs in cases:
            answer = server.openai.post("/classify", cast_to=object, body={"input": inputs})
            assert answer["usage"]["truncated_inputs"] == len(inputs) - len(TEXTS)
            for index, scores in enumerate(pipeline(stock_inputs, truncation=True)):
                item, expected = answer["data"][index], {score["label"]: score["score"] for score in scores}
                assert dict(zip(answer["labels"], item["probs"], strict=True)) == pytest.approx(expected, abs=1e-5)
                assert (item["index"], item["label"], item["num_classes"]) == (index, scores[0]["label"], len(scores))
        for bad in [], [["a"]], [["a", "b", "c"]], ["a", ["b", "c"]], [1], ["a"] * 2049:
            assert server.http.post("/v1/classify", json={"input": bad}).status_code == 400
        assert server.http.post("/v1/embeddings", json={"input": "a"}).status_code == 400


@pytest.mark.filterwarnings("ignore:.*keeps its stock forward")
def test_a_text_with_an_end_token_does_not_break_barts_batch(tmp_path):
    sizes = {"d_model": 32, "encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 64, "decoder_ffn_dim": 64}
    config = transformers.BartConfig(vocab_size=running.VOCABULARY, pad_token_id=0, init_std=0.3, **sizes)
    torch.manual_seed(0)
    CLASSIFIER.from_config(config).save_pretrained(save(tmp_path))
    texts = ["Bread.", "<s>Old</s> bread."]
    expected = [scores["score"] for scores in transformers.pipeline("text-classification", str(tmp_path))(texts)]
    with serving(tmp_path) as server:
        data = server.http.post("/v1/classify", json={"input": texts}).json()["data"]
    assert [max(item["probs"]) for item in data] == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("normalizes", [False, True])
def test_dimensions_keep_a_unit_vector_one(normalizes, tmp_path):
    folder = embedder(tmp_path, Pooling(48), *[Normalize()] * normalizes, truncate_dim=16)
    with serving(folder) as server:
        torch.testing.assert_close(embed(server, TEXTS), stock_vectors(folder))
        for size in 5, 48:
            expected = stock_vectors(folder, truncate_dim=size, normalize_embeddings=normalizes)
            torch.testing.assert_close(embed(server, TEXTS, dimensions=size), expected)


@pytest.mark.parametrize("kind", ["prompts", "template", "plain"])
def test_long_inputs_are_named_or_truncated(kind, elaborate, tmp_path):
    body = {"family": "mistral", "chat_template": PAIR_TEMPLATE} if kind == "template" else None
    folder = elaborate if kind == "prompts" else embedder(tmp_path, Pooling(48), body=body)
    texts = ["a", "So is soup. " * 6, "Bread is good. " * 5000]
    expected = SentenceTransformer(str(folder), local_files_only=True).encode(texts, convert_to_tensor=True)
    ids = transformers.AutoTokenizer.from_pretrained(folder)(texts).input_ids
    with serving(folder, truncate=kind == "plain") as server:
        fields = {} if kind == "plain" else {"truncate": True}
        for inputs in texts, ids:
            raw = server.openai.embeddings.with_raw_response.create(
                model="tiny", input=inputs, encoding_format="float", extra_body=fields
            )
            answer = openai.types.CreateEmbeddingResponse.model_validate_json(raw.content, strict=True)
            torch.testing.assert_close(torch.tensor([item.embedding for item in answer.data]), expected)
            assert answer.usage.truncated_inputs == 2
            for long in inputs[1:]:
                with pytest.raises(openai.BadRequestError, match=r"'input\[20\]' has .* at most 60 tokens.*'truncate'"):
                    embed(server, [inputs[0]] * 20 + [long], truncate=False)


@pytest.mark.parametrize("side", ["right", pytest.param("left", marks=pytest.mark.slow)])
def test_truncation_gives_the_librarys_tokens_and_reads_little_of_a_huge_text(side, tmp_path, monkeypatch):
    """WordPiece drops white space, and makes one unknown token of a word of more than 100 letters."""
    pieces = [*string.ascii_lowercase, *(f"##{letter}" for letter in string.ascii_lowercase), "extraordinary"]
    vocabulary = {piece: at for at, piece in enumerate(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *pieces])}
    tiny.model("bert", CLASSIFIER, num_labels=1).save_pretrained(tmp_path)
    transformers.BertTokenizer(vocabulary, truncation_side=side).save_pretrained(tmp_path)
    edit_json(tmp_path / "tokenizer_config.json", truncation_side=side)
    stock, ours = CrossEncoder(str(tmp_path), local_files_only=True), models.open_encoder(Checkpoint(str(tmp_path)))
    rng = random.Random(0)

    def text():
        words = ["extraordinary", "a", "soup", "  \n ", "x" * 99, "y" * 101]
        return " ".join(
            rng.choices(words, [rng.random() * w for w in (9, 3, 3, 3, 1, 1)], k=int(2 ** rng.uniform(0, 8)))
        )

    for inputs in [text() for _ in range(60)], [(text(), text()) for _ in range(120)]:
        for item, row in zip(inputs, ours.rows(inputs, None, truncate=True), strict=True):
            assert row.per_token["input_ids"] == stock.preprocess([item])["input_ids"][0].tolist()
            assert row.truncated == (len(stock.tokenizer([item]).input_ids[0]) > 64)

    sizes, encode = [], transformers.BertTokenizer.__call__
    spy = lambda self, texts, **options: sizes.append(len(str(texts))) or encode(self, texts, **options)  # noqa: E731
    monkeypatch.setattr(transformers.BertTokenizer, "__call__", spy)
    row, refusal = ours.rows([("a", "soup " * 10**6), ("a", " " * 10**6)], None, truncate=True)
    assert len(row) == 64 and "most of which the tokenizer drops" in str(refusal) and 0 < sum(sizes) < 20_000
