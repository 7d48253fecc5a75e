"""Sources that are made from others: their order, and the two steps that `segments: {by: vad}` stands for."""

import graphlib
from collections.abc import Iterable, Mapping
from typing import Any

from msgspec import structs

from featshard.errors import FeatshardError, suggest
from featshard.sources import SourceSettings

MAX_DEPTH = 32  # sources, each made from the one before
_OF_PIECES = ("id", "start", "duration")  # a piece has its own, and its recording's other columns
_READING_KEYS = ("path", "made_from", "prefix", "root", "after", "format", "columns", "encoding")
_SHORTEST_VAD_PIECE = 0.25


def recordings_name(source: str) -> str:
    return f"{source}-recordings"


def vad_name(source: str) -> str:
    return f"{source}-vad"


def vad_feature(source: SourceSettings) -> dict[str, Any]:
    assert source.segments
    return {"extractor": "vad", "max": max(_SHORTEST_VAD_PIECE, source.segments.longest)}


def in_two_steps(name: str, source: SourceSettings) -> dict[str, SourceSettings]:
    """Return the source as a cut, and the source of its whole recordings with their speech."""
    assert source.segments
    of_pieces = {column: wanted for column, wanted in source.where.items() if column in _OF_PIECES}
    portion = source.portion_settings
    is_split_early = portion is not None and portion.by not in _OF_PIECES
    chooses_pieces = (
        of_pieces or (portion and not is_split_early) or source.min_duration or source.max_duration
    )
    whole = SourceSettings(
        **{key: getattr(source, key) for key in _READING_KEYS},
        allow_commands=source.allow_commands,
        channel=None if source.channel == "all" else source.channel,
        where={column: wanted for column, wanted in source.where.items() if column not in of_pieces},
        portion=source.portion if is_split_early else None,
        limit=None if chooses_pieces else source.limit,  # a trial should not listen to the whole corpus
        features=(vad_name(name),),
    )
    blank = SourceSettings(made_from=recordings_name(name))
    pieces = structs.replace(
        source,
        **{key: getattr(blank, key) for key in _READING_KEYS},
        channel="all" if source.channel == "all" else None,
        where=of_pieces,
        portion=None if is_split_early else source.portion,
        segments=structs.replace(source.segments, by=None, at=vad_name(name)),
    )
    return {name: pieces, recordings_name(name): whole}


def check_parents(sources: Mapping[str, SourceSettings]) -> None:
    for name, source in sources.items():
        for parent in (parent for parent in source.parents if parent not in sources):
            others = [other for other in sources if other != name]
            way_out = suggest(parent, others) if others and "/" not in parent else "Name a store with `path`."
            raise FeatshardError(f"`sources.{name}.from` names {parent!r}, which is no source. {way_out}")
        for key in ("format", "encoding") if source.parents else ():
            if getattr(source, key) and not (key == "encoding" and (source.where or source.segments)):
                raise FeatshardError(f"`sources.{name}.{key}` goes with `path`, and not with `from`.")
    graph, depths = {name: source.parents for name, source in sources.items()}, dict[str, int]()
    if circle := cycle_in(graph):
        raise FeatshardError(f"the sources form a cycle: {' is made from '.join(circle)}. Correct `from`.")
    for name in graphlib.TopologicalSorter(graph).static_order():
        depths[name] = 1 + max((depths[parent] for parent in graph[name]), default=0)
        if depths[name] > MAX_DEPTH:
            raise FeatshardError(f"`sources.{name}` ends a chain of over {MAX_DEPTH} sources. Shorten it.")


def cycle_in(graph: Mapping[str, Iterable[str]]) -> list[str]:
    """Return names of which each needs the next, and the last is the first; or none."""
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as error:
        return list(reversed(error.args[1]))
    return []
