"""Turns the validated tars of a source into a store: the index, the validation record, dataset.yaml."""

import math
import shutil
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import msgspec
import yaml

from featshard.cache import check_tar
from featshard.cache.history import load_history
from featshard.cache.target import Target
from featshard.errors import FeatshardError, ShardError
from featshard.extractors.user.observed import Observations, add_all
from featshard.features import hub
from featshard.features.feature import Feature, with_inputs
from featshard.format import commit, metadata, side_files, tokenizers
from featshard.format.dataset import DATASET_FILE, read_dataset_file
from featshard.format.index import INDEX_FILE, Header, Index, IndexWriter
from featshard.format.manifest import MANIFEST_FILE
from featshard.format.moments import Accumulator
from featshard.format.tar import FORMAT_VERSION, Entry, Tar, locate
from featshard.format.validation import VALIDATION_FILE, Validation, read_validation
from featshard.kmeans import fits
from featshard.util.files import atomic, digest, file_digest, write_json

Identities = Mapping[str, Mapping[int, str]]  # feature -> shard -> the identity of its tar
Entries = dict[str, dict[str, Any]]  # each feature's part of `dataset.yaml`

_HOW_TO_READ = """\
Each tar is a WebDataset shard, and every feature has the same items in the same order.
An item is two members: its array, and KEY.json with its id, text, speaker and duration.
KEY is the id with dots, slashes and the like percent-encoded. Time is the first axis.
The last member, __featshard__, is no item; WebDataset passes over it. In Python:

    import glob, webdataset
    tars = sorted(glob.glob("STORE/{name}/*.tar"))
    for sample in webdataset.WebDataset(tars, shardshuffle=False).decode():
        print(sample["json"]["id"], sample["{suffix}"])
"""


class Publication:
    """What a store's readers see now."""

    def __init__(self, store: Path) -> None:
        self._store = store
        self.exists = (store / INDEX_FILE).exists() or (store / DATASET_FILE).exists()

    @cached_property
    def header(self) -> Header | None:
        with suppress(FeatshardError, FileNotFoundError):
            return Index(self._store).header
        return None

    @property
    def entries(self) -> Entries:
        return dict(self.header.dataset["features"]) if self.header else {}

    def lists(self, feature: str) -> bool:
        """Say whether readers may be using a feature's tars."""
        return self.exists and (self.header is None or feature in self.entries)

    def matches(self, features: Sequence[Feature], identities: Identities, held: Sequence[str]) -> bool:
        """Say whether to publish these features would change nothing, and the store's files are intact."""
        try:
            record, dataset = read_validation(self._store), read_dataset_file(self._store)
        except FeatshardError:
            return False
        if self.header is None or not _same(dataset, self.header.dataset):
            return False
        names, entries = [feature.name for feature in features], self.entries
        return (
            (set(entries) == {*names, *held} if held else list(entries) == names)
            and all(record.tars.get(name) == identities[name] for name in names)
            and all(
                _describes(entries[feature.name], feature, but=("tracked", "also")) for feature in features
            )
            and not record.contradicts(self._store / DATASET_FILE)
            and not side_files.lacking(self._store, {name: entries[name] for name in names})
            and not (self._store / commit.READY).exists()
        )

    def tracks(self, features: Sequence[Feature]) -> bool:
        """Say whether the store's entries say what its classes depend on. Those of a release do not."""
        return all(_describes(self.entries[feature.name], feature, but=("files",)) for feature in features)


def _same(first: object, second: object) -> bool:
    return digest(first) == digest(second)


def _describes(entry: Mapping[str, Any], feature: Feature, but: Collection[str]) -> bool:
    wanted = {key: value for key, value in feature.describe().items() if key != "shape" or value is not None}
    return _same(_without({key: entry.get(key) for key in wanted}, but), _without(wanted, but))


def _without(value: Any, keys: Collection[str]) -> Any:
    """Leave keys out of an entry, and out of those of its inputs."""
    if isinstance(value, list):
        return [_without(inner, keys) for inner in value]
    nested = ("from", "like", "tracked")
    return {k: _without(v, keys) if k in nested and v else v for k, v in value.items() if k not in keys}


def _entry(feature: Feature, classes: Observations) -> dict[str, Any]:
    used = [found for one in feature.lineage.values() if (found := one.dependencies)]
    seen: Observations = {}
    for found in used:
        add_all(seen, {found.key: classes.get(found.key, found.observed).only(found.fingerprints)})
    return feature.describe() | ({"observed": msgspec.to_builtins(seen)} if seen else {})


