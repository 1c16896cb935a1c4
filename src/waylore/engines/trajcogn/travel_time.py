"""Travel time as a multiple of the route's usual time.

The points are stretches of equal length along the route: a point per fix would leak the time.
"""

from functools import cached_property
from typing import Self

import numpy as np
import polars as pl
import torch
from torch import Tensor

from waylore._core import ragged
from waylore._core.arrays import Array, Floats, Ints
from waylore.city import ROAD_CLASSES, City
from waylore.city.routes import Routes, route_ends, signals_passed, turns_rad
from waylore.engines.common.journeys import (
    JourneyEstimator,
    JourneyModel,
    LegModel,
    percentile_range,
)
from waylore.engines.common.state import KnownSegments
from waylore.engines.common.trip_statistics import (
    ObservedTimes,
    SegmentTimes,
    cross_fitting_folds,
)
from waylore.engines.trajcogn.config import TrajCognConfig
from waylore.engines.trajcogn.distributed import gather
from waylore.engines.trajcogn.estimator import FineTuningSet, TrajCognEstimator
from waylore.engines.trajcogn.examples import (
    TrajectoryPoints,
    TripExamples,
    as_channels,
    as_columns,
    clock_features,
    poi_phrases,
    week_hours,
)
from waylore.engines.trajcogn.network import PromptBatch
from waylore.tasks import Protocol, TrainingData
from waylore.tasks.tracks import along_routes
from waylore.tasks.travel_time import Form, TravelTimeQuestions
from waylore.trips.clock import LocalTime

_INITIAL_SPREAD = 0.15
_STRETCH_M = 250.0
_CALIBRATION_TRIPS = 1_000
"""The latest validation trips, on which each form of question is calibrated."""


