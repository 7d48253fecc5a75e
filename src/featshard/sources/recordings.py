"""What an item was made from: its original, if it is a copy, and the recording that it was cut from."""

import os
import re
from collections.abc import Iterator

from featshard.items import Item, recordings_of
from featshard.sources.parsing.suffixes import media_stem
from featshard.sources.report import Located

# The name goes along with an item as a column that no manifest can have, and is removed before it is stored.
_COLUMN = "\0recording"
# ID-0.9 and ID-aug1, and a speed as Lhotse and Kaldi mark it.
_OF_A_COPY = re.compile(r"(?:(?:-|_sp)[0-4]\.\d+|-aug\d+)+$|^sp[0-4]\.\d+-")
_SPAN = re.compile(r"(-\d{7,}){2}(~\d+)?$")


def original_id(item_id: str) -> str:
    return _OF_A_COPY.sub("", item_id)


def recording_of(item: Item, root: str) -> str:
    """Return the path of an item's audio from the root, without its suffix. It survives a move of both."""
    if item.extra and _COLUMN in item.extra:
        return str(item.extra[_COLUMN])
    parts = recordings_of(item)
    first = next((part for part in parts if part.text or part.speaker), parts[0])  # the others may be noise
    origin = first.origin
    if origin and origin.cell:  # a table's rows move between its files as it grows
        return original_id(_SPAN.sub("", original_id(item.id)))
    path = origin.command_files[0] if origin and origin.command_files else first.audio
    path = os.path.normpath(path.replace("\\", "/")).removeprefix(os.path.join(root, ""))  # noqa: PTH118
    if origin and (origin.member or origin.zipped):
        return f"{path}:{origin.zipped.header if origin.zipped else 0}:{origin.member and origin.member[0]}"
    return original_id(media_stem(path) or path)


def name(item: Item, root: str) -> None:
    """Fix an item's recording while its path is the format's own, which other paths do not change."""
    item.extra = (item.extra or {}) | {_COLUMN: recording_of(item, root)}


def named(items: Iterator[Located], root: str) -> Iterator[Located]:
    for located in items:
        name(located[0], root)
        yield located


def unnamed(items: Iterator[Located]) -> Iterator[Located]:
    for located in items:
        item = located[0]
        item.extra = {key: value for key, value in (item.extra or {}).items() if key != _COLUMN} or None
        yield located
