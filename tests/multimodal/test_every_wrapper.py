"""Every model of transformers that wraps a fused text model: stock's results, on the scheduler or not."""

import collections
import copy
import warnings

import pytest
import torch
import transformers
from transformers.models.auto import modeling_auto

from inference import init_inference
from inference.families import multimodal

from .. import tiny
from ..linear import shrink

TASKS = {
    transformers.AutoModelForImageTextToText: modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
    transformers.AutoModelForSeq2SeqLM: modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    transformers.AutoModelForSpeechSeq2Seq: modeling_auto.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING_NAMES,
}
SETTINGS = {"max_new_tokens": 4, "min_new_tokens": 4, "do_sample": False, "num_beams": 1}
TEXT = {name: x.clamp(max=90) for name, x in tiny.padded([5, 9], "left").items()}


def continuation(model, request):
    return torch.stack(model.generate(**request, **SETTINGS, return_dict_in_generate=True, output_logits=True).logits)


def requests_with_an_image(stock):
    """Yield a request for each usual form of image input that the stock model accepts."""
    vision = getattr(stock.config, "vision_config", None)
    size = getattr(vision, "image_size", None)
    size = size[0] if isinstance(size, list | tuple) else size
    if not size or size > 600:
        return
    pixels, sizes = torch.randn(1, 3, size, size), {"image_sizes": torch.tensor([[size, size]])}
    for image in {"pixel_values": pixels}, {"pixel_values": pixels[:, None].repeat(1, 3, 1, 1, 1)} | sizes:
        try:
            count = sum(len(part.flatten(0, -2)) for part in stock.get_image_features(**image).pooler_output)
            ids = torch.tensor([[5, *[stock.config.image_token_id] * count, 6, 7]])
            request = {"input_ids": ids, "attention_mask": torch.ones_like(ids)} | image
            continuation(stock, request)
        except Exception:
            continue
        yield request


def is_wrapper(kind):
    try:
        return multimodal.is_multimodal(transformers.CONFIG_MAPPING[kind]())
    except Exception:  # It has no default config, or needs another library.
        return False


@pytest.mark.slow
def test_every_wrapper_matches_stock(subtests):
    kinds = {kind: task for task, names in TASKS.items() for kind in names if is_wrapper(kind)}
    outcomes = collections.defaultdict(list)
    for kind, task in kinds.items():
        with subtests.test(kind), warnings.catch_warnings(action="ignore"), torch.no_grad():
            try:
                stock = shrink.model(kind, task, lambda built: continuation(copy.deepcopy(built), TEXT))
            except Exception:
                outcomes["not built"].append(kind)
                continue
            engine = init_inference(copy.deepcopy(stock))
            for request in TEXT, *requests_with_an_image(stock):
                steps = engine._runner.decode_steps if engine._runner else 0
                assert tiny.relative_error(continuation(engine, request), continuation(stock, request)) < 1e-4
                is_scheduled = engine._runner and engine._runner.decode_steps > steps
                outcomes["text" if request is TEXT else "image", "scheduler" if is_scheduled else "stock loop"].append(
                    kind
                )
    print(dict(outcomes))
    assert {"internvl", "ovis2", "video_llava"} <= set(outcomes["image", "scheduler"])
