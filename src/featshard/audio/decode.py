"""One recording's share of an item: decoded, cut, and mixed down to one channel."""

import io
import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import BinaryIO, NamedTuple

import numpy as np
import soundfile
from msgspec import structs

from featshard.audio import channels, flac_kernel, headers, long
from featshard.audio.opening import open_audio
from featshard.audio.recent import Recent
from featshard.audio.sound import Audio, num_samples
from featshard.errors import ItemError
from featshard.items import MAX_ITEM_SECONDS, Item, audio_files, files_stamp

END_TOLERANCE = 0.05  # seconds that a segment may reach past the end; manifests round durations
_LOSSY_END_TOLERANCE = 0.15  # decoders also disagree on whether an encoder's padding counts
# libsndfile seeks exactly in these. In MP3 it trusts a header that may be wrong, and drops speech.
_SEEKABLE = (b"RIFF", b"RIFX", b"RF64", b"riff", b"fLaC", b"FORM", b"NIST", b"caff", b".snd")
_UNKNOWN_LENGTH = 2**62
_BITS = {"PCM_24": 24, "PCM_32": 32, "FLOAT": 32, "DOUBLE": 32}
_SHORTEN = b"embedded-shorten"
_UNSUPPORTED = (
    4,
    18,
)  # libsndfile's errors for an intact file that it cannot decode, such as FLAC of 20 bits


class _Decoded(NamedTuple):
    frames: np.ndarray | long.SampleBuffer  # (samples, channels)
    rate: int
    bits: int
    tolerance: float
    counted_rate: int  # at which other tools count its samples
    warnings: tuple[str, ...] = ()


# What cannot be entered in the middle is decoded once for all its segments.
_recordings: Recent[_Decoded] = Recent(4)


def read(item: Item, root: str) -> Audio:
    if item.is_command:
        recording = _whole(item, root)
    else:
        with open_audio(item, root) as file:
            if audio := _read_whole_flac(file, item) or _read_seekable(file, item, root):
                return audio
        recording = _whole(item, root)
    cut = _in_seconds(item, recording.counted_rate)
    first, count = _span(cut, len(recording.frames), recording.rate, recording.tolerance)
    audio = _cut(recording, first, count, item)
    audio.warnings += [
        *recording.warnings,
        *_longer_than_stated(item, len(recording.frames) / recording.rate),
    ]
    return audio


def _read_whole_flac(file: BinaryIO, item: Item) -> Audio | None:
    stream = flac_kernel.stream_of(headers.peek(file, 0, 64))
    if not stream or stream.samples * stream.channels > long.LONG:
        return None
    is_whole = _span(item, stream.samples, stream.rate)[1] == stream.samples
    if not is_whole or (frames := flac_kernel.decode(file, stream)) is None:
        return None
    audio = channels.mix_down(frames, stream.rate, 16, item, were_integers=True)
    audio.warnings += _longer_than_stated(item, stream.samples / stream.rate)
    return audio


def _read_seekable(file: BinaryIO, item: Item, root: str) -> Audio | None:
    with _seekable(file) as sound:
        if not sound:
            return None
        first, count = _span(item, sound.frames, sound.samplerate)
        rate, bits = sound.samplerate, _BITS.get(sound.subtype, 16)
        if count * sound.channels > long.LONG:
            blocks = partial(_blocks_of_file, item, root, first, count)
            samples = long.LongSamples((count, sound.channels), blocks)
            audio = channels.mix_down_long(samples, rate, bits, item)
        else:
            audio = channels.mix_down(_read_span(sound, first, count), rate, bits, item)
        audio.warnings += _longer_than_stated(item, sound.frames / rate)
        return audio


def _cut(recording: _Decoded, first: int, count: int, item: Item) -> Audio:
    frames, width = recording.frames, recording.frames.shape[1]
    if count * width > long.LONG:
        spans = list(long.spans(first, count, width))
        samples = long.LongSamples((count, width), lambda: (frames[at : at + size] for at, size in spans))
        return channels.mix_down_long(samples, recording.rate, recording.bits, item)
    audio = channels.mix_down(part := frames[first : first + count], recording.rate, recording.bits, item)
    if isinstance(audio.recorded, np.ndarray) and np.may_share_memory(audio.recorded, part):
        audio.recorded = audio.recorded.copy()  # an extractor may write to it
    return audio


