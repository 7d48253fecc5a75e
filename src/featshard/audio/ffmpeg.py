"""Decoding through FFmpeg's libraries, for the formats that libsndfile lacks or misreads."""

from collections.abc import Iterator
from typing import BinaryIO

import av
import numpy as np

from featshard.audio import headers
from featshard.audio.long import SampleBuffer
from featshard.errors import ItemError, plural

# Audio containers only: FFmpeg also opens playlists, which make it read other files and hosts.
_CONTAINERS = "mp3,ogg,mov,matroska,aac,wav,w64,aiff,au,flac,nistsphere,asf,amr,wv,avi,caf,flv,mpegts"
_OPTIONS = {"format_whitelist": _CONTAINERS}
_BAD_MP3_FRAMES = 3  # tags at the end of an MP3, or between two joined ones, look like damage
_GAP = 0.1  # seconds by which time stamps must run ahead of the samples; less is jitter
_LONGEST_GAP = 3600
_UNTIMED = ("mp3", "aac", "wav", "flac", "nistsphere", "amr", "wv")  # their time stamps are only counted


def _open(file: BinaryIO) -> av.container.InputContainer:
    file.seek(0)
    try:
        container = av.open(_Unnamed(file), mode="r", container_options=_OPTIONS, metadata_errors="ignore")
    except av.FFmpegError:
        raise ItemError("the file is corrupt, or in no known audio format") from None
    if (
        not container.streams.audio
        or not (codec := container.streams.audio[0].codec_context)
        or not codec.sample_rate
    ):
        container.close()
        raise ItemError("the file is corrupt, or has no audio in a known format")
    if codec.name == "flac":  # else a damaged frame is decoded as noise
        codec.options = {"err_detect": "crccheck+explode"}
    return container


class _Unnamed:
    """Hides the file's name, so that the format is found by content and not by suffix."""

    def __init__(self, file: BinaryIO) -> None:
        self.read, self.tell, self._file = file.read, file.tell, file

    def seek(self, offset: int, whence: int = 0) -> int:
        try:
            return self._file.seek(offset, whence)
        except OSError:  # FFmpeg probes before the start of very short files
            return -1


def stated_layout(file: BinaryIO) -> tuple[int, int]:
    with _open(file) as container:
        return container.streams.audio[0].rate, container.streams.audio[0].channels


def stated_length(file: BinaryIO, counted: bool = False) -> tuple[float | None, int]:
    """Return the seconds, if the file states them, and the rate. `counted`: from its packets."""
    with _open(file) as container:
        stream = container.streams.audio[0]
        seconds = None if container.duration is None else container.duration / av.time_base
        if counted and stream.time_base:
            try:
                ends = (p.pts + (p.duration or 0) for p in container.demux(stream) if p.pts is not None)
                seconds = float(max(ends, default=0) * stream.time_base) - _start_of(container)
            except av.FFmpegError as error:
                raise ItemError(f"the audio file is corrupt or truncated ({error.strerror})") from None
        return seconds, stream.sample_rate


def _start_of(container: av.container.InputContainer) -> float:
    return (container.start_time or 0) / av.time_base


def decode(file: BinaryIO) -> tuple[np.ndarray | SampleBuffer, int, int, tuple[str, ...]]:
    """Return all samples, as float32 of shape (samples, channels), their rate and depth, and warnings."""
    warnings, counted, buffer = list[str](), headers.mp3_counts_its_frames(file), SampleBuffer()
    layout: tuple[int, int, str] | None = None
    with _open(file) as container:
        stated = (container.duration or 0) / av.time_base if counted else 0
        try:
            for silence, frame in _timed(container, warnings):
                found = (frame.sample_rate, channels := frame.layout.nb_channels, frame.format.name)
                if (layout := layout or found) != found:
                    raise ItemError(
                        "the sample rate or the channels change within the file; convert it to FLAC"
                    )
                if frame.format.name.startswith("s64"):  # PyAV makes no array of them
                    raise ItemError("its samples are integers of 64 bits; convert it to FLAC")
                block = _to_float(frame.to_ndarray())
                buffer.add(block.T if frame.format.is_planar else block.reshape(-1, channels), silence)
        except av.FFmpegError as error:
            raise ItemError(f"the audio file is corrupt or truncated ({error.strerror})") from None
    if layout is None or not len(buffer):
        raise ItemError("the audio has no samples")
    rate, _, kind = layout
    if (seconds := len(buffer) / rate) < stated - 0.5:
        warnings.append(f"its header says {stated:.3f} s, but it holds {seconds:.3f} s; it may be truncated")
    return buffer.finish(), rate, 24 if kind.startswith("s32") else 16, tuple(warnings)


def _timed(
    container: av.container.InputContainer, warnings: list[str]
) -> Iterator[tuple[int, av.AudioFrame]]:
    """Yield each frame after the samples of silence that put it at its time stamp, as a player does."""
    timed, start = container.format.name not in _UNTIMED, _start_of(container)
    now, gaps, missing, first_gap = 0.0, 0, 0.0, 0.0
    for frame in _frames(container, warnings):
        lag = frame.time - start - now if timed and frame.time is not None else 0
        silence = round(lag * frame.sample_rate) if lag > _GAP else 0
        if silence:
            gaps, missing, first_gap = gaps + 1, missing + lag, first_gap if gaps else now
        if missing > _LONGEST_GAP:
            raise ItemError(f"its time stamps skip over {_LONGEST_GAP:,} s; convert it to FLAC")
        now += (silence + frame.samples) / frame.sample_rate
        yield silence, frame
    if gaps:
        warnings.append(
            f"its time stamps have {plural(gaps, 'gap')}, the first at {first_gap:.2f} s; "
            f"{missing:.2f} s of silence were put there"
        )


def _frames(container: av.container.InputContainer, warnings: list[str]) -> Iterator[av.AudioFrame]:
    bad = 0
    for packet in container.demux(container.streams.audio[0]):
        try:
            yield from packet.decode()
        except av.InvalidDataError:
            bad += 1
            if not container.streams.audio[0].codec_context.name.startswith("mp3") or bad > _BAD_MP3_FRAMES:
                raise
    if bad:
        warnings.append(f"{plural(bad, 'MP3 frame')} could not be decoded: tags, or damage")


def _to_float(samples: np.ndarray) -> np.ndarray:
    if samples.dtype.kind == "f":
        return samples.astype(np.float32, copy=False)
    full_scale = 2 ** (8 * samples.dtype.itemsize - 1)
    centre = full_scale if samples.dtype.kind == "u" else 0
    return (samples.astype(np.float32) - centre) / full_scale
