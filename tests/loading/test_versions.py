"""Folders of every format version that a release has written. They are never rewritten or removed.

`python -m tests.loading.test_versions` adds those of a new version. Beside each folder are the logits that stock
transformers gave, in fp32, with the folder's weights.
"""

import inspect
import json
import math
from pathlib import Path

import pytest
import torch
import transformers

from inference import from_pretrained, init_inference
from inference.hf.checkpoint import ALL_KINDS, Checkpoint
from inference.hf.loading.manifest import VERSION
from inference.weights.precision import FORMATS

from .. import tiny
from ..cases import cases
from ..families.backends import MAIN, TOLERANCE
from ..families.variants import CHANGED, every_expert
from ..linear.test_composite import vision_language
from ..tasks import models
from .every_variant import EveryVariant

ROOT = Path(__file__).with_name("versions")
FOLDERS = sorted(path.parent for path in ROOT.glob("*/*/packed.json"))
TOKENS = torch.tensor([[5, 17, 3, 29, 11, 8]])


def logits_of(model):
    """Return the model's logits on fixed inputs, or its embeddings if it has no logits."""
    names, inputs = inspect.signature(model.forward).parameters, {"input_ids": TOKENS, "decoder_input_ids": TOKENS}
    if not model.can_generate() or model.config.is_encoder_decoder:
        shapes = {"pixel_values": (1, 3, 12, 12), "input_features": (1, 8, 20)}
        inputs |= {
            name: torch.arange(math.prod(shape)).sin().view(shape).to(model.dtype) for name, shape in shapes.items()
        }
    output = model(**{name: tensor.to(model.device) for name, tensor in inputs.items() if name in names})
    return models.answer(output).cpu()


def stock_logits(folder):
    return logits_of(Checkpoint(str(folder), ALL_KINDS).load(torch.float32))


@pytest.mark.filterwarnings("ignore:.*keeps its stock forward")
@pytest.mark.parametrize(
    ("folder", "device"),
    cases(FOLDERS, MAIN, quick=lambda folder, backend: backend == MAIN[0] or folder.parent.name == f"v{VERSION}"),
    indirect=["device"],
    ids=lambda value: f"{value.parent.name}-{value.name}" if isinstance(value, Path) else value,
)
def test_a_folder_of_any_version_opens_and_gives_the_recorded_logits(folder, device):
    expected = torch.tensor(json.loads(folder.with_suffix(".json").read_text()))
    logits, dtype = logits_of(from_pretrained(folder, device=device)), folder.name.rpartition("-")[2]
    assert tiny.relative_error(logits, expected) < TOLERANCE[dtype if dtype in ("fp32", "fp16", "bf16") else "int8"]
    assert tiny.relative_error(stock_logits(folder), expected) < TOLERANCE["fp32"]


def test_every_version_and_weight_format_has_a_folder():
    manifests = [json.loads((folder / "packed.json").read_text()) for folder in FOLDERS]
    assert {manifest["version"] for manifest in manifests} == set(range(1, VERSION + 1))
    matrices = [matrix for manifest in manifests for matrix in manifest["matrices"].values()]
    assert {part["format"] for matrix in matrices for part in (matrix, *matrix.get("pieces", ()))} == set(FORMATS)


def add_this_version():
    small = {"vocab_size": 32, "num_hidden_layers": 1, "max_position_embeddings": 16, "intermediate_size": 24}
    neox = tiny.model("gpt_neox", **CHANGED["gpt_neox"] | small)
    neox.gpt_neox.layers[0].attention.bfloat16().float()  # These are stored as bf16.
    text = {"vocab_size": 32, "d_model": 24}
    both = text | {"encoder_layers": 1, "decoder_layers": 1}
    built = {
        "llama-int8": tiny.model("llama", **CHANGED["llama"] | small),
        "bert-bf16": tiny.model("bert", transformers.AutoModelForSequenceClassification, **small, num_labels=9),
        "gpt2-fp16": tiny.model("gpt2", **small, n_inner=24),
        "gpt_neox-fp32": neox,
        "qwen2_moe-bf16": tiny.model("qwen2_moe", **small | every_expert("qwen2_moe")),
        "olmo2-int8": tiny.model("olmo2", **small),
        "cohere-bf16": tiny.model("cohere", **CHANGED["cohere"] | small),
        "mpnet-bf16": tiny.model("mpnet", **small),
        "albert-bf16": tiny.model("albert", **small | {"num_hidden_layers": 2}),
        "linear-int8": tiny.model("gpt2", **small, n_inner=32, activation_function="mish"),
        "linear-int4": tiny.model("gpt2", **small, n_inner=32, activation_function="mish"),
        "qwen2_moe-int4": tiny.model("qwen2_moe", **small | every_expert("qwen2_moe")),
        "bert-int4": tiny.model("bert", **small | {"num_hidden_layers": 2}),
        "llama-int4": tiny.model("llama", **small),
        "composite-bf16": vision_language("llava", **small),
        "flan_t5-fp16": models.model("flan-t5", **text, num_layers=1, num_decoder_layers=1),
        "marian-int8": models.model("marian", **both),
        "whisper-bf16": models.model("whisper", **both, max_source_positions=10),
        "clip-int8": models.model("clip", projection_dim=16),
        "dinov2-fp16": models.model("dinov2", num_hidden_layers=1, mlp_ratio=1),
    }
    (ROOT / f"v{VERSION}").mkdir(parents=True)
    for name, model in built.items():
        kept = ["*.o_proj"] if name == "llama-int4" else []
        add_folder(name, init_inference(model, dtype=name.rpartition("-")[2], keep_precision=kept))
    add_folder("llama-groupwise", EveryVariant().engine())


def add_folder(name, engine):
    engine.save_packed(folder := ROOT / f"v{VERSION}" / name)
    folder.with_suffix(".json").write_text(json.dumps(stock_logits(folder).tolist()) + "\n")


if __name__ == "__main__":
    add_this_version()
