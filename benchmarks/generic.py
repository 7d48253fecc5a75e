"""Models that featshard has no code for, beside a plain loop over the stock model. The weights are random.

The first two speeds are of the model alone, in turns and in one process. The others are of whole commands:
featshard's first run has the probe job, and the second (`--redo`) has not.

example: python benchmarks/generic.py CORPUS --items 24      (CORPUS is in LibriSpeech's layout)
"""

import argparse
import json
import sys
import time
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import harness
import numpy as np
import soundfile
import soxr
import torch
import transformers as tf

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
_PARAKEET = {"hidden_size": 512, "num_hidden_layers": 17, "intermediate_size": 2048}  # as in the 110M model
MODELS: dict[str, Callable[[], tuple[Any, Any]]] = {
    "data2vec-audio": lambda: (
        tf.Data2VecAudioModel(tf.Data2VecAudioConfig()),
        tf.Wav2Vec2FeatureExtractor(),
    ),
    "parakeet": lambda: (
        tf.ParakeetEncoder(tf.ParakeetEncoderConfig(**_PARAKEET)),
        tf.ParakeetFeatureExtractor(),
    ),
    "wavtokenizer": lambda: (
        tf.WavTokenizerModel(tf.WavTokenizerConfig()),
        tf.WavTokenizerFeatureExtractor(),
    ),
}


class PlainLoop:
    def __init__(self, folder: Path) -> None:
        self._model = tf.AutoModel.from_pretrained(folder).to(DEVICE).eval()
        self._front_end = tf.AutoFeatureExtractor.from_pretrained(folder)
        self.is_codec = hasattr(self._model, "encode")

    def read(self, path: Path) -> np.ndarray:
        return soxr.resample(*soundfile.read(path, dtype="float32"), self._front_end.sampling_rate)

    @torch.inference_mode()
    def __call__(self, wave: np.ndarray) -> np.ndarray:
        rate, model = self._front_end.sampling_rate, self._model
        inputs = self._front_end(wave, sampling_rate=rate, return_tensors="pt").to(DEVICE)
        values = model.encode(**inputs).audio_codes if self.is_codec else model(**inputs).last_hidden_state
        return values[0].cpu().numpy()


def script(folder: Path) -> None:
    loop = PlainLoop(folder / "model")
    for row in map(json.loads, (folder / "items.jsonl").read_text().splitlines()):
        np.save(folder / row["id"], loop(loop.read(row["audio"])))


def model_seconds(
    folder: Path, loop: PlainLoop, paths: list[Path], clock: Callable[[], float]
) -> list[float]:
    """Return the loop's time and ours, each the lower of two rounds."""
    import featshard

    (engine,) = featshard.open(folder / "results/train").extractor("it", DEVICE)._engines
    waves, names = [loop.read(path) for path in paths], [path.stem for path in paths]

    def timed(work: Callable[[], object]) -> float:
        started = clock()
        work()
        return clock() - started

    ways = (lambda: list(map(loop, waves)), lambda: engine.compute(waves, names))
    return [min(rounds) for rounds in zip(*([timed(way) for way in ways] for _ in range(2)), strict=True)]


def measure(name: str, paths: list[Path], folder: Path, cpu_time: bool) -> list[float]:
    for part in MODELS[name]():
        part.save_pretrained(folder / "model")
    rows = (json.dumps({"id": path.stem, "audio": str(path)}) for path in paths)
    (folder / "items.jsonl").write_text("\n".join(rows))
    loop = PlainLoop(folder / "model")
    feature = {"extractor": "codec" if loop.is_codec else "ssl", "model": "model"}
    config = {"output": "results", "sources": {"train": "items.jsonl"}, "features": {"it": feature}}
    costs = [
        harness.timed([sys.executable, Path(__file__).resolve(), folder, "--script"], folder),
        harness.run_featshard(config, folder),
        harness.run_featshard(config, folder, "--redo", "it"),
    ]
    in_process = model_seconds(folder, loop, paths, time.process_time if cpu_time else time.perf_counter)
    return [*in_process, *(cost.cpu_seconds if cpu_time else cost.seconds for cost in costs)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("--items", type=int, default=24)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--cpu-time", action="store_true", help="for a busy machine")
    parser.add_argument("--script", action="store_true", help=argparse.SUPPRESS)
    given = parser.parse_args()
    tf.logging.disable_progress_bar()
    if given.script:
        return script(given.corpus)
    paths = [path for _, path, _ in harness.utterances(given.corpus.resolve(), given.items)]
    audio = sum(soundfile.info(path).duration for path in paths)
    print(f"{len(paths)} items, {audio:.0f} s, on {DEVICE} with {harness.CORES} cores")
    print("| model | loop, x real time | featshard | ratio | script, s | first run, s | later run, s |")
    for name in given.models:
        with TemporaryDirectory() as folder:
            loop, ours, *commands = measure(name, paths, Path(folder), given.cpu_time)
        cells = [f"{audio / loop:.1f}", f"{audio / ours:.1f}", f"{loop / ours:.2f}"]
        print("|", " | ".join([name, *cells, *(f"{seconds:.0f}" for seconds in commands)]), "|", flush=True)


if __name__ == "__main__":
    main()
