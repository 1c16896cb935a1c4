"""Travel time as a multiple of the route's usual time."""

from collections.abc import Callable
from functools import cached_property

import numpy as np
import polars as pl
import torch
from torch import Tensor

from waylore._core.arrays import Floats, Ints
from waylore.engines.common.state import KnownSegments
from waylore.engines.common.trip_statistics import (
    ObservedTimes,
    Percentiles,
    SegmentTimes,
    cross_fitting_folds,
)
from waylore.engines.trajcogn.examples import Examples, as_columns
from waylore.engines.trajcogn.model import Course, TaskModel
from waylore.engines.trajcogn.network import Batch
from waylore.engines.trajcogn.route_points import route_examples
from waylore.engines.trajcogn.team import whole
from waylore.tasks import Protocol, TrainingData
from waylore.tasks.travel_time import Questions
from waylore.trips.clock import local_time

_USUAL_SPREAD = 0.15


class TravelTimeModel(TaskModel[Questions, Floats]):
    """Answers are the usual seconds and, when learning, the actual ones."""

    suffix = " the total travel time is"

    @cached_property
    def times(self) -> SegmentTimes:
        return SegmentTimes.from_arrays(self.arrays)

    def course(
        self, history: TrainingData[Questions, Floats], checked: Callable[[int], Ints]
    ) -> Course:
        matched, train, check = history.train.matched, history.train_set, history.validation_set
        city, observed = matched.city, ObservedTimes.of(matched)
        known = KnownSegments.among(city, matched.routes.segment)
        self.arrays |= SegmentTimes.learn(city, known, observed).arrays()
        self.arrays["typical_s"] = train.answers.mean(keepdims=True)
        # Each training trip is described by usual times that never saw it.
        parts = [
            self._answered(
                train, np.flatnonzero(held), SegmentTimes.learn(city, known, observed.where(others))
            )
            for held, others in cross_fitting_folds(matched)
        ]
        held = self._answered(check, checked(len(check.rows)), self.times)
        return Course(Examples.join(parts), held, outputs=2)

    def _answered(
        self, exam: Protocol[Questions, Floats], rows: Ints, times: SegmentTimes
    ) -> Examples:
        examples = self._describe(exam.questions, rows, times)
        return examples._replace(answers=as_columns(examples.answers, exam.answers[rows]))

    def _describe(self, questions: Questions, rows: Ints, times: SegmentTimes) -> Examples:
        city, routes = questions.city, questions.routes.take(rows)
        clock = local_time(questions.departure[rows], questions.timezone)
        usual_s = times.seconds(city, routes)
        return route_examples(city, routes, clock, usual_s, self.ground, self.config.points)

    def examples(self, questions: Questions, rows: Ints) -> Examples:
        return self._describe(questions, rows, self.times)

    def prepared(self, questions: Questions) -> Questions:
        return questions.routed(self.times.router)

    def read_out(self, batch: Batch) -> Tensor:
        """Seconds, and the expected error of their logarithm."""
        ratio, spread = torch.exp(0.25 * self.outputs(batch)[0]).unbind(1)
        return torch.stack([batch.answers[:, 0] * ratio, _USUAL_SPREAD * spread], 1)

    def loss(self, batch: Batch, training: bool) -> Tensor:
        (seconds, spread), actual = self.read_out(batch).unbind(1), batch.answers[:, 1]
        error = (seconds - actual).abs()
        if not training:
            return whole(error).mean()
        # The spread learns how likely the error is under a Laplace law, without moving the time.
        surprise = torch.log(actual / seconds.detach()).abs() / spread + spread.log()
        cost = (error / float(self.arrays["typical_s"][0])) ** self.config.time_error_power
        return whole(cost + 0.02 * surprise).mean()

    def finish(self, course: Course) -> None:
        seconds, spread = self.run(course.held, self.read_out, self.form).T
        percentiles = Percentiles.calibrate(seconds, spread, course.held.answers[:, 1])
        self.arrays["percentiles"] = np.array(percentiles)

    def predict(self, questions: Questions) -> pl.DataFrame:
        seconds, spread = self.ask(questions, 2).T.astype(float)
        return Percentiles(*self.arrays["percentiles"]).frame(seconds, spread)


MODEL = TravelTimeModel
