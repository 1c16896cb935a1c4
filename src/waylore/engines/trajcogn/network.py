"""The model, top to bottom: a batch of prompts in, a task's outputs at the places read out."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor, nn

from waylore.engines.trajcogn.backbone import Backbone
from waylore.engines.trajcogn.embedder import WAVES, PointBatch, SemanticEmbedder, Standard, waves
from waylore.engines.trajcogn.encoder import Encoder
from waylore.engines.trajcogn.packing import Layout
from waylore.engines.trajcogn.presets import Config
from waylore.engines.trajcogn.team import whole_and_own
from waylore.engines.trajcogn.wording import PATTERN_WORDS


class Sizes(NamedTuple):
    """What the data and the task decide about a network."""

    segments: int
    channels: int
    facts: int
    places: int
    outputs: int
    labels: int = 0
    """Classes too many for `outputs`, which are scored through a narrow layer."""
    last_point: bool = True
    """Whether a summary holds the last point. Not if points are foreseen from the task token."""


class TextBatch(NamedTuple):
    """T text tokens, each a word or the words of a phrase."""

    words: Tensor  # [W] numbers in the vocabulary
    weights: Tensor  # [W]
    starts: Tensor  # [T] into those


class Batch(NamedTuple):
    """B examples, in one prompt each or more."""

    text: TextBatch
    points: PointBatch
    layout: Layout
    last_points: Tensor  # [B]
    facts: Tensor  # [B, F] about a question as a whole
    places: Tensor  # [B, K, 2] in metres
    answers: Tensor  # [B, any] for a loss; the network never reads them
    source: Tensor  # [N] each packed token among the T text, P point and B task tokens
    asked: Tensor  # [Q] into `layout.read`
    next_text: Tensor  # the text tokens that follow the last places asked, if any


class Output(NamedTuple):
    """At each of Q places."""

    hidden: Tensor  # [Q, D]
    facts: Tensor  # [B, F'] standardised, with the waves of the places


class Head(nn.Module):
    """A two-layer MLP. It starts at zero, which each task makes a sensible answer."""

    def __init__(self, config: Config, width: int, sizes: Sizes, facts: int) -> None:
        super().__init__()
        inner, narrow = config.head_width or width, config.segment_width or width
        self.first, self.second = nn.Linear(width, inner), nn.Linear(inner, sizes.outputs)
        self.direct = nn.Parameter(torch.zeros(facts, sizes.outputs))
        self.dropout = config.dropout
        self.narrow = nn.Identity() if narrow == inner else nn.Linear(inner, narrow)
        self.labels = nn.Parameter(torch.zeros(sizes.labels, narrow))
        self.label_bias = nn.Parameter(torch.zeros(sizes.labels))
        nn.init.zeros_(self.second.weight)
        nn.init.zeros_(self.second.bias)

    def forward(
        self, hidden: Tensor, facts: Tensor | None = None, among: Tensor | slice = slice(None)
    ) -> tuple[Tensor, Tensor]:
        """Outputs [Q, O], and the logits of all labels or of some [Q, labels]."""
        inner = nn.functional.gelu(self.first(hidden))
        if self.dropout and torch.is_grad_enabled():
            inner, own = whole_and_own(inner)  # or all processes would drop the same units
            inner = nn.functional.dropout(inner, self.dropout)[own]
        outputs = self.second(inner) + (0 if facts is None else facts @ self.direct)
        labels, bias = self.labels[among], self.label_bias[among]
        return outputs, nn.functional.linear(self.narrow(inner), labels, bias)


class TrajCogn(nn.Module):
    """Text, points and a task token, through a frozen language model."""

    def __init__(self, config: Config, backbone: Backbone, sizes: Sizes) -> None:
        super().__init__()
        self.sizes, self.encoder = sizes, Encoder(config, backbone.twin())
        words, width = self.encoder.words, self.encoder.words.shape[1]
        patterns = [words[word].mean(0) for word in backbone.tokens(list(PATTERN_WORDS))]
        self.embedder = SemanticEmbedder(
            config, sizes.segments, sizes.channels, torch.stack(patterns)
        )
        self.task_token = nn.Parameter(torch.randn(width) * patterns[0].std())
        self.standard = Standard(sizes.facts + 2 * sizes.places)
        facts = sizes.facts + (2 + WAVES) * sizes.places if config.has("summary") else 0
        self.summary = None
        if facts:
            inner = config.head_width or width
            self.summary = nn.Sequential(
                nn.Linear(facts, inner), nn.GELU(), nn.Linear(inner, width)
            )
        self.head = Head(config, width, sizes, facts)

    def text(self, batch: TextBatch) -> Tensor:
        """[T, D]"""
        return nn.functional.embedding_bag(
            batch.words,
            self.encoder.words,
            batch.starts,
            mode="sum",
            per_sample_weights=batch.weights,
        )

    def tokens(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """The packed tokens [N, D], and the facts that went into the task tokens."""
        points = self.embedder(batch.points)  # [P, D]
        task, facts = self.task_token.expand(len(batch.facts), -1), batch.facts[:, :0]  # [B, D]
        if self.summary is not None:
            plain = self.standard(torch.cat([batch.places.flatten(1), batch.facts], 1))
            facts = torch.cat([plain, waves(batch.places).flatten(1)], 1)
            task = task + self.summary(facts)
            if self.sizes.last_point:
                task = task + points.index_select(0, batch.last_points)
        return torch.cat([self.text(batch.text), points, task]).index_select(0, batch.source), facts

    def forward(self, batch: Batch) -> Output:
        tokens, facts = self.tokens(batch)
        return Output(self.encoder(tokens, batch.layout).index_select(0, batch.asked), facts)

    def learn_scales(self, channels: Tensor, places: Tensor, facts: Tensor) -> None:
        """From training examples. Channels that pretraining met keep its scale."""
        self.embedder.standard.learn(channels)
        self.standard.learn(torch.cat([places.flatten(1), facts], 1))

    def trained(self) -> list[nn.Parameter]:
        """The weights that training changes."""
        return [weight for weight in self.parameters() if weight.requires_grad]

    def own_state(self) -> dict[str, Tensor]:
        """All that is not the backbone's, which is all that a saved model holds."""
        return {
            name: tensor.to("cpu", copy=True)
            for name, tensor in self.state_dict().items()
            if not name.startswith("encoder.") or "lora_" in name
        }

    def restore(self, state: Mapping[str, Tensor]) -> None:
        """Take over all or a part of another network's `own_state`."""
        own = self.state_dict()
        for name, tensor in state.items():
            own[name].copy_(tensor)
