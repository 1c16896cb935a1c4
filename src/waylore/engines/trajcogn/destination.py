"""Where a trip will end: a place, and a ranking of the segments where training trips ended."""

from functools import cached_property

import numpy as np
import polars as pl
import torch
from torch import Tensor, nn

from waylore._core.arrays import Ints
from waylore._core.geometry import distance_m
from waylore.engines.trajcogn.classes import as_shortlist, top_classes
from waylore.engines.trajcogn.distributed import gather, gather_with_slice
from waylore.engines.trajcogn.estimator import FineTuningSet, TrajCognEstimator
from waylore.engines.trajcogn.examples import (
    TripExamples,
    as_columns,
    clock_features,
    trip_examples,
)
from waylore.engines.trajcogn.layers import FOURIER_FEATURES, fourier_features
from waylore.engines.trajcogn.network import PromptBatch
from waylore.tasks import Dataset, Protocol, TrainingData
from waylore.tasks.destination import (
    HORIZONS,
    DestinationQuestions,
    TripEnds,
    any_stage_protocol,
    as_predictions,
)
from waylore.tasks.top_k import NO_LABEL, TOP_K

_MAX_ENDS = 20_000
_MAX_ANY_STAGE_TRIPS = 50_000
_STEPS_BACK = 3
_NEGATIVES = 1_500
_SEGMENT_LOSS_WEIGHT = 0.15
"""Of the cross-entropy, against the error in units of the mean remaining distance."""


