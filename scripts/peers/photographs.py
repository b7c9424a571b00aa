"""Default images for a vision model. This module runs in both the peers' environment and the caller's."""

import numpy as np


def photographs(source: str, count: int, seed: int) -> np.ndarray:
    """Return random square crops of scikit-learn's two sample photographs, preprocessed for the model `source`."""
    from sklearn.datasets import load_sample_images

    generator, photos = np.random.default_rng(seed), load_sample_images().images
    squares = []
    for index in range(count):
        photo, side = photos[index % len(photos)], generator.integers(224, 420)
        top, left = (generator.integers(size - side) for size in photo.shape[:2])
        squares.append(photo[top : top + side, left : left + side])
    return pixels(source, squares)


def pixels(source: str, images: list[np.ndarray]) -> np.ndarray:
    from transformers import AutoProcessor

    return AutoProcessor.from_pretrained(source)(images, return_tensors="np").pixel_values
