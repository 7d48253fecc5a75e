"""What the peers compute for one item alone."""

import functools

import numpy as np
import torch
import transformers as tf
from packaging.version import Version


@functools.cache
def stock(folder):
    return tf.AutoModel.from_pretrained(folder).eval()


@torch.inference_mode()
def speech_states(folder, wave):
    """Return transformers' hidden states as (frames, layers, dim), and its last hidden state."""
    model, front_end = stock(folder), tf.AutoFeatureExtractor.from_pretrained(folder)
    if model.config.model_type != "whisper":
        last = []
        with model.encoder.layers[-1].register_forward_hook(lambda *given: last.append(given[2])):
            inputs = front_end(wave, sampling_rate=16_000, return_tensors="pt")
            output = model(**inputs, output_hidden_states=True)
        states = list(output.hidden_states)
        if Version(tf.__version__) < Version("5.17"):  # there, the last of them may have one more norm
            states[-1] = last[0][0] if isinstance(last[0], tuple) else last[0]
        return torch.stack(states, 2)[0].numpy(), output.last_hidden_state[0].numpy()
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


def gan_spectrum(wave, n_fft=1024, hop=256, win=None):
    """Magnitudes as HiFi-GAN and BigVGAN frame them: mirrored by (n_fft - hop) / 2, and not centred."""
    padded = torch.tensor(np.pad(wave, (n_fft - hop) // 2, "reflect"))
    window = torch.hann_window(win or n_fft, dtype=padded.dtype)
    return (
        torch.stft(padded, n_fft, hop, len(window), window, center=False, return_complex=True).abs().T.numpy()
    )


def gan_mel(wave, rate=22_050, bins=80, low=0, high=8000, n_fft=1024, **frames):
    from librosa.filters import mel

    filters = mel(sr=rate, n_fft=n_fft, n_mels=bins, fmin=low, fmax=high)
    return np.log((np.sqrt(gan_spectrum(wave, n_fft, **frames) ** 2 + 1e-9) @ filters.T).clip(min=1e-5))


def transformed(name, wave, **options):
    import torchaudio

    return getattr(torchaudio.transforms, name)(**options)(torch.tensor(wave)).detach().numpy().T


def vocos_mel(wave):
    """torch cannot mirror more samples than there are, so NumPy does what `center=True` would."""
    options = {"sample_rate": 24_000, "n_fft": 1024, "hop_length": 256, "n_mels": 100, "power": 1}
    is_long = len(wave) > 512
    padded = wave if is_long else np.pad(wave, 512, "reflect")
    return np.log(transformed("MelSpectrogram", padded, center=is_long, **options).clip(min=1e-7))


MELS = {"hifigan": gan_mel, "bigvgan": lambda wave: gan_mel(wave, 24_000, 100, high=None), "vocos": vocos_mel}


def pyin(wave, rate=22_050):
    """librosa's own pitch track, on HiFi-GAN's frames."""
    import librosa

    padded = np.pad(wave.astype(np.float64), 662 - 128)
    options = {"fmin": 50, "fmax": 1100, "frame_length": 1324, "hop_length": 256, "resolution": 0.25}
    return librosa.pyin(padded, sr=rate, center=False, fill_na=0, beta_parameters=(2, 8), **options)[0]


def praat_pitch(wave, rate=22_050):
    """Praat's own pitch track, on HiFi-GAN's frames."""
    import parselmouth

    frames, hop = len(wave) // 256, 256 / rate
    padded = np.pad(wave.astype(np.float64), 662 - 128)[: 256 * (frames - 1) + 1324]
    track = parselmouth.Sound(padded, rate).to_pitch_ac(hop, pitch_floor=50, pitch_ceiling=1100)
    return track.selected_array["frequency"]


def hubert_mfcc(wave):
    """The features of HuBERT's first iteration, by torchaudio."""
    from torchaudio.functional import compute_deltas

    cepstra = torch.tensor(kaldi("mfcc", wave, use_energy=False).T)
    return torch.cat([cepstra, deltas := compute_deltas(cepstra), compute_deltas(deltas)]).T.numpy()


@torch.inference_mode()
def x_vector(folder, wave):
    inputs = tf.AutoFeatureExtractor.from_pretrained(folder)(wave, sampling_rate=16_000, return_tensors="pt")
    return stock_x_vector(folder)(**inputs).embeddings[0].numpy()


@functools.cache
def stock_x_vector(folder):
    return tf.AutoModelForAudioXVector.from_pretrained(folder).eval()
