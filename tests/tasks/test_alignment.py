"""The parts of Whisper's timestamps that we compute faster, against transformers' own, on ties and NaNs too."""

import numpy as np
import pytest
import torch
import transformers
from transformers.models.whisper import generation_whisper as stock

from inference.hf.generation import time_warping
from inference.hf.generation.processors import TorchProcessors, _TimestampRules


def matrices(count=60):
    random = np.random.default_rng(0)
    for index in range(count):
        values = random.normal(size=(random.integers(1, 12), random.integers(0, 40))).astype(np.float32)
        values = values.round() if index % 2 else values
        if index % 3 == 0:
            values[:, random.random(values.shape[1]) < random.choice([0.1, 0.5, 1])] = np.nan
        yield values


@pytest.mark.parametrize("width", [1, 3, 5, 7, 11])
def test_the_median_filter_is_stocks(width):
    for values in matrices():
        expected = stock._median_filter(torch.from_numpy(values)[None], width)[0]
        np.testing.assert_array_equal(time_warping.median_filter(values, width), expected)


def test_an_even_filter_width_is_refused():
    with pytest.raises(ValueError, match="odd number, not 4"):
        time_warping.median_filter(np.zeros((2, 9), np.float32), 4)


def test_the_cheapest_path_is_stocks():
    for costs in matrices(300):
        rows, columns = stock._dynamic_time_warping(costs.astype(np.float64))
        assert time_warping.cheapest_path(costs) == columns[np.diff(rows, prepend=-2) != 0].tolist()


@pytest.mark.parametrize("first_limit", [None, 3])
def test_the_timestamp_rules_are_stocks(first_limit):
    config = transformers.GenerationConfig(
        eos_token_id=7, no_timestamps_token_id=9, max_initial_timestamp_index=first_limit
    )
    processor, generator = transformers.WhisperTimeStampLogitsProcessor(config, 2), torch.Generator().manual_seed(0)
    ours = TorchProcessors([processor])
    assert isinstance(ours._steps[0], _TimestampRules)
    for length in range(2, 8):
        ids, scores = (
            torch.randint(20, (200, length), generator=generator),
            4 * torch.randn(200, 20, generator=generator),
        )
        before = scores.clone()
        assert torch.equal(ours(ids, scores), processor(ids, scores)) and torch.equal(scores, before)
