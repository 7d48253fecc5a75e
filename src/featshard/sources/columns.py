"""Finds the standard columns among a manifest's, by their usual names or by the source's `columns`."""

import functools
import re
from collections.abc import Iterable, Mapping
from typing import Any

from featshard.errors import ItemError, suggest
from featshard.sources.parsing.suffixes import media_stem
from featshard.sources.report import Report

SYNONYMS = {
    "id": "utt_id uttid utterance_id utt key segment_id",
    "audio": "audio_path audio_file audio_filepath audio_filename path file filename file_name filepath "
    "file_path wav wav_path wav_file wav_filename",
    "text": "transcript transcription sentence words wrd",
    "speaker": "speaker_id spk spk_id spkid client_id",
    "start": "offset start_time begin",
    "end": "end_time stop",
    "duration": "dur",
    "channel": "",
}
_STANDARD_NAME = {other: own for own, others in SYNONYMS.items() for other in (own, *others.split())}
# Such a column often only says where a clip once came from. It is taken where it completes a pair of times.
_IN_SECONDS = r"_?(time|t|ts|s|secs?|seconds|time_?(s|secs?|seconds))?"
_HALVES = {
    "start": re.compile(
        rf"((seg|segment|utt|t|time)_?)?(start|begin|beg|onset|from){_IN_SECONDS}|[tx]_?min|t0"
    ),
    "end": re.compile(rf"((seg|segment|utt|t|time)_?)?(end|stop|finish|to|until){_IN_SECONDS}|[tx]_?max|t1"),
}


def plain(name: str) -> str:
    """Return a column's name without the differences that typing makes."""
    name = re.sub(r"\s*[(\[](s|sec|seconds)[)\]]$", "", name.strip().lower())
    return re.sub(r"[\s-]+", "_", name)


def has_audio(names: Iterable[str], given: Mapping[str, str | None]) -> bool:
    return any(
        _STANDARD_NAME.get(plain(name)) == "audio" or plain(name) == plain(given.get("audio") or "audio")
        for name in names
    )


def audio_advice(row: Mapping[str, Any]) -> str:
    """Return how to name the column that holds a row's audio, by the look of its values."""
    paths = ((name, value.get("file") if isinstance(value, dict) else value) for name, value in row.items())
    found = next((name for name, path in paths if isinstance(path, str) and media_stem(path)), "NAME")
    return f"name the column with `columns: {{audio: {found}}}`"


class ColumnMap:
    def __init__(self, given: Mapping[str, str | None], report: Report) -> None:
        self._given, self._report = given, report
        self._also_carried: set[str] = set()
        self.names_for = functools.lru_cache(256)(self._names_for)

    def rename(self, row: dict[str, Any]) -> dict[str, Any]:
        renamed = dict(zip(self.names_for(tuple(row)), row.values(), strict=True))
        if self._also_carried:
            renamed |= {name: row[name] for name in self._also_carried if name in row}
        return renamed

    def require(self, names: Iterable[str]) -> None:
        """Check that the columns which the config names are there."""
        known = list(names)
        for own, name in self._given.items():
            if name and plain(name) not in map(plain, known):
                raise ItemError(
                    f"`columns.{own}` is {name!r}, but there is no such column. {suggest(name, known)}"
                )

    def _names_for(self, names: tuple[str, ...]) -> list[str]:
        chosen: dict[str, str] = {}
        for own in SYNONYMS:
            found = self._candidates(own, names)
            if len(found) > 1:
                raise ItemError(
                    f"both `{found[0]}` and `{found[1]}` could be `{own}`; "
                    f"choose with `columns: {{{own}: {found[0]}}}`"
                )
            chosen |= dict.fromkeys(found, own)
        chosen |= (second := self._second_choices(names, chosen))
        # featshard 0.1 only carried these, and a program may read them from its store by that name.
        self._also_carried.update(name for name in second if name in self._report.stored_columns)
        self._report.took(**{own: name for name, own in chosen.items()})
        return [chosen.get(name) or (f"original_{name}" if name in SYNONYMS else name) for name in names]

    def _second_choices(self, names: tuple[str, ...], chosen: dict[str, str]) -> dict[str, str]:
        free = {plain(name): name for name in names if name not in chosen}
        known = {own: name for name, own in chosen.items()}
        lacking = [own for own in SYNONYMS if own not in known and own not in self._given]
        more = {free["txt"]: "text"} if "text" in lacking and "txt" in free else {}
        if (
            "end" in lacking
            and "onset" in free
            and plain(known.get("start", "")) == "offset"
            and "start" not in self._given
        ):
            return more | {free["onset"]: "start", known["start"]: "end"}
        for own, other in (("start", "end"), ("end", "start")):
            found = [name for key, name in free.items() if _HALVES[own].fullmatch(key)]
            if (
                own in lacking
                and other in known
                and len(found) == 1
                and (own == "start" or "duration" not in known)
            ):
                more[found[0]] = own
        return more

    def _candidates(self, own: str, names: tuple[str, ...]) -> list[str]:
        if own in self._given:
            wanted = self._given[own]
            if wanted is None or wanted in names:
                return [wanted] if wanted else []
            return [name for name in names if plain(name) == plain(wanted)]
        taken = {plain(name) for name in self._given.values() if name}
        free = [name for name in names if plain(name) not in taken]
        if own in free:
            return [own]
        exact = [name for name in free if plain(name) == own]
        return exact or [name for name in free if _STANDARD_NAME.get(plain(name)) == own]
