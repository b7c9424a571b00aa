"""Scores one back end and dtype after another against stock transformers in fp32."""

from dataclasses import dataclass
from typing import Any

import torch

from .. import env
from ..config import DTYPE_NAMES, InferenceConfig, load_config
from ..hf.checkpoint import Checkpoint, reset_generation_config
from . import attribution, layer_errors
from .agreement import DecoderAgreement, EncoderAgreement
from .lambada import Lambada
from .tasks import ImageAgreement, OutputAgreement

Agreement = DecoderAgreement | EncoderAgreement | OutputAgreement | ImageAgreement


@dataclass
class Scorer:
    """Scores models, with one loaded at a time. The first that it scores is the reference for the others."""

    checkpoint: Checkpoint
    agreement: Agreement
    lambada: Lambada | None = None
    by_layer: bool = False
    threshold: float | None = None
    """The pass threshold for the agreement's measure. None selects the dtype's default."""
    _reference_states: list[torch.Tensor] | None = None

    def row(self, backend: str, config: InferenceConfig, with_lambada: bool = True) -> dict[str, Any]:
        dtype = DTYPE_NAMES[config.dtype or torch.float32]
        row: dict[str, Any] = {"backend": backend, "dtype": dtype}
        label = f"{backend} {dtype}"
        with torch.no_grad():
            model = self._model(backend, config)
            row |= self.agreement.score(model, label)
            if self.by_layer and isinstance(self.agreement, DecoderAgreement | EncoderAgreement):
                states = layer_errors.hidden_states(model, self.agreement.rows[0])
                if self._reference_states is None:
                    self._reference_states = states
                else:
                    row["layers"] = layer_errors.compare(states, self._reference_states)
                    if config.mp_size == 1 or backend == "stock":  # A shard has no whole modules to call.
                        stock = self.checkpoint.load(torch.float32).to(config.device)
                        row |= attribution.report(stock, getattr(model, "module", model), self.agreement)
            if self.lambada and with_lambada:
                row |= self.lambada.score(model, f"{label}, LAMBADA")
        if backend != "stock":
            coarsest = max(dtype, DTYPE_NAMES[config.kv_dtype or torch.float32], key=list(DTYPE_NAMES.values()).index)
            default_threshold = self.agreement.thresholds[coarsest]
            threshold = default_threshold if self.threshold is None else self.threshold
            failure = self.agreement.failure(row, threshold)
            row |= {"engine": repr(model), "threshold": threshold, "failure": failure}
            row["verdict"] = "FAIL" if failure else "pass"
        return row

    def _model(self, backend: str, config: InferenceConfig) -> Any:
        if backend == "stock":
            return reset_generation_config(self.checkpoint.load(config.dtype)).to(config.device)
        # The self-check would stop at the very faults that this command is run to locate.
        config = load_config(config, replace_with_kernel_inject=True, self_check=False)
        flags = env.read().without_kernels() if backend == "fallback" else env.read()
        return reset_generation_config(self.checkpoint.engine(config, flags))
