"""Silero VAD, from its makers' ONNX file.

Its convolutions see at most four steps, and take most of the time as such. Here each is one matrix product.
"""

import itertools
from collections.abc import Iterator

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from featshard.extractors.raw import streaming
from featshard.extractors.raw.packaged import PackagedWeights
from featshard.extractors.raw.streaming import Wave
from featshard.util.extras import optional

WEIGHTS = PackagedWeights(
    "silero-vad==6.3", "silero_vad", "data/silero_vad_16k_sequence.onnx", "4a384dbaf19c4ea7", "vad"
)
RATE, FRAME = 16_000, 512
_CONTEXT = 64  # samples of the frame before
_BLOCK = 256 * FRAME
_WINDOW, _STEPS = 256, 4  # of each frame's spectrogram
_STRIDES = (1, 2, 2, 1)
_ONSET_FRAMES = 6  # for which the start of a tone can pass for speech
_GRAPH = """
<ir_version: 8, opset_import: ["" : 16]>
silero (float[N, 4, 256] windows, float[1, 1, 128] h, float[1, 1, 128] c)
    => (float[N, 1] speech, float[1, 1, 128] hn, float[1, 1, 128] cn)
    <int64[1] axis = {1}>
{
    real = MatMul(windows, cosines)
    imaginary = MatMul(windows, sines)
    real2 = Mul(real, real)
    imaginary2 = Mul(imaginary, imaginary)
    power = Add(real2, imaginary2)
    magnitude = Sqrt(power)
    x0 = Flatten(magnitude)
    y0 = Gemm(x0, weight0, bias0)
    x1 = Relu(y0)
    y1 = Gemm(x1, weight1, bias1)
    x2 = Relu(y1)
    y2 = Gemm(x2, weight2, bias2)
    x3 = Relu(y2)
    y3 = Gemm(x3, weight3, bias3)
    x4 = Relu(y3)
    sequence = Unsqueeze(x4, axis)
    states, hn, cn = LSTM<hidden_size = 128>(sequence, W, R, B, , h, c)
    flat = Flatten(states)
    rectified = Relu(flat)
    logit = Gemm(rectified, head, head_bias)
    speech = Sigmoid(logit)
}
"""


class Silero:
    """Threads may share one."""

    def __init__(self) -> None:
        runtime = optional("onnxruntime", "vad", "Silero VAD")
        options = runtime.SessionOptions()
        options.inter_op_num_threads = options.intra_op_num_threads = 1
        self._session = runtime.InferenceSession(_model(), options, ["CPUExecutionProvider"])

    def __call__(self, wave: Wave) -> tuple[np.ndarray, np.ndarray]:
        """Return the probability of speech in each frame, and the frame's power."""
        blocks = [(found, frames.var(1)) for found, frames in self._blocks(wave, _BLOCK)]
        probabilities, powers = zip(*blocks, strict=True)
        return np.concatenate(probabilities), np.concatenate(powers)

    def hears_speech(self, samples: np.ndarray) -> bool:
        """Say whether there is any. Silero misses faint speech, so that is tried again, louder."""
        peak = float(np.abs(samples - samples.mean()).max())
        forms = [samples, (samples - samples.mean()) * (0.5 / peak)] if 0 < peak < 0.25 else [samples]
        least = max(1, min(_ONSET_FRAMES + 1, len(samples) // FRAME // 2))
        for form in forms:
            counts = ((found >= 0.5).sum() for found, _ in self._blocks(form, 32 * FRAME))
            if any(total >= least for total in itertools.accumulate(counts)):
                return True
        return False

    def _blocks(self, wave: Wave, size: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield the probabilities of some frames, and their samples."""
        hidden = cell = np.zeros((1, 1, 128), np.float32)
        before = np.zeros(_CONTEXT, np.float32)
        for block in streaming.read_spans(wave, ((n, n + size) for n in range(0, len(wave), size))):
            samples = np.concatenate([before, block, np.zeros(-len(block) % FRAME)], dtype=np.float32)
            frames = sliding_window_view(samples, _CONTEXT + FRAME)[::FRAME]
            mirrored = np.concatenate([frames, frames[:, -2 : -2 - _CONTEXT : -1]], 1)
            windows = np.ascontiguousarray(sliding_window_view(mirrored, _WINDOW, 1)[:, :: _WINDOW // 2])
            found, hidden, cell = self._session.run(None, {"windows": windows, "h": hidden, "c": cell})
            yield found[:, 0], frames[:, _CONTEXT:]
            before = samples[-_CONTEXT:]


def _model() -> bytes:
    onnx = optional("onnx", "vad", "Silero VAD")
    graph = onnx.load(WEIGHTS.path()).graph
    given = {one.name: onnx.numpy_helper.to_array(one) for one in graph.initializer}
    lstm = next(node for node in graph.node if node.op_type == "LSTM")
    weights = {name: given[source] for name, source in zip("WRB", lstm.input[1:], strict=False)}
    weights["cosines"], weights["sines"] = np.split(given["stft.forward_basis_buffer"][:, 0].T, 2, 1)
    weights["head"], weights["head_bias"] = given["output.weight"][0], given["output.bias"]
    steps = _STEPS
    for number, stride in enumerate(_STRIDES):
        weights[f"weight{number}"] = _as_matrix(given[f"encoder.{number}.weight"], steps, stride)
        steps = -(-steps // stride)
        weights[f"bias{number}"] = np.tile(given[f"encoder.{number}.bias"], steps)
    model = onnx.parser.parse_model(_GRAPH)
    model.graph.initializer.extend(onnx.numpy_helper.from_array(one, name) for name, one in weights.items())
    return bytes(model.SerializeToString())


def _as_matrix(kernel: np.ndarray, steps: int, stride: int) -> np.ndarray:
    """Return a convolution of three taps, with a zero at each end, as a map between (steps * channels)."""
    centres = range(0, steps, stride)
    matrix = np.zeros((steps + 2, kernel.shape[1], len(centres), len(kernel)), np.float32)
    for place, centre in enumerate(centres):
        matrix[centre : centre + 3, :, place] = kernel.T
    return matrix[1:-1].reshape(steps * kernel.shape[1], -1)
