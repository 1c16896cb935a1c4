"""Travel time: additive estimates from segment times, corrected by gradient-boosted trees.

Segment times are scaled by factors for the hour and the district, and corrected by ridge regression
on whole trips. Trees trained on out-of-fold estimates then predict the median and the spread.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import polars as pl

from waylore._core import boosting, ragged
from waylore._core.arrays import Array, Bools, Floats, Ints
from waylore._core.display import progress
from waylore._core.geometry import LocalProjection, bearing_rad
from waylore.city import ROAD_CLASSES, Access, City
from waylore.city.routes import Routes, locate, route_ends, signals_passed, turns_rad
from waylore.engines.base import Config, Estimator
from waylore.engines.common.state import KnownSegments, load_state, save_state
from waylore.engines.common.trip_statistics import (
    ObservedTimes,
    Percentiles,
    SegmentTimes,
    cross_fitting_folds,
    shrunk_ratio,
)
from waylore.tasks import TrainingData
from waylore.tasks.travel_time import TravelTimeQuestions
from waylore.trips.clock import LocalTime, local_time

_HOURS = 72  # of a weekday, a Saturday and a Sunday
_PERIODS = 16  # three-hour stretches of a weekday and of a weekend day
_DISTRICT_M = 600.0
_HOUR_PRIOR_S = 20_000.0
_DISTRICT_PRIOR_S = 3_000.0
_SEGMENT_PRIOR_S = 400.0
_RIDGE = 8.0
_RIDGE_ITERATIONS = 20
_END_S = 15.0
"""In the ridge regression, an origin or destination counts as a segment that takes this long."""
_ARRAYS = ("district", "by_hour", "by_district_hour", "by_segment_period", "correction")

_TURN_RAD = np.radians(45)
_U_TURN_RAD = np.radians(150)

_MEDIAN = {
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

_CRUISING_SHARE = {"car": 0.8, "bike": 1.0, "foot": 1.0}
_SIGNAL_S = 12.0  # red half the time, for about half of a 50-second phase
_RIGHT_ANGLE_S = 4.0
_RUSH_DELAY = 0.25
_UNCALIBRATED = Percentiles(-0.3, 0.45)


class _TimedRoutes(NamedTuple):
    """Routes, each with the hour and the period of its departure."""

    city: City
    routes: Routes
    hour: Ints
    period: Ints

    @classmethod
    def of(cls, city: City, routes: Routes, clock: LocalTime) -> "_TimedRoutes":
        hour, day = clock.hour.astype(np.int32), np.maximum(clock.weekday - 4, 0).astype(np.int32)
        return cls(city, routes, day * 24 + hour, np.minimum(day, 1) * 8 + (hour + 23) % 24 // 3)

    def where(self, chosen: Bools) -> "_TimedRoutes":
        routes = self.routes.take(np.flatnonzero(chosen))
        return _TimedRoutes(self.city, routes, self.hour[chosen], self.period[chosen])

    def factor_keys(self, known: KnownSegments, district: Ints) -> tuple[Ints, Ints, Ints]:
        """For each row: its hour, its district and hour, and its segment and period."""
        rows, counts = known.rows(self.city)[self.routes.segment], self.routes.counts
        hour, period = np.repeat(self.hour, counts), np.repeat(self.period, counts)
        return hour, district[rows] * _HOURS + hour, rows * _PERIODS + period

    def ridge_columns(self, known: KnownSegments) -> tuple[Ints, Ints, Ints]:
        """The design matrix's column for each row, each origin and each destination."""
        rows, offsets = known.rows(self.city)[self.routes.segment], self.routes.offsets
        size = len(known) + 1
        return rows, size + rows[offsets[:-1]], 2 * size + rows[offsets[1:] - 1]


def _districts(city: City, known: KnownSegments) -> Ints:
    """The grid square of each known segment, numbered from 1; 0 for unknown segments."""
    rows, start = known.rows(city), city.end_vertices[0]
    lon, lat = (axis[start[rows < len(known)]] for axis in (city.network.lon, city.network.lat))
    squares = np.column_stack(LocalProjection.around(lon, lat).to_metres(lon, lat)) // _DISTRICT_M
    numbers = np.zeros(len(known) + 1, np.int32)
    numbers[rows[rows < len(known)]] = np.unique(squares, axis=0, return_inverse=True)[1] + 1
    return numbers


