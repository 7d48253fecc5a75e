"""A Kaldi data folder: `feats.scp` with its arks, tokens and text as tables, and time marks as CTM."""

import itertools
import math
import os
import re
import struct
from array import array as compact
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO, Any
from urllib.parse import quote

import numpy as np

from featshard.errors import FeatshardError, plural
from featshard.export.output import shards, staged, token_lines
from featshard.format.marks import Mark
from featshard.format.reader import Layout, StoredItem
from featshard.store import Store, reader_of

ARK_BYTES = 2**31 - 2**28  # some readers keep offsets in 32 bits
_MAIN = "feats"
_TABLES = ("text", "utt2spk", "spk2utt", "utt2dur", "utt2num_frames", "frame_shift")


class _Arks:
    """One float feature. A new ark starts when one is full."""

    def __init__(self, stem: str, folder: Path, final: Path, stack: ExitStack) -> None:
        self.stem, self._folder, self._final, self._stack = stem, folder, final, stack
        self._count = 0
        self._start_ark()

    def _start_ark(self) -> None:
        self._count += 1
        self._name = f"{self.stem}.{self._count}.ark"
        self._file = self._stack.enter_context((self._folder / self._name).open("wb"))

    def add(self, key: str, array: np.ndarray) -> str:
        """Write a vector or a matrix, and return its path and offset as an scp gives it."""
        if self._file.tell() >= ARK_BYTES:
            self._file.close()
            self._start_ark()
        values = np.ascontiguousarray(array, "<f4")
        if values.ndim > 2:
            values = values.reshape(len(values), math.prod(values.shape[1:]))
        self._file.write(f"{key} ".encode())
        offset_text = f"{self._final / self._name}:{self._file.tell()}"
        sizes = b"".join(struct.pack("<bi", 4, size) for size in values.shape)
        self._file.writelines([b"\0BFM " if values.ndim == 2 else b"\0BFV ", sizes, values.tobytes()])
        return offset_text


class _SortedFile:
    """Lines that Kaldi wants sorted by key. They wait on disk: a corpus's tokens would not fit in memory."""

    def __init__(self, scratch: IO[bytes]) -> None:
        self._scratch, self._ends = scratch, compact("q", [0])

    def add(self, key: str, values: str | Sequence[str]) -> None:
        """Add an item's line, or any number of them."""
        lines = [
            f"{key} {value}".rstrip() + "\n" for value in ([values] if isinstance(values, str) else values)
        ]
        self._ends.append(self._ends[-1] + self._scratch.write("".join(lines).encode()))

    def save(self, path: Path, order: Iterable[int]) -> None:
        self._scratch.flush()
        descriptor, ends = self._scratch.fileno(), self._ends
        with path.open("wb") as file:
            file.writelines(os.pread(descriptor, ends[line + 1] - ends[line], ends[line]) for line in order)


def write(store: Store, out: Path, features: Sequence[str], overwrite: bool) -> list[str]:
    audio = [name for name in features if store.info["features"][name]["extractor"] == "audio"]
    layouts = [reader_of(store).layout(name) for name in features if name not in audio]
    if not layouts:
        raise FeatshardError("--format kaldi writes features and tokens. For audio, use --format jasper.")
    floats = [layout for layout in layouts if layout.dtype.kind == "f"]
    main = _main_feature(floats)
    stems = {layout.name: _MAIN if layout is main else layout.name for layout in floats}
    tables: dict[str, _SortedFile] = {}
    keys: list[str] = []
    escaped = 0
    with staged(out, _pattern(store), overwrite) as folder, ExitStack() as stack:
        arks = {name: _Arks(stem, folder, out.resolve(), stack) for name, stem in stems.items()}
        for item in itertools.chain.from_iterable(shards(store)):
            key = _key(item["id"])
            escaped += key != item["id"]
            values: dict[str, str | list[str]] = {**_descriptions(item, key, main)}
            values |= {f"{ark.stem}.scp": ark.add(key, item[name]) for name, ark in arks.items()}
            for layout in layouts:
                if layout.name not in arks:
                    values |= _text_files(layout, item[layout.name])
            for name, value in values.items():
                if name not in tables:
                    tables[name] = _SortedFile(stack.enter_context(TemporaryFile(dir=folder)))
                tables[name].add(key, value)
            keys.append(key)
        order = sorted(range(len(keys)), key=keys.__getitem__)  # as `LC_ALL=C sort` has it
        for name, table in tables.items():
            table.save(folder / name, order)
        _write_speakers(folder)
        if main and main.frame_shift:
            (folder / "frame_shift").write_text(f"{main.frame_shift}\n")
    notes = [f"{name} is in {stem}.scp" for name, stem in stems.items() if stem != name]
    notes += [f"{each.name} is flattened to matrices" for each in floats if len(each.shape(1)) > 2]
    notes += [f"{name} is left out: --format jasper writes audio" for name in audio]
    return notes + (
        [f"Percent-encoded {plural(escaped, 'id')} that Kaldi cannot take as keys"] if escaped else []
    )


def _main_feature(floats: Sequence[Layout]) -> Layout | None:
    """Choose what goes into `feats.scp`: a feature of that name, or else the first with frames of vectors."""
    return max(
        floats, key=lambda each: (each.name == _MAIN, each.varies and bool(each.fixed_shape)), default=None
    )


def _pattern(store: Store) -> str:
    stems = "|".join(map(re.escape, [_MAIN, *store.features]))
    return "|".join([*_TABLES, rf"({stems})(\.\d+)?\.(scp|ark|txt|ctm)"])


def _key(name: str) -> str:
    """A key ends at white space. `urllib.parse.unquote` gives the name back."""
    return re.sub(r"[\s\x00-\x1f\x7f]|%(?=[0-9A-Fa-f]{2})", lambda match: quote(match[0]), name)


def _descriptions(item: StoredItem, key: str, main: Layout | None) -> dict[str, str]:
    values = {
        "text": " ".join(item["text"].split()),
        "utt2spk": _key(item["speaker"]) or key,
        "utt2dur": str(item["duration"]),
    }
    return values | ({"utt2num_frames": str(item.row.frames(main.column))} if main and main.varies else {})


def _text_files(layout: Layout, value: Any) -> Mapping[str, str | list[str]]:
    name = layout.name
    if layout.kind == "marks":
        return {f"{name}.ctm": list(map(_ctm_line, value))}
    lines = [" ".join(value.split())] if layout.kind == "text" else token_lines(value)
    if len(lines) == 1:
        return {f"{name}.txt": lines[0]}
    return {f"{name}.{codebook}.txt": line for codebook, line in enumerate(lines)}


def _ctm_line(mark: Mark) -> str:
    """Return all after the key: the channel, the start, the duration, one word and perhaps a score."""
    score = f" {mark['score']}" if "score" in mark else ""
    return f"1 {mark['start']:.6f} {mark['end'] - mark['start']:.6f} {_key(mark['label']) or '<eps>'}{score}"


def _write_speakers(folder: Path) -> None:
    spoken: dict[str, list[str]] = {}
    with (folder / "utt2spk").open(encoding="utf-8") as lines:
        for key, speaker in map(str.split, lines):
            spoken.setdefault(speaker, []).append(key)
    with (folder / "spk2utt").open("w", encoding="utf-8") as file:
        file.writelines(f"{speaker} {' '.join(keys)}\n" for speaker, keys in sorted(spoken.items()))
