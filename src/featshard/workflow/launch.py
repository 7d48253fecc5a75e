"""`featshard run`: starts Snakemake on the bundled workflow, in this process."""

import os
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from featshard import config
from featshard.config import file as config_file
from featshard.util import bundle, process
from featshard.workflow import limits

_CHOOSE_AN_EXECUTOR = ("--cores", "-c", "--jobs", "-j", "--profile", "--executor", "-e")


@dataclass(frozen=True)
class Launched:
    """The config, handed to the Snakefile as we have read it. Snakemake would read only UTF-8."""

    values: Mapping[str, Any]
    path: Path | None  # None: it was given in code
    overrides: Mapping[str, str]

    def merged(self, from_snakemake: Mapping[str, Any]) -> dict[str, Any]:
        """Add what `--config`, a further `--configfile` or the profile has set."""
        from snakemake.utils import update_config

        values = dict(self.values)
        update_config(values, from_snakemake)
        return values | dict(self.overrides)


LAUNCHED: Launched | None = None


def launch(path: Path, arguments: Sequence[str], overrides: Mapping[str, str]) -> None:
    """Run with Snakemake's own `arguments`. It exits if the run fails. The path `-` is standard input."""
    global LAUNCHED
    values = config_file.load(Path("/dev/stdin") if str(path) == "-" else path)
    if not isinstance(values, dict):
        config.parse(values, path)
    limits.require_writable_state()
    LAUNCHED = Launched(values, None if str(path) == "-" else path, overrides)
    process.begin_start_up()  # the Snakefile ends it
    from snakemake import cli

    words, profile = list(arguments), "slurm" if _has_own_slurm_profile() else str(bundle.FOLDER / "slurm")
    for place, word in enumerate(words):
        if word == "--profile=slurm" or (word == "slurm" and words[place - 1] == "--profile"):
            words[place] = word.replace("slurm", profile)
    if "SNAKEMAKE_PROFILE" not in os.environ and not any(
        word.startswith(_CHOOSE_AN_EXECUTOR) for word in words
    ):
        words += ["--cores", "all"]
    if not (
        Path("profiles/default").exists() or any(word.startswith("--workflow-profile") for word in words)
    ):
        words = [
            "--workflow-profile=none",
            *_default_flags(),
            *words,
        ]  # Snakemake would announce that profile
    sys.argv = ["snakemake", "--snakefile", bundle.SNAKEFILE, *words]
    cli.main()


def _default_flags() -> list[str]:
    settings = config_file.load(bundle.FOLDER / "profiles/default/config.yaml")
    return [f"--{key}" if value is True else f"--{key}={value}" for key, value in settings.items()]


def _has_own_slurm_profile() -> bool:
    """Look where Snakemake does."""
    from platformdirs import site_config_path, user_config_path

    folders = (Path(), user_config_path("snakemake"), site_config_path("snakemake"))
    return any(any((folder / "slurm").glob("config*.yaml")) for folder in folders)
