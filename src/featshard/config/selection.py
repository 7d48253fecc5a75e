"""The values of `only` and `redo`: SOURCE, FEATURE, or SOURCE/FEATURE/SHARD with `*` for any."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from featshard.config import Config, derived
from featshard.errors import FeatshardError, suggest


@dataclass(frozen=True)
class _Pattern:
    text: str
    source: str = "*"
    feature: str = "*"
    shards: range | None = None


class Selection:
    def __init__(
        self, key: str, texts: str | list[str], sources: Collection[str], names: Mapping[str, Collection[str]]
    ) -> None:
        """`names` has the names that select each stored feature."""
        self._key, self._sources, self._names = key, sources, names
        self._features = list({name: None for own in names.values() for name in own})
        parts = (texts if isinstance(texts, str) else ",".join(texts)).split(",")
        self._patterns = [self._parse(part.strip()) for part in parts if part.strip()]
        self.matched: set[str] = set()  # the patterns that `has` has found a shard for

    def __bool__(self) -> bool:
        return bool(self._patterns)

    def add(self, text: str) -> None:
        self._patterns.append(self._parse(text))

    def has_source(self, source: str) -> bool:
        return not self._patterns or any(pattern.source in ("*", source) for pattern in self._patterns)

    def has(self, source: str, feature: str, shard: int) -> bool:
        if not self._patterns:
            return False
        matches = [p for p in self._matching(source, feature) if p.shards is None or shard in p.shards]
        self.matched.update(f"{self._key}={pattern.text}" for pattern in matches)
        return bool(matches)

    def has_some(self, source: str, feature: str) -> bool:
        return bool(self._matching(source, feature))

    def has_all_shards(self, source: str, feature: str) -> bool:
        return any(pattern.shards is None for pattern in self._matching(source, feature))

    def has_whole(self, name: str, sources: Collection[str]) -> bool:
        """Say whether that very feature is named, with all its shards in each of these sources."""
        whole = {p.source for p in self._patterns if p.feature in ("*", name) and p.shards is None}
        return "*" in whole or (bool(sources) and whole >= set(sources))

    def _matching(self, source: str, feature: str) -> list[_Pattern]:
        names = ("*", *self._names.get(feature, [feature]))
        return [p for p in self._patterns if p.source in ("*", source) and p.feature in names]

    def require_all_in(self, matched: Collection[str]) -> None:
        for text in (f"{self._key}={pattern.text}" for pattern in self._patterns):
            if text not in matched:
                raise FeatshardError(f"`{text}` matches no shard. `featshard status` lists them.")

    def _parse(self, text: str) -> _Pattern:
        parts = text.split("/")
        if parts[0] not in self._sources and parts[0] in self._features:
            parts.insert(0, "*")
        source, feature, shards, *extra = parts + ["*"] * (3 - len(parts))
        numbers = re.fullmatch(r"(\d+)(?:-(\d+))?", shards)
        if source not in ("*", *self._sources):
            problem = (
                f"{source!r} is no source or feature. {suggest(source, [*self._sources, *self._features])}"
            )
        elif feature not in ("*", *self._features):
            problem = f"{feature!r} is no feature. {suggest(feature, self._features)}"
        elif extra or not (numbers or shards == "*"):
            problem = "write SOURCE/FEATURE/SHARD, where SHARD is a number or a range such as 3-7."
        else:
            span = range(int(numbers[1]), int(numbers[2] or numbers[1]) + 1) if numbers else None
            return _Pattern(text, source, feature, span)
        raise FeatshardError(f"`{self._key}={text}`: {problem}")


def selections(config: Config) -> tuple[Selection, Selection]:
    """Return `only` and `redo`. A name selects all its arrays, and a redo what is made from them."""

    def names(name: str) -> list[str]:
        feature = config.features[name]
        return [name, feature.part_of] if feature.part and feature.part_of else [name]

    stored = [name for name, feature in config.features.items() if feature.common.store]
    with_inputs = {
        name: [n for made in config.lineage(name) for n in names(made)] for name in config.features
    }
    of_stores = {name: [name] for source in config.sources for name in config.stores_features(source)}
    only = Selection("only", config.run.only, config.sources, of_stores | {n: names(n) for n in stored})
    for source in config.cut_by_vad:
        if only and only.has_source(source):
            only.add(derived.recordings_name(source))
    return only, Selection("redo", config.run.redo, config.sources, of_stores | with_inputs)
