"""One run, and the folder in the output that its steps share.

Rules reach that folder through a link under `.snakemake`, named for the run. So no path of the user's enters
Snakemake's patterns or a shell.
"""

from dataclasses import dataclass
from pathlib import Path

import msgspec

from featshard.cache.target import Target
from featshard.errors import FeatshardError
from featshard.planning.record import PlanRecord
from featshard.util.files import write_json

LINKS = ".snakemake/featshard"


@dataclass(frozen=True)
class Run:
    id: str
    folder: Path
    output: Path

    @classmethod
    def linked(cls, run_id: str) -> "Run":
        try:
            folder = Path(LINKS, run_id).readlink()
        except FileNotFoundError:
            folder = None
        if not (folder and folder.is_dir()):
            raise FeatshardError("this job belongs to a run that has ended, so it does nothing.")
        return cls(run_id, folder, folder.parents[1])

    def source_folder(self, source: str) -> Path:
        return self.folder / "sources" / source

    def plan(self, source: str) -> PlanRecord | None:
        """Return the source's latest plan."""
        path = self.source_folder(source) / "plan.json"
        return msgspec.json.decode(path.read_bytes(), type=PlanRecord) if path.exists() else None

    def save(self, plan: PlanRecord) -> None:
        self.source_folder(plan.source).mkdir(exist_ok=True)
        write_json(self.source_folder(plan.source) / "plan.json", plan, sync=False)

    def planned(self, source: str) -> tuple[PlanRecord, Target]:
        if (plan := self.plan(source)) is None:
            raise FeatshardError("this job belongs to a run that has ended, so it does nothing.")
        return plan, plan.target(self.output, self.folder)
