"""Images for the vision models. The other engines' environment imports this module too, to calibrate on them."""

import numpy as np
from sklearn.datasets import load_sample_images


def photographs(count: int, seed: int) -> list[np.ndarray]:
    """Return random square crops of scikit-learn's two sample photographs."""
    generator, photos = np.random.default_rng(seed), load_sample_images().images
    squares = []
    for index in range(count):
        photo, side = photos[index % len(photos)], generator.integers(224, 420)
        top, left = (generator.integers(size - side) for size in photo.shape[:2])
        squares.append(photo[top : top + side, left : left + side])
    return squares
