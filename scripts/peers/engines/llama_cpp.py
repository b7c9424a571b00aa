"""llama.cpp, built for the host and driven through its C API as its own benchmarks drive it. int8 is Q8_0."""

import ctypes
import subprocess
import sys
from pathlib import Path

import llama_cpp as llama
import numpy as np

from ..catalog import DECODE_STEPS, FORMATS, Model
from ..workspace import Workspace
from .base import Setting, SteppedRunner

MAX_TOKENS = 512  # in one call
FILE_TYPES = {"bf16": llama.LLAMA_FTYPE_MOSTLY_BF16, "int8": llama.LLAMA_FTYPE_MOSTLY_Q8_0}
FILE_TYPES |= {name: getattr(llama, f"LLAMA_FTYPE_MOSTLY_{name}") for name in ("Q4_0", "IQ4_NL", "Q4_K_M")}


class LlamaCpp(SteppedRunner):
    @staticmethod
    def export(model: Model, workspace: Workspace, target: Path) -> None:
        converter = workspace.llama_source / "vendor" / "llama.cpp" / "convert_hf_to_gguf.py"
        fp32 = target / "fp32.gguf"
        options = ["--outtype", "bf16" if model.is_random else "f32", "--outfile", str(fp32)]
        subprocess.run([sys.executable, str(converter), str(workspace.checkpoint(model)), *options], check=True)
        for name, file_type in FILE_TYPES.items():
            if FORMATS[name] not in model.classes:
                continue
            params = llama.llama_model_quantize_default_params()
            params.ftype = file_type
            if llama.llama_model_quantize(bytes(fp32), bytes(target / f"{name}.gguf"), ctypes.byref(params)):
                raise RuntimeError(f"llama.cpp could not convert {fp32} to {name}")
        if "fp32" not in model.classes:
            fp32.unlink()

    def __init__(self, setting: Setting) -> None:
        llama.llama_backend_init()
        self.setting = setting
        path = setting.workspace.model_dir(setting.model, "llama.cpp") / f"{setting.format}.gguf"
        self.model = llama.llama_model_load_from_file(bytes(path), llama.llama_model_default_params())
        if not self.model:
            raise RuntimeError(f"llama.cpp could not load {path}")
        self.megabytes = path.stat().st_size / 1e6
        self.vocabulary_size = llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(self.model))
        self.batch = llama.llama_batch_init(MAX_TOKENS, 0, 1)
        self.context = None
        self.shape: tuple[int, ...] = ()
        self.description = f"as in llama-cpp-python {llama.__version__}, built for the host"

    def reset(self, shape: tuple[int, ...]) -> None:
        """Empty the cache. Each shape of prompt gets a context of its own size."""
        if shape == self.shape:
            llama.llama_memory_clear(llama.llama_get_memory(self.context), False)
            return
        if self.context:
            llama.llama_free(self.context)
        params = llama.llama_context_default_params()
        params.n_seq_max = shape[0]
        params.n_ctx = max(MAX_TOKENS, shape[0] * (shape[1] + DECODE_STEPS + 1))
        params.n_batch = params.n_ubatch = MAX_TOKENS
        params.n_threads = params.n_threads_batch = self.setting.threads
        params.embeddings = not self.setting.model.is_decoder
        params.pooling_type = llama.LLAMA_POOLING_TYPE_NONE
        self.context, self.shape = llama.llama_init_from_model(self.model, params), shape
        if not self.context:
            raise RuntimeError(f"llama.cpp could not make a context for a prompt of shape {shape}")

    def evaluate(self, ids: np.ndarray, past: int, keep: int) -> None:
        rows, length = ids.shape
        batch = self.batch
        batch.n_tokens = ids.size
        tokens, positions, counts, sequences, return_logits = (
            batch.token,
            batch.pos,
            batch.n_seq_id,
            batch.seq_id,
            batch.logits,
        )
        for index, token in enumerate(ids.ravel().tolist()):
            row, column = divmod(index, length)
            tokens[index], positions[index], return_logits[index] = token, past + column, column >= length - keep
            counts[index], sequences[index][0] = 1, row
        run = llama.llama_decode if self.setting.model.is_decoder else llama.llama_encode
        if status := run(self.context, batch):
            raise RuntimeError(f"llama.cpp returned {status} for {rows} x {length} tokens")

    def step(self, ids: np.ndarray, past: int, keep: int) -> np.ndarray:
        if past == 0:
            self.reset(ids.shape)
        for start in range(0, ids.shape[1], MAX_TOKENS):
            last = start + MAX_TOKENS >= ids.shape[1]
            self.evaluate(ids[:, start : start + MAX_TOKENS], past + start, keep if last else 0)
        return np.ctypeslib.as_array(llama.llama_get_logits(self.context), (len(ids), keep, self.vocabulary_size))

    def encode(self, ids: np.ndarray) -> np.ndarray:
        # A sequence at a time: llama.cpp would attend over a whole batch as one masked sequence.
        length = ids.shape[1]
        self.reset((1, length))
        hidden = np.empty((*ids.shape, llama.llama_model_n_embd(self.model)), np.float32)
        for row, out in zip(ids, hidden, strict=True):
            self.evaluate(row[None], past=0, keep=length)
            out[:] = np.ctypeslib.as_array(llama.llama_get_embeddings(self.context), out.shape)
        return hidden


RUNNER = LlamaCpp
