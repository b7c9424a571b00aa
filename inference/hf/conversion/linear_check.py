"""The linear tier's self-check: each packed matrix against its original, and then one small input through the model.

An unknown forward may change its modules, so it runs on copies of them.
"""

import copy
import inspect
import warnings
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from itertools import chain
from typing import TYPE_CHECKING, Any

import torch
from torch.utils._pytree import tree_leaves

from ...config import DTYPE_NAMES
from ...engine.linear_tier import LinearTier
from ...families.family import UnsupportedModel
from ...ops.plan.linear import LinearOp
from ...ops.plan.projection import Projection
from ...weights.formats import Precision
from ...weights.source import TensorSource
from ..patching.parameter import PackedParameter, ReadOnlyError
from ..patching.replacement import InstanceMethod
from .casting import Casting
from .handles import Handles
from .self_check import Reference, Sample, SelfCheckError, judge, random_ids, relative_error, typical_error

if TYPE_CHECKING:
    from .origin import Origin

_ROWS, _TOKENS, _ENOUGH = 64, 8, 256
_ORDINARY_IDS = 64  # Those of images and sounds, which a model would count, lie further on.
_LARGEST_IMAGE = 600  # SAM's 1,024 pixels a side would take gigabytes.
_GONE = object()
Inputs = dict[str, torch.Tensor]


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
    for inputs in probes(model) if saved is None else [saved.batch.inputs] * bool(saved.batch.inputs):
        try:  # Ours goes first, to find a forward that writes to the matrices, which the stock copy shares.
            ours: torch.Tensor | Exception = run(_copy(model, handles, casting.copy), inputs)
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
    for inputs in probes(model):
        with suppress(Exception):
            return Sample(inputs, run(_copy(model, handles, lambda name, tensor: tensor.clone()), inputs))
    return Sample({}, torch.zeros(1))


def _stock(origin: "Origin", handles: Handles, inputs: Inputs) -> Reference | None:
    model = origin.model
    with suppress(Exception):
        twin = _copy(model, {old: old for old in handles}, lambda name, tensor: tensor.detach().clone())
        for module in twin.modules():
            size = sum(each.nbytes for each in module.parameters(recurse=False))
            module.register_forward_pre_hook(lambda *_, size=size: origin.reading(size))
        return Reference(
            "the stock model", Sample(inputs, run(twin, inputs)), format=DTYPE_NAMES.get(model.dtype, "fp32")
        )
    return None


def probes(model: Any) -> Iterator[Inputs]:
    """Inputs that the model may take, the likeliest first."""
    config, names = model.config, inspect.signature(type(model).forward).parameters
    ids = 3 + random_ids(
        min(_ORDINARY_IDS, getattr(config.get_text_config(), "vocab_size", None) or 4) - 3 or 1, 1, _TOKENS
    )
    vision, generator = getattr(config, "vision_config", config), torch.Generator().manual_seed(0)
    size = getattr(vision, "image_size", None) or 224
    shapes: dict[str, tuple[int, ...]] = {"input_values": (1, 4000)}
    sides = [size] * 2 if isinstance(size, int) else size
    if max(sides) <= _LARGEST_IMAGE:
        shapes["pixel_values"] = 1, getattr(vision, "num_channels", 3), *sides
    decoder = {"decoder_input_ids": ids} if getattr(config, "is_encoder_decoder", False) else {}
    for wanted in ["input_ids"], ["input_ids", "pixel_values"], ["pixel_values"], ["input_values"]:
        if all(name in names and name in ("input_ids", *shapes) for name in wanted):
            noise = {name: shapes[name] for name in wanted if name in shapes}
            made = {name: torch.randn(shape, generator=generator, device="cpu") for name, shape in noise.items()}
            yield dict.fromkeys(wanted, ids) | made | decoder


def run(model: Any, inputs: Inputs) -> torch.Tensor:
    """Some of its first output, on the host. A few logits would say little, so then it is its base model's."""
    seen: list[Any] = []
    model.base_model.register_forward_hook(lambda module, args, output: seen.append(output))
    given = {name: x.to(model.device, model.dtype if x.is_floating_point() else None) for name, x in inputs.items()}
    with torch.random.fork_rng(devices=[]), torch.no_grad(), warnings.catch_warnings(action="ignore"):
        torch.default_generator.manual_seed(0)
        outputs = [*tree_leaves(model.eval()(**given)), *tree_leaves(seen)]
    tensors = [each for each in outputs if isinstance(each, torch.Tensor) and each.is_floating_point()]
    chosen = next((each for each in tensors if each.numel() >= _ENOUGH), tensors[0])
    return chosen.reshape(-1, *chosen.shape[-1:])[:_ENOUGH, :_ENOUGH].float().cpu()


def _copy(model: Any, shared: Mapping[Any, Any], cast: Callable[[str, torch.Tensor], torch.Tensor]) -> Any:
    """With `shared` in place of some parameters, and none of the user's hooks or our methods."""
    memo: dict[int, Any] = {id(old): new for old, new in shared.items()}
    for name, tensor in chain(model.named_parameters(), model.named_buffers()):
        if id(tensor) not in memo:
            values = cast(name, tensor)
            memo[id(tensor)] = torch.nn.Parameter(values, False) if isinstance(tensor, torch.nn.Parameter) else values
    for module in model.modules():
        memo |= {id(hooks): _own_hooks(hooks) for hooks in (module._forward_hooks, module._forward_pre_hooks)}
        memo |= {id(each): each.detach() for each in vars(module).values() if getattr(each, "grad_fn", None)}
        memo |= {id(each): _GONE for each in vars(module).values() if isinstance(each, InstanceMethod)}
    twin = copy.deepcopy(model, memo)
    for module in twin.modules():
        for name in [name for name, each in vars(module).items() if each is _GONE]:
            delattr(module, name)
    return twin


def _own_hooks(hooks: Mapping[int, Any]) -> OrderedDict[int, Any]:
    """Those by which pruning and the older weight norm compute a weight, and transformers collects outputs."""
    authors = "torch.nn.utils", "transformers."
    return OrderedDict(each for each in hooks.items() if getattr(each[1], "__module__", "").startswith(authors))
