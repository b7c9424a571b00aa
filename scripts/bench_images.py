"""Times questions about a photograph on SmolVLM, beside stock fp32 and llama.cpp, for docs/multimodal.md.

    python -m scripts.bench_images [--llama-server PATH --gguf MODEL.gguf --mmproj MMPROJ.gguf]

Every round has a picture that no engine has seen, and the engines take turns. Each figure is the median of the rounds.
"""

import argparse
import base64
import io
import json
import socket
import subprocess
import time
import urllib.request
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from statistics import median
from typing import Any

import torch
import transformers
from PIL import Image
from sklearn.datasets import load_sample_images

from inference import from_pretrained, init_inference, terminal
from inference.bench import speed

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
QUESTIONS = "Describe this picture in detail.", "What is the weather like?"
NEW_TOKENS, DECODE_TURNS = 64, 20
COLUMNS = {
    "engine": ("", ""),
    "tokens": ("Prompt tokens", "d"),
    "first": ("First token, ms", ",.0f"),
    "second": ("Second question, ms", ",.0f"),
    "rate": ("Decode, tokens/s", ".0f"),
}
Times = tuple[int, float, float]
"""The prompt's tokens, the seconds to the first new token, and the seconds for each later one."""


def pictures(count: int) -> list[Image.Image]:
    photos = load_sample_images().images
    return [Image.fromarray(photos[index % 2][index:, index:]) for index in range(count)]


def request(processor: Any, picture: Image.Image, question: str, split: bool) -> dict[str, torch.Tensor]:
    content = [{"type": "image"}, {"type": "text", "text": question}]
    text = processor.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)
    return dict(processor(text=text, images=[picture], do_image_splitting=split, return_tensors="pt"))


def time_generate(
    model: Any, processor: Any, split: bool, picture: Image.Image, question: str, text_only: bool
) -> Times:
    inputs = request(processor, picture, question, split)
    ids, media = inputs.pop("input_ids"), {} if text_only else inputs
    result = speed.timed_generate(model, ids, NEW_TOKENS, min_new_tokens=NEW_TOKENS, **media)
    assert result.step is not None
    return ids.shape[1], result.first, result.step


def text_stack(dtype: str) -> Any:
    """Return the model's text stack and LM head as a plain Llama."""
    whole = transformers.AutoModelForImageTextToText.from_pretrained(MODEL)
    alone = transformers.LlamaForCausalLM(whole.config.text_config).to(whole.dtype)
    alone.model, alone.lm_head, alone.generation_config = whole.model.text_model, whole.lm_head, whole.generation_config
    return init_inference(alone, dtype=dtype, speculate=False)


@contextmanager
def llama_server(args: argparse.Namespace) -> Iterator[str]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    options = ["-m", args.gguf, "--mmproj", args.mmproj, "-t", str(torch.get_num_threads()), "-np", "1", "-c", "4096"]
    command = [args.llama_server, *options, "--host", "127.0.0.1", "--port", str(port)]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            while server.poll() is None:
                with suppress(OSError):
                    _fetch(f"http://127.0.0.1:{port}/health")
                    break
                time.sleep(0.2)
            yield f"http://127.0.0.1:{port}"
        finally:
            server.terminate()


def _fetch(url: str, body: Any = None) -> Any:
    data = None if body is None else json.dumps(body).encode()
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(urllib.request.Request(url, data, {"Content-Type": "application/json"})) as response:
        return json.load(response)


def time_llama_cpp(url: str, picture: Image.Image, question: str) -> Times:
    """Return the server's own times. Like ours, they leave out the decoding and resizing of the file."""
    picture.save(file := io.BytesIO(), "PNG")
    image = {"url": f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"}
    content = [{"type": "image_url", "image_url": image}, {"type": "text", "text": question}]
    options = {"max_tokens": NEW_TOKENS, "temperature": 0, "ignore_eos": True}
    answer = _fetch(f"{url}/v1/chat/completions", {"messages": [{"role": "user", "content": content}], **options})
    times = answer["timings"]
    return answer["usage"]["prompt_tokens"], times["prompt_ms"] / 1000, times["predicted_per_token_ms"] / 1000


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dtype", default="int8")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--one-tile", action="store_true", help="do not split the picture; llama.cpp always does")
    for option in "--llama-server", "--gguf", "--mmproj":
        parser.add_argument(option)
    args, processor = parser.parse_args(), transformers.AutoProcessor.from_pretrained(MODEL)
    models = {
        "Stock fp32": transformers.AutoModelForImageTextToText.from_pretrained(MODEL, dtype=torch.float32),
        f"Ours, {args.dtype}": from_pretrained(MODEL, dtype=args.dtype, speculate=False),
        "Its text stack alone": text_stack(args.dtype),
    }
    engines: dict[str, Callable[[Image.Image, str], Times]] = {
        name: partial(time_generate, model, processor, not args.one_tile, text_only="alone" in name)
        for name, model in models.items()
    }
    with ExitStack() as stack:
        if args.llama_server:
            engines["llama.cpp"] = partial(time_llama_cpp, stack.enter_context(llama_server(args)))
        seen = pictures(args.rounds)
        rounds = [
            {name: [ask(picture, question) for question in QUESTIONS] for name, ask in engines.items()}
            for picture in seen
        ]
        # An answer takes a fraction of a second, so decoding gets more turns. Stock would run its tower in each.
        decoders = {name: ask for name, ask in engines.items() if not name.startswith("Stock")}
        turns = [{name: ask(seen[-1], QUESTIONS[0])[2] for name, ask in decoders.items()} for _ in range(DECODE_TURNS)]
    rows = []
    for name in engines:
        firsts, seconds = zip(*(times[name] for times in rounds), strict=True)
        steps = [step for *_, step in firsts + seconds] + [turn[name] for turn in turns if name in turn]
        row = {"engine": name, "tokens": firsts[0][0], "rate": 1 / median(steps)}
        waits = {"first": firsts, "second": seconds} if "alone" not in name else {}
        rows.append(row | {key: 1000 * median(wait for _, wait, _ in times) for key, times in waits.items()})
    print(terminal.markdown(COLUMNS, rows))


if __name__ == "__main__":
    main()
