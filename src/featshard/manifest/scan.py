"""One pass over a source: checks its items, gives each a shard, and digests each shard."""

import functools
import gc
import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Container, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from functools import cached_property
from pathlib import Path

import msgspec
import numpy as np
import xxhash

from featshard import audio
from featshard.config import RunSettings
from featshard.errors import SHOWN_PROBLEMS, FeatshardError, Problems
from featshard.format.account import Account
from featshard.format.manifest import ManifestWriter, Shard, Source, open_manifest, run_manifest
from featshard.format.metadata import ColumnSurvey
from featshard.items import (
    Item,
    audio_files,
    audio_spec,
    id_hash,
    joint_key,
    mark_file,
    recordings_of,
    stamps_bytes,
)
from featshard.manifest import mark_files, sampling
from featshard.manifest.assign import Assigner, known_ids
from featshard.sources import Located, OpenedSource, SourceSettings, open_source
from featshard.sources.archives.gzip_indexes import GzipIndexes
from featshard.sources.report import place
from featshard.sources.stamps import stamp_keys
from featshard.sources.stores.parent import Derivation, is_store
from featshard.sources.summary import Summarizer
from featshard.util import units
from featshard.util.files import atomic, digest

MAX_ID_LENGTH = 1000
MAX_PATH_LENGTH = 4000
_CHUNK = 4000
_CACHED_CHUNK = 500  # items that stay in the processor's cache for all passes over them
_FEW_SHARDS = 8  # a chunk that is spread over more must be large, or the manifest's blocks are tiny
_ITEMS_BETWEEN_LOOKS = 16 * _CHUNK  # for a manifest of endless repeats
_encode_lines = msgspec.json.Encoder(order="deterministic").encode_lines


class Scan(msgspec.Struct, dict=True):
    source: Source
    shards: list[Shard]
    stamps: dict[int, str] | None  # for each shard; None where the audio files were not looked at
    sample: list[Item]  # a uniform sample, for estimates
    resharded: bool  # `shard_size`, `shard_hours` or `shuffle` changed, so items were assigned afresh
    left_out: Problems
    filtered: dict[str, int]
    notes: list[str]
    format: str
    account: Account
    openable: list[Item]  # those of the sample whose headers may be read
    longest: list[Item]  # going by stated durations, and by the sizes of files
    parents: list[str] = []  # the digests of the stores that it is made from
    inherited: dict[int, dict[int, int]] = {}  # for each shard, how many items have arrays in each of those
    without_audio: dict[int, tuple[int, Item]] = {}  # how many of those have no audio to read, and one

    # Cached, because the schedule asks once for each job.
    @cached_property
    def sizes(self) -> dict[int, int]:
        return {shard.number: shard.items for shard in self.shards}

    @cached_property
    def items(self) -> int:
        return sum(self.sizes.values())

    @cached_property
    def durations(self) -> list[tuple[Item, float]]:
        """The sample's items whose manifest or header states a duration."""
        items = self.sample if all(map(sampling.states_its_duration, self.sample)) else self.openable
        stated = ((item, audio.estimate_duration(item, self.source.root)) for item in items)
        return [(item, duration) for item, duration in stated if duration is not None]

    @cached_property
    def longest_known(self) -> tuple[Item | None, float]:
        known = [(item, audio.estimate_duration(item, self.source.root) or 0.0) for item in self.longest]
        return max([(None, 0.0), *known, *self.durations], key=lambda pair: pair[1])

    @cached_property
    def seconds(self) -> float:
        return self.items * sum(duration for _, duration in self.durations) / max(1, len(self.durations))

    def describe_length(self) -> str:
        about = "" if len(self.durations) == self.items else "about "
        return about + units.hours(self.seconds) if self.durations else "unknown hours"

    def save(self, run_folder: Path, source: str) -> None:
        with atomic(_scan_path(run_folder, source), sync=False) as file:
            file.write(msgspec.json.encode(self))


def load_scan(run_folder: Path, source: str) -> Scan | None:
    """Return what an earlier step of this run has read."""
    path = _scan_path(run_folder, source)
    return msgspec.json.decode(path.read_bytes(), type=Scan) if path.exists() else None


