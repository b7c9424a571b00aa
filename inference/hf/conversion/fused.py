"""Fuses a model of a known family: checks it, packs its stacks, and replaces their forwards and its `generate`."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from transformers import GenerationMixin

from ... import architecture
from ...config import Architecture, InferenceConfig
from ...distributed import groups
from ...distributed.ranks import Ranks
from ...engine.runner import Runner
from ...families import no_fused_path
from ...families.family import Family, UnsupportedModel
from ...families.multimodal import text_model
from ...layers.transformer import Transformer
from ...ops.verify import verdicts
from ...runtime.target import Target
from ...weights.precision import Precision
from ...weights.source import TensorSource
from ...weights.store import WeightStore, check_memory, check_shapes, pack
from ..generation.batch import GenerateBatch
from ..generation.generate import Generate
from ..generation.image_cache import ImageCache
from ..generation.sharded import ShardedGenerate
from ..generation.step_inputs import StepInputs
from ..patching.audio import AudioForward
from ..patching.forward import BodyForward
from ..patching.task import TaskForward, stock_class_name
from ..patching.wrapper import WrapperForward
from . import audit, calibration_text, self_check, tolerance
from .handles import PackedPart, freeze_buffers, make_handles, refuse_shards
from .mtp_head import add_mtp_head
from .origin import Origin
from .quantizing import FormatSelector
from .source import family_entries, model_spec
from .thorough import Refinement

_PROMPT_METHODS = (
    "prepare_inputs_for_generation",
    "_expand_inputs_for_generation",
    "_expand_multimodal_outputs",
    "_prepare_position_ids_for_generation",
)


class FusedConversion:
    """The constructor checks and packs a model, or raises `UnsupportedModel`. Only `install` changes it."""

    def __init__(
        self,
        origin: Origin,
        settings: InferenceConfig,
        precision: Precision,
        target: Target,
        quantizing: FormatSelector,
    ) -> None:
        self.model = model = origin.model
        self._family = family = origin.family()
        if family.stack.reads_encoder and not family.others:
            raise UnsupportedModel("It is a decoder without its encoder")
        self.settings = settings = architecture.fill_in(settings, family.stack)
        audit.check_code(model, family)
        self._generates = self._can_generate()
        is_unknown_wrapper = family.wrapper is not None and not family.wrapper.is_described
        if is_unknown_wrapper and not (self._generates and _has_usual_loop(model)):
            raise UnsupportedModel(no_fused_path(model.config.model_type))
        ranks = groups.join(settings, target)
        with ranks.call():
            entries = family_entries(model, family, ranks)
            audit.check_modules(model, family, entries)
            try:
                weights = origin.weights(entries)
                check_shapes(entries, weights)
            except ValueError as error:  # As after heads were pruned.
                raise UnsupportedModel(str(error)) from error
            audit.check_against_config(text_model(model.base_model), family.unwrapped, entries)
            _check_same_model(ranks, settings, weights)
            entries = quantizing.apply_keep_precision(origin, entries)
            check_memory(entries, weights, precision, ranks, target)
            target.backend_of("linear")  # A build that fails should do so before the slow parts, as should its check.
            if target.name == "cuda":
                verdicts.require(target)
            writes_text = self._generates and not family.stack.reads_encoder
            entries, weights = quantizing.apply_measurements(origin, entries, weights, ranks, writes_text)
            store = pack(entries, weights, precision, ranks, target, origin.progress)
            self.part = PackedPart(model, entries, store, target)
            if is_thorough := settings.calibrate == "thorough":
                text = calibration_text.write(origin, self._forward(family, store, target).runner)
                Refinement(origin, self.part, weights, family.stack).run(text)
            if settings.speculate and self._generates:
                add_mtp_head(store, family.stack, target, origin.mtp_weights)
            self.handles = make_handles(*self.part)
            self._forwards = [self._forward(stack, store, target) for stack in family.stacks]
            self.runners = [forward.runner for forward in self._forwards]
            """The first has the LM head, if there is one."""
            has_task = model is not model.base_model and not family.others
            self._task = TaskForward(model, self.runners[0], family) if has_task else None
            self._wrapper = None
            if family.wrapper is not None and family.wrapper.is_described:
                self._wrapper = WrapperForward(model.base_model, self.runners[0], family.wrapper, family.body)
            if settings.self_check or is_unknown_wrapper:
                tolerance.check_matrices(self.part, weights, is_thorough)
                origin.release_pages()
                with _refusing_unknown_wrapper(model) if is_unknown_wrapper else nullcontext():
                    self_check.check(origin, self.part, self._forwards, self._generates)

    def _forward(self, family: Family, store: WeightStore, target: Target) -> BodyForward:
        model, bias = self.model, getattr(self.model, family.logits_bias, None)
        if bias is not None:  # Zeros, as BART has, would only keep a greedy step from screening its head.
            bias = bias.to(store.precision.dtype).to(target.device, torch.float32).flatten() if bias.any() else None
        stack = Transformer(model_spec(model, family), store.part(family.prefix), target, bias)
        forward_class = BodyForward if stack.frontend is None else AudioForward
        return forward_class(model.base_model.get_submodule(family.body), Runner(stack, self.settings), family)

    def _can_generate(self) -> bool:
        """Tell whether our loop can run the model. It feeds the head straight from the last layer."""
        model, family = self.model, self._family
        # T5's language model holds its stacks itself.
        direct = model is model.base_model or set(model.children()) == {model.base_model, model.get_output_embeddings()}
        if not (model.can_generate() and family.stack.causal and direct and model.get_output_embeddings()):
            return False
        own_scale = getattr(model, "logit_scale", family.logits.scale)  # Cohere's is a copy of the config's.
        return bool(stock_class_name(model)) and "generate" not in vars(model) and own_scale == family.logits.scale

    def install(self) -> None:
        """Replace the model's methods. Call this after the handles have been installed."""
        model, family, runner = self.model, self._family, self.runners[0]
        fused = [module for path, module in model.base_model.named_modules() if family.fuses(path)]
        freeze_buffers([*fused, model] if hasattr(model, family.logits_bias) else fused, runner.device)
        for forward in filter(None, (*self._forwards, self._wrapper, self._task)):
            forward.install()
        if self._generates and family.wrapper and ImageCache.applies_to(model):
            ImageCache(model.base_model, family.wrapper, runner).install()
        if self._generates:
            Generate(model, family, runner, self.runners[1] if family.stack.reads_encoder else None).install()
        if self._generates and not family.others:
            GenerateBatch(model, runner).install()
        if StepInputs.applies_to(model):
            StepInputs(model, runner).install()
        if self.settings.mp_size > 1 and model.can_generate():
            ShardedGenerate(model, runner).install()
        for owner in {model, model.base_model} if self.settings.mp_size > 1 else ():
            owner.register_state_dict_pre_hook(refuse_shards)


