"""The two tasks whose answer is one of the classes seen in training: driver and mode."""

from dataclasses import replace
from pathlib import Path
from typing import Self, TypeVar

import numpy as np
import polars as pl
import torch
from torch import Tensor, nn

from waylore._core import ragged
from waylore._core.arrays import Floats, Ints
from waylore.city import City
from waylore.engines.common.state import flatten, unflatten
from waylore.engines.common.trip_statistics import (
    BIN_COUNTS,
    FleetProfile,
    QuantileBins,
    driving_features,
)
from waylore.engines.trajcogn.config import Hyperparameters
from waylore.engines.trajcogn.distributed import gather, gather_with_slice
from waylore.engines.trajcogn.estimator import FineTuningSet, TrajCognEstimator
from waylore.engines.trajcogn.examples import (
    Kinematics,
    TripExamples,
    as_columns,
    clock_features,
    trip_examples,
)
from waylore.engines.trajcogn.network import PromptBatch
from waylore.matching import MatchedTrips
from waylore.tasks import Dataset, Protocol, TrainingData
from waylore.tasks.driver import as_predictions, distinct_drivers, encode_drivers
from waylore.tasks.legs import downsample
from waylore.tasks.mode import ModeQuestions
from waylore.tasks.top_k import NO_LABEL, TOP_K, TopK
from waylore.trips import Trips
from waylore.trips.clock import local_time

Q = TypeVar("Q")

_CLASSES_FILE = "names.parquet"
_MIN_LEG_POINTS = 12
_INTERVALS_S = (4.0, 15.0, 60.0)
"""Legs are thinned to the first, so that devices look alike. The others augment training."""
_SPEED_EDGES_MPS = (0.3, 0.7, 1.1, 1.5, 2, 3, 4, 5, 6.5, 8, 10, 13, 16, 20, 26, 35)
_ACCELERATION_EDGES_MPS2 = (0.02, 0.05, 0.1, 0.2, 0.35, 0.6, 1)
_TURN_EDGES_RAD = (0.02, 0.06, 0.15, 0.4, 1)
_INTERVAL_EDGES_S = (10, 30, 100)


def top_classes(logits: Tensor) -> Tensor:
    """[B, 2 * LENGTH]: the indices of the likeliest classes, then their probabilities."""
    probability, index = nn.functional.pad(logits.softmax(1), (0, TOP_K), value=-1).topk(TOP_K)
    return torch.cat([index, probability], 1)


def as_shortlist(top: Floats, labels: Ints) -> TopK:
    """From rows of `top_classes`, and the label that each index stands for."""
    index, probability = np.split(top.astype(float), 2, axis=1)
    chosen = np.append(labels, [NO_LABEL] * TOP_K)[index.astype(np.int64)]
    return TopK(chosen, np.where(chosen == NO_LABEL, 0, probability))


class _TrajCognClassifier(TrajCognEstimator[Q, pl.Series]):
    """The target is an index into `classes`, or NOTHING for a class unseen in training."""

    classes: pl.Series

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

    def save(self, folder: Path) -> None:
        super().save(folder)
        self.classes.to_frame().write_parquet(folder / _CLASSES_FILE)

    @classmethod
    def load(cls, folder: Path) -> Self:
        model = super().load(folder)
        model.classes = pl.read_parquet((folder / _CLASSES_FILE).read_bytes()).to_series()
        return model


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
        fleet = FleetProfile.of(train.questions, self.space.known)
        measured, _ = driving_features(train.questions, self.space.known, fleet)
        bins = {name: QuantileBins.of(measured[name].value, n) for name, n in BIN_COUNTS.items()}
        self.arrays |= flatten({"traffic": fleet, **bins})
        validation = self._validation_examples(training)
        return FineTuningSet(self._labelled(train, train.rows), validation, len(self.classes))

    def examples(self, questions: MatchedTrips, rows: Ints) -> TripExamples:
        matched = questions.take(rows)
        trips, fleet = matched.trips, unflatten(self.arrays, "traffic", FleetProfile)
        measured, numeric = driving_features(matched, self.space.known, fleet)
        clock = local_time(trips.departure, trips.timezone)
        # Half-days from four o'clock, when taxi shifts change.
        shift = (clock.weekday * 24 + clock.hour - 4) % 168 // 12
        features = [numeric, clock_features(clock), shift[:, None] == np.arange(14)]
        for name, (trip, value) in measured.items():
            bins = unflatten(self.arrays, name, QuantileBins)
            features.append(bins.excess(trip, np.digitize(value, bins.edges), len(trips)))
        examples = trip_examples(Dataset(matched), self.space, self.params.points)
        return examples._replace(features=as_columns(*features))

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
        return Dataset(_thinned(legs.legs, _INTERVALS_S[0]), legs.map)

    def fine_tuning_set(self, training: TrainingData[ModeQuestions, pl.Series]) -> FineTuningSet:
        train = training.train_set
        self.classes = distinct_drivers(train.answers)
        targets = as_columns(encode_drivers(train.answers, self.classes))
        # The map is optional in this task, so legs that have one are also learnt without it.
        copies = [
            self._leg_examples(train.questions.legs, city, interval_s)._replace(targets=targets)
            for city in dict.fromkeys([train.questions.map, None])
            for interval_s in _INTERVALS_S
        ]
        validation = self._validation_examples(training)
        return FineTuningSet(TripExamples.concat(copies), validation, len(self.classes))

    def examples(self, questions: ModeQuestions, rows: Ints) -> TripExamples:
        return self._leg_examples(questions.legs.take(rows), questions.map, _INTERVALS_S[0])

    def _leg_examples(self, legs: Trips, city: City | None, interval_s: float) -> TripExamples:
        legs = _thinned(legs, interval_s)
        step, leg = Kinematics(legs, slice(None), legs.offsets), ragged.owners(legs.offsets)
        seconds, duration_s = np.nan_to_num(step.seconds), np.maximum(legs.duration_s, 1)

        def histogram(values: Floats, edges: tuple[float, ...]) -> Floats:
            """The root of the share of each leg's time in each bin."""
            cell = leg * (len(edges) + 1) + np.digitize(np.abs(np.nan_to_num(values)), edges)
            spent_s = np.bincount(cell, seconds, len(legs) * (len(edges) + 1))
            return np.asarray(np.sqrt(spent_s.reshape(len(legs), -1) / duration_s[:, None]))

        length_m = ragged.sums(np.nan_to_num(step.metres), legs.offsets)
        features = as_columns(
            histogram(step.speed, _SPEED_EDGES_MPS),
            histogram(step.acceleration, _ACCELERATION_EDGES_MPS2),
            histogram(step.turn, _TURN_EDGES_RAD),
            histogram(seconds, _INTERVAL_EDGES_S),
            np.log1p(as_columns(length_m, legs.duration_s, length_m / duration_s)),
        )
        max_points = max(self.params.points, _MIN_LEG_POINTS)
        examples = trip_examples(Dataset(legs, city), self.space, max_points)
        return examples._replace(features=features, places=examples.places[:, :0])

    def predict(self, questions: ModeQuestions) -> pl.DataFrame:
        top = self._shortlist(questions)
        mode = self.classes.gather(top.labels[:, 0])
        return pl.DataFrame({"mode": mode, "probability": top.probability[:, 0]})


def _thinned(legs: Trips, interval_s: float) -> Trips:
    fixes = np.flatnonzero(downsample(legs, interval_s))
    return legs.select(np.arange(len(legs)), np.searchsorted(fixes, legs.offsets), fixes)