def _scan_path(run_folder: Path, source: str) -> Path:
    return run_manifest(run_folder, source).with_name("scan.json")


def scan(
    name: str,
    settings: SourceSettings,
    run: RunSettings,
    store: Path,
    manifest: Path | None,
    only: Container[int] | None = None,
    marks_paths: Collection[str] = (),
    derivation: Derivation | None = None,
) -> Scan:
    """Read a source, in some 20 bytes per item. `manifest` gets its items, or `only` some shards."""
    problems, missing, stopped = Problems(), Problems(), ""
    previous = open_manifest(store)
    reopen = functools.partial(open_source, settings, previous=previous, derivation=derivation)
    reader, features = reopen(problems), derivation.features if derivation else ()
    # Paths are digested without their root, so only the files themselves tell a moved corpus from another.
    check_audio = run.check_audio or (previous is not None and previous.source.root != reader.root)
    resharded = previous is not None and previous.source.layout != (
        run.shard_size,
        run.shard_hours,
        settings.seed,
    )
    assigner = Assigner(
        run.shard_size, () if resharded else known_ids(store, previous, run.shard_size), run.shard_hours
    )
    digests: dict[int, _ShardDigests] = defaultdict(lambda: _ShardDigests(features))
    survey, sample, tally, all_hashes = ColumnSurvey(), sampling.Sample(), Summarizer(), bytearray()
    longest, size = sampling.Longest(), _CHUNK
    located = mark_files.attached(reader.items, reader.root, marks_paths, reader.report)

    with _rare_collection(), ManifestWriter(manifest) if manifest else nullcontext() as writer:
        while chunk := list(itertools.islice(located, size)):
            chunk = _usable(chunk, problems)
            items = [item for item, _, _ in chunk]
            hashes = np.array([id_hash(item.id) for item in items], np.uint64)
            all_hashes += hashes.tobytes()
            large_files: dict[str, int] = {}
            stamps = _stamps(chunk, reader.root, missing, large_files) if check_audio else None
            longest.add(items, large_files)
            for extra in [item.extra for item in items if item.extra]:
                survey.add(extra)
            sample.add(items)
            tally.add(items)
            seconds_of = functools.partial(_seconds, chunk, reader.root, problems)
            groups = list(_groups(assigner.assign(hashes, seconds_of)))
            size = _CACHED_CHUNK if len(groups) <= _FEW_SHARDS else _CHUNK
            for shard, places in groups:
                block = [items[place] for place in places.tolist()]
                digests[shard].add(block, stamps and [stamps[place] for place in places.tolist()])
                if writer and (only is None or shard in only):
                    writer.add(shard, block, hashes[places])
            is_time_to_look = tally.items > _CHUNK and tally.items % _ITEMS_BETWEEN_LOOKS < len(items)
            if is_time_to_look and _mostly_repeats(all_hashes[-8 * _CHUNK :]):
                stopped = f" Reading stopped after {tally.items:,} items, since most ids there repeat."
                break

        del assigner
        count = len(all_hashes) // 8
        problems.extend(_duplicates(reopen, np.frombuffer(all_hashes, np.uint64)))
        # An unmounted corpus must not empty a store, even where bad items are skipped.
        if run.on_error == "fail" or missing.count > run.max_skipped * count:
            problems.extend(missing)
            if missing.count == count > 0:
                stopped += " If the audio lies in another folder, or in an archive, name that with `root`."
            stopped += _way_without_audio(store, derivation) if missing.count else ""
        problems.check(f"source {name!r}", f"No shard was changed. Correct these and run again.{stopped}")
        if not count:
            causes = "".join(f" {number:,} are {cause}." for cause, number in reader.filtered.items())
            causes += f" Left out:\n{reader.left_out.lines()}" if reader.left_out.count else ""
            raise FeatshardError(
                f"source {name!r}: {', '.join(settings.paths) or reader.format} holds no items.{causes}"
            )

        catalogs, columns = reader.report.shared(GzipIndexes), survey.columns(count)
        archives = digest(*catalogs.keys) if catalogs.keys else None
        source = Source(
            reader.root,
            run.shard_size,
            columns,
            settings.seed,
            run.shard_hours,
            reader.report.channels,
            archives,
            digest(reader.report.stored_audio) if derivation else None,
        )
        openable = sampling.openable(sample.items)
        account = tally.account(reader, settings, list(columns), sample.items, openable)
        shards = [digests[number].finish(number, source) for number in sorted(digests)]
        if writer:
            writer.add_findings(account, catalogs)
            writer.finish(source, shards)
    shard_stamps = {number: state.stamps.hexdigest() for number, state in digests.items()}
    return Scan(
        source,
        shards,
        shard_stamps if check_audio else None,
        sample.items,
        resharded,
        reader.left_out,
        dict(reader.filtered),
        account.warnings,
        reader.format,
        account,
        openable,
        longest.items,
        [parent.reader.info["digest"] for parent in derivation.parents] if derivation else [],
        {number: dict(state.parents) for number, state in digests.items() if state.parents},
        {number: state.without_audio for number, state in digests.items() if state.without_audio},
    )


