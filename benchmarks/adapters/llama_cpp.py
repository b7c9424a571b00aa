"""llama.cpp, built for the host and driven through its C API, as its own benchmarks drive it."""

import ctypes
import json
import os
import sys
from pathlib import Path
from typing import Any
from unittest import mock

import llama_cpp as llama
import numpy as np
from huggingface_hub import snapshot_download

from ..records import Setup
from .base import DECODE_STEPS, Adapter

_MAX_TOKENS = 512  # In one call.


class Engine(Adapter):
    version = f"llama.cpp as in llama-cpp-python {llama.__version__}"

    @staticmethod
    def export(setup: Setup, target: Path) -> None:
        _convert(setup, unquantized := target / "model.gguf")
        if setup.format != "bf16":
            params = llama.llama_model_quantize_default_params()
            params.ftype = getattr(llama, f"LLAMA_FTYPE_MOSTLY_{setup.format}")
            if llama.llama_model_quantize(bytes(unquantized), bytes(target / "quantized"), ctypes.byref(params)):
                raise RuntimeError(f"llama.cpp could not convert {unquantized} to {setup.format}")
            (target / "quantized").replace(unquantized)

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        llama.llama_backend_init()
        path = setup.folder / "model.gguf"
        self._model = llama.llama_model_load_from_file(bytes(path), llama.llama_model_default_params())
        if not self._model:
            raise RuntimeError(f"llama.cpp could not load {path}")
        self._vocabulary_size = llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(self._model))
        self._batch = llama.llama_batch_init(_MAX_TOKENS, 0, 1)
        self._context: Any = None
        self._shape: tuple[int, ...] = ()

    def close(self) -> None:
        if self._context:
            llama.llama_free(self._context)
        llama.llama_model_free(self._model)

    def _reset(self, shape: tuple[int, ...]) -> None:
        """Empty the cache. Each shape of prompt gets a context of its own size."""
        if shape == self._shape:
            llama.llama_memory_clear(llama.llama_get_memory(self._context), False)
            return
        if self._context:
            llama.llama_free(self._context)
        params = llama.llama_context_default_params()
        params.n_seq_max = shape[0]
        params.n_ctx = max(_MAX_TOKENS, shape[0] * (shape[1] + DECODE_STEPS + 1))
        params.n_batch = params.n_ubatch = _MAX_TOKENS
        params.n_threads = params.n_threads_batch = self.setup.threads
        self._context, self._shape = llama.llama_init_from_model(self._model, params), shape
        if not self._context:
            raise RuntimeError(f"llama.cpp could not make a context for a prompt of shape {shape}")

    def _evaluate(self, ids: np.ndarray, past: int, keep: int) -> None:
        batch, length = self._batch, ids.shape[1]
        batch.n_tokens = ids.size
        for index, token in enumerate(ids.ravel().tolist()):
            row, column = divmod(index, length)
            batch.token[index], batch.pos[index], batch.logits[index] = token, past + column, column >= length - keep
            batch.n_seq_id[index], batch.seq_id[index][0] = 1, row
        if status := llama.llama_decode(self._context, batch):
            raise RuntimeError(f"llama.cpp returned {status} for tokens of shape {ids.shape}")

    def step(self, ids: np.ndarray, past: int, keep: int) -> np.ndarray:
        if past == 0:
            self._reset(ids.shape)
        for start in range(0, ids.shape[1], _MAX_TOKENS):
            is_last = start + _MAX_TOKENS >= ids.shape[1]
            self._evaluate(ids[:, start : start + _MAX_TOKENS], past + start, keep if is_last else 0)
        return np.ctypeslib.as_array(llama.llama_get_logits(self._context), (len(ids), keep, self._vocabulary_size))


def _convert(setup: Setup, path: Path) -> None:
    """Run llama.cpp's converter, which writes a GGUF file in bf16."""
    sys.path.insert(0, os.environ["LLAMA_CPP_SOURCE"])
    import convert_hf_to_gguf

    options = ["--outtype=bf16", f"--outfile={path}"]
    if shape := setup.model.shape:
        source = setup.checkpoint
        _prepare_random_checkpoint(Path(source))
        options += ["--no-mtp"] if shape["model_type"].startswith("qwen3_5") else []
    else:
        source = snapshot_download(setup.checkpoint, allow_patterns=["*.json", "*.txt", "model*.safetensors"])
    with mock.patch.object(sys, "argv", ["convert", source, *options]):
        convert_hf_to_gguf.main()


def _prepare_random_checkpoint(folder: Path) -> None:
    """Tell the converter to write no tokenizer, and add what it expects of a published checkpoint."""
    import conversion

    config = json.loads((folder / "config.json").read_text())

    def set_vocab(self: Any) -> None:
        self.gguf_writer.add_tokenizer_model("none")
        self.gguf_writer.add_vocab_size(config["vocab_size"])

    conversion.get_model_class(config["architectures"][0]).set_vocab = set_vocab
    if config["model_type"] == "lfm2":  # It reads this older name.
        (folder / "config.json").write_text(json.dumps(config | {"block_ff_dim": config["intermediate_size"]}))
    if config["model_type"] == "gemma4_text":  # It cuts the embedding to the size of this file's vocabulary.
        vocabulary = {"model": {"vocab": list(range(config["vocab_size"]))}, "added_tokens": []}
        (folder / "tokenizer.json").write_text(json.dumps(vocabulary))
