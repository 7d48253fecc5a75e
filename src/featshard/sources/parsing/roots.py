"""Finds where another toolkit's relative paths start: usually at a recipe's folder, above the manifest."""

import itertools
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from featshard.items import recordings_of, stamp_of
from featshard.sources.archives.paths import ArchivePath, archive_of
from featshard.sources.parsing import commands
from featshard.sources.parsing.suffixes import AUDIO_SUFFIXES, audio_stem
from featshard.sources.report import Corpus, Located, Report
from featshard.sources.settings import SourceSettings

_ITEMS_TRIED = 20
_GOES_ON = re.compile(rf"({'|'.join(map(re.escape, AUDIO_SUFFIXES))})['\"]?[\s,;|]+\S", re.IGNORECASE)


def exists(path: Path) -> bool:
    return path.exists() if archive_of(path) else bool(stamp_of(str(path)))


def rooted(source: SourceSettings, folder: Path, items: Iterator[Located]) -> Corpus:
    """Take `root`, else the nearest of `folder`, its parents and the working folder that has the audio."""
    if source.root:
        return source.root, items
    head = list(itertools.islice(items, _ITEMS_TRIED))
    names = [
        name
        for located in head
        for item in recordings_of(located[0])
        for name in (commands.audio_words(item.audio) if item.is_command else [item.audio])
        if not name.startswith("/") and "\0" not in name
    ]
    candidates = (folder, *folder.parents, Path.cwd())
    root = next((top for top in candidates if any(exists(top / name) for name in names)), folder)
    return str(root), itertools.chain(head, items)


def single_files(items: Iterable[Located], root: str, report: Report) -> Iterator[Located]:
    """Refuse audio that is a file's name with more after it, and not merely a path that is missing."""
    for item, file, line in items:
        found = not (item.is_command or item.sources or "\0" in item.audio) and _GOES_ON.findall(item.audio)
        if not found or exists(ArchivePath(root, item.audio)):
            yield item, file, line
            continue
        cause = (
            "names several files, perhaps one for each channel, where one belongs. Keep one, or join them "
            "as `sox -M` does"
            if all(map(audio_stem, re.split(r"[\s,;|]+", item.audio.strip("[]").replace("'", ""))))
            else "has more than a file's name. If it is a command in wav.scp, end it with `|`"
        )
        report.problem(file, line, f"item {item.id!r}: its audio {item.audio!r:.200} {cause}")
