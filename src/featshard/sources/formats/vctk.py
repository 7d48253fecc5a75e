"""VCTK, and corpora like it: `txt/SPEAKER/ID.txt` mirrors a folder of audio beside it."""

import functools
import re
from collections.abc import Iterator
from pathlib import Path

from featshard.errors import plural
from featshard.items import Item
from featshard.sources.formats import Corpus, Format, Located, Preview, Report, SourceSettings
from featshard.sources.parsing import folders, text

_MICROPHONE = re.compile(r"_mic(\d)$")


def detect(preview: Preview) -> bool:
    if not (preview.path / "txt").is_dir():
        return False
    recordings = (
        (folder.relative_to(top), stem)
        for top in _audio_folders(preview.path)
        for folder, names in preview.at(top).listings[:3]
        for stem in folders.audio_by_stem(names)
    )
    return any(
        (preview.path / "txt" / way / f"{_MICROPHONE.sub('', stem)}.txt").is_file()
        for way, stem in recordings
    )


def _audio_folders(top: Path) -> list[Path]:
    return [folder for folder in sorted(top.glob("[!.]*/")) if folder.name not in ("txt", "__MACOSX")]


def read(path: Path, source: SourceSettings, report: Report) -> Corpus:
    report.took(text="txt/", speaker="the folder")
    return source.root or str(path), _items(folders.require(path), report)


def _items(top: Path, report: Report) -> Iterator[Located]:
    speakers, lacking = _speakers(top / "speaker-info.txt", report), 0
    holding = [
        found
        for found in _audio_folders(top)
        if any(folders.audio_names(names) for _, names in folders.walk(found, report.trial()))
    ]
    for audio_top in holding:
        for folder, names in folders.walk(audio_top, report):
            way, prefix = folder.relative_to(audio_top), folders.prefix(folder, top)
            speaker = way.parts[0] if way.parts else ""
            texts = {folders.composed(name): name for name in folders.names_in(top / "txt" / way)}
            words_in = functools.lru_cache(1)(
                lambda name, way=way: text.whole(top / "txt" / way / name, report)
            )
            for stem, name in folders.audio_by_stem(names).items():
                beside = texts.get(f"{_MICROPHONE.sub('', stem)}.txt")
                lacking += not beside
                microphone = {"microphone": int(found[1])} if (found := _MICROPHONE.search(stem)) else {}
                is_unique = len(holding) == 1 and len(way.parts) < 2 and stem.startswith(speaker)
                item = Item(
                    stem if is_unique else folders.composed(prefix) + stem,
                    prefix + name,
                    words_in(beside) if beside else "",
                    speaker,
                )
                item.extra = microphone | speakers.get(speaker.removeprefix("p"), {}) or None
                yield item, str(folder / name), 0
    if lacking:
        report.note(f"txt/ has no transcript for {plural(lacking, 'audio file')}, whose text is empty")


def _speakers(path: Path, report: Report) -> dict[str, dict[str, str]]:
    """Read the table of `ID AGE GENDER ACCENTS REGION`. Its ids have a `p` in some releases."""
    rows = [line.split() for _, line in text.lines(path, report)] if path.is_file() else []
    if not rows or [name.upper() for name in rows[0][:4]] != ["ID", "AGE", "GENDER", "ACCENTS"]:
        return {}
    return {
        row[0].removeprefix("p"): dict(zip(("age", "gender", "accent"), row[1:], strict=False))
        for row in rows[1:]
    }


FORMAT = Format("vctk", 120, detect, read, has_columns=False, detected_at_top=True)
