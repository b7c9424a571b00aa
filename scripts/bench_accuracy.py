"""The errors in docs/accuracy.md and docs/quantization.md, as Markdown. The reference is stock transformers in fp32."""

import argparse
import copy
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
import transformers

from inference import init_inference, terminal
from inference.bench.random_model import random_llama
from inference.cli import accuracy
from inference.cli.arguments import parse
from inference.evaluate import attribution, texts
from inference.evaluate.agreement import DecoderAgreement
from inference.hf.checkpoint import Checkpoint, reset_generation_config

DECODERS = {
    "SmolLM2-135M": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "GPT-2": "openai-community/gpt2",
    "GPT-Neo 125M": "EleutherAI/gpt-neo-125m",
}
ENCODERS = {
    "MiniLM-L6": "sentence-transformers/all-MiniLM-L6-v2",
    "all-mpnet-base-v2": "sentence-transformers/all-mpnet-base-v2",
    "BERT-base": "google-bert/bert-base-uncased",
    "ModernBERT-base": "answerdotai/ModernBERT-base",
    "ms-marco-MiniLM-L6": "cross-encoder/ms-marco-MiniLM-L6-v2",
}
DTYPES = ["fp32", "fp16", "bf16", "int8", "int4"]
SETTINGS: dict[str, dict[str, Any]] = {
    "int8, not calibrated": {"dtype": "int8", "calibrate": False},
    "int8": {"dtype": "int8"},
    "int4, not calibrated": {"dtype": "int4", "calibrate": False},
    "int4": {"dtype": "int4"},
}
INT8_CACHE_SETTINGS = {"int8, int8 cache": {"dtype": "int8", "kv_dtype": "int8"}}


def native_rows(model: str, dtypes: list[str], *options: str) -> list[dict[str, Any]]:
    request = parse(["accuracy", f"--model={model}", "--backends=native", "--dtype", *dtypes, *options])
    return accuracy.measure(request)["results"][1:]


def formats(text: Path) -> None:
    rows = []
    for label, model in (DECODERS | ENCODERS).items():
        scores = native_rows(model, DTYPES, f"--text={text}", *(["--samples=16"] if label in ENCODERS else []))
        for key in (
            ["score_error"] if "score_error" in scores[0] else ["kl", "top1"] if "kl" in scores[0] else ["cosine"]
        ):
            measure, spec = accuracy.COLUMNS[key]
            rows.append({"model": label, "measure": measure} | {row["dtype"]: format(row[key], spec) for row in scores})
    columns = {"model": ("Model", ""), "measure": ("Measure", "")} | {name: (name, "s") for name in DTYPES}
    print(terminal.markdown(columns, rows))


def lambada(text: Path) -> None:
    results = native_rows(DECODERS["GPT-Neo 125M"], ["fp32", "int8"], f"--lambada={text}")
    print(
        terminal.markdown(
            {key: column for key, column in accuracy.COLUMNS.items() if "lambada" in key or key == "dtype"}, results
        )
    )


def convert(stock: Any, settings: dict[str, Any]) -> tuple[Any, dict[str, float]]:
    model, start = copy.deepcopy(stock), time.perf_counter()
    engine = init_inference(model, **settings)
    seconds = time.perf_counter() - start
    with tempfile.TemporaryDirectory() as folder:
        engine.save_packed(folder)
        return engine, {"seconds": seconds, "mb": sum(file.stat().st_size for file in Path(folder).iterdir()) / 1e6}


def score_settings(
    name: str, text: Path, shape: tuple[int, int], settings: dict[str, dict[str, Any]]
) -> list[dict[str, Any]]:
    """Return a table row for each of `settings`.
    `keep_precision` is chosen on the built-in text, not the scored one."""
    checkpoint = Checkpoint(DECODERS[name])
    stock, rows = reset_generation_config(checkpoint.load(torch.float32)), []
    agreement = DecoderAgreement(checkpoint.tokenizer, texts.passages(text), *shape)
    agreement.score(stock, name)

    def add(label: str, options: dict[str, Any]) -> Any:
        engine, cost = convert(stock, options)
        rows.append({"model": name, "settings": label, "window": shape[1], **cost, **agreement.score(engine, label)})
        return engine

    engines = {label: add(label, options) for label, options in settings.items()}
    if "int4" in engines:
        held_out = DecoderAgreement(checkpoint.tokenizer, texts.passages(texts.BUILT_IN_TEXT), *shape)
        kept = attribution.report(stock, engines["int4"].module, held_out)["suggestion"]["keep_precision"]
        add("int4, with what `--layers` suggests", {"dtype": "int4", "keep_precision": kept})
    return rows


def quantization(text: Path) -> None:
    init_inference(Checkpoint(ENCODERS["MiniLM-L6"]).load(), dtype="int4")  # The first conversion also imports.
    rows = score_settings("SmolLM2-135M", text, (4, 256), SETTINGS)
    rows += score_settings("SmolLM2-135M", text, (1, 4096), {"int8": SETTINGS["int8"]} | INT8_CACHE_SETTINGS)
    rows += [row for name in list(DECODERS)[1:] for row in score_settings(name, text, (4, 256), SETTINGS)]
    large = random_llama().load()
    rows += [
        {"model": "1B shape", "settings": name, **convert(large, settings)[1]} for name, settings in SETTINGS.items()
    ]
    columns = {"model": ("Model", ""), "settings": ("Settings", ""), "mb": ("MB", ",.1f"), "window": ("Window", ",")}
    print(terminal.markdown(columns | {"kl": ("Mean KL", ".2g"), "seconds": ("Conversion, s", ".1f")}, rows))


if __name__ == "__main__":
    cases = {case.__name__: case for case in (formats, quantization, lambada)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case", choices=cases)
    parser.add_argument("text", type=Path)
    arguments = parser.parse_args()
    transformers.logging.disable_progress_bar()
    with torch.no_grad():
        cases[arguments.case](arguments.text)