def _mostly_repeats(packed: bytearray) -> bool:
    hashes = np.frombuffer(packed, np.uint64)
    return 2 * len(np.unique(hashes)) < len(hashes)


def _way_without_audio(store: Path, derivation: Derivation | None) -> str:
    if derivation:
        return " Where it is gone, the audio is read from a store's `audio` feature, and this one has none."
    if not is_store(store):
        return ""
    return (
        f" If it is gone for good, replace this source by one with another name and `path: {store}`. "
        "That takes the arrays from the store, and the audio from its `audio` feature if it has one."
    )


@contextmanager
def _rare_collection() -> Iterator[None]:
    """Chunks of items set off the garbage collector again and again, and it finds nothing."""
    usual = gc.get_threshold()
    gc.set_threshold(25 * _CHUNK)
    try:
        yield
    finally:
        gc.set_threshold(*usual)


def _usable(chunk: list[Located], problems: Problems) -> list[Located]:
    kept = []
    for located in chunk:
        item = located[0]
        if len(item.id) > MAX_ID_LENGTH:
            problems.add(f"{place(*located[1:])}: the id is longer than {MAX_ID_LENGTH} characters")
        elif (item.sources or item.origin) and any("\0" in found.audio for found in recordings_of(item)):
            problems.add(f"{place(*located[1:])}: item {item.id!r}: a path has a NUL character")
        elif len(item.audio) > MAX_PATH_LENGTH or "\0" in item.audio:
            problems.add(f"{place(*located[1:])}: item {item.id!r}: {item.audio!r:.80} is not a path")
        else:
            kept.append(located)
    return kept


def _seconds(chunk: list[Located], root: str, problems: Problems, places: list[int]) -> Iterator[float]:
    """Yield the stated seconds of some items. One that cannot be read counts as nothing; its job says why."""
    chosen = [chunk[number] for number in places]
    with ThreadPoolExecutor(8) as pool:  # headers may lie on a remote disk
        each = map if all(sampling.states_its_duration(item) for item, _, _ in chosen) else pool.map
        found = each(lambda located: audio.estimate_duration(located[0], root), chosen)
        for (item, file, line), seconds in zip(chosen, found, strict=True):
            if seconds is None and item.is_command:
                problems.add(
                    f"{place(file, line)}: item {item.id!r} comes from a command, so its duration is "
                    "unknown; add `utt2dur`, or remove `shard_hours`"
                )
            yield seconds or 0.0


