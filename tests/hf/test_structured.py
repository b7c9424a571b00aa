"""`generate(..., response_format=...)`. jsonschema judges the answers, and transformers' loop gives the tokens."""

import json
import pickle
import random
from typing import Literal

import jsonschema
import numpy as np
import pydantic
import pytest
import tokenizers
import torch
import transformers

from benchmarks.schemas import SCHEMAS, WORD, record
from inference import from_pretrained, init_inference, parse_reply
from inference.engine.batch import ScheduledBatch
from inference.hf.generation.structured import GrammarProcessor, mask_maker
from inference.hf.grammar import GrammarError

from ..serve import running
from . import real_templates

TOKENIZER = running.tokenizer()
PROMPTS = dict(TOKENIZER(["Hi", "Hello there"], padding=True, padding_side="left", return_tensors="pt"))
RECURSIVE = record(("next",), label=WORD, next={"$ref": "#"})
OPTIONS = {"max_new_tokens": 900, "tokenizer": TOKENIZER}


def decoder(family="llama"):
    return running.decoder(family, max_position_embeddings=1024)


@pytest.fixture(scope="module")
def engine():
    return init_inference(decoder())


def answers(tokens):
    texts = TOKENIZER.batch_decode(tokens[:, PROMPTS["input_ids"].shape[1] :], skip_special_tokens=True)
    return [json.loads(text) for text in texts]


def check(schema, values):
    for value in values:
        jsonschema.validate(value, schema, format_checker=jsonschema.FormatChecker())


@pytest.mark.parametrize("schema", [*SCHEMAS.values(), RECURSIVE], ids=[*SCHEMAS, "recursive"])
def test_sampled_answers_validate(schema, engine):
    torch.manual_seed(0)
    tokens = engine.generate(**PROMPTS, **OPTIONS, response_format=schema, do_sample=True, num_return_sequences=5)
    check(schema, answers(tokens))


@pytest.mark.parametrize("options", [{}, {"num_beams": 2}, {"min_new_tokens": 200}, {"repetition_penalty": 1.5}])
def test_the_tokens_are_those_of_the_stock_loop(options, device):
    stock, schema = decoder(), SCHEMAS["flat"]
    processor = GrammarProcessor(mask_maker(stock, schema, TOKENIZER, stock.generation_config.eos_token_id))
    expected = stock.generate(**PROMPTS, max_new_tokens=300, logits_processor=[processor], **options)
    tokens = init_inference(decoder()).generate(**PROMPTS, **OPTIONS, response_format=schema, **options)
    assert tokens.tolist() == expected.tolist()
    check(schema, answers(tokens))


def test_forced_tokens_are_drafted_and_change_nothing(monkeypatch):
    results, steps, run = [], [], ScheduledBatch.run
    monkeypatch.setattr(ScheduledBatch, "run", lambda batch, *args: steps.append(batch) or run(batch, *args))
    for speculate in False, True:
        engine = init_inference(decoder(), speculate=speculate)
        engine._runner.draft_costs._row_cost = 0.05
        steps.clear()
        torch.manual_seed(1)
        tokens = engine.generate(**PROMPTS, **OPTIONS, response_format=SCHEMAS["flat"], do_sample=True)
        assert not any(row.sequence.params.return_logits for batch in steps for row in batch.decodes)
        results.append((tokens.tolist(), len(steps)))
    assert results[0][0] == results[1][0] and results[1][1] < 0.7 * results[0][1]


@pytest.mark.parametrize("text", ["a</s>b", "a<s>b", "Cafe\u0301", "Caf\u00e9 \U0001f600"])
def test_a_constant_is_written_as_it_is(text, engine):
    normalizing = running.tokenizer()
    normalizing.backend_tokenizer.normalizer = tokenizers.normalizers.NFC()  # As in Qwen's.
    tokens = engine.generate(**PROMPTS, max_new_tokens=30, tokenizer=normalizing, response_format={"const": text})
    assert answers(tokens) == [text, text]


def test_a_pattern_that_forces_the_text_of_the_end_token_gets_that_text(engine):
    tokens = engine.generate(**PROMPTS, **OPTIONS, response_format={"type": "string", "pattern": "^a[<]/s[>]b$"})
    assert answers(tokens) == ["a</s>b"] * 2


def test_a_mask_depends_only_on_the_tokens(engine):
    new_mask, rng = mask_maker(engine.module, SCHEMAS["report"], TOKENIZER, 2), random.Random(0)
    reused, tokens = new_mask([]), []
    for _ in range(400):
        masks = np.zeros((2, 9), np.int32)
        reused.fill([*tokens, rng.randrange(running.VOCABULARY)], masks[0].copy())  # A draft, which is mostly wrong.
        reused.fill(tokens, masks[0])
        new_mask([]).fill(tokens, masks[1])
        assert masks[0].tolist() == masks[1].tolist()
        allowed = np.flatnonzero(np.unpackbits(masks[0].view(np.uint8), bitorder="little")).tolist()
        tokens = tokens[:-3] if rng.random() < 0.1 else [*tokens, rng.choice(allowed)]


class Pet(pydantic.BaseModel, extra="forbid"):
    kind: Literal["cat", "dog"]
    age: int = pydantic.Field(ge=0, le=30)


