"""Times random models of real checkpoints' shapes against llama.cpp, for docs/performance.md.

    python scripts/bench_shapes.py LLAMA_CPP_SOURCE LLAMA_CPP_BIN FOLDER [SHAPE ...]

The second folder holds llama-batched-bench and llama-quantize, built for this processor. FOLDER keeps the
checkpoints and GGUF files between runs; the largest shapes take 16 GB each. The two engines take turns, and each figure
is the median of the rounds.
"""

import argparse
import json
import statistics
import subprocess
import sys
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers

from inference import from_pretrained, terminal
from inference.bench import limits, random_model, speed

FORMATS = {"int8": "Q8_0", "int4": "Q4_0"}
COLUMNS = {"work": ("Work", ""), "ours": ("Ours, tokens/s", ",.0f"), "theirs": ("llama.cpp", ",.0f")}
COLUMNS |= {"ratio": ("Ratio", ".2f"), "bandwidth": ("Of the bandwidth", ".0%")}


def _sizes(layers: int, width: int, heads: int, kv_heads: int, head_size: int, vocabulary: int) -> dict[str, Any]:
    names = "num_hidden_layers", "hidden_size", "num_attention_heads", "num_key_value_heads", "head_dim", "vocab_size"
    return dict(zip(names, (layers, width, heads, kv_heads, head_size, vocabulary), strict=True))


_TIED = {"tie_word_embeddings": True}
_QWEN3_5_ROPE = {
    "rope_type": "default",
    "rope_theta": 1e7,
    "partial_rotary_factor": 0.25,
    "mrope_section": [11, 11, 10],
}
SHAPES: dict[str, dict[str, Any]] = {
    "Qwen3.5-0.8B": _sizes(24, 1024, 8, 2, 256, 248_320)
    | {"model_type": "qwen3_5_text", "intermediate_size": 3584, "linear_num_value_heads": 16, **_TIED}
    | {"rope_parameters": _QWEN3_5_ROPE},
    "Qwen3.5-35B-A3B-4-layers": _sizes(4, 2048, 16, 2, 256, 248_320)
    | {"model_type": "qwen3_5_moe_text", "num_experts": 256, "num_experts_per_tok": 8, "moe_intermediate_size": 512}
    | {"rope_parameters": _QWEN3_5_ROPE},
    "Gemma-4-E2B": _sizes(35, 1536, 8, 1, 256, 262_144)
    | {"model_type": "gemma4_text", "intermediate_size": 6144, "num_kv_shared_layers": 20, "use_double_wide_mlp": True}
    | {"layer_types": (["sliding_attention"] * 4 + ["full_attention"]) * 7, "final_logit_softcapping": 30.0},
    "gpt-oss-20b-4-layers": _sizes(4, 2880, 64, 8, 64, 201_088) | {"model_type": "gpt_oss", "num_local_experts": 32},
    "LFM2-350M": _sizes(16, 1024, 16, 8, 64, 65_536)
    | {"model_type": "lfm2", "intermediate_size": 4608, "block_auto_adjust_ff_dim": False}
    | {"full_attn_idxs": [2, 5, 8, 10, 12, 14]},
    "Qwen3-0.6B": _sizes(28, 1024, 16, 8, 128, 151_936) | {"model_type": "qwen3", "intermediate_size": 3072, **_TIED},
}
# A random checkpoint has no tokenizer, so the converter is told to write none.
CONVERT = """
import json, pathlib, sys
sys.path.insert(0, sys.argv.pop(1))
import conversion, convert_hf_to_gguf
config = json.loads(pathlib.Path(sys.argv[1], "config.json").read_text())
def set_vocab(self):
    self.gguf_writer.add_tokenizer_model("none")
    self.gguf_writer.add_vocab_size(config["vocab_size"])
conversion.get_model_class(config["architectures"][0]).set_vocab = set_vocab
# Gemma's converter cuts the embedding to the size of this file's vocabulary.
tokenizer = pathlib.Path(sys.argv[1], "tokenizer.json")
tokenizer.write_text(json.dumps({"model": {"vocab": list(range(config["vocab_size"]))}, "added_tokens": []}))
convert_hf_to_gguf.main()
tokenizer.unlink()
"""


class Work(NamedTuple):
    rows: int
    prompt: int
    decode: int
    rounds: int
    labels: tuple[str | None, str]
    """The names of its prefill and of its decode in the table."""


WORKS = {
    "short": Work(1, 512, 64, 3, ("Prefill of 512", "Decode after 512")),
    "long": Work(1, 4096, 64, 1, ("Prefill of 4,096", "Decode after 4,096")),
    "batch": Work(8, 16, 16, 3, (None, "Decode, batch of 8")),
}


