"""`featshard.run`: the workflow in a child process.

Snakemake wants the main thread, an event loop, the signals and the logging of its process for itself.
"""

import codecs
import os
import re
import select
import shlex
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO, Any

import msgspec
import numpy as np
import yaml

from featshard import config
from featshard.config import file as config_file
from featshard.errors import FeatshardError, explain
from featshard.store import Store
from featshard.workflow.ending import PREFIX

_KEPT_CHARACTERS = 1 << 20
_SHOWN_LINES = 15
_MAX_DEPTH = 32
_PROGRAM = f"""
import sys
from featshard.cli import main
from {__name__} import stop_with_parent
stop_with_parent(int(sys.argv[1]))
main(sys.argv[2:])
"""


def run(given: str | os.PathLike[str] | Mapping[str, Any], arguments: Sequence[str]) -> dict[str, Store]:
    try:
        path = Path(given).expanduser().absolute() if isinstance(given, str | os.PathLike) else None
        values = config_file.load(path) if path else _plain(given)
        settings = config.parse(values, path)
        folders = {name: settings.output / name for name in settings.sources}
        with TemporaryFile() as copy:
            copy.write(b"" if path else yaml.safe_dump(values, sort_keys=False).encode())
            copy.seek(0)
            _run_command(["run", str(path or "-"), *arguments], copy)
    except OSError as error:
        raise FeatshardError(explain(error)) from None
    return {name: Store(folder) for name, folder in folders.items() if (folder / "dataset.yaml").exists()}


def command_line(
    cores: int | None,
    profile: str | os.PathLike[str] | None,
    only: str | Sequence[str],
    redo: str | Sequence[str],
    arguments: Sequence[str],
) -> list[str]:
    if cores is not None and not re.fullmatch(r"all|[1-9]\d*", str(cores)):
        raise FeatshardError(f"`cores` is {cores!r}. Give a whole number from 1 up, or None for all cores.")
    words = [] if cores is None else [f"--cores={cores}"]
    words += [] if profile is None else [f"--profile={Path(profile).expanduser()}"]
    for flag, parts in (("--only", only), ("--redo", redo)):
        words += [f"{flag}={part}" for part in ([parts] if isinstance(parts, str) else parts)]
    return words + (shlex.split(arguments) if isinstance(arguments, str) else list(map(str, arguments)))


def stop_with_parent(parent: int) -> None:
    """In the child: stop the run when its caller dies, as a notebook's kernel does at a restart."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(1)
        for descriptor in (1, 2):  # nobody reads them any more
            os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)
        os.kill(os.getpid(), signal.SIGTERM)

    threading.Thread(target=watch, daemon=True).start()


def _plain(value: object, depth: int = 0) -> Any:
    """Return a config that was given in code as YAML can hold it."""
    if depth > _MAX_DEPTH:
        raise FeatshardError(f"config: it nests deeper than {_MAX_DEPTH} levels. Use plain values.")
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if isinstance(value, str | os.PathLike):
        return str(os.fspath(value))
    if isinstance(value, Mapping):
        return {_plain(key): _plain(inner, depth + 1) for key, inner in value.items()}
    if isinstance(value, Sequence | set | frozenset):
        return [_plain(inner, depth + 1) for inner in value]
    if value is None or type(value) in (bool, int, float):
        return value
    try:
        return _plain(msgspec.to_builtins(value), depth + 1)
    except TypeError:
        raise FeatshardError(
            f"config: {value!r} is no text, number, path, list or dict. "
            "Jobs run in other processes, so give an extractor of your own as `file.py:Class`."
        ) from None


def _run_command(words: Sequence[str], given: IO[bytes]) -> None:
    command = [sys.executable, "-u", "-c", _PROGRAM, str(os.getpid()), *words]
    with subprocess.Popen(
        command,
        env=_environment(),
        stdin=given,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
    ) as child:
        try:
            text = _relay(child)
        except BaseException:
            child.terminate()
            _relay(child)  # it cancels its jobs first
            raise
    if child.returncode:
        raise FeatshardError(_cause(text, child.returncode))


def _environment() -> dict[str, str]:
    """Let the child import what the caller can, such as an extractor in a folder added to `sys.path`."""
    installation = (f"{sys.prefix}/lib", f"{sys.base_prefix}/lib")
    added = [str(Path(folder).absolute()) for folder in sys.path if not str(folder).startswith(installation)]
    return os.environ | {"PYTHONPATH": os.pathsep.join(added), "PYTHONIOENCODING": "utf-8:replace"}


def _relay(child: "subprocess.Popen[bytes]") -> str:
    """Pass the child's output to `sys.stderr`, which a notebook shows, and return the end of it."""
    assert child.stdout
    decode, text = codecs.getincrementaldecoder("utf-8")("replace").decode, ""
    pipe = select.poll()
    pipe.register(child.stdout, select.POLLIN)
    while True:
        has_ended = child.poll() is not None  # the jobs of a killed child may keep the pipe open
        if pipe.poll(200):
            if not (data := os.read(child.stdout.fileno(), 1 << 16)):
                break
            print(piece := decode(data), end="", file=sys.stderr, flush=True)
            text = (text + piece)[-_KEPT_CHARACTERS:]
        elif has_ended:
            break
    child.wait()
    return text


def _cause(text: str, code: int) -> str:
    if code < 0:
        return f"the run was killed ({signal.strsignal(-code)}). Run it again: finished shards are kept."
    _, found, cause = f"\n{text}".rpartition(f"\n{PREFIX}")
    return cause.strip() if found else "\n".join(["Snakemake failed:", *text.splitlines()[-_SHOWN_LINES:]])
