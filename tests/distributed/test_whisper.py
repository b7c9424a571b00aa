"""Word timestamps, with the alignment heads on different ranks."""

from inference import init_inference

from ..hf.test_generate import in_loop
from ..tasks.test_whisper import TIMED, assert_same_times, sounds, stock_model


def sharded(rank, device):
    engine = init_inference(stock_model(), device=device, mp_size=2)
    with in_loop("ours", engine.module):
        return engine.generate(**sounds(300, 200), **TIMED, num_beams=2)


def test_sharded_token_timestamps_match_stock(ranks):
    expected = stock_model().generate(**sounds(300, 200), **TIMED, num_beams=2)
    for actual in ranks(2).run(sharded):
        assert_same_times(actual, expected)
