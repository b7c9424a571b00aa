"""Images for a vision model where the user gives none. It runs in both environments."""

import numpy as np


def photographs(source: str, count: int, seed: int) -> np.ndarray:
    """The pixels of random squares from scikit-learn's two sample photographs, as this model's processor makes them."""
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
