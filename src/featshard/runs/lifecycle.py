"""A run as its submitting host sees it: lock the output, clear it, take each source's plan, and tidy up."""

import shutil
from collections.abc import Callable, Sequence
from pathlib import Path
from tempfile import mkdtemp
from typing import Any

from featshard.cache import upgrade
from featshard.cache.history import History, history_path, load_history, run_folders, status_folder
from featshard.cache.target import scratch_folder
from featshard.config import Config
from featshard.config.selection import selections
from featshard.errors import FeatshardError
from featshard.extractors.user import observed
from featshard.format import staging
from featshard.format.manifest import MANIFEST_FILE, run_manifest
from featshard.format.staging import STATE_FOLDER
from featshard.kmeans.fits import AtStart, Fits
from featshard.planning import pins, redo
from featshard.planning.plan import Planner
from featshard.planning.record import Machine, PlanRecord, Wait
from featshard.planning.source_plan import SourcePlan
from featshard.publishing import retention
from featshard.runs import lock, planning, slurm_queue, tidy
from featshard.runs.run import Run
from featshard.util.files import atomic, write_json


class Lifecycle:
    """A dry run writes nothing to the output. A real one holds its lock from `start` until `finish`."""

    def __init__(
        self,
        config: Config,
        machine: Machine,
        *,
        dry: bool,
        run_id: str = "",
        tidy_more: Callable[[History], None] | None = None,
    ) -> None:
        """`tidy_more` removes the files of whatever drives the run. It is called under the lock."""
        self.config, self.machine, self.dry, self._tidy_more = config, machine, dry, tidy_more
        self._output, self._id = config.output, run_id or tidy.new_run_id(config.output)
        self.only = selections(config)[0]
        self.plans: dict[str, list[PlanRecord]] = {}  # each source's rounds so far
        self.details: dict[str, SourcePlan] = {}  # of a dry run
        self.is_started = False

    def start(self, may_read: Callable[[str], bool] = lambda source: True) -> None:
        output = self._output
        if self.dry:
            self.run = Run(self._id, Path(mkdtemp(prefix="featshard-")), output)
            self.is_started, history = True, load_history(output)
        else:
            lock.acquire(output)
            self.run = Run(self._id, output / STATE_FOLDER / f"run-{self._id}", output)
            self.is_started = True
            slurm_queue.cancel_jobs_of_dead_runs(run_folders(output))
            history = self._clear()
        status_folder(self.run.folder).mkdir(parents=True)
        (self.run.folder / "sources").mkdir()
        on_disk = [store for source in self.config.sources for store in self.config.stores(source)]
        pins.learn_from(on_disk, output, history)
        at_start = AtStart.of(output, on_disk)
        self.planner = Planner(self.config, history, self.run.folder, at_start, self.dry, may_read)
        redo.record(self.planner)
        if self.config.run.submit_all:  # only this host may be able to reach a model's hub
            fits = Fits(self.config, self.only, self.planner.at_start, history.discarded, dry=True)
            self.planner.features(self.config.features, fits, FeatshardError)
        if not self.dry:
            write_json(history_path(output), history)
            planning.freeze(self.run, self.planner, self.machine)

    @property
    def selected(self) -> list[str]:
        return [source for source in self.config.sources if self.only.has_source(source)]

    def plan_now(self, sources: Sequence[str]) -> None:
        """Plan their first round in this process. All their faults are reported before anything changes.

        One that is made from another of them, which has work to do, is left for later.
        """
        planned: list[tuple[PlanRecord, SourcePlan | None]] = []
        errors, unfinished = [], set()
        for source in sorted(sources, key=lambda source: len(self.config.ancestry(source))):
            if source in self.plans:
                continue
            unfinished.add(source)
            if awaited := [parent for parent in self.config.parents(source) if parent in unfinished]:
                waits = [Wait("parent", parent, f"{parent} is finished") for parent in awaited]
                planned += [(planning.with_waits(PlanRecord(source=source, round=0), waits), None)] * self.dry
                continue
            try:
                planned.append(planning.plan_round(self.planner, self.machine, source))
                if not ((record := planned[-1][0]).waits or record.jobs or record.to_publish):
                    unfinished.remove(source)
            except FeatshardError as error:
                errors.append(str(error))
        if errors:
            raise FeatshardError("\n".join(dict.fromkeys(errors)))
        records = [record for record, _ in planned] + [rounds[0] for rounds in self.plans.values()]
        if {record.source for record in records if record.sizes}.issuperset(self.selected):
            for selection in selections(self.config):
                selection.require_all_in([text for record in records for text in record.matched])
        for record, details in planned:
            self.run.save(record)
            self._take(record)
            self.details |= {record.source: details} if details and self.dry else {}

    def take_plan(self, source: str) -> None:
        """Take over the round that a job has just planned."""
        record = self.run.plan(source)
        assert record
        self._take(record)

    def _take(self, record: PlanRecord) -> None:
        """Jobs never make the folders that they write in, so removing those shuts a dead run out."""
        self.plans.setdefault(record.source, []).append(record)
        if self.dry:
            return
        history, changes, store = self.planner.history, record.changes, self._output / record.source
        learnt: list[tuple[dict[str, Any], dict[str, Any]]] = [
            (history.roots, changes.roots),
            (history.revisions, changes.revisions),
            (history.aliases, changes.aliases),
            (history.made_from, changes.made_from),
            (history.to_redo, changes.to_redo),
        ]
        for known, found in learnt:
            known |= found
        observed.add_all(history.classes, changes.classes)
        write_json(history_path(self._output), history)
        for path in map(Path, changes.superseded):
            (staging.retire_folder if path.is_dir() else staging.retire)(path, self._output)
        if changes.superseded:
            vars(self.planner).pop("folders", None)  # they are listed again
        if record.jobs or record.to_publish or changes.store_manifest:
            for parent in (store, *(store / feature for feature in record.folders)):
                scratch_folder(parent, self.run.folder).mkdir(parents=True, exist_ok=True)
            for folder in record.folders.values():
                Path(folder).mkdir(exist_ok=True)
        if changes.store_manifest:
            with (
                run_manifest(self.run.folder, record.source).open("rb") as listed,
                atomic(store / MANIFEST_FILE, scratch_folder(store, self.run.folder)) as file,
            ):
                shutil.copyfileobj(listed, file)

    def finish(self, *, succeeded: bool = True) -> None:
        """Remove the run's files, and release the output."""
        if not self.is_started:
            return
        self.is_started = False
        if self.dry:
            shutil.rmtree(self.run.folder, ignore_errors=True)
            return
        try:
            self._clear()
            if succeeded:
                has_published = any(rounds[-1].to_publish for rounds in self.plans.values())
                retention.sweep(self._output, self.config.run.keep_days, stores_changed=has_published)
        finally:
            lock.release(self._output)

    def _clear(self) -> History:
        """Keep what earlier jobs have reported, and remove all else that their runs left."""
        output = self._output
        tidy.remove_partials(output)  # first: it stops orphaned jobs, and frees space on a full disk
        upgrade.finish_interrupted_work(output)
        reports = observed.saved_files(output / STATE_FOLDER)
        history = load_history(output)
        if self._tidy_more:
            self._tidy_more(history)
        write_json(history_path(output), history)
        for path in reports:
            path.unlink()
        tidy.remove_runs(output)
        return history
