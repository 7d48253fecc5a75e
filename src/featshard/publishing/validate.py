"""Validates a whole source: every tar is current and was reread, and all features are in step."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from featshard.cache.check_tar import check_tar
from featshard.cache.target import Target
from featshard.errors import FeatshardError, Problems, ShardError, plural
from featshard.extraction import job
from featshard.extraction.writer import Validated, describe_skips
from featshard.features.feature import Feature
from featshard.format.manifest import Shard
from featshard.format.tar import FORMAT_VERSION, Skip, Table, Tar, locate
from featshard.format.validation import Remark, Validation

WasReread = Callable[[str, int, Tar], bool]  # feature, shard, tar
OnReread = Callable[[str, int, Validated], None]


class OutOfStep(FeatshardError):
    """A feature that is held as it was published lacks items that the others have, or the reverse."""


def validate(
    target: Target,
    features: Sequence[Feature],
    held: Sequence[str],
    max_skipped: float,
    was_reread: WasReread,
    on_reread: OnReread,
) -> Validation:
    """Return the validation record. Jobs reread the tars that they write; any other tar is reread here."""
    problems, planned = Problems(), target.manifest.shards()
    validation = Validation(
        FORMAT_VERSION, {name: {} for name in [*(f.name for f in features), *held]}, [], []
    )
    all_skips: list[Skip] = []
    behind: list[tuple[Feature, int, dict[str, Skip]]] = []
    for shard in planned:
        tars = {}
        for feature in features:
            try:
                tars[feature.name] = _valid_tar(target, feature, shard, was_reread, on_reread)
            except ShardError as error:
                problems.add(str(error))
        if len(tars) < len(features):
            continue
        tars |= {name: _held_tar(target, name, shard) for name in held}
        tables = {name: tar.table() for name, tar in tars.items()}
        skips = {skip.id: skip for table in reversed(tables.values()) for skip in table.skips}
        if any(len(tables[name].skips) < len(skips) for name in held):
            raise OutOfStep("a finished feature skips items that a waiting one has")
        behind += [(f, shard.number, skips) for f in features if len(tables[f.name].skips) < len(skips)]
        _compare_durations(target, shard, tars, tables, problems, bool(held))
        for name, tar in tars.items():
            validation.tars[name][shard.number] = tar.summary.identity
        ordered = [skips[i.id] for i in target.manifest.items(shard.number) if i.id in skips] if skips else []
        all_skips += ordered
        validation.skipped += [Remark(s.id, shard.number, s.cause, s.audio, s.feature) for s in ordered]
        validation.warnings += _warnings(target, shard, tables, skips)
    problems.check("validation", "Nothing was published. Run the same command again to redo these shards.")
    _check_share(all_skips, sum(shard.items for shard in planned), max_skipped, target.policy.root)

    for feature, number, skips in behind:  # only now: a run that fails above must drop no array
        repacked = job.repack_without(target, feature, number, skips)
        on_reread(feature.name, number, repacked)
        validation.tars[feature.name][number] = repacked.summary.identity
    return validation


def too_many_skips(skipped: int, total: int, max_skipped: float) -> bool:
    return skipped / total > max_skipped or skipped == total


def _check_share(skips: Sequence[Skip], total: int, max_skipped: float, root: str) -> None:
    if too_many_skips(len(skips), total, max_skipped):
        refusing = sorted({repr(skip.feature) for skip in skips if skip.feature})
        way_out = f"Correct the feature {' or '.join(refusing)}, repair them," if refusing else "Repair them,"
        raise FeatshardError(
            f"{len(skips):,} of {plural(total, 'item')} were skipped; the limit is {max_skipped:.1%}:\n"
            f"{describe_skips(skips, root).lines()}\n"
            f"{way_out} or raise `max_skipped`. Nothing was published."
        )


def _mark(tar: Tar, problem: object) -> None:
    Path(tar.path).with_suffix(".damaged").write_text(f"{problem}\n")


def _valid_tar(
    target: Target, feature: Feature, shard: Shard, was_reread: WasReread, on_reread: OnReread
) -> Tar:
    tar = Tar(path := target.newest(feature.name, shard.number))
    digests = tar.summary.digests
    if path.with_suffix(".damaged").exists() or digests != feature.digests(shard, digests.stamps):
        raise ShardError(f"{tar.path} is stale or marked as damaged")
    try:
        if was_reread(feature.name, shard.number, tar):
            tar.table()
        else:
            check_tar(tar, feature, target.manifest.items(shard.number), target.manifest.source.columns)
            on_reread(feature.name, shard.number, Validated(tar.summary, tar.modified))
    except ShardError as error:
        _mark(tar, error)
        raise
    return tar


def _held_tar(target: Target, name: str, shard: Shard) -> Tar:
    try:
        tar = Tar(locate(target.store / name, shard.number))
        tar.table()
    except ShardError as error:
        raise OutOfStep(str(error)) from None
    if tar.summary.digests.metadata != shard.metadata:
        raise OutOfStep(f"{tar.path} holds other items than the source has now")
    return tar


def _compare_durations(
    target: Target,
    shard: Shard,
    tars: Mapping[str, Tar],
    tables: Mapping[str, Table],
    problems: Problems,
    held: bool,
) -> None:
    """Find audio that changed between two features' jobs, and mark the tars that are behind."""
    first, *others = ({entry.id: entry for entry in table.entries} for table in tables.values())
    for item_id, entry in first.items():
        entries = [entry, *(other.get(item_id, entry) for other in others)]
        if any(other.duration != entry.duration for other in entries):
            if held:
                raise OutOfStep(f"the audio of item {item_id!r} has changed")
            problem = f"item {item_id!r}: its audio changed after some features were computed"
            problems.add(problem)
            stamp = target.policy.stamp(
                next(i for i in target.manifest.items(shard.number) if i.id == item_id)
            )
            behind = [tar for tar, own in zip(tars.values(), entries, strict=True) if own.stamp != stamp]
            for tar in behind or tars.values():
                _mark(tar, problem)


def _warnings(
    target: Target, shard: Shard, tables: Mapping[str, Table], skips: Mapping[str, Skip]
) -> list[Remark]:
    found = {
        (entry.id, text): None
        for table in tables.values()
        for entry in table.entries
        for text in entry.warnings
        if entry.id not in skips
    }
    audio = {item.id: item.audio for item in target.manifest.items(shard.number)} if found else {}
    return [Remark(item_id, shard.number, text, audio[item_id]) for item_id, text in found]
