"""The steps from a batch of items to the members of their tars. Each array is found, computed or refused.

Every step runs over all rows before the next begins, so that what depends on the feature is worked out once.
"""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np

from featshard.cache.reuse import Found
from featshard.errors import FeatshardError, ItemError, ShardError
from featshard.extraction.batch import Batch, Row
from featshard.extraction.writer import Member
from featshard.extractors.base import Example
from featshard.features.engine import Engine
from featshard.features.feature import Feature
from featshard.features.pieces import Result
from featshard.format import encodings, metadata
from featshard.format.tar import Entry, Skip
from featshard.format.tar_writer import wrap
from featshard.items import audio_files, audio_path, files_stamp, input_key

_DECODED_SECONDS = 20.0  # go through the steps together; more would leave the processor's cache


def decode(batch: Batch) -> Iterator[Batch]:
    """Yield the batch in parts, with the audio decoded where an array is lacking."""
    writer = batch.writer
    stored = [tar.feature for tar in writer.tars.values() if not tar.error]
    try:
        stamp = writer.target.policy.stamp
        for row in batch.rows if stored else ():  # first: a change meanwhile is seen by the next run
            row.stamp = stamp(row.item)
    except (OSError, FeatshardError) as error:
        for feature in stored:
            writer.fail(feature, error)
        return
    of_audio = [feature for feature in stored if feature.reads_audio and not writer.leave_out]
    of_all = next(
        (one for one in of_audio if one.input.sample_rate and batch.finders[one.name].is_empty), None
    )
    first, seconds = 0, 0.0
    for end, row in enumerate(batch.rows, 1):
        if reader := of_all or next((one for one in of_audio if needs_samples(batch, one, row)), None):
            seconds += row.audio.decode(reader)
        if seconds >= _DECODED_SECONDS or end == len(batch.rows):
            yield batch.with_rows(batch.rows[first:end])
            first, seconds = end, 0.0


def needs_samples(batch: Batch, feature: Feature, row: Row) -> bool:
    finder = batch.finders[feature.name]
    if finder.is_inherited(row.item) or finder.skip_of(row.item):
        return False
    if finder.by_place(feature.key(row.item), row.stamp):
        return False
    return bool(feature.input.sample_rate) or any(needs_samples(batch, one, row) for one in feature.inputs)


def look_up(batch: Batch) -> None:
    """Take the arrays and skips that exist. What does not is left `pending`, and its inputs are looked up."""
    writer = batch.writer
    wanted = {name: dict(enumerate(batch.rows)) for name, tar in writer.tars.items() if not tar.error}
    lacking: list[tuple[Feature, Row, int, int]] = []
    for feature in writer.features:
        may_exist = not batch.finders[feature.name].is_empty or writer.leave_out
        look = _take_existing if may_exist else _content
        left: dict[int, Row] = {}
        for place, row in wanted.get(feature.name, {}).items():
            try:
                if (content := look(batch, feature, row, key := feature.key(row.item))) is not None:
                    lacking.append((feature, left.setdefault(place, row), key, content))
            except Exception as error:
                _blame_audio(batch, feature, row, error)
        for other in feature.inputs:
            wanted[other.name] = wanted.get(other.name, {}) | left
    for feature, row, key, content in lacking:  # only now, as a stored input may have told the duration
        try:
            entry = Entry(
                row.item.id, key, row.stamp, row.audio.duration(), (), [], row.audio.levels(feature)
            )
            row.pending[feature.name] = (entry, content)
        except Exception as error:
            _blame_audio(batch, feature, row, error)


def _blame_audio(batch: Batch, feature: Feature, row: Row, error: Exception) -> None:
    if isinstance(error, ItemError):
        _refuse(batch, feature, row, error, audio_fault=True)
        return
    if isinstance(error, OSError) and not error.filename:
        error.filename = audio_path(row.item, batch.writer.target.policy.root)
    batch.writer.fail(feature, error)


