"""Reference attention in float64, and the configs on which `TensorParallelAttention` is compared with it."""

import torch
import torch.nn.functional as F
from transformers.models.bloom.modeling_bloom import build_alibi_tensor

from inference import InferenceConfig

SETTINGS = {
    "plain": {"heads": 4},
    "encoder": {"heads": 4, "triangular_masking": False, "scale_attention": False},
    "alibi": {"heads": 6, "alibi": True},
    "grouped-rope": {"heads": 9, "num_kv": 3, "head_dim": 8, "rotary_dim": 4, "rope_theta": 100.0},
    "window": {"heads": 8, "num_kv": 2, "local_attention": True, "window_size": 3},
}
TOLERANCE = {"fp32": 1e-5, "fp16": 2e-3, "bf16": 2e-2, "int8": 3e-2}


def case(name, device="cpu", **execution):
    """Return a config, and a list of the QKV weight, the output weight and their biases."""
    config = InferenceConfig(hidden_size=48, **SETTINGS[name], **execution)
    rows = (config.heads + 2 * config.kv_heads) * config.head_size
    generator = torch.Generator().manual_seed(0)
    shapes = (rows, 48), (48, config.heads * config.head_size), (rows,), (48,)
    return config, [(torch.randn(shape, generator=generator) * 0.15).to(device) for shape in shapes]


def attention(config, weights, x, mask=None):
    qkv_weight, out_weight, qkv_bias, out_bias = (weight.double().cpu() for weight in weights)
    qkv = F.linear(x.double().cpu(), qkv_weight, qkv_bias).unflatten(2, (-1, config.head_size)).transpose(1, 2)
    q, k, v = qkv.split([config.heads, config.kv_heads, config.kv_heads], 1)
    k, v = (part.repeat_interleave(config.heads // config.kv_heads, 1) for part in (k, v))
    positions = torch.arange(x.shape[1])
    scores = _rotated(config, q, positions) @ _rotated(config, k, positions).mT
    scores *= config.head_size**-0.5 if config.scale_attention else 1
    if config.alibi:
        scores += build_alibi_tensor(torch.ones(1, len(positions)), config.heads, torch.float64)
    distance = positions[:, None] - positions
    hidden = ((distance < 0) & config.triangular_masking) | ((distance >= config.window_size) & config.local_attention)
    if mask is not None:
        hidden = hidden | (mask.cpu()[:, None, None] == 0)
    context = scores.masked_fill(hidden, -torch.inf).softmax(-1).nan_to_num() @ v
    return F.linear(context.transpose(1, 2).flatten(2), out_weight, out_bias).to(x.device)


def _rotated(config, x, positions):
    half = config.rotary_dim // 2
    angles = positions[:, None] * config.rope_theta ** -(torch.arange(half, dtype=torch.float64) / max(half, 1))
    rotated = torch.complex(x[..., :half], x[..., half : 2 * half]) * torch.polar(torch.ones_like(angles), angles)
    return torch.cat([rotated.real, rotated.imag, x[..., 2 * half :]], -1)
