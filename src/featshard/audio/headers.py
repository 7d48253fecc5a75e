"""Checks a header's length against the file's: libsndfile passes over a cut-off end in silence."""

import io
import re
import struct
from typing import BinaryIO

from featshard.errors import ItemError

_PLACEHOLDER = 0x7FFF0000  # programs that write to a pipe leave this length or a larger one
_AIFF_PLACEHOLDER = 0x7F000000
_LARGEST_OGG_PAGE = 65_307
_SLACK = 1024  # bytes after the samples that count as padding
# PCM, two ADPCMs, float, A-law, µ-law, GSM, NMS and G.721: the codecs of WAV that libsndfile reads rightly.
_PLAIN_WAV_CODECS = (0x01, 0x02, 0x11, 0x03, 0x06, 0x07, 0x31, 0x38, 0x40)
_EXTENSIBLE = 0xFFFE


def peek(file: BinaryIO, offset: int, size: int) -> bytes:
    file.seek(offset)
    return file.read(size)


def wrong_wav_length(file: BinaryIO, whole: bool) -> int | None:
    """Return where a WAV file holds a length that must be ignored. `whole`: it cannot be truncated."""
    size, offset = file.seek(0, io.SEEK_END), 12
    while offset + 8 <= size:
        name, length = struct.unpack("<4sI", peek(file, offset, 8))
        offset += 8
        if name == b"data":
            if size < offset + length and length < _PLACEHOLDER and not whole:
                raise ItemError(
                    f"the audio file is truncated: it holds {size - offset:,} of {length:,} bytes of samples"
                )
            end = offset + length
            goes_on = size > end + (_SLACK if length else 0) and not (
                _starts_chunk(file, end, size) or _starts_chunk(file, end + length % 2, size)
            )
            return offset - 4 if goes_on else None
        offset += length + length % 2
    return None


def wraps_another_codec(file: BinaryIO, head: bytes) -> bool:
    """Say whether a container that libsndfile opens holds what only FFmpeg decodes, such as MP3 in WAV."""
    if head.startswith(b"caff"):
        return head[28:32] not in (b"lpcm", b"ulaw", b"alaw", b"alac")
    if not head.startswith((b"RIFF", b"RF64")):
        return False
    if head[8:12] == b"AVI ":
        return True
    offset = 12
    while len(chunk := head[offset : offset + 34] if offset < 990 else peek(file, offset, 34)) >= 10:
        name, length, codec = struct.unpack_from("<4sIH", chunk)
        if name == b"fmt ":
            return (
                int.from_bytes(chunk[32:], "little") if codec == _EXTENSIBLE else codec
            ) not in _PLAIN_WAV_CODECS
        if not name.strip(b"\0"):
            break
        offset += 8 + length + length % 2
    return False


def _starts_chunk(file: BinaryIO, offset: int, size: int) -> bool:
    head = peek(file, offset, 8)
    if head.startswith((b"ID3", b"APETAGEX")):
        return True
    return bool(re.match(rb"[\w ]{4}", head)) and offset + int.from_bytes(head[4:], "little") <= size


class OpenEndedWav:
    """A WAV file whose header says that the samples run to the end."""

    def __init__(self, file: BinaryIO, length_offset: int) -> None:
        self.seek, self.tell, self._file = file.seek, file.tell, file
        self._unknown = [*range(4, 8), *range(length_offset, length_offset + 4)]

    def read(self, size: int) -> bytes:
        start = self._file.tell()
        data = bytearray(self._file.read(size))
        for offset in self._unknown:
            if 0 <= offset - start < len(data):
                data[offset - start] = 0xFF
        return bytes(data)


def check_other_lengths(file: BinaryIO, head: bytes) -> None:
    """Refuse an AIFF, RF64 or Ogg file that ends too soon."""
    size, stated = file.seek(0, io.SEEK_END), 0
    if head.startswith(b"FORM"):
        stated = int.from_bytes(head[4:8], "big")
        stated = stated if stated < _AIFF_PLACEHOLDER else 0
    elif head.startswith(b"RF64") and head[12:16] == b"ds64":
        stated = int.from_bytes(head[28:36], "little")
        stated = stated if stated < 2**62 else 0
    elif head.startswith(b"OggS"):
        tail = peek(file, max(0, size - _LARGEST_OGG_PAGE), _LARGEST_OGG_PAGE)
        page = tail[max(0, tail.rfind(b"OggS\0")) :]
        count = page[26] if len(page) > 26 else 0
        stated = size - len(page) + 27 + count + sum(page[27 : 27 + count])
    if size < stated:
        raise ItemError(f"the audio file is truncated: it holds {size:,} of at least {stated:,} bytes")


def mp3_counts_its_frames(file: BinaryIO) -> bool:
    """Say whether there is a Xing header. Without one, a stated length is a guess from the bit rate."""
    head = peek(file, 0, 10)
    tag = 10 + sum(byte << 7 * place for place, byte in enumerate(head[:5:-1])) if head[:3] == b"ID3" else 0
    return bool(re.search(rb"Xing|Info", peek(file, tag, 64)))


def check_sample_count(head: bytes, found: int) -> None:
    """Refuse a SPHERE or FLAC file that gave fewer samples than its header counts."""
    stated = int.from_bytes(head[21:26], "big") % 2**36 if head.startswith(b"fLaC") else 0
    if head.startswith(b"NIST") and (count := re.search(rb"sample_count -i (\d+)", head)):
        stated = int(count[1])
    if found < stated:
        raise ItemError(f"the audio file is truncated: it holds {found:,} of {stated:,} samples")


def opus_rate(head: bytes) -> int | None:
    """Return the rate at which libsndfile reads an Opus file. FFmpeg always gives 48 kHz."""
    if not head.startswith(b"OggS") or (at := head.find(b"OpusHead")) < 0:
        return None
    original = int.from_bytes(head[at + 12 : at + 16], "little")
    return next((rate for rate in (8000, 12_000, 16_000, 24_000) if original <= rate), 48_000)
