"""The recipe: a digest of all that decides a feature's values. Tars are stale when it differs."""

from collections.abc import Mapping
from typing import Any

import msgspec

from featshard import audio
from featshard.util.files import digest
from featshard.util.settings import Settings

_FRAMES = {
    "sample_rate": 16_000,
    "frame_length": 0.025,
    "frame_shift": 0.01,
    "win_length": None,
    "hop_length": None,
    "window_type": "povey",
    "snip_edges": False,
    "round_to_power_of_two": True,
    "remove_dc_offset": True,
    "preemphasis_coefficient": 0.97,
    "dither": 0.0,
    "scale": 1.0,
    "use_power": True,
    "use_energy": False,
    "raw_energy": True,
    "energy_floor": 1e-10,
}
_FILTERS = _FRAMES | {"low_freq": 20.0, "high_freq": -400.0}
_WINDOWS = {"precision": "float32", "window_seconds": None, "overlap_seconds": None}

# The values that a recipe leaves out. They are not the settings' defaults, which may change: a stored
# recipe that omits a key means the value here. Never edit an entry.
_IMPLIED: dict[str, dict[str, Any]] = {
    "fbank": _FILTERS | {"bins": 80},
    "mfcc": _FILTERS | {"bins": 23, "ceps": 13, "cepstral_lifter": 22.0},
    "spectrogram": _FRAMES | {"log": False, "floor": 0.0},
    "whisper_mel": {"bins": 80},
    "ssl": _WINDOWS | {"layers": None, "normalize": None, "align": False},
    "codec": _WINDOWS | {"codebooks": None, "bandwidth": None},
    "text": {"precision": "float32", "layers": None, "pooling": "none", "truncate": False},
    "audio": {"format": "wav", "sample_rate": 16_000, "bits": None},
}
# A setting that a released extractor gains goes here, with the value that gives the earlier arrays.
# At that value it is left out of `dataset.yaml` too. Without an entry, finished stores turn stale.
ADDED: dict[str, dict[str, Any]] = {
    "mfcc": {"deltas": 0},
    "pitch": {"method": "pyin"},
    "ssl": {"adapter": None, "pooling": "none", "logits": False, "trust_remote_code": False},
    "codec": {"trust_remote_code": False},
    "whisper_mel": {"pad": False},
}


def recipe_of(
    extractor: str,
    version: int,
    settings: Settings,
    revision: str | None,
    dtype: str,
    storage: Mapping[str, Any],
    fingerprint: str | None,
) -> str:
    implied = _IMPLIED.get(extractor, {}) | ADDED.get(extractor, {})
    values = _without(msgspec.structs.asdict(settings), implied)
    deciding = {key: value for key, value in values.items() if key not in settings.locators}
    name = extractor.rpartition(":")[2]  # the fingerprint stands for a user's file, wherever it lies
    return digest(name, version, deciding, revision, audio.RESAMPLER, dtype, storage, fingerprint)


def described(extractor: str, values: Mapping[str, Any]) -> dict[str, Any]:
    """Return settings as `dataset.yaml` gives them."""
    return _without(values, ADDED.get(extractor, {}))


def restored(extractor: str, values: Mapping[str, Any]) -> dict[str, Any]:
    """Undo `described`."""
    return ADDED.get(extractor, {}) | dict(values)


def _without(values: Mapping[str, Any], implied: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in values.items() if key not in implied or value != implied[key]}
