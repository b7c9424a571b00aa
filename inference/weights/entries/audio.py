"""The weights of an audio frontend, which every rank keeps whole, and of the conformer's convolution."""

from collections.abc import Iterator

from ...distributed.ranks import Ranks
from ...spec import AudioFrontendSpec, BatchNormSpec, ConformerConvSpec, ConvolutionSpec, PositionalConvolution, Ref
from .entry import Entry, norm_entries

FRONTEND = "frontend"


def frontend_entries(spec: AudioFrontendSpec, width: int) -> Iterator[Entry]:
    for index, convolution in enumerate(spec.convolutions):
        name, axes = f"{FRONTEND}.convolutions.{index}", 2 if spec.bins else 1
        if convolution.is_depthwise:
            shape = convolution.outputs, 1, *[convolution.taps] * axes
            yield Entry(name, "convolution", "filters", Ref((convolution.path,)), shape)
        else:
            yield _matrix_entry(name, convolution, Ref((convolution.path,), convolution=True))
        yield from norm_entries(f"{name}.norm", convolution.norm, convolution.outputs)
    yield from norm_entries(f"{FRONTEND}.feature_norm", spec.feature_norm, spec.feature_size)
    yield Entry(f"{FRONTEND}.project", "feature projection", "linear", spec.project, (width, spec.feature_size))
    if spec.positions is not None:
        yield from _positional_entries(f"{FRONTEND}.positions", spec.positions)
    yield from norm_entries(f"{FRONTEND}.out_norm", spec.out_norm, width)


def _matrix_entry(name: str, spec: ConvolutionSpec, ref: Ref) -> Entry:
    return Entry(name, "convolution", "linear", ref, (spec.outputs, spec.taps * spec.inputs // spec.groups))


def _positional_entries(name: str, spec: PositionalConvolution) -> Iterator[Entry]:
    convolution, path = spec.convolution, spec.convolution.path
    holder, parameter = (f"{path}.parametrizations.weight", "original1") if spec.weight_norm else (path, "weight")
    yield _matrix_entry(name, convolution, Ref((holder,), parameter=parameter, bias=False, convolution=True))
    yield _vector(f"{name}.offset", path, "bias", convolution.outputs)
    if spec.weight_norm:
        magnitudes = Ref((holder,), parameter="original0", bias=False)
        yield Entry(f"{name}.magnitudes", "weight norm", "filters", magnitudes, (1, 1, convolution.taps))
    if spec.batch_norm is not None:
        yield from _batch_norm_entries(f"{name}.norm", spec.batch_norm, convolution.inputs)


def _vector(name: str, path: str, parameter: str, size: int) -> Entry:
    return Entry(name, parameter, "filters", Ref((path,), parameter=parameter, bias=False), (size,))


def _batch_norm_entries(name: str, spec: BatchNormSpec, channels: int) -> Iterator[Entry]:
    yield Entry(name, "batch norm", "norm", Ref((spec.path,)), (channels,))
    yield _vector(f"{name}.mean", spec.path, "running_mean", channels)
    yield _vector(f"{name}.variance", spec.path, "running_var", channels)


def conformer_conv_entries(name: str, op: ConformerConvSpec, width: int, ranks: Ranks) -> Iterator[Entry]:
    channels, rows, columns = op.channels, None, None
    if ranks.size > 1:
        columns = ranks.shard_range(channels)
        rows = columns, range(channels + columns.start, channels + columns.stop)
    yield Entry(f"{name}.project", "convolution input", "linear", op.project, (2 * channels, width), rows=rows)
    yield Entry(f"{name}.filters", "convolution", "filters", op.filters, (channels, 1, op.taps))
    yield from _batch_norm_entries(f"{name}.norm", op.norm, channels)
    yield Entry(f"{name}.out", "convolution output", "linear", op.out, (width, channels), columns=columns)
