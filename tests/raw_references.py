"""What the makers' own code gives, for the extractors that prepare raw recordings."""

import functools
import itertools
from pathlib import Path
from unittest.mock import patch

import helpers
import numpy as np
import soundfile
from helpers import EXAMPLE, RATE, fetched

from featshard import config
from featshard.audio import Audio
from featshard.audio.long import LongSamples
from featshard.extractors.base import Example
from featshard.features import hub
from featshard.features.building import extractor_of, make_features
from featshard.features.engine import Engine
from featshard.features.probes import Probes

WHISPER, CTC = "openai/whisper-tiny", "facebook/wav2vec2-base-960h"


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


def engine_of(folder=None, device="cpu", **settings):
    """Return a loaded engine for a feature and its parts."""
    entry = settings | ({"model": str(folder)} if folder else {})
    configs, probed = config.features.parse_features({"it": entry}, Path()), {}
    while True:
        probes = Probes(probed.get)
        if made := make_features(configs, lambda *_: folder and _model(folder), probes=probes)[0]:
            break
        probed |= {key: spec.run(1) for key, spec in probes.lacking.items()}
    engine = Engine(made.pop("it"), device)
    for feature in made.values():
        engine.take(feature, extractor_of(feature))
    engine.extractor.state_folder = Path(helpers._VERDICTS.name)
    engine.load()
    return engine


@functools.cache
def _model(folder):
    return hub.resolve(str(folder), None)


def computed(engine, *waves, texts=None):
    """Return each part of each waveform, and its warnings, from one batch."""
    examples = [Example(Audio(wave, RATE), text=texts[n] if texts else "") for n, wave in enumerate(waves)]
    results = engine.extractor.start([engine.prepare(example) for example in examples])()
    parts = [feature.part for feature in engine.features]
    return [
        {part: one[n] for part, one in zip(parts, results, strict=True)} | {"warnings": example.warnings}
        for n, example in enumerate(examples)
    ]


@functools.cache
def real(extractor, device="cpu", **settings):
    """Return an engine with the makers' weights. Tests share it."""
    name = settings.pop("model", {"transcribe": WHISPER, "align": CTC}.get(extractor))
    return engine_of(name and fetched(name), device, extractor=extractor, **settings)


@functools.cache
def stock(folder):
    import transformers as tf

    is_whisper = tf.AutoConfig.from_pretrained(folder).model_type == "whisper"
    kind = tf.AutoModelForSpeechSeq2Seq if is_whisper else tf.AutoModelForCTC
    return kind.from_pretrained(folder).requires_grad_(False), tf.AutoProcessor.from_pretrained(folder)


def whisper_text(wave, folder=None, **options):
    model, processor = stock(folder or fetched(WHISPER))
    tokens = model.generate(**processor(wave, sampling_rate=RATE, return_tensors="pt"), **options)
    return processor.decode(tokens[0], skip_special_tokens=True).strip()


def ctc_log_probs(wave, folder=None):
    model, processor = stock(folder or fetched(CTC))
    return model(**processor(wave, sampling_rate=RATE, return_tensors="pt")).logits.log_softmax(2)


def ctc_text(wave, folder=None):
    return stock(folder or fetched(CTC))[1].batch_decode(ctc_log_probs(wave, folder).argmax(2))[0].strip()


def word_times(wave, text):
    import torch
    from torchaudio import functional

    tokenizer = stock(fetched(CTC))[1].tokenizer
    labels, scores = functional.forced_align(ctc_log_probs(wave), torch.tensor([tokenizer.encode(text)]))
    runs = itertools.groupby(functional.merge_tokens(labels[0], scores[0]), lambda span: span.token == 4)
    words = [list(spans) for is_delimiter, spans in runs if not is_delimiter]
    return [(word[0].start / 50, word[-1].end / 50) for word in words]


def mos(wave):
    from speechmos import dnsmos

    # Only P.808, another model, reads this spectrum, and librosa takes long to compile it.
    with patch.object(dnsmos.DNSMOS, "audio_melspec", return_value=np.zeros((900, 120))):
        return dnsmos.run(wave, RATE)["ovrl_mos"]


def spans(marks):
    return [(mark["start"], mark["end"]) for mark in marks]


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
