"""The same jobs without featshard, each at its best. extraction.py runs these as commands.

usage: peers.py JOB CORPUS ITEMS [ARGUMENT]; it writes to the working folder
"""

import io
import multiprocessing
import subprocess
import sys
import tarfile
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import soundfile
from harness import CORES, utterances

Items = list[tuple[str, Path, str]]


def write_tar(name: str, arrays: Iterable[tuple[str, np.ndarray]]) -> None:
    with tarfile.open(f"{name}.tar", "w") as tar:
        for key, array in arrays:
            np.save(data := io.BytesIO(), array)
            member = tarfile.TarInfo(f"{key}.npy")
            member.size = data.tell()
            data.seek(0)
            tar.addfile(member, data)


def on_all_cores(work: Callable[[Items], None], items: Items) -> None:
    with multiprocessing.get_context("fork").Pool(CORES) as pool:
        pool.map(work, [items[first::CORES] for first in range(CORES)])


def lhotse_commands(corpus: Path, items: Items, argument: str) -> None:
    """From a LibriSpeech folder to float32 filterbanks in Shar, by Lhotse's command line."""
    Path("corpus").mkdir()
    Path("corpus/train-clean-100").symlink_to(corpus)
    manifest = "manifests/librispeech_{}_train-clean-100.jsonl.gz"
    for command in (
        f"prepare librispeech -p train-clean-100 -j {CORES} corpus manifests",
        f"cut simple -r {manifest.format('recordings')} -s {manifest.format('supervisions')} cuts.jsonl.gz",
        f"shar export -j {CORES} --shard-size 1000 --no-shuffle -a original cuts.jsonl.gz shar",
        f"shar compute-features -j {CORES} -c numpy shar",
    ):
        subprocess.run([Path(sys.executable).with_name("lhotse"), *command.split()], check=True)


def _lhotse_shard(items: Items) -> None:
    from lhotse import Fbank

    fbank = Fbank()
    waves = ((key, soundfile.read(path, dtype="float32")[0]) for key, path, _ in items)
    write_tar(items[0][0], ((key, fbank.extract(wave, 16_000)) for key, wave in waves))


def lhotse_loop(corpus: Path, items: Items, argument: str) -> None:
    """Lhotse's extractor alone, in one process per core: no manifests, cuts or checks."""
    import lhotse  # noqa: F401 - once, before the fork

    on_all_cores(_lhotse_shard, items)


def lhotse_cuts(corpus: Path, items: Items, argument: str) -> None:
    from lhotse import CutSet, Fbank, NumpyFilesWriter, Recording

    cuts = CutSet.from_cuts(Recording.from_file(path).to_cut() for _, path, _ in items)
    cuts = cuts.compute_and_store_features(Fbank(), "features", num_jobs=CORES, storage_type=NumpyFilesWriter)
    cuts.to_file("cuts.jsonl.gz")


def _decode(speeds: list[float], items: Items) -> None:
    from featshard import audio
    from featshard.items import Item, at_speed

    for key, path, _ in items:
        for speed in speeds:
            audio.load(at_speed(Item(key, str(path)), speed), "").at(16_000)


def decode_only(corpus: Path, items: Items, speeds: str) -> None:
    """The limit: featshard's decoding and resampling, with nothing computed or written."""
    on_all_cores(partial(_decode, list(map(float, speeds.split(",")))), items)


def sox(corpus: Path, items: Items, speeds: str) -> None:
    commands = [
        ["sox", "-V1", str(path), "-r", "16000", "-b", "16", f"{key}-{speed}.wav"]
        + (["speed", speed] if float(speed) != 1 else [])
        for key, path, _ in items
        for speed in speeds.split(",")
    ]
    with ThreadPoolExecutor(CORES) as pool:  # each thread only waits for its sox
        list(pool.map(lambda command: subprocess.run(command, check=True), commands))


def _model_loop(items: Items, name: str, front_end: str, compute: Callable[..., np.ndarray]) -> None:
    import torch
    import transformers

    model = transformers.AutoModel.from_pretrained(name).eval()
    prepare = getattr(transformers, front_end).from_pretrained(name)
    with torch.inference_mode():
        write_tar("loop", ((key, compute(model, prepare, path, text)) for key, path, text in items))


def ssl_loop(corpus: Path, items: Items, name: str) -> None:
    def compute(model: Any, prepare: Any, path: Path, text: str) -> np.ndarray:
        inputs = prepare(soundfile.read(path, dtype="float32")[0], sampling_rate=16_000, return_tensors="pt")
        return model(**inputs).last_hidden_state[0].numpy()

    _model_loop(items, name, "AutoFeatureExtractor", compute)


def ssl_padded(corpus: Path, items: Items, name: str) -> None:
    """Batches of 8, sorted by length. Their values are wrong for wav2vec2-base; only the time counts."""
    import torch
    import transformers

    model = transformers.AutoModel.from_pretrained(name).eval()
    prepare = transformers.AutoFeatureExtractor.from_pretrained(name)
    items = sorted(items, key=lambda item: item[1].stat().st_size)

    def arrays() -> Iterator[tuple[str, np.ndarray]]:
        for first in range(0, len(items), 8):
            batch = items[first : first + 8]
            waves = [soundfile.read(path, dtype="float32")[0] for _, path, _ in batch]
            states = model(**prepare(waves, sampling_rate=16_000, padding=True, return_tensors="pt"))
            for (key, _, _), wave, row in zip(batch, waves, states.last_hidden_state, strict=True):
                yield key, row[: (len(wave) - 80) // 320].numpy()

    with torch.inference_mode():
        write_tar("padded", arrays())


def codec_loop(corpus: Path, items: Items, name: str) -> None:
    import soxr

    def compute(model: Any, prepare: Any, path: Path, text: str) -> np.ndarray:
        wave = soxr.resample(*soundfile.read(path, dtype="float32"), prepare.sampling_rate)
        inputs = prepare(wave, sampling_rate=prepare.sampling_rate, return_tensors="pt")
        return model.encode(inputs.input_values).audio_codes[0, 0].T.int().numpy()

    _model_loop(items, name, "AutoFeatureExtractor", compute)


def text_loop(corpus: Path, items: Items, name: str) -> None:
    def compute(model: Any, prepare: Any, path: Path, text: str) -> np.ndarray:
        return model(**prepare(text, return_tensors="pt")).last_hidden_state[0].numpy()

    _model_loop(items, name, "AutoTokenizer", compute)


if __name__ == "__main__":
    job, folder, limit, *rest = sys.argv[1:]
    globals()[job](Path(folder), utterances(Path(folder), int(limit)), "".join(rest))
