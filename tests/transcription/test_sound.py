import socket
import struct
import tracemalloc

import numpy as np
import pytest

from inference.hf.transcription import sound

from .files import encoded, silence, tone, written


def assert_is_tone(samples, seconds=1):
    """Lossy codecs add a delay, so only the length, the pitch and the loudness are compared. LAME turns the
    volume down by 5%."""
    assert samples.dtype == np.float32 and abs(len(samples) / 16000 - seconds) < 0.15
    middle = samples[4000:12000]
    assert np.abs(np.fft.rfft(middle)).argmax() == 220 and middle.std() == pytest.approx(0.25 / 2**0.5, rel=0.06)


@pytest.mark.parametrize(
    ("rate", "channels", "format", "subtype"),
    [
        (44100, 2, "WAV", "PCM_24"),
        (8000, 1, "WAV", "FLOAT"),
        (96000, 6, "FLAC", "PCM_24"),
        (16000, 11, "WAV", "DOUBLE"),
    ],
)
def test_a_sound_is_the_same_in_any_rate_and_channels(rate, channels, format, subtype, tmp_path):
    samples = np.zeros((rate, channels))
    samples[:, -1] = tone(rate)
    (path := tmp_path / "http:a b%d.mp3").write_bytes(written(samples, rate, format, subtype))
    assert np.abs(sound.read(path, 16000) * channels - tone(16000))[100:-100].max() < 1e-4
    assert np.array_equal(sound.read(str(path), 16000, 0.5), sound.read(path.read_bytes(), 16000)[:8000])


@pytest.mark.parametrize(
    ("format", "rate"), [("mp3", 44100), ("ipod", 44100), ("adts", 22050), ("ogg", 48000), ("webm", 48000)]
)
def test_compressed_formats_are_decoded(format, rate):
    file = encoded(tone(rate), rate, format)
    assert_is_tone(sound.read(file, 16000))
    assert sound.duration(file) == pytest.approx(1, abs=0.15)


def test_files_as_people_have_them_are_decoded():
    assert_is_tone(sound.read(written(tone(22050), 22050, "OGG", "VORBIS"), 16000))
    assert_is_tone(sound.read(encoded(tone(44100), 44100, "mp4", with_video=True), 16000))
    wav, mp3 = written(tone(8000), 8000, subtype="PCM_16"), encoded(tone(44100), 44100, "mp3")
    piped = wav[:4] + b"\xff" * 4 + wav[8:40] + b"\xff" * 4 + wav[44:]  # Its writer did not know the length.
    assert_is_tone(np.concatenate(list(sound.pieces(piped, 16000, 5))))
    latin_tag = b"LIST" + struct.pack("<I", 16) + b"INFOINAM" + struct.pack("<I", 4) + b"\xe9t\xe9\0"
    assert_is_tone(sound.read(wav[:36] + latin_tag + wav[36:], 16000))
    assert_is_tone(sound.read(mp3 + b"TAG" + bytes(125), 16000))
    assert_is_tone(sound.read(mp3 + mp3 + bytes(2000), 16000), 2)
    assert_is_tone(sound.read(encoded(tone(44100), 44100, "adts") + encoded(tone(32000), 32000, "adts"), 16000), 2)


def damaged(format):
    file = bytearray(encoded(tone(48000, 5), 48000, format))
    file[len(file) // 2 : len(file) // 2 + 1500] = b"\1" * 1500
    return bytes(file)


def test_a_gap_in_a_webm_file_is_silence_so_that_later_times_stay_right():
    file = encoded(tone(48000, 2), 48000, "webm", pause=3)
    samples = sound.read(file, 16000)
    assert sound.duration(file) == pytest.approx(5, abs=0.1)
    assert_is_tone(samples[4 * 16000 :])
    assert not samples[17000:63000].any()


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: b"", "is empty"),
        (lambda: b"Hello, this is text. " * 50, "is not WAV, MP3"),
        (lambda: written(np.zeros(0)), "holds no sound"),
        (lambda: written(np.full(100, np.nan)), "not finite"),
        (lambda: written(np.zeros(5000), 1), "sample rate of 1 Hz"),
        (lambda: encoded([], 0, "mp4", with_video=True), "has no audio track"),
        (lambda: encoded(tone(44100), 44100, "ipod")[:5000], "is damaged"),
        (lambda: damaged("flac"), "is damaged"),
        (lambda: damaged("ogg"), "is damaged: sound is missing after 2.0 seconds"),
        (lambda: damaged("mp3"), "is damaged"),
    ],
)
def test_a_bad_file_is_named_with_the_cause(make, cause, tmp_path):
    (path := tmp_path / "bad.bin").write_bytes(make())
    with pytest.raises(ValueError, match=f"bad.bin.* {cause}"):
        sound.read(path, 16000)


@pytest.mark.parametrize("format", ["mp3", "ipod", "ogg", "webm", "flac"])
def test_random_damage_gives_samples_or_a_value_error(format):
    whole, generator = np.frombuffer(encoded(tone(48000, 0.3), 48000, format), np.uint8), np.random.default_rng(0)
    for _ in range(40):
        file = whole.copy()
        file[generator.integers(len(file), size=8)] = generator.integers(256, size=8)
        try:
            samples = np.concatenate(list(sound.pieces(file.tobytes(), 16000, 10)))
        except ValueError as error:
            assert str(error).startswith("The file ")
        else:
            assert np.isfinite(samples).all()


def test_playlists_open_neither_files_nor_urls(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "private.mp3").write_bytes(encoded(tone(44100), 44100, "mp3"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        for target in "private.mp3", f"http://127.0.0.1:{listener.getsockname()[1]}/a.mp3":
            playlists = {
                "a.ffconcat": f"ffconcat version 1.0\nfile '{target}'\n",
                "a.m3u8": f"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{target}\n#EXT-X-ENDLIST\n",
                "a.mpd": '<MPD profiles="urn:mpeg:dash:profile:isoff-on-demand:2011"><Period><AdaptationSet '
                f'mimeType="audio/mp4"><Representation><BaseURL>{target}</BaseURL></Representation></AdaptationSet>'
                "</Period></MPD>",
                "a.sdp": f"v=0\nc=IN IP4 127.0.0.1\nm=audio {listener.getsockname()[1]} RTP/AVP 0\n",
            }
            for name, text in playlists.items():
                (tmp_path / name).write_text(text)
                for file in name, text.encode():
                    with pytest.raises(ValueError, match="is not WAV"):
                        sound.read(file, 16000)
        with pytest.raises(OSError):
            sound.read(target, 16000)
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()


def test_a_long_sound_is_refused_before_any_is_decoded_or_else_read_in_little_memory():
    file = silence(0.25)
    with pytest.raises(ValueError, match="longer than the limit of 800 seconds"):
        next(sound.pieces(file, 16000, 800))
    tracemalloc.start()
    try:
        assert sum(map(len, sound.pieces(file, 16000, 900))) == 900 * 16000
        assert tracemalloc.get_traced_memory()[1] < 2 << 20
    finally:
        tracemalloc.stop()


def test_the_limit_holds_if_packets_understate_their_lengths(monkeypatch):
    monkeypatch.setattr(sound, "duration", lambda *_: 0)
    with pytest.raises(ValueError, match="longer than the limit"):
        list(sound.pieces(silence(0.01), 16000, 10))
