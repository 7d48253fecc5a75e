"""The `featshard` command: arguments in, messages and exit codes out."""

import argparse
import json
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from featshard.errors import FeatshardError, explain, plural
from featshard.format.address import is_url, without_secrets
from featshard.store import Store
from featshard.util import units
from featshard.util.installation import missing_packages_explained

_SELECTION = "a source, a feature, or SOURCE/FEATURE/SHARD; may be repeated"


def main(argv: Sequence[str] | None = None) -> NoReturn:
    parser = _parser()
    arguments, rest = parser.parse_known_args(argv)
    if rest and arguments.command is not _run:
        parser.error(f"unknown arguments: {' '.join(rest)}")
    arguments.snakemake = rest
    try:
        with missing_packages_explained("this command"):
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

    init = add(
        "init", "Look at a corpus, and write a config for it.", "/data/LibriSpeech/dev-clean --preset asr"
    )
    init.add_argument("source", type=Path, nargs="+", help="a folder, manifest, archive or Parquet file")
    init.add_argument(
        "--preset",
        choices=["asr", "wavlm", "tts", "units", "raw"],
        default="asr",
        help="filterbanks (the default), WavLM layers, what speech synthesis needs, k-means units, "
        "or a transcribed corpus from raw recordings",
    )
    init.add_argument("--output", type=Path, default=Path("config.yaml"), help="the config to write")
    init.add_argument("--root", type=Path, help="where relative audio paths start")
    init.add_argument(
        "--allow-commands", action="store_true", help="let jobs run the piped commands of a wav.scp"
    )
    init.add_argument("--encoding", help="of its text files, such as cp1250, if that is not UTF-8")
    init.set_defaults(command=_init)

    run = add("run", "Run the workflow. Other arguments go to Snakemake.", "config.yaml --profile slurm -n")
    run.add_argument("config", type=Path)
    run.add_argument("--only", action="append", metavar="PART", help=f"run just this: {_SELECTION}")
    run.add_argument("--redo", action="append", metavar="PART", help=f"compute this afresh: {_SELECTION}")
    run.set_defaults(command=_run)

    status = add("status", "Show done, failed and waiting shards.", "config.yaml")
    status.add_argument("config", type=Path)
    status.add_argument("--json", action="store_true", help="print JSON")
    status.set_defaults(command=_status)

    prune = add(
        "prune", "Delete replaced tars, and those of features that left the config.", "config.yaml -n"
    )
    prune.add_argument("config", type=Path)
    prune.add_argument("-n", "--dry-run", action="store_true", help="only say what would be freed")
    prune.set_defaults(command=_prune)

    verify = add("verify", "Reread every byte of a store, and mark what is damaged.", "results/train")
    verify.add_argument("store", type=_store_folder)
    verify.set_defaults(command=_verify)

    show = add("show", "Summarise a store, or one item.", "results/train utt1 --plot utt1.png")
    show.add_argument("store", type=_store_folder)
    show.add_argument("id", nargs="?")
    show.add_argument("--plot", type=Path, metavar="FILE", help="draw the item, or the store's durations")
    show.set_defaults(command=_show)

    report = add("report", "Write one self-contained page about a store.", "results/train train.html")
    report.add_argument("store", type=_store_folder)
    report.add_argument("out", type=Path)
    report.set_defaults(command=_report)

    export = add("export", "Copy a store into another tool's layout.", "results/train shar --format shar")
    export.add_argument("store", type=_store_folder)
    export.add_argument("out", type=Path, help="the folder to write")
    export.add_argument(
        "--format",
        required=True,
        choices=["parquet", "shar", "hdf5", "webdataset", "jasper", "kaldi", "fairseq"],
    )
    export.add_argument("--features", nargs="+", metavar="NAME", help="just these; by default, all")
    export.add_argument("--overwrite", action="store_true", help="replace the files of an earlier export")
    export.set_defaults(command=_export)

    push = add(
        "push",
        "Copy a store to a URL or a folder, sending only what it lacks.",
        "results/train s3://bucket/train",
    )
    push.add_argument("store", type=_store_folder)
    push.add_argument("url", help="any fsspec URL, or a folder; a store that is there is replaced")
    push.add_argument("-n", "--dry-run", action="store_true", help="only say what would be sent and deleted")
    push.add_argument(
        "--verify", action="store_true", help="reread all that is there, and resend what is damaged"
    )
    push.add_argument(
        "--overwrite", action="store_true", help="replace another program's files of the same names"
    )
    push.set_defaults(command=_push)
    return parser


def _store_folder(text: str) -> Path:
    if is_url(text):
        raise argparse.ArgumentTypeError(
            f"{without_secrets(text)} is a URL, and commands need a store on a disk. Copy or mount it "
            "first. In Python, `featshard.open` and `featshard.loader` take the URL."
        )
    return Path(text)


def _run(arguments: argparse.Namespace) -> int:
    from featshard.workflow.launch import launch

    overrides = {key: ",".join(parts) for key in ("only", "redo") if (parts := getattr(arguments, key))}
    launch(arguments.config, arguments.snakemake, overrides)
    return 0


def _init(arguments: argparse.Namespace) -> int:
    from featshard.cli.init import write_config

    first, *further = arguments.source
    options = (arguments.preset, arguments.root, arguments.allow_commands, arguments.encoding)
    print(write_config(first, arguments.output, *options, further))
    return 0


def _show(arguments: argparse.Namespace) -> int:
    from featshard.inspection import summary

    store = Store(arguments.store)
    item = None if arguments.id is None else summary.find(store, arguments.id)
    print(summary.of_store(store, with_source=True) if item is None else summary.of_item(store, item))
    if arguments.plot:
        from featshard.inspection import plots, survey

        figure = (
            plots.histogram(survey.durations(store), "seconds", "items")
            if item is None
            else plots.of_item(store, item)
        )
        plots.save(figure, arguments.plot, arguments.plot.suffix[1:].lower() or "png")
    return 0


def _report(arguments: argparse.Namespace) -> int:
    from featshard.inspection import summary
    from featshard.inspection.report import write_report

    write_report(store := Store(arguments.store), arguments.out)
    if missing := summary.missing_text(store):
        print(f"warning: {missing}", file=sys.stderr)
    print(f"Wrote {arguments.out}")
    return 0


def _status(arguments: argparse.Namespace) -> int:
    from featshard import config
    from featshard.config import file as config_file
    from featshard.runs import status

    report = status.status(config.parse(config_file.load(arguments.config), arguments.config))
    print(json.dumps(report) if arguments.json else status.describe_status(report))
    return 0


def _prune(arguments: argparse.Namespace) -> int:
    from featshard import config
    from featshard.config import file as config_file
    from featshard.runs.prune import prune

    print(prune(config.parse(config_file.load(arguments.config), arguments.config), dry=arguments.dry_run))
    return 0


def _verify(arguments: argparse.Namespace) -> int:
    from featshard.inspection.verify import verify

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


def _push(arguments: argparse.Namespace) -> int:
    from featshard.export.push import push

    options = {name: getattr(arguments, name) for name in ("dry_run", "verify", "overwrite")}
    print(push(arguments.store, arguments.url, **options))
    return 0
