"""Finds the own columns among a manifest's, by their usual names or by the source's `columns`."""

import functools
import re
from collections.abc import Iterable, Mapping
from typing import Any

from featshard.errors import ItemError, suggest

OTHER_NAMES = {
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
_OWN_NAME = {other: own for own, others in OTHER_NAMES.items() for other in (own, *others.split())}


def plain(name: str) -> str:
    """Return a column's name without the differences that typing makes."""
    name = re.sub(r"\s*[(\[](s|sec|seconds)[)\]]$", "", name.strip().lower())
    return re.sub(r"[\s-]+", "_", name)


def has_audio(names: Iterable[str], given: Mapping[str, str | None]) -> bool:
    return any(
        _OWN_NAME.get(plain(name)) == "audio" or plain(name) == plain(given.get("audio") or "audio")
        for name in names
    )


class Columns:
    def __init__(self, given: Mapping[str, str | None]) -> None:
        self._given = given
        self.names_for = functools.lru_cache(256)(self._names_for)

    def rename(self, row: dict[str, Any]) -> dict[str, Any]:
        return dict(zip(self.names_for(tuple(row)), row.values(), strict=True))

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
        for own in OTHER_NAMES:
            found = self._candidates(own, names)
            if len(found) > 1:
                raise ItemError(
                    f"both `{found[0]}` and `{found[1]}` could be `{own}`; "
                    f"choose with `columns: {{{own}: {found[0]}}}`"
                )
            chosen |= dict.fromkeys(found, own)
        return [chosen.get(name) or (f"original_{name}" if name in OTHER_NAMES else name) for name in names]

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
        return exact or [name for name in free if _OWN_NAME.get(plain(name)) == own]
