"""`accuracy`: stock transformers in fp32 against our native and fallback paths, or against a quantized copy."""

import importlib.util
from argparse import Namespace
from pathlib import Path
from typing import Any

import torch

from .. import env, terminal
from ..config import InferenceConfig, load_config
from ..evaluate import layer_errors, texts
from ..evaluate.agreement import DecoderAgreement, EncoderAgreement, ScoreAgreement
from ..evaluate.lambada import Lambada
from . import settings
from .arguments import BACKENDS

_DEFAULT_SAMPLES, _NEW_TOKENS = 8, 64
_THRESHOLDS = {
    # Both kinds accept all three, since one command line may cover both, as in scripts/accuracy.py.
    **dict.fromkeys(["decoder", "encoder"], ("max_kl", "min_cosine", "max_score_error")),
    "text-to-text": ("max_kl",),
    "speech": ("max_kl", "max_wer"),
    "vision": ("min_cosine",),
}
COLUMNS = {
    "weights": ("Weights", ""),
    "backend": ("Back end", ""),
    "dtype": ("dtype", ""),
    "megabytes": ("MB", ",.1f"),
    "perplexity": ("Perplexity", ".3f"),
    "kl": ("Mean KL", ".2g"),
    "top1": ("Top-1", ".1%"),
    "greedy_match": ("Greedy", ".1%"),
    "same_outputs": ("Same output", ".1%"),
    "wer": ("WER", ".2%"),
    "cosine": ("Lowest cosine", ".6f"),
    "label_agreement": ("Labels", ".1%"),
    "score_error": ("Score error", ".2g"),
    "order_agreement": ("Order", ".1%"),
    "lambada_accuracy": ("LAMBADA", ".2%"),
    "lambada_perplexity": ("LAMBADA ppl", ".3f"),
    "verdict": ("Verdict", ""),
}


def run(args: Namespace) -> int:
    report = measure(args)
    results = report["results"]
    if args.json:
        terminal.print_json(report)
    else:
        lambada = f"; {report['lambada_passages']:,} LAMBADA passages" if args.lambada else ""
        reference = f"{args.original} in stock fp32" if args.original else "stock fp32"
        terminal.say(f"{args.model} against {reference}, on {report['sample']} of {report['text']}{lambada}")
        if (report["packed"] or report["quantization"]) and not args.original:
            holder = "folder" if Path(args.model).is_dir() else "download"
            terminal.say(f"Stock runs on this {holder}'s own weights. For the error of their rounding, add --original.")
        terminal.table(COLUMNS, results)
        layer_errors.show(results)
        for row in results:
            if row.get("failure"):
                terminal.say(f"FAIL: {layer_errors.label(row)}: {row['failure']}")
    if args.plot and terminal.is_first_rank():
        layer_errors.plot(results, args.model, args.plot)
    return 0 if report["passed"] else 1


def measure(args: Namespace) -> dict[str, Any]:
    """Return the report that `--json` prints."""
    if args.limit and not args.lambada:
        raise ValueError("--limit counts the passages of --lambada; --samples sets how much of --text is used")
    if args.original is not None and not args.original.strip():
        raise ValueError("--original is empty")
    if args.plot:
        _check_plot(args.plot)
    passages = texts.passages(args.text or texts.BUILT_IN_TEXT)
    pairs = texts.last_word_passages(args.lambada)[: args.limit] if args.lambada else []
    configs = [settings.resolve(args, dtype) for dtype in args.dtype or [None]]
    backends = _backends(args.backends)

    from ..evaluate.original import check_original, common_vocab_size
    from ..evaluate.scorer import Scorer
    from ..hf.checkpoint import MEASURED_KINDS, Checkpoint

    checkpoint = model = Checkpoint(args.model, MEASURED_KINDS, args.gguf_file)
    if args.original is not None:
        checkpoint = Checkpoint(args.original, MEASURED_KINDS)
        check_original(model, checkpoint)
    _check_options(args, checkpoint.kind)
    vocab_size = common_vocab_size(model, checkpoint)
    agreement, threshold, max_tokens = _agreement(args, checkpoint, passages, vocab_size)
    reference = load_config(configs[0], dtype=torch.float32, mp_size=1)
    stored_bytes = agreement.stored_bytes(getattr(checkpoint.config, "vocab_size", 0))
    checkpoint.check_request(reference, 1, max_tokens, stored_bytes)
    lambada = Lambada(checkpoint.tokenizer, pairs, checkpoint.positions, vocab_size) if pairs else None

    scorer = Scorer(checkpoint, agreement, lambada, bool(args.layers or args.plot), threshold)
    results = [scorer.row("stock", reference, with_lambada="stock" in backends)]
    if args.original is not None:
        results += _derived_rows(scorer, model, configs[0], backends)
        configs = [config for config in configs if config.dtype]
    by_dtype = {config.dtype or _own_dtype(checkpoint): config for config in configs}
    for dtype, config in by_dtype.items():
        for backend in backends:
            if backend != "stock" or dtype in (torch.float16, torch.bfloat16):
                results.append(scorer.row(backend, load_config(config, dtype=dtype)))
    if args.original is not None:
        results = [{"weights": "original"} | row for row in results]
    return {
        "model": args.model,
        "original": args.original,
        "quantization": model.quantization,
        "text": ", ".join(map(str, args.audio or args.images or [args.text or "the built-in text"])),
        "sample": agreement.summary,
        "lambada_passages": len(pairs),
        "packed": model.packed_dtype is not None,
        "results": results,
        "passed": not any(row.get("failure") for row in results),
    }