def _blocks_of_file(item: Item, root: str, first: int, count: int) -> Iterator[np.ndarray]:
    with open_audio(item, root) as file, _seekable(file) as sound:
        if sound is None:
            raise ItemError("the audio file changed while it was read")
        yield from _blocks(sound, first, count)


def _blocks(sound: soundfile.SoundFile, first: int, count: int) -> Iterator[np.ndarray]:
    _skip_to(sound, first)
    for start, size in long.spans(0, count, sound.channels):
        yield _next_frames(sound, size, start, count)


def exact_length(item: Item, root: str) -> tuple[int, int] | None:
    """Return the item's samples and their rate, where the header can be trusted."""
    if item.is_command:
        return None
    with open_audio(item, root, for_header=True) as file, _seekable(file) as sound:
        return (_span(item, sound.frames, sound.samplerate)[1], sound.samplerate) if sound else None


def stated_duration(item: Item, root: str) -> float | None:
    """Return the seconds of an item with no `duration`, with nothing decoded or run."""
    total = item.origin.stated if item.origin else None
    if total is None and not item.is_command:
        try:
            total, rate = _header_length(item, root)
        except (ItemError, OSError):
            return None  # the job that decodes this item reports why
        item = _in_seconds(item, rate)
    return item.duration or (None if total is None else max(0.0, total - item.start))


def recording_length(item: Item, root: str) -> tuple[int, int]:
    """Return the samples of the item's whole file, and their rate, with nothing decoded."""
    seconds, rate = _header_length(item, root, counted=True)
    if not seconds:
        raise ItemError("the audio has no samples")
    return num_samples(seconds, rate), rate


def _header_length(item: Item, root: str, counted: bool = False) -> tuple[float | None, int]:
    with open_audio(item, root, for_header=not counted) as file:
        with _seekable(file) as sound:
            if sound:
                return sound.frames / sound.samplerate, sound.samplerate
        from featshard.audio import ffmpeg

        seconds, rate = ffmpeg.stated_length(file, counted)
        return seconds, headers.opus_rate(headers.peek(file, 0, 1024)) or rate


def stated_layout(item: Item, root: str) -> tuple[int, int] | None:
    """Return the sample rate and the channels of an item's file, where its header can be read."""
    if item.sources:
        return stated_layout(item.sources[0].item, root)
    if item.is_command:
        return None
    try:
        with open_audio(item, root, for_header=True) as file:
            with _seekable(file) as sound:
                if sound:
                    return sound.samplerate, sound.channels
            from featshard.audio import ffmpeg

            return ffmpeg.stated_layout(file)
    except (ItemError, OSError):
        return None


def check_length(count: int, rate: int) -> None:
    if count <= 0:
        raise ItemError("the audio has no samples")
    if count > MAX_ITEM_SECONDS * rate:
        raise ItemError(f"the item is longer than {MAX_ITEM_SECONDS // 3600} hours; cut it into segments")


@contextmanager
def _seekable(file: BinaryIO, whole: bool = False) -> Iterator[soundfile.SoundFile | None]:
    """Open a file with libsndfile, if it knows the length and seeks exactly."""
    head = headers.peek(file, 0, 1024)
    if not head:
        raise ItemError("the audio file is empty")
    headers.check_other_lengths(file, head)
    wrong = headers.wrong_wav_length(file, whole) if head.startswith(b"RIFF") else None
    if not head.startswith(_SEEKABLE) or _is_shortened(head) or headers.wraps_another_codec(file, head):
        yield None
        return
    file.seek(0)
    source: object
    if wrong:
        source = headers.OpenEndedWav(file, wrong)
    else:  # libsndfile closes the descriptor when it fails to open it, whatever it was told
        source = os.dup(file.fileno()) if isinstance(file, io.FileIO) else file
    sound = None
    try:
        with soundfile.SoundFile(source, closefd=True) as sound:
            if head.startswith(b"NIST"):
                headers.check_sample_count(head, sound.frames)
            yield sound if sound.frames < _UNKNOWN_LENGTH else None
    except soundfile.LibsndfileError as error:
        if sound is None and error.code in _UNSUPPORTED:
            yield None
            return
        cause = error.error_string.removeprefix("Error : ").rstrip(".")
        raise ItemError(f"the audio file is corrupt or truncated ({cause})") from None


