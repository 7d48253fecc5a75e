"""What a script does with raw recordings: each model's own call, on one piece of audio at a time.

example: python benchmarks/raw_peers.py RECORDINGS OUT
"""

import argparse
import itertools
import json
import re
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import soundfile
import torch

RATE = 16_000
WHISPER, CTC = "openai/whisper-tiny", "facebook/wav2vec2-base-960h"
LEAST_MOS, LONGEST, PAUSE, PAD = 2.0, 30.0, 1.0, 0.1


@cache
def silero() -> tuple[Any, Any]:
    threads = torch.get_num_threads()
    import silero_vad

    torch.set_num_threads(threads)  # the import sets one
    return silero_vad, silero_vad.load_silero_vad(onnx=True)


def speech_timestamps(wave: np.ndarray, **settings: float) -> list[tuple[int, int]]:
    package, model = silero()
    found = package.get_speech_timestamps(torch.from_numpy(wave), model, **settings)
    return [(span["start"], span["end"]) for span in found]


@cache
def pretrained(name: str, auto_class: str) -> tuple[Any, Any]:
    import transformers

    transformers.logging.set_verbosity_error()
    model = getattr(transformers, auto_class).from_pretrained(name, dtype=torch.float32)
    return model, transformers.AutoProcessor.from_pretrained(name)


def transcribe(waves: Sequence[np.ndarray], name: str) -> list[str]:
    model, processor = pretrained(name, "AutoModelForSpeechSeq2Seq")
    tokens = model.generate(**processor(list(waves), sampling_rate=RATE, return_tensors="pt"), language="en")
    return [text.strip() for text in processor.batch_decode(tokens, skip_special_tokens=True)]


@torch.inference_mode()
def logits(wave: np.ndarray) -> torch.Tensor:
    model, processor = pretrained(CTC, "AutoModelForCTC")
    return model(**processor(wave, sampling_rate=RATE, return_tensors="pt")).logits


def word_times(wave: np.ndarray, text: str) -> list[tuple[float, float]]:
    from torchaudio import functional

    tokenizer = pretrained(CTC, "AutoModelForCTC")[1].tokenizer
    tokens = tokenizer.encode(" ".join(re.findall("[A-Z']+", text.upper())))
    labels, scores = functional.forced_align(logits(wave).log_softmax(2), torch.tensor([tokens]))
    spans = functional.merge_tokens(labels[0], scores[0])
    runs = itertools.groupby(spans, lambda span: span.token == tokenizer.word_delimiter_token_id)
    words = [list(run) for is_delimiter, run in runs if not is_delimiter]
    return [(word[0].start / 50, word[-1].end / 50) for word in words]


def mos(wave: np.ndarray) -> float:
    from speechmos import dnsmos

    return float(dnsmos.run(wave, RATE)["ovrl_mos"])


def pieces(wave: np.ndarray) -> list[np.ndarray]:
    spans: list[tuple[int, int]] = []
    for start, end in speech_timestamps(wave, max_speech_duration_s=LONGEST):
        if spans and start - spans[-1][1] < PAUSE * RATE and end - spans[-1][0] <= (LONGEST - 2 * PAD) * RATE:
            start = spans.pop()[0]
        spans.append((start, end))
    return [wave[max(0, start - int(PAD * RATE)) : end + int(PAD * RATE)] for start, end in spans]


def prepare(recordings: Path, out: Path, whisper: str) -> None:
    from torchaudio.compliance import kaldi

    out.mkdir()
    with (out / "manifest.jsonl").open("w") as manifest:
        for path in sorted(recordings.iterdir()):
            for number, wave in enumerate(pieces(soundfile.read(path, dtype="float32")[0])):
                (text,), score = transcribe([wave], whisper), mos(wave)
                if score >= LEAST_MOS and re.search("[a-z]", text):
                    name = f"{path.stem}-{number}"
                    np.save(out / name, kaldi.fbank(torch.from_numpy(wave)[None], num_mel_bins=80).numpy())
                    row = {"id": name, "duration": len(wave) / RATE, "text": text, "mos": score}
                    print(json.dumps(row | {"times": word_times(wave, text)}), file=manifest)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recordings", type=Path, help="a folder of mono files at 16 kHz")
    parser.add_argument("out", type=Path)
    parser.add_argument("--whisper", default=WHISPER)
    prepare(**vars(parser.parse_args()))
