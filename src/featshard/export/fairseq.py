"""What fairseq's HuBERT recipe reads: a `.tsv` of audio files, a `.km` of their units, and a dictionary."""

import itertools
import os
import re
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import soundfile

from featshard import audio
from featshard.audio.spans import SourceItems
from featshard.errors import FeatshardError, ItemError, plural
from featshard.export.output import shards, staged, token_lines
from featshard.format.dataset import inputs_in
from featshard.format.encodings import Wav
from featshard.format.reader import StoredItem
from featshard.items import Item, Origin, recordings_of
from featshard.store import Store, reader_of

_RUNS = "_runs"  # ends the name of deduplicated units' run lengths
_RATE = 16_000


class _Files:
    """Gives each item a whole audio file, since a `.tsv` can name nothing else."""

    def __init__(self, store: Store, rate: int, folder: Path, final: Path) -> None:
        self._items, self._rate = SourceItems(reader_of(store)), rate
        self._folder, self._final = folder, final
        self._stored_audio = [
            name
            for name, entry in store.info["features"].items()
            if (entry["extractor"], entry["sample_rate"]) == ("audio", rate)
        ]
        self.counts: Counter[str] = Counter()

    def of(self, stored: StoredItem) -> tuple[str, int]:
        """Return the file's absolute path and its number of samples."""
        item = self._items.item(stored)
        return self._own_file(stored, item) or self._written(stored, item)

    def _own_file(self, stored: StoredItem, item: Item) -> tuple[str, int] | None:
        span = self._items.span(stored)
        origin = item.origin or Origin()
        changed = origin.effects or origin.trim or origin.loudness is not None
        if span.kind != "file" or span.start or span.speed != 1 or changed or not span.path.isprintable():
            return None
        path = os.path.normpath(span.path)
        if not Path(path).exists() and item.duration is None and not self._stored_audio:
            self.counts["missing"] += 1
            return path, round(stored["duration"] * self._rate)
        try:
            found = soundfile.info(path)
        except soundfile.LibsndfileError:
            return None
        if found.frames != round(stored["duration"] * found.samplerate):
            return None
        if found.channels > 1 and span.channel is not None:
            return None
        self.counts["other rate"] += found.samplerate != self._rate
        return path, found.frames

    def _written(self, stored: StoredItem, item: Item) -> tuple[str, int]:
        wave = stored[self._stored_audio[0]] if self._stored_audio else self._decoded(item)
        name = Path(f"{stored.row.position // 1000:06d}", f"{stored.row.position:09d}.wav")
        (self._folder / name).parent.mkdir(parents=True, exist_ok=True)
        with (self._folder / name).open("wb") as file:
            file.writelines(Wav(self._rate).encode(np.ascontiguousarray(wave)))
        self.counts["written"] += 1
        return str(self._final / name), len(wave)

    def _decoded(self, item: Item) -> np.ndarray:
        way_out = f"Add `audio: {{extractor: audio, sample_rate: {self._rate}}}` to the features, and run."
        if any(recording.is_command for recording in recordings_of(item)):
            raise FeatshardError(f"item {item.id!r} comes from a command, which no export runs. {way_out}")
        try:
            return audio.load(item, self._items.root).at(self._rate)
        except ItemError as error:
            raise FeatshardError(
                f"item {item.id!r} ({item.audio}) needs a file of its own, but {error}. "
                "Export where the corpus can be read."
            ) from None

    def notes(self) -> list[str]:
        texts = {
            "written": f"Wrote WAV files to {self._final} for {{}} with no whole file of their own",
            "missing": "The audio of {} is not there now; lengths are from the store",
            "other rate": f"The files of {{}} are not at {self._rate:,} Hz, which fairseq may refuse",
        }
        counts = +self.counts
        return [
            text.replace("{}", plural(counts[key], "item")) for key, text in texts.items() if key in counts
        ]


def write(store: Store, out: Path, features: Sequence[str], overwrite: bool) -> list[str]:
    name, split = _unit_feature(store, features), Path(store.path).resolve().name
    columns = {"km": name} | ({"runs": name + _RUNS} if name + _RUNS in store.features else {})
    entry = store.info["features"][name]
    rate = entry["sample_rate"] or next((one["sample_rate"] for one in inputs_in(entry)), None) or _RATE
    clusters = entry.get("clusters", 0)
    with staged(out, rf"{re.escape(split)}\.(tsv|km|runs|audio)", overwrite) as folder, ExitStack() as stack:
        files = _Files(store, rate, folder / f"{split}.audio", out.resolve() / f"{split}.audio")
        labels = {suffix: stack.enter_context((folder / f"{split}.{suffix}").open("w")) for suffix in columns}
        listed = []
        for item in itertools.chain.from_iterable(shards(store)):
            listed.append(files.of(item))
            for suffix, feature in columns.items():
                print(*token_lines(item[feature]), file=labels[suffix])
            clusters = max(clusters, int(item[name].max(initial=0)) + 1)
        _write_tsv(folder / f"{split}.tsv", listed)
        _write_dictionary(folder, out, clusters)
    runs = [f"The units are deduplicated; {split}.runs has their run lengths"] if "runs" in columns else []
    return runs + files.notes()


def _unit_feature(store: Store, features: Sequence[str]) -> str:
    layouts = [reader_of(store).layout(name) for name in features]
    found = [
        each.name
        for each in layouts
        if each.is_array and each.dtype.kind in "iu" and each.varies and each.fixed_shape in ((), (1,))
        if not (each.name.endswith(_RUNS) and each.name.removesuffix(_RUNS) in store.features)
    ]
    if not found:
        raise FeatshardError(
            f"--format fairseq needs a feature with one token a frame, and {', '.join(features)} of "
            f"{store.path} is none. Add a `kmeans` feature; for several codebooks, use --format kaldi."
        )
    if len(found) > 1:
        raise FeatshardError(f"{store.path} has the token features {found}. Choose one with --features.")
    return found[0]


def _write_tsv(path: Path, listed: Sequence[tuple[str, int]]) -> None:
    root = os.path.commonpath({str(Path(file).parent) for file, _ in listed})
    with path.open("w", encoding="utf-8") as tsv:
        tsv.write(f"{root}\n")
        tsv.writelines(f"{file[len(root) :].lstrip('/')}\t{samples}\n" for file, samples in listed)


def _write_dictionary(folder: Path, out: Path, clusters: int) -> None:
    """The splits of one folder share it, so it never shrinks."""
    earlier = out / "dict.km.txt"
    known = len(earlier.read_bytes().splitlines()) if earlier.exists() else 0
    if clusters > known:
        (folder / earlier.name).write_text("".join(f"{unit} 1\n" for unit in range(clusters)))
