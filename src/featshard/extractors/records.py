"""What the rest of the program knows of an extractor. It is plain data, and travels to the jobs."""

from typing import Literal

import msgspec

from featshard.format.encodings import Kind

Shape = tuple[int | None, ...]  # as `dataset.yaml` gives it: None for a first axis whose length varies
FLOAT_DTYPES = ("float32", "float16")
TOKEN_DTYPES = ("int32", "uint16", "int16", "uint8", "float32")


class Input(msgspec.Struct, frozen=True, kw_only=True):
    """What is read of each item."""

    sample_rate: int | None = None  # of the waveform; None where no audio is read
    min_samples: int = 1
    max_seconds: float | None = None  # `check` refuses longer audio, and the plan warns of it
    too_long: str = ""  # the way out
    per_source: bool = False  # the sources of a mixture, in place of the mix
    text: bool = False
    columns: tuple[str, ...] = ()
    marks_path: str | None = None  # the item's file of time marks, under this path
    arrays: int = 0  # how many features it takes through `from`
    kinds: tuple[Kind, ...] = ("array",)  # what those may give


class Clock(msgspec.Struct, frozen=True):
    """How frames lie in time: n samples give (n + offset) // hop of them."""

    sample_rate: int
    hop: int | float
    offset: int | None = None  # None: the count is known only roughly
    slack: float | None = 0.25  # seconds that a rough count may be off; None: the extractor checks it
    centred: bool = False  # frame n lies around sample n * hop

    @property
    def first_centre(self) -> int:
        """The sample in the middle of frame 0. A negative offset is that of a window with no padding."""
        return 0 if self.centred else int(self.hop - min(self.offset or 0, 0)) // 2

    def frames(self, num_samples: int) -> int | None:
        return None if self.offset is None else max(0, int((num_samples + self.offset) // self.hop))


class Output(msgspec.Struct, frozen=True, kw_only=True):
    """The array of each item. For text and time marks, take `TEXT` and `MARKS` below."""

    frame_shape: tuple[int, ...] | None  # such as (80,); None where only the arrays show it
    framed: bool = True  # False: the array is one frame, with no axis for frames
    clock: Clock | None = None  # None where the first axis is not time
    dtypes: tuple[str, ...] = FLOAT_DTYPES  # those that make sense; the first is the default
    encoding: str | None = None  # where the extractor leaves no choice
    pad_value: float = 0.0
    allow_nan: bool = False
    frames_per_second: float = 0.0  # with the next two: a guess for the plan, where there is no clock
    frames_per_character: float = 0.0
    least_frames: int = 1

    @property
    def kind(self) -> Kind:
        return "text" if self.encoding == "text" else "marks" if self.encoding == "marks" else "array"

    @property
    def shape(self) -> Shape | None:
        if self.frame_shape is None:
            return None
        return (None, *self.frame_shape) if self.framed else self.frame_shape

    def with_channels(self, channels: int) -> "Output":
        shape = None if self.frame_shape is None else (channels, *self.frame_shape)
        return msgspec.structs.replace(self, frame_shape=shape)

    def expected_frames(self, text: str, duration: float) -> float:
        if self.clock:
            return duration * self.clock.sample_rate / self.clock.hop
        return max(
            self.least_frames, duration * self.frames_per_second + len(text) * self.frames_per_character
        )


class Resources(msgspec.Struct, frozen=True, kw_only=True):
    """How it is best run."""

    gpu: Literal["never", "able", "prefers"] = "able"  # `device: auto` means a GPU for "prefers"
    extras: bool = False  # it has no model, and yet needs more than featshard's own dependencies
    itemwise: bool = False  # on CPU, several threads may each compute an item, and batches gain nothing
    leads: bool = False  # other kinds of extractors may join its pass, so it is set up before them
    pads: bool = True  # each item of a batch costs as much as the longest; False: lengths add up
    cpu_batch_seconds: float = 30.0  # larger batches leave the cache
    gpu_batch_seconds: float = 240.0
    batches_per_window: int = 4  # items are sorted by length within a window, and written in their own order
    # Guesses for `shards_per_job: auto`, until a job has been timed. Speeds are in times real time.
    start_seconds: float = 0.5
    cpu_speed: float = 1500.0
    gpu_speed: float = 5000.0


# The extractor returns a str, or a list of marks. They are stored as bytes, which count as the frames.
TEXT = Output(frame_shape=None, dtypes=("uint8",), encoding="text", frames_per_second=15.0)
MARKS = Output(frame_shape=None, dtypes=("uint8",), encoding="marks", frames_per_second=150.0)
ITEMWISE = Resources(itemwise=True, pads=False)
MODEL = Resources(gpu="prefers", pads=False, start_seconds=15.0, cpu_speed=20.0)
