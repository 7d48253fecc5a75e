"""Crops that cover the same stretch of time in features of different rates."""

import math
from collections.abc import Mapping, Sequence
from fractions import Fraction

from featshard.format.layout import Layout

_COARSEST_GRID = Fraction(1, 4)  # seconds; beyond it, starts would be too few


class Crop:
    def __init__(self, seconds: float, layouts: Sequence[Layout]) -> None:
        self.seconds = seconds
        self._shifts = {
            layout.name: Fraction(layout.hop).limit_denominator(10_000) / layout.sample_rate
            for layout in layouts
            if layout.hop and layout.sample_rate and layout.varies
        }
        if not self._shifts:
            raise ValueError("`crop` needs a feature with a time axis")
        shifts = self._shifts.values()
        common = Fraction(
            math.lcm(*(shift.numerator for shift in shifts)),
            math.gcd(*(shift.denominator for shift in shifts)),
        )
        self._grid = common if common <= max(_COARSEST_GRID, *shifts) else max(shifts)
        self._frames_per_step = {name: float(self._grid / shift) for name, shift in self._shifts.items()}
        self.frames = {name: max(1, round(seconds / shift)) for name, shift in self._shifts.items()}

    def choose(self, frames: Mapping[str, int], draw: float) -> tuple[float, dict[str, int]]:
        """Return an item's start in seconds and each feature's first frame, for a random `draw` in [0, 1)."""
        last = min(
            int((frames[name] - self.frames[name]) / per_step)
            for name, per_step in self._frames_per_step.items()
        )
        step = int(draw * (max(0, last) + 1))
        firsts = {name: round(step * per_step) for name, per_step in self._frames_per_step.items()}
        return step * self._grid.numerator / self._grid.denominator, firsts