def _has_usual_loop(model: Any) -> bool:
    """Tell whether the model changes no part of `generate` but how a prompt is prepared."""
    methods = (name for name, method in vars(GenerationMixin).items() if inspect.isfunction(method))
    return all(
        getattr(type(model), name) is getattr(GenerationMixin, name) for name in methods if name not in _PROMPT_METHODS
    )


@contextmanager
def _refusing_unknown_wrapper(model: Any) -> Iterator[None]:
    """Only the self-check shows that an unknown wrapper leaves text as it is. One that fails takes the linear tier."""
    try:
        yield
    except MemoryError:
        raise
    except Exception as error:  # It may need more than text.
        cause = "on text alone it does not give its text model's results"
        raise UnsupportedModel(f"{no_fused_path(model.config.model_type)}: {cause}") from error


def _check_same_model(ranks: Ranks, settings: InferenceConfig, weights: TensorSource) -> None:
    if ranks.size > 1:
        table = next(iter(weights.matrices.values()))
        row = table[table.shape[0] - 1 : table.shape[0]].float()  # Tells checkpoints and seeds apart.
        fields = settings.model_dump_json(include={*Architecture.model_fields, "dtype", "kv_dtype", "keep_precision"})
        ranks.agree("model and dtype", fields, settings.calibrates, row.numpy(force=True).tobytes())
