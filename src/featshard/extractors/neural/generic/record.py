"""What a probe finds out about a model. It is kept with the output, and in `dataset.yaml`."""

from typing import Literal

import msgspec

from featshard.extractors.records import Clock

VERSION = 1  # raise it when a probe would find something else
OWN_CLASS = "A class of ten lines can run it: see docs/models.md#other-models."

Task = Literal["states", "logits", "tokens"]
Part = Literal["audio_encoder", "base_model", "encoder", "whole"]
Batching = Literal["padded", "equal", "alone"]


class Request(msgspec.Struct, frozen=True):
    """The settings that decide what a probe finds."""

    task: Task
    normalize: bool | None
    own_code: bool


class Frames(msgspec.Struct, frozen=True):
    """One of the tensors that the model returns."""

    width: int
    axis: int  # of time; in a probe with `longest`, of the width
    hop: int | float
    offset: int | None  # n samples give (n + offset) // hop frames; None where no such rule holds

    def clock(self, rate: int) -> Clock:
        return Clock(rate, self.hop, self.offset, slack=None if self.offset is None else 0.25)


class Probe(msgspec.Struct, frozen=True, kw_only=True):
    sample_rate: int
    min_samples: int
    part: Part  # the module that is called
    masks: bool  # whether that call takes the processor's masks
    window: int | None  # samples, where the processor pads or cuts all audio to them
    outputs: list[tuple[int, Frames]]  # with the number of consecutive tensors that are alike
    batching: Batching
    # An item that is fewer samples than this past a new frame is never padded. Parakeet masks that frame.
    unpadded: int = 0
    # In samples, where the output has one shape for all audio. Its mean is then the one frame.
    longest: int | None = None
    codebook_size: int | None = None

    @property
    def frames(self) -> list[Frames]:
        """For hidden states, one for each and then the last hidden state; else one."""
        return [frames for count, frames in self.outputs for _ in range(count)]
