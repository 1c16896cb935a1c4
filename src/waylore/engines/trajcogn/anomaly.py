"""Anomalies, by the surprisal of each point given the trip's ends and the points before it."""

from dataclasses import replace

import numpy as np
import polars as pl
import torch
from torch import Tensor, nn

from waylore._core import ragged
from waylore._core.arrays import Bools, Ints
from waylore.engines.trajcogn.config import Hyperparameters
from waylore.engines.trajcogn.distributed import gather
from waylore.engines.trajcogn.estimator import FineTuningSet, TrajCognEstimator
from waylore.engines.trajcogn.examples import (
    CHANNELS,
    TripExamples,
    point_runs,
    sample_trips,
    trip_examples,
)
from waylore.engines.trajcogn.network import PromptBatch
from waylore.engines.trajcogn.prompts import OPENING, TRAJECTORY, PromptFormat, PromptPart
from waylore.tasks import Dataset, TrainingData
from waylore.tasks.anomaly import FLAGGED_SHARE

_MAX_POINTS = 120
_TRAINING_POINTS = 1_000_000
_VALIDATION_POINTS = 6_000
_REASONS = {
    "step_east": "unexpected turn",
    "step_north": "unexpected turn",
    "circuity": "detour",
    "speed": "GPS fault: jump",
    "off_road": "GPS fault: off the road",
}
"""The channels that are predicted, and the reason that each gives."""
_TARGETS = [CHANNELS.index(name) for name in _REASONS]
_ONE_SIDED = 2
"""From this target on, only high values are anomalous: a halt or a perfect fix is not."""
_FREEDOM = 4.0
"""The degrees of freedom of Student's t, whose heavy tails limit the effect of one bad fix."""
_MIN_SCALE = 0.2
_WINDOW = 4


class TrajCognAnomaly(TrajCognEstimator[Dataset, Bools]):
    """Trained without labels. A score of 1 or more is anomalous."""

    suffix = " this trajectory is"
    prompt_format = PromptFormat((*OPENING, PromptPart.TASK, *TRAJECTORY), (PromptPart.POINTS,))

    @classmethod
    def fine_tuning_params(cls, params: Hyperparameters) -> Hyperparameters:
        """Every point is a target here, so a few trips make a batch."""
        return replace(params, batch=16)

    def fine_tuning_set(self, training: TrainingData[Dataset, Bools]) -> FineTuningSet:
        # Limited by points, since here a trip may have twenty times as many as in other tasks.
        parts = (
            sample_trips(training.train, _MAX_POINTS, _TRAINING_POINTS, training.seed),
            sample_trips(training.validation, _MAX_POINTS, _VALIDATION_POINTS, training.seed),
        )
        train, validation = (trip_examples(part, self.space, _MAX_POINTS) for part in parts)
        return FineTuningSet(train, validation, outputs=2 * len(_TARGETS))

    def examples(self, questions: Dataset, rows: Ints) -> TripExamples:
        return trip_examples(questions.take(rows), self.space, _MAX_POINTS)

    def _surprisal(self, batch: PromptBatch) -> tuple[Tensor, Tensor, Tensor]:
        """[P, targets] each: nats beyond those of the mode, the z-score, and the log scale."""
        channels = batch.points.channels
        location, width = self.network.head(self.network(batch).hidden)[0].chunk(2, 1)
        known, scale = channels[:, _TARGETS].isfinite(), _MIN_SCALE + width.exp() / 2
        z = (self.network.embedder.standard(channels)[:, _TARGETS] - location) / scale * known
        return (_FREEDOM + 1) / 2 * (z.square() / _FREEDOM).log1p(), z, scale.log() * known

    def loss(self, batch: PromptBatch, is_training: bool) -> Tensor:
        nats, _, log_scale = self._surprisal(batch)
        return gather(nats + log_scale).mean()

    def decode(self, batch: PromptBatch) -> Tensor:
        """The surprisal of the worst window, its first point, and the target that adds most."""
        nats, z, _ = self._surprisal(batch)
        nats[:, _ONE_SIDED:] *= z[:, _ONE_SIDED:] > 0
        counts = torch.diff(batch.last_points, prepend=batch.last_points.new_tensor([-1]))
        by_trip = nn.utils.rnn.pad_sequence(list(torch.split(nats, counts.tolist())), True)
        padded = nn.functional.pad(by_trip, (0, 0, 0, _WINDOW - 1))
        windows = padded.unfold(1, _WINDOW, 1).sum(3)  # [B, first point, targets]
        worst, first = windows.sum(2).max(1)
        target = windows[torch.arange(len(first)), first].argmax(1)
        return torch.stack([worst, first, target], 1)

    def calibrate(self, examples: FineTuningSet) -> None:
        nats = self.run(examples.validation)[:, 0]
        self.arrays["odd_nats"] = np.quantile(nats, [1 - FLAGGED_SHARE]).clip(min=1)

    def predict(self, questions: Dataset) -> pl.DataFrame:
        nats, first, target = self.infer(questions, 3).T
        trips, score = questions.trips, nats / self.arrays["odd_nats"][0]
        counts, runs = point_runs(trips, _MAX_POINTS)
        offsets = ragged.offsets_from(counts)
        start = offsets[:-1] + first.astype(np.int64)
        end = np.minimum(start + _WINDOW, offsets[1:])
        reason = pl.Series(list(_REASONS.values())).gather(target.astype(np.int64))
        anomalous = pl.col("score") >= 1
        return pl.DataFrame({"score": score}).with_columns(
            reason=pl.when(anomalous).then(reason).otherwise(pl.lit("ordinary")),
            first_fix=pl.when(anomalous).then(pl.Series(runs[start] - trips.offsets[:-1])),
            last_fix=pl.when(anomalous).then(pl.Series(runs[end] - 1 - trips.offsets[:-1])),
        )
