"""A source's plan as the run needs it. Jobs read this record, never the config, which may be edited."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import msgspec

from featshard.cache.parents import ParentArrays, ParentFeatures
from featshard.cache.reuse import ReusePolicy
from featshard.cache.target import Target
from featshard.extraction.spec import JobSpec, Needs
from featshard.extractors.user.observed import Observations
from featshard.features.feature import Feature, with_inputs
from featshard.features.probes import ProbeSpec
from featshard.format.manifest import Manifest, run_manifest


@dataclass(frozen=True)
class Machine:
    cluster: bool
    cores: int


class FitSpec(msgspec.Struct):
    rule: Literal["fit", "fit_gpu"]
    threads: int
    needs: Needs


class Wait(msgspec.Struct, frozen=True):
    """Work that must end before a source can be planned further."""

    kind: Literal["comparison", "source", "probe", "parent"]
    name: str = ""  # of the source that must come first, or of the feature whose model must be probed
    why: str = ""
    probe: ProbeSpec | None = None

    @classmethod
    def for_probe(cls, spec: ProbeSpec) -> "Wait":
        why = f"a job has probed {spec.model.name} for its frame rate and shape"
        return cls("probe", spec.feature, why, spec)


def reasons(waits: Iterable[Wait]) -> list[str]:
    """Features of one model wait for the same thing, so it is said once."""
    return list(dict.fromkeys(wait.why for wait in waits))


class Forecast(msgspec.Struct):
    """The plan in words, with the figures that add up over sources."""

    lines: list[str] = []
    remarks: list[str] = []  # advice and warnings
    jobs: int = 0
    tars: int = 0
    files: int = 0
    bytes_to_write: float = 0.0
    bytes_replaced: int = 0


@dataclass
class Changes:
    """What the holder of the output's lock does before the first job. Planning itself changes nothing."""

    store_manifest: bool = False  # so that a new store's items keep their shards
    superseded: list[str] = field(default_factory=list)  # staged files that no longer serve
    revisions: dict[str, str] = field(default_factory=dict)  # these go into the history
    aliases: dict[str, str] = field(default_factory=dict)
    roots: dict[str, str] = field(default_factory=dict)
    made_from: dict[str, list[str]] = field(default_factory=dict)
    to_redo: dict[str, set[int]] = field(default_factory=dict)
    classes: Observations = field(default_factory=dict)


class PlanRecord(msgspec.Struct, kw_only=True):
    source: str
    round: int  # how often it was planned before in this run
    was_compared: bool = False
    forecast: Forecast = msgspec.field(default_factory=Forecast)
    waits: list[Wait] = []
    features: dict[str, Feature] = {}
    on_gpu: list[str] = []
    local_gpus: list[str] = []  # to share among the jobs; empty where a scheduler gives out the devices
    folders: dict[str, str] = {}  # where each stored feature's new tars go
    check_audio: bool = True
    skip: bool = False
    max_skipped: float = 0.0
    known_roots: dict[str, str] = {}
    discarded: frozenset[str] = frozenset()
    parents: list[ParentFeatures] = []
    jobs: dict[str, dict[str, JobSpec]] = {}  # a job's first feature -> its name -> the job
    fits: dict[str, FitSpec] = {}  # on this source, by the first feature that gets the centroids
    fit_sources: dict[str, str] = {}  # of all fits that its jobs wait for
    to_publish: list[str] = []
    held: list[str] = []  # published features that stay as they are meanwhile
    is_whole: bool = False  # after this run, the store is all that the config asks for
    may_publish_part: bool = False
    sizes: dict[int, int] = {}  # items by shard
    matched: list[str] = []  # the parts in `only` and `redo` that name some shard of it
    changes: Changes = msgspec.field(default_factory=Changes)

    def all_jobs(self) -> list[tuple[str, str, JobSpec]]:
        return [(feature, name, job) for feature, jobs in self.jobs.items() for name, job in jobs.items()]

    def probe(self, feature: str) -> ProbeSpec | None:
        return next((wait.probe for wait in self.waits if wait.probe and wait.name == feature), None)

    def made_for(self, names: list[str]) -> dict[str, Feature]:
        """Return these features, and those that they are made from. A dry run may lack some."""
        return with_inputs(self.features[name] for name in names if name in self.features)

    def models(self, names: list[str], needs: Needs) -> list[str]:
        """Return the features whose model a job loads."""
        made = [name for name, one in self.made_for(names).items() if one.model and name not in needs.stored]
        return made + [name for name in names if name not in self.features]

    def target(self, output: Path, run_folder: Path) -> Target:
        manifest = Manifest(run_manifest(run_folder, self.source))
        features = list(self.made_for(list(self.folders)).values())
        policy = ReusePolicy(
            output,
            manifest.source.root,
            self.check_audio,
            self.skip,
            features,
            self.known_roots,
            self.discarded,
            ParentArrays(self.parents),
        )
        folders = {name: Path(folder) for name, folder in self.folders.items()}
        return Target(output / self.source, run_folder, manifest, policy, self.features, folders, self.on_gpu)
