"""An item in, a waveform out: decode, cut, mix down, resample."""

import os
import struct
import threading
from contextlib import suppress
from dataclasses import dataclass, field
from typing import BinaryIO

import numpy as np
import soundfile
import soxr

from featshard.errors import ItemError
from featshard.items import Item, audio_path

RESAMPLER = "soxr-hq"
END_TOLERANCE = 0.05  # seconds that a segment may reach past the end; manifests round durations
_CANCELLED = 1e-3  # the share of the channels' energy under which their average counts as silence
# libsndfile seeks exactly in these. In MP3 it trusts a header that may be wrong, and drops speech.
_SEEKABLE = (b"RIFF", b"RIFX", b"RF64", b"riff", b"fLaC", b"FORM", b"NIST", b"caff", b".snd")
_UNKNOWN_LENGTH = 2**62
_BITS = {"PCM_24": 24, "PCM_32": 32, "FLOAT": 32, "DOUBLE": 32}


@dataclass
class Audio:
    samples: np.ndarray  # mono float32; full scale is 1
    rate: int
    warnings: list[str] = field(default_factory=list)
    bits: int = 16  # the source's depth: 16 (also for less, and for lossy formats), 24 or 32

    @property
    def duration(self) -> float:
        return len(self.samples) / self.rate

    def at(self, rate: int) -> np.ndarray:
        """Return the samples at `rate`: always `num_samples(duration, rate)` of them."""
        if rate == self.rate:
            return self.samples
        samples = soxr.resample(self.samples, self.rate, rate, quality="HQ")
        count = num_samples(self.duration, rate)
        return np.pad(samples, (0, count - len(samples))) if len(samples) < count else samples[:count]


def num_samples(duration: float, rate: int) -> int:
    return round(duration * rate)


def load(item: Item, root: str) -> Audio:
    """Decode an item. A fault of the file is an ItemError; one of the disk stays an OSError."""
    path = audio_path(item, root)
    with _open(path) as file:
        frames, rate, bits = _read_seekable(file, item) if _is_seekable(file) else _read_stream(file, item)
    if not len(frames):
        raise ItemError("the audio has no samples")
    audio = _mix_down(frames, rate, item.channel)
    audio.bits = bits
    if not np.isfinite(audio.samples).all():
        raise ItemError("the audio holds NaN or infinite samples")
    return audio


def measure(item: Item, root: str) -> float:
    """Return the duration that `load` would give, from the header where that is exact."""
    with _open(audio_path(item, root)) as file, suppress(soundfile.SoundFileError):
        if _is_seekable(file):
            with _sound_file(file) as sound:
                if sound.frames < _UNKNOWN_LENGTH and (
                    count := _span(item, sound.frames, sound.samplerate)[1]
                ):
                    return float(count / sound.samplerate)
    return load(item, root).duration


def estimate_duration(item: Item, root: str) -> float | None:
    """Return the duration that the manifest or the header states, if there is one."""
    if item.duration is not None:
        return item.duration
    try:
        with _open(audio_path(item, root)) as file:
            if _is_seekable(file):
                with _sound_file(file) as sound:
                    total = sound.frames / sound.samplerate if sound.frames < _UNKNOWN_LENGTH else None
            else:
                from featshard import ffmpeg

                total = ffmpeg.stated_duration(file)
    except (ItemError, OSError, soundfile.SoundFileError):
        return None  # the job that decodes this item reports why
    return None if total is None else max(0.0, total - item.start)


def _open(path: str) -> BinaryIO:
    try:
        return open(path, "rb", buffering=0)  # noqa: PTH123
    except (FileNotFoundError, NotADirectoryError):
        raise ItemError("the audio file does not exist") from None
    except IsADirectoryError:
        raise ItemError("the audio path is a folder") from None


