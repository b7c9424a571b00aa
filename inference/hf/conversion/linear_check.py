"""The linear tier's self-check: one small input through the converted model and through the stock model in fp32."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import cache
from typing import TYPE_CHECKING, Any

import torch
from torch.utils._pytree import tree_leaves

from ...config import Batches
from ...families.family import UnsupportedModel
from ...ops.plan.linear import torch_linear
from .. import traits
from ..inputs import Request, call, from_batch, moved
from ..patching.parameter import PackedParameter, ReadOnlyError
from . import clone_model, tolerance
from .casting import Casting
from .check_inputs import Reference, Sample
from .fp32_model import Fp32Model, Noise
from .handles import Handles, PackedPart

if TYPE_CHECKING:
    from .origin import Origin

_SAMPLE_SIZE, _PRODUCT_ROWS = 256, 32


def check(
    origin: "Origin", parts: Sequence[PackedPart], handles: Handles, casting: Casting, batches: Batches | None
) -> None:
    """Run the self-check. The last of `parts` is the linear tier's. If the stock model accepts none of our inputs,
    nothing is compared. We can make up none for a plain module, so it gets the first of the user's `batches`."""
    model, store = origin.model, parts[-1].store
    _check_products(parts[-1], handles)
    recorded = next(iter(origin.recorded_references()), None)
    if recorded is not None and not recorded.batch.inputs:
        return

    def run_stock(inputs: Request, noise: Noise | None = None) -> torch.Tensor:
        stock = Fp32Model(origin, parts)  # A new one each time, since a forward may change its modules.
        stock.hooks.noise = noise
        return run(stock.module, inputs)

    if traits.is_plain_module(model):
        candidates: Iterable[Request] = [from_batch(batches.inputs[0], model)] if batches else []
    else:
        candidates = clone_model.probes(model) if recorded is None else [recorded.batch.inputs]
    for inputs in candidates:
        try:
            ours: torch.Tensor | Exception = run(clone_model.copy(model, handles, casting.copy), inputs)
        except ReadOnlyError as error:
            raise UnsupportedModel(f"The forward of {type(model).__name__} writes to its own weights") from error
        except MemoryError:
            raise
        except Exception as error:  # Each model refuses an input in its own way.
            ours = error
        if isinstance(ours, Exception):
            if recorded is None and not _stock_accepts(origin, handles, inputs):
                if traits.is_plain_module(model):
                    raise ValueError(f"{type(model).__name__} does not take batch 0 of calibrate: {ours!r}") from ours
                continue
            raise tolerance.refusal(model, store, f"on packed linear layers, its forward raised {ours!r}") from ours
        break
    else:
        return
    exact = cache(lambda: run_stock(inputs))
    reference = recorded or Reference("the stock model", Sample(inputs, exact()))
    if (expected := reference.batch.hidden).isfinite().all():
        forward_error = tolerance.median_error([ours], [expected]) if ours.shape == expected.shape else torch.inf
        tolerance.require_close(
            parts[-1],
            {"the forward": forward_error},
            reference,
            lambda noise: tolerance.p90_error(run_stock(inputs, noise), exact()),
            casting.computing_dtypes(model),
        )


def _check_products(part: PackedPart, handles: Handles) -> None:
    """Check a product with each handle against plain torch. The stock model's copy multiplies through handles too, so
    the comparison of the two models would miss a fault in their dispatch."""
    generator = torch.Generator().manual_seed(0)
    for entry in part.entries:
        handle, packed = handles[part.model.get_parameter(entry.name)], part.store.matrices[entry.name]
        weight = handle[0] if handle.dim() == 3 else handle
        weight = weight.T if entry.ref.transposed else weight
        x = torch.randn(3, packed.inputs, generator=generator, dtype=torch.float32, device="cpu").to(handle.device)
        x = (x / packed.parts.get("columns", 1)).to(handle.dtype)  # Calibration expects inputs of these sizes.
        expected = x.float() @ packed[0 : min(_PRODUCT_ROWS, len(weight))].T
        error = tolerance.median_error([torch_linear(x, weight)[:, : expected.shape[1]]], [expected])
        if expected.isfinite().all() and not error <= tolerance.LIMITS["int8"]:
            cause = f"a product with {entry.name} differs from torch's by a relative error of {error:.3g}"
            raise tolerance.refusal(part.model, part.store, cause)


def record(model: Any) -> Sample:
    """Return a converted model's results, for a packed folder. It has no inputs if the model takes none of ours."""
    handles = {weight: weight for weight in model.parameters() if isinstance(weight, PackedParameter)}
    for inputs in clone_model.probes(model):
        with suppress(Exception):
            return Sample(inputs, run(clone_model.copy(model, handles, lambda name, tensor: tensor.clone()), inputs))
    return Sample({}, torch.zeros(1))


def _stock_accepts(origin: "Origin", handles: Handles, inputs: Request) -> bool:
    """Tell whether the stock model accepts the inputs. It runs on the original parameters, since the handles may be
    what the forward fails on."""
    with suppress(Exception):
        run(clone_model.copy(origin.model, {old: old for old in handles}, lambda name, x: x.detach().clone()), inputs)
        return True
    return False


def run(model: Any, inputs: Request) -> torch.Tensor:
    """Run the model and return a slice of its first output, on the host. A few logits would say little, so in that case
    return the base model's output."""
    base_outputs: list[Any] = []
    traits.base_model(model).register_forward_hook(lambda module, args, output: base_outputs.append(output))
    with clone_model.running(traits.device(model)):
        outputs = [*tree_leaves(call(model.eval(), moved(inputs, model))), *tree_leaves(base_outputs)]
    tensors = [output for output in outputs if isinstance(output, torch.Tensor) and output.is_floating_point()]
    if not tensors:  # A plain module may return anything.
        return torch.zeros(1, 1, dtype=torch.float32, device="cpu")
    chosen = next((tensor for tensor in tensors if tensor.numel() >= _SAMPLE_SIZE), tensors[0])
    return torch.atleast_2d(chosen).flatten(0, -2)[:_SAMPLE_SIZE, :_SAMPLE_SIZE].float().cpu()
