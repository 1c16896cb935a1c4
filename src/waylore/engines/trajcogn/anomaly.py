"""Odd trips, by how much each point surprises a network that has read the trip up to it."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import polars as pl
import torch
from torch import Tensor, nn

from waylore._core import ragged
from waylore._core.arrays import Bools, Ints
from waylore.engines.trajcogn.examples import CHANNELS, Examples
from waylore.engines.trajcogn.fix_points import point_runs, some_trips, trip_examples
from waylore.engines.trajcogn.model import Course, TaskModel
from waylore.engines.trajcogn.network import Batch
from waylore.engines.trajcogn.presets import Config
from waylore.engines.trajcogn.prompts import OPENING, TRAJECTORY, Form, Part
from waylore.engines.trajcogn.team import whole
from waylore.tasks import Dataset, TrainingData

_MOST_POINTS = 120
_TRAINING_POINTS = 1_000_000
_CHECKED_POINTS = 6_000
_REASONS = {
    "step_east": "unexpected turn",
    "step_north": "unexpected turn",
    "roundabout": "detour",
    "speed": "GPS fault: jump",
    "off_road": "GPS fault: off the road",
}
"""By the channel that is foreseen."""
_TARGETS = [CHANNELS.index(name) for name in _REASONS]
_ONE_SIDED = 2
"""From this channel on, only too much is odd: a halt or a perfect fix is not."""
_FREEDOM = 4.0
"""Of Student's law, whose heavy tails let no one wild fix decide."""
_LEAST_SPREAD = 0.2
_STRETCH = 4
_ODD_SHARE = 0.03


class AnomalyModel(TaskModel[Dataset, Bools]):
    """It learns from trips as they are, with no labels. A score of 1 or more is odd."""

    suffix = " this trajectory is"
    form = Form((*OPENING, Part.TASK, *TRAJECTORY), (Part.POINTS,))

    @classmethod
    def suited(cls, config: Config) -> Config:
        """Every point is a lesson here, so a few trips make a batch."""
        return replace(config, batch=16)

    def course(
        self, history: TrainingData[Dataset, Bools], checked: Callable[[int], Ints]
    ) -> Course:
        # By points, since here a trip may have twenty times as many as in other tasks.
        parts = (
            some_trips(history.train, _MOST_POINTS, _TRAINING_POINTS, history.seed),
            some_trips(history.validation, _MOST_POINTS, _CHECKED_POINTS, history.seed),
        )
        train, held = (self.examples(part, np.arange(len(part))) for part in parts)
        return Course(train, held, 2 * len(_TARGETS))

    def examples(self, questions: Dataset, rows: Ints) -> Examples:
        return trip_examples(questions.take(rows), self.ground, _MOST_POINTS)

    def _surprise(self, batch: Batch) -> tuple[Tensor, Tensor, Tensor]:
        """[P, targets] each: in nats beyond the likeliest value, its sign, and the log spread."""
        channels = batch.points.channels
        middle, width = self.network.head(self.network(batch).hidden)[0].chunk(2, 1)
        known, spread = channels[:, _TARGETS].isfinite(), _LEAST_SPREAD + width.exp() / 2
        miss = (self.network.embedder.standard(channels)[:, _TARGETS] - middle) / spread * known
        return (_FREEDOM + 1) / 2 * (miss.square() / _FREEDOM).log1p(), miss, spread.log() * known

    def loss(self, batch: Batch, training: bool) -> Tensor:
        nats, _, log_spread = self._surprise(batch)
        return whole(nats + log_spread).mean()

    def read_out(self, batch: Batch) -> Tensor:
        """The surprise of the worst stretch, its first point, and the channel most to blame."""
        nats, miss, _ = self._surprise(batch)
        nats[:, _ONE_SIDED:] *= miss[:, _ONE_SIDED:] > 0
        counts = torch.diff(batch.last_points, prepend=batch.last_points.new_tensor([-1]))
        by_trip = nn.utils.rnn.pad_sequence(list(torch.split(nats, counts.tolist())), True)
        padded = nn.functional.pad(by_trip, (0, 0, 0, _STRETCH - 1))
        stretches = padded.unfold(1, _STRETCH, 1).sum(3)  # [B, first point, targets]
        worst, first = stretches.sum(2).max(1)
        blamed = stretches[torch.arange(len(first)), first].argmax(1)
        return torch.stack([worst, first, blamed], 1)

    def finish(self, course: Course) -> None:
        nats = self.run(course.held, self.read_out, self.form)[:, 0]
        self.arrays["odd_nats"] = np.quantile(nats, [1 - _ODD_SHARE]).clip(min=1)

    def predict(self, questions: Dataset) -> pl.DataFrame:
        nats, first, blamed = self.ask(questions, 3).T
        trips, score = questions.trips, nats / self.arrays["odd_nats"][0]
        counts, runs = point_runs(trips, _MOST_POINTS)
        offsets = ragged.offsets_from(counts)
        start = offsets[:-1] + first.astype(np.int64)
        end = np.minimum(start + _STRETCH, offsets[1:])
        found = pl.DataFrame(
            {
                "score": score,
                "reason": pl.Series(list(_REASONS.values())).gather(blamed.astype(np.int64)),
                "first_fix": runs[start] - trips.offsets[:-1],
                "last_fix": runs[end] - 1 - trips.offsets[:-1],
            }
        )
        odd = pl.col("score") >= 1
        return found.with_columns(
            pl.when(odd).then("reason").otherwise(pl.lit("ordinary")),
            *(pl.when(odd).then(name) for name in ("first_fix", "last_fix")),
        )


MODEL = AnomalyModel