def _groups(shards: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    """Yield each shard with the places of its items, in order."""
    order = np.argsort(shards, kind="stable")
    for places in np.split(order, np.flatnonzero(np.diff(shards[order])) + 1):
        if len(places):
            yield int(shards[places[0]]), places


class _ShardDigests:
    """Digests items line by line, so that the result does not depend on where chunks end."""

    def __init__(self, features: Sequence[str]) -> None:
        self.count, self._features = 0, features
        self.parents: Counter[int] = Counter()
        self.without_audio: tuple[int, Item] | None = None
        self._inherited: dict[str, xxhash.xxh3_64] = defaultdict(xxhash.xxh3_64)
        self.audio, self.text, self.rest, self.stamps = (xxhash.xxh3_64() for _ in range(4))
        self.marks: dict[str, xxhash.xxh3_64] = defaultdict(xxhash.xxh3_64)

    def add(self, items: Sequence[Item], stamps: Sequence[int] | None) -> None:
        self.count += len(items)
        self.audio.update(_encode_lines([(item.id, audio_spec(item)) for item in items]))
        self.text.update(_encode_lines([(item.id, item.text) for item in items]))
        self.rest.update(_encode_lines([(item.speaker, item.extra) for item in items]))
        for path in items[0].mark_files or ():
            self.marks[path].update(stamps_bytes([mark_file(item, path).key for item in items]))
        if stamps:
            self.stamps.update(stamps_bytes(stamps))
        if self._features and (links := [item.stored for item in items if item.stored]):
            self.parents.update(link.parent for link in links)
            if gone := [i for i in items if i.stored and i.stored.is_gone and not i.stored.copy]:
                count, first = self.without_audio or (0, gone[0])
                self.without_audio = (count + len(gone), first)
            checksums = np.array([link.checksums for link in links], "<u8")
            for name, own in zip(self._features, checksums.T, strict=True):
                if own.any():
                    self._inherited[name].update(own[own > 0].tobytes())
            for link in links:
                link.checksums = ()

    def finish(self, number: int, source: Source) -> Shard:
        audio, text = self.audio.hexdigest(), self.text.hexdigest()
        # The audio counts as metadata too: it decides the duration.
        metadata = digest(audio, text, self.rest.hexdigest(), source.columns)
        marks = {path: hasher.hexdigest() for path, hasher in self.marks.items()}
        inherited = {name: hasher.hexdigest() for name, hasher in sorted(self._inherited.items())}
        return Shard(number, self.count, audio, text, metadata, marks, inherited)


def _stamps(chunk: Sequence[Located], root: str, missing: Problems, large: dict[str, int]) -> list[int]:
    if any(item.stored for item, _, _ in chunk):
        others = iter(_stamps([one for one in chunk if not one[0].stored], root, missing, large))
        return [item.stored.stamp if item.stored else next(others) for item, _, _ in chunk]
    if all(item.origin is None and item.sources is None for item, _, _ in chunk):
        keys = stamp_keys([item.audio for item, _, _ in chunk], root, large)
        if all(keys.values()):
            return [keys[item.audio] for item, _, _ in chunk]
    else:
        keys = stamp_keys([name for item, _, _ in chunk for name in audio_files(item)], root, large)
    stamps = []
    for item, file, line in chunk:
        names = audio_files(item)
        if absent := [Path(root, name) for name in names if not keys[name]]:
            missing.add(f"{place(file, line)}: item {item.id!r}: the audio file {absent[0]} does not exist")
        stamps.append(joint_key([keys[name] for name in names]))
    return stamps


def _duplicates(reopen: Callable[[Problems], OpenedSource], hashes: np.ndarray) -> Problems:
    """Find repeated ids by their hashes, and read the source again only to name them."""
    problems = Problems()
    hashes.sort()
    repeats = hashes[1:][hashes[1:] == hashes[:-1]]
    if not len(repeats):
        return problems
    suspects = set(np.unique(repeats)[: 100 * SHOWN_PROBLEMS].tolist())
    first_seen: dict[str, str] = {}
    reader = reopen(Problems())
    for item, file, line in itertools.islice(reader.items, len(hashes)):
        if id_hash(item.id) in suspects:
            if item.id in first_seen:
                problems.add(f"{place(file, line)}: duplicate id {item.id!r}, first at {first_seen[item.id]}")
            first_seen.setdefault(item.id, place(file, line))
    if problems.count:  # else two ids merely share a hash
        problems.count = max(problems.count, len(repeats))
        if len(parents := reader.report.parents) > 1:
            example = ", ".join(f"s{number}-" for number in range(1, len(parents) + 1))
            problems.shown[-1] += (
                f"; to keep both, give each store's ids a prefix, as in `prefix: [{example}]`"
            )
        elif "id" in reader.report.taken:
            problems.shown[-1] += "; to make ids from the paths instead, set `columns: {id: null}`"
    return problems
