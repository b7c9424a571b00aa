"""The forwards that replace the stock ones. They are objects, since `deepcopy` would share a closure."""

import inspect
import warnings
from typing import Any

import torch
from transformers import DynamicCache

from ..engine.runner import Runner
from ..models.family import ModelMap
from . import cache, compat
from .conventions import pack_for


class Replacement:
    """Stands in for one method of one module, and shows the original's signature to those who inspect it."""

    def __init__(self, module: Any, runner: Runner, method: str = "forward") -> None:
        self.module, self.runner = module, runner
        self.__name__ = method
        self.__signature__ = inspect.signature(self.stock)

    @property
    def stock(self) -> Any:
        return getattr(type(self.module), self.__name__).__get__(self.module)

    def install(self) -> None:
        setattr(self.module, self.__name__, self)


class BodyForward(Replacement):
    def __init__(self, module: Any, runner: Runner, layout: ModelMap) -> None:
        super().__init__(module, runner)
        self._output = layout.output
        self._layout = layout
        self._types_are_words = layout.types == layout.words
        parameters = self.__signature__.parameters.values()
        self._positional = [each.name for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if len(args) > len(self._positional) or not kwargs.keys().isdisjoint(self._positional[: len(args)]):
            self.__signature__.bind(*args, **kwargs)  # Raises Python's own error.
        given = dict(zip(self._positional, args, strict=False)) | kwargs
        kv_cache = compat.pop_cache(given)
        if reason := self._obstacle(given, kv_cache):
            warnings.warn(f"fused-inference cannot serve {reason}; the much slower stock forward runs", stacklevel=2)
            return self.stock(*args, **kwargs)
        return self._forward(given, kv_cache)

    def _obstacle(self, given: dict[str, Any], kv_cache: Any) -> str | None:
        if self.module.training:
            return "training mode (call eval())"
        if torch.is_grad_enabled() and getattr(given.get("inputs_embeds"), "requires_grad", False):
            return "a gradient through inputs_embeds"
        if given.get("encoder_hidden_states") is not None:
            return "cross-attention"
        if isinstance(given.get("attention_mask"), dict):
            return "a dict of attention masks"
        return None if kv_cache is None else cache.obstacle(kv_cache)

    def _option(self, given: dict[str, Any], name: str, default: Any = False) -> Any:
        value = given.get(name)
        return getattr(self.module.config, name, default) if value is None else value

    def _forward(self, given: dict[str, Any], kv_cache: Any) -> Any:
        model = self.runner.model
        ids, embeddings = given.get("input_ids"), given.get("inputs_embeds")
        leading = self._input_shape(ids, embeddings)
        shape = (leading[:-1].numel(), leading[-1])
        mask, positions, types = (
            _as_rows(given.get(name), leading) for name in ("attention_mask", "position_ids", "token_type_ids")
        )
        ids = _as_rows(ids, leading)
        if ids is not None and not ids.is_floating_point():
            model.check_ids(ids.numpy(force=True))
        if embeddings is not None:
            embeddings = embeddings.reshape(*shape, -1)
        if types is not None and self._types_are_words:
            words = self.module.get_input_embeddings()
            ids, embeddings, types = None, (words(ids) if embeddings is None else embeddings) + words(types), None

        decoder = model.config.triangular_masking
        use_cache = decoder and self._option(given, "use_cache")
        if use_cache and kv_cache is None:
            kv_cache = DynamicCache(config=self.module.config)
        buffers = None if kv_cache is None else cache.adopt(kv_cache, len(model.blocks))
        states: list[torch.Tensor] | None = [] if self._option(given, "output_hidden_states") else None
        attentions: list[torch.Tensor] | None = [] if self._option(given, "output_attentions") else None
        batch = pack_for(
            self._layout,
            shape,
            self.runner.device,
            ids=ids,
            mask=mask,
            positions=positions,
            types=types,
            past=buffers.length if buffers else 0,
            causal=decoder and self._option(given, "is_causal", True) is not False,
            restarts=kv_cache is None and (decoder or compat.encoders_split_packed_sequences()),
            probabilities=attentions,
        )
        hidden = self.runner.forward(batch, buffers, embeddings, states).view(*leading, -1)

        pooler = getattr(self.module, "pooler", None)
        output = compat.model_output(
            self._output,
            kv_cache if use_cache else None,
            last_hidden_state=hidden,
            hidden_states=None if states is None else (*states, hidden),
            attentions=None if attentions is None else tuple(attentions),
            **({} if pooler is None else {"pooler_output": pooler(hidden)}),
        )
        return output if self._option(given, "return_dict", True) else output.to_tuple()

    def _input_shape(self, ids: Any, embeddings: Any) -> torch.Size:
        if (ids is None) == (embeddings is None):
            raise ValueError("Give exactly one of input_ids and inputs_embeds")
        name, value = ("input_ids", ids) if embeddings is None else ("inputs_embeds", embeddings)
        if not isinstance(value, torch.Tensor):
            raise TypeError(f"{name} must be a tensor, not {type(value).__name__}")
        width = self.runner.model.words.inputs
        if embeddings is not None and (value.dim() < 3 or value.shape[-1] != width):
            raise ValueError(f"inputs_embeds has shape {list(value.shape)}, not [batch, length, {width}]")
        if value.dim() == 0 or value.numel() == 0:
            raise ValueError(f"{name} holds no tokens: its shape is {list(value.shape)}")
        return value.shape if embeddings is None else value.shape[:-1]


def _as_rows(values: Any, leading: torch.Size) -> Any:
    """GPT-2 takes `[length]` and `[batch, choices, length]` as well as `[batch, length]`."""
    if isinstance(values, torch.Tensor) and len(leading) != 2 and values.shape[:-1] == leading[:-1]:
        return values.reshape(-1, values.shape[-1])
    return values


class HeadForward(Replacement):
    def __call__(self, input: torch.Tensor) -> torch.Tensor:
        if torch.is_grad_enabled() and input.requires_grad:
            return self.stock(input)
        return self.runner.logits(input)


class WordsForward(Replacement):
    """Gathers the rows that are asked for, where the stock forward would unpack the whole table."""

    def __call__(self, input: torch.Tensor) -> torch.Tensor:
        model = self.runner.model
        model.check_ids(input.numpy(force=True))
        rows = model.words.gather(input.flatten().to(self.runner.device)) * model.config.embedding_scale
        return rows.to(self.runner.dtype).view(*input.shape, model.words.inputs)
