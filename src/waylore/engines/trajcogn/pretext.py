"""Cross-reconstruction: each point from the POIs before it, and the POIs from the trajectory."""

import torch
from torch import Tensor, nn

from waylore.engines.trajcogn.examples import CHANNELS
from waylore.engines.trajcogn.network import Batch, TrajCogn
from waylore.engines.trajcogn.presets import Config
from waylore.engines.trajcogn.prompts import OPENING, TRAJECTORY, Form, Part
from waylore.engines.trajcogn.team import whole, whole_and_own

_POIS = (Part.ORIGIN, Part.DESTINATION)
FORMS = (
    Form((*OPENING, *TRAJECTORY), (Part.POINTS,)),
    Form((Part.HEAD, *TRAJECTORY, *_POIS), _POIS),
)
TARGETS = [
    CHANNELS.index(name)
    for name in (
        *("east", "north", "day_sin", "day_cos", "speed", "acceleration"),
        *("heading_east", "heading_north"),
    )
]


def pretext_loss(network: TrajCogn, batch: Batch, config: Config) -> Tensor:
    """Half the segments' cross-entropy, half the channels' squared error, and the POIs' words."""
    points, hidden = batch.points, network(batch).hidden
    before_points, before_text = torch.split(hidden, [len(points.rank), len(batch.next_text)])
    segment = points.segments[points.offsets[1:] - 1]
    among: Tensor | slice = slice(None)
    if config.sampled_segments:
        among, segment = _told_apart(segment)
    guess, logits = network.head(before_points, among=among)
    known = points.channels[:, TARGETS].isfinite()
    error = (guess - network.embedder.standard(points.channels)[:, TARGETS]) * known
    nats = nn.functional.cross_entropy(logits, segment, reduction="none")
    loss = whole(nats + error.square().mean(1)).mean() / 2
    if config.whole_text:  # the language model's own head, which is tied to its word embeddings
        choices, right = network.encoder.words, batch.text.words[batch.next_text]
    else:  # a phrase is one token here, so it is told from the batch's other phrases
        phrases = network.text(batch.text)[batch.next_text]
        choices, right = _told_apart(phrases)
        choices = nn.functional.normalize(choices - choices.mean(0))
    nats = whole(nn.functional.cross_entropy(before_text @ choices.T, right, reduction="none"))
    return loss + nats.mean() if len(nats) else loss


def _told_apart(answers: Tensor) -> tuple[Tensor, Tensor]:
    """The different answers in the whole batch, and which of them each of these is."""
    every, own = whole_and_own(answers)
    choices, right = torch.unique(every, return_inverse=True, dim=0)
    return choices, right[own]
