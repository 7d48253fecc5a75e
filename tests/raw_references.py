"""What the makers' own code gives, for the extractors that prepare raw recordings."""

import functools

import numpy as np
import soundfile
from helpers import EXAMPLE, RATE

from featshard.audio import Audio
from featshard.audio.long import LongSamples
from featshard.extractors.base import Example


@functools.cache
def sentences():
    """Return the audio and the text of each sentence of the example corpus."""
    lines = [
        (path, *line.split(" ", 1))
        for path in sorted(EXAMPLE.rglob("*.txt"))
        for line in path.read_text().splitlines()
    ]
    return [
        (soundfile.read(path.with_name(f"{id}.flac"), dtype="float32")[0], text) for path, id, text in lines
    ]


def recording(numbers, pause=1.0, seed=0):
    """Return sentences with pauses round them, over faint noise, and the span of each in seconds."""
    gap, parts, spans = np.zeros(round(pause * RATE), np.float32), [], []
    for number in numbers:
        parts += [gap, wave := sentences()[number][0]]
        end = sum(map(len, parts))
        spans.append(((end - len(wave)) / RATE, end / RATE))
    wave = np.concatenate([*parts, gap])
    return wave + np.random.default_rng(seed).normal(0, 5e-4, len(wave)).astype(np.float32), spans


def as_long(wave, block=50_001):
    """Return a waveform as audio comes that is too long for memory."""
    return LongSamples(wave.shape, lambda: (wave[n : n + block] for n in range(0, len(wave), block)))


def computed(engine, *waves, texts=None):
    """Return each part of each waveform, from one batch."""
    examples = [Example(Audio(wave, RATE), text=texts[n] if texts else "") for n, wave in enumerate(waves)]
    return engine.extractor.compute([engine.prepare(example) for example in examples])


@functools.cache
def silero():
    import torch

    threads = torch.get_num_threads()
    import silero_vad

    torch.set_num_threads(threads)
    return silero_vad, silero_vad.load_silero_vad(onnx=True)


def speech_marks(wave, **settings):
    import torch

    package, model = silero()
    found = package.get_speech_timestamps(torch.from_numpy(wave), model, **settings)
    return [(span["start"] / RATE, span["end"] / RATE) for span in found]
