"""Write a benchmark corpus in LibriSpeech's layout, spliced from the FLAC files of a folder.

Lengths are log-normal (about 7 s on average, 1.3 to 32 s), and the transcripts are random words.
The same arguments give the same corpus. Real speech decodes a little slower than the bundled, synthetic one.
"""

import argparse
from pathlib import Path

import numpy as np
import soundfile

EXAMPLE = Path(__file__).resolve().parents[1] / "example"
RATE = 16_000


def make_corpus(out: Path, items: int, speech: Path = EXAMPLE / "corpus") -> None:
    tape = np.concatenate([soundfile.read(path, dtype="int16")[0] for path in sorted(speech.rglob("*.flac"))])
    words = (EXAMPLE / "sentences.txt").read_text().upper().split()
    random = np.random.default_rng(0)
    for number in range(items):
        speaker, chapter = 100 + number // 100, 1000 + number // 50
        folder, name = out / str(speaker) / str(chapter), f"{speaker}-{chapter}-{number % 50:04d}"
        folder.mkdir(parents=True, exist_ok=True)
        seconds = float(np.clip(random.lognormal(1.78, 0.6), 1.3, 32))
        places = random.integers(len(tape)) + np.arange(int(seconds * RATE))
        audio = tape.take(places, mode="wrap") * random.uniform(0.5, 1)
        soundfile.write(folder / f"{name}.flac", audio.astype(np.int16), RATE)
        with (folder / f"{speaker}-{chapter}.trans.txt").open("a" if number % 50 else "w") as file:
            print(name, *random.choice(words, int(seconds * 2.7)), file=file)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--items", type=int, default=4000)
    parser.add_argument(
        "--speech", type=Path, default=EXAMPLE / "corpus", help="a folder of 16 kHz FLAC files"
    )
    make_corpus(**vars(parser.parse_args()))
