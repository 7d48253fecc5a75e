"""One run of the workflow in Snakemake's main process: how it starts, what it prints, and how it ends."""

import atexit
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from msgspec import structs

from featshard import config
from featshard.cache.history import History
from featshard.config import file as config_file
from featshard.errors import FeatshardError, explain
from featshard.planning import forecast
from featshard.planning.record import Forecast, Machine, PlanRecord
from featshard.runs import tidy
from featshard.runs.lifecycle import Lifecycle
from featshard.runs.progress import Progress
from featshard.runs.run import LINKS
from featshard.workflow import ending, internals, launch, leftovers, limits
from featshard.workflow.screen import Screen
from featshard.workflow.signals import STOP
from featshard.workflow.submissions import WATCHED, Submissions


@contextmanager
def plain_errors() -> Iterator[None]:
    """Leave with our own message. Snakemake would wrap it in a traceback."""
    try:
        yield
    except (FeatshardError, OSError) as error:
        print(ending.PREFIX + explain(error), file=sys.stderr)
        raise SystemExit(1) from None


class Session:
    def __init__(self, workflow: Any, values: Mapping[str, Any], run_id: str, mode: internals.Mode) -> None:
        self._workflow, self._values, self._run_id, self._parsed = workflow, values, run_id, mode
        self._screen = Screen(mode, is_ours=launch.LAUNCHED is not None)
        self._life: Lifecycle | None = None
        self._shown: set[tuple[str, int]] = set()  # rounds of plans
        self._last_words = ""
        self.wanted: dict[str, list[str] | None] = {}  # each source's receipts; None while it is not planned
        self.waiting: dict[str, list[str]] = {}  # what keeps a source from its first plan
        with plain_errors():
            limits.require_writable_state()
        atexit.register(self._close)

    def life(self, may_read: Callable[[str], bool]) -> Lifecycle:
        """Start the run, when the first rule asks for a store."""
        if self._life is None:
            with plain_errors():
                self._start(may_read)
        assert self._life
        return self._life

    def _start(self, may_read: Callable[[str], bool]) -> None:
        self.mode = mode = replace(internals.mode(self._workflow), is_imported=self._parsed.is_imported)
        if mode.runs_jobs:
            self.listen_for_signals()
            if mode.cluster and internals.supervise_executor(self._workflow) == "slurm":
                limits.require_fit_for_slurm(internals.slurm_array_jobs(self._workflow))
        if mode.is_dry_run and not (mode.verbose or mode.is_imported):
            internals.end_dry_run_at_its_table(self._workflow)
        machine = Machine(mode.cluster, sys.maxsize if mode.cluster else mode.cores)
        self._life = life = Lifecycle(
            self._config(),
            machine,
            dry=not mode.runs_jobs,
            run_id=self._run_id,
            tidy_more=self._remove_leftovers,
        )
        life.start(may_read)
        Path(LINKS).mkdir(parents=True, exist_ok=True)
        Path(LINKS, life.run.id).symlink_to(life.run.folder)
        Path(LINKS, life.run.id, "started").touch()
        WATCHED[life.run.id] = Submissions(life.run, life.plans, self._screen.say)
        self._progress = Progress(life.run.folder, interval=5 if mode.cluster else 1)
        self._screen.make_room = self._progress.make_room

    def listen_for_signals(self) -> None:
        if not self._parsed.is_imported:
            STOP.listen()

    def _config(self) -> config.Config:
        path = launch.LAUNCHED.path if launch.LAUNCHED else None
        for name in self.mode.config_files:
            config_file.load(path := Path(name))  # for its checks; Snakemake has already merged the values
        settings, forced = config.parse(self._values, path), self.mode.forced
        redo = settings.run.redo
        if forced & {"*", "extract", "extract_gpu"}:
            redo = settings.run.only or "*"
        elif forced & {"fit", "fit_gpu"}:
            redo = [n for n, f in settings.features.items() if getattr(f.own, "clusters", 0) and not f.part]
        elif not self.mode.runs_jobs and {"--rulegraph", "--filegraph"} & set(sys.argv):
            redo = "*"  # a finished output needs no job, and would show no rule
        given = (settings.given[0] | {"redo": redo}, settings.given[1])
        return replace(settings, run=structs.replace(settings.run, redo=redo), given=given)

    def _remove_leftovers(self, history: History) -> None:
        assert self._life
        history.logs = leftovers.rotate_logs(history.logs, internals.log_files())
        leftovers.remove(self._life.config.output)

    def announce(self) -> None:
        """Show the plans that are new. A dry run shows them at its end, below Snakemake's table of jobs."""
        if self.mode.runs_jobs:
            title, plans = "Then, for" if self._shown else "Plan for", self._new_plans()
            if forecasts := [plan.forecast for plan in plans] + self._new_waits(only_certain=True):
                self._screen.say(forecast.describe(self._lifecycle.config.output, forecasts, title))
            for plan in plans:
                self._progress.add(plan)

    @property
    def _lifecycle(self) -> Lifecycle:
        assert self._life
        return self._life

    def _new_plans(self) -> list[PlanRecord]:
        """A source that is planned only for another's fit is shown where `only` says so."""
        life = self._lifecycle
        sources = [
            s for s in life.config.sources if s in life.plans and (s in self.wanted or s not in life.selected)
        ]
        plans = [
            plan
            for source in sources
            for plan in life.plans[source]
            if (source, plan.round) not in self._shown
        ]
        self._shown.update((plan.source, plan.round) for plan in plans)
        return plans

    def _new_waits(self, only_certain: bool) -> list[Forecast]:
        life, found = self._lifecycle, []
        for source, until in self.waiting.items():
            may_be_ready = only_certain and (life.run.source_folder(source) / "manifest.done").exists()
            if source not in life.plans and (source, -1) not in self._shown and not may_be_ready:
                self._shown.add((source, -1))
                found.append(forecast.of_waiting(source, until))
        return found

    def end(self) -> None:
        """Report and tidy up. Snakemake's hooks call it where it has any, and else the exit does."""
        internals.cancel_scheduler_timers()
        life = self._life
        if life is None or not life.is_started:
            return
        if life.dry:
            forecasts = [plan.forecast for plan in self._new_plans()] + self._new_waits(only_certain=False)
            if forecasts and self.mode.is_dry_run:
                print(f"\n{forecast.describe(life.config.output, forecasts)}")
            Path(LINKS, life.run.id).unlink(missing_ok=True)
            life.finish()
            return
        if life.run.id not in WATCHED:  # it failed to start
            return
        self._progress.stop()
        if all(paths is not None and all(Path(p).exists() for p in paths) for paths in self.wanted.values()):
            said = ending.of_success(life, list(self.wanted))
            with plain_errors():
                life.finish(succeeded=bool(self.wanted))
            for text in said:
                self._screen.say(text)
        else:
            life.is_started = False
            self._last_words = ending.of_failure(life, WATCHED[life.run.id], self._screen.full_disk)
            with suppress(OSError):  # the next run does it
                tidy.remove_partials(life.config.output)

    def _close(self) -> None:
        self.end()
        if STOP.was_asked:
            self._last_words = ending.STOPPED
        elif self._screen.full_disk and not self._last_words:
            self._last_words = explain(self._screen.full_disk)
        if self._last_words:
            self._screen.say(ending.PREFIX + self._last_words)
