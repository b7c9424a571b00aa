"""The linear tier's self-check: each packed matrix against its original, and then one small input through the model."""

from contextlib import suppress
from typing import TYPE_CHECKING, Any

import torch
from torch.utils._pytree import tree_leaves

from ...config import DTYPE_NAMES
from ...engine.linear_tier import LinearTier
from ...families.family import UnsupportedModel
from ...ops.plan.linear import LinearOp
from ...ops.plan.projection import Projection
from ...weights.precision import Precision
from ...weights.source import TensorSource
from ..inputs import Request, moved
from ..patching.parameter import PackedParameter, ReadOnlyError
from . import twins
from .casting import Casting
from .handles import Handles
from .self_check import Reference, Sample, SelfCheckError, judge, relative_error, typical_error

if TYPE_CHECKING:
    from .origin import Origin

_ROWS, _ENOUGH = 64, 256


def check_matrices(model: Any, tier: LinearTier, weights: TensorSource) -> None:
    op, generator = LinearOp(tier.target), torch.Generator().manual_seed(0)
    for entry in tier.entries:
        original = weights.matrices[entry.name]
        rows = original[0 : min(_ROWS, original.shape[0])].cpu().float()
        x = torch.randn(3, rows.shape[1], generator=generator, dtype=torch.float32, device="cpu")
        ours = Projection(tier.store.matrices[entry.name], op, len(rows))(x.to(tier.target.device), torch.float32)
        if (expected := x @ rows.T).isfinite().all():
            judge(model, tier.store.precision, entry.name, relative_error(ours, expected), "its own weights")


def check_model(origin: "Origin", handles: Handles, casting: Casting, precision: Precision) -> None:
    """If the stock model takes none of the inputs that we can make up, there is nothing to compare."""
    model, saved = origin.model, origin.linear_reference()
    for inputs in twins.probes(model) if saved is None else [saved.batch.inputs] * bool(saved.batch.inputs):
        try:  # Ours goes first, to find a forward that writes to the matrices, which the stock copy shares.
            ours: torch.Tensor | Exception = run(twins.copy(model, handles, casting.copy), inputs)
        except ReadOnlyError as error:
            raise UnsupportedModel(f"The forward of {type(model).__name__} writes to its own weights") from error
        except MemoryError:
            raise
        except Exception as error:  # Each model refuses an input in its own way.
            ours = error
        if (reference := saved or _stock(origin, handles, inputs)) is None:
            continue
        if isinstance(ours, Exception):
            raise SelfCheckError(
                f"{type(model).__name__} failed the self-check in {precision.weights.name}: on packed linear layers, "
                f"its forward raised {ours!r}. The model is unchanged."
            ) from ours
        expected = reference.batch.hidden
        if expected.isfinite().all():
            error_size = typical_error(ours, expected) if ours.shape == expected.shape else torch.inf
            judge(model, precision, "the forward", error_size, reference.author, reference)
        return


def record(model: Any) -> Sample:
    """Of a converted model, for a packed folder. It has no inputs if the model takes none of ours."""
    handles = {each: each for each in model.parameters() if isinstance(each, PackedParameter)}
    for inputs in twins.probes(model):
        with suppress(Exception):
            return Sample(inputs, run(twins.copy(model, handles, lambda name, tensor: tensor.clone()), inputs))
    return Sample({}, torch.zeros(1))


def _stock(origin: "Origin", handles: Handles, inputs: Request) -> Reference | None:
    model = origin.model
    with suppress(Exception):
        twin = twins.copy(model, {old: old for old in handles}, lambda name, tensor: tensor.detach().clone())
        for module in twin.modules():
            size = sum(each.nbytes for each in module.parameters(recurse=False))
            module.register_forward_pre_hook(lambda *_, size=size: origin.reading(size))
        return Reference(
            "the stock model", Sample(inputs, run(twin, inputs)), format=DTYPE_NAMES.get(model.dtype, "fp32")
        )
    return None


def run(model: Any, inputs: Request) -> torch.Tensor:
    """Some of its first output, on the host. A few logits would say little, so then it is its base model's."""
    seen: list[Any] = []
    model.base_model.register_forward_hook(lambda module, args, output: seen.append(output))
    with twins.running(model.device):
        outputs = [*tree_leaves(model.eval()(**moved(inputs, model))), *tree_leaves(seen)]
    tensors = [each for each in outputs if isinstance(each, torch.Tensor) and each.is_floating_point()]
    chosen = next((each for each in tensors if each.numel() >= _ENOUGH), tensors[0])
    return chosen.reshape(-1, *chosen.shape[-1:])[:_ENOUGH, :_ENOUGH].float().cpu()
