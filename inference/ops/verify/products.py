"""Probes of the kernels that read packed weights, and of the routing between experts."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from ...batching.step import Step
from ...runtime.abi import ACTIVATIONS, TOKEN
from ...runtime.target import Target
from ...spec.mlp import ClampedSwiglu
from ...weights.formats import BF16, FP16, FP32, WeightFormat
from ...weights.groupwise import VARIANTS, GroupwiseFormat
from ...weights.layout import Layout
from ...weights.packed import PackedWeight, Packer
from ...weights.precision import FORMATS
from ...weights.prequantized import Groups
from ...weights.quantized import INT4, INT8
from ..plan import gpu_product
from ..plan.embedding import EmbeddingOp
from ..plan.linear import LinearOp
from ..plan.moe import CombineOp, Experts, GroupedLinearOp, RouteOp, Routing, RoutingRule
from ..plan.norm import Norm
from . import lora
from .probe import TOLERANCES, Probe, Side

_HOST = torch.device("cpu")
_FORMATS = FP32, FP16, BF16, INT8, INT4
_KERNELS = {"gemv": "linear", "mma": "mma_linear", "cublas": "linear_prologue"}
_EXPERTS, _ACTIVE = 6, 2


@dataclass(frozen=True)
class _Shape:
    rows: int
    inputs: int
    outputs: int
    gated: bool = False
    norm: str = "rms_norm"
    reordered: bool = False
    """Whether a groupwise matrix has its columns in an order of their own."""


# These cover every tile height. The widest exceed any GPU's shared memory.
_SHAPES = (
    _Shape(1, 2100, 9, gated=True),
    _Shape(1, 60, 9001, norm="no_norm"),
    _Shape(1, 60000, 3, norm="layer_norm", reordered=True),
    _Shape(3, 2100, 21, norm="layer_norm"),
    _Shape(3, 15000, 3, gated=True),
    _Shape(11, 100, 139),
    _Shape(20, 1100, 13, gated=True, reordered=True),
    _Shape(50, 600, 19, norm="no_norm"),
    _Shape(gpu_product.MAX_QUANTIZED_MMA_ROWS + 1, 100, 21, gated=True, norm="layer_norm"),
)
# The groupwise formats share three sets of kernels. One format of each set takes all the shapes, and the others take
# one shape for each method.
_GROUPWISE_FORMATS = FORMATS["q4_g32_offset"], FORMATS["fp4_g32"], FORMATS["q6_g16"]
_METHOD_SHAPES = (
    _Shape(1, 150, 9, reordered=True),
    _Shape(3, 150, 9),
    _Shape(gpu_product.MAX_QUANTIZED_MMA_ROWS + 1, 100, 5, norm="no_norm", reordered=True),
)


def _packed(
    side: Side, op: str, matrix: Tensor, format: WeightFormat, gated: bool = False, reordered: bool = False
) -> PackedWeight:
    """Pack `matrix` for one side. The reference side gets the dequantized values in fp32."""
    packer, sizes = Packer(_HOST, panels=False), side.on_host(matrix.shape[1]).abs() + 0.5
    if isinstance(format, GroupwiseFormat):
        weight = _random_codes(side, matrix, format, gated, sizes.argsort() if reordered else None)
    else:
        weight = packer.pack(matrix, format, gated, mean_centered=format is INT8 and not gated, input_sizes=sizes)
    if side.target.on_torch(op):
        return packer.pack(weight.unpack(torch.float32), FP32, gated)
    return Packer(side.device, panels=False).adopt(weight)


def _random_codes(side: Side, like: Tensor, format: GroupwiseFormat, gated: bool, order: Tensor | None) -> PackedWeight:
    """Return a groupwise matrix with the shape of `like`, and weights of about the same size."""
    (rows, inputs), scheme = like.shape, format.scheme
    codes = side.on_host(rows, inputs).mul_(1e4).long().remainder_(1 << scheme.bits).byte()
    scales, offsets = side.on_host(2, rows, -(-inputs // scheme.group)) * like.std()
    groups = Groups(codes, scales / scheme.level_range[1], offsets / 2 if scheme.has_offsets else None)
    data, row_scales = format.encode_groups(groups, scheme, range(inputs))
    parts = {"scales": row_scales} | ({} if order is None else {"order": order.int()})
    return PackedWeight(format, Layout(rows // (1 + gated), inputs, gated, panels=False), data, parts)


def _probe(kernel: str, format: WeightFormat, case: str, call: partial[list[Tensor]], rounded: torch.dtype) -> Probe:
    """Return a probe whose name tells apart the formats that share a kernel."""
    case = case if format.name == format.kernel else f"{format.name}, {case}"
    return Probe(f"{kernel}_{format.kernel}", case, call, TOLERANCES[rounded])


def _product_probes(format: WeightFormat, shapes: tuple[_Shape, ...]) -> Iterator[Probe]:
    for index, shape in enumerate(shapes):
        method = gpu_product.method(format, shape.rows)
        # cuBLAS may have been told to round fp32 operands to as many bits as fp16 has.
        rounded = torch.float16 if format.exact and method == "cublas" else format.operand
        case = f"{shape.rows} x {shape.inputs} x {shape.outputs}"
        yield _probe(_KERNELS[method], format, case, partial(_product, format, shape, index), rounded)


def products() -> Iterator[Probe]:
    for format in *_FORMATS, *_GROUPWISE_FORMATS:
        yield from _product_probes(format, _SHAPES)
        for tokens in 1, 30:
            kernel = "mma_linear" if gpu_product.experts_method(format, tokens, 1) == "mma" else "grouped_linear"
            call = partial(_expert_product, format, tokens)
            yield _probe(kernel, format, f"experts of {tokens} tokens", call, format.operand)
    for format in VARIANTS:
        if format not in _GROUPWISE_FORMATS:
            yield from _product_probes(format, _METHOD_SHAPES)
    yield from lora.probes()


def _product(format: WeightFormat, shape: _Shape, index: int, side: Side) -> list[Tensor]:
    stored, inputs = shape.outputs * (1 + shape.gated), shape.inputs
    weight = _packed(side, "linear", side.on_host(stored, inputs) / inputs**0.5, format, shape.gated, shape.reordered)
    norm = None if shape.norm == "no_norm" else Norm(shape.norm, side.normal(inputs), side.normal(inputs) / 4, 1e-5)
    x, out = side.normal(shape.rows, inputs) + 0.3, side.normal(shape.rows, shape.outputs)
    options = {"norm": norm, "activation": ACTIVATIONS[index % len(ACTIVATIONS)], "residual": out}
    LinearOp(side.target)(x, weight.with_bias(side.normal(stored)), out, **options)
    return [out]


def _routed(side: Side, target: Target, tokens: int, rule: RoutingRule | None = None) -> Routing:
    """Route random logits on `target`, and return the routing on the side's device."""
    memory = torch.zeros(tokens, Routing.row_size(_EXPERTS, _ACTIVE), dtype=torch.float32, device=target.device)
    step = Step(tokens, 1, target.device)
    step.load(np.zeros(tokens, TOKEN))
    logits = side.on_host(tokens, _EXPERTS).to(target.device)
    RouteOp(target)(step, logits, Routing.within(memory, _EXPERTS, _ACTIVE), rule or RoutingRule(normalize=True))
    return Routing.within(memory.to(side.device), _EXPERTS, _ACTIVE)