class TrajCognTravelTime(
    TrajCognEstimator[TravelTimeQuestions, Floats], LegModel, JourneyEstimator
):
    """The targets are the route's usual seconds and, in training, the actual ones."""

    suffix = " the total travel time is"

    @cached_property
    def times(self) -> SegmentTimes:
        return SegmentTimes.from_arrays(self.arrays)

    @classmethod
    def fit(
        cls, training: TrainingData[TravelTimeQuestions, Floats], config: TrajCognConfig
    ) -> Self:
        """The network learns driven routes. The other forms get a factor and a range each."""
        model, held_out = super().fit(training, config), training.validation
        count = _CALIBRATION_TRIPS // (1 if cls.validation_limit(config) is None else 10)
        latest = held_out.take(np.arange(len(held_out))[-count:])
        journeys = JourneyModel.fit(model, training.train, latest, training.seed, correct_bias=True)
        journeys.percentiles[0, Form.DRIVEN] = model.arrays["percentiles"]  # from more trips
        model.arrays |= journeys.arrays()
        return model

    def fine_tuning_set(self, training: TrainingData[TravelTimeQuestions, Floats]) -> FineTuningSet:
        matched, train, held = training.train.matched, training.train_set, training.validation_set
        city, observed = matched.city, ObservedTimes.of(matched)
        known = KnownSegments.among(city, matched.routes.segment)
        self.arrays |= SegmentTimes.learn(city, known, observed).arrays()
        self.arrays["typical_s"] = train.answers.mean(keepdims=True)
        parts = []
        for fold, others in cross_fitting_folds(
            matched
        ):  # a training trip's usual times are out-of-fold
            times = SegmentTimes.learn(city, known, observed.where(others))
            parts.append(self._labelled(train, np.flatnonzero(fold), times))
        rows = self.validation_rows(len(held.rows), training.seed)
        return FineTuningSet(TripExamples.concat(parts), self._labelled(held, rows, self.times), 2)

    def _labelled(
        self, protocol: Protocol[TravelTimeQuestions, Floats], rows: Ints, times: SegmentTimes
    ) -> TripExamples:
        examples = self.examples(protocol.questions, rows, times)
        return examples._replace(targets=as_columns(examples.targets, protocol.answers[rows]))

    def preprocess(self, questions: TravelTimeQuestions) -> TravelTimeQuestions:
        return questions.with_routes(questions.routes)

    def route(self, questions: TravelTimeQuestions) -> Routes:
        keys = np.zeros(len(questions), int)
        return questions.routed(lambda _: questions.city.derived(self.times.router), keys)

    def time(self, questions: TravelTimeQuestions, routes: Routes) -> tuple[Floats, Floats]:
        seconds, spread = self.infer(questions.with_routes(routes), 2).T.astype(float)
        return seconds, spread

    def row_seconds(self, city: City, routes: Routes) -> Floats:
        return self.times.seconds(city, routes)

    def examples(
        self, questions: TravelTimeQuestions, rows: Ints, times: SegmentTimes | None = None
    ) -> TripExamples:
        city, routes = questions.city, questions.routes.take(rows)
        clock = LocalTime(*(column[rows] for column in questions.clock))
        usual_s = (self.times if times is None else times).seconds(city, routes)
        ends, length_m = route_ends(city, routes), np.maximum(routes.length_m, 1)
        total_s = np.maximum(ragged.sums(usual_s, routes.offsets), 1)
        features = as_columns(
            np.log(ends.straight_m + 50),
            ends.straight_m / length_m,
            np.log(length_m),
            np.log(total_s),
            np.log(total_s / length_m),
            np.log1p(ragged.sums(np.abs(turns_rad(city, routes)), routes.offsets)),
            np.log1p(ragged.sums(signals_passed(city, routes), routes.offsets)),
            *np.log(np.maximum(ends.junctions_m, 0) + 3),
            clock_features(clock),
        )
        return TripExamples(
            self._stretches(city, routes, clock, usual_s),
            week_hours(clock),
            poi_phrases(city, "starts", *ends.origin),
            poi_phrases(city, "ends", *ends.destination),
            np.stack([self.space.to_metres(*end) for end in (ends.origin, ends.destination)], 1),
            features,
            as_columns(total_s),
        )

    def _stretches(
        self, city: City, routes: Routes, clock: LocalTime, usual_s: Floats
    ) -> TrajectoryPoints:
        length_m = np.maximum(routes.length_m, 1e-3)
        counts = np.clip(np.ceil(length_m / _STRETCH_M), 1, self.params.points).astype(np.int64)
        route = ragged.owners(offsets := ragged.offsets_from(counts))
        row, point, share = _overlaps(routes, length_m, offsets)
        stretch_m = (length_m / counts)[route]

        def total(values: Array) -> Array:
            return np.bincount(point, values[row] * share, len(route))

        def mean(values: Array) -> Floats:
            return total(values * routes.metres) / stretch_m

        middle_m = (np.arange(len(route)) - offsets[route] + 0.5) * stretch_m
        lon, lat = along_routes(city, routes, route, middle_m)
        heading, turns = city.bearings_rad[0][routes.segment], turns_rad(city, routes)
        classes, seconds = city.network.road_class[routes.segment], total(usual_s)
        day = 2 * np.pi * clock.hour[route] / 24
        named = {
            **dict(zip(("east", "north"), self.space.to_metres(lon, lat).T, strict=True)),
            "heading_east": mean(np.sin(heading)),
            "heading_north": mean(np.cos(heading)),
            "metres": np.log1p(stretch_m / 5),
            "turn": total(turns),
            "winding": np.log1p(total(np.abs(turns))),
            **{name: mean(classes == number) for number, name in enumerate(ROAD_CLASSES)},
            "day_sin": np.sin(day),
            "day_cos": np.cos(day),
            "usual_seconds": np.log1p(seconds),
            "usual_pace": np.log((seconds + 0.1) / (stretch_m + 1)),
            "signals": np.log1p(total(signals_passed(city, routes))),
        }
        channels = as_channels(len(route), named)
        segment_counts = np.bincount(point, minlength=len(route))
        segments = self.space.known.rows(city)[routes.segment[row]].astype(np.int32)
        weights = (routes.metres[row] * share / stretch_m[point]).astype(np.float32)
        return TrajectoryPoints(counts, lon, lat, channels, segment_counts, segments, weights)

    def decode(self, batch: PromptBatch) -> Tensor:
        """Seconds, and the expected error of their logarithm."""
        ratio, spread = torch.exp(0.25 * self.outputs(batch)[0]).unbind(1)
        return torch.stack([batch.targets[:, 0] * ratio, _INITIAL_SPREAD * spread], 1)

    def loss(self, batch: PromptBatch, is_training: bool) -> Tensor:
        (seconds, spread), actual = self.decode(batch).unbind(1), batch.targets[:, 1]
        error = (seconds - actual).abs()
        if not is_training:
            return gather(error).mean()
        # The spread is trained by a Laplace likelihood, which sends no gradient to the time.
        nats = torch.log(actual / seconds.detach()).abs() / spread + spread.log()
        cost = (error / float(self.arrays["typical_s"][0])) ** self.params.time_error_power
        return gather(cost + 0.02 * nats).mean()

    def calibrate(self, examples: FineTuningSet) -> None:
        seconds, spread = self.run(examples.validation).T
        log_error = np.log(examples.validation.targets[:, 1] / seconds)
        self.arrays["percentiles"] = np.array(percentile_range(log_error, spread))

    def journey_parts(self) -> tuple[JourneyModel, LegModel]:
        return JourneyModel.from_arrays(self.arrays, self.arrays["percentiles"]), self

    def predict(self, questions: TravelTimeQuestions) -> pl.DataFrame:
        return self.journey_parts()[0].predict(self, questions)


def _overlaps(routes: Routes, length_m: Floats, offsets: Ints) -> tuple[Ints, Ints, Floats]:
    """Each overlap of a route's row with a stretch: the row, the stretch, and the row's share."""
    owner, metres = ragged.owners(routes.offsets), routes.metres.astype(float)
    counts = np.diff(offsets)[owner]
    # Whole millimetres add up exactly, whichever routes come before.
    millimetres = np.rint(1000 * metres)
    end = np.cumsum(millimetres)
    end -= (end - millimetres)[routes.offsets[:-1]][owner]
    scale = counts / (1000 * length_m[owner])
    start, end = (end - millimetres) * scale, end * scale
    first, last = (np.clip(place.astype(np.int64), 0, counts - 1) for place in (start, end))
    overlaps, rank = ragged.spans(first, last - first + 1)
    row = ragged.owners(overlaps)
    inside = np.minimum(end[row], rank + 1) - np.maximum(start[row], rank)
    share = np.clip(inside / np.maximum(end - start, 1e-9)[row], 0, 1)
    return row, offsets[owner[row]] + rank, share
