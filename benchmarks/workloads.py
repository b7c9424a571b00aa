"""The work that the cases time or score."""

from dataclasses import replace
from typing import Any

from . import scores
from .contenders import REFERENCE
from .records import Workload
from .schemas import LONG_SCHEMA, json_format

SAMPLING = {"do_sample": True, "temperature": 0.8, "top_k": 50, "top_p": 0.9}
_TOPICS = ["tides", "bread", "chess", "glaciers", "violins", "bees", "bridges", "maps"]
_QUERIES, _SHORT_ROUNDS = 40, 9


def decode(rows: int = 1, length: int = 32) -> Workload:
    label = "decode" + (f", batch of {rows}" if rows > 1 else "") + (f" after {length:,}" if length > 32 else "")
    return Workload(label, "tokens/s", "decode", lambda inputs: (inputs.tokens(rows, length),), rows)


def prefill(length: int = 512) -> Workload:
    return Workload(f"prefill of {length:,}", "tokens/s", "prefill", lambda x: (x.tokens(1, length),), length)


def slow(workload: Workload, rounds: int = 3) -> Workload:
    """Return the workload without its round of warm-up."""
    return replace(workload, rounds=rounds, warm_up=False)


def read_weights(label: str, options: dict[str, Any]) -> Workload:
    return Workload(label, "GB/s", "read_weights", lambda inputs: (inputs.tokens(1, 32), options), rounds=7)


def answers(task: str) -> Workload:
    return slow(Workload(task, "tokens/s", "answer", lambda inputs: (inputs.questions(task), 128, False)), 2)


def complete(rows: int, new_tokens: int = 64) -> Workload:
    label = f"{rows} x {new_tokens} new tokens"
    return Workload(label, "tokens/s", "complete", lambda x: (x.tokens(rows, 32), new_tokens), rows * new_tokens)


def encode(rows: int, length: int = 0, label: str = "") -> Workload:
    rounds = _SHORT_ROUNDS if rows * length == 16 else 5
    return Workload(label or f"{rows} x {length}", "ms", "encode", lambda x: (x.batch(rows, length),), rounds=rounds)


def translate(length: int, beams: int) -> Workload:
    label = "48 tokens, " + ("greedy" if beams == 1 else f"{beams} beams")
    return Workload(label, "ms", "translate", lambda inputs: (inputs.batch(1, length), beams))


def transcribe(seconds: int, words: bool) -> Workload:
    label = f"{seconds} s of speech" + (" with word times" if words else "")
    return Workload(label, "ms", "transcribe", lambda inputs: (inputs.speech(seconds), words))


def chat(clients: int, under_schema: bool = False) -> Workload:
    label = f"{clients} {'clients' if clients > 1 else 'client'}" + (", under a JSON schema" if under_schema else "")
    fields = json_format(LONG_SCHEMA) if under_schema else {"ignore_eos": True}
    questions = [f"Tell me about {topic}." for topic in _TOPICS[:clients]]
    return Workload(label, "tokens/s", "chat", lambda inputs: (questions, 96, fields), 96 * clients)


def pipeline(task: str, items: Any, count: int, **options: Any) -> Workload:
    """`items` makes `count` inputs from a model's `Inputs`."""
    return Workload(task, "ms", "pipeline", lambda inputs: (items(inputs, count), options), count)


def op(name: str) -> Workload:
    return Workload(name, "ms", "run", lambda inputs: (name,))


def soak(start: int, stop: int) -> Workload:
    return Workload(f"memory after {stop:,} requests", "MB", "soak", lambda x: (range(start, stop),), score=float)


def _error(unit: str, method: str, arguments: Any, score: Any) -> Workload:
    return Workload("", unit, method, arguments, score=score, reference=REFERENCE)


KL = _error("mean KL", "logits", lambda inputs: (inputs.tokens(4, 256),), scores.kl_divergence)
TOP1 = replace(KL, unit="same top token, %", score=scores.top1_agreement)
COSINE = _error("lowest cosine", "encode", lambda inputs: (inputs.batch(8, 128),), scores.lowest_cosine)
SAME_FRAMES = _error("same top letter, %", "encode", lambda inputs: (inputs.batch(1, 20),), scores.top1_agreement)
SIZE = Workload("weights", "MB", "megabytes", score=float)

QUERY = Workload("one query", "ms", "embed_each", lambda x: (x.texts(_QUERIES, 4, 14),), _QUERIES, _SHORT_ROUNDS)
MIXED_TEXTS = Workload("512 mixed texts", "texts/s", "embed", lambda inputs: (inputs.texts(512, 3, 200),), 512)
PAIR = replace(
    QUERY,
    label="one pair",
    method="rerank_each",
    arguments=lambda inputs: (list(zip(inputs.texts(_QUERIES, 3, 8), inputs.texts(_QUERIES, 8, 30), strict=True)),),
)
EIGHT_CALLERS = slow(
    Workload(
        "8 callers", "tokens/s", "answer", lambda x: (x.questions("explanation", "story", "new code")[:8], 96, True)
    )
)
FOLLOW_UP = Workload("first token, 1,500 seen and 20 new", "ms", "follow_up", lambda x: (x.tokens(1, 1500), 20))
DESCRIBE = Workload("first token, one image", "ms", "describe", lambda inputs: (inputs.images(1)[0],))
FIRST_TOKEN = slow(Workload("first token", "s", "first_output"))
PEAK_MEMORY = Workload("peak memory", "MB", "peak_megabytes", score=float)
EMBED_FILE = slow(Workload("embed 3,000 lines", "s", "first_output", lambda inputs: (inputs.text_file(3000),)))
