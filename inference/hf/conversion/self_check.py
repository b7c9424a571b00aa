"""A short padded batch and one long row through both the stock model and our path, before the model is changed."""

import inspect
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from torch.overrides import TorchFunctionMode

from ...engine.runner import Runner
from ...families.family import Family, Stem
from ...ops.plan.sample import Sampling
from ...spec import StackSpec
from ...weights.entries import EMBEDDING
from ...weights.precision import Precision
from ...weights.source import TensorSource
from ..patching.forward import BodyForward
from . import piecewise

# Relative errors that rounding does not reach, TF32 in the stock model included. A wrong result is near 1.
LIMITS = {"fp32": 0.02, "fp16": 0.1, "bf16": 0.3, "int8": 0.3, "int4": 0.7}
_SHORT, _LONG, _FARTHEST = 5, 128, 1 << 14
_RECORDED_LOGITS = 256
_ENCODED = "encoder_hidden_states"
_ENCODED_SIZE = 0.2  # T5 does not scale its scores, and larger noise would make its attention a matter of near ties.
Read = Callable[[torch.Tensor], torch.Tensor]


class SelfCheckError(RuntimeError):
    """Our path and the stock model disagree. The model was left as it was."""


@dataclass(frozen=True)
class Sample:
    """A forward's arguments and its results, all on the host."""

    inputs: dict[str, torch.Tensor]
    hidden: torch.Tensor
    logits: torch.Tensor | None = None
    """Of the whole vocabulary, or of its first tokens."""
    scaled: bool = False
    """The logits are the model's, and not just its head's."""


@dataclass(frozen=True)
class Reference:
    author: str
    batch: Sample
    long_row: Sample | None = None
    """Windows and rules that depend on the position show only at its end."""
    format: str = "fp32"
    """The weight format that gave these results."""
    advice: str = "Try a wider dtype"


def stock_references(model: Any, family: Family, weights: TensorSource, generates: bool, read: Read) -> list[Reference]:
    """One for each stack. `generates` says that our own loop will take the head's output for the model's."""
    author = f"transformers {transformers.__version__}"
    return [Reference(author, *_stock_samples(model, each, weights, generates, read)) for each in family.stacks]


