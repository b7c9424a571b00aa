"""Fuses the blocks of a multimodal model's vision tower. Each block is packed and checked when it is first used."""

import inspect
import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from operator import attrgetter
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ... import env
from ...batching.features import Features
from ...distributed.ranks import Ranks
from ...engine.tower_runner import TowerRunner
from ...families import no_fused_path
from ...families.family import Family, UnsupportedModel
from ...families.rope import given_cos_sin
from ...families.vision_towers import VISION_TOWERS
from ...layers.transformer import Transformer
from ...runtime.target import Target
from ...runtime.tracing import refuse_tracing, transform
from ...spec import ModelSpec, StackSpec
from ...system import threads
from ...system.resident import MappedPages
from ...weights.entries import Entry, model_entries
from ...weights.precision import Precision
from ...weights.store import pack
from ..patching import capturing_hooks, stock_code
from ..patching.replacement import InstanceMethod
from ..patching.watch import Watch
from . import audit, clipping, clone_model, tolerance
from .handles import freeze_buffers
from .origin import Origin
from .quantizing import FormatSelector
from .source import ROOT, family_entries, read_model

_CHECKED_PATCHES = 24


@dataclass
class TowerBlocks:
    """What the blocks of one tower have in common."""

    config: Any
    stack: StackSpec
    """One block, with paths that start from the block's module."""
    channel_order: list[int] | None
    clips: bool
    precision: Precision
    device: torch.device
    self_check: bool
    read_stored: Callable[[Tensor], Tensor]
    """Returns the values of one of a block's handles, as the checkpoint has them."""

    def __post_init__(self) -> None:
        self.lock, self.flags = threads.fork_safe_lock(), env.read()
        self.runner: TowerRunner | None = None
        self.failure: str | None = None
        """Why the self-check refused the blocks, if it did."""

    def __reduce__(self) -> tuple[Any, ...]:
        """The receiver of a pickle packs the blocks again, under its own flags."""
        return TowerBlocks, tuple(getattr(self, name) for name in self.__dataclass_fields__)


class TowerConversion:
    """The constructor checks the tower's modules, or raises `UnsupportedModel`. Only `install` changes them."""

    def __init__(
        self,
        tower: Any,
        precision: Precision,
        target: Target,
        quantizing: FormatSelector,
        self_check: bool,
        read_stored: Callable[[Tensor], Tensor],
    ) -> None:
        config, model_type = tower.config, type(tower.config).model_type  # Checkpoints often give it the wrapper's.
        if (description := VISION_TOWERS.get(model_type)) is None:
            raise UnsupportedModel(no_fused_path(model_type))
        try:
            self._modules = list(tower.base_model.get_submodule(description.blocks))
            prefixes = (f"{description.blocks}.{index}." for index in range(len(self._modules)))
            family = Family(description.stack(config, prefixes), body=description.blocks)
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            raise UnsupportedModel(str(error)) from error
        audit.check_code(tower, family)
        audit.check_modules(tower, family, entries := family_entries(tower, family))
        if clips := description.clips is not None and description.clips(config):
            for entry in filter(attrgetter("is_matrix"), entries):
                clipping.read_bounds(tower, entry)  # It refuses those that one product cannot follow.
            entries += list(clipping.buffer_entries(entries))
        audit.check_against_config(tower.base_model, family, entries)
        stack = description.stack(config, [ROOT])
        order = description.channel_order and description.channel_order(stack.attentions[0].head_size)
        self._shared = TowerBlocks(config, stack, order, clips, precision, target.device, self_check, read_stored)
        entries = list(model_entries(ModelSpec(stack)))
        self._entries = [quantizing.apply_keep_precision(Origin(module), entries) for module in self._modules]

    def install(self, pack_now: bool) -> None:
        """Call this after the handles have been installed."""
        for module, entries in zip(self._modules, self._entries, strict=True):
            freeze_buffers(module.modules(), self._shared.device)
            capturing_hooks.keep_picklable(module)
            forward = BlockForward(module, self._shared, entries, is_last=module is self._modules[-1])
            forward.install()
            if pack_now:
                forward.transformer()


