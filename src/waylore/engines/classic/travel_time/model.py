"""Fitting, applying and storing the classic travel-time model."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import polars as pl

from waylore._core import boosting
from waylore._core.arrays import Floats
from waylore._core.boosting import apply, boost, load_trees, save_trees
from waylore._core.display import progress
from waylore.engines.base import Config, Estimator, Predictor
from waylore.engines.classic.travel_time.features import route_features, with_estimates
from waylore.engines.classic.travel_time.prior import PriorTimes
from waylore.engines.classic.travel_time.traffic import Journeys, Traffic, districts
from waylore.engines.common.percentiles import Percentiles
from waylore.engines.common.segment_times import Observed, folds
from waylore.engines.common.state import KnownSegments, load_state, save_state
from waylore.tasks import TrainingData
from waylore.tasks.travel_time import Questions
from waylore.trips.clock import local_time

_MIDDLE = {
    "objective": "huber",
    "alpha": 0.05,
    "metric": "l1",
    "learning_rate": 0.2,
    "num_leaves": 48,
    "min_data_in_leaf": 60,
    "feature_fraction": 0.6,
    "max_bin": 127,
}
_SPREAD = {"objective": "gamma", "learning_rate": 0.1, "num_leaves": 16, "min_data_in_leaf": 100}


class _Inputs(NamedTuple):
    features: Floats
    estimate_s: Floats

    def table(self, actual_s: Floats) -> boosting.Dataset:
        """Errors in log time, weighted by time, are nearly errors in seconds."""
        weight = self.estimate_s / self.estimate_s.mean()
        return boosting.Dataset(self.features, np.log(actual_s / self.estimate_s), weight=weight)

    def seconds(self, middle: boosting.Booster) -> Floats:
        return np.asarray(self.estimate_s * np.exp(apply(middle, self.features)))

    def error_table(self, middle: boosting.Booster, actual_s: Floats) -> boosting.Dataset:
        return boosting.Dataset(
            self.features, np.clip(np.abs(np.log(actual_s / self.seconds(middle))), 0.01, 1)
        )


@dataclass(frozen=True, eq=False)
class TravelTimeModel(Estimator[Questions, Floats]):
    """Additive estimates, trees for the median on top of them, and trees for the spread."""

    traffic: Traffic
    middle: boosting.Booster
    spread: boosting.Booster
    percentiles: Percentiles

    @classmethod
    def fit(cls, history: TrainingData[Questions, Floats], config: Config) -> Self:
        train_s, held_s, seed = (
            history.train_set.answers,
            history.validation_set.answers,
            history.seed,
        )
        traffic, train = _learn_traffic(history)
        held = _inputs(history.validation_set.questions, traffic)
        middle = boost(_MIDDLE, train.table(train_s), held.table(held_s), 600, seed)
        errors = train.error_table(middle, train_s), held.error_table(middle, held_s)
        spread = boost(_SPREAD, *errors, 100, seed)
        percentiles = Percentiles.calibrate(
            held.seconds(middle), apply(spread, held.features), held_s
        )
        return cls(traffic, middle, spread, percentiles)

    @classmethod
    def unfitted(cls) -> Predictor[Questions]:
        return PriorTimes()

    def predict(self, questions: Questions) -> pl.DataFrame:
        inputs = _inputs(questions.routed(self.traffic.usual.router), self.traffic)
        return self.percentiles.frame(
            inputs.seconds(self.middle), apply(self.spread, inputs.features)
        )

    def save(self, folder: Path) -> None:
        save_state(folder, self.traffic.arrays(), {"percentiles": self.percentiles})
        save_trees(self.middle, folder / "middle.txt")
        save_trees(self.spread, folder / "spread.txt")

    @classmethod
    def load(cls, folder: Path) -> Self:
        arrays, facts = load_state(folder)
        trees = load_trees(folder / "middle.txt"), load_trees(folder / "spread.txt")
        return cls(Traffic.from_arrays(arrays), *trees, Percentiles(*facts["percentiles"]))

    def settings(self) -> dict[str, Any]:
        return {"trees": self.middle.num_trees(), **_MIDDLE}


def _journeys(questions: Questions) -> tuple[Journeys, Floats]:
    city, routes = questions.city, questions.routes
    clock = local_time(questions.departure, questions.timezone)
    return Journeys.of(city, routes, clock), route_features(city, routes, clock)


def _inputs(questions: Questions, traffic: Traffic) -> _Inputs:
    journeys, features = _journeys(questions)
    estimates = traffic.estimates(journeys)
    return _Inputs(with_estimates(features, estimates, questions.routes.length_m), estimates[:, -1])


def _learn_traffic(history: TrainingData[Questions, Floats]) -> tuple[Traffic, _Inputs]:
    """Traffic from all training trips, and their own inputs from traffic that never saw them."""
    matched, actual_s = history.train.matched, history.train_set.answers
    journeys, features = _journeys(history.train_set.questions)
    known, observed = (
        KnownSegments.among(matched.city, matched.routes.segment),
        Observed.of(matched),
    )
    district, estimates = districts(matched.city, known), np.empty((len(matched), 5))
    with progress("Learning segment times", 1.2 * len(matched)) as advance:
        for held, others in folds(matched):
            traffic = Traffic.learn(
                known, district, journeys.where(~held), observed.where(others), actual_s[~held]
            )
            estimates[held] = traffic.estimates(journeys.where(held))
            advance(held.sum())
        traffic = Traffic.learn(known, district, journeys, observed, actual_s)
    return traffic, _Inputs(
        with_estimates(features, estimates, matched.routes.length_m), estimates[:, -1]
    )