def _is_seekable(file: BinaryIO) -> bool:
    head = os.pread(file.fileno(), 1024, 0)
    if not head:
        raise ItemError("the audio file is empty")
    if head.startswith(b"NIST") and b"embedded-shorten" in head:
        return False
    if head.startswith(b"RIFF") and not _wav_states_its_length(file):
        return False
    return head.startswith(_SEEKABLE)


def _wav_states_its_length(file: BinaryIO) -> bool:
    """Check the data chunk's length against the file's: libsndfile passes over a cut-off end."""
    size, offset = os.fstat(file.fileno()).st_size, 12
    while offset + 8 <= size:
        name, length = struct.unpack("<4sI", os.pread(file.fileno(), 8, offset))
        offset += 8
        if name == b"data":
            if length == 0 and size > offset:
                return False
            # Programs that write to a pipe leave a huge placeholder here.
            if size < offset + length and length < 0x7FFF0000:
                raise ItemError(
                    f"the audio file is truncated: it holds {size - offset:,} of {length:,} bytes of samples"
                )
            break
        offset += length + length % 2
    return True


def _sound_file(file: BinaryIO) -> soundfile.SoundFile:
    # libsndfile closes the descriptor when it fails to open it, whatever it was told.
    return soundfile.SoundFile(os.dup(file.fileno()), closefd=True)


def _read_seekable(file: BinaryIO, item: Item) -> tuple[np.ndarray, int, int]:
    try:
        with _sound_file(file) as sound:
            if sound.frames >= _UNKNOWN_LENGTH:
                return _read_stream(file, item)
            first, count = _span(item, sound.frames, sound.samplerate)
            if first:
                sound.seek(first)
            frames = sound.read(count, dtype="float32", always_2d=True)
    except soundfile.LibsndfileError as error:
        cause = error.error_string.removeprefix("Error : ").rstrip(".")
        raise ItemError(f"the audio file is corrupt or truncated ({cause})") from None
    if len(frames) < count:
        raise ItemError(f"the audio file is truncated: it holds {len(frames):,} of {count:,} samples")
    return frames, sound.samplerate, _BITS.get(sound.subtype, 16)


_recording_lock = threading.Lock()
_recording: dict[tuple[object, ...], tuple[np.ndarray, int]] = {}


def _read_stream(file: BinaryIO, item: Item) -> tuple[np.ndarray, int, int]:
    from featshard import ffmpeg  # PyAV takes 0.2 s to import

    if item.start:
        # The segments of one recording follow each other, so keep the last one decoded.
        status = os.fstat(file.fileno())
        key = (file.name, status.st_size, status.st_mtime_ns)
        with _recording_lock:
            if key not in _recording:
                _recording.clear()
                _recording[key] = ffmpeg.decode(file)
            frames, rate = _recording[key]
    else:
        frames, rate = ffmpeg.decode(file)
    first, count = _span(item, len(frames), rate)
    return frames[first : first + count].copy(), rate, 16


def _span(item: Item, total: int, rate: int) -> tuple[int, int]:
    first = num_samples(item.start, rate)
    count = total - first if item.duration is None else num_samples(item.duration, rate)
    if first > total or first + count > total + END_TOLERANCE * rate:
        end = max(first, first + count) / rate
        raise ItemError(
            f"the item reaches to {end:.3f} s, but the audio ends at {total / rate:.3f} s; "
            "correct its `start` and `duration`, or replace the file"
        )
    return first, min(count, total - first)


def _mix_down(frames: np.ndarray, rate: int, channel: int | None) -> Audio:
    channels = frames.shape[1]
    if channel is not None and channel >= channels:
        raise ItemError(f"`channel` is {channel}, but the audio has {channels}; they count from 0")
    if channel is not None or channels == 1:
        return Audio(np.ascontiguousarray(frames[:, channel or 0]), rate)
    audio = Audio(frames.mean(axis=1, dtype=np.float32), rate)
    if np.mean(np.square(audio.samples)) < _CANCELLED * np.mean(np.square(frames)):
        audio.warnings.append("its channels cancel each other, so their average is silence; set `channel`")
    return audio
