"""WavLM: wav2vec 2.0 with a gated bias for the distance between two frames."""

import math

import torch
from torch import Tensor

from featshard.extractors.neural.models.wav2vec2 import Wav2Vec2
from featshard.extractors.neural.ops.parts import GatedBias
from featshard.extractors.neural.weights import Weights


class WavLM(Wav2Vec2):
    _by_distance: Tensor | None = None  # the first block's, which all share

    def _position_bias(self, weights: Weights, name: str) -> GatedBias:
        if self._by_distance is None:
            values = weights.exact(f"{name}.rel_attn_embed.weight")
            buckets = _buckets(len(values) // 2, self._checkpoint["max_bucket_distance"])
            self._by_distance = values[buckets.to(values.device)].T.contiguous()
        return GatedBias(
            self._by_distance,
            weights.exact(f"{name}.gru_rel_pos_linear.weight").unflatten(0, (2, -1)).sum(1),
            weights.exact(f"{name}.gru_rel_pos_linear.bias").unflatten(0, (2, -1)).sum(1),
            weights.exact(f"{name}.gru_rel_pos_const").flatten(),
        )


def _buckets(each_way: int, reach: int) -> Tensor:
    """Return the bucket of each distance from -reach to reach. Near ones have their own; far ones share."""
    signed, near = torch.arange(-reach, reach + 1, device="cpu"), each_way // 2
    distance = signed.abs()
    share = torch.log(distance.clamp(min=1).float() / near) / math.log(reach / near)
    far = (near + share * (each_way - near)).long().clamp(max=each_way - 1)
    return torch.where(distance < near, distance, far) + (signed > 0) * each_way
