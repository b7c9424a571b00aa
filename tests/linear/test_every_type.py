"""Every causal and masked language model that transformers has: stock's result, or a refusal by name."""

import collections
import copy
import warnings

import pytest
import torch
import transformers
from transformers.models.auto import modeling_auto

from inference import UnsupportedModel, from_pretrained, init_inference

from .. import tiny
from . import shrink

TASKS = {
    transformers.AutoModelForCausalLM: modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    transformers.AutoModelForMaskedLM: modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
}
IDS = torch.randint(3, 100, (2, 12), generator=torch.Generator().manual_seed(0))


def logits(model):
    torch.manual_seed(0)
    result = model(input_ids=IDS, attention_mask=torch.ones_like(IDS)).logits
    assert result.isfinite().all() and result.any()
    return result


def continuation(model):
    """Return the logits of three cached decode steps."""
    request = {"max_new_tokens": 3, "min_new_tokens": 3, "do_sample": False, "num_beams": 1}
    details = {"return_dict_in_generate": True, "output_logits": True}
    return torch.stack(model.generate(input_ids=IDS[:1], **request, **details).logits)


def outcome(kind, task, folder):
    """Convert a tiny model of this type, compare it with stock, and return the outcome and a remark."""
    try:
        options = {"is_decoder": True} if (kind, task) == ("reformer", transformers.AutoModelForCausalLM) else {}
        stock = shrink.model(kind, task, lambda built: logits(copy.deepcopy(built)), **options)
    except Exception as error:
        return "not built", repr(error)[:100]
    try:
        engine = init_inference(copy.deepcopy(stock))
    except UnsupportedModel as error:
        assert type(stock).__name__ in str(error) or kind in str(error)
        return "refused", str(error)
    errors = [tiny.relative_error(logits(engine), logits(stock))]
    try:
        expected = continuation(stock)
    except Exception:  # It is a masked model, or transformers cannot generate with it either.
        pass
    else:
        errors.append(tiny.relative_error(continuation(engine), expected))
    if not max(errors) < 1e-4:
        return "wrong", errors
    try:
        engine.save_packed(folder)
    except ValueError as error:
        return f"{engine.coverage}, not saved", str(error)
    assert torch.equal(logits(from_pretrained(folder)), logits(engine))
    return engine.coverage, ""


@pytest.mark.slow
def test_every_model_type_matches_stock_or_is_refused(tmp_path, subtests):
    counts = collections.Counter()
    for task, kind in ((task, kind) for task, kinds in TASKS.items() for kind in kinds):
        with subtests.test(kind), warnings.catch_warnings(action="ignore"), torch.no_grad():
            result, remark = outcome(kind, task, tmp_path / f"{kind}-{task.__name__}")
            counts[result] += 1
            if remark:
                print(f"{kind} ({task.__name__}): {result}: {remark}")
            assert result != "wrong"
    print(dict(counts))
    built = counts.total() - counts["not built"]
    assert built >= 0.85 * counts.total()
    assert counts["refused"] <= 0.1 * built
