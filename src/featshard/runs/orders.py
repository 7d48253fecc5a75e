"""One run: its frozen orders, and the folder that its jobs share.

The folder lies in the output. Rules reach it through a link under `.snakemake`, named for the run. So no
path of the user's reaches Snakemake's patterns or a shell, and a job needs neither the config nor the plan.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import msgspec

from featshard.cache import history
from featshard.cache.history import Note
from featshard.cache.reuse import Policy
from featshard.cache.target import Target
from featshard.errors import FeatshardError
from featshard.extraction.job import Order
from featshard.extraction.sink import Validated
from featshard.features.feature import Feature
from featshard.format.manifest import Manifest, spooled_manifest
from featshard.util.files import write_json

LINKS = ".snakemake/featshard"
ORDERS_FILE = "orders.json"
Rule = Literal["extract", "extract_gpu", "repack", "compare"]


class Needs(msgspec.Struct, array_like=True, frozen=True):
    """What a job of features that are made from others takes from elsewhere."""

    stored: tuple[str, ...] = ()  # features that it reads from tars, with their own inputs
    jobs: tuple[tuple[str, str], ...] = ()  # that write those tars in this run: first feature and name
    fits: tuple[str, ...] = ()


class Fit(msgspec.Struct):
    rule: Literal["fit", "fit_gpu"]
    source: str
    threads: int
    needs: Needs


class Job(msgspec.Struct, array_like=True):
    rule: Rule
    shards: dict[int, list[Order]]
    threads: int = 1
    if_different: bool = False  # it runs only where a `compare` job has found other audio
    needs: Needs = Needs()

    @property
    def features(self) -> list[str]:
        return list({order.feature: None for orders in self.shards.values() for order in orders})


class SourceOrders(msgspec.Struct):
    folders: dict[str, str]
    check_audio: bool
    former_roots: dict[str, str]
    store_manifest: bool  # before the jobs run; otherwise it is published with the index
    to_publish: list[str]
    held: list[str]
    jobs: dict[str, dict[str, Job]]  # a job's first feature -> its name -> the job

    def all_jobs(self) -> list[tuple[str, str, Job]]:
        return [(feature, name, job) for feature, jobs in self.jobs.items() for name, job in jobs.items()]


class Orders(msgspec.Struct):
    output: str
    skip: bool
    max_skipped: float
    features: dict[str, Feature]
    on_gpu: list[str]  # the features that a GPU job computes on its device
    local_gpus: list[str]  # to share among the jobs; empty where a scheduler gives out the devices
    sources: dict[str, SourceOrders]
    fits: dict[str, Fit]  # by the first feature that gets the centroids

    def lineage(self, names: list[str]) -> dict[str, Feature]:
        """Return these features, and those that they are made from."""
        known = (self.features[name] for name in names if name in self.features)
        return {made.name: made for feature in known for made in feature.lineage()}

    def models(self, source: str, names: list[str], needs: Needs) -> list[str]:
        """Return the features whose model a job loads. Moved audio of featshard 0.1 hides stored arrays."""
        stored = () if self.sources[source].former_roots else needs.stored
        return [name for name, feature in self.lineage(names).items() if feature.model and name not in stored]


def scratch_folder(parent: Path, run_id: str) -> Path:
    return parent / f".partial-{run_id}"


@dataclass
class Run:
    id: str
    folder: Path
    orders: Orders

    @classmethod
    def load(cls, run_id: str) -> "Run":
        folder = Path(LINKS, run_id).resolve()
        try:
            return cls(run_id, folder, msgspec.json.decode((folder / ORDERS_FILE).read_bytes(), type=Orders))
        except FileNotFoundError:
            raise FeatshardError("this job belongs to a run that has ended, so it does nothing.") from None

    def store(self, source: str) -> Path:
        return Path(self.orders.output, source)

    def manifest(self, source: str) -> Manifest:
        return Manifest(spooled_manifest(self.folder, source))

    def target(self, source: str) -> Target:
        orders, manifest, store = self.orders.sources[source], self.manifest(source), self.store(source)
        by_recipe = {
            feature.recipe: feature for feature in self.orders.lineage(list(orders.folders)).values()
        }
        policy = Policy(
            manifest.source.root, orders.check_audio, self.orders.skip, by_recipe, orders.former_roots
        )
        folders = {name: Path(folder) for name, folder in orders.folders.items()}
        return Target(store, manifest, policy, folders, scratch_folder(store, self.id).name)

    def read_note(self, source: str, feature: str, shard: int) -> Note | None:
        return history.read_note(history.note_path(self.folder, source, feature, shard))

    def is_needed(self, source: str, job: Job) -> bool:
        """Ask once the source's `compare` jobs have ended."""
        notes = (self.read_note(source, o.feature, n) for n, orders in job.shards.items() for o in orders)
        return not job.if_different or any(note is None or note.state != "done" for note in notes)

    def note(self, note: Note) -> None:
        # Not synced: a lost note costs one reread.
        write_json(history.note_path(self.folder, note.source, note.feature, note.shard), note, sync=False)

    def note_done(self, note: Note, tar: Validated) -> None:
        note.state, note.timing = "done", tar.timing if tar.timing and tar.timing.audio else note.timing
        note.identity, note.modified = tar.summary.identity, tar.modified
        self.note(note)
