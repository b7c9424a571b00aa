"""A bad request gets an error in OpenAI's format, and the server keeps serving."""

import json
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
from pydantic import ValidationError

from inference.engine.batch import ScheduledBatch
from inference.serve import connection, gate
from inference.serve.schemas import ChatBody

from .running import Clients, serving, stock_text, wait_for

HI = [{"role": "user", "content": "Hi"}]
CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
IMAGE = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}]
BAD_FORMAT = {"type": "json_schema", "json_schema": {"name": "bad", "schema": {"type": "word"}}}
CASES = {
    "a long prompt": (TEXT, {"prompt": "x" * 256}, 400, "256 tokens, and the model takes at most 255"),
    "a vast prompt": (CHAT, {"messages": [{"role": "user", "content": "x" * 3_000_000}]}, 400, "3,000,005 characters"),
    "too many new tokens": (CHAT, {"messages": HI, "max_tokens": 250}, 400, "exceed the model's 256"),
    "broken JSON": (CHAT, b'{"messages": [', 400, "not valid JSON"),
    "no body": (TEXT, b"", 400, "not valid JSON"),
    "not UTF-8": (TEXT, '{"prompt": "é"}'.encode("latin-1"), 400, "not valid JSON"),
    "half a surrogate pair": (TEXT, {"prompt": "\ud83d"}, 400, "not valid JSON"),
    "NaN": (TEXT, b'{"prompt": "a", "temperature": NaN}', 400, "not valid JSON"),
    "deep JSON": (TEXT, b"[" * 10_000, 400, "not valid JSON"),
    "a vast bad list": (TEXT, {"prompt": "a", "stop": [1] * 900_000}, 400, "'stop.0'"),
    "vast values": (TEXT, {"prompt": [1] * 1_100_000}, 400, "values, and the limit is 1,000,000"),
    "vast nesting": (TEXT, {"prompt": [[1]] * 60_000}, 400, "60,002 arrays and objects, and the limit is 50,000"),
    "vast keys": (TEXT, {"logit_bias": dict.fromkeys(range(200_000), 1)}, 400, "200,001 keys"),
    "brackets in a string": (TEXT, {"user": "\\", "prompt": '"[:' * 250_000}, 400, "750,000 characters"),
    "not an object": (TEXT, [], 400, "must be a JSON object"),
    "an unknown field": (CHAT, {"messages": HI, "verbosity": "low"}, 400, "'verbosity' is not supported"),
    "half a tool": (CHAT, {"messages": HI, "tools": [{"type": "function"}]}, 400, "'tools.0.function': Field required"),
    "a call of no tool": (CHAT, {"messages": HI, "tool_choice": "required"}, 400, "there are no tools"),
    "no schema": (CHAT, {"messages": HI, "response_format": {"type": "json_schema"}}, 400, "must be a schema"),
    "a bad schema": (TEXT, {"prompt": "a", "response_format": BAD_FORMAT}, 400, "Invalid type: word"),
    "an image": (CHAT, {"messages": IMAGE}, 400, "tiny takes no images"),
    "a bad part": (CHAT, {"messages": [{"role": "user", "content": [{"type": "text"}]}]}, 400, "content.0.text'"),
    "no content": (CHAT, {"messages": [{"role": "user"}]}, 400, "only the assistant's messages may lack content"),
    "many messages": (CHAT, {"messages": HI * 3000}, 400, "at most 2048 items"),
    "a stop token": (TEXT, {"prompt": "a", "stop_token_ids": [259]}, 400, "outside 0 to 258"),
    "nothing to tokenize": ("/tokenize", {}, 400, "either 'prompt' or 'messages'"),
    "too much to tokenize": ("/tokenize", {"prompt": "x" * 2_000_000}, 400, "at most 1048576 characters"),
    "echo": (TEXT, {"prompt": "a", "echo": True}, 400, "'echo'"),
    "no messages": (CHAT, {"messages": []}, 400, "'messages': List should have at least 1 item"),
    "no prompts": (TEXT, {"prompt": []}, 400, "'prompt': List should have at least 1 item"),
    "an empty prompt": (TEXT, {"prompt": ["a", ""]}, 400, "has no tokens"),
    "a long stop": (TEXT, {"prompt": "a", "stop": ["x" * 300]}, 400, "'stop.0'"),
    "a bad id in a list": (TEXT, {"prompt": [[3], [4, "a"]]}, 400, "'prompt.1.1': Input should be a valid integer"),
    "an unknown id": (TEXT, {"prompt": [3, 259]}, 400, "outside 0 to 258"),
    "a bias for one": (TEXT, {"prompt": "a", "logit_bias": {"-1": 1}}, 400, "outside 0 to 258"),
    "a number out of range": (TEXT, {"prompt": "a", "top_p": 1.5}, 400, "'top_p'"),
    "top_logprobs alone": (CHAT, {"messages": HI, "top_logprobs": 2}, 400, "needs 'logprobs'"),
    "too many choices": (TEXT, {"prompt": ["a"] * 3, "n": 100}, 400, "300 choices"),
    "another model": (TEXT, {"prompt": "a", "model": "other"}, 404, "only the model 'tiny'"),
    "another task": ("/v1/embeddings", {"input": "a"}, 400, "not a model for /v1/embeddings"),
    "another route": ("/v1/images", {}, 404, "Not Found"),
    "a huge body": (TEXT, b" " * 5_000_000, 413, "larger than 4 MiB"),
    "a huge body in chunks": (TEXT, (b" " * 100_000,) * 50, 413, "larger than 4 MiB"),
}


