"""The forward that replaces that of a stack: the base model, or its encoder, decoder or tower."""

import warnings
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from transformers import DynamicCache, EncoderDecoderCache

from ...batching.features import Features
from ...batching.packing import Inputs, integers_like
from ...engine.runner import Runner
from ...families.family import Family, Stem
from ...runtime.tracing import transform
from ...system import budget
from .. import compat
from . import adapter_names, cache, encoder_states, features, masked_rows, multi_axis, sharded_inputs, shared_kv, stems
from .config_watch import ConfigWatch
from .conventions import masks_by_layer_type, pack_for
from .interception import Intercepted, intercepted_runner
from .lora import StackLora, UnfusedAdapter
from .padding import unread_padding, unread_pooler
from .replacement import Replacement
from .untracked import untracked
from .watch import Watch


class ForwardResult(NamedTuple):
    hidden: torch.Tensor
    cache: Any = None
    states: list[torch.Tensor] | None = None
    """Each layer's input, and the last one's output."""
    attentions: list[torch.Tensor] | None = None
    cross_attentions: Sequence[torch.Tensor] = ()


class Forward(Replacement):
    def __init__(self, module: Any, runner: Runner) -> None:
        super().__init__(module, runner)
        parameters = self.__signature__.parameters.values()
        self._positional = [param.name for param in parameters if param.kind is param.POSITIONAL_OR_KEYWORD]

    def _by_name(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        if not args:
            return dict(kwargs)
        if len(args) > len(self._positional) or not kwargs.keys().isdisjoint(self._positional[: len(args)]):
            self.__signature__.bind(*args, **kwargs)  # Raises Python's own error.
        return dict(zip(self._positional, args, strict=False)) | kwargs


class BodyForward(Forward):
    collective = True
    lora: StackLora | None = None

    def __init__(self, module: Any, runner: Runner, family: Family) -> None:
        super().__init__(module, runner)
        self.family = family
        self._recorded = getattr(module, "_can_record_outputs", None) or {}

    def install(self) -> None:
        """Replace the forward. Call this after the parameters have been replaced."""
        self._watch = Watch(self.module, exclude=self.family.kept, allows_lora=True)
        self.lora = StackLora(self.module, self.family.unwrapped.body, self.runner, self._watch)
        self._config_watch = ConfigWatch(self.module, self.family.unwrapped.body)
        super().install()

    def _guarded(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        try:
            return super()._guarded(args, kwargs)
        except UnfusedAdapter as error:  # `run` raises it before it has changed any cache.
            reason = str(error)
        return self._fall_back_to_stock(reason, *args, **kwargs)

    def _call(self, *args: Any, **kwargs: Any) -> Any:
        arguments = self._by_name(args, kwargs)
        for name in self.family.ignores:
            arguments.pop(name, None)
        kv_cache = compat.pop_cache(arguments)
        if intercepted_runner.get() is self.runner:
            raise Intercepted(arguments)
        if reason := self._fallback_reason(arguments, kv_cache):
            return self._fall_back_to_stock(reason, *args, **kwargs)
        if "past_key_values" in kwargs and "cache" in self._positional:
            warnings.warn("`past_key_values` is deprecated in transformers. Use `cache` instead.", FutureWarning, 3)
        stem = self.family.stem
        done = (
            self.run(arguments, kv_cache, match_masked_rows=True)
            if stem is None
            else self._run_on_stem(stem, arguments)
        )
        if done is None:
            return self._fall_back_to_stock("a gradient through the embeddings", *args, **kwargs)
        return self._output(arguments, done)

    def _fall_back_to_stock(self, reason: str, /, *args: Any, **kwargs: Any) -> Any:
        if self.runner.ranks.size > 1:
            raise RuntimeError(
                f"fused-inference cannot fuse {reason}, and the stock forward cannot run on a rank that holds only its "
                "shard of the weights: use mp_size=1"
            )
        return super()._fall_back_to_stock(reason, *args, **kwargs)

    def _run_on_stem(self, stem: Stem, arguments: dict[str, Any]) -> ForwardResult | None:
        plain = not any(self._option(arguments, name) for name in ("output_hidden_states", "output_attentions"))
        last = stems.EncoderOutputCache.of(self.runner) if plain else None
        if last and (hidden := last.output_for(arguments.get(stem.argument))) is not None:
            return ForwardResult(hidden)
        embeddings = stems.embed(stem, self.module, arguments, self.runner.dtype)
        if embeddings.requires_grad and torch.is_grad_enabled():
            return None
        given = {"input_ids": None, "position_ids": None, "inputs_embeds": embeddings}
        if stem.cos_sin is not None:
            given[features.COS_SIN] = stem.cos_sin(arguments)
        done = self.run(arguments | given, None)
        if last:
            last.keep(arguments[stem.argument], done.hidden)
        return done

    def _output(self, arguments: dict[str, Any], done: ForwardResult) -> Any:
        hidden, kv_cache, states, attentions, cross_attentions = done
        pooled = None if unread_pooler.get() is self.runner else self.family.pool(self.module, hidden, arguments)
        fields = {} if pooled is None else {"pooler_output": pooled}
        output = compat.model_output(self.family.output, kv_cache, last_hidden_state=hidden, **fields)
        if states is not None:
            last = hidden if self.family.ties_last_state else states[-1]
            wanted = self._option(arguments, "output_hidden_states") if self._recorded else True
            output["hidden_states"] = compat.select_states((*states[:-1], last), wanted)
        if attentions is not None:
            output["attentions"] = tuple(map(untracked, attentions))
            if "cross_attentions" in self._recorded:
                output["cross_attentions"] = tuple(map(untracked, cross_attentions))
        if self._option(arguments, "return_dict", True):
            return output
        return (hidden, None, *output[1:]) if self.family.always_pools and pooled is None else output.to_tuple()

    def _fallback_reason(self, arguments: dict[str, Any], kv_cache: Any) -> str | None:
        reads_encoder = self.family.stack.reads_encoder
        cache_fallback_reason = encoder_states.cache_fallback_reason if reads_encoder else cache.fallback_reason
        if kv_cache is not None and (reason := cache_fallback_reason(kv_cache)):
            return reason
        if torch.is_grad_enabled():
            for name, value in arguments.items():
                if any(getattr(x, "requires_grad", False) for x in (value if type(value) is list else (value,))):
                    return f"a gradient through {name}"
            if kv_cache is not None and cache.needs_gradient(kv_cache):
                return "a gradient through the cache"
        if reads_encoder and (reason := encoder_states.fallback_reason(arguments)):
            return reason
        if not reads_encoder and arguments.get("encoder_hidden_states") is not None:
            return "cross-attention"
        if isinstance(masks := arguments.get("attention_mask"), dict) and not self._follows(masks, arguments):
            return "this dict of attention masks"
        if self.family.stack.embedding.zeroes_padding and getattr(masks, "ndim", 2) != 2:
            return "an attention_mask that is not 2-D in this family"
        positions: Any = arguments.get("position_ids")
        if multi_axis.has_axes(self.family, positions) and (reason := multi_axis.fallback_reason(positions)):
            return reason
        if self.family.stack.moes and self._option(arguments, "output_router_logits"):
            return "output_router_logits=True (of the call or the config)"
        if not self.family.follows(arguments.get("is_causal")):
            return f"is_causal={arguments['is_causal']} in this family"
        if arguments.get("cu_seq_lens_q") is not None:
            return "cu_seq_lens_q (restart position_ids instead)"
        if arguments.get("seq_idx") is not None and self.family.stack.is_recurrent:
            return "seq_idx"
        ties = self.family.ties_last_state
        if (
            self._option(arguments, "output_hidden_states")
            and self._option(arguments, "tie_last_hidden_states", ties) != ties
        ):
            return f"tie_last_hidden_states={not ties}"
        return shared_kv.fallback_reason(arguments) or transform() or self._find_change()

    def _follows(self, masks: dict[str, Any], arguments: dict[str, Any]) -> bool:
        """A composite model makes a 4-D mask for each kind of layer, or None where SDPA's causal mask will do."""
        config = self._attributes["config"]
        kinds = set(getattr(config, "layer_types", None) or ())
        implied = config._attn_implementation == "sdpa" and self.is_causal(arguments)
        found = [masks[kind] for kind in kinds if kind in masks]
        return 0 < len(found) == len(kinds) and all(implied if m is None else getattr(m, "ndim", 0) == 4 for m in found)

    def change(self) -> str | None:
        """Return what has been done to the module since conversion, if our path no longer stands for it."""
        return self._find_change() or (self.lora.fallback_reason() if self.lora else None)

    def _find_change(self) -> str | None:
        body = self.module
        return self._watch.fallback_reason(body) or self._config_watch.fallback_reason(body)

    def _option(self, arguments: dict[str, Any], name: str, default: Any = False) -> Any:
        value = arguments.get(name)
        value = compat.config_option(self._attributes["config"], name) if value is None else value
        return default if value is None else value

    def is_causal(self, arguments: dict[str, Any]) -> bool:
        return self.runner.model.stack.causal and self._option(arguments, "is_causal", True) is not False

    def run(self, arguments: dict[str, Any], kv_cache: Any, match_masked_rows: bool = False) -> ForwardResult:
        """Run our path, from the forward's arguments by name.

        A query that sees no key gets zeros from attention, or with `match_masked_rows` what the stock model gives."""
        model = self.runner.model
        ids, embeddings = arguments.get("input_ids"), arguments.get("inputs_embeds")
        leading = self._input_shape(ids, embeddings)
        shape = (leading[:-1].numel(), leading[-1])
        chosen = self.lora.choose(needs_gradients=torch.is_grad_enabled()) if self.lora else []
        adapters = adapter_names.for_rows(chosen, shape[0])
        per_token: Iterator[Any] = map(arguments.get, ("attention_mask", "position_ids", "token_type_ids"))
        mask, positions, types = per_token
        if len(leading) != 2:
            ids, mask, positions, types = (_as_rows(values, leading) for values in (ids, mask, positions, types))
        marks_sequences = positions is not None
        if multi_axis.has_axes(self.family, positions):
            marks_sequences, positions = multi_axis.marks_sequences(positions), positions[0]
        if ids is not None:
            self.runner.check_ids(ids)
        if embeddings is not None:
            self.runner.check_count(leading.numel())
        given = features.read(self.module, self.family, model, arguments, shape)
        if model.types is None and not self.family.types_are_tokens:
            types = None
        if types is not None and self.family.types_are_tokens:
            embed = self.module.get_input_embeddings()
            _check_token_types(types, shape, model.vocabulary)
            summed = (embed(ids) if embeddings is None else embeddings.reshape(*shape, -1)) + embed(types)
            ids, given, types = None, Features(summed.flatten(0, 1)), None

        decoder = model.stack.causal
        use_cache = (decoder or self.family.always_caches) and self._option(arguments, "use_cache")
        if use_cache and kv_cache is None:
            kv_cache = self._new_cache()
        buffers = None if kv_cache is None else cache.adopt(cache.own_part(kv_cache), model)
        states: list[torch.Tensor] | None = [] if self._option(arguments, "output_hidden_states") else None
        attentions: list[torch.Tensor] | None = [] if self._option(arguments, "output_attentions") else None
        cross_attentions: list[torch.Tensor] = []
        past, encoder, probabilities = buffers.length if buffers else 0, None, attentions
        if model.stack.reads_encoder:
            averages = match_masked_rows and self._averages_masked_rows()
            wanted = None if attentions is None else cross_attentions
            encoder = encoder_states.keys_for(self.runner, arguments, shape[0], kv_cache, wanted, averages, adapters)
            if encoder.dense is not None and attentions is None:
                probabilities = []  # A step is dense in both attentions, or else it is recorded.
        local_mask, restarts = None, kv_cache is None and marks_sequences and not isinstance(mask, dict)
        if isinstance(mask, dict):
            mask, local_mask = masks_by_layer_type(model.stack, mask, past, shape[1])
        if probabilities is not None or getattr(mask, "ndim", 0) == 4:  # Before their mask is formed.
            keys = past + shape[1] + (0 if encoder is None else int(encoder.last.max()))
            size = 4 * model.stack.max_heads * leading.numel() * keys
            budget.require(size, self.runner.device, "The attention scores")
        if match_masked_rows and isinstance(mask, torch.Tensor) and mask.dim() == 4:
            averages = self._averages_masked_rows()
            mask = masked_rows.for_4d_mask(mask, averages)
            local_mask = None if local_mask is None else masked_rows.for_4d_mask(local_mask, averages)
        if self.runner.ranks.size > 1:
            encoder_output = (
                arguments.get("encoder_hidden_states") if past == 0 else None
            )  # Later, the cache has its keys.
            activations = {"inputs_embeds": given and given.embeddings, "encoder_hidden_states": encoder_output}
            if given is not None:
                others = {"per_layer_inputs": given.layer_inputs, "deepstack_visual_embeds": given.deepstack}
                activations |= {name: values for name, values in others.items() if values is not None}
            sharded_inputs.check_tensors(self.runner.ranks, activations, (mask, local_mask))
        caches_padding = model.stack.is_recurrent and kv_cache is not None  # Padding shifts a convolution's state.
        inputs = Inputs(
            *shape,
            ids=ids,
            mask=mask,
            positions=positions,
            types=types,
            past=past,
            causal=self.is_causal(arguments),
            restarts=restarts and self._splits_packed_sequences(decoder),
            keep_padding=not self._skips_padding(mask, states) or (caches_padding and _ends_with_padding(mask)),
            probabilities=probabilities,
            local_mask=local_mask,
        )
        batch = pack_for(self.family, inputs, self.runner.device)
        if match_masked_rows and inputs.keep_padding and batch.key_mask is not None and self._averages_masked_rows():
            batch = masked_rows.for_self_attention(batch, mask, self.family, self.runner.device)
        batch = replace(batch, adapters=adapters) if adapters else batch
        kept = shared_kv.kept_tokens(model.stack, arguments) if states is None and attentions is None else 0
        hidden = self.runner.forward(batch, buffers, given, states, encoder, kept)
        if encoder is not None and kv_cache is not None:
            encoder_states.commit(kv_cache, encoder.view, arguments["encoder_hidden_states"].shape[1])
        always_skips = self.runner.config.skip_padding is True and not self.family.pools_padding
        if always_skips and batch.key_mask is not None and not batch.skips_padding:
            for output in hidden, *(states or ()):  # A mask with holes makes the pass dense.
                output.masked_fill_(mask[:, past:, None].to(output.device) == 0, 0)
        hidden = hidden if len(leading) == 2 or self.family.flattens else hidden.view(*leading, -1)
        hidden = hidden[:, -kept:].clone() if 0 < kept < shape[1] else hidden
        return ForwardResult(hidden, kv_cache if use_cache else None, states, attentions, cross_attentions)

    def _averages_masked_rows(self) -> bool:
        return masked_rows.averages_masked_rows(self.family, self._attributes["config"])

    def _new_cache(self) -> Any:
        if self.family.stack.reads_encoder:
            return EncoderDecoderCache(DynamicCache(), DynamicCache())
        return DynamicCache(config=self.module.config)

    def _skips_padding(self, mask: Any, states: list[torch.Tensor] | None) -> bool:
        config = self.runner.config
        if config.skip_padding != "auto":
            return config.skip_padding and not self.family.pools_padding
        unread = unread_padding.get() is self.runner and states is None
        return unread and (self.family.stack.causal or not _starts_with_padding(mask))

    def _splits_packed_sequences(self, decoder: bool) -> bool:
        if decoder:
            return compat.decoder_splits_packed_sequences(self.stock.__func__)
        return compat.encoders_split_packed_sequences()

    def _input_shape(self, ids: Any, embeddings: Any) -> torch.Size:
        if (ids is None) == (embeddings is None):
            raise ValueError("Give exactly one of input_ids and inputs_embeds")
        name, value = ("input_ids", ids) if embeddings is None else ("inputs_embeds", embeddings)
        if not isinstance(value, torch.Tensor):
            raise TypeError(f"{name} must be a tensor, not {type(value).__name__}")
        if embeddings is not None and not value.is_floating_point():
            raise TypeError(f"inputs_embeds must be floating, not {value.dtype}")
        width = self.runner.model.input_size
        if embeddings is not None and (value.dim() < 3 or value.shape[-1] != width):
            raise ValueError(f"inputs_embeds has shape {list(value.shape)}, not [batch, length, {width}]")
        if value.dim() == 0 or value.numel() == 0:
            raise ValueError(f"{name} holds no tokens: its shape is {list(value.shape)}")
        return value.shape if embeddings is None else value.shape[:-1]


def _as_rows(values: Any, leading: torch.Size) -> Any:
    """GPT-2 takes `[length]` and `[batch, choices, length]` as well as `[batch, length]`."""
    if isinstance(values, torch.Tensor) and values.shape[:-1] == leading[:-1]:
        return values.reshape(-1, values.shape[-1])
    return values


def _starts_with_padding(mask: Any) -> bool:
    """An encoder's pooler and heads read the first position, whatever stands there."""
    return isinstance(mask, torch.Tensor) and mask.dim() == 2 and [0] in mask[:, :1].tolist()


def _ends_with_padding(mask: Any) -> bool:
    return isinstance(mask, torch.Tensor) and mask.dim() == 2 and [0] in mask[:, -1:].tolist()


def _check_token_types(types: Any, shape: tuple[int, int], vocabulary: int) -> None:
    values = integers_like("token_type_ids", types, shape)
    if values.min() < 0 or values.max() >= vocabulary:
        raise ValueError(f"token_type_ids is out of range: this model looks them up among its {vocabulary} tokens")
