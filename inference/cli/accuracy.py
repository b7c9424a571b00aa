"""`accuracy`: stock transformers in fp32 against our native and fallback paths."""

import importlib.util
from argparse import Namespace
from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from .. import env
from ..config import DTYPE_NAMES, InferenceConfig, load_config
from . import files, layer_errors, output, settings
from .agreement import DecoderAgreement, EncoderAgreement
from .arguments import BACKENDS
from .lambada import Lambada

if TYPE_CHECKING:
    from .checkpoint import Checkpoint

# Several times what rounding to each format costs on real models, and far below what a fault costs.
MAX_KL = {"fp32": 1e-6, "fp16": 2e-3, "bf16": 5e-2, "int8": 2e-2}
MIN_COSINE = {"fp32": 0.999999, "fp16": 0.9999, "bf16": 0.999, "int8": 0.998}
COLUMNS = {
    "backend": ("Back end", ""),
    "dtype": ("dtype", ""),
    "perplexity": ("Perplexity", ".3f"),
    "kl": ("Mean KL", ".2g"),
    "top1": ("Top-1", ".1%"),
    "greedy_match": ("Greedy", ".1%"),
    "cosine": ("Lowest cosine", ".6f"),
    "label_agreement": ("Labels", ".1%"),
    "lambada_accuracy": ("LAMBADA", ".2%"),
    "lambada_perplexity": ("LAMBADA ppl", ".3f"),
    "verdict": ("Verdict", ""),
}


def run(args: Namespace) -> int:
    report = measure(args)
    results = report["results"]
    if args.json:
        output.print_json(report)
    else:
        lambada = f"; {report['lambada_passages']:,} LAMBADA passages" if args.lambada else ""
        output.say(f"{args.model} against stock fp32, on {report['sample']} of {report['text']}{lambada}")
        output.table(COLUMNS, results)
        layer_errors.show(results)
        for row in results:
            if row.get("failure"):
                output.say(f"FAIL: {row['backend']} {row['dtype']}: {row['failure']}")
    if args.plot and output.is_first_rank():
        layer_errors.plot(results, args.model, args.plot)
    return 0 if report["passed"] else 1


def measure(args: Namespace) -> dict[str, Any]:
    """What `--json` prints."""
    if args.limit and not args.lambada:
        raise ValueError("--limit counts the passages of --lambada; --samples sets how much of --text is used")
    if args.plot:
        _check_plot(args.plot)
    passages = files.passages(args.text or files.BUILT_IN_TEXT)
    pairs = files.last_word_passages(args.lambada)[: args.limit] if args.lambada else []
    configs = [settings.resolve(args, dtype) for dtype in args.dtype or [None]]
    configs = [load_config(config, dtype=config.dtype or torch.float32) for config in configs]
    backends = _backends(args.backends)

    from .checkpoint import Checkpoint

    checkpoint = Checkpoint(args.model)
    if checkpoint.is_encoder and pairs:
        raise ValueError(f"--lambada needs a decoder, and {args.model} is an encoder")
    kind = EncoderAgreement if checkpoint.is_encoder else DecoderAgreement
    length = args.length or min(256, checkpoint.positions, checkpoint.tokenizer.model_max_length)
    agreement = kind(checkpoint.tokenizer, passages, args.samples, length)
    reference = load_config(configs[0], dtype=torch.float32, mp_size=1)
    longest = max(len(row) for row in agreement.rows)
    checkpoint.check_request(reference, 1, longest, agreement.stored_bytes(checkpoint.config.vocab_size))
    lambada = Lambada(checkpoint.tokenizer, pairs, checkpoint.positions) if pairs else None

    scorer = _Scorer(args, checkpoint, agreement, lambada)
    results = [scorer.row("stock", reference, with_lambada="stock" in backends)]
    for dtype, config in {config.dtype: config for config in configs}.items():
        for backend in backends:
            if backend != "stock" or dtype in (torch.float16, torch.bfloat16):
                results.append(scorer.row(backend, config))
    return {
        "model": args.model,
        "text": str(args.text or "the built-in text"),
        "sample": agreement.summary,
        "lambada_passages": len(pairs),
        "results": results,
        "passed": not any(row.get("failure") for row in results),
    }


def _backends(chosen: list[str] | None) -> list[str]:
    no_kernels = env.read().fallback == set(env.OPS)
    if no_kernels and "native" in (chosen or ()):
        raise ValueError("--backends native was asked for, but DS_KI_FALLBACK turns every kernel off: unset it")
    return [name for name in BACKENDS if name in (chosen or BACKENDS) and not (no_kernels and name == "native")]


def _check_plot(path: Path) -> None:
    if path.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise ValueError(f"--plot {path} must end in .png, .svg or .pdf")
    if not path.parent.is_dir():
        raise ValueError(f"--plot {path}: there is no folder {path.parent}")
    if importlib.util.find_spec("matplotlib") is None:
        raise ValueError("--plot needs matplotlib: pip install matplotlib")


class _Scorer:
    """Holds one model at a time. The first that it scores is the reference for the others."""

    def __init__(
        self,
        args: Namespace,
        checkpoint: "Checkpoint",
        agreement: DecoderAgreement | EncoderAgreement,
        lambada: Lambada | None,
    ) -> None:
        self._args, self._checkpoint, self._agreement, self._lambada = args, checkpoint, agreement, lambada
        self._states: list[torch.Tensor] | None = None

    def row(self, backend: str, config: InferenceConfig, with_lambada: bool = True) -> dict[str, Any]:
        dtype = DTYPE_NAMES[config.dtype or torch.float32]
        row: dict[str, Any] = {"backend": backend, "dtype": dtype}
        label = f"{backend} {dtype}"
        with env.falling_back() if backend == "fallback" else nullcontext(), torch.no_grad():
            model = self._model(backend, config)
            row |= self._agreement.score(model, label)
            if self._args.layers or self._args.plot:
                states = layer_errors.hidden_states(model, self._agreement.rows[0])
                if self._states is None:
                    self._states = states
                else:
                    row["layers"] = layer_errors.compare(states, self._states)
            if self._lambada and with_lambada:
                row |= self._lambada.score(model, f"{label}, LAMBADA")
        if backend != "stock":
            given, usual = (self._args.min_cosine, MIN_COSINE) if "cosine" in row else (self._args.max_kl, MAX_KL)
            threshold = usual[dtype] if given is None else given
            failure = self._agreement.failure(row, threshold)
            row |= {"engine": repr(model), "threshold": threshold, "failure": failure}
            row["verdict"] = "FAIL" if failure else "pass"
        return row

    def _model(self, backend: str, config: InferenceConfig) -> Any:
        from ..hf import init_inference
        from .checkpoint import decode_plainly

        if backend == "stock":
            return decode_plainly(self._checkpoint.load(config.dtype)).to(config.device)
        # The self-check would stop at the very faults that this command is run to locate.
        model = decode_plainly(self._checkpoint.load(torch.float32))
        return init_inference(model, config, replace_with_kernel_inject=True, self_check=False)
