"""This library, loaded by `from_pretrained` and called from Python."""

import copy
import os
import warnings
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache, partial
from itertools import count
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch

from inference import ChatTemplate, Transcriber, families, from_pretrained, init_inference
from inference.bench import limits, speed, timer
from inference.bench.stacks import Call
from inference.bench.workloads import Workload
from inference.cached import cached_property

from . import stock
from .base import DECODE_STEPS, Batch

ADAPTER_NAMES = ["a", "b", "c", "d"]
_CPU = torch.device("cpu")


class Engine(stock.Engine):
    """The config holds `from_pretrained`'s keywords, and these: `environ`, variables to set; `linear_tier`, to run
    as if the model's family were unknown; and `lora_rank`, to add four adapters on every linear layer."""

    version = ""

    def load(self, model_class: Any, config: dict[str, Any]) -> Any:
        environ, is_linear, rank = config.pop("environ", {}), config.pop("linear_tier", 0), config.pop("lora_rank", 0)
        if self.setup.format == "gguf":
            source, config["dtype"] = str(self.setup.folder / "model.gguf"), None
        else:
            source, config["dtype"] = self.setup.checkpoint, self.setup.format
        with mock.patch.dict(os.environ, environ), mock.patch.dict(families.FAMILIES, clear=bool(is_linear)):
            engine = from_pretrained(source, model_class=model_class, **speed.TIMING_CONFIG | config)
        if rank:
            _add_adapters(engine, rank)
        return engine

    def load_pipeline(self, task: str) -> Any:
        return init_inference(super().load_pipeline(task), dtype=self.setup.format, **speed.TIMING_CONFIG)

    def megabytes(self) -> float:
        return self.model._runner.model.store.nbytes / 1e6

    def read_weights(self, ids: np.ndarray, options: dict[str, Any]) -> timer.Seconds:
        """Return the time in which decoding reads a gigabyte of weights."""
        size = speed.streamed_bytes(self.model, screened=not options.get("do_sample"))
        return timer.Seconds(self.decode(ids, **options) / size * 1e9)

    def answer(self, questions: list[str], new_tokens: int, at_once: bool) -> timer.Seconds:
        """Return the time for each token of greedy answers, with that of the prompts."""
        template = ChatTemplate(self.processor)
        prompts = [torch.tensor([template.encode([{"role": "user", "content": text}])]) for text in questions]
        generate = partial(self.model.generate, max_new_tokens=new_tokens, do_sample=False)
        start = timer.now()
        with ThreadPoolExecutor(len(prompts) if at_once else 1) as pool:
            total = sum(output.numel() for output in pool.map(generate, prompts))
        return timer.Seconds((timer.now() - start) / (total - sum(prompt.numel() for prompt in prompts)))

    def complete(self, ids: np.ndarray, new_tokens: int, threads: bool = False, adapters: bool = False) -> None:
        """Continue each row, in one batch or each on its own thread. With `adapters`, the rows have different ones."""
        names = [ADAPTER_NAMES[row % len(ADAPTER_NAMES)] for row in range(len(ids))]

        def generate(rows: slice) -> None:
            options = {"adapter_names": names[rows]} if adapters else {}
            self.model.generate(torch.from_numpy(ids[rows]), max_new_tokens=new_tokens, eos_token_id=None, **options)

        parts = [slice(row, row + 1) for row in range(len(ids))] if threads else [slice(None)]
        with ThreadPoolExecutor(len(parts)) as pool:
            list(pool.map(generate, parts))

    _endings = count()

    def follow_up(self, ids: np.ndarray, new_tokens: int) -> None:
        """Run a prompt whose last `new_tokens` differ from those of every earlier call."""
        ending = np.random.default_rng(next(self._endings)).integers(1000, size=(1, new_tokens))
        self.prefill(np.concatenate([ids, ending], axis=1))

    def transcribe(self, path: Path, words: bool) -> str:
        return Transcriber(self.model, self.processor).transcribe(path, language="en", words=words).text

    @cached_property
    def _empty_library_model(self) -> Any:
        """The stock object of sentence-transformers, around a transformer that costs nothing."""
        library_model = type(self.model.module)(self.setup.checkpoint)
        library_model[0].model = _EmptyTransformer(library_model[0].model)
        return library_model

    def library_and_forward(self, items: Sequence[Any]) -> timer.Seconds:
        """Return the least that sentence-transformers could take on our model: its own time, plus our forward's."""
        empty, forward = self._empty_library_model, self.model.module[0].model
        call = empty.encode if isinstance(items[0], str) else empty.predict
        batches = [stock.as_tensors(self.tokenize([item])) for item in items]
        with torch.inference_mode():
            forward_seconds = timer.seconds(lambda: [forward(**batch) for batch in batches])
        return timer.Seconds(forward_seconds + timer.seconds(lambda: [call([item]) for item in items]))

    def decode_limit(self, ids: np.ndarray) -> timer.Seconds:
        return self._roofline(Workload("decode", len(ids), ids.shape[1], 1 + DECODE_STEPS))

    def prefill_limit(self, ids: np.ndarray) -> timer.Seconds:
        return self._roofline(Workload("prefill", len(ids), ids.shape[1], 1))

    def encode_limit(self, batch: Batch) -> timer.Seconds:
        if (pixels := batch.get("pixel_values")) is not None:
            return self._roofline(Call("encode", stock.as_tensors(batch), len(pixels)))
        return self._roofline(Workload("encode", *batch["input_ids"].shape))

    def _roofline(self, work: Workload | Call) -> timer.Seconds:
        rates = (gauge.read(2) for gauge in _gauges(self.model.inference_config.dtype))
        return timer.Seconds(work.min_seconds(self.model, *rates) or 0)


@lru_cache(1)
def _gauges(dtype: torch.dtype) -> tuple[limits.Gauge, limits.Gauge]:
    return limits.bandwidth(_CPU), limits.arithmetic(_CPU, dtype)


def _add_adapters(engine: Any, rank: int) -> None:
    import peft

    with warnings.catch_warnings(action="ignore"):
        for name in ADAPTER_NAMES:
            engine.add_adapter(peft.LoraConfig(r=rank, target_modules="all-linear"), name)
    for path, weight in engine.named_parameters():
        if ".lora_B." in path:  # PEFT starts them at zero, which the kernels would skip.
            weight.data.normal_(0, 0.01)
    engine.set_adapter(ADAPTER_NAMES[0])
    engine.eval()


class _EmptyTransformer(torch.nn.Module):
    """Has one parameter and no inner modules, and returns zeros of the right shape."""

    def __init__(self, transformer: Any) -> None:
        super().__init__()
        self.config, self.device, self.dtype = copy.copy(transformer.config), transformer.device, transformer.dtype
        self.zeros = torch.nn.Parameter(torch.zeros(1, 512, self.config.hidden_size))

    def forward(self, input_ids: torch.Tensor, **_: Any) -> dict[str, torch.Tensor]:
        return {"last_hidden_state": self.zeros[:, : input_ids.shape[1]], "logits": self.zeros[:, 0, :1]}
