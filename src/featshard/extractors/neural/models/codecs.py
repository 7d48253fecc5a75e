"""The encoders of EnCodec, DAC and Mimi on a tape. transformers loads their modules."""

import math
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import numpy as np
import torch
from torch import Tensor

from featshard.extractors.neural import runtime, transfer
from featshard.extractors.neural.checkpoint import Unsupported
from featshard.extractors.neural.models.codec_tape import Tape, TapeConvolution
from featshard.extractors.neural.ops.plain import Plain

Step = Callable[[Tape], Tape]


class CodecEncoder:
    def __init__(self, model: Any, ops: Plain, codebooks: Sequence[int], hop: int, most_samples: int) -> None:
        self._ops, self._codebooks, self._hop, self._most_samples = ops, codebooks, hop, most_samples
        self._config, self._quantizer = model.config, model.quantizer.to(ops.device)
        self._gap, self._steps_per_frame = 1, hop  # each convolution updates both
        parts = [model.encoder]
        if type(model.encoder).__name__ == "MimiEncoder":  # before transformers 5.27, only the convolutions
            parts += [model.encoder_transformer, model.downsample]
        self._encode = self._chain(*parts)

    def _chain(self, *modules: Any) -> Step:
        steps = [self._step(module) for module in modules]
        return lambda tape: reduce(lambda result, step: step(result), steps, tape)

    def _residual(self, modules: Sequence[Any], shortcut: Sequence[Any]) -> Step:
        inner, outer = self._chain(*modules), self._chain(*shortcut)
        return lambda tape: inner(tape).map(lambda values: values.add_(outer(tape).values))

    def _step(self, module: Any) -> Step:
        match type(module).__name__:
            case "EncodecEncoder" | "MimiEncoder":
                return self._chain(*module.layers)
            case "MimiEncoderModel":
                return self._chain(module.encoder_seanet, module.encoder_transformer, module.downsample)
            case "DacEncoder":
                return self._chain(module.conv1, *module.block, module.snake1, module.conv2)
            case "DacEncoderBlock":
                units = (module.res_unit1, module.res_unit2, module.res_unit3)
                return self._chain(*units, module.snake1, module.conv1)
            case "EncodecResnetBlock" | "MimiResnetBlock":
                return self._residual(module.block, [module.shortcut])
            case "DacResidualUnit":
                return self._residual([module.snake1, module.conv1, module.snake2, module.conv2], [])
            case "EncodecConv1d" | "MimiConv1d" if not hasattr(module, "norm"):
                total = int(module.padding_total)
                return self._convolution(
                    module.conv, total - (0 if module.causal else total // 2), module.pad_mode
                )
            case "Conv1d":
                return self._convolution(module, module.padding[0], "constant")
            case "ELU" | "Identity":
                return lambda tape: tape.map(module)
            case "Snake1d":
                alpha = module.alpha.flatten().to(self._ops.device)
                return lambda tape: tape.map(partial(self._ops.snake, alpha=alpha))
            case "EncodecLSTM":
                lstm = module.lstm.to(self._ops.device, self._ops.dtype)
                return lambda tape: tape.causal(lambda x: lstm(x.transpose(0, 1))[0].transpose(0, 1) + x)
            case "MimiTransformerModel":
                module.to(self._ops.device).layers.to(self._ops.dtype)  # rotary frequencies stay in float32
                return lambda tape: tape.causal(partial(_transform, module))
        raise Unsupported(f"its encoder has a {type(module).__name__}")

    def _convolution(self, conv: Any, left: int, mode: str) -> Step:
        step = TapeConvolution(conv, left, mode, self._ops)
        self._gap = max(self._gap, -(-(step.span - 1) // self._steps_per_frame))
        self._steps_per_frame //= step.stride
        return step

    def latents(self, waves: Sequence[np.ndarray]) -> Tape:
        hop, lengths = self._hop, np.array([len(wave) for wave in waves])
        frames = -(-lengths // hop)
        ends = np.cumsum(frames + self._gap)
        starts, size = (ends - frames) * hop, self._ops.rounded(int(ends[-1]) + self._gap + 1) * hop
        samples = transfer.tape(waves, starts, size, self._ops.device).to(self._ops.dtype)
        whole_frames = self._config.model_type == "dac"  # its front end pads to them
        return self._encode(Tape(samples[:, None], starts, frames * hop if whole_frames else lengths))

    def __call__(self, waves: Sequence[np.ndarray]) -> list[Tensor]:
        """Return the tokens of each codebook as floats, with NaN where the encoder overflowed."""
        if len(waves) > 1 and sum(map(len, waves)) > self._most_samples:
            halves = self(waves[: len(waves) // 2]), self(waves[len(waves) // 2 :])
            return [torch.cat(parts) for parts in zip(*halves, strict=True)]
        tape = self.latents(waves)
        with runtime.computing(self._ops.device):  # the search for the nearest code stays in float32
            tokens = self._quantise(tape.values.float().T[None]).float()
        tokens.masked_fill_(~tape.values.isfinite().all(1), math.nan)
        tokens = tokens[:, tape.rows()[0]]
        return [tokens[number, :, None] for number in self._codebooks]

    def _quantise(self, latents: Tensor) -> Tensor:
        """Return (at least the wanted codebooks, frames)."""
        config, count = self._config, max(self._codebooks) + 1
        if config.model_type == "dac":
            return self._quantizer(latents, count)[1][0]
        if config.model_type == "mimi":
            return self._quantizer.encode(latents, max(count, config.num_semantic_quantizers))[:, 0]
        kilobits = (count + 0.5) * math.log2(config.codebook_size) * config.frame_rate / 1000
        return self._quantizer.encode(latents, kilobits)[:, 0]


def _transform(transformer: Any, x: Tensor) -> Tensor:
    """Run Mimi's transformer. Left to make its own mask, it would wait for the device."""
    steps = torch.arange(x.shape[1], device=x.device)
    behind = steps[:, None] - steps
    hidden = (behind < 0) | (behind >= (transformer.config.sliding_window or len(steps)))
    mask = x.new_zeros(hidden.shape).masked_fill_(hidden, -math.inf)[None, None]
    return transformer(x, attention_mask=mask, use_cache=False)[0]
