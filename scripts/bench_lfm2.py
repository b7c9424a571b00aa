"""Times a random model of LFM2-350M's shape against llama.cpp, for docs/performance.md.

    python scripts/bench_lfm2.py LLAMA_CPP_SOURCE LLAMA_CPP_BIN

The second folder holds llama-bench and llama-quantize, built for this processor. The two engines take turns, and each
figure is the median of the rounds.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
import transformers

from inference import from_pretrained, terminal
from inference.bench import random_model, speed

ROUNDS, PREFILL_TOKENS, DECODE_TOKENS = 5, 512, 64
FORMATS = {"int8": "Q8_0", "int4": "Q4_0"}
CONFIG = transformers.Lfm2Config(
    hidden_size=1024,
    intermediate_size=4608,
    block_auto_adjust_ff_dim=False,
    num_hidden_layers=16,
    num_attention_heads=16,
    full_attn_idxs=[2, 5, 8, 10, 12, 14],
)
# A random checkpoint has no tokenizer, so the converter is told to write none.
CONVERT = """
import sys
sys.path.insert(0, sys.argv.pop(1))
import convert_hf_to_gguf
from conversion.lfm2 import LFM2Model
def set_vocab(self):
    self.gguf_writer.add_tokenizer_model("none")
LFM2Model.set_vocab = set_vocab
convert_hf_to_gguf.main()
"""


def write_files(folder: Path, source: Path, binaries: Path) -> None:
    """Save the checkpoint in bf16, and a GGUF file of it in each format."""
    random_model.build(CONFIG, torch.bfloat16).save_pretrained(folder)
    config = json.loads((folder / "config.json").read_text()) | {"block_ff_dim": CONFIG.intermediate_size}
    (folder / "config.json").write_text(json.dumps(config))
    unquantized = folder / "bf16.gguf"
    convert = [sys.executable, "-c", CONVERT, str(source), str(folder), "--outtype=bf16", f"--outfile={unquantized}"]
    subprocess.run(convert, check=True, stdout=sys.stderr)
    for name in FORMATS.values():
        subprocess.run(
            [binaries / "llama-quantize", unquantized, folder / f"{name}.gguf", name], check=True, stdout=sys.stderr
        )


def llama_cpp_rates(binaries: Path, file: Path) -> list[float]:
    """Return tokens a second in prefill and in decode."""
    options = {
        "-m": file,
        "-p": PREFILL_TOKENS,
        "-n": DECODE_TOKENS,
        "-t": torch.get_num_threads(),
        "-r": 1,
        "-o": "json",
    }
    output = subprocess.check_output(
        [binaries / "llama-bench", *(str(word) for pair in options.items() for word in pair)]
    )
    return [result["avg_ts"] for result in json.loads(output)]


def our_rates(engine: Any) -> list[float]:
    prompt = torch.randint(3, CONFIG.vocab_size, (1, PREFILL_TOKENS))
    decode = speed.timed_generate(engine, prompt[:, :1], 1 + DECODE_TOKENS, eos_token_id=None).step
    assert decode is not None
    return [PREFILL_TOKENS / speed.timed_generate(engine, prompt, 1).first, 1 / decode]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path)
    parser.add_argument("binaries", type=Path)
    args, rows = parser.parse_args(), []
    with tempfile.TemporaryDirectory() as name:
        write_files(folder := Path(name), args.source, args.binaries)
        for dtype, gguf_type in FORMATS.items():
            engine = from_pretrained(folder, dtype=dtype, **speed.TIMING_CONFIG)
            our_rates(engine)
            rounds = [
                (our_rates(engine), llama_cpp_rates(args.binaries, folder / f"{gguf_type}.gguf")) for _ in range(ROUNDS)
            ]
            for index, work in enumerate([f"Prefill of {PREFILL_TOKENS}", "Decode"]):
                pairs = [(ours[index], theirs[index], ours[index] / theirs[index]) for ours, theirs in rounds]
                medians = dict(
                    zip(("ours", "theirs", "ratio"), map(statistics.median, zip(*pairs, strict=True)), strict=True)
                )
                rows.append({"format": f"{dtype} / {gguf_type}", "work": work} | medians)
    columns = {"format": ("Formats", ""), "work": ("Work", ""), "ours": ("Ours, tokens/s", ",.0f")}
    print(terminal.markdown(columns | {"theirs": ("llama.cpp", ",.0f"), "ratio": ("Ratio", ".2f")}, rows))


if __name__ == "__main__":
    main()
