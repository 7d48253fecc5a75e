"""Tells what was said from the rest of a caption: markup, speakers' labels, and descriptions of sounds."""

import html
import itertools
import re
from collections import Counter

from featshard.timemarks.intervals import Annotation, Interval
from featshard.timemarks.repeats import Cue

_VOICE = re.compile(r"<v(?:\.[^\s<>]*)?\s+([^<>]+)>")
_BREAK = re.compile(r"<br\s*/?>|\\N", re.IGNORECASE)
_MARKUP = re.compile(
    r"<r[tp]\b[^<>]*>[^<]*"  # ruby spells a word a second time
    r"|</?[a-z][^<>]*>|<\s*/?\s*[biu]\s*>|<[\d:.,]+>"
    r"|\{(\\[^{}]*|/?[biu]|[a-z]:[^{}]*)\}",
    re.IGNORECASE,
)
_ENTITY = re.compile(r"&#?\w{1,32};")
_INVISIBLE = re.compile("[\u200b\u200e\u200f\u202a-\u202e\u2066-\u2069\ufeff]")
_SPACE_IN_A_NAME = "\0"  # a voice stays one word, `\0NAME\0`, while repeated words are counted

_NEW_TURN = re.compile(r"^(?:>>+|[-\u2010\u2013\u2014](?![-\d]))\s*")
_NUMBERED = r"(?i:speaker|spk)[ _-]?(?:\d+|[A-Z]\b|\?)"
_SURE_LABEL = re.compile(
    rf"\0(\S+)\0(?!\S)|\[([^][]{{1,60}})\]\s*:|[\[(]({_NUMBERED})[])]:?|({_NUMBERED})\s*:(?!\d)"
)
_POSSIBLE_LABEL = re.compile(
    r"([^\W\d_][^:!?\"\[\]]{0,50}?)\s*(?::(?:\s+|$)|\uff1a)|\[([^][]{1,40})\](?=\s*\w)"
)
_MOST_WORDS_IN_A_NAME = 5
_RECURRING = 3  # times that a name starts a line, to count as a label where most cues have none

_SOUND = re.compile(
    r"\[(?=[^][]{0,40}[^\W\d_])[^][]*\]|[\u2669-\u266c]+"  # not YouTube's `[ __ ]`, which hides a word
    r"|(?:^|(?<=[.!?)\]] ))\((?:[^\W\d_]+[ ,'-]*){1,4}+\)"  # a parenthesis within a sentence was said
)
_WHISPER_TOKEN = re.compile(r"<\|[^|<>]*\|>|\[(_[A-Z]+_\d*|SPEAKER_TURN)\]")


def without_markup(lines: list[str]) -> list[str]:
    """As in WebVTT's own parser, a tag that is not known is dropped too."""
    text = _BREAK.sub("\n", "\n".join(lines).replace("\0", "")).replace("\\h", " ")
    text = _VOICE.sub(lambda match: f"\n\0{_SPACE_IN_A_NAME.join(match[1].split())}\0 ", text)
    text = _INVISIBLE.sub("", _ENTITY.sub(lambda match: html.unescape(match[0]), _MARKUP.sub("", text)))
    return [" ".join(words) for words in map(str.split, text.split("\n")) if words]


def add_cues(found: Annotation, cues: list[Cue]) -> None:
    """Add an interval for each cue. One in which several people speak has no speaker."""
    names = _names(cues)
    for cue in cues:
        turns: list[tuple[str, list[str]]] = []
        for line in re.split(r"\n| (?=>> )", "\n".join(cue.lines)):
            speaker, rest = _labelled(line, names, found)
            if speaker is not None or not turns:
                is_same = turns and not turns[-1][1]  # `<v Ann>- Yes`
                turns.append((speaker or (turns[-1][0] if is_same else ""), []))
            turns[-1][1].extend(rest.split())
        speakers = {speaker for speaker, words in turns if words}
        interval = Interval(
            cue.line, cue.start, cue.end, speaker=speakers.pop() if len(speakers) == 1 else ""
        )
        add_spoken(found, interval, *(" ".join(words) for _, words in turns))
    _end_at_the_next(found)


def add_spoken(found: Annotation, interval: Interval, *turns: str) -> None:
    """Add an interval with the words of these turns, unless they only describe a sound."""
    texts = [" ".join(_WHISPER_TOKEN.sub(" ", turn).split()) for turn in turns]
    sound = next(filter(None, map(_SOUND.search, texts)), None)
    text = " ".join(word for text in texts for word in _SOUND.sub(" ", text).split())
    if sound and not re.search(r"\w", text):
        found.left_out["whose caption only describes a sound"] += 1
        return
    if sound:
        found.warnings.setdefault("sounds", f"descriptions such as {sound[0]!r:.60} are left out of the text")
    found.intervals.append(interval._replace(text=text))


def _labelled(line: str, names: set[str], found: Annotation) -> tuple[str | None, str]:
    """Return the speaker whose turn a line starts ("" if unnamed, None if it starts none), and the rest."""
    turn = _NEW_TURN.match(line)
    speaker, line = ("", line[turn.end() :]) if turn else (None, line)
    if label := _SURE_LABEL.match(line):
        name, rest = _name(label), line[label.end() :].lstrip()
        is_twice = rest.startswith(f"{name}: ")  # `<v Ann>Ann: Yes`
        return name, rest[len(name) + 1 :] if is_twice else _NEW_TURN.sub("", rest)
    if label := _POSSIBLE_LABEL.match(line):
        name, rest = _name(label), line[label.end() :]
        is_capitals = name.isupper() and (not rest.isupper() or turn)
        if name in names or (label[1] and is_capitals and len(name.split()) <= _MOST_WORDS_IN_A_NAME):
            return name, rest
        if label[1] and name.istitle() and len(name.split()) <= _MOST_WORDS_IN_A_NAME:
            found.warnings.setdefault(
                "labels", f"{label[0].strip()!r} is taken as said. If it names the speaker, write `[{name}]:`"
            )
    return speaker, line


def _name(label: re.Match[str]) -> str:
    return label[label.lastindex or 0].replace(_SPACE_IN_A_NAME, " ").strip()


def _names(cues: list[Cue]) -> set[str]:
    """Return what counts as a name in `Ann: Yes` or `[Ann] Yes`, which a sentence may start like too."""
    starts = (_NEW_TURN.sub("", cue.lines[0]) for cue in cues if cue.lines)
    labels = [label for label in map(_POSSIBLE_LABEL.match, starts) if label]
    labels = [label for label in labels if len(_name(label).split()) <= _MOST_WORDS_IN_A_NAME]
    if len(labels) > 1 and len(labels) >= 0.8 * len(cues):  # as in Zoom's transcripts
        return set(map(_name, labels))
    counts = Counter(_name(label) for label in labels if label[1])
    return {
        name for name, count in counts.items() if count >= _RECURRING and (name.istitle() or name.isupper())
    }


def _end_at_the_next(found: Annotation) -> None:
    """Automatic captions leave each line up while the next is spoken, so its words end where that starts."""
    pairs = list(itertools.pairwise(found.intervals))
    overlaps = [one.start < other.start < one.end <= other.end for one, other in pairs]
    if sum(overlaps) > 1 and sum(overlaps) >= 0.7 * len(pairs) and not any(one.speaker for one, _ in pairs):
        found.warnings["overlaps"] = "most cues last into the next, so each is ended where the next starts"
        for place in itertools.compress(range(len(pairs)), overlaps):
            found.intervals[place] = pairs[place][0]._replace(end=pairs[place][1].start)
