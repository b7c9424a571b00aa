"""Sound files in the formats that people have."""

import io

import av
import numpy as np
import soundfile

CODECS = {"mp3": "libmp3lame", "ipod": "aac", "adts": "aac", "ogg": "libopus", "webm": "libopus", "flac": "flac"}


def tone(rate, seconds=1, hertz=440):
    return np.sin(2 * np.pi * hertz * np.arange(int(rate * seconds)) / rate) / 4


def noise(seconds, seed=0):
    return np.random.default_rng(seed).uniform(-0.5, 0.5, int(16000 * seconds)).astype(np.float32)


def written(samples, rate=16000, format="WAV", subtype="FLOAT"):
    """Return a file that libsndfile wrote, which shares no code with FFmpeg."""
    file = io.BytesIO()
    soundfile.write(file, samples, rate, subtype, format=format)
    return file.getvalue()


def encoded(samples, rate, format, with_video=False, pause=0):
    """Return a file that FFmpeg wrote, in stereo. `format` is a key of `CODECS`, or "mp4". M4A is called "ipod".
    After the first second, its timestamps skip `pause` seconds."""
    file = io.BytesIO()
    with av.open(file, "w", format=format) as container:
        video = container.add_stream("mpeg4", rate=1, width=16, height=16) if with_video else None
        audio = container.add_stream(CODECS.get(format, "aac"), rate=rate, layout="stereo") if len(samples) else None
        if video:
            container.mux(video.encode(av.VideoFrame.from_ndarray(np.zeros((16, 16, 3), np.uint8))) + video.encode())
        if audio:
            frame = av.AudioFrame.from_ndarray(np.stack([samples] * 2).astype(np.float32), "fltp", "stereo")
            frame.rate, frame.pts = rate, 0
            for packet in audio.encode(frame) + audio.encode():
                packet.pts = packet.dts = packet.pts + pause * rate * (packet.pts >= rate)
                container.mux(packet)
    return file.getvalue()


def silence(hours):
    """Return a FLAC file of about 12 kB an hour."""
    return written(np.zeros(int(hours * 3600 * 1000), np.int16), 1000, "FLAC", "PCM_16")
