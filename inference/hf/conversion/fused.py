"""Fuses a model of a known family: checks it, packs its stack, and replaces its forward and its `generate`."""

from dataclasses import replace
from typing import Any

from ... import architecture
from ...config import Architecture, InferenceConfig
from ...distributed import groups
from ...distributed.ranks import Ranks
from ...engine.runner import Runner
from ...families.family import UnsupportedModel
from ...layers.transformer import Transformer
from ...runtime.target import Target
from ...weights.entries import EMBEDDING, HEAD, model_entries
from ...weights.precision import Precision
from ...weights.source import TensorSource
from ...weights.store import check_memory, check_shapes, pack
from ..generation.batch import GenerateBatch
from ..generation.generate import Generate
from ..generation.lockstep import ShardedGenerate
from ..generation.step_inputs import StepInputs
from ..patching.forward import BodyForward
from ..patching.task import TaskForward, stock_class_name
from . import audit, self_check
from .handles import freeze_buffers, make_handles
from .origin import Origin
from .quantizing import Quantizing
from .source import model_spec


class FusedConversion:
    """Making one checks and packs a model, or raises `UnsupportedModel`. Only `install` changes it."""

    def __init__(
        self, origin: Origin, settings: InferenceConfig, precision: Precision, target: Target, quantizing: Quantizing
    ) -> None:
        self.model = model = origin.model
        base = model.base_model
        self._family = family = origin.family()
        spec = model_spec(model, family)
        self.settings = settings = architecture.fill_in(settings, spec.stack)
        head, body = model.get_output_embeddings(), base.get_submodule(family.body)
        audit.check_code(model, body, head)
        self._generates = self._can_generate(head)
        ranks = groups.join(settings, target.device)
        with ranks.call():
            entries = model_entries(spec, ranks)
            audit.check_modules(model, spec.stack, entries)
            try:
                weights = origin.weights(entries)
                check_shapes(entries, weights)
            except ValueError as error:  # As after heads were pruned.
                raise UnsupportedModel(str(error)) from error
            audit.check_against_config(base, entries)
            _check_same_model(ranks, settings, weights)
            entries = quantizing.marked(origin, entries)
            check_memory(entries, weights, precision, ranks, target)
            target.backend_of("linear")  # A build that fails should do so before the slow parts.
            # The stock model runs first, so that its working memory is gone before the packed weights exist.
            reference = origin.reference(family, weights, self._generates) if settings.self_check else None
            weights = _first_ranks_head(ranks, quantizing.calibrated(origin, entries, weights), target)
            store = pack(entries, weights, precision, ranks, target, origin.progress)
            self.runner = Runner(Transformer(spec, store, target), settings)
            self.handles = make_handles(model, entries, store, target)
            self._forward = BodyForward(body, self.runner, family)
            self._task = None if model is base else TaskForward(model, self.runner)
            if reference is not None:
                self_check.check(model, self._forward, reference, self._generates)
                self.runner.release()

    def _can_generate(self, head: Any) -> bool:
        """Our loop feeds the head straight from the last block, so nothing may stand between them."""
        model, family = self.model, self._family
        if not (model.can_generate() and family.stack.causal and set(model.children()) == {model.base_model, head}):
            return False
        own_scale = getattr(model, "logit_scale", family.logits.scale)  # Cohere's is a copy of the config's.
        return bool(stock_class_name(model)) and "generate" not in vars(model) and own_scale == family.logits.scale

    def install(self) -> None:
        """After the handles have been installed."""
        model, runner = self.model, self.runner
        freeze_buffers(model.base_model, runner.device)
        self._forward.install()
        if self._task is not None:
            self._task.install()
        if self._generates:
            Generate(model, runner, self._family).install()
            GenerateBatch(model, runner).install()
        if StepInputs.applies_to(model):
            StepInputs(model, runner).install()
        if self.settings.mp_size > 1 and model.can_generate():
            ShardedGenerate(model, runner).install()


def _check_same_model(ranks: Ranks, settings: InferenceConfig, weights: TensorSource) -> None:
    if ranks.size > 1:
        table = weights.matrices[EMBEDDING]
        row = table[table.shape[0] - 1 : table.shape[0]].float()  # Tells checkpoints and seeds apart.
        fields = settings.model_dump_json(include={*Architecture.model_fields, "dtype", "kv_dtype", "keep_precision"})
        ranks.agree("model and dtype", fields, settings.calibrates, row.numpy(force=True).tobytes())


def _first_ranks_head(ranks: Ranks, weights: TensorSource, target: Target) -> TensorSource:
    """Every rank holds the whole head and must round it alike, though their calibrations differ in the last bits."""
    if ranks.size == 1 or HEAD not in weights.input_sizes:
        return weights
    ranks.broadcast(sizes := weights.input_sizes[HEAD].to(target.device))
    return replace(weights, input_sizes={**weights.input_sizes, HEAD: sizes})