def write_files(shape: str, folder: Path, source: Path, binaries: Path) -> None:
    """Save the checkpoint in bf16, and a GGUF file of it in each format."""
    fields = dict(SHAPES[shape])
    config = transformers.AutoConfig.for_model(fields.pop("model_type"), **fields)
    if not (folder / "config.json").exists():
        random_model.build(config, torch.bfloat16).save_pretrained(folder, max_shard_size="1GB")
    if config.model_type == "lfm2":  # The converter reads this older name.
        saved = json.loads((folder / "config.json").read_text()) | {"block_ff_dim": config.intermediate_size}
        (folder / "config.json").write_text(json.dumps(saved))
    unquantized = folder / "bf16.gguf"
    options = ["--outtype=bf16", f"--outfile={unquantized}", *["--no-mtp"] * config.model_type.startswith("qwen3_5")]
    subprocess.run([sys.executable, "-c", CONVERT, source, folder, *options], check=True, stdout=sys.stderr)
    for name in FORMATS.values():
        quantize: list[Path | str] = [binaries / "llama-quantize", unquantized, folder / f"{name}.gguf", name]
        subprocess.run(quantize, check=True, stdout=sys.stderr)
    unquantized.unlink()


def llama_cpp_rates(binaries: Path, file: Path, work: Work) -> list[float]:
    """Return tokens a second in prefill and in decode."""
    options = {"-m": file, "-t": torch.get_num_threads(), "-c": work.rows * (work.prompt + 256), "-npl": work.rows}
    options |= {"-npp": work.prompt, "-ntg": work.decode, "--output-format": "jsonl"}
    command = [str(binaries / "llama-batched-bench"), *(str(word) for pair in options.items() for word in pair)]
    output = subprocess.check_output(command, text=True, stderr=subprocess.DEVNULL)
    result = json.loads(next(line for line in output.splitlines() if line.startswith("{")))
    return [result["speed_pp"], result["speed_tg"]]


def our_rates(engine: Any, work: Work) -> list[float]:
    prompts = torch.randint(3, engine.module.config.vocab_size, (work.rows, work.prompt))
    timed = speed.timed_generate(engine, prompts, 1 + work.decode, eos_token_id=None)
    assert timed.step is not None
    return [prompts.numel() / timed.first, work.rows / timed.step]


def compare(engine: Any, binaries: Path, file: Path, work: Work) -> list[dict[str, Any]]:
    bandwidth, readings = limits.bandwidth(torch.device("cpu")), []
    for _ in range(work.rounds):
        readings.append((our_rates(engine, work), bandwidth.read(1), llama_cpp_rates(binaries, file, work)))
    rows = []
    for index, label in enumerate(work.labels):
        pairs = [(ours[index], theirs[index], ours[index] / theirs[index]) for ours, _, theirs in readings]
        medians = map(statistics.median, zip(*pairs, strict=True))
        rows.append({"work": label, **dict(zip(("ours", "theirs", "ratio"), medians, strict=True))})
    if work.rows == 1 and work.prompt <= 512:  # Otherwise the weights are not all that a step waits for.
        size = speed.streamed_bytes(engine, screened=True)
        rows[1]["bandwidth"] = statistics.median(ours[1] * size / limit for ours, limit, _ in readings)
    return [row for row in rows if row["work"]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in "source", "binaries", "folder":
        parser.add_argument(name, type=Path)
    parser.add_argument("shapes", nargs="*", default=list(SHAPES), metavar="shape", help=", ".join(SHAPES))
    parser.add_argument("--works", nargs="+", default=list(WORKS), choices=WORKS)
    args, rows = parser.parse_args(), []
    for shape in args.shapes:
        if not (folder := args.folder / shape).joinpath("Q4_0.gguf").exists():
            write_files(shape, folder, args.source, args.binaries)
        for dtype, gguf_type in FORMATS.items():
            engine = from_pretrained(folder, dtype=dtype, **speed.TIMING_CONFIG)
            our_rates(engine, WORKS["short"])
            for work in args.works:
                results = compare(engine, args.binaries, folder / f"{gguf_type}.gguf", WORKS[work])
                rows += [{"shape": shape, "format": f"{dtype} / {gguf_type}"} | row for row in results]
                print(*rows[-len(results) :], sep="\n", file=sys.stderr)
            del engine
    print(terminal.markdown({"shape": ("Shape", ""), "format": ("Formats", "")} | COLUMNS, rows))


if __name__ == "__main__":
    main()