def publish(target: Target, features: Sequence[Feature], validation: Validation) -> None:
    """Write the new store's own files aside, and commit them. Features in `validation` alone are held."""
    store, before, scratch = target.store, Publication(target.store), target.scratch()
    features = [feature.with_channels(target.manifest.source.channels) for feature in features]
    classes = load_history(target.output).classes
    entries = {feature.name: _entry(feature, classes) for feature in features}
    entries |= {name: before.entries[name] for name in validation.tars if name not in entries}
    if len(entries) > len(features):  # a part of the config: the published features keep their order
        entries = {name: entries[name] for name in (*before.entries, *entries) if name in entries}
    (files := scratch / "ready").mkdir(exist_ok=True)
    with atomic(files / INDEX_FILE) as file:
        writer = IndexWriter(file, len(entries), scratch)
        header = _add_items(writer, target, entries, validation)
        header.dataset["digest"] = _store_digest(header, before.header)
        writer.finish(header)
    with atomic(files / DATASET_FILE) as file:
        file.write(yaml.dump(header.dataset, Dumper=_Dumper, sort_keys=False, allow_unicode=True).encode())
    with target.manifest.path.open("rb") as listed, atomic(files / MANIFEST_FILE) as file:
        shutil.copyfileobj(listed, file)
    validation.index_checksum = file_digest(files / INDEX_FILE)
    validation.checksums = {name: file_digest(files / name) for name in (DATASET_FILE, MANIFEST_FILE)}
    write_json(files / VALIDATION_FILE, validation.sealed())
    fits.put_in_store(store, used := side_files.names_in(entries, ("centroids",)), scratch)
    _copy_from_parents(target, entries, scratch)
    _copy_tokenizers(store, features, scratch)
    commit.commit(store, files)  # a later run may have taken over; it has then removed `scratch`
    fits.retire_others(store, used)
    for path in set(store.glob(tokenizers.PATTERN)) - {store / name for name in side_files.names_in(entries)}:
        path.unlink()


def _copy_from_parents(target: Target, entries: Entries, scratch: Path) -> None:
    """A repacked feature's centroids or tokenizer may lie nowhere else."""
    for parent in (Path(one.store) for one in target.policy.parents.parents):
        for name in set(side_files.lacking(target.store, entries)) - set(side_files.lacking(parent, entries)):
            with (parent / name).open("rb") as original, atomic(target.store / name, scratch) as copy:
                shutil.copyfileobj(original, copy)


def _copy_tokenizers(store: Path, features: Sequence[Feature], scratch: Path) -> None:
    for feature in with_inputs(features).values():
        if (model := feature.model) and model.copy_name and not tokenizers.is_intact(store / model.copy_name):
            hub.fetch(model, tokenizer=True)
            hub.require_unchanged(model)
            tokenizers.write_copy(Path(model.folder), store / model.copy_name, scratch)


def _store_digest(header: Header, before: Header | None) -> str:
    """Loader states and pickles hold it, so it stays for as long as the tars do."""
    if before and list(before.identities.items()) == list(header.identities.items()):
        return str(before.dataset["digest"])
    return digest(list(header.identities.items()))


def _add_items(writer: IndexWriter, target: Target, entries: Entries, validation: Validation) -> Header:
    manifest, columns = target.manifest, target.manifest.source.columns
    header = Header({}, [], [], {name: [] for name in entries})
    described = {name: entry | {"bytes": 0} for name, entry in entries.items()}
    seconds, sums = 0.0, {name: Accumulator() for name in entries}
    for shard in manifest.shards():
        tars = {name: _validated(target, name, shard.number, validation) for name in entries}
        tables = {name: tar.table() for name, tar in tars.items()}
        if not (first := next(iter(tables.values())).entries):
            continue
        for name, entry in entries.items():
            if entry["shape"] is None and entry["encoding"] not in ("text", "marks"):
                _learn_shape(name, described[name], tables[name].entries)
        items = {item.id: item for item in manifest.items(shard.number)}
        writer.add_shard(
            (metadata.encode(items[arrays[0].id], arrays[0].duration, columns), arrays)
            for arrays in zip(*(table.entries for table in tables.values()), strict=True)
        )
        seconds += math.fsum(entry.duration for entry in first)
        header.shards.append(shard.number)
        header.counts.append(len(first))
        for name, tar in tars.items():
            header.identities[name].append(tar.summary.identity)
            described[name]["bytes"] += tar.size
            sums[name].add(tables[name].moments)

    header.moments = {name: accumulator.result() for name, accumulator in sums.items()}
    name, entry = next(iter(described.items()))
    header.dataset = {
        "format_version": FORMAT_VERSION,
        "items": sum(header.counts),
        "skipped": len(validation.skipped),
        "shards": len(header.shards),
        "shard_size": manifest.source.shard_size,
        "seconds": round(seconds, 3),
        "columns": columns,
        "features": described,
        "how_to_read": _HOW_TO_READ.format(name=name, suffix=entry["member"].partition(".")[2]),
    }
    return header


def _validated(target: Target, name: str, shard: int, validation: Validation) -> Tar:
    for path in (target.newest(name, shard), locate(target.store / name, shard)):
        if (tar := Tar(path)).summary.identity == validation.tars[name][shard]:
            return tar
    raise ShardError(f"{tar.path} has changed since it was validated. Run again.")


def _learn_shape(name: str, described: dict[str, Any], arrays: Sequence[Entry]) -> None:
    known = [] if described["shape"] is None else [tuple(described["shape"])]
    shape = check_tar.shape_of([*known, *(array.shape for array in arrays)], bool(described["hop"]))
    described["shape"] = list(shape)
    if not check_tar.fits(arrays[0].shape, shape):
        raise FeatshardError(
            f"item {arrays[0].id!r} of {name!r} has the shape {arrays[0].shape}, and "
            f"earlier ones {shape}. Only the first axis may vary; correct the extractor."
        )


class _Dumper(yaml.SafeDumper):
    """Writes lists on one line and long text as a block."""

    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_sequence(self, tag: str, sequence: Any, flow_style: bool | None = None) -> Any:
        return super().represent_sequence(tag, sequence, flow_style=True)

    def represent_scalar(self, tag: str, value: Any, style: str | None = None) -> Any:
        return super().represent_scalar(tag, value, "|" if "\n" in value else style)
