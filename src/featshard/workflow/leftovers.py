"""Removes what ended runs of one output have left under `.snakemake`: file quotas count everything.

Other outputs and other workflows may share that folder, so nothing is removed unless it names a run of
this output. The caller holds the output's lock.
"""

import base64
import shutil
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from featshard.runs.run import LINKS
from featshard.runs.tidy import run_prefix

_SNAKEMAKE = Path(".snakemake")
_KEPT_LOGS = 3


def remove(output: Path) -> None:
    prefix = run_prefix(output)
    start = f"{LINKS}/{prefix}".encode()
    named = [*Path(LINKS).glob(f"{prefix}*"), *_SNAKEMAKE.glob(f"slurm_logs/*/{prefix}*")]
    named += [link for link in Path(LINKS).glob("*") if not link.exists()]  # their output was moved
    # Snakemake names its records by the Base64 of an output's path, cut into folders.
    encoded = base64.urlsafe_b64encode(start[: len(start) // 3 * 3]).decode()
    for kind in ("incomplete", "metadata"):
        named += [*_SNAKEMAKE.glob(f"{kind}/{encoded}*"), *_SNAKEMAKE.glob(f"{kind}/@{encoded}*")]
    for path in named:
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path, ignore_errors=True)
        else:
            path.unlink(missing_ok=True)

    for path in [*_SNAKEMAKE.glob("locks/*"), *_SNAKEMAKE.glob("scripts/*")]:
        with suppress(OSError), path.open("rb") as file:
            if start in file.read():
                path.unlink()


def rotate_logs(earlier: list[str], current: Iterable[str]) -> list[str]:
    """Keep Snakemake's own logs of the last few runs, and return their paths."""
    logs = list(dict.fromkeys(earlier + [str(Path(path).absolute()) for path in current]))
    for old in map(Path, logs[:-_KEPT_LOGS]):
        if old.name.endswith(".snakemake.log"):
            with suppress(OSError):
                old.unlink()
    return logs[-_KEPT_LOGS:]
