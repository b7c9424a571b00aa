"""Pipelines on tiny models. That for speech needs a real tokenizer, and is among the slow tests."""

import pytest
import transformers
from PIL import Image

from inference import init_inference

from ..cli import saved
from . import models


def test_zero_shot_classification():
    tokenizer = saved.tokenizer()
    tokenizer.add_eos_token = True
    model = models.model("bart-sequences", label2id={"contradiction": 0, "neutral": 1, "entailment": 2})
    classifier = transformers.pipeline("zero-shot-classification", model, tokenizer=tokenizer)
    request = {"sequences": "A goal!", "candidate_labels": ["sport", "art"], "batch_size": 2}
    expected = classifier(**request)
    actual = init_inference(classifier, allow_linear=False)(**request)
    assert actual == expected | {"scores": pytest.approx(expected["scores"], abs=1e-5)}


def test_image_classification():
    processor = transformers.ViTImageProcessorPil(size={"height": 12, "width": 12})
    classifier = transformers.pipeline("image-classification", models.model("vit"), image_processor=processor)
    image = Image.radial_gradient("L")
    expected = [each | {"score": pytest.approx(each["score"], abs=1e-5)} for each in classifier(image)]
    assert init_inference(classifier, allow_linear=False)(image) == expected