def test_every_spelling_of_a_format_gives_the_same_tokens(engine):
    schema = Pet.model_json_schema()
    formats = Pet, schema, {"type": "json_schema", "json_schema": {"name": "pet", "schema": schema, "strict": True}}
    first, *others = (answers(engine.generate(**PROMPTS, **OPTIONS, response_format=form)) for form in formats)
    assert others == [first, first] and Pet(**first[0])
    plain = engine.generate(**PROMPTS, max_new_tokens=5)
    assert engine.generate(**PROMPTS, max_new_tokens=5, response_format={"type": "text"}).equal(plain)
    prompts = [TOKENIZER.encode("Hi"), TOKENIZER.encode("Hello there")]
    outputs = engine.generate_batch(prompts, **OPTIONS, response_format=Pet, progress_bar=False).values()
    assert [json.loads(TOKENIZER.decode(output.generated_tokens[:-1])) for output in outputs] == first


def test_a_format_is_never_ignored(engine):
    expected = engine.generate(**PROMPTS, **OPTIONS, response_format=Pet)
    config = transformers.GenerationConfig(max_new_tokens=900, response_format=Pet)
    assert engine.generate(**PROMPTS, generation_config=config, tokenizer=TOKENIZER).equal(expected)
    (output,) = engine.generate_batch([TOKENIZER.encode("Hi")], config, tokenizer=TOKENIZER).values()
    assert json.loads(TOKENIZER.decode(output.generated_tokens[:-1])) == answers(expected)[0]
    with pytest.raises(ValueError, match="do not work with cache_implementation"):
        engine.generate(**PROMPTS, **OPTIONS, response_format=Pet, cache_implementation="paged")


@pytest.mark.parametrize("fused", [True, False])
def test_the_tokenizer_is_found_beside_the_model(fused, tmp_path, recwarn):
    config = transformers.MambaConfig(
        vocab_size=running.VOCABULARY, hidden_size=16, num_hidden_layers=1, eos_token_id=2
    )
    running.save(tmp_path, decoder() if fused else transformers.MambaForCausalLM(config))
    loaded = from_pretrained(tmp_path, token="secret")
    pickled = pickle.dumps(loaded)
    assert b"secret" not in pickled
    for engine in pickle.loads(pickled), init_inference(transformers.AutoModelForCausalLM.from_pretrained(tmp_path)):
        assert (engine.coverage == "fused") == fused
        check(SCHEMAS["flat"], answers(engine.generate(**PROMPTS, max_new_tokens=200, response_format=SCHEMAS["flat"])))
    recwarn.clear()


def set_light(color: Literal["red", "green"], is_on: bool):
    """Switch a light.

    Args:
        color: Which light.
        is_on: Its new state.
    """


@pytest.mark.parametrize("name", ["qwen3_5_think", "gptoss"])
def test_a_required_call_parses(name):
    tokenizer = real_templates.tokenizer(name)
    model = running.decoder(
        vocab_size=len(tokenizer), max_position_embeddings=8192, eos_token_id=tokenizer.eos_token_id
    )
    options = {"tools": [set_light], "add_generation_prompt": True, "enable_thinking": False, "return_dict": False}
    prompt = tokenizer.apply_chat_template([{"role": "user", "content": "Hi"}], **options)
    ends = [[[token], 20.0] for token in tokenizer.added_tokens_decoder]  # Else it reasons without end.
    options = {"tools": [set_light], "tool_choice": "required", "parallel_tool_calls": False, "sequence_bias": ends[1:]}
    tokens = init_inference(model).generate(torch.tensor([prompt]), max_new_tokens=400, tokenizer=tokenizer, **options)
    (call,) = parse_reply(tokenizer, prompt, tokens[0, len(prompt) :], [set_light])["tool_calls"]
    check(
        record(color={"enum": ["red", "green"]}, is_on={"type": "boolean"}), [json.loads(call["function"]["arguments"])]
    )
    assert tokens.shape[1] < len(prompt) + 400


def reference_chain(length, wrap):
    definitions = {f"a{index}": wrap({"$ref": f"#/$defs/a{index + 1}"}) for index in range(length)}
    return {"$ref": "#/$defs/a0", "$defs": definitions | {f"a{length}": {"type": "null"}}}


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        ({"type": "text field"}, "Invalid type"),
        ({"type": "array", "uniqueItems": True}, "uniqueItems"),
        ({"type": "array", "uniqueItems": True, "x-guidance": {"lenient": True}}, "uniqueItems"),
        ({"$ref": "#/missing"}, "does not exist"),
        ({"$ref": "#"}, "cannot be enforced"),
        ({"type": "integer", "minimum": 3, "maximum": 2}, "Unsatisfiable"),
        ({"type": "json_schema"}, "must be a schema, or have one"),
        (reference_chain(4000, lambda inner: inner), "levels deep"),
        (reference_chain(1000, lambda inner: {"properties": {"a": inner}}), "levels deep"),
        (record(**{str(index): {} for index in range(6000)}), "5,000 objects"),
        ({"type": "object", "required": [f"{index:x}" for index in range(30_000)]}, "30,000 properties"),
        ({"properties": {str(index): True for index in range(6000)}}, "6,000 properties"),
        ({"const": "x" * 300_000}, "the limit is 262,144"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_schema_that_cannot_be_enforced_is_refused(schema, message, engine):
    with pytest.raises(GrammarError, match=message):
        engine.generate(**PROMPTS, **OPTIONS, response_format=schema)


def test_the_longest_chain_of_references_compiles(engine):
    assert mask_maker(engine.module, reference_chain(290, lambda inner: {"properties": {"a": inner}}), TOKENIZER, 2)


def test_a_model_without_a_tokenizer_asks_for_one(engine):
    with pytest.raises(ValueError, match="pass tokenizer="):
        engine.generate(**PROMPTS, response_format=Pet)
