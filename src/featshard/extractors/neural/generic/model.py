"""Runs items through a stock model, in such batches as its probe has shown to change no value."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from featshard.extractors.neural.generic.driver import Driver, time_first
from featshard.extractors.neural.generic.record import Frames, Probe
from featshard.extractors.neural.network import States


class Limits(NamedTuple):
    """Of one call of the model."""

    padding: float  # its longest item over its shortest
    windows: int


def limits_on(device: torch.device) -> Limits:
    """A CPU gains little from a batch, and pays for all padding."""
    return Limits(1.05, 1) if device.type == "cpu" else Limits(1.5, 16)


class Batched:
    def __init__(
        self, call: Driver, probe: Probe, layers: Sequence[int], limits: Limits | None = None
    ) -> None:
        self._call, self._probe = call, probe
        self._limits = limits or limits_on(next(call.module.parameters()).device)
        self._frames = [probe.frames[layer] for layer in layers]
        self._places = [layer - len(probe.frames) for layer in layers]  # the last hidden state always comes

    def __call__(self, waves: Sequence[np.ndarray]) -> States:
        size, clock = self._probe.window, self._frames[-1].clock(self._probe.sample_rate)
        pieces = [
            (item, wave[first : first + (size or len(wave))])
            for item, wave in enumerate(waves)
            for first in range(0, len(wave), size or len(wave))
        ]
        rows: dict[int, list[Tensor]] = {}
        for batch in self._batches([len(piece) for _, piece in pieces]):
            rows |= zip(batch, self._run([pieces[place][1] for place in batch]), strict=True)
        states = States(map(torch.cat, zip(*(rows[place] for place in range(len(pieces))), strict=True)))
        if clock.offset is None:
            states.counts = [len(rows[place][-1]) for place in range(len(pieces))]
        return states

    def _batches(self, lengths: list[int]) -> Iterator[list[int]]:
        probe, last, batch = self._probe, self._probe.frames[-1], list[int]()
        ratio = {"padded": self._limits.padding, "equal": 1.0, "alone": 0.0}[probe.batching]
        for place in sorted(range(len(lengths)), key=lambda place: -lengths[place]):
            if (lengths[place] + (last.offset or 0)) % last.hop < probe.unpadded:
                yield [place]
                continue
            if probe.window and probe.batching == "padded":  # all cost the same
                fits = len(batch) < self._limits.windows
            else:
                fits = not batch or lengths[batch[0]] <= ratio * lengths[place]
            if batch and not fits:
                yield batch
                batch = []
            batch.append(place)
        if batch:
            yield batch

    def _run(self, waves: list[np.ndarray]) -> list[list[Tensor]]:
        """Return each item's rows of each layer."""
        is_padded = not self._probe.window and len({*map(len, waves)}) > 1
        outputs = self._call(waves, pad=is_padded, hidden=self._places != [-1])
        layers = [
            time_first(outputs[at], one.axis) for at, one in zip(self._places, self._frames, strict=True)
        ]
        if self._probe.longest:
            layers = [layer.float().mean(2)[:, None] for layer in layers]
        if len(layers[0]) != len(waves):
            raise ValueError(f"the model gave {len(layers[0])} results for {len(waves)} items")
        return [
            [
                layer[item, : self._count(len(wave), frames, layer.shape[1], is_padded)]
                for layer, frames in zip(layers, self._frames, strict=True)
            ]
            for item, wave in enumerate(waves)
        ]

    def _count(self, samples: int, frames: Frames, found: int, is_padded: bool) -> int:
        """A model that cuts long audio, or counts otherwise than in its probe, is never stored."""
        rate = self._probe.sample_rate
        if (count := frames.clock(rate).frames(samples)) is None:
            if math.isclose(found * frames.hop, samples, abs_tol=rate):
                return found
        elif found == count or (found > count and (is_padded or self._probe.window)):
            return count
        raise ValueError(
            f"the model gave {found:,} frames for {samples / rate:.2f} s, where its probe expects "
            f"{count or round(samples / frames.hop):,}. If it cuts long audio, set `window_seconds`"
        )
