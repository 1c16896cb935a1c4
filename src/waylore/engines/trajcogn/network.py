"""The TrajCogn network: the point embedder, the language model, and the head.

In shapes, B counts examples, P trajectory points, T text tokens, N packed tokens and Q the
positions that are read; D is the backbone's hidden size. The attribute names of these modules
are the names of the weights in saved models.
"""

import math
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor, nn

from waylore.engines.trajcogn.backbone import Backbone, LoraEncoder, PackedLayout
from waylore.engines.trajcogn.config import Hyperparameters
from waylore.engines.trajcogn.examples import CHANNELS, TripExamples
from waylore.engines.trajcogn.hardware import device, precision
from waylore.engines.trajcogn.layers import FOURIER_FEATURES, Standardiser, fourier_features

PATTERN_WORDS = (
    *("accelerate", "agile", "brake", "cautious", "constant", "cruise", "decelerate", "detour"),
    *("dynamic", "erratic", "fast", "glide", "leisurely", "overtake", "rapid", "reckless"),
    *("rough", "rushed", "slide", "slow", "sluggish", "smooth", "stationary", "steady"),
    *("stop", "straight", "swerve", "turn", "u-turn", "zigzag"),
)
"""The anchor words that describe movement."""


class NetworkSizes(NamedTuple):
    """The sizes that depend on the data and the task. The field names are keys in saved models."""

    segments: int
    channels: int
    facts: int  # F, the features of a whole example
    places: int  # K
    outputs: int
    labels: int = 0  # classes too many for `outputs`, which are scored through a bottleneck
    last_point: bool = True  # whether it is added to the task token; not if points are the targets

    @classmethod
    def of(cls, examples: TripExamples, known: int, outputs: int, labels: int) -> "NetworkSizes":
        """For a table of `known` segments, with one more row for all others."""
        features, places = examples.features.shape[1], examples.places.shape[1]
        return cls(known + 1, len(CHANNELS), features, places, outputs, labels)


class TextBatch(NamedTuple):
    """T text tokens, each a word piece or the weighted sum of a phrase's word pieces."""

    words: Tensor  # [W] ids in the vocabulary
    weights: Tensor  # [W]
    starts: Tensor  # [T] into those


class PointBatch(NamedTuple):
    """P points, trip after trip."""

    channels: Tensor  # [P, C] NaN where unknown; the first two are metres east and north
    rank: Tensor  # [P] position within its trip
    weekday: Tensor  # [P] 7 if unknown
    hour: Tensor  # [P] 24 if unknown
    segments: Tensor  # [S] the segments of all points, concatenated
    weights: Tensor  # [S]
    offsets: Tensor  # [P + 1] into those


class PromptBatch(NamedTuple):
    """B examples, each in one prompt or more."""

    text: TextBatch
    points: PointBatch
    layout: PackedLayout
    last_points: Tensor  # [B]
    features: Tensor  # [B, F]
    places: Tensor  # [B, K, 2] in metres
    targets: Tensor  # [B, any] for the task; the network never reads them
    source: Tensor  # [N] each packed token's index among the T text, P point and B task tokens
    queries: Tensor  # [Q] into `layout.read`
    next_text: Tensor  # the text tokens that follow the last of those positions, if any


class NetworkOutput(NamedTuple):
    """The head's input."""

    hidden: Tensor  # [Q, D]
    summary: Tensor  # [B, F'] standardised features and places, and the places' Fourier features


