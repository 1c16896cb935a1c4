"""Gradient-boosted trees that correct an additive estimate, and what they see of a question."""

import hashlib
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

from waylore._core import boosting, ragged
from waylore._core.arrays import Floats, Ints
from waylore._core.geometry import bearing_rad, distance_m, turn_rad
from waylore._core.threads import JOBS, thread_map
from waylore.city import ROAD_CLASSES, Access, City
from waylore.city.routes import Routes, locate, route_ends, signals_passed, turns_rad
from waylore.tasks.travel_time import TravelTimeQuestions
from waylore.trips.clock import LocalTime

_TURN_RAD = np.radians(45)
_U_TURN_RAD = np.radians(150)

MEDIAN = {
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
_MOST_SPREAD_ROWS = 60_000
"""Enough for the few small trees of the spread."""
_MEDIAN_PATIENCE = 100
"""Huber's loss moves an estimate by at most 1% a round, so large corrections come late."""
_DRIVER_PRIOR_TRIPS = 15.0
_SHIFTS = np.array([[0, 1 + half % 2, 3 + half] for half in range(14)])


def _half_day(clock: LocalTime) -> Floats:
    """Of the week, from 0 to 13. A day begins at 5 in the morning."""
    return (clock.weekday * 24 + clock.hour + 163) % 168 // 12


_BATCH_ROWS = 250_000


def route_features(city: City, routes: Routes, clock: LocalTime) -> Floats:
    """[routes, features]: what the trees see besides the estimated times."""
    spans = ragged.batches(routes.offsets, _BATCH_ROWS)
    if len(spans) < 2:
        return _route_features(city, routes, clock)

    def of_span(span: tuple[int, int]) -> Floats:
        some = np.arange(*span)
        return _route_features(city, routes.take(some), LocalTime(*(one[some] for one in clock)))

    return np.concatenate(thread_map(of_span, spans, JOBS.get()))


def _route_features(city: City, routes: Routes, clock: LocalTime) -> Floats:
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
        _half_day(clock) // 2,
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


def stop_features(questions: TravelTimeQuestions) -> Floats:
    """[questions, 2]: how far each origin and destination lies from its road."""
    return np.asarray(questions.snapped.distance_m.reshape(-1, 2))


def progress_features(questions: TravelTimeQuestions, routes: Routes, so_far_s: Floats) -> Floats:
    """For trips under way, with the time expected for the route so far and the route ahead."""
    city, known, stops = questions.city, questions.known, questions.stops
    elapsed_s, speed_mps, bearing = questions.progress.T
    ahead = bearing_rad(stops.lon[::2], stops.lat[::2], stops.lon[1::2], stops.lat[1::2])
    first = routes.segment[routes.offsets[:-1]]
    # The last segment so far, and the first fix; a trip with no match yet has neither.
    last = np.where(known.counts > 0, np.append(known.segment, -1)[known.offsets[1:] - 1], -1)
    start = np.where(known.counts > 0, known.offsets[:-1], -1)
    origin = locate(city, np.append(known.segment, -1)[start], np.append(known.from_m, 0)[start])
    straight_m = distance_m(*origin, stops.lon[1::2], stops.lat[1::2])
    columns = [
        elapsed_s,
        np.log((elapsed_s + 30) / (so_far_s + 30)),
        speed_mps,
        speed_mps / city.network.speed_mps[first],
        np.abs(turn_rad(bearing, ahead)),
        np.abs(
            turn_rad(
                np.where(last >= 0, city.bearings_rad[1][last], np.nan), city.bearings_rad[0][first]
            )
        ),
        (known.length_m + routes.length_m + 100) / (straight_m + 100),
    ]
    return np.column_stack(columns)


class DriverEffects(NamedTuple):
    """How much longer than estimated each driver takes, in log time. Names are kept as hashes."""

    key: Ints
    effect: Floats
    """[drivers, estimates]."""

    @classmethod
    def learn(cls, keys: Ints, log_errors: Floats) -> Self:
        """From `driver_keys` and [trips, estimates], with NaN where a trip has none."""
        keys, log_errors = keys.ravel(), np.repeat(log_errors, np.size(keys, 1), axis=0)
        key, driver = np.unique(keys[keys != 0], return_inverse=True)
        errors = log_errors[keys != 0]
        known = np.isfinite(errors)
        errors = np.where(known, errors.clip(-0.4, 0.4), 0)
        errors = (errors - errors.sum(axis=0) / np.maximum(known.sum(axis=0), 1)) * known
        total, count = (
            np.column_stack([np.bincount(driver, one, len(key)) for one in values.T])
            for values in (errors, known)
        )
        return cls(key, total / (count + _DRIVER_PRIOR_TRIPS))

    def of(self, keys: Ints) -> Floats:
        """[trips, keys x estimates], with NaN for an unknown key."""
        shape = len(keys), keys.shape[1] * self.effect.shape[1]
        if not len(self.key):
            return np.full(shape, np.nan)
        rows = np.minimum(self.key.searchsorted(keys), len(self.key) - 1)
        effects = self.effect[rows]
        effects[self.key[rows] != keys] = np.nan
        return effects.reshape(shape)


def driver_keys(questions: TravelTimeQuestions) -> Ints:
    """[questions, 3]: hashes of the driver, alone, by day or night, and by half-day of the week.

    An id often names a vehicle that several people drive in shifts. Key 0 is for no driver.
    """
    driver = np.array(list(map(_driver_hash, questions.driver.to_list())), np.int64)[:, None]
    return np.asarray(
        (32 * driver + _SHIFTS[_half_day(questions.clock).astype(int)]) * (driver != 0)
    )


@lru_cache(100_000)
def _driver_hash(name: str | None) -> int:
    return 0 if name is None else int.from_bytes(hashlib.sha256(name.encode()).digest()[:7]) + 1


class TreeInputs(NamedTuple):
    """Features, and the estimate that the trees correct."""

    features: Floats
    estimate_s: Floats

    @classmethod
    def of(cls, features: Floats, estimates: Floats, length_m: Floats, *more: Floats) -> Self:
        """Add the finest estimate, its speed, and the ratio of each level of detail to the next."""
        best, ratios = estimates[:, -1], estimates[:, :-1] / estimates[:, 1:]
        return cls(np.column_stack([features, best, length_m / best, ratios, *more]), best)

    def rows(self, actual_s: Floats) -> boosting.TrainingRows:
        """Errors in log time, weighted by time, approximate errors in seconds."""
        weight = self.estimate_s / self.estimate_s.mean()
        return boosting.TrainingRows(self.features, np.log(actual_s / self.estimate_s), weight)


class Trees(NamedTuple):
    """One set for the median, and one for the spread."""

    median: boosting.Booster
    spread: boosting.Booster

    @classmethod
    def fit(
        cls, train: TreeInputs, train_s: Floats, held: TreeInputs, held_s: Floats, seed: int
    ) -> Self:
        """The held-out rows stop the training."""
        median = boosting.boost(
            MEDIAN, train.rows(train_s), held.rows(held_s), 600, seed, _MEDIAN_PATIENCE
        )

        def errors(inputs: TreeInputs, actual_s: Floats) -> boosting.TrainingRows:
            some = slice(None, None, len(actual_s) // _MOST_SPREAD_ROWS + 1)
            features = np.ascontiguousarray(inputs.features[some])
            error = np.log(actual_s / inputs.estimate_s)[some] - median.predict(features)
            return boosting.TrainingRows(features, np.clip(np.abs(error), 0.01, 1))

        return cls(
            median, boosting.boost(_SPREAD, errors(train, train_s), errors(held, held_s), 100, seed)
        )

    def predict(self, inputs: TreeInputs) -> tuple[Floats, Floats]:
        """Seconds and spread."""
        seconds = inputs.estimate_s * np.exp(self.median.predict(inputs.features))
        return seconds, self.spread.predict(inputs.features)

    def save(self, folder: Path, prefix: str) -> None:
        boosting.save_trees(self.median, folder / f"{prefix}middle.txt")
        boosting.save_trees(self.spread, folder / f"{prefix}spread.txt")

    @classmethod
    def load(cls, folder: Path, prefix: str) -> Self:
        return cls(
            *(boosting.load_trees(folder / f"{prefix}{name}.txt") for name in ("middle", "spread"))
        )
