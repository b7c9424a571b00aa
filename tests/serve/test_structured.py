"""`response_format` through the server, with OpenAI's client."""

import json
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
import transformers
from openai.types.chat import ChatCompletion

from benchmarks.schemas import SCHEMAS

from ..hf.test_structured import Pet, check, decoder
from . import running
from .running import serving

HI = {"model": "tiny", "messages": [{"role": "user", "content": "Hi"}]}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with serving(running.save(tmp_path_factory.mktemp("long"), decoder())) as clients:
        yield clients


def as_format(schema):
    return {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}


def test_requests_under_different_schemas_share_steps_and_keep_their_tokens(server):
    def ask(name):
        answer = server.chat("Hi", response_format=as_format(SCHEMAS[name]), temperature=1, seed=1, n=2)
        assert {choice.finish_reason for choice in answer.choices} == {"stop"}
        return [json.loads(choice.message.content) for choice in answer.choices]

    with ThreadPoolExecutor(8) as pool:
        together = dict(zip(SCHEMAS, pool.map(ask, SCHEMAS), strict=True))
    for name, values in together.items():
        check(SCHEMAS[name], values)
    assert ask("report") == together["report"]


def test_the_clients_helpers_parse_the_answer(server):
    options = HI | {"response_format": Pet, "temperature": 0}
    pet = server.openai.chat.completions.parse(**options).choices[0].message.parsed
    with server.openai.chat.completions.stream(**options) as stream:
        assert isinstance(pet, Pet) and stream.get_final_completion().choices[0].message.parsed == pet
    with pytest.raises(openai.LengthFinishReasonError):
        server.openai.chat.completions.parse(**options, max_tokens=5)
    raw = server.complete("Q:Hi A:", max_tokens=99, extra_body={"response_format": as_format(Pet.model_json_schema())})
    assert Pet.model_validate_json(raw.choices[0].text) == pet


def test_json_mode_begins_an_object(server):
    body = HI | {"response_format": {"type": "json_object"}, "max_tokens": 3, "logit_bias": {"2": 100}}
    answer = ChatCompletion.model_validate(server.http.post("/v1/chat/completions", json=body).json(), strict=True)
    assert answer.choices[0].message.content.startswith("{")


def test_a_model_that_is_not_fused_is_constrained_too(tmp_path):
    config = transformers.MambaConfig(vocab_size=running.VOCABULARY, hidden_size=16, num_hidden_layers=1)
    folder = running.save(tmp_path, transformers.MambaForCausalLM(config))
    with pytest.warns(match="stock forward"), serving(folder) as server:
        assert server.openai.chat.completions.parse(**HI, response_format=Pet).choices[0].message.parsed


def test_a_stop_token_of_the_request_ends_the_answer(server):
    comma = running.tokenizer().convert_tokens_to_ids(",")
    choice = server.chat(
        "Hi", response_format=as_format(Pet.model_json_schema()), extra_body={"stop_token_ids": [comma]}
    ).choices[0]
    assert choice.finish_reason == "stop" and choice.message.content in ('{"kind": "cat"', '{"kind": "dog"')
