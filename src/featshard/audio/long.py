"""Audio that is too long to hold: its samples stay in a file, and pass through memory in blocks."""

import io
import os
import tempfile
from collections.abc import Callable, Iterator

import numpy as np

LONG = 1 << 24  # samples, of all channels together: 17 minutes of mono at 16 kHz
BLOCK = 1 << 20


def spans(first: int, count: int, channels: int) -> Iterator[tuple[int, int]]:
    """Yield the first sample and the length of each block."""
    step = max(1, BLOCK // channels)
    return ((start, min(step, first + count - start)) for start in range(first, first + count, step))


class LongSamples:
    """Stands for an array. Each pass over its blocks reads them again."""

    def __init__(self, shape: tuple[int, ...], blocks: Callable[[], Iterator[np.ndarray]]) -> None:
        self.shape, self.ndim, self.blocks = shape, len(shape), blocks

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, span: slice) -> "LongSamples":
        first, end, _ = span.indices(len(self))

        def blocks() -> Iterator[np.ndarray]:
            start = 0
            for block in self.blocks():
                if len(part := block[max(0, first - start) : end - start]):
                    yield part
                if (start := start + len(block)) >= end:
                    return

        return LongSamples((end - first, *self.shape[1:]), blocks)

    def copy(self) -> "LongSamples":
        return self


class SampleBuffer:
    """Takes what a decoder gives that cannot seek. Once that is long, it lies under $TMPDIR."""

    def __init__(self) -> None:
        self._file = tempfile.SpooledTemporaryFile(4 * LONG)  # noqa: SIM115 - it closes with this object
        self._on_disk, self.shape = False, (0, 1)

    def add(self, frames: np.ndarray, silence: int = 0) -> None:
        """Append float32 of shape (samples, channels), after some samples of silence."""
        self.shape = (len(self) + silence + len(frames), frames.shape[1])
        if not self._on_disk and len(self) * frames.shape[1] > LONG:
            self._file.rollover()  # where a hole costs nothing
            self._on_disk = True
        self._file.seek(4 * silence * frames.shape[1], io.SEEK_CUR)
        self._file.write(frames.tobytes())

    def finish(self) -> "np.ndarray | SampleBuffer":
        if self._on_disk:
            self._file.flush()
            return self
        self._file.seek(0)
        with self._file:
            return np.frombuffer(self._file.read(), np.float32).reshape(self.shape)

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, span: slice) -> np.ndarray:
        first, end, _ = span.indices(len(self))
        size = 4 * self.shape[1]
        data = os.pread(self._file.fileno(), size * (end - first), size * first)
        return np.frombuffer(data, np.float32).reshape(-1, self.shape[1])

    def __del__(self) -> None:
        self._file.close()