class BlockForward(InstanceMethod):
    def __init__(self, module: Any, shared: TowerBlocks, entries: list[Entry], is_last: bool) -> None:
        super().__init__(module, "forward")
        self._shared, self._entries, self._is_last = shared, entries, is_last
        self._transformer: Transformer | None = None

    def install(self) -> None:
        super().install()
        self._watch = Watch(self.module)

    def __getstate__(self) -> tuple[Any, dict[str, Any]]:
        module, attributes = super().__getstate__()
        return module, attributes | {"_transformer": None}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return torch.compiler.disable(self.__call__)(*args, **kwargs)
        refuse_tracing("A model converted by init_inference")
        arguments = dict(zip(self.__signature__.parameters, args, strict=False)) | kwargs
        reason = self._fallback_reason(arguments)
        if reason is None and (result := self._run(self.transformer(), arguments)) is not None:
            return result
        reason = reason or self._shared.failure or "this attention mask"
        warnings.warn(
            f"fused-inference cannot fuse {reason}; the vision tower's slower stock forward runs", stacklevel=2
        )
        return self.stock(*args, **kwargs)

    def _fallback_reason(self, arguments: dict[str, Any]) -> str | None:
        if torch.is_grad_enabled() and arguments["hidden_states"].requires_grad:
            return "a gradient through the image"
        if capturing_hooks.collects_attentions() or arguments.get("output_attentions"):
            return "output_attentions=True"
        if arguments.get("cu_seq_lens_q") is not None or arguments.get("is_causal"):
            return "cu_seq_lens_q or is_causal"
        changed = self._watch.fallback_reason(self.module)
        return changed or transform() or stock_code.foreign_function(self._shared.config)

    def _run(self, block: Transformer | None, arguments: dict[str, Any]) -> Tensor | None:
        hidden, runner = arguments["hidden_states"], self._shared.runner
        if block is None or runner is None:
            return None
        if not hidden.numel():
            return hidden.clone()
        rows, length = hidden.shape[:-2].numel(), hidden.shape[-2]
        patches = runner.pack(rows, length, arguments.get("attention_mask"), arguments.get("cu_seqlens"))
        if patches is None:
            return None
        cos_sin = None
        if block.ropes:
            cos_sin = given_cos_sin(arguments["position_embeddings"], self._shared.channel_order)
            cos_sin = cos_sin.repeat(rows * length // len(cos_sin), 1)
        result = runner.run(block, patches, Features(hidden.reshape(rows * length, -1), cos_sin=cos_sin))
        if self._is_last:
            runner.release()
        return result.view(hidden.shape)

    def transformer(self) -> Transformer | None:
        """Return the packed block, or None if the self-check has refused the tower."""
        shared = self._shared
        with shared.lock:
            if self._transformer is None and shared.failure is None:
                with torch.inference_mode(False), torch.no_grad(), torch.autocast(shared.device.type, enabled=False):
                    self._pack()
        return None if shared.failure else self._transformer

    def _pack(self) -> None:
        shared, target = self._shared, Target(self._shared.device, self._shared.flags)
        stored = {weight: nn.Parameter(shared.read_stored(weight), False) for weight in self.module.parameters()}
        stock = clone_model.copy(self.module, stored, lambda name, buffer: buffer.clone())
        source = read_model(stock, self._entries)
        if shared.channel_order is not None:
            head_norms = (name for name in source.tensors if name.endswith(("query_norm.weight", "key_norm.weight")))
            source = replace(
                source,
                tensors={**source.tensors, **{name: source.tensors[name][shared.channel_order] for name in head_norms}},
            )
        store = pack(self._entries, source, shared.precision, Ranks(), target)
        block = Transformer(ModelSpec(shared.stack), store, target)
        if shared.clips:
            clipping.clip_products(block, stock, self._entries)
        if shared.runner is None:
            shared.runner = TowerRunner(block)
            try:
                shared.failure = self._check(block, stock) if shared.self_check else None
            except BaseException:
                shared.runner = None
                raise
        MappedPages(stored.values()).release()
        self._transformer = block

    def _check(self, block: Transformer, stock: Any) -> str | None:
        """Compare what the block adds to random hidden states with what the stock block adds, in fp32."""
        device, parameters = self._shared.device, inspect.signature(type(stock).forward).parameters
        shape = (_CHECKED_PATCHES, block.stack.hidden_size)
        hidden = torch.randn(shape, generator=torch.Generator().manual_seed(0), dtype=torch.float32, device="cpu")
        leading = (_CHECKED_PATCHES,) if "cu_seqlens" in parameters else (1, _CHECKED_PATCHES)
        arguments: dict[str, Any] = {
            "hidden_states": hidden.view(*leading, -1).to(device),
            "attention_mask": None,
            "cu_seqlens": torch.tensor([0, _CHECKED_PATCHES // 3, _CHECKED_PATCHES], device=device),
            "position_ids": torch.zeros(*leading, 2, dtype=torch.int64, device=device),
        }
        if block.ropes:
            halves = torch.from_numpy(block.ropes[0].cos_sin(np.arange(_CHECKED_PATCHES), 0)).chunk(2, 1)
            stock_order = np.argsort(self._shared.channel_order or range(block.ropes[0].dim)).tolist()
            arguments["position_embeddings"] = [
                x.repeat(1, 2)[:, stock_order].view(*leading, -1).to(device) for x in halves
            ]
        arguments = {name: value for name, value in arguments.items() if name in parameters}
        for module in stock.modules():
            if "config" in vars(module):  # The clone has its own. FlashAttention takes no fp32.
                module.config._attn_implementation_internal = "eager"
        # Calling the module would add its result to the hidden states that a running tower collects.
        expected, ours = stock.to(device, torch.float32).eval().forward(**arguments), self._run(block, arguments)
        if not isinstance(expected, Tensor) or ours is None:
            return "a vision block that returns more than its hidden states"
        ours_added, expected_added = ((x - arguments["hidden_states"]).view(shape) for x in (ours, expected))
        error = tolerance.worst_row_error([ours_added], [expected_added])
        limit = tolerance.LIMITS[self._shared.precision.weights.name]
        return None if error <= limit else f"a vision block that differs from stock by a relative error of {error:.3g}"
