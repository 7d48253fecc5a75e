"""The `featshard` command: arguments in, messages and exit codes out."""

import argparse
import json
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from featshard import config, config_file, units
from featshard.errors import FeatshardError, explain, plural

_SELECTION = "a source, a feature, or SOURCE/FEATURE/SHARD; may be repeated"


def main(argv: Sequence[str] | None = None) -> NoReturn:
    parser = _parser()
    arguments, rest = parser.parse_known_args(argv)
    if rest and arguments.command is not _run:
        parser.error(f"unknown arguments: {' '.join(rest)}")
    arguments.snakemake = rest
    try:
        sys.exit(arguments.command(arguments))
    except (FeatshardError, OSError) as error:
        sys.exit(f"featshard: {explain(error)}")
    except KeyboardInterrupt:
        sys.exit(130)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="featshard", description="Precompute speech features into shards.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def add(name: str, summary: str, example: str) -> argparse.ArgumentParser:
        epilog = f"example: featshard {name} {example}"
        return commands.add_parser(name, help=summary, description=summary, epilog=epilog, allow_abbrev=False)

    run = add("run", "Run the workflow. Other arguments go to Snakemake.", "config.yaml --profile slurm -n")
    run.add_argument("config", type=Path)
    run.add_argument("--only", action="append", metavar="PART", help=f"run just this: {_SELECTION}")
    run.add_argument("--redo", action="append", metavar="PART", help=f"compute this afresh: {_SELECTION}")
    run.set_defaults(command=_run)

    status = add("status", "Show done, failed and waiting shards.", "config.yaml")
    status.add_argument("config", type=Path)
    status.add_argument("--json", action="store_true", help="print JSON")
    status.set_defaults(command=_status)

    verify = add("verify", "Reread every byte of a store, and mark what is damaged.", "results/train")
    verify.add_argument("store", type=Path)
    verify.set_defaults(command=_verify)

    export = add("export", "Copy a store into another tool's layout.", "results/train shar --format shar")
    export.add_argument("store", type=Path)
    export.add_argument("out", type=Path, help="the folder to write")
    export.add_argument("--format", required=True, choices=["shar", "hdf5", "webdataset", "jasper"])
    export.add_argument("--features", nargs="+", metavar="NAME", help="just these; by default, all")
    export.add_argument("--overwrite", action="store_true", help="replace the files of an earlier export")
    export.set_defaults(command=_export)
    return parser


def _bundle() -> Path:
    """Return the folder of the Snakefile: inside an installed package, or the checkout."""
    package = Path(__file__).resolve().parent
    return package / "_bundle" if (package / "_bundle").is_dir() else package.parents[1]


def _run(arguments: argparse.Namespace) -> NoReturn:
    values = config_file.load(arguments.config)
    rest = list(arguments.snakemake)
    if not isinstance(values, dict):  # Snakemake would fail first, and less clearly
        config.parse(values, arguments.config)
    for place, word in enumerate(rest):
        if word == "--profile=slurm" or (word == "slurm" and rest[place - 1] == "--profile"):
            rest[place] = word.replace("slurm", _slurm_profile())
    if chosen := [
        f"{key}={','.join(parts)}" for key in ("only", "redo") if (parts := getattr(arguments, key))
    ]:
        # Snakemake keeps only the last --config.
        if not {"--config", "-C"} & set(rest):
            rest.append("--config")
        after = 1 + max(place for place, word in enumerate(rest) if word in ("--config", "-C"))
        rest[after:after] = chosen
    has_executor = "SNAKEMAKE_PROFILE" in os.environ or any(
        word.startswith(("--cores", "-c", "--jobs", "-j", "--profile", "--executor", "-e")) for word in rest
    )
    cores = [] if has_executor else ["--cores", "all"]
    command = [
        "--configfile",
        str(config_file.for_snakemake(arguments.config)),
        "--snakefile",
        str(_bundle() / "Snakefile"),
        *cores,
        *rest,
    ]
    os.execv(sys.executable, [sys.executable, "-m", "snakemake", *command])


def _slurm_profile() -> str:
    """Prefer a profile of the user's, wherever Snakemake would find one, to the bundled one."""
    from snakemake.cli import get_profile_dir

    return "slurm" if get_profile_dir("slurm") else str(_bundle() / "slurm")


def _status(arguments: argparse.Namespace) -> int:
    from featshard.workflow import outcome

    report = outcome.status(config.parse(config_file.load(arguments.config), arguments.config))
    print(json.dumps(report) if arguments.json else outcome.describe_status(report))
    return 0


def _verify(arguments: argparse.Namespace) -> int:
    from featshard.verify import verify

    files, size, damaged = 0, 0, []
    for files, finding in enumerate(verify(arguments.store), 1):
        size += finding.size
        if finding.damage:
            damaged.append(finding)
            print(finding.damage, flush=True)
        if files % 100 == 0:
            print(f"{files:,} files reread, {units.size(size)}", file=sys.stderr)
    if not damaged:
        print(f"{arguments.store} is sound: {plural(files, 'file')}, {units.size(size)}")
        return 0
    if all(finding.marked for finding in damaged):
        way_out = "Run the workflow again to repair the store."
    else:
        way_out = (
            "The store is read-only, so nothing was marked. Verify it where it is writable, and run again."
        )
    print(f"Damaged: {len(damaged):,} of {plural(files, 'file')}. {way_out}")
    return 1


def _export(arguments: argparse.Namespace) -> int:
    from featshard.export import export

    print(export(arguments.store, arguments.out, arguments.format, arguments.features, arguments.overwrite))
    return 0
