"""The mode of a leg, from how it moves and, if there is a map, on what roads. It knows no place."""

from collections.abc import Callable

import numpy as np
import polars as pl

from waylore._core import ragged
from waylore._core.arrays import Floats, Ints
from waylore.engines.trajcogn.classifier import Classifier
from waylore.engines.trajcogn.examples import Examples, as_columns
from waylore.engines.trajcogn.fix_points import Steps, trip_examples
from waylore.engines.trajcogn.model import Course
from waylore.tasks import Dataset, TrainingData
from waylore.tasks.mode import Questions
from waylore.tasks.mode.steps import spaced
from waylore.tasks.shortlist import Shortlist
from waylore.trips import Trips

_LEAST_POINTS = 12
_INTERVALS_S = (4.0, 15.0, 60.0)
"""Legs are read at the first, so that devices look alike, and learnt at the others too."""
_SPEEDS_MPS = (0.3, 0.7, 1.1, 1.5, 2, 3, 4, 5, 6.5, 8, 10, 13, 16, 20, 26, 35)
_ACCELERATIONS = (0.02, 0.05, 0.1, 0.2, 0.35, 0.6, 1)
_TURNS_RAD = (0.02, 0.06, 0.15, 0.4, 1)
_INTERVAL_EDGES_S = (10, 30, 100)


class ModeModel(Classifier[Questions]):
    """Facts are the shares of a leg's time at each speed, acceleration and rate of turning."""

    local = False
    suffix = " the mode of travel is"

    @classmethod
    def unlabelled(cls, history: TrainingData[Questions, pl.Series]) -> Dataset:
        """Not the common trips: the split is by user, and those may be the held-out users'."""
        legs = history.train_set.questions
        return Dataset(_thinned(legs.legs, _INTERVALS_S[0]), legs.map)

    def course(
        self, history: TrainingData[Questions, pl.Series], checked: Callable[[int], Ints]
    ) -> Course:
        train, check = history.train_set, history.validation_set
        answers, legs = self.enrol(train.answers), train.questions.legs
        # The map is optional in this task, so legs that have one are also learnt without.
        maps = dict.fromkeys([train.questions.map, None])
        copies = [
            self._describe(Dataset(_thinned(legs, interval_s), city))._replace(answers=answers)
            for city in maps
            for interval_s in _INTERVALS_S
        ]
        return Course(
            Examples.join(copies), self.answered(check, checked(len(check.rows))), len(self.names)
        )

    def examples(self, questions: Questions, rows: Ints) -> Examples:
        return self._describe(
            Dataset(_thinned(questions.legs.take(rows), _INTERVALS_S[0]), questions.map)
        )

    def _describe(self, data: Dataset) -> Examples:
        trips = data.trips
        step, leg = (
            Steps(trips, np.arange(len(trips.lon)), trips.offsets),
            ragged.owners(trips.offsets),
        )
        seconds = np.nan_to_num(step.seconds)

        def shares(values: Floats, edges: tuple[float, ...]) -> Floats:
            cell = leg * (len(edges) + 1) + np.digitize(np.abs(np.nan_to_num(values)), edges)
            spent = np.bincount(cell, seconds, len(trips) * (len(edges) + 1)).reshape(
                len(trips), -1
            )
            return np.asarray(np.sqrt(spent / np.maximum(trips.duration_s, 1)[:, None]))

        length_m = ragged.sums(np.nan_to_num(step.metres), trips.offsets)
        facts = as_columns(
            shares(step.speed, _SPEEDS_MPS),
            shares(step.acceleration, _ACCELERATIONS),
            shares(step.turn, _TURNS_RAD),
            shares(seconds, _INTERVAL_EDGES_S),
            np.log1p(
                as_columns(length_m, trips.duration_s, length_m / np.maximum(trips.duration_s, 1))
            ),
        )
        examples = trip_examples(data, self.ground, max(self.config.points, _LEAST_POINTS))
        return examples._replace(facts=facts, places=examples.places[:, :0])

    def frame(self, likeliest: Shortlist) -> pl.DataFrame:
        best = self.names.gather(likeliest.labels[:, 0])
        return pl.DataFrame({"mode": best, "probability": likeliest.probability[:, 0]})


def _thinned(legs: Trips, interval_s: float) -> Trips:
    kept = spaced(legs, interval_s)
    offsets = ragged.offsets_from(ragged.sums(kept, legs.offsets).astype(np.int64))
    return legs.select(np.arange(len(legs)), offsets, np.flatnonzero(kept))


MODEL = ModeModel