def _take_existing(batch: Batch, feature: Feature, row: Row, key: int) -> int | None:
    """Return the checksum of the item's input if no tar has an array or a skip for it."""
    finder = batch.finders[feature.name]
    if skip := batch.writer.leave_out.get(row.item.id) or finder.skip_of(row.item):
        row.done[feature.name] = skip
    elif found := finder.without_decoding(row.item, key, row.stamp):
        stamp = row.stamp if finder.is_inherited(row.item) else found.entry.stamp
        _take(batch, feature, row, found, key, found.content, stamp)
    elif (content := _content(batch, feature, row, key)) and (found := finder.by_content(content)):
        _take(batch, feature, row, found, key, content, row.stamp)
    else:
        return content
    return None


def _content(batch: Batch, feature: Feature, row: Row, key: int) -> int:
    """Return a checksum of all that the feature reads. A stored input that knows it spares the decoding."""
    if not feature.reads_audio:
        return key
    if feature.input.sample_rate or row.audio.is_decoded:
        return row.audio.content(feature)
    found_any = False
    for other in feature.lineage.values():
        finder = batch.finders[other.name]
        found = other.reads_audio and finder.without_decoding(row.item, other.key(row.item), row.stamp)
        if found and found.content and other.reads_only_audio:
            return feature.key_with(row.item, found.content)
        found_any |= bool(found)
    return 0 if found_any else row.audio.content(feature)


def _take(batch: Batch, feature: Feature, row: Row, found: Found, key: int, content: int, stamp: int) -> None:
    old, recipe = found.entry, found.tar.summary.digests.recipe
    try:
        data = found.tar.member(old)
    except ShardError as error:
        if not Path(found.tar.path).is_relative_to(batch.writer.target.output):
            raise FeatshardError(
                f"{error}. Copy that store again, or repair it with its own config."
            ) from None
        Path(found.tar.path).with_suffix(".damaged").write_text(f"{error}\n")
        raise FeatshardError(f"{error}. It is marked, and the next run computes it afresh.") from None
    if (
        feature.reads_sources and old.key != key and not row.item.stored
    ):  # the same sources, mixed in another way
        duration = row.audio.duration()
    elif feature.reads_audio:
        duration = old.duration
        row.audio.learn_from(old)
    else:
        stamp, duration, content = row.stamp, row.audio.duration(), key
    entry = Entry(row.item.id, key, stamp, duration, old.shape, old.warnings, old.levels)
    if recipe != feature.recipe or (feature.kind == "marks" and duration < old.duration):
        storage = feature.convertible.get(recipe, feature.storage)
        array = feature.encoding_of(storage).parse(data, np.dtype(storage.dtype))
        array = encodings.unpack(array, feature.kind)
        _encode(batch, feature, row, (entry, content), array, computed=False)
    else:
        row.done[feature.name] = _member(batch, feature, row, (entry, content), [data], computed=False)


def prepare(batch: Batch, engine: Engine) -> list[Row]:
    """Make the engine's input for the rows that lack its arrays, unless theirs are still to be computed.

    Return the rows that have one.
    """
    names, first = {feature.name for feature in engine.features}, engine.features[0]
    awaited = {other.name for other in first.inputs}
    rows = [row for row in batch.rows if not names.isdisjoint(row.pending)]
    for row in rows:
        if engine in row.inputs or not awaited.isdisjoint(row.pending):
            continue
        try:
            example = row.audio.example(first)
            if _add_inputs(engine, row, example):
                row.inputs[engine] = engine.prepare(example)
                for feature in _lacking(engine, row):
                    row.pending[feature.name][0].warnings = example.warnings
                continue
        except ItemError as error:
            for feature in _lacking(engine, row):
                _refuse(batch, feature, row, error)
        except Exception as error:
            for feature in _lacking(engine, row):
                batch.writer.fail(feature, error)
        _drop(engine, [row])
    if not any(
        feature.name in names and batch.writer.is_wanted(feature) for feature in batch.writer.features
    ):
        _drop(engine, rows)
    return [row for row in rows if engine in row.inputs]


