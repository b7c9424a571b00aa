"""A short padded batch and one long row through both the stock model and our path, before the model is changed."""

from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from torch.overrides import TorchFunctionMode

from ...config import DTYPE_NAMES
from ...ops.plan.sample import Sampling
from ..patching.forward import BodyForward

# Relative errors that rounding does not reach, TF32 in the stock model included. A wrong result is near 1.
LIMITS = {torch.float32: 0.02, torch.float16: 0.1, torch.bfloat16: 0.3, torch.int8: 0.3}
_SHORT, _LONG, _FARTHEST = 5, 128, 1 << 14


class SelfCheckError(RuntimeError):
    """Our path and the stock model disagree. The model was left as it was."""


def check(model: Any, body: BodyForward, generates: bool) -> None:
    """`generates` says that our own loop will take the head's output for the model's."""
    errors = measure(model, body, generates)
    weights = body.runner.model.storage.format
    for stage, error in errors.items():
        if not error <= LIMITS[weights]:
            raise SelfCheckError(
                f"{type(model).__name__} {model.name_or_path!r} failed the self-check in {DTYPE_NAMES[weights]}: "
                f"{stage} differs from transformers {transformers.__version__} by a relative error of {error:.3g}, "
                f"and the limit is {LIMITS[weights]}. The model is unchanged. Try a wider dtype; if "
                "DS_KI_FALLBACK=True passes, a kernel is at fault. self_check=False skips this check."
            )


def measure(model: Any, body: BodyForward, generates: bool) -> dict[str, float]:
    """The relative error of each stage. None is measured if the stock model's own output is not finite."""
    runner, decoder = body.runner, body.runner.model.config.triangular_masking
    inputs = _sample_inputs(body, decoder)
    hidden, logits = _stock(model, body.module, inputs, generates, model.get_output_embeddings())
    real = inputs["attention_mask"].bool()
    hidden = hidden.cpu()
    if not hidden[real].isfinite().all():
        return {}

    if decoder and body.is_causal(inputs):
        first = body.run({name: x[:, :-1] for name, x in inputs.items()} | {"use_cache": True}, None)
        step = body.run(
            inputs | {name: inputs[name][:, -1:] for name in inputs.keys() - {"attention_mask"}}, first.cache
        )
        errors = {
            "the prefill": _error(first.hidden.cpu()[real[:, :-1]], hidden[:, :-1][real[:, :-1]]),
            "a cached decode step": _error(step.hidden[:, 0], hidden[:, -1]),
        }
    else:
        errors = {"the forward": _error(body.run(inputs, None).hidden.cpu()[real], hidden[real])}
    if logits is not None:
        ours = runner.logits(hidden[real].to(runner.device), torch.float32)
        logits = logits.cpu()[real]
        # An offset common to all tokens changes no probability, and in GPT-2 is large enough to hide any fault.
        errors["the LM head"] = _error(ours - ours.mean(1, keepdim=True), logits - logits.mean(1, keepdim=True))
        if generates:
            runner.ranks.broadcast(ours)  # The picks are the first rank's, so the logits must be too.
            picks = torch.from_numpy(runner.draw(ours, Sampling())).to(ours.device)
            errors["the sampler"] = (picks != ours.argmax(1)).float().mean().item()
    return errors | _measure_far(model, body)


def _measure_far(model: Any, body: BodyForward) -> dict[str, float]:
    """Windows and rules that depend on the position show only at the end of a long row."""
    positions = _positions(body)
    length = min(_LONG, positions)
    ids = _random_ids(body.runner.model.words.outputs, 1, length)
    places, tail = torch.arange(length, device="cpu"), slice(length - max(length // 4, 1), None)
    places[tail] += positions - length
    inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "position_ids": places[None]}
    if "position_ids" not in body.__signature__.parameters:
        del inputs["position_ids"]
    expected = _stock(model, body.module, inputs)[0][:, tail]
    if not expected.isfinite().all():
        return {}
    return {"the end of a long row": _error(body.run(inputs | {"use_cache": False}, None).hidden[:, tail], expected)}


def _positions(body: BodyForward) -> int:
    """How many are sure to exist. A config may claim more than the tables and buffers hold, and some families keep
    two rows for padding."""
    module, table = body.module, body.runner.model.positions
    sizes = [_FARTHEST + 2, *(max(each.shape) for each in module.buffers() if each.dim() > 1)]
    sizes += [getattr(module.config, "max_position_embeddings", sizes[0]), sizes[0] if table is None else len(table)]
    return max(2, min(sizes) - 2)


def _random_ids(vocabulary: int, rows: int, length: int) -> torch.Tensor:
    return torch.randint(vocabulary, (rows, length), generator=torch.Generator().manual_seed(0), device="cpu")


def _sample_inputs(body: BodyForward, decoder: bool) -> dict[str, torch.Tensor]:
    """Two rows, one of them padded on the side that its kind of model pads."""
    ids = _random_ids(body.runner.model.words.outputs, 2, min(_SHORT, _positions(body)))
    mask = torch.ones_like(ids)
    mask[1, 0 if decoder else -1] = 0
    return {"input_ids": ids, "attention_mask": mask}


def _stock(model: Any, body: Any, inputs: dict[str, Any], whole: bool = False, head: Any = None) -> tuple[Any, Any]:
    """In fp32 arithmetic, the last hidden states, and the logits of the `whole` model, or else of `head` if given."""
    inputs = {name: x.to(model.device) for name, x in inputs.items()}
    inputs |= {"use_cache": False, "output_hidden_states": False, "output_attentions": False, "return_dict": True}
    seen: list[torch.Tensor] = []
    with _undisturbed(model), nullcontext() if model.dtype == torch.float32 else _InFloat32():
        body.register_forward_hook(lambda module, args, output: seen.append(output[0]))
        output = (model if whole else body)(**inputs)
        return seen[0], output.logits if whole else head and head(seen[0])


@contextmanager
def _undisturbed(model: Any) -> Iterator[None]:
    """No dropout and no hooks, for a while."""
    names = ("training", "_forward_hooks", "_forward_pre_hooks")
    saved = [(vars(module), {name: vars(module)[name] for name in names}) for module in model.modules()]
    try:
        for attributes, _ in saved:
            attributes.update(training=False, _forward_hooks=OrderedDict(), _forward_pre_hooks=OrderedDict())
        yield
    finally:
        for attributes, before in saved:
            attributes.update(before)


class _InFloat32(TorchFunctionMode):
    """Widens each weight as it is used: most CPUs multiply 16-bit matrices slowly, and they would round as we do."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is F.embedding:
            return func(*args, **kwargs).float()
        if func is F.linear:  # In pieces, so that no fp32 copy of an LM head is made.
            x, weight, bias = (*args, kwargs.get("bias"))[:3]
            result = torch.cat([F.linear(x.float(), rows.float()) for rows in weight.split(512)], -1)
            return result if bias is None else result + bias
        if func in (torch.addmm, F.layer_norm, F.rms_norm):
            args, kwargs = tuple(map(_widened, args)), {name: _widened(value) for name, value in kwargs.items()}
        return func(*args, **kwargs)


def _widened(value: Any) -> Any:
    return value.float() if isinstance(value, torch.Tensor) else value


def _error(actual: torch.Tensor, expected: torch.Tensor) -> float:
    actual, expected = actual.cpu().float(), expected.cpu().float()
    return float((actual - expected).norm() / expected.norm().clamp(min=1e-20))
