"""The own format as JSON Lines: one object per line, with `id` and `audio`."""

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import msgspec
from msgspec import Meta

from featshard.errors import FeatshardError, ItemError, Problems
from featshard.items import MAX_ITEM_SECONDS, Item
from featshard.sources import rows, text
from featshard.sources.base import Located, Reader, SourceSettings, place


class _PlainRow(msgspec.Struct, forbid_unknown_fields=True, gc=False):
    """A row that needs no conversion. Checking it in C makes millions of rows several times faster."""

    id: Annotated[str, Meta(min_length=1)]
    audio: Annotated[str, Meta(min_length=1)]
    text: str = ""
    speaker: str = ""
    start: Annotated[float, Meta(ge=0, le=rows.MAX_SECONDS)] = 0.0
    duration: Annotated[float, Meta(gt=0, le=MAX_ITEM_SECONDS)] | None = None
    channel: Annotated[int, Meta(ge=0, le=int(rows.MAX_SECONDS))] | None = None


def detect(path: Path) -> bool:
    return path.is_file() and (".jsonl" in path.suffixes or text.first_line(path).startswith("{"))


def read(source: SourceSettings, problems: Problems) -> Reader:
    path = Path(source.path)
    if not path.is_file():
        raise FeatshardError(f"{path} is not a file. Give the JSON Lines manifest itself.")
    return Reader(source.root or str(path.parent), _items(path, problems))


def _items(path: Path, problems: Problems) -> Iterator[Located]:
    decode_plain, file = msgspec.json.Decoder(_PlainRow).decode, str(path)
    plain = True
    for number, line in text.lines(path, problems):
        if plain:
            try:
                row = decode_plain(line)
            except (msgspec.DecodeError, RecursionError):
                plain = False  # the other rows will be like this one
            else:
                item = Item(
                    row.id, row.audio, row.text, row.speaker, row.start or 0.0, row.duration, row.channel
                )
                yield item, file, number
                continue
        try:
            yield rows.to_item(_parse(line)), file, number
        except ItemError as error:
            problems.add(f"{place(file, number)}: {error}")


def _parse(line: str) -> dict[str, object]:
    try:
        row = msgspec.json.decode(line)
    except msgspec.DecodeError as error:
        raise ItemError(f"{error}; each line must be one whole JSON object") from None
    except RecursionError:
        raise ItemError(f"it nests deeper than {rows.MAX_NESTING} levels; flatten it") from None
    if not isinstance(row, dict):
        raise ItemError('each line must be one JSON object, such as {"id": "a", "audio": "a.wav"}')
    return row
