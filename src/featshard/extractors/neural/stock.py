"""Models as transformers' public calls run them. They test our code, and stand in where it fails."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from featshard.errors import FeatshardError
from featshard.extractors.neural import loading, transfer, weights
from featshard.extractors.neural.layers import all_states
from featshard.extractors.neural.network import Model


def _alone(compute: Callable[[np.ndarray], Sequence[Tensor]], layers: Sequence[int]) -> Model:
    """Run items one by one: in a padded batch, most of these models give other values."""

    def model(waves: Sequence[np.ndarray]) -> list[Tensor]:
        by_item = [[states[layer] for layer in layers] for states in map(compute, waves)]
        return [torch.cat(parts) for parts in zip(*by_item, strict=True)]

    return model


def _states(model: Any, inputs: Any) -> list[Tensor]:
    named = {name: torch.as_tensor(np.asarray(value), device=model.device) for name, value in inputs.items()}
    return [state[0] for state in all_states(model(**named, output_hidden_states=True))]


def wav2vec2(
    folder: Path, device: str, layers: Sequence[int], normalize: bool, adapter: Path | None
) -> Model:
    model = loading.load_model(folder, unused=("masked_spec_embed",))
    if adapter:
        _load_adapter(model, adapter)
    model.to(device)
    front_end = loading.import_transformers().Wav2Vec2FeatureExtractor(do_normalize=normalize)
    before_norm: list[Tensor] = []
    if model.config.do_stable_layer_norm:  # in older transformers, `hidden_states` end after the last norm
        model.encoder.layer_norm.register_forward_pre_hook(lambda _, given: before_norm.append(given[0][0]))

    def of_item(wave: np.ndarray) -> list[Tensor]:
        states = _states(model, front_end([wave], sampling_rate=16_000))
        return [*states[:-2], before_norm.pop(), states[-1]] if before_norm else states

    return _alone(of_item, layers)


def _load_adapter(model: Any, file: Path) -> None:
    """transformers' `load_adapter` needs the model's head, which is not loaded here."""
    wanted = [name for name in model.state_dict() if ".adapter_layer." in name]
    try:
        given = {name.removeprefix("wav2vec2."): read for name, read in weights.tensors_in(file).items()}
        model.load_state_dict({name: given[name]() for name in wanted}, strict=False)
    except Exception as error:  # each weight format has errors of its own
        cause = f"{type(error).__name__}: {error!s:.200}"
        raise FeatshardError(
            f"the adapter {file} does not fit its model ({cause}). Fetch it again."
        ) from None


def w2v_bert(folder: Path, device: str, layers: Sequence[int], normalize: bool, bins: int) -> Model:
    model = loading.load_model(folder, unused=("masked_spec_embed",)).to(device)
    front_end = loading.import_transformers().SeamlessM4TFeatureExtractor(bins, num_mel_bins=bins)
    options = {"sampling_rate": 16_000, "do_normalize_per_mel_bins": normalize}
    return _alone(lambda wave: _states(model, front_end([wave], **options)), layers)


def whisper(folder: Path, device: str, layers: Sequence[int], normalize: bool, hop: int) -> Model:
    encoder = loading.load_model(folder, unused=("decoder.",)).get_encoder().to(device)
    front_end = loading.import_transformers().WhisperFeatureExtractor(encoder.config.num_mel_bins)
    size = encoder.config.max_source_positions * hop

    def of_chunk(chunk: np.ndarray) -> list[Tensor]:
        states = _states(encoder, front_end([chunk], sampling_rate=16_000, max_length=size))
        return [state[: -(-len(chunk) // hop)] for state in states]

    def model(waves: Sequence[np.ndarray]) -> list[Tensor]:
        if normalize:
            waves = [(wave - wave.mean()) / np.sqrt(wave.var() + 1e-7) for wave in waves]
        chunks = [wave[first : first + size] for wave in waves for first in range(0, len(wave), size)]
        return _alone(of_chunk, layers)(chunks)

    return model


def codec(folder: Path, device: str, codebooks: Sequence[int], hop: int) -> Model:
    model = loading.load_model(folder, unused=("decoder",)).to(device)
    kind = model.config.model_type
    options = {"bandwidth": model.config.target_bandwidths[-1]} if kind == "encodec" else {}

    def tokens(wave: np.ndarray) -> Tensor:
        samples = np.pad(wave, (0, -len(wave) % hop if kind == "dac" else 0))  # as its front end does
        codes = model.encode(torch.from_numpy(samples).to(device)[None, None], **options).audio_codes
        return codes.reshape(-1, codes.shape[-1], 1).float()

    return _alone(tokens, codebooks)


class Text:
    """Text encoders take a masked batch."""

    def __init__(self, folder: Path, device: Any, dtype: Any, layers: Sequence[int], batched: bool) -> None:
        self._encoder = encoder = loading.load_model(folder, ("pooler.",)).to(device, dtype)
        self._batched = batched
        self._layers, self._padding = layers, getattr(encoder.config, "pad_token_id", None) or 0
        # RoBERTa's positions start after its padding index.
        table = getattr(getattr(encoder, "embeddings", None), "position_embeddings", None)
        self.first_position = 0 if getattr(table, "padding_idx", None) is None else self._padding + 1

    def __call__(self, texts: Sequence[Sequence[int]]) -> list[Tensor]:
        if len(texts) > 1 and not self._batched:
            return [torch.cat(parts) for parts in zip(*(self([text]) for text in texts), strict=True)]
        counts, device = np.array([len(tokens) for tokens in texts]), self._encoder.device
        mask = np.arange(counts.max()) < counts[:, None]
        batch = np.full(mask.shape, self._padding)
        batch[mask] = np.concatenate(texts)
        ids, valid, rows = (transfer.table(values, device) for values in (batch, mask, np.flatnonzero(mask)))
        states = all_states(self._encoder(ids, attention_mask=valid, output_hidden_states=True))
        return [states[layer].flatten(0, 1)[rows] for layer in self._layers]
