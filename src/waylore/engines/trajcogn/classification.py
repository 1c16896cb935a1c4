"""The two tasks whose answer is one of the classes seen in training: driver and mode."""

from dataclasses import replace
from typing import TypeVar

import numpy as np
import polars as pl
import torch
from torch import Tensor, nn

from waylore._core.arrays import Ints
from waylore.city import City
from waylore.engines.trajcogn.classes import (
    INTERVALS_S,
    NamedClasses,
    as_shortlist,
    driver_features,
    fleet_arrays,
    leg_features,
    thinned,
    top_classes,
)
from waylore.engines.trajcogn.config import Hyperparameters
from waylore.engines.trajcogn.distributed import gather, gather_with_slice
from waylore.engines.trajcogn.estimator import FineTuningSet, TrajCognEstimator
from waylore.engines.trajcogn.examples import (
    TripExamples,
    as_columns,
    trip_examples,
)
from waylore.engines.trajcogn.network import PromptBatch
from waylore.matching import MatchedTrips
from waylore.tasks import Dataset, Protocol, TrainingData
from waylore.tasks.driver import as_predictions, distinct_drivers, encode_drivers
from waylore.tasks.mode import ModeQuestions
from waylore.tasks.top_k import NO_LABEL, TOP_K, TopK
from waylore.trips import Trips

Q = TypeVar("Q")

_MIN_LEG_POINTS = 12


class _TrajCognClassifier(NamedClasses[Q], TrajCognEstimator[Q, pl.Series]):
    """The target is an index into `classes`, or NOTHING for a class unseen in training."""

    def _labelled(self, protocol: Protocol[Q, pl.Series], rows: Ints) -> TripExamples:
        targets = as_columns(encode_drivers(protocol.answers[rows], self.classes))
        return self.examples(protocol.questions, rows)._replace(targets=targets)

    def _validation_examples(self, training: TrainingData[Q, pl.Series]) -> TripExamples:
        held = training.validation_set
        return self._labelled(held, self.validation_rows(len(held.rows), training.seed))

    def init_head(self, examples: FineTuningSet) -> None:
        counts = np.bincount(examples.train.targets[:, 0].astype(np.int64))
        self.network.head.second.bias.copy_(torch.from_numpy(np.log(counts)))

    def loss(self, batch: PromptBatch, is_training: bool) -> Tensor:
        label, mask = batch.targets[:, 0].long(), batch.targets.new_ones(1)
        if is_training and self.params.dropout:
            # Drawn for the whole batch, or all processes would drop the same units.
            labels, own = gather_with_slice(label)
            ones = mask.new_ones(len(labels), self.network.head.first.out_features)
            mask = nn.functional.dropout(ones, self.params.dropout)[own]
        logits = self.outputs(batch, dropout_mask=mask)[0]
        losses = nn.functional.cross_entropy(logits, label, ignore_index=NO_LABEL, reduction="none")
        return gather(losses).mean()

    def decode(self, batch: PromptBatch) -> Tensor:
        return top_classes(self.outputs(batch)[0])

    def _shortlist(self, questions: Q) -> TopK:
        return as_shortlist(self.infer(questions, 2 * TOP_K), np.arange(len(self.classes)))


class TrajCognDriver(_TrajCognClassifier[MatchedTrips]):
    """The features say how a trip's intervals, speeds and road offsets differ from the fleet's."""

    suffix = " the user connected to this trajectory is"

    @classmethod
    def fine_tuning_params(cls, params: Hyperparameters) -> Hyperparameters:
        """One trip says so little about its driver that the network would overfit."""
        return replace(params, weight_decay=1.0, dropout=0.3) if params.has("summary") else params

    def fine_tuning_set(self, training: TrainingData[MatchedTrips, pl.Series]) -> FineTuningSet:
        train = training.train_set
        self.classes = distinct_drivers(train.answers)
        self.arrays |= fleet_arrays(train.questions, self.space.known)
        validation = self._validation_examples(training)
        return FineTuningSet(self._labelled(train, train.rows), validation, len(self.classes))

    def examples(self, questions: MatchedTrips, rows: Ints) -> TripExamples:
        matched = questions.take(rows)
        examples = trip_examples(Dataset(matched), self.space, self.params.points)
        return examples._replace(features=driver_features(matched, self.space.known, self.arrays))

    def predict(self, questions: MatchedTrips) -> pl.DataFrame:
        return as_predictions(self.classes, self._shortlist(questions))


class TrajCognMode(_TrajCognClassifier[ModeQuestions]):
    """The features are histograms of a leg's motion. It gets no coordinates, and works anywhere."""

    local = False
    suffix = " the mode of travel is"

    @classmethod
    def pretraining_trips(cls, training: TrainingData[ModeQuestions, pl.Series]) -> Dataset:
        """Not the common trips: the split is by user, and those may be the held-out users'."""
        legs = training.train_set.questions
        return Dataset(thinned(legs.legs, INTERVALS_S[0]), legs.map)

    def fine_tuning_set(self, training: TrainingData[ModeQuestions, pl.Series]) -> FineTuningSet:
        train = training.train_set
        self.classes = distinct_drivers(train.answers)
        targets = as_columns(encode_drivers(train.answers, self.classes))
        # The map is optional in this task, so legs that have one are also learnt without it.
        copies = [
            self._leg_examples(train.questions.legs, city, interval_s)._replace(targets=targets)
            for city in dict.fromkeys([train.questions.map, None])
            for interval_s in INTERVALS_S
        ]
        validation = self._validation_examples(training)
        return FineTuningSet(TripExamples.concat(copies), validation, len(self.classes))

    def examples(self, questions: ModeQuestions, rows: Ints) -> TripExamples:
        return self._leg_examples(questions.legs.take(rows), questions.map, INTERVALS_S[0])

    def _leg_examples(self, legs: Trips, city: City | None, interval_s: float) -> TripExamples:
        legs = thinned(legs, interval_s)
        max_points = max(self.params.points, _MIN_LEG_POINTS)
        examples = trip_examples(Dataset(legs, city), self.space, max_points)
        return examples._replace(features=leg_features(legs), places=examples.places[:, :0])

    def predict(self, questions: ModeQuestions) -> pl.DataFrame:
        return self.as_modes(self._shortlist(questions))