@dataclass(frozen=True, eq=False)
class _TrafficModel:
    """Typical segment times, and multiplicative factors from the coarsest to the finest."""

    typical: SegmentTimes
    district: Ints
    by_hour: Floats
    by_district_hour: Floats
    by_segment_period: Floats
    correction: Floats
    """Ridge coefficients for each segment driven, then each origin, then each destination.
    Sparse fixes spread a delay over many segments; a fit to whole trips puts it back in place."""

    @classmethod
    def learn(
        cls,
        known: KnownSegments,
        district: Ints,
        timed: _TimedRoutes,
        observed: ObservedTimes,
        actual_s: Floats,
    ) -> Self:
        typical = SegmentTimes.learn(timed.city, known, observed)
        expected, factors = typical.seconds(timed.city, timed.routes), []
        sizes = (_HOURS, (district.max() + 1) * _HOURS, len(district) * _PERIODS)
        weights = (_HOUR_PRIOR_S, _DISTRICT_PRIOR_S, _SEGMENT_PRIOR_S)
        all_keys = timed.factor_keys(known, district)
        for keys, size, weight in zip(all_keys, sizes, weights, strict=True):
            factor = shrunk_ratio(keys, observed.seconds, expected, np.ones(size), weight)
            factors.append(factor.astype(np.float32))
            expected = expected * factors[-1][keys]
        correction = _fit_correction(known, timed, expected, actual_s)
        return cls(typical, district, factors[0], factors[1], factors[2], correction)

    def estimates(self, timed: _TimedRoutes) -> Array:
        """[routes, 5]: the time at each level of detail, the finest last."""
        routes, known = timed.routes, self.typical.known
        seconds = self.typical.seconds(timed.city, routes)
        levels = [ragged.sums(seconds, routes.offsets)]
        factors = (self.by_hour, self.by_district_hour, self.by_segment_period)
        for keys, factor in zip(timed.factor_keys(known, self.district), factors, strict=True):
            seconds = seconds * factor[keys]
            levels.append(ragged.sums(seconds, routes.offsets))
        rows, origin, destination = timed.ridge_columns(known)
        extra_s = ragged.sums(seconds * self.correction[rows], routes.offsets)
        extra_s += _END_S * (self.correction[origin] + self.correction[destination])
        levels.append(np.maximum(levels[-1] + extra_s, levels[-1] / 2))
        return np.asarray(np.maximum(np.column_stack(levels), 1))


def _fit_correction(
    known: KnownSegments, timed: _TimedRoutes, seconds: Floats, actual_s: Floats
) -> Floats:
    from scipy import sparse
    from scipy.sparse.linalg import lsqr

    offsets = timed.routes.offsets
    rows, origin, destination = timed.ridge_columns(known)
    shape = (len(actual_s), 3 * (len(known) + 1))
    ends = np.column_stack([origin, destination]).ravel()
    design = sparse.csr_array((seconds.astype(float), rows, offsets), shape) + sparse.csr_array(
        (np.full(len(ends), _END_S), ends, np.arange(0, len(ends) + 1, 2)), shape
    )
    expected = np.maximum(ragged.sums(seconds, offsets), 30)
    # Errors grow with a trip's length. Residuals are clipped, since a long wait is not traffic.
    weight = 1 / np.sqrt(expected)
    residual_s = np.clip(actual_s - expected, -0.4 * expected, 0.4 * expected)
    design = sparse.diags_array(weight) @ design
    coefficients = lsqr(design, residual_s * weight, _RIDGE, iter_lim=_RIDGE_ITERATIONS)[0]
    return np.asarray(coefficients, np.float32)


