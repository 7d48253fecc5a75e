"""The part of a recipe that stands for a user's class: its name, its options, its code and its data files.

Import statements and options show most files before the class runs. Jobs record what else it imported, and
when one of those files has changed, the fingerprint moves on to another.
"""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import msgspec

from featshard.errors import FeatshardError, suggest_path
from featshard.extractors.user import files, loading, options, syntax
from featshard.extractors.user.observed import CHANGED, Observed
from featshard.extractors.user.watch import Watch
from featshard.util.files import digest, file_digest


class File(msgspec.Struct, array_like=True, frozen=True):
    name: str
    digest: str
    stamp: tuple[int, int, int]


class AsStored(msgspec.Struct, frozen=True):
    """For `store.extractor`: the names under which files that have moved since are in the recipe."""

    module: str = ""
    paths: dict[str, str] = {}  # by option


class Dependencies(msgspec.Struct, frozen=True, kw_only=True):
    key: str  # of the name, the options and the code
    fingerprints: list[str]  # with the data files; then each that replaced the one before. The last holds.
    module: str
    options: str  # see `options.to_text`
    root: str  # where its imports start
    folder: str  # of the config
    code: dict[str, File]  # by path. Here `digest` is of the bytes, and `syntax` has the one that counts.
    syntax: dict[str, str]
    data: dict[str, File]
    is_dynamic: bool  # see `syntax.Source`
    guessed: list[str]  # see `syntax.guessed_files`
    observed: Observed
    untracked_folders: list[str]

    @property
    def fingerprint(self) -> str:
        return self.fingerprints[-1]

    def data_files(self) -> files.DataFiles:
        return _data_files(options.from_text(self.options), Path(self.folder), Path(self.root))

    def digests(self) -> dict[str, str]:
        """Return the files that count, by name, with each folder of `depends_on` as one."""
        given = options.from_text(self.options).get(options.DEPENDS_ON)
        tops = [
            options.portable(text, Path(self.root)).rstrip("/") + "/" for text in options.strings_in(given)
        ]
        parts: dict[str, set[tuple[str, str]]] = {}
        for file in (file for file in self.data.values() if file.name not in self.observed.written):
            name = next((top for top in tops if file.name.startswith(top)), file.name)
            parts.setdefault(name, set()).add((file.name, file.digest))
        return self.syntax | {name: digest(sorted(inner)) for name, inner in parts.items()}

    def changed_since(self, entry: Mapping[str, Any]) -> list[str]:
        """Return the files that differ from those in an earlier `entry`."""
        now, before = self.digests(), entry["files"]
        names = (now.keys() | before.keys()) - self.observed.written.keys()
        return sorted(name for name in names if now.get(name) != before.get(name))

    def entry(self) -> dict[str, Any]:
        """Return what `dataset.yaml` needs, beside the settings, for the class to be found unchanged."""
        exact = {} if options.fit_json(options.from_text(self.options)) else {"options": self.options}
        return {"module": self.module, "folder": self.folder, "files": self.digests(), **exact}


def find(
    loaded: loading.Loaded,
    watch: Watch,
    given: Mapping[str, Any],
    folder: Path,
    known: Mapping[str, Observed],
    as_stored: AsStored,
) -> Dependencies:
    """`watch` has seen the class being made."""
    main, root = loaded.file, syntax.import_root(loaded.file)
    try:
        code = sorted(syntax.imported_files([main] if main.is_file() else [], [root], watch.home))
        names = {path: os.path.relpath(path, root) for path in code}
        meanings = {names[path]: syntax.syntax_digest(path) for path in code}
        module = as_stored.module or loading.module_name(main)
        seen = options.as_seen(loaded.kind, {**given, **as_stored.paths}, root)
        key = digest(module, seen, sorted(("" if p == main else names[p], meanings[names[p]]) for p in code))
        (observed := Observed()).add(known.get(key, Observed()))

        data_files = _data_files(given, folder, root)
        if options.DEPENDS_ON not in options.arguments_for(loaded.kind, given):
            _require_listed(given.get(options.DEPENDS_ON), data_files, folder)
        renamed = {options.portable(given[key], root): was for key, was in as_stored.paths.items()}
        found = {path: renamed.get(name, name) for path, name in data_files.find().items()}
        logs = {name: "" for path, name in found.items() if os.path.realpath(path) in watch.appended}
        observed.add(Observed(written=logs))
        data = {str(path): _file(path, name) for path, name in found.items() if name not in observed.written}
        counted = {(file.name, file.digest) for file in data.values()}
        counted |= {pair for pair in observed.written.items() if pair[1]}
        fingerprints = _fingerprints(digest(key, sorted(counted)), observed, root)

        if fingerprints[-1] not in observed.used:  # a job may find these imported already, by another class
            further = syntax.imported_files(
                [*code, *watch.imported], [root, *loading.foreign_folders()], root
            )
            observed.used[fingerprints[-1]] = digests_of(filter(watch.is_own, further - set(code)), root)
        return Dependencies(
            key=key,
            fingerprints=fingerprints,
            module=module,
            options=options.to_text(given),
            root=str(root),
            folder=str(folder),
            code={str(p): File(names[p], file_digest(p), files.stamp_of(p)) for p in code},
            syntax=meanings,
            data=data,
            is_dynamic=any(syntax.source_of(path).is_dynamic for path in code),
            guessed=sorted(map(str, syntax.guessed_files(code, options.strings_in(given), root) - set(code))),
            observed=observed.only(fingerprints),
            untracked_folders=data_files.untracked_folders(),
        )
    except OSError as error:
        raise FeatshardError(
            f"{error.filename} decides its values, and cannot be read ({error.strerror}). Make it readable."
        ) from None


def digests_of(paths: Iterable[Path], root: Path) -> dict[str, str]:
    """Name a file outside the project in both ways: a move of the project may take it along, or not."""
    return {
        name: syntax.syntax_digest(path)
        for path in sorted(paths)
        for name in (os.path.relpath(path, root), *[str(path)] * (not path.is_relative_to(root)))
    }


def _fingerprints(first: str, observed: Observed, root: Path) -> list[str]:
    """A file that is gone changes nothing: libraries import modules that they have just generated."""
    chain = [first]
    while True:
        used = {n: was for n, was in observed.used.get(chain[-1], {}).items() if n not in observed.written}
        now = {name: syntax.syntax_digest(root / name) for name in used if (root / name).is_file()}
        differing = {
            now.get(name, "") for name, was in used.items() if was == CHANGED or now.get(name, was) != was
        }
        if not differing:
            return chain
        chain.append(digest(chain[-1], sorted(differing), sorted(set(now.values()))))


def _data_files(given: Mapping[str, Any], folder: Path, root: Path) -> files.DataFiles:
    return files.DataFiles(given, [Path.cwd(), folder, root], root)


def _file(path: Path, name: str) -> File:
    stamp = files.stamp_of(path)
    return File(name, files.digest_of(path, stamp), stamp)


def _require_listed(given: object, data_files: files.DataFiles, folder: Path) -> None:
    if not all(isinstance(one, str) for one in (given if isinstance(given, list) else [given or ""])):
        raise FeatshardError(f"`depends_on` is {given!r:.60}. Give a list of files and folders.")
    for text in data_files.missing():
        way_out = suggest_path(folder / text, "Correct it, or remove it from the list.")
        raise FeatshardError(f"`depends_on` lists {text!r}, which is not in {folder}. {way_out}")
