"""Travel time from segment times and boosted trees, or from physical priors."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import polars as pl

from waylore._core.arrays import Floats
from waylore.city import City
from waylore.engines.base import Config, Estimator
from waylore.engines.classic.travel_time.legs import ClassicLegs, fit_legs
from waylore.engines.classic.travel_time.matrix import MatrixTrees
from waylore.engines.classic.travel_time.traffic import ARRAYS, TrafficModel, period_of
from waylore.engines.classic.travel_time.trees import MEDIAN, DriverEffects, Trees
from waylore.engines.common.journeys import (
    JourneyEstimator,
    JourneyModel,
    LegModel,
    PriorLegs,
    prior_router,
    rush_factor,
)
from waylore.engines.common.matrices import MatrixModel
from waylore.engines.common.state import flatten, load_state, save_state, unflatten
from waylore.engines.common.trip_statistics import SegmentTimes
from waylore.routing.matrix import travel_matrix
from waylore.routing.router import Router
from waylore.tasks import TrainingData
from waylore.tasks.travel_time import Form, TravelTimeQuestions
from waylore.tasks.travel_time.questions import RoadPoints
from waylore.trips.clock import LocalTime

_PREFIXES = {Form.DRIVEN: "", Form.PAIR: "pair_", Form.UNDER_WAY: "under_way_"}
"""Of the files of each form's trees."""
_DISTILLED_PAIRS = 50_000
_LEAST_PRIOR_WEIGHT = 0.05
"""A matrix ignores a smaller one, for which the priors' routes are not worth finding."""
_UNCALIBRATED = JourneyModel.uniform(-0.3, 0.45)


@dataclass(frozen=True, eq=False)
class ClassicTravelTime(Estimator[TravelTimeQuestions, Floats], JourneyEstimator, MatrixModel):
    """Times for single legs, and their calibration for each form of question."""

    legs: ClassicLegs
    journeys: JourneyModel
    matrix_trees: MatrixTrees | None
    """None in a model of format 1."""

    @classmethod
    def fit(cls, training: TrainingData[TravelTimeQuestions, Floats], config: Config) -> Self:
        legs, pairs = fit_legs(training)
        shares = training.train, training.validation
        forms = [Form.DRIVEN] if training.main_protocol_only else list(Form)
        journeys = JourneyModel.fit(legs, *shares, training.seed, correct_bias=False, forms=forms)
        if pairs is None or Form.PAIR not in legs.trees:  # or no trip's ends have a legal route
            return cls(legs, journeys, None)
        some = pairs.take(np.arange(0, len(pairs), len(pairs) // _DISTILLED_PAIRS + 1))
        anonymous = replace(some, driver=some.driver.clear(len(some)))
        return cls(legs, journeys, MatrixTrees.fit(legs, anonymous, training.seed))

    @classmethod
    def unfitted(cls) -> "PriorTravelTime":
        return PriorTravelTime()

    def predict(self, questions: TravelTimeQuestions) -> pl.DataFrame:
        return self.journeys.predict(self.legs, questions)

    def journey_parts(self) -> tuple[JourneyModel, LegModel]:
        return self.journeys, self.legs

    def matrix(
        self, city: City, origins: RoadPoints, destinations: RoadPoints, clock: LocalTime
    ) -> tuple[Floats, Floats]:
        seconds, metres = travel_matrix(
            self.router(city, clock), origins.places, destinations.places
        )
        if self.matrix_trees is not None:
            self.matrix_trees.correct(
                self.legs, city, clock, (origins, destinations), (seconds, metres)
            )
        rows, columns = np.nonzero((metres > self.journeys.longest_m) & np.isfinite(metres))
        weight = self.journeys.prior_weight(metres[rows, columns])
        far = weight >= _LEAST_PRIOR_WEIGHT
        rows, columns, weight = rows[far], columns[far], weight[far]
        if len(rows):
            (starts, row), (ends, column) = (
                np.unique(one, return_inverse=True) for one in (rows, columns)
            )
            prior_s, _ = PriorTravelTime().matrix(
                city, origins.take(starts), destinations.take(ends), clock
            )
            seconds[rows, columns] *= (prior_s[row, column] / seconds[rows, columns]) ** weight
        return seconds, metres

    def router(self, city: City, clock: LocalTime) -> Router:
        return city.derived(self.legs.traffic.routers)(period_of(clock).item())

    def save(self, folder: Path) -> None:
        legs, traffic = self.legs, self.legs.traffic
        arrays = traffic.typical.arrays() | {name: getattr(traffic, name) for name in ARRAYS}
        if legs.drivers is not None and legs.pair_correction is not None:
            arrays |= flatten({"drivers": legs.drivers}) | {"pair_correction": legs.pair_correction}
        save_state(folder, arrays | self.journeys.arrays(), {})
        for form, trees in legs.trees.items():
            trees.save(folder, _PREFIXES[form])
        if self.matrix_trees is not None:
            self.matrix_trees.save(folder)

    @classmethod
    def load(cls, folder: Path) -> Self:
        arrays, facts = load_state(folder)
        traffic = TrafficModel(SegmentTimes.from_arrays(arrays), *(arrays[name] for name in ARRAYS))
        trees = {
            form: Trees.load(folder, prefix)
            for form, prefix in _PREFIXES.items()
            if (folder / f"{prefix}middle.txt").exists()
        }
        drivers = unflatten(arrays, "drivers", DriverEffects) if "drivers.key" in arrays else None
        legs = ClassicLegs(traffic, trees, arrays.get("pair_correction"), drivers)
        return cls(
            legs,
            JourneyModel.from_arrays(arrays, facts.get("percentiles")),
            MatrixTrees.load(folder),
        )

    def settings(self) -> dict[str, Any]:
        return {"trees": self.legs.trees[Form.DRIVEN].median.num_trees(), **MEDIAN}


class PriorTravelTime(
    Estimator[TravelTimeQuestions, Floats], PriorLegs, JourneyEstimator, MatrixModel
):
    """Times from speed limits, signals, turns and rush hours. Percentiles are not calibrated."""

    @classmethod
    def fit(cls, training: TrainingData[TravelTimeQuestions, Floats], config: Config) -> Self:
        return cls()

    def predict(self, questions: TravelTimeQuestions) -> pl.DataFrame:
        return _UNCALIBRATED.predict(self, questions)

    def journey_parts(self) -> tuple[JourneyModel, LegModel]:
        return _UNCALIBRATED, self

    def matrix(
        self, city: City, origins: RoadPoints, destinations: RoadPoints, clock: LocalTime
    ) -> tuple[Floats, Floats]:
        seconds, metres = travel_matrix(
            city.derived(prior_router), origins.places, destinations.places
        )
        return seconds * rush_factor(city, clock).item(), metres

    def router(self, city: City, clock: LocalTime) -> Router:
        return city.derived(prior_router)

    def router_limits(
        self, city: City, origin: RoadPoints, clock: LocalTime, limits_s: Floats
    ) -> Floats:
        return limits_s / rush_factor(city, clock)