def _stock_samples(
    model: Any, family: Family, weights: TensorSource, generates: bool, read: Read
) -> tuple[Sample, Sample | None]:
    if family.stem is not None:
        return _stock_blocks(model, family, family.stem, read), None
    body, head = model.base_model.get_submodule(family.body), None if family.name else model.get_output_embeddings()
    vocabulary = weights.matrices[family.prefix + EMBEDDING].shape[0]
    table = weights.tensors.get(f"{family.prefix}positions.weight")
    positions = _positions(body, table)
    inputs = _batch_inputs(family.stack, vocabulary, positions)
    batch = _stock(model, body, inputs, read, generates and head is not None, head)
    length = min(_LONG, positions)
    ids, places = random_ids(vocabulary, 1, length), torch.arange(length, device="cpu")
    if table is None:  # Learned positions follow no rule, and after a jump in them GPT-Neo magnifies any rounding.
        places[_tail(length)] += positions - length
    inputs = {name: x[:1] for name, x in inputs.items()} | {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    if "position_ids" in inspect.signature(type(body).forward).parameters:
        inputs["position_ids"] = places[None]
    return batch, _stock(model, body, inputs, read)


def record(body: BodyForward) -> Sample:
    """Our own results, for a packed folder. They stand in for the stock model's when it is opened."""
    runner, model = body.runner, body.runner.model
    inputs = _batch_inputs(model.stack, model.vocabulary, _positions(body.module, model.positions))
    hidden = body.run(inputs | {"use_cache": False}, None).hidden
    logits = None if model.head is None else _logits(runner, hidden, False)[..., :_RECORDED_LOGITS].cpu()
    return Sample(inputs, hidden.float().cpu(), logits)


def check(model: Any, body: BodyForward, reference: Reference, generates: bool) -> None:
    for stage, error in _errors(body, reference, generates):
        judge(model, body.runner.model.store.precision, stage, error, reference.author, reference)


def judge(
    model: Any, precision: Precision, stage: str, error: float, author: str, reference: Reference | None = None
) -> None:
    weights = precision.weights.name
    limit = max(LIMITS[weights], LIMITS[reference.format if reference else weights])
    if not error <= limit:
        raise SelfCheckError(
            f"{type(model).__name__} {model.name_or_path!r} failed the self-check in {weights}: "
            f"{stage} differs from {author} by a relative error of {error:.3g}, "
            f"and the limit is {limit}. The model is unchanged. {(reference or Reference).advice}; if "
            "DS_KI_FALLBACK=True passes, a kernel is at fault. self_check=False skips this check."
        )


def _errors(body: BodyForward, reference: Reference, generates: bool) -> Iterator[tuple[str, float]]:
    """The relative error of each stage. None is measured if the reference itself is not finite."""
    runner, inputs, hidden = body.runner, reference.batch.inputs, reference.batch.hidden
    real = inputs["attention_mask"].bool()
    if not hidden[real].isfinite().all():
        return
    measure = typical_error if runner.model.stack.moes else relative_error
    if body.is_causal(inputs):
        before = {name: inputs[name][:, :-1] for name in ("input_ids", "attention_mask")}
        first = body.run(inputs | before | {"use_cache": True}, None)
        yield "the prefill", measure(first.hidden.cpu()[real[:, :-1]], hidden[:, :-1][real[:, :-1]])
        step = body.run(inputs | {"input_ids": inputs["input_ids"][:, -1:]}, first.cache)
        yield "a cached decode step", measure(step.hidden[:, 0], hidden[:, -1])
    else:
        yield "the forward", measure(body.run(inputs, None).hidden.cpu()[real], hidden[real])
    if reference.batch.logits is not None and runner.model.head is not None:
        ours, theirs = _logits(runner, hidden[real], reference.batch.scaled), reference.batch.logits[real]
        allowed = (~theirs[0].isneginf()).nonzero()[:, 0]  # A bias may ban tokens.
        yield "the LM head", relative_error(_centred(ours.cpu()[:, allowed]), _centred(theirs[:, allowed]))
        if generates:
            runner.ranks.broadcast(ours)  # The picks are the first rank's, so the logits must be too.
            picks = torch.tensor(runner.head.draw(ours, [Sampling().record()] * len(ours)), device=ours.device)
            yield "the sampler", (picks != ours.argmax(1)).float().mean().item()
    if (row := reference.long_row) is not None:
        tail = _tail(row.hidden.shape[1])
        if row.hidden[:, tail].isfinite().all():
            ours = body.run(row.inputs | {"use_cache": False}, None).hidden
            yield "the end of a long row", measure(ours[:, tail], row.hidden[:, tail])


def _logits(runner: Runner, hidden: torch.Tensor, scaled: bool) -> torch.Tensor:
    assert runner.model.head is not None
    return runner.logits(_fitted(hidden, runner.model.head.inputs).to(runner.device), scaled)


def _fitted(hidden: torch.Tensor, width: int) -> torch.Tensor:
    """Cut or padded, for a head that follows layers of its own."""
    return F.pad(hidden, (0, width - hidden.shape[-1]))


def _centred(logits: torch.Tensor) -> torch.Tensor:
    """An offset shared by all tokens changes no probability, and in GPT-2 is large enough to hide any fault."""
    return logits - logits.mean(1, keepdim=True)


def _tail(length: int) -> slice:
    return slice(length - max(length // 4, 1), None)


def _positions(body: Any, table: torch.Tensor | None) -> int:
    """How many are sure to exist. A config may claim more than the tables and buffers hold, and some families keep
    two rows for padding."""
    sizes = [_FARTHEST + 2, *(max(each.shape) for each in body.buffers() if each.dim() > 1)]
    sizes += [getattr(body.config, "max_position_embeddings", sizes[0]), sizes[0] if table is None else len(table)]
    return max(2, min(sizes) - 2)


def random_ids(vocabulary: int, rows: int, length: int) -> torch.Tensor:
    return torch.randint(vocabulary, (rows, length), generator=torch.Generator().manual_seed(0), device="cpu")


def _batch_inputs(stack: StackSpec, vocabulary: int, positions: int) -> dict[str, torch.Tensor]:
    """Two rows. Of tokens, one is padded on the side that its kind of model pads."""
    shape, generator = (2, min(_SHORT, positions)), torch.Generator().manual_seed(0)
    states = torch.randn(*shape, stack.hidden_size, generator=generator, dtype=torch.float32, device="cpu")
    mask = torch.ones(shape, dtype=torch.int64, device="cpu")
    if not vocabulary:
        return {"inputs_embeds": states, "attention_mask": mask}
    mask[1, 0 if stack.causal else -1] = 0
    inputs = {"input_ids": random_ids(vocabulary, *shape), "attention_mask": mask}
    return inputs | ({_ENCODED: states * _ENCODED_SIZE} if stack.reads_encoder else {})


def _stock_blocks(model: Any, family: Family, stem: Stem, read: Read) -> Sample:
    """On a few embeddings. A stem would make up to 1,500, which take a large model a minute."""
    base, inputs = model.base_model, _batch_inputs(family.stack, 0, _SHORT)
    hidden = inputs["inputs_embeds"].to(model.device)
    with _undisturbed(model), _InFloat32(read):
        for block in base.get_submodule(family.body).get_submodule(stem.blocks):
            masked = "attention_mask" in inspect.signature(block.forward).parameters
            hidden = block(hidden, None) if masked else block(hidden)
        if (norm := family.stack.final_norm) is not None:
            hidden = base.get_submodule(norm.path)(hidden)
    return Sample(inputs, hidden.cpu())


def _stock(model: Any, body: Any, inputs: dict[str, Any], read: Read, whole: bool = False, head: Any = None) -> Sample:
    """In fp32 arithmetic, the last hidden states, and the logits of the `whole` model, or else of `head` if given."""
    given = {name: x.to(model.device) for name, x in inputs.items()}
    given |= {"use_cache": False, "output_hidden_states": False, "output_attentions": False, "return_dict": True}
    if getattr(model.config, "output_router_logits", False):  # transformers would need its hooks for them.
        given["output_router_logits"] = False
    if whole and _ENCODED in given:
        given |= {f"decoder_{name}": given.pop(name) for name in ("input_ids", "attention_mask")}
        given["encoder_outputs"] = (given.pop(_ENCODED),)
    seen: list[torch.Tensor] = []
    with _undisturbed(model), _InFloat32(read):
        body.register_forward_hook(lambda module, args, output: seen.append(output[0]))
        output = (model if whole else body)(**given)
        logits = output.logits if whole else head and head(_fitted(seen[0], head.weight.shape[1]))
    return Sample(inputs, seen[0].cpu(), None if logits is None else logits.cpu(), whole)


@contextmanager
def _undisturbed(model: Any) -> Iterator[None]:
    """No dropout and no hooks for a while, and experts that multiply with `F.linear`."""
    names = ("training", "_forward_hooks", "_forward_pre_hooks")
    saved = [(vars(module), {name: vars(module)[name] for name in names}) for module in model.modules()]
    experts = model.config._experts_implementation
    try:
        model.config._experts_implementation = "eager"
        for attributes, _ in saved:
            attributes.update(training=False, _forward_hooks=OrderedDict(), _forward_pre_hooks=OrderedDict())
        yield
    finally:
        model.config._experts_implementation = experts
        for attributes, before in saved:
            attributes.update(before)


class _InFloat32(TorchFunctionMode):
    """Widens each weight as it is used: most CPUs multiply 16-bit matrices slowly, and they would round as we do."""

    def __init__(self, read: Read) -> None:
        super().__init__()
        self._read = read

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is F.embedding:
            return func(*args, **kwargs).float()
        if func is torch.Tensor.matmul and args[1].dim() == 2 < args[0].dim():  # Falcon's linear layers.
            func, args = F.linear, (args[0], args[1].T)
        if func is F.linear:
            x, weight, bias = (*args, kwargs.get("bias"))[:3]
            return piecewise.linear(x, lambda rows: self._read(weight[rows]), range(len(weight)), bias)
        if func is torch.addmm:  # Conv1D's product.
            args = (*args[:2], self._read(args[2]))
        if func in (torch.addmm, F.layer_norm, F.rms_norm):
            args, kwargs = tuple(map(_widened, args)), {name: _widened(value) for name, value in kwargs.items()}
        return func(*args, **kwargs)


def _widened(value: Any) -> Any:
    return value.float() if isinstance(value, torch.Tensor) else value


def relative_error(actual: torch.Tensor, expected: torch.Tensor) -> float:
    actual, expected = actual.cpu().float(), expected.cpu().float()
    return float((actual - expected).norm() / expected.norm().clamp(min=1e-20))


def typical_error(actual: torch.Tensor, expected: torch.Tensor) -> float:
    """That of the median row. A fault reaches them all, while rounding sends a few to another expert."""
    pairs = zip(actual.flatten(0, -2), expected.flatten(0, -2), strict=True)
    return float(torch.tensor([relative_error(*rows) for rows in pairs], device="cpu").median())