class AnchorProjector(nn.Module):
    """Cross-attention from each point to A anchors: the pattern words and some trained vectors."""

    patterns: Tensor

    def __init__(self, params: Hyperparameters, patterns: Tensor) -> None:
        super().__init__()
        width = patterns.shape[1]
        inner, self.heads = params.projector_width or width, params.anchor_heads
        self.virtual = nn.Parameter(torch.randn(params.virtual_anchors, width) * patterns.std())
        used = patterns if params.has("pattern-words") else patterns[:0]
        self.register_buffer("patterns", used, persistent=False)
        self.query, self.key_value = nn.Linear(width, inner), nn.Linear(width, 2 * inner)
        self.mlp = nn.Sequential(nn.Linear(inner, inner), nn.GELU(), nn.Linear(inner, width))

    def forward(self, points: Tensor) -> Tensor:
        anchors = torch.cat([self.patterns, self.virtual])  # [A, D]
        # Word embeddings are short and similar, so unnormalised ones would get equal attention.
        anchors = nn.functional.layer_norm(anchors - anchors.mean(0), anchors.shape[1:])
        key, value = self.key_value(anchors).unflatten(1, (2, self.heads, -1)).permute(1, 2, 0, 3)
        query = self.query(points).unflatten(1, (self.heads, -1)).transpose(0, 1)  # [H, P, E]
        weights = (query @ key.mT / math.sqrt(key.shape[2])).softmax(2)  # [H, P, A]
        update: Tensor = self.mlp((weights @ value).transpose(0, 1).flatten(1))  # [P, D]
        return points + update


class PointEmbedder(nn.Module):
    """The paper's semantic embedder: a point's input embedding for the language model."""

    def __init__(self, params: Hyperparameters, sizes: NetworkSizes, patterns: Tensor) -> None:
        super().__init__()
        width = patterns.shape[1]
        narrow = params.segment_width or width
        self.kernel = params.kernel if params.has("convolution") else 1
        self.standard = Standardiser(sizes.channels)
        self.convolution = nn.Linear(self.kernel * sizes.channels, width)
        self.place = nn.Linear(FOURIER_FEATURES, narrow, bias=False)
        self.segment = nn.EmbeddingBag(sizes.segments, narrow, mode="sum", include_last_offset=True)
        self.widen = nn.Identity() if narrow == width else nn.Linear(narrow, width, bias=False)
        self.weekday, self.hour = nn.Embedding(8, width, 7), nn.Embedding(25, width, 24)
        # From zero, so that a segment unseen in training is represented by its class and place.
        for table in (self.segment, self.weekday, self.hour):
            nn.init.zeros_(table.weight)
        self.projector = AnchorProjector(params, patterns) if params.has("projector") else None

    def forward(self, batch: PointBatch) -> Tensor:
        channels = self.standard(batch.channels)  # [P, C]
        # The convolution is causal, because the next point is pretraining's target.
        past = [channels.roll(lag, 0) * (batch.rank >= lag)[:, None] for lag in range(self.kernel)]
        roads = self.segment(batch.segments, batch.offsets, batch.weights)  # [P, narrow]
        roads = self.widen(roads + self.place(fourier_features(batch.channels[:, :2])))  # [P, D]
        clock = self.weekday(batch.weekday) + self.hour(batch.hour)  # [P, D]
        points: Tensor = self.convolution(torch.cat(past, 1)) + roads + clock
        return points if self.projector is None else self.projector(points)


class PredictionHead(nn.Module):
    """A two-layer MLP, plus a linear map of the summary. Its outputs start at zero."""

    def __init__(self, params: Hyperparameters, width: int, sizes: NetworkSizes, summary: int):
        super().__init__()
        inner, narrow = params.head_width or width, params.segment_width or width
        self.first, self.second = nn.Linear(width, inner), nn.Linear(inner, sizes.outputs)
        self.direct = nn.Parameter(torch.zeros(summary, sizes.outputs))
        self.narrow = nn.Identity() if narrow == inner else nn.Linear(inner, narrow)
        self.labels = nn.Parameter(torch.zeros(sizes.labels, narrow))
        self.label_bias = nn.Parameter(torch.zeros(sizes.labels))
        nn.init.zeros_(self.second.weight)
        nn.init.zeros_(self.second.bias)

    def forward(
        self,
        hidden: Tensor,
        summary: Tensor | None = None,
        among: Tensor | slice = slice(None),
        dropout_mask: Tensor | float = 1.0,
    ) -> tuple[Tensor, Tensor]:
        """The outputs [Q, outputs], and the logits [Q, labels] of the labels in `among`."""
        inner = nn.functional.gelu(self.first(hidden)) * dropout_mask  # [Q, inner]
        outputs = self.second(inner) + (0 if summary is None else summary @ self.direct)
        labels, bias = self.labels[among], self.label_bias[among]
        return outputs, nn.functional.linear(self.narrow(inner), labels, bias)