def _routed_by_torch(side: Side, tokens: int) -> Routing:
    return _routed(side, replace(side.target, device=_HOST, flags=side.target.flags.without_kernels()), tokens)


def _expert_product(format: WeightFormat, tokens: int, side: Side) -> list[Tensor]:
    weight = _packed(side, "linear", side.on_host(2 * 32 * _EXPERTS, 100) / 10, format, gated=True)
    weight, activation = weight.with_bias(side.normal(weight.layout.rows)), ClampedSwiglu(1.702, 1.5)
    experts, out = Experts(weight, _EXPERTS, 20, LinearOp(side.target)), side.normal(tokens * _ACTIVE, 20)
    routing, x = _routed_by_torch(side, tokens), side.normal(tokens, 100)
    GroupedLinearOp(side.target)(x, experts, routing, out, from_tokens=True, activation=activation)
    return [out]


def routings() -> Iterator[Probe]:
    tolerance = TOLERANCES[torch.float32]
    yield Probe("route_fp32", "40 tokens", lambda side: list(vars(_routed(side, side.target, 40)).values()), tolerance)
    yield Probe("route_fp32", "groups of sigmoids", _route_in_groups, tolerance)
    yield Probe("combine_fp32", "a shared expert", _combine, tolerance)


def _route_in_groups(side: Side) -> list[Tensor]:
    scales, bias = side.normal(2, _EXPERTS)
    rule = RoutingRule(True, 2.5, scales, sigmoid=True, selection_bias=bias / 4, groups=3, active_groups=2, epsilon=0.1)
    return list(vars(_routed(side, side.target, 40, rule)).values())


def _combine(side: Side) -> list[Tensor]:
    (shared, out), routing = side.normal(2, 4, 600), _routed_by_torch(side, 4)
    results, logits = side.normal(4 * _ACTIVE, 600), side.normal(4, _EXPERTS + 1)
    CombineOp(side.target)(side.step(3), results, routing, (shared, logits), out, out)
    return [out]


def embeddings() -> Iterator[Probe]:
    for format in FP32, FP16, BF16, INT8, *VARIANTS:
        yield _probe("embedding", format, "width 150", partial(_embedding, format), torch.float32)


def _embedding(format: WeightFormat, side: Side) -> list[Tensor]:
    table, step, out = np.zeros(4, TOKEN), side.step(4), side.normal(5, 150)
    table["id"], table["position"], table["type"] = (8, 0, -1, 3), (0, 1, 2, 0), (0, 0, 1, 1)
    step.load(table)
    weight = _packed(side, "embedding", side.on_host(9, 150) + 1, format)
    EmbeddingOp(side.target)(step, out, weight, side.normal(3, 150), side.normal(2, 150), 1.5)
    return [out]
