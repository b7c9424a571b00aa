"""Pipelines on tiny models. The speech pipeline needs a real tokenizer, so its test is among the slow ones."""

import pytest
import transformers
from PIL import Image

from inference import init_inference

from ..cli import saved
from . import models


def test_zero_shot_classification_matches_stock():
    tokenizer = saved.tokenizer()
    tokenizer.add_eos_token = True
    model = models.model("bart-sequences", label2id={"contradiction": 0, "neutral": 1, "entailment": 2})
    classifier = transformers.pipeline("zero-shot-classification", model, tokenizer=tokenizer)
    request = {"sequences": "A goal!", "candidate_labels": ["sport", "art"], "batch_size": 2}
    expected = classifier(**request)
    actual = init_inference(classifier, allow_linear=False)(**request)
    assert actual == expected | {"scores": pytest.approx(expected["scores"], abs=1e-5)}


def test_image_classification_matches_stock():
    processor = transformers.ViTImageProcessorPil(size={"height": 12, "width": 12})
    classifier = transformers.pipeline("image-classification", models.model("vit"), image_processor=processor)
    image = Image.radial_gradient("L")
    expected = [
        prediction | {"score": pytest.approx(prediction["score"], abs=1e-5)} for prediction in classifier(image)
    ]
    assert init_inference(classifier, allow_linear=False)(image) == expected
