"""Images in chat messages."""

import base64
import io
import socket
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
import torch
import transformers
from PIL import Image

from inference import init_inference
from inference.engine.request import Request, SamplingParams, Sequence
from inference.hf.generation.generate import Generate
from inference.ops.plan.sample_batch import LogitBias

from ..cli.test_images import llava, stock_text  # noqa: F401
from ..multimodal import models
from .running import serving


def part(url):
    return {"type": "image_url", "image_url": {"url": url, "detail": "auto"}}


def image_part(data):
    return part(f"data:image/png;base64,{base64.b64encode(data).decode()}")


def ask(server, folder, names, **options):
    content = [*(image_part((folder / f"{name}.png").read_bytes()) for name in names), {"type": "text", "text": "Hi"}]
    banned = dict.fromkeys(transformers.GenerationConfig.from_pretrained(folder).suppress_tokens, -100)
    return server.chat(content, max_tokens=6, logit_bias=banned, **options)


@pytest.mark.parametrize("fused", [True, False])
def test_each_image_gets_stocks_answer(fused, llava):  # noqa: F811
    cases = ["a", "b", "ab", "a", ""]
    expected = [stock_text(llava, f"Q:{'<image>' * len(names)}Hi A:", *names) for names in cases[:-1]]
    assert len(set(expected)) > 1
    with serving(llava, replace_with_kernel_inject=fused) as server, ThreadPoolExecutor(5) as pool:
        assert (server.served.generator.engine is not None) == fused
        answers = list(pool.map(lambda names: ask(server, llava, names), cases))
        assert [answer.choices[0].message.content for answer in answers[:-1]] == expected
        assert [answer.usage.prompt_tokens for answer in answers] == [11, 11, 15, 11, 7]
        assert ask(server, llava, "ab").usage.prompt_tokens_details.cached_tokens == (14 if fused else 0)


def test_the_server_fetches_nothing_and_refuses_huge_images(llava):  # noqa: F811
    Image.new("1", (10_000, 10_000)).save(huge := io.BytesIO(), "PNG")
    with serving(llava) as server, socket.create_server(("127.0.0.1", 0)) as listener:
        for content, cause in [
            ([part(f"http://127.0.0.1:{listener.getsockname()[1]}/a.png")], "not a data URL"),
            ([part((llava / "a.png").as_uri())], "not a data URL"),
            ([image_part(huge.getvalue())], "the limit is 52,000,000"),
            ([image_part(bytes(6 << 20))], "format is not one of"),  # It is past the limit for a body of text.
            ([image_part((llava / "a.png").read_bytes())] * 33, "33 images"),
        ]:
            with pytest.raises(openai.BadRequestError, match=cause):
                server.chat(content)
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()
        assert server.http.post("/v1/chat/completions", content=bytes(33 << 20)).status_code == 413


@models.quick(models.DECODERS, "qwen3_vl", "gemma3")
def test_a_prompt_with_features_gives_stocks_tokens(kind):
    """The processors of most models need torchvision, so this starts from their output."""
    inputs = models.with_images(kind, [[5, *[models.IMAGE] * 4, 7, *[models.IMAGE] * 4, 9, 10]])
    expected = models.model(kind).generate(**inputs, **models.NEW_TOKENS)
    generate = Generate.of(init_inference(models.model(kind)))
    bans = LogitBias(dict.fromkeys(models.NEW_TOKENS["suppress_tokens"], -torch.inf))
    sequence = Sequence(generate.media_prompt(inputs, None, ""), SamplingParams(6, logit_bias=bans))
    with generate.engine.submit(Request([sequence], generate.runner.model.internal_cache_layout)) as handle:
        handle.wait_until_finished()
    assert sequence.tokens == expected[0].tolist()