def _own_dtype(checkpoint: Any) -> torch.dtype | None:
    """Return the dtype that leaves a model's weights as they are, which is None for a quantized checkpoint."""
    return checkpoint.packed_dtype or (None if checkpoint.quantization else torch.float32)


def _derived_rows(scorer: Any, model: Any, config: InferenceConfig, backends: list[str]) -> list[dict[str, Any]]:
    """Score `--model` as it is against its original, to which the options for quantizing belong. The stock row runs
    the dequantized weights in fp32, and so has their error alone."""
    config = config.model_copy(update={"dtype": _own_dtype(model), "calibrate": None, "keep_precision": ()})
    return [scorer.row(backend, config, derived=model) for backend in backends]


def _check_options(args: Namespace, kind: str) -> None:
    settings.check_media(args, kind, required=True)
    if args.lambada and kind != "decoder":
        raise ValueError(f"--lambada needs a decoder, and {args.model} is {settings.KINDS[kind]}")
    if (args.layers or args.plot) and kind not in ("decoder", "encoder"):
        raise ValueError(f"--layers needs a decoder or a text encoder, and {args.model} is {settings.KINDS[kind]}")
    for name in "max_kl", "min_cosine", "max_score_error", "max_wer":
        if getattr(args, name) is not None and name not in _THRESHOLDS[kind]:
            raise ValueError(f"--{name.replace('_', '-')} does not apply to {args.model}, {settings.KINDS[kind]}")


def _agreement(
    args: Namespace, checkpoint: Any, passages: list[str], vocab_size: int | None
) -> tuple[Any, float | None, int]:
    """Return the comparison for this kind of model, the user's threshold if any, and the longest text's tokens."""
    from ..evaluate import requests, tasks

    if checkpoint.kind == "speech":
        windows = requests.from_audio(checkpoint, args.audio, args.samples or _DEFAULT_SAMPLES)
        new_tokens = checkpoint.config.max_target_positions // 2  # As in Whisper's own code.
        return tasks.TranscriptAgreement(windows, new_tokens, checkpoint.tokenizer, args.max_wer), args.max_kl, 1
    if checkpoint.kind == "vision":
        images, captions = requests.from_images(checkpoint, args.images[: args.samples]), []
        if hasattr(checkpoint.skeleton, "get_text_features"):  # SigLIP was trained on padded text.
            captions = requests.from_passages(
                checkpoint, passages[: len(images)], checkpoint.positions, padding="max_length"
            )
        return tasks.ImageAgreement(images, captions), args.min_cosine, 1
    length = args.length or min(256, checkpoint.positions, checkpoint.tokenizer.model_max_length)
    if checkpoint.kind == "text-to-text":
        sources = requests.from_passages(checkpoint, passages[: args.samples or _DEFAULT_SAMPLES], length)
        agreement = tasks.OutputAgreement(sources, min(_NEW_TOKENS, checkpoint.positions - 1))
        return agreement, args.max_kl, max(source["input_ids"].numel() for source in sources)
    text_agreement, threshold = _text_agreement(args, checkpoint, passages, length, vocab_size)
    return text_agreement, threshold, max(map(len, text_agreement.rows))


def _text_agreement(
    args: Namespace, checkpoint: Any, passages: list[str], length: int, vocab_size: int | None
) -> tuple[DecoderAgreement | EncoderAgreement, float | None]:
    """Choose the comparison for a decoder or a text encoder. With `--min-cosine` alone a reranker is compared by
    cosine, and with `--max-kl` an embedder that also generates is compared by KL divergence."""
    compare_as_embedder = checkpoint.sentence_files.pools and args.max_kl is None
    if checkpoint.generates and not compare_as_embedder:
        return DecoderAgreement(checkpoint.tokenizer, passages, args.samples, length, vocab_size), args.max_kl
    passages = passages if args.text else passages + texts.passages(texts.ENCODER_TEXT)
    inputs = checkpoint.tokenizer, passages, args.samples, length
    if ScoreAgreement.applies_to(checkpoint.skeleton) and (args.min_cosine is None or args.max_score_error is not None):
        return ScoreAgreement(*inputs), args.max_score_error
    return EncoderAgreement(*inputs, _sentence_pooling(checkpoint)), args.min_cosine


def _sentence_pooling(checkpoint: Any) -> torch.nn.Module | None:
    """Return the modules that a sentence embedder runs after its model, or None if they cannot run here."""
    if not checkpoint.sentence_files.pools:
        return None
    try:
        _, *later_modules = checkpoint.sentence_model("SentenceTransformer")
    except ValueError:  # The library is optional, and a module may need remote code. The report names the measure.
        return None
    return torch.nn.Sequential(*later_modules).requires_grad_(False)


def _backends(requested: list[str] | None) -> list[str]:
    no_kernels = env.read().no_kernels
    if no_kernels and "native" in (requested or ()):
        raise ValueError("--backends native was asked for, but DS_KI_FALLBACK turns every kernel off: unset it")
    return [name for name in BACKENDS if name in (requested or BACKENDS) and not (no_kernels and name == "native")]


def _check_plot(path: Path) -> None:
    if path.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise ValueError(f"--plot {path} must end in .png, .svg or .pdf")
    if not path.parent.is_dir():
        raise ValueError(f"--plot {path}: there is no folder {path.parent}")
    if importlib.util.find_spec("matplotlib") is None:
        raise ValueError("--plot needs matplotlib: pip install matplotlib")