class TrajCognDestination(TrajCognEstimator[DestinationQuestions, TripEnds]):
    """The first target is the horizon's mean remaining distance.

    In training, the true end follows: metres east and north, and its index in `ends` or NOTHING.
    """

    suffix = " the destination is"

    def fine_tuning_set(
        self, training: TrainingData[DestinationQuestions, TripEnds]
    ) -> FineTuningSet:
        train, held = training.train_set, training.validation_set
        self._list_ends(train.answers)
        # The horizon "any" is asked for less often, so a large training set is thinned for it.
        rows = np.arange(0, len(train.rows), 1 + len(train.rows) // _MAX_ANY_STAGE_TRIPS)
        horizons = train, any_stage_protocol(training.train.take(rows), training.seed)
        # With dense fixes one horizon is ten times the other, and unscaled would dominate the loss.
        remaining_m = [
            distance_m(*TripEnds.of(each.questions.prefixes)[:2], *each.answers[:2])
            for each in horizons
        ]
        self.arrays["typical_m"] = np.array([max(metres.mean(), 10) for metres in remaining_m])
        examples = TripExamples.concat([self._labelled(each, each.rows) for each in horizons])
        validation = self._labelled(held, self.validation_rows(len(held.rows), training.seed))
        return FineTuningSet(examples, validation, outputs=3, labels=len(self.arrays["ends"]))

    def _list_ends(self, ends: TripEnds) -> None:
        """Keep the commonest last segments, each with the mean place where trips ended on it."""
        ids, row, counts = np.unique(ends.segment_id, return_inverse=True, return_counts=True)
        metres = self.space.to_metres(ends.lon, ends.lat)
        places = as_columns(*(np.bincount(row, axis) / counts for axis in metres.T))
        counts = np.where(ids == NO_LABEL, 0, counts)
        kept = np.sort(np.argsort(-counts, kind="stable")[:_MAX_ENDS])
        self.arrays |= {"ends": ids[kept], "end_places": places[kept], "end_counts": counts[kept]}

    def _labelled(
        self, protocol: Protocol[DestinationQuestions, TripEnds], rows: Ints
    ) -> TripExamples:
        lon, lat, segment_id = TripEnds._make(column[rows] for column in protocol.answers)
        ids = self.arrays["ends"]
        label = np.searchsorted(ids, segment_id).clip(max=len(ids) - 1)
        label = np.where((ids[label] == segment_id) & (segment_id != NO_LABEL), label, NO_LABEL)
        examples, place = self.examples(protocol.questions, rows), self.space.to_metres(lon, lat)
        return examples._replace(targets=as_columns(examples.targets, place, label))

    def examples(self, questions: DestinationQuestions, rows: Ints) -> TripExamples:
        data = Dataset(questions.prefixes.take(rows))
        examples, trips = trip_examples(data, self.space, self.params.points), data.trips
        first, last = trips.offsets[:-1, None], trips.offsets[1:, None] - 1
        past = np.hstack([first, np.maximum(last - np.arange(1, _STEPS_BACK + 1), first)])
        moved = examples.places[:, 1:] - self.space.to_metres(trips.lon[past], trips.lat[past])
        straight_m = np.hypot(moved[..., 0], moved[..., 1])
        seconds = trips.time[last] - trips.time[past]
        features = as_columns(
            np.arcsinh(moved / 300).reshape(len(rows), -1),
            (moved / (straight_m[..., None] + 30)).reshape(len(rows), -1),
            np.log1p(straight_m / 30),
            np.log1p(seconds / 10),
            np.log1p(straight_m / (seconds + 1)),
            np.log(trips.fix_counts),
            np.log1p(data.matched.routes.length_m / 30),
            clock_features(trips.local_time(trips.departure)),
            np.full(len(rows), questions.horizon == "any"),
        )
        scale_m = np.full(len(rows), self.arrays["typical_m"][HORIZONS.index(questions.horizon)])
        # The POIs around the last fix are not the destination's, and the paper shows none.
        blank = pl.repeat("", len(rows), eager=True)
        return examples._replace(features=features, destination=blank, targets=as_columns(scale_m))

    def init_head(self, examples: FineTuningSet) -> None:
        head, places = self.network.head, torch.from_numpy(self.arrays["end_places"])
        head.label_bias.copy_(self._ends[2])
        # Nearby ends start with similar embeddings, so what is learnt carries over between them.
        random = torch.Generator().manual_seed(0)
        mix = torch.randn(FOURIER_FEATURES, head.labels.shape[1], generator=random)
        head.labels.copy_(fourier_features(places) @ mix / FOURIER_FEATURES)

    @cached_property
    def _ends(self) -> Tensor:
        """[3, ends]: metres east and north, and the log of the count."""
        table = as_columns(self.arrays["end_places"], np.log(self.arrays["end_counts"] + 1e-9))
        return torch.from_numpy(table.T.copy()).to(self.network.task_token)

    def _forward(self, batch: PromptBatch, among: Tensor | slice) -> tuple[Tensor, Tensor]:
        """The predicted place, and the ends' logits less a penalty for their distance from it."""
        (outputs, logits), scale_m = self.outputs(batch, among=among), batch.targets[:, :1]
        place = batch.places[:, 1] + scale_m * outputs[:, :2]
        with torch.no_grad():
            (east, north, _), (x, y) = self._ends[:, among], place.T[:, :, None]
            squares = (east - x).square_().add_((north - y).square_())
            penalty = squares.mul_(2 / scale_m**2).log1p_()
        return place, torch.addcmul(logits, penalty, 3 + outputs[:, 2:], value=-1)

    def loss(self, batch: PromptBatch, is_training: bool) -> Tensor:
        label, log_counts = batch.targets[:, 3].long(), self._ends[2]
        if self.params.sampled_segments:
            # Sampled softmax: negatives are drawn by frequency, and the logits corrected for it.
            drawn = log_counts.exp().multinomial(_NEGATIVES, True) if is_training else label[:0]
            labels, own = gather_with_slice(label)
            among = torch.cat([labels.clamp(min=0), drawn])
            place, logits = self._forward(batch, among)
            logits = logits - log_counts[among].clamp(min=0)
            label = torch.where(label == NO_LABEL, label, torch.arange(len(labels))[own].to(label))
        else:
            place, logits = self._forward(batch, slice(None))
        error_m = ((place - batch.targets[:, 1:3]).square().sum(1) + 1).sqrt()
        if not is_training:
            return gather(error_m).mean()
        nats = nn.functional.cross_entropy(logits, label, ignore_index=NO_LABEL, reduction="none")
        return gather(error_m / batch.targets[:, 0] + _SEGMENT_LOSS_WEIGHT * nats).mean()

    def decode(self, batch: PromptBatch) -> Tensor:
        place, logits = self._forward(batch, slice(None))
        return torch.cat([place, top_classes(logits)], 1)

    def predict(self, questions: DestinationQuestions) -> pl.DataFrame:
        decoded = self.infer(questions, 2 + 2 * TOP_K).astype(float)
        assert self.space.frame is not None
        lon, lat = self.space.frame.to_degrees(decoded[:, 0], decoded[:, 1])
        return as_predictions(lon, lat, as_shortlist(decoded[:, 2:], self.arrays["ends"]))