@pytest.mark.parametrize("name", CASES)
def test_a_bad_request_gets_its_status_and_message(name, server):
    path, body, status, message = CASES[name]
    content = body if isinstance(body, bytes) else iter(body) if isinstance(body, tuple) else json.dumps(body)
    response = server.http.post(path, content=content)
    assert response.status_code == status
    assert response.json()["error"].keys() == {"message", "type", "param", "code"}
    assert message in response.json()["error"]["message"]
    assert server.complete("Hi", max_tokens=1).choices


@pytest.mark.parametrize(
    "fields",
    [
        *({name: [1] * 100} for name in ("stop", "modalities", "messages", "tools")),
        {"logit_bias": {f"x{index}": "y" for index in range(100)}},
        {"messages": [{"role": "user", "content": [1] * 100}]},
        {f"unknown{index}": 1 for index in range(100)},
    ],
    ids=lambda fields: next(iter(fields)),
)
def test_validation_stops_at_the_first_bad_item(fields):
    with pytest.raises(ValidationError) as raised:
        ChatBody.model_validate({"messages": HI} | fields)
    assert raised.value.error_count() <= 2  # One for each member of a union, or for a key and its value.


def test_a_bom_nulls_and_neutral_values_change_nothing(server, stock):
    body = {"messages": HI, "temperature": 0, "max_tokens": 5, "tools": [], "audio": None, "user": "a", "store": False}
    body |= {"stop": "", "tool_choice": "auto", "parallel_tool_calls": False, "modalities": ["text"]}
    body |= {"metadata": {"a": "b"}, "service_tier": "auto", "safety_identifier": "a", "prompt_cache_key": "a"}
    answer = server.http.post(CHAT, content=json.dumps(body, indent=1).replace("\n", "\r\n").encode("utf-8-sig"))
    assert answer.json()["choices"][0]["message"]["content"] == stock_text(stock, "Q:Hi A:", 5)


def test_requests_need_the_api_key(folder):
    with serving(folder, api_key="secret") as server:
        assert server.complete("Hi").choices
        with pytest.raises(openai.AuthenticationError, match="missing or wrong"):
            Clients(server.port, "secre").complete("Hi")
        for headers in {}, {"Authorization": "secret"}, {"Authorization": "Bearer é".encode()}:
            assert server.http.get("/v1/models", headers=headers).status_code == 401


