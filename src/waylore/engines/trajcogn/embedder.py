"""The semantic embedder: points of a trajectory as vectors that a language model can read."""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn

from waylore.engines.trajcogn.presets import Config

WAVES = 96
"""Numbers that `waves` gives for a place."""
_LONGEST_WAVE_M, _SHORTEST_WAVE_M = 30_000, 300
_SAMPLE = 30_000
_STRAYS = 0.005
_LIMIT = 6.0
"""In standard deviations: an input far outside training must not give a wild answer."""


class PointBatch(NamedTuple):
    """P points, of one trip after another."""

    channels: Tensor  # [P, C] NaN where unknown; the first two are metres east and north
    rank: Tensor  # [P] within its trip
    weekday: Tensor  # [P] 7 if unknown
    hour: Tensor  # [P] 24 if unknown
    segments: Tensor  # [S] those under all points, end to end
    weights: Tensor  # [S]
    offsets: Tensor  # [P + 1] into those


def waves(place: Tensor) -> Tensor:
    """[..., 2] metres to [..., WAVES], from which a linear map can tell streets apart."""
    number = torch.arange(WAVES // 2, device=place.device)
    length_m = _LONGEST_WAVE_M * (_SHORTEST_WAVE_M / _LONGEST_WAVE_M) ** (number / len(number))
    direction = number * math.pi * (3 - math.sqrt(5))  # the golden angle spreads them evenly
    phase = place @ (torch.stack([direction.cos(), direction.sin()]) * (2 * math.pi / length_m))
    return torch.cat([phase.sin(), phase.cos()], -1).nan_to_num()


class Standard(nn.Module):
    """Centres and scales columns by the first data in which each is known. NaN becomes 0."""

    mean: Tensor
    gain: Tensor

    def __init__(self, columns: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(columns))
        self.register_buffer("gain", torch.zeros(columns))

    def learn(self, values: Tensor) -> None:
        order = torch.randperm(len(values), generator=torch.Generator().manual_seed(0))
        values = values[order[:_SAMPLE]]
        if not values.numel():
            return
        # A few strays, such as a trip in another country, must not set the scale of the rest.
        low, high = values.nanquantile(torch.tensor([_STRAYS, 1 - _STRAYS]), 0)
        values = torch.where(low < high, values.clamp(low, high), values)
        mean = values.nanmean(0)
        deviation = (values - mean).square().nanmean(0).sqrt()
        new = (self.gain == 0) & (deviation > 1e-4)
        self.mean[new], self.gain[new] = mean[new], 1 / deviation[new].clamp(min=0.1)

    def forward(self, values: Tensor) -> Tensor:
        return ((values - self.mean) * self.gain).nan_to_num().clamp(-_LIMIT, _LIMIT)


class Projector(nn.Module):
    """Attention from each point to anchor words, descriptive ones and trained ones."""

    patterns: Tensor

    def __init__(self, config: Config, patterns: Tensor) -> None:
        super().__init__()
        width = patterns.shape[1]
        inner, self.heads = config.projector_width or width, config.anchor_heads
        self.virtual = nn.Parameter(torch.randn(config.virtual_anchors, width) * patterns.std())
        used = patterns if config.has("pattern-words") else patterns[:0]
        self.register_buffer("patterns", used, persistent=False)
        self.query, self.key_value = nn.Linear(width, inner), nn.Linear(width, 2 * inner)
        self.mlp = nn.Sequential(nn.Linear(inner, inner), nn.GELU(), nn.Linear(inner, width))

    def attention(self, points: Tensor) -> tuple[Tensor, Tensor]:
        """Each head's weights [H, P, A], and the anchors' values [H, A, E]."""
        anchors = torch.cat([self.patterns, self.virtual])  # [A, D]
        # Word embeddings are short and have much in common, so all would get equal attention.
        anchors = nn.functional.layer_norm(anchors - anchors.mean(0), anchors.shape[1:])
        key, value = self.key_value(anchors).unflatten(1, (2, self.heads, -1)).permute(1, 2, 0, 3)
        query = self.query(points).unflatten(1, (self.heads, -1)).transpose(0, 1)  # [H, P, E]
        return (query @ key.mT / math.sqrt(key.shape[2])).softmax(2), value

    def forward(self, points: Tensor) -> Tensor:
        weights, value = self.attention(points)
        meaning: Tensor = self.mlp((weights @ value).transpose(0, 1).flatten(1))
        return points + meaning


class SemanticEmbedder(nn.Module):
    """Convolution + segment + weekday + hour, and then the projection onto anchor words."""

    def __init__(self, config: Config, segments: int, channels: int, patterns: Tensor) -> None:
        super().__init__()
        width = patterns.shape[1]
        narrow = config.segment_width or width
        self.kernel = config.kernel if config.has("convolution") else 1
        self.standard = Standard(channels)
        self.convolution = nn.Linear(self.kernel * channels, width)
        self.place = nn.Linear(WAVES, narrow, bias=False)
        self.segment = nn.EmbeddingBag(segments, narrow, mode="sum", include_last_offset=True)
        self.widen = nn.Identity() if narrow == width else nn.Linear(narrow, width, bias=False)
        self.weekday, self.hour = nn.Embedding(8, width, 7), nn.Embedding(25, width, 24)
        # From zero, so that a segment that training never met is known by its class and place.
        for table in (self.segment, self.weekday, self.hour):
            nn.init.zeros_(table.weight)
        self.projector = Projector(config, patterns) if config.has("projector") else None

    def plain(self, batch: PointBatch) -> Tensor:
        """[P, D], before the projection."""
        channels = self.standard(batch.channels)
        # Each point sees those before it in its trip. One after it would be pretraining's target.
        past = [channels.roll(lag, 0) * (batch.rank >= lag)[:, None] for lag in range(self.kernel)]
        roads = self.segment(batch.segments, batch.offsets, batch.weights)
        roads = self.widen(roads + self.place(waves(batch.channels[:, :2])))
        clock = self.weekday(batch.weekday) + self.hour(batch.hour)
        return self.convolution(torch.cat(past, 1)) + roads + clock  # type: ignore[no-any-return]

    def forward(self, batch: PointBatch) -> Tensor:
        points = self.plain(batch)
        return points if self.projector is None else self.projector(points)