def _route_features(city: City, routes: Routes, clock: LocalTime) -> Floats:
    """[routes, features]: what the trees see besides the estimated times."""
    network, segment, metres = city.network, routes.segment, routes.metres
    first, last = routes.offsets[:-1], routes.offsets[1:] - 1
    origin, destination, straight_m, junctions_m = route_ends(city, routes)
    middle = locate(city, segment[(first + last) // 2], routes.from_m[(first + last) // 2])
    length_m = np.maximum(routes.length_m, 1)
    turns = turns_rad(city, routes)
    per_row = (
        turns > _TURN_RAD,
        turns < -_TURN_RAD,
        np.abs(turns),
        signals_passed(city, routes),
        metres * (network.access[segment] != Access.OPEN),
        metres / network.speed_mps[segment],
    )
    keys = ragged.owners(routes.offsets) * len(ROAD_CLASSES) + network.road_class[segment]
    by_class = np.bincount(keys, metres, len(routes) * len(ROAD_CLASSES))
    columns = [
        clock.hour,
        clock.weekday,
        (clock.weekday * 24 + clock.hour + 163) % 168 // 24,  # a day that ends at 5 in the morning
        length_m,
        straight_m,
        straight_m / length_m,
        bearing_rad(*origin, *destination),
        *origin,
        *middle,
        *destination,
        *junctions_m,
        network.road_class[segment[first]],
        network.road_class[segment[last]],
        routes.counts / length_m,
        ragged.sums(np.abs(turns) > _U_TURN_RAD, routes.offsets),
        *(ragged.sums(values, routes.offsets) / length_m for values in per_row),
        by_class.reshape(-1, len(ROAD_CLASSES)) / length_m[:, None],
    ]
    return np.column_stack(columns)


class _TreeInputs(NamedTuple):
    features: Floats
    estimate_s: Floats

    @classmethod
    def of(cls, features: Floats, estimates: Floats, length_m: Floats) -> Self:
        """Add the finest estimate, its speed, and the ratio of each level of detail to the next."""
        best, ratios = estimates[:, -1], estimates[:, :-1] / estimates[:, 1:]
        return cls(np.column_stack([features, best, length_m / best, ratios]), best)

    def dataset(self, actual_s: Floats) -> boosting.TrainingRows:
        """Errors in log time, weighted by time, approximate errors in seconds."""
        weight = self.estimate_s / self.estimate_s.mean()
        return boosting.TrainingRows(
            self.features, np.log(actual_s / self.estimate_s), weight=weight
        )

    def seconds(self, median: boosting.Booster) -> Floats:
        return np.asarray(self.estimate_s * np.exp(median.predict(self.features)))

    def error_dataset(self, median: boosting.Booster, actual_s: Floats) -> boosting.TrainingRows:
        errors = np.abs(np.log(actual_s / self.seconds(median)))
        return boosting.TrainingRows(self.features, np.clip(errors, 0.01, 1))


@dataclass(frozen=True, eq=False)
class ClassicTravelTime(Estimator[TravelTimeQuestions, Floats]):
    """Additive estimates, trees for the median on top of them, and trees for the spread."""

    traffic: _TrafficModel
    median: boosting.Booster
    spread: boosting.Booster
    percentiles: Percentiles

    @classmethod
    def fit(cls, training: TrainingData[TravelTimeQuestions, Floats], config: Config) -> Self:
        train_s, held_s = training.train_set.answers, training.validation_set.answers
        traffic, train = _learn_traffic(training)
        held = _inputs(training.validation_set.questions, traffic)
        median = boosting.boost(
            _MEDIAN, train.dataset(train_s), held.dataset(held_s), 600, training.seed
        )
        errors = train.error_dataset(median, train_s), held.error_dataset(median, held_s)
        spread = boosting.boost(_SPREAD, *errors, 100, training.seed)
        seconds, spreads = held.seconds(median), spread.predict(held.features)
        return cls(traffic, median, spread, Percentiles.calibrate(seconds, spreads, held_s))

    @classmethod
    def unfitted(cls) -> "PriorTravelTime":
        return PriorTravelTime()

    def predict(self, questions: TravelTimeQuestions) -> pl.DataFrame:
        inputs = _inputs(questions.routed(self.traffic.typical.router), self.traffic)
        spread = self.spread.predict(inputs.features)
        return self.percentiles.frame(inputs.seconds(self.median), spread)

    def save(self, folder: Path) -> None:
        arrays = {name: getattr(self.traffic, name) for name in _ARRAYS}
        save_state(
            folder, self.traffic.typical.arrays() | arrays, {"percentiles": self.percentiles}
        )
        boosting.save_trees(self.median, folder / "middle.txt")
        boosting.save_trees(self.spread, folder / "spread.txt")

    @classmethod
    def load(cls, folder: Path) -> Self:
        arrays, facts = load_state(folder)
        trees = (
            boosting.load_trees(folder / "middle.txt"),
            boosting.load_trees(folder / "spread.txt"),
        )
        traffic = _TrafficModel(SegmentTimes.from_arrays(arrays), *(arrays[n] for n in _ARRAYS))
        return cls(traffic, *trees, Percentiles(*facts["percentiles"]))

    def settings(self) -> dict[str, Any]:
        return {"trees": self.median.num_trees(), **_MEDIAN}


def _describe(questions: TravelTimeQuestions) -> tuple[_TimedRoutes, Floats]:
    city, routes = questions.city, questions.routes
    clock = local_time(questions.departure, questions.timezone)
    return _TimedRoutes.of(city, routes, clock), _route_features(city, routes, clock)


def _inputs(questions: TravelTimeQuestions, traffic: _TrafficModel) -> _TreeInputs:
    timed, features = _describe(questions)
    return _TreeInputs.of(features, traffic.estimates(timed), questions.routes.length_m)


def _learn_traffic(
    training: TrainingData[TravelTimeQuestions, Floats],
) -> tuple[_TrafficModel, _TreeInputs]:
    """The traffic model of all training trips, and their out-of-fold inputs for the trees."""
    matched, actual_s = training.train.matched, training.train_set.answers
    timed, features = _describe(training.train_set.questions)
    known = KnownSegments.among(matched.city, matched.routes.segment)
    observed = ObservedTimes.of(matched)
    district, estimates = _districts(matched.city, known), np.empty((len(matched), 5))
    with progress("Learning segment times", 1.2 * len(matched)) as advance:
        for held, others in cross_fitting_folds(matched):
            traffic = _TrafficModel.learn(
                known, district, timed.where(~held), observed.where(others), actual_s[~held]
            )
            estimates[held] = traffic.estimates(timed.where(held))
            advance(held.sum())
        traffic = _TrafficModel.learn(known, district, timed, observed, actual_s)
    return traffic, _TreeInputs.of(features, estimates, matched.routes.length_m)


class PriorTravelTime(Estimator[TravelTimeQuestions, Floats]):
    """Times from speed limits, signals, turns and rush hours. Percentiles are not calibrated."""

    @classmethod
    def fit(cls, training: TrainingData[TravelTimeQuestions, Floats], config: Config) -> Self:
        return cls()

    def save(self, folder: Path) -> None:
        """There are no parameters to write."""

    @classmethod
    def load(cls, folder: Path) -> Self:
        return cls()

    def predict(self, questions: TravelTimeQuestions) -> pl.DataFrame:
        city, routes = questions.city, questions.routes
        speed_mps = city.network.speed_mps[routes.segment] * _CRUISING_SHARE[city.profile]
        row_s = routes.metres / speed_mps + _SIGNAL_S * signals_passed(city, routes)
        delay: Floats | float = 0.0
        if city.profile == "car":
            row_s += _RIGHT_ANGLE_S * np.abs(turns_rad(city, routes)) / (np.pi / 2)
            hour, weekday = local_time(questions.departure, questions.timezone)
            rush = np.exp(-((hour - 8.5) ** 2) / 2) + np.exp(-((hour - 17.5) ** 2) / 3)
            delay = _RUSH_DELAY * rush * (weekday < 5)
        seconds = ragged.sums(row_s, routes.offsets) * (1 + delay)
        return _UNCALIBRATED.frame(seconds, np.ones(len(routes)))