@pytest.fixture
def step_permits(monkeypatch):
    """Return a semaphore from which each step of the model must take a permit."""
    permits, run = threading.Semaphore(0), ScheduledBatch.run
    monkeypatch.setattr(ScheduledBatch, "run", lambda *args: permits.acquire(timeout=60) and run(*args))
    return permits


def test_a_full_queue_answers_429(folder, step_permits):
    with serving(folder, places=2, self_check=False) as server, ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(server.complete, "Hi", n=2)
        wait_for(lambda: server.load()[0] == 2)
        with pytest.raises(openai.RateLimitError, match="queue is full"):
            server.complete("Hi")
        step_permits.release(100)
        assert waiting.result().choices[1].text == server.complete("Hi").choices[0].text


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_is_cancelled_and_the_others_finish(stream, server, stock, step_permits):
    body = json.dumps({"prompt": "Ho", "max_tokens": 200, "ignore_eos": True, "stream": stream})
    with ThreadPoolExecutor(1) as pool:
        staying = pool.submit(server.complete, "Hi", max_tokens=10)
        with socket.create_connection(("127.0.0.1", server.port)) as leaving:
            leaving.sendall(f"POST {TEXT} HTTP/1.1\r\nHost: x\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode())
            wait_for(lambda: len(server.models.worker._listeners) == 2)
            step_permits.release(3)
        wait_for(lambda: server.load()[0] == 1)
        step_permits.release(12)
        assert staying.result().choices[0].text == stock_text(stock, "Hi", 10)
    wait_for(lambda: server.load() == (0, 0))


def start_upload(server, sent=b"{"):
    client = socket.create_connection(("127.0.0.1", server.port), timeout=60)
    client.sendall(f"POST {TEXT} HTTP/1.1\r\nHost: x\r\nContent-Length: 99\r\n\r\n".encode() + sent)
    return client


def test_idle_uploads_take_no_queue_capacity_but_their_bytes_are_limited(folder, monkeypatch):
    monkeypatch.setattr(gate, "MAX_BODY_BYTES", 100)
    with serving(folder, places=1) as server, start_upload(server, b" " * 60), start_upload(server):
        assert server.complete("Hi").choices
        with start_upload(server, b" " * 60) as third:
            assert b" 429 " in third.recv(100)


def start_unread_answer(server, stream):
    """Request an answer of megabytes, more than the sockets' buffers hold, and return the socket unread."""
    options = {"n": 32, "max_tokens": 200, "logprobs": True, "top_logprobs": 20, "ignore_eos": True}
    body, client = json.dumps({"messages": HI, "stream": stream} | options), socket.socket()
    client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
    client.connect(("127.0.0.1", server.port))
    client.sendall(f"POST {CHAT} HTTP/1.1\r\nHost: x\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode())
    wait_for(lambda: server.load()[0] == 32)
    return client


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_does_not_read_is_dropped_from_the_queue(stream, server, monkeypatch):
    monkeypatch.setattr(connection, "SEND_TIMEOUT_SECONDS", 0.2)
    with start_unread_answer(server, stream):
        wait_for(lambda: server.load() == (0, 0))


def test_shutdown_ends_requests_at_its_deadline(folder, monkeypatch):
    monkeypatch.setattr(connection, "SEND_TIMEOUT_SECONDS", 600)
    with serving(folder, shutdown_timeout=0.1) as server, start_unread_answer(server, True), start_upload(server):
        server.shut_down()


def test_a_failed_step_is_an_error_and_the_server_recovers(server, monkeypatch):
    def fail(*args):
        raise MemoryError("none left")

    with monkeypatch.context() as patch:
        patch.setattr(ScheduledBatch, "run", fail)
        with pytest.raises(openai.InternalServerError, match=r"503.*none left"):
            server.complete("Hi")
        with pytest.raises(openai.APIError, match="none left"):
            list(server.complete("Hi", stream=True))
    assert server.complete("Hi").choices
