"""The input layers that all presets share: Fourier features of places, and z-scores."""

import math
from functools import cache

import torch
from torch import Tensor, nn

FOURIER_FEATURES = 96
_MAX_WAVELENGTH_M, _MIN_WAVELENGTH_M = 30_000, 300
_SCALING_ROWS = 30_000
_OUTLIER_SHARE = 0.005
_MAX_Z_SCORE = 6.0
"""An input far outside the training data must not give a wild answer."""


def fourier_features(place: Tensor) -> Tensor:
    """[..., 2] metres to [..., FOURIER_FEATURES], from which a linear map tells streets apart."""
    phase = place @ _wave_vectors(place.device)
    return torch.cat([phase.sin(), phase.cos()], -1).nan_to_num()


@cache
@torch.inference_mode(False)
def _wave_vectors(device: torch.device) -> Tensor:
    index = torch.arange(FOURIER_FEATURES // 2, device=device)
    length_m = _MAX_WAVELENGTH_M * (_MIN_WAVELENGTH_M / _MAX_WAVELENGTH_M) ** (index / len(index))
    direction = index * math.pi * (3 - math.sqrt(5))  # the golden angle spreads them evenly
    return torch.stack([direction.cos(), direction.sin()]) * (2 * math.pi / length_m)


class Standardiser(nn.Module):
    """Z-scores, with 0 for NaN. Each column keeps the scale of the first data where it varies."""

    mean: Tensor
    gain: Tensor

    def __init__(self, columns: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(columns))
        self.register_buffer("gain", torch.zeros(columns))

    def fit(self, values: Tensor) -> None:
        order = torch.randperm(len(values), generator=torch.Generator().manual_seed(0))
        values = values[order[:_SCALING_ROWS]]
        if not values.numel():
            return
        # A few outliers, such as a trip in another country, must not set the scale of the rest.
        low, high = values.nanquantile(torch.tensor([_OUTLIER_SHARE, 1 - _OUTLIER_SHARE]), 0)
        values = torch.where(low < high, values.clamp(low, high), values)
        mean = values.nanmean(0)
        deviation = (values - mean).square().nanmean(0).sqrt()
        new = (self.gain == 0) & (deviation > 1e-4)
        self.mean[new], self.gain[new] = mean[new], 1 / deviation[new].clamp(min=0.1)

    def forward(self, values: Tensor) -> Tensor:
        return ((values - self.mean) * self.gain).nan_to_num().clamp(-_MAX_Z_SCORE, _MAX_Z_SCORE)
