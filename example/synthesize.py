"""Rewrite example/corpus: sentences.txt, spoken by eSpeak NG, in LibriSpeech's layout.

Needs the `espeak-ng` program. Other versions of it give slightly other audio.
"""

import io
import subprocess
from pathlib import Path

import numpy as np
import soundfile
import soxr

HERE = Path(__file__).resolve().parent
VOICES = {"1": "en-us", "2": "en-gb+f3", "3": "en-us+m3"}
RATE = 16_000


def speak(sentence: str, voice: str) -> np.ndarray:
    command = ["espeak-ng", "-v", voice, "-s", "150", "-a", "80", "--stdout", sentence]
    samples, rate = soundfile.read(
        io.BytesIO(subprocess.run(command, capture_output=True, check=True).stdout)
    )
    return soxr.resample(samples, rate, RATE)


def main() -> None:
    sentences = (HERE / "sentences.txt").read_text().splitlines()
    each = len(sentences) // len(VOICES)
    for place, (speaker, voice) in enumerate(VOICES.items()):
        folder = HERE / "corpus" / speaker / "10"
        folder.mkdir(parents=True, exist_ok=True)
        lines = []
        for number, sentence in enumerate(sentences[place * each : (place + 1) * each]):
            name = f"{speaker}-10-{number:04d}"
            soundfile.write(folder / f"{name}.flac", speak(sentence, voice), RATE, compression_level=1.0)
            lines.append(f"{name} {sentence.upper()}\n")
        (folder / f"{speaker}-10.trans.txt").write_text("".join(lines))


if __name__ == "__main__":
    main()