def _lacking(engine: Engine, row: Row) -> list[Feature]:
    return [feature for feature in engine.features if feature.name in row.pending]


def _add_inputs(engine: Engine, row: Row, example: Example) -> bool:
    """Say whether the row has all arrays that `from` names. Where one was skipped, so are the engine's."""
    inputs = engine.features[0].inputs
    for other in inputs:
        if isinstance(outcome := row.done.get(other.name), Member):
            example.arrays.append(outcome.array(other.with_channels(example.channels)))
        elif outcome:
            row.done |= {feature.name: outcome for feature in _lacking(engine, row)}
    return len(example.arrays) == len(inputs)


def receive(
    batch: Batch, engine: Engine, rows: Sequence[Row], wait: Callable[[], list[list[Result]]]
) -> None:
    """Give the rows their results. An error fails the tars of the engine's features, and no others."""
    try:
        names = [feature.name for feature in engine.outputs]
        for row, results in zip(rows, wait(), strict=True):
            del row.inputs[engine]
            for name, result in zip(names, results, strict=True):
                if name in row.pending:
                    row.computed[name] = result
    except Exception as error:
        abandon(batch, engine, rows, error)


def abandon(batch: Batch, engine: Engine, rows: Sequence[Row], error: Exception) -> None:
    for feature in engine.features:
        if any(feature.name in row.pending for row in rows):
            batch.writer.fail(feature, error)
    _drop(engine, rows)


def _drop(engine: Engine, rows: Sequence[Row]) -> None:
    for row in rows:
        row.inputs.pop(engine, None)
        for feature in engine.features:
            row.pending.pop(feature.name, None)


def encode(batch: Batch) -> None:
    """Turn the computed arrays into members."""
    for feature in reversed(batch.writer.features):
        name = feature.name
        for row in [row for row in batch.rows if name in row.computed]:
            pending, result = row.pending.pop(name), row.computed.pop(name)
            # Where one pass gave both a feature and its input, the input may have been refused since.
            skips = [skip for other in feature.inputs if isinstance(skip := row.done.get(other.name), Skip)]
            try:
                if skips:
                    row.done[name] = skips[0]
                else:
                    _encode(batch, feature, row, pending, result, computed=True)
            except Exception as error:
                batch.writer.fail(feature, error)


def _encode(
    batch: Batch, feature: Feature, row: Row, pending: tuple[Entry, int], array: Result, *, computed: bool
) -> None:
    try:
        if isinstance(array, ItemError):
            raise array
        if feature.kind != "array":
            array = encodings.pack(array, feature.kind, pending[0].duration)
        stored = encodings.cast(array, feature.dtype, feature.output.allow_nan)
        pieces = feature.encoding.encode(stored)
    except ItemError as error:
        _refuse(batch, feature, row, error)
        return
    pending[0].shape = stored.shape
    row.done[feature.name] = _member(batch, feature, row, pending, pieces, computed)


def _member(
    batch: Batch,
    feature: Feature,
    row: Row,
    pending: tuple[Entry, int],
    pieces: encodings.Pieces,
    computed: bool,
) -> Member:
    entry, content = pending
    described = metadata.encode(row.item, entry.duration, batch.writer.target.manifest.source.columns)
    return Member(wrap(entry, content, pieces, described, feature.encoding.suffix), computed)


def _refuse(batch: Batch, feature: Feature, row: Row, error: ItemError, audio_fault: bool = False) -> None:
    item = row.item
    files = list(audio_files(item)) if item.sources or item.origin else None
    name, recipe = ("", "") if audio_fault else (feature.name, feature.recipe)
    key = input_key(item, "audio") if audio_fault else feature.key(item)
    stamp = files_stamp(audio_files(item), batch.writer.target.policy.root) if item.stored else row.stamp
    row.done[feature.name] = Skip(
        *(item.id, item.audio, str(error), name, recipe),
        *("audio" if audio_fault or feature.reads_audio else "text", key, stamp, files),
    )
    batch.writer.meet_bad_item(feature)
