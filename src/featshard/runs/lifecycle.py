"""The start and end of a run on the submitting host: lock, clear, plan, prepare, tidy."""

import os
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory

from featshard.cache import contents
from featshard.cache.history import History, history_path, load_history, run_folders
from featshard.config import Config
from featshard.format import staging
from featshard.format.staging import STATE_FOLDER
from featshard.planning.plan import Plan, make_plan
from featshard.publishing import keeping
from featshard.runs import lock, slurm_queue, tidy
from featshard.runs.orders import ORDERS_FILE, Run, scratch_folder
from featshard.runs.schedule import Machine, make_orders
from featshard.util.files import write_json


class Lifecycle:
    def __init__(
        self,
        config: Config,
        machine: Machine,
        *,
        dry: bool,
        tidy_more: Callable[[History], None] | None = None,
    ) -> None:
        """`tidy_more` removes the files of whatever drives the run. It is called under the lock."""
        self._tidy_more = tidy_more
        self._config, self._machine, self._dry = config, machine, dry
        self._output = config.output
        self._is_locked = False
        self._will_publish = False

    def start(self) -> tuple[Plan, Run]:
        """Make the plan. A dry run writes nothing to the output; a real one holds its lock from here on."""
        output = self._output
        run_id = tidy.run_prefix(output) + os.urandom(3).hex()
        folder = output / STATE_FOLDER / f"run-{run_id}"
        if self._dry:
            with TemporaryDirectory(prefix="featshard-") as spool:
                plan = make_plan(self._config, load_history(output), Path(spool), dry=True)
        else:
            lock.acquire(output)
            self._is_locked = True
            slurm_queue.cancel_jobs_of_dead_runs(run_folders(output))
            history = self._clear()
            (folder / "notes").mkdir(parents=True)
            plan = make_plan(self._config, history, folder, dry=False)
            write_json(history_path(output), history)
            self._will_publish = any(source.will_publish for source in plan.sources)
            for path in (path for source in plan.sources for path in source.superseded):
                (staging.retire_folder if path.is_dir() else staging.retire)(path, output)
        return plan, Run(run_id, folder, make_orders(plan, self._machine, dry=self._dry))

    def prepare(self, run: Run) -> None:
        """Make the folders that jobs write in. Jobs never do, so removing them shuts a dead run out."""
        for source, orders in run.orders.sources.items():
            store = run.store(source)
            for parent in (store, *(store / feature for feature in orders.folders)):
                scratch_folder(parent, run.id).mkdir(parents=True)
            for folder in orders.folders.values():
                Path(folder).mkdir(exist_ok=True)
        write_json(run.folder / ORDERS_FILE, run.orders)

    def finish(self, *, succeeded: bool = True) -> None:
        """Remove the run's notes, logs and unfinished files, and release the output."""
        if self._is_locked:
            try:
                self._clear()
                if succeeded:
                    keeping.sweep(self._output, self._config.run.keep_days, stores_changed=self._will_publish)
            finally:
                lock.release(self._output)
                self._is_locked = False

    def _clear(self) -> History:
        """Keep what earlier jobs noted, and remove all else that their runs left."""
        output = self._output
        tidy.remove_partials(output)  # first: it stops orphaned jobs, and frees space on a full disk
        history = load_history(output)
        if self._tidy_more:
            self._tidy_more(history)
        write_json(history_path(output), history)
        contents.gather_notes(output, run_folders(output))
        tidy.remove_runs(output)
        return history
