"""Summarises what was read from a source and what was not, and warns of what looks misread."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from featshard import audio
from featshard.audio.decode import slack
from featshard.errors import plural
from featshard.format.account import Account
from featshard.items import Item, Origin, is_augmented
from featshard.sources import OpenedSource
from featshard.sources.augmenting import COLUMN_PREFIX
from featshard.sources.columns import SYNONYMS, plain
from featshard.sources.parsing.ids import Repeats
from featshard.sources.parsing.suffixes import media_stem
from featshard.sources.settings import SourceSettings

_FILES_LOOKED_AT = 24
_SAMPLE_CHARACTERS = 100
_ITEMS_COMPARED = 20_000
_HARMLESS_CUT = 0.15  # seconds: a rounded decimal, or an encoder's padding
_UNIT = "(_?(time|m?s|m?secs?|seconds|samples?|frames?))?"
_LOOKS_LIKE = {
    "start": re.compile(
        rf"(^|_)(start|begin|beg|onset|offset)(time)?(_|$)|^(from{_UNIT}|[tx]_?min|t0|tstart|timestamps?)$"
    ),
    "end": re.compile(rf"(^|_)(end|stop|finish)(time)?(_|$)|^((to|until){_UNIT}|[tx]_?max|t1|tend)$"),
    "duration": re.compile(r"(^|_)(dur|duration|length|len)_?(ms|msec|s|secs?|seconds|samples|frames)?$"),
    "text": re.compile(r"text|transcri|sentence|caption|subtitle|words|utterance$|prompt|^txt"),
    "speaker": re.compile(r"speaker|spk|talker|narrator|^reader"),
}
_OTHER_UNIT = re.compile(r"(?i:[_ (](ms|us)\b|msec|milli|sample|frame)|Ms$")
_TIMES = ("start", "end", "duration")
_A_TIME = re.compile(r"-?[\d.,:]+ ?(m?s|sec)?")


class Summarizer:
    """Counts the items as they go by."""

    def __init__(self) -> None:
        self.first: Item | None = None
        self.items = self.with_text = self.with_speaker = 0
        self._by_audio: dict[object, Item] = {}
        self._sharing: tuple[Item, Item] | None = None  # two items with one audio and different text

    def add(self, items: Sequence[Item]) -> None:
        self.first = self.first or next(iter(items), None)
        if self.items < _ITEMS_COMPARED:  # the sample stands for the rest
            self._compare(items)
        self.items += len(items)
        self.with_text += len([item for item in items if item.text])
        self.with_speaker += len([item for item in items if item.speaker])

    def _compare(self, items: Iterable[Item]) -> None:
        for item in () if self._sharing else items:
            # Without a start, a duration does not tell the rows of one file apart.
            span = (item.start, item.duration) if item.start else item.origin and item.origin.samples
            key = (item.audio, item.origin and item.origin.place, span, item.channel, item.speed)
            first = item if item.sources or is_augmented(item) else self._by_audio.setdefault(key, item)
            if (first.text or first.extra) != (item.text or item.extra):
                self._sharing = (first, item)
                return

    def account(
        self,
        opened: OpenedSource,
        source: SourceSettings,
        carried: list[str],
        sample: list[Item],
        openable: list[Item],
    ) -> Account:
        """`openable` are items of the sample whose headers are cheap to read."""
        report = opened.report
        account = Account(
            opened.format,
            self.items,
            self.with_text,
            self.with_speaker,
            {own: " or ".join(report.taken[own]) for own in SYNONYMS if own in report.taken},
            _shown(self.first) if self.first else {},
            carried,
            report.unread_columns,
            dict(sorted(report.unread_files.items(), key=lambda pair: (-pair[1], pair[0]))),
            report.left_out.count,
            dict(report.filtered),
            is_partial=self.items == (source.limit or 0) * source.items_per_original,
        )
        if report.parents:  # their own plans have warned of what looks misread
            account.parents, account.remarks, account.warnings = report.parents, report.remarks, report.notes
            return account
        self._compare(sample)
        account.warnings = [
            *report.notes,
            *_of_shared_audio(self._sharing, account, source),
            *_of_carried_columns(account, source, sample),
            *_of_nested_columns(account, source, sample),
            *_of_numbered_ids(report.shared(Repeats)),
            *_of_text_and_speaker(account, sample),
            *_of_files(account, openable[:: -(-len(openable) // _FILES_LOOKED_AT) or 1], opened),
        ]
        return account


def _shown(item: Item) -> dict[str, Any]:
    values = {name: getattr(item, name) for name in ("id", "audio", "start", "duration", "text", "speaker")}
    if item.origin and item.origin.samples:
        values["samples"] = list(item.origin.samples)
    return {
        name: f"{value[:_SAMPLE_CHARACTERS]}..."
        if isinstance(value, str) and len(value) > _SAMPLE_CHARACTERS
        else value
        for name, value in values.items()
        if value
    }


def _of_shared_audio(
    pair: tuple[Item, Item] | None, account: Account, source: SourceSettings
) -> Iterator[str]:
    is_meant = source.columns.get("start", "") is None or (source.segments and source.segments.by != "time")
    if pair is None or is_meant or ("start" in account.taken and pair[0].duration != pair[1].duration):
        return
    first, second = (item.extra or {} for item in pair)
    times = [
        name for name in first if first[name] != second.get(name) and _A_TIME.fullmatch(str(first[name]))
    ]
    start, end = times if len(times) == 2 else ("NAME", "NAME")
    yield (
        f"the items {pair[0].id!r} and {pair[1].id!r} have the same audio, {pair[0].audio!r}, and different "
        f"{'text' if pair[0].text or pair[1].text else 'columns'}. If each is a part of it, name the columns "
        f"of their times in seconds, as in `columns: {{start: {start}, end: {end}}}`; "
        "if it is meant, say so with `columns: {start: null}`"
    )


def _of_carried_columns(account: Account, source: SourceSettings, sample: list[Item]) -> Iterator[str]:
    """A standard column that `columns` names, or sets aside, has been decided on, and draws no warning."""
    has_span = "start" in account.taken and bool({"end", "duration"} & set(account.taken))
    lacking = {
        "start": "start" not in account.taken,
        "end": not has_span and "end" not in account.taken,
        "duration": not {"end", "duration"} & set(account.taken),
        "text": not account.with_text,
        "speaker": not account.with_speaker,
        "audio": not all(item.origin and any(item.origin.place) for item in sample),
    }
    if source.columns.get("start", "") is None:
        lacking["end"] = False
    wanted = [own for own, lacks in lacking.items() if lacks and own not in source.columns]
    found: dict[str, list[str]] = {}
    for name in (name for name in account.carried if not name.startswith(COLUMN_PREFIX)):
        values = [
            item.extra[name] for item in sample if item.extra and item.extra.get(name) not in (None, "")
        ]
        if own := next((own for own in wanted if values and _looks_like(own, name, values[:100])), None):
            found.setdefault(own, []).append(
                name.removeprefix("original_") if name.removeprefix("original_") in SYNONYMS else name
            )
    if not ("start" in found or "start" in account.taken):  # a length alone only describes
        found.pop("duration", None)
    if times := {own: found.pop(own) for own in SYNONYMS if own in _TIMES and own in found}:
        yield _of_times(times)
    for own, names in found.items():
        if own == "audio":
            yield (
                f"{_subject(names)} like audio, but `{account.taken.get('audio', 'audio')}` is read. "
                f"Choose with `columns: {{audio: {names[0]}}}`"
            )
        else:
            yield (
                f"{_subject(names)} like the {own}, which no item has. "
                f"To take it, set `columns: {{{own}: {names[0]}}}`"
            )


def _of_nested_columns(account: Account, source: SourceSettings, sample: list[Item]) -> Iterator[str]:
    """Text inside a column matters where the item has none, and so do times that cut it up."""
    for name in () if account.with_text or "text" in source.columns else account.carried:
        value = next((item.extra[name] for item in sample if item.extra and item.extra.get(name)), None)
        entry = value[0] if isinstance(value, list) else value
        keys = [key for key in entry if isinstance(key, str)] if isinstance(entry, dict) else []
        found = [key for key in keys if any(_LOOKS_LIKE[own].search(key) for own in ("text", "start"))]
        if found and name not in ("sources", "supervisions"):
            yield (
                f"the carried column `{name}` holds `{found[0]}`, which is not taken. Make that a column, "
                "with one row for each item; or, to leave it, set `columns: {text: null}`"
            )


def _of_numbered_ids(repeats: Repeats) -> Iterator[str]:
    if repeats.counts:
        yield (
            f"{plural(repeats.counts.total(), 'item')} had the id of an earlier one, so a number was added, "
            f"as in '{next(iter(repeats.counts))}~2'. Such ids depend on the order of the source"
        )


def _of_times(times: dict[str, list[str]]) -> str:
    chosen = {own: names[0] for own, names in times.items() if own != "duration" or "end" not in times}
    to_cut = f"To cut by them, set `columns: {{{', '.join(map(': '.join, chosen.items()))}}}`"
    if any(_OTHER_UNIT.search(name) for name in chosen.values()):
        to_cut = f"To cut by them, write them in seconds, as {' and '.join(f'`{own}`' for own in chosen)}"
    return (
        f"{_subject([name for names in times.values() for name in names])} like timing, but no audio is "
        f"cut by that. {to_cut}; if the clips are cut already, say so with "
        f"`columns: {{{', '.join(f'{own}: null' for own in times)}}}`"
    )


def _subject(names: list[str]) -> str:
    listed = ", ".join(f"`{name}`" for name in names[:8])
    return f"the carried column {listed} looks" if len(names) == 1 else f"the carried columns {listed} look"


def _looks_like(own: str, name: str, values: list[Any]) -> bool:
    if own == "audio":
        return _mostly([isinstance(value, str) and media_stem(value) for value in values])
    is_named = _LOOKS_LIKE[own].search(
        plain(re.sub("(?<=[a-z])(?=[A-Z])", "_", name)).removeprefix("original_")
    )
    if own == "text":
        return _mostly([isinstance(value, str) and (is_named or _is_sentence(value)) for value in values])
    if own == "speaker":
        return bool(is_named) and not re.search("gender|age|sex|accent|count|num|embed", name.lower())
    return bool(is_named) and _mostly(
        [isinstance(value, list) or _A_TIME.fullmatch(str(value)) for value in values]
    )


def _mostly(findings: Sequence[object]) -> bool:
    return bool(findings) and sum(map(bool, findings)) >= 0.8 * len(findings)


def _is_sentence(value: str) -> bool:
    return value.count(" ") >= 3 or bool(re.search(r"\w \w.*[.!?]$", value))


def _of_text_and_speaker(account: Account, sample: list[Item]) -> Iterator[str]:
    written = [item for item in sample if item.text]
    looks: dict[str, list[object]] = {
        "numbers": [re.fullmatch(r"[-\d.,:\s]+", item.text) for item in written],
        "names of files": [
            re.fullmatch(r"\S+\.(txt|lab|json|wav|flac|mp3|npy|pt)", item.text) for item in written
        ],
        "ids or speakers": [
            item.text in (item.id, item.speaker) or re.fullmatch(r"[A-Za-z]{1,8}[-_]?\d[-\w]*", item.text)
            for item in written
        ],
        "time marks": [
            re.match(r"\d[\d.:,]* +(--> )?\d[\d.:,]* ", item.text)
            and ("." in item.text[:12] or item.text.startswith("0 "))
            for item in written
        ],
    }
    if kind := next((kind for kind, findings in looks.items() if _mostly(findings)), None):
        way_out = "If it is another column, name that with `columns: {text: NAME}`"
        yield (
            f"the text, from {account.taken.get('text', 'the manifest')}, looks like {kind}, such as "
            f"{written[0].text!r:.60}. {way_out if account.carried else 'It is stored as it is'}"
        )
    elif _mostly([" " not in item.text and _has_sentence(item) for item in written]) and 2 * len(
        {item.text for item in written}
    ) <= len(written):
        yield (
            f"the text has only a few short values, such as {written[0].text!r:.60}, and another column has "
            "sentences. If that is the text, name it with `columns: {text: NAME}`"
        )
    speakers = [item.speaker for item in sample if item.speaker]
    if _mostly([_is_sentence(speaker) for speaker in speakers]):
        yield f"the speaker looks like text, such as {speakers[0]!r:.60}. Check the source's `columns`"


def _has_sentence(item: Item) -> bool:
    return any(isinstance(value, str) and _is_sentence(value) for value in (item.extra or {}).values())


def _of_files(account: Account, items: list[Item], opened: OpenedSource) -> Iterator[str]:
    """Look at a few headers."""
    averaged: Counter[int] = Counter()
    cut, longer = list[str](), list[str]()
    for item in items:
        origin = item.origin or Origin()
        if item.channel is None and not origin.channels:
            layout = audio.stated_layout(item, opened.root)
            averaged[len(origin.averaged) or (layout[1] if layout else 1)] += 1
        said = origin.stated or (item.duration if "start" not in account.taken and not item.start else None)
        seconds = _seconds_of_file(item, opened.root) if said and not item.sources else None
        if said and seconds and seconds > said + (slack(said) if origin.stated else _HARMLESS_CUT):
            (longer if origin.stated else cut).append(
                f"{item.id!r} has {said:g} s, and its file {seconds:.1f} s"
            )
    if (channels := max(averaged, default=1)) > 1:
        yield (
            f"its audio has {channels} channels, which are averaged"
            + (". The microphones of an array then cancel each other in part" if channels > 2 else "")
            + ". To take one, set `channel: 0`; to keep them apart, `channel: all`"
        )
    of_those = f"of the {plural(len(items), 'file')} looked at"
    if longer:
        yield (
            f"the manifest gives too short a duration for {len(longer)} {of_those}: {longer[0]}. "
            "All are read to their end"
        )
    if cut and not opened.report.durations_cut:
        yield (
            f"`duration` cuts {len(cut)} {of_those} short: {cut[0]}. If it only describes them, set "
            "`columns: {duration: null}`; if it is meant, give the rows a `start`"
        )


def _seconds_of_file(item: Item, root: str) -> float | None:
    if item.is_command:
        return None
    origin = item.origin or Origin()
    where = Origin(member=origin.member, gzipped=origin.gzipped, zipped=origin.zipped, cell=origin.cell)
    return audio.estimate_duration(Item(item.id, item.audio, origin=where), root)