class TrajCogn(nn.Module):
    """Embeds a prompt's text, points and task token, and runs them through the language model."""

    def __init__(self, params: Hyperparameters, backbone: Backbone, sizes: NetworkSizes) -> None:
        super().__init__()
        self.sizes, self.encoder = sizes, LoraEncoder(params, backbone)
        words, width = self.encoder.words, self.encoder.words.shape[1]
        pieces = backbone.tokenize([f" {word}" for word in PATTERN_WORDS])
        patterns = torch.stack([words[ids].mean(0) for ids in pieces])
        self.embedder = PointEmbedder(params, sizes, patterns)
        self.task_token = nn.Parameter(torch.randn(width) * patterns[0].std())
        self.standard = Standardiser(sizes.facts + 2 * sizes.places)
        size = sizes.facts + (2 + FOURIER_FEATURES) * sizes.places if params.has("summary") else 0
        self.summary = None
        if size:
            inner = params.head_width or width
            self.summary = nn.Sequential(nn.Linear(size, inner), nn.GELU(), nn.Linear(inner, width))
        self.head = PredictionHead(params, width, sizes, size)

    def embed_text(self, text: TextBatch) -> Tensor:
        return nn.functional.embedding_bag(
            text.words, self.encoder.words, text.starts, mode="sum", per_sample_weights=text.weights
        )

    def forward(self, batch: PromptBatch) -> NetworkOutput:
        text = self.embed_text(batch.text)  # [T, D]
        points = self.embedder(batch.points)  # [P, D]
        task = self.task_token.expand(len(batch.features), -1)  # [B, D]
        summary = batch.features[:, :0]  # [B, 0]
        if self.summary is not None:
            scaled = self.standard(torch.cat([batch.places.flatten(1), batch.features], 1))
            summary = torch.cat([scaled, fourier_features(batch.places).flatten(1)], 1)  # [B, F']
            task = task + self.summary(summary)
            if self.sizes.last_point:
                task = task + points.index_select(0, batch.last_points)
        tokens = torch.cat([text, points, task]).index_select(0, batch.source)  # [N, D]
        hidden = self.encoder(tokens, batch.layout).index_select(0, batch.queries)  # [Q, D]
        return NetworkOutput(hidden, summary)

    def trainable(self) -> list[nn.Parameter]:
        return [weight for weight in self.parameters() if weight.requires_grad]

    def own_state(self) -> dict[str, Tensor]:
        """The state without the backbone's frozen weights, which is what a saved model holds."""
        return {
            name: tensor.to("cpu", copy=True)
            for name, tensor in self.state_dict().items()
            if not name.startswith("encoder.") or "lora_" in name
        }


def build_network(
    params: Hyperparameters,
    backbone: Backbone,
    sizes: NetworkSizes,
    state: Mapping[str, Tensor],
    train: TripExamples | None = None,
    seed: int = 0,
) -> TrajCogn:
    """A network on its device, with all or part of an `own_state`. Without `train`, to predict."""
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(seed)
        network = TrajCogn(params, backbone, sizes)
    own = network.state_dict()
    for name, tensor in state.items():
        own[name].copy_(tensor)
    if train is None:
        network.encoder.merge_lora()
    else:
        network.embedder.standard.fit(torch.from_numpy(train.points.channels))
        places = torch.from_numpy(train.places[:, : sizes.places]).flatten(1)
        network.standard.fit(torch.cat([places, torch.from_numpy(train.features)], 1))
    network.encoder.cast_frozen(precision())
    return network.to(device())
