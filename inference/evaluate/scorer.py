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

    def row(
        self, backend: str, config: InferenceConfig, with_lambada: bool = True, derived: Checkpoint | None = None
    ) -> dict[str, Any]:
        """Score the checkpoint, or a model that was `derived` from it. A config without a dtype keeps the codes of a
        quantized one. A derived model's error is not ours, so only the user's threshold judges it."""
        checkpoint = derived or self.checkpoint
        dtype = DTYPE_NAMES[config.dtype] if config.dtype else checkpoint.quantization
        row: dict[str, Any] = {"backend": backend, "dtype": dtype} | ({"weights": "model"} if derived else {})
        label = layer_errors.label(row)
        with torch.no_grad():
            in_fp32 = derived and backend == "stock"
            model = _load(checkpoint, backend, load_config(config, dtype=torch.float32) if in_fp32 else config)
            row |= self.agreement.score(model, label)
            if self.by_layer and isinstance(self.agreement, DecoderAgreement | EncoderAgreement):
                states = layer_errors.hidden_states(model, self.agreement.rows[0])
                if self._reference_states is None:
                    self._reference_states = states
                else:
                    row["layers"] = layer_errors.compare(states, self._reference_states)
                    has_modules = config.mp_size == 1 or backend == "stock"  # A shard has no whole modules to call.
                    if has_modules and config.dtype and not derived:  # No setting changes a quantized file's matrices.
                        stock = checkpoint.load(torch.float32).to(config.device)
                        row |= attribution.report(stock, getattr(model, "module", model), self.agreement)
            if self.lambada and with_lambada:
                row |= self.lambada.score(model, f"{label}, LAMBADA")
        if backend == "stock":
            return row
        row |= {"engine": repr(model), "megabytes": sum(store.nbytes for store, _ in model._packed) / 1e6}
        if derived and self.threshold is None:
            return row
        threshold = self._default_threshold(config) if self.threshold is None else self.threshold
        failure = self.agreement.failure(row, threshold)
        return row | {"threshold": threshold, "failure": failure, "verdict": "FAIL" if failure else "pass"}

    def _default_threshold(self, config: InferenceConfig) -> float:
        """Return the threshold of the coarser of the weights' format and the cache's. The codes of a quantized
        checkpoint count as int8, since their products round activations to 8 bits too."""
        names = DTYPE_NAMES[config.dtype or torch.int8], DTYPE_NAMES[config.kv_dtype or torch.float32]
        return self.agreement.thresholds[max(names, key=list(DTYPE_NAMES.values()).index)]


def _load(checkpoint: Checkpoint, backend: str, config: InferenceConfig) -> Any:
    if backend == "stock":
        return reset_generation_config(checkpoint.load(config.dtype)).to(config.device)
    # The self-check would stop at the very faults that this command is run to locate.
    config = load_config(config, replace_with_kernel_inject=True, self_check=False)
    flags = env.read().without_kernels() if backend == "fallback" else env.read()
    return reset_generation_config(checkpoint.engine(config, flags))
