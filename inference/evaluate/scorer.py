"""Scores one back end and dtype after another against stock transformers in fp32."""

from dataclasses import dataclass
from typing import Any

import torch

from .. import env
from ..config import DTYPE_NAMES, InferenceConfig, load_config
from ..hf.checkpoint import Checkpoint, decode_plainly
from . import layer_errors
from .agreement import DecoderAgreement, EncoderAgreement
from .lambada import Lambada

# Several times what rounding to each format costs on real models, and far below what a fault costs.
MAX_KL = {"fp32": 1e-6, "fp16": 2e-3, "bf16": 5e-2, "int8": 2e-2}
MIN_COSINE = {"fp32": 0.999999, "fp16": 0.9999, "bf16": 0.999, "int8": 0.998}


@dataclass
class Scorer:
    """Holds one model at a time. The first that it scores is the reference for the others."""

    checkpoint: Checkpoint
    agreement: DecoderAgreement | EncoderAgreement
    lambada: Lambada | None = None
    by_layer: bool = False
    threshold: float | None = None
    """The greatest KL divergence of a decoder, or the least cosine of an encoder. By default the dtype's."""
    _states: list[torch.Tensor] | None = None

    def row(self, backend: str, config: InferenceConfig, with_lambada: bool = True) -> dict[str, Any]:
        dtype = DTYPE_NAMES[config.dtype or torch.float32]
        row: dict[str, Any] = {"backend": backend, "dtype": dtype}
        label = f"{backend} {dtype}"
        with torch.no_grad():
            model = self._model(backend, config)
            row |= self.agreement.score(model, label)
            if self.by_layer:
                states = layer_errors.hidden_states(model, self.agreement.rows[0])
                if self._states is None:
                    self._states = states
                else:
                    row["layers"] = layer_errors.compare(states, self._states)
            if self.lambada and with_lambada:
                row |= self.lambada.score(model, f"{label}, LAMBADA")
        if backend != "stock":
            usual = MIN_COSINE if "cosine" in row else MAX_KL
            threshold = usual[dtype] if self.threshold is None else self.threshold
            failure = self.agreement.failure(row, threshold)
            row |= {"engine": repr(model), "threshold": threshold, "failure": failure}
            row["verdict"] = "FAIL" if failure else "pass"
        return row

    def _model(self, backend: str, config: InferenceConfig) -> Any:
        if backend == "stock":
            return decode_plainly(self.checkpoint.load(config.dtype)).to(config.device)
        # The self-check would stop at the very faults that this command is run to locate.
        config = load_config(config, replace_with_kernel_inject=True, self_check=False)
        flags = env.read().without_kernels() if backend == "fallback" else env.read()
        return decode_plainly(self.checkpoint.engine(config, flags, loaded_in=torch.float32))
