"""What the peers compute for one item alone."""

import functools

import numpy as np
import torch
import transformers as tf


@functools.cache
def stock(folder):
    return tf.AutoModel.from_pretrained(folder).eval()


@torch.inference_mode()
def speech_states(folder, wave):
    """Return transformers' hidden states as (frames, layers, dim), and its last hidden state."""
    model, front_end = stock(folder), tf.AutoFeatureExtractor.from_pretrained(folder)
    if model.config.model_type != "whisper":
        output = model(
            **front_end(wave, sampling_rate=16_000, return_tensors="pt"), output_hidden_states=True
        )
        return torch.stack(output.hidden_states, 2)[0].numpy(), output.last_hidden_state[0].numpy()
    parts = []
    for first in range(0, len(wave), 480_000):
        chunk = wave[first : first + 480_000]
        spectrum = front_end(chunk, sampling_rate=16_000, return_tensors="pt").input_features
        states = model.encoder(spectrum, output_hidden_states=True).hidden_states
        parts.append(torch.stack(states, 2)[0, : -(-len(chunk) // 320)].numpy())
    return np.concatenate(parts), np.concatenate(parts)[:, -1]


@torch.inference_mode()
def tokens(folder, wave, **options):
    front_end = tf.AutoFeatureExtractor.from_pretrained(folder)
    samples = front_end(wave, sampling_rate=front_end.sampling_rate, return_tensors="pt").input_values
    codes = stock(folder).encode(torch.as_tensor(np.asarray(samples)), **options).audio_codes
    return codes.reshape(-1, codes.shape[-1]).T.numpy()


@torch.inference_mode()
def text_states(folder, text):
    ids = tf.AutoTokenizer.from_pretrained(folder)(text, return_tensors="pt").input_ids
    return torch.stack(stock(folder)(ids, output_hidden_states=True).hidden_states, 2)[0].numpy()


def whisper_mel(wave, bins=80):
    front_end = tf.WhisperFeatureExtractor(feature_size=bins)
    return front_end(
        wave, sampling_rate=16_000, truncation=False, padding="max_length" if len(wave) < 480_000 else False
    )["input_features"][0].T[: len(wave) // 160]


def lhotse_feature(name, wave, rate=16_000, **options):
    import lhotse

    config = getattr(lhotse, f"{name}Config")(sampling_rate=rate, **options)
    return getattr(lhotse, name)(config).extract(wave, rate)


def kaldi(name, wave, **options):
    from torchaudio.compliance import kaldi

    return getattr(kaldi, name)(torch.tensor(wave)[None], **options).numpy()
