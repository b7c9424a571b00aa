"""What an operator sees and sets: metrics, the log, CORS and the key. Also /tokenize and the cache's salt."""

import logging

import pytest
from prometheus_client.parser import text_string_to_metric_families

from . import running
from .running import serving, wait_for

SECRET = "The launch code is in the blue folder"
PAGE = "https://app.example"


def samples(server):
    families = text_string_to_metric_families(server.http.get("/metrics").text)
    return {
        (sample.name.removeprefix("fused_inference_"), *sorted(sample.labels.values())): sample.value
        for family in families
        for sample in family.samples
    }


def test_metrics_and_the_log_count_every_request_and_hold_no_text(folder, caplog):
    caplog.set_level(logging.INFO, "inference.serve")
    with serving(folder) as server:
        options = {"max_tokens": 5, "extra_body": {"ignore_eos": True}}
        first, second = server.complete(SECRET, **options).usage, server.complete(SECRET, n=2, **options).usage
        assert (first.prompt_tokens_details.cached_tokens, second.prompt_tokens_details.cached_tokens) == (0, 36)
        server.http.post("/v1/completions", json={"prompt": "a", "model": SECRET})
        server.http.get(f"/{SECRET}?q={SECRET}")
        wait_for(lambda: len([record for record in caplog.records if record.name == "inference.serve"]) == 4)
        found, text = samples(server), server.http.get("/metrics").text
    assert found["requests_total", "/v1/completions", "200", "tiny"] == 2
    assert found["requests_total", "", "/v1/completions", "404"] == found["requests_total", "", "404", "other"] == 1
    totals = [found[f"{kind}_tokens_total", "tiny"] for kind in ("prompt", "cached_prompt", "completion")]
    assert totals == [74, 36, 15]
    assert (
        found["time_to_first_token_seconds_count", "tiny"] == found["time_per_output_token_seconds_count", "tiny"] == 2
    )
    assert found["prefix_cache_bytes",] > 0 and found["queue_used",] == found["kv_cache_bytes",] == 0
    lines = "\n".join(record.message for record in caplog.records if record.name == "inference.serve")
    assert "model=tiny prompt_tokens=37 cached_tokens=36 completion_tokens=10 first_token_ms=" in lines
    assert "launch" not in lines + text


def test_metrics_show_a_running_request_and_then_that_its_client_left(tmp_path):
    with serving(running.save(tmp_path, running.decoder(max_position_embeddings=1 << 20))) as server:
        with server.complete("Hi", max_tokens=10**6, n=2, stream=True, extra_body={"ignore_eos": True}) as stream:
            next(stream)
            found = samples(server)
        assert found["queue_used",] == found["sequences_running",] == 2 and found["kv_cache_bytes",] > 0
        wait_for(lambda: ("requests_total", "/v1/completions", "499", "tiny") in samples(server))


def test_a_salt_keeps_prompts_apart_in_the_cache(server):
    answers = [server.complete(SECRET, extra_body={"cache_salt": salt}) for salt in "aba"]
    assert [answer.usage.prompt_tokens_details.cached_tokens for answer in answers] == [0, 0, 36]


def test_the_key_guards_every_route_but_health(folder):
    with serving(folder, api_key="secret") as server:
        routes = server.server._http.config.app.routes
        assert {"/metrics", "/tokenize", "/v1/classify"} < {route.path for route in routes}
        for route in routes:
            status = server.http.request(min(route.methods), route.path).status_code
            assert status == (200 if route.path == "/health" else 401), route.path


@pytest.mark.parametrize(("origins", "is_allowed"), [((), False), (("https://other.example",), False), ((PAGE,), True)])
def test_only_the_listed_origins_may_read_answers(origins, is_allowed, folder):
    with serving(folder, api_key="secret", cors_origins=origins) as server:
        asks = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization"}
        preflight = server.http.options("/v1/completions", headers={"Origin": PAGE} | asks)
        refusal = server.http.post("/v1/completions", headers={"Origin": PAGE})
    assert preflight.is_success == is_allowed and refusal.status_code == 401
    for response in preflight, refusal:
        assert response.headers.get("access-control-allow-origin") == (PAGE if is_allowed else None)


def test_tokenize_gives_the_ids_that_the_model_would_read(server):
    tokenizer, long_text = running.tokenizer(), "é" * 1000
    answer = server.http.post("/tokenize", json={"prompt": long_text, "return_token_strs": True}).json()
    expected = {"tokens": tokenizer.encode(long_text), "token_strs": tokenizer.tokenize(long_text)}
    assert answer == {"count": 2000, "max_model_len": 256} | expected
    for text in "Hi", long_text * 5:
        messages = [{"role": "user", "content": text}]
        ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
        assert server.http.post("/tokenize", json={"messages": messages}).json()["tokens"] == ids