def _is_shortened(head: bytes) -> bool:
    return head.startswith(b"NIST") and _SHORTEN in head


def _read_span(sound: soundfile.SoundFile, first: int, count: int) -> np.ndarray:
    _skip_to(sound, first)
    return _next_frames(sound, count, 0, count)


def _skip_to(sound: soundfile.SoundFile, first: int) -> None:
    if first and sound.seekable():
        sound.seek(first)
    elif first:  # GSM and some ADPCM
        for _, size in long.spans(0, first, sound.channels):
            sound.read(size, dtype="int16")


def _next_frames(sound: soundfile.SoundFile, size: int, done: int, count: int) -> np.ndarray:
    frames: np.ndarray = sound.read(size, dtype="float32", always_2d=True)
    if len(frames) < size:
        raise ItemError(f"the audio file is truncated: it holds {done + len(frames):,} of {count:,} samples")
    return frames


def _whole(item: Item, root: str) -> _Decoded:
    if not item.start and item.duration is None and not (item.origin and item.origin.samples):
        return _decode_whole(item, root)
    key = (root, item.audio, item.origin and item.origin.place, files_stamp(audio_files(item), root))
    return _recordings.get(key, lambda: _decode_whole(item, root))


def _decode_whole(item: Item, root: str) -> _Decoded:
    with open_audio(item, root) as file:
        with _seekable(file, whole=item.is_command) as sound:
            if sound:
                buffer, bits = long.SampleBuffer(), _BITS.get(sound.subtype, 16)
                for block in _blocks(sound, 0, sound.frames):
                    buffer.add(block)
                return _Decoded(buffer.finish(), sound.samplerate, bits, END_TOLERANCE, sound.samplerate)
        from featshard.audio import ffmpeg  # PyAV takes 0.2 s to import

        head = headers.peek(file, 0, 1024)
        try:
            frames, rate, bits, warnings = ffmpeg.decode(file)
            headers.check_sample_count(head, len(frames))
        except ItemError as error:
            if not _is_shortened(head):
                raise
            raise ItemError(
                f"it is SPHERE compressed with shorten, and cannot be decoded ({error}); "
                "convert it with `sph2pipe -f wav`"
            ) from None
    return _Decoded(frames, rate, bits, _LOSSY_END_TOLERANCE, headers.opus_rate(head) or rate, warnings)


def _in_seconds(item: Item, rate: int) -> Item:
    if not (item.origin and item.origin.samples):
        return item
    first, end = item.origin.samples
    return structs.replace(item, start=first / rate, duration=end and (end - first) / rate, origin=None)


def _span(item: Item, total: int, rate: int, tolerance: float = END_TOLERANCE) -> tuple[int, int]:
    item = _in_seconds(item, rate)
    if item.origin and item.origin.stated and total / rate < item.origin.stated - slack(item.origin.stated):
        way_out = "correct the manifest, or replace the file"
        if item.origin.stated > 50 * total / rate:
            way_out = "if it counts another unit, set it aside with `columns: {duration: null}`"
        raise ItemError(
            f"the manifest says {item.origin.stated:.3f} s, but the audio ends at {total / rate:.3f} s; "
            + way_out
        )
    first = num_samples(item.start, rate)
    count = total - first if item.duration is None else num_samples(item.duration, rate)
    if first > total or first + count > total + tolerance * rate:
        end = max(first, first + count) / rate
        raise ItemError(
            f"the item reaches to {end:.3f} s, but the audio ends at {total / rate:.3f} s; "
            "correct its `start` and `duration`, or replace the file"
            + (". If a column only describes the files, set `columns: {duration: null}`" if not first else "")
        )
    count = min(count, total - first)
    check_length(count, rate)
    return first, count


def slack(stated: float) -> float:
    """Return how far a length that only describes a file may be off. It is often rounded, or cut short."""
    return 0.02 * stated + (1.0 if stated == int(stated) else 0.5)


def _longer_than_stated(item: Item, seconds: float) -> list[str]:
    stated = item.origin and item.origin.stated
    if not stated or seconds <= stated + slack(stated):
        return []
    return [f"the manifest says {stated:.3f} s, but the audio lasts {seconds:.3f} s; it is read to its end"]
