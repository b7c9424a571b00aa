from inference import Transcriber, init_inference

from ..transcription import models
from ..transcription.files import noise


def summary(model, processor):
    return [(one.start, one.end, one.text) for one in Transcriber(model, processor).transcribe(noise(2.5)).segments]


def sharded(rank, device):
    model, processor = models.whisper()
    return summary(init_inference(model, device=device, mp_size=2), processor)


def test_a_sharded_whisper_gives_stocks_transcript(ranks):
    expected = summary(*models.whisper())
    assert expected and list(ranks(2).run(sharded)) == [expected] * 2
