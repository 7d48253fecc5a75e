"""The best path of a CTC model through given tokens, in memory that does not grow with their product."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

_BLOCK = 1024  # frames between the scores that are kept; those in between are computed again
_BAND = 16_384  # states that are followed at a time: about nine minutes of speech, spelt in letters


def log_softmax(logits: np.ndarray) -> np.ndarray:
    shifted = logits - logits.max(1, keepdims=True)
    return np.asarray(shifted - np.log(np.exp(shifted).sum(1, keepdims=True)))


def frames_needed(tokens: np.ndarray) -> np.ndarray:
    """Return the frames that the tokens from each one on take. A blank must lie between two equal ones."""
    return np.cumsum((1 + np.append(tokens[:-1] == tokens[1:], False))[::-1])[::-1]


class _Scores(NamedTuple):
    """Of the best paths to a run of states."""

    first: int
    values: np.ndarray

    def between(self, first: int, end: int) -> np.ndarray:
        values = np.full(end - first, -np.inf, np.float32)
        low, high = max(first, self.first), min(end, self.first + len(self.values))
        values[low - first : high - first] = self.values[low - self.first : high - self.first]
        return values


def best_path(log_probs: np.ndarray, tokens: np.ndarray, blank: int) -> np.ndarray:
    """Return each frame's state: 2n + 1 for token n, and an even number for a blank.

    The tokens must fit in the frames. The path is exact for up to half as many tokens as `_BAND`.
    """
    labels = np.full(2 * len(tokens) + 1, blank)
    labels[1::2] = tokens
    skips = np.full(len(labels), -np.inf, np.float32)
    skips[1::2] = np.where(tokens != np.append(blank, tokens[:-1]), 0, -np.inf)
    needed = np.append(np.repeat(frames_needed(tokens), 2), 0)
    needed[1::2] -= 1  # frames that must follow a state

    def rows(frame: int, before: _Scores, first: int, end: int) -> Iterator[np.ndarray]:
        return _steps(
            log_probs[frame : frame + _BLOCK], before.between(first, end), labels[first:end], skips[first:end]
        )

    starts = range(0, len(log_probs), _BLOCK)
    kept, first = [_Scores(0, np.zeros(1, np.float32))], 0
    for frame in starts[:-1]:
        end = min(len(labels), first + _BAND)
        *_, values = rows(frame, kept[-1], first, end)
        values = np.where(needed[first:end] > len(log_probs) - frame - _BLOCK, -np.inf, values[2:])
        kept.append(_Scores(first, values - values.max()))
        # Where text and speech differ, the best path so far tends to lag behind the right one.
        first = max(0, min(first + int(values.argmax()) - _BAND // 4, len(labels) - _BAND))

    path, state = np.empty(len(log_probs), np.int64), len(labels) - 1
    for frame, before in zip(reversed(starts), reversed(kept), strict=True):
        first = max(0, state - 2 * _BLOCK - 2)  # no path from further back gets here
        table = [row.copy() for row in rows(frame, before, first, state + 1)]
        may_skip = (skips[first : state + 1] == 0).tolist()
        if frame == starts[-1] and table[-1][-1] <= table[-1][-2]:
            state -= 1
        place = state - first
        for number in reversed(range(len(table) - 1)):
            path[frame + number] = first + place
            skip, step, stay = table[number][place : place + 3].tolist()
            if may_skip[place] and skip > step and skip > stay:
                place -= 2
            elif step > stay:
                place -= 1
        state = first + place
    return path


def _steps(
    log_probs: np.ndarray, scores: np.ndarray, labels: np.ndarray, skips: np.ndarray
) -> Iterator[np.ndarray]:
    """Yield the scores before the first frame, and after each.

    It is one array, changed in place, and starts with two states that no path reaches.
    """
    row = np.concatenate([np.full(2, -np.inf, np.float32), scores])
    skip, step, stay, best = row[:-2], row[1:-1], row[2:], np.empty_like(scores)
    yield row
    for frame in log_probs:
        np.maximum(np.add(skip, skips, out=best), step, out=best)
        np.add(np.maximum(best, stay, out=best), frame[labels], out=stay)
        yield row
