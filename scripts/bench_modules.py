"""Times timm, diffusers and torch.nn architectures on the linear tier, in turns with stock fp32, on random weights.

python scripts/bench_modules.py [NAME...]  # Needs timm and diffusers.
"""

import copy
import sys
import time
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from inference import init_inference

_DTYPES, _ROUNDS = ("fp32", "bf16", "int8", "int4"), 3
Case = tuple[torch.nn.Module, tuple[Any, ...]]


def from_timm(name: str) -> Callable[[], Case]:
    def build() -> Case:
        import timm

        return timm.create_model(name), (torch.randn(1, 3, 224, 224),)

    return build


def dit() -> Case:
    from diffusers import DiTTransformer2DModel

    model = DiTTransformer2DModel(num_attention_heads=12, attention_head_dim=64, num_layers=12)
    return model, (torch.randn(1, 4, 32, 32), torch.tensor([500]), torch.tensor([1]))


def unet() -> Case:
    from diffusers import UNet2DConditionModel

    model = UNet2DConditionModel(block_out_channels=(128, 256, 512, 512), cross_attention_dim=768)
    return model, (torch.randn(1, 4, 32, 32), torch.tensor(500), torch.randn(1, 77, 768))


def transformer() -> Case:
    return torch.nn.Transformer(batch_first=True), (torch.randn(4, 64, 512), torch.randn(4, 32, 512))


CASES = {
    "ViT-B/16": from_timm("vit_base_patch16_224"),
    "Swin-T": from_timm("swin_tiny_patch4_window7_224"),
    "ConvNeXt-T": from_timm("convnext_tiny"),
    "ResNet-50": from_timm("resnet50"),
    "DiT-B/2": dit,
    "UNet": unet,
    "nn.Transformer": transformer,
}


@torch.no_grad()
def measure(name: str) -> str:
    torch.manual_seed(0)
    stock, inputs = CASES[name]()
    with warnings.catch_warnings(action="ignore"):
        models = [stock.eval(), *(init_inference(copy.deepcopy(stock), dtype=dtype) for dtype in _DTYPES)]
    expected, *outputs = (tree_leaves(model(*inputs))[0].float() for model in models)
    best = [torch.inf] * len(models)
    for _ in range(_ROUNDS):
        for index, model in enumerate(models):
            start = time.perf_counter()
            model(*inputs)
            best[index] = min(best[index], time.perf_counter() - start)
    errors = [float((output - expected).norm() / expected.norm()) for output in outputs]
    cells = [f"{best[0] / seconds:.2f}x ({error:.0e})" for seconds, error in zip(best[1:], errors, strict=True)]
    return f"| {name} | {1000 * best[0]:.0f} ms | {' | '.join(cells)} |"


if __name__ == "__main__":
    print(f"| Model | Stock fp32 | {' | '.join(_DTYPES)} |\n| --- |{' --: |' * (1 + len(_DTYPES))}")
    for case in sys.argv[1:] or CASES:
        print(measure(case), flush=True)
