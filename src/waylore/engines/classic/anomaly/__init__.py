"""Anomalies: detectors of detours and of GPS faults, calibrated on the fleet's own trips."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import polars as pl

from waylore._core import ragged
from waylore._core.arrays import Array, Bools, Floats, Ints
from waylore._core.display import progress
from waylore.city import within_reach
from waylore.city.model import segment_numbers
from waylore.city.routes import Routes, route_points
from waylore.engines.base import Estimator
from waylore.engines.classic import ClassicConfig
from waylore.engines.classic.anomaly.calibration import Scale, calibrate
from waylore.engines.classic.anomaly.detours import Detours, Stretches, compare, find_detours
from waylore.engines.classic.anomaly.faults import FixDensity, find_faults
from waylore.engines.classic.anomaly.findings import DISPLACED, JUMP
from waylore.engines.classic.anomaly.usual import FleetHabits, RoadHabits, UsualDetours
from waylore.engines.classic.anomaly.waypoints import find_halts, runs
from waylore.engines.common.state import flatten, load_state, save_state, unflatten
from waylore.matching import MatchedTrips
from waylore.tasks import Dataset, TrainingData
from waylore.tasks.anomaly import FLAGGED_SHARE
from waylore.trips import Trips

_REASONS = ("GPS fault: displaced stretch", "GPS fault: jump", "GPS fault: wild fix", "detour")
"""The detectors: those of faults in their own order, and then that of detours."""
_DETOUR = 3
_WEIGHTS = np.array([1, 1, 1, 3]) / 6
"""Faults and detours each get half of the flagged trips."""
_PRIOR_THRESHOLDS = np.array([8.0, 9.0, 1_000.0, 1_500.0])
"""The strengths that score 1 without a fleet: nats, nats, metres, metres."""
_FLOORS = np.array([4.8, 5.4, 50.0, 400.0])
"""Anything weaker is ordinary noise, or a way round the block, however rare it is."""
_OUT_AND_BACK = 3
"""A step that a displacement explains is at most so many times its size."""
_MAX_TRIPS = 30_000
_BATCH_FIXES = 200_000


class _Findings(NamedTuple):
    """What the detectors find in a batch of trips."""

    matched: MatchedTrips
    faults: Array
    detours: Detours
    halted: Bools


@dataclass(frozen=True, eq=False)
class ClassicAnomaly(Estimator[Dataset, Bools]):
    """A score of 1 or more is an anomaly, and comes with a reason, a stretch and its size."""

    density: FixDensity
    fleet: FleetHabits
    usual_detours: UsualDetours
    scales: list[Scale]

    @classmethod
    def fit(cls, training: TrainingData[Dataset, Bools], config: ClassicConfig) -> Self:
        train, random = _with_room_to_route(training.train), np.random.default_rng(training.seed)
        density, fleet = FixDensity.of(train.trips), FleetHabits.of(train.matched, random)
        sample = train.take(np.sort(random.permutation(len(train))[:_MAX_TRIPS]))
        strengths = np.concatenate(
            [
                np.column_stack([found.faults["strength"], found.detours.padding.excess_m])
                for found in _detect(sample, density, fleet)
            ]
        )
        usual = UsualDetours.of(sample.trips, strengths[:, _DETOUR])
        strengths[:, _DETOUR] -= usual.between_ends(sample.trips)
        share = config.flagged_share or FLAGGED_SHARE
        return cls(density, fleet, usual, calibrate(strengths, _WEIGHTS, _FLOORS, share))

    @classmethod
    def unfitted(cls) -> Self:
        return cls._with_thresholds(FixDensity.unknown(), _PRIOR_THRESHOLDS)

    @classmethod
    def _with_thresholds(cls, density: FixDensity, thresholds: Floats) -> Self:
        scales = list(map(Scale.with_threshold, thresholds))
        return cls(density, _unknown_fleet(), UsualDetours.none(), scales)

    def predict(self, questions: Dataset) -> pl.DataFrame:
        table = pl.concat(
            self._detour_columns(found).hstack(self._fault_columns(found.faults))
            for found in _detect(questions, self.density, self.fleet)
        )
        score = pl.max_horizontal("detour_score", "fault_score")

        def stronger(detour: str, fault: str) -> pl.Expr:
            is_detour = pl.col("detour_score") > pl.col("fault_score")
            return pl.when(score >= 1).then(pl.when(is_detour).then(detour).otherwise(fault))

        return table.select(
            score.alias("score"),
            stronger("detour_reason", "fault_reason").fill_null("ordinary").alias("reason"),
            stronger("detour_first_fix", "fault_first_fix").alias("first_fix"),
            stronger("detour_last_fix", "fault_last_fix").alias("last_fix"),
            stronger("extra_m", "fault_size_m").alias("size_m"),
            pl.all(),
        )

    def _detour_columns(self, found: _Findings) -> pl.DataFrame:
        matched, (padding, overall, *whole, is_round, points) = found.matched, found.detours
        usual_m, scale = self.usual_detours.between_ends(matched.trips), self.scales[_DETOUR]
        score = scale(padding.excess_m - usual_m)
        rows = np.flatnonzero(scale(overall.excess_m - usual_m) >= 1)
        padded = score[rows] >= 1
        pairs = zip(padding.take(rows), overall.take(rows), strict=True)
        window = Stretches._make(np.where(padded, *pair) for pair in pairs)
        start, end = window.start, window.end
        stretch, routes = compare(matched, self.fleet.on(matched.city), points, start, end)
        extra_m, extra_s = (column.copy() for column in whole)
        extra_m[rows] = np.where(routes.counts, stretch.extra_m, window.extra_m)
        extra_s[rows] = np.where(routes.counts, stretch.extra_s, window.extra_s)
        first = matched.trips.offsets[rows]
        reason = np.select([padded, is_round[rows]], ["detour", "round trip"], "errand")
        details = {
            "detour_reason": pl.Series(reason, dtype=pl.String),
            "detour_first_fix": points.fix[start] - first,
            "detour_last_fix": points.fix[end] - first,
            "expected_route": _as_wkt(matched, routes),
            "expected_route_s": stretch.expected_s,
        }
        return pl.DataFrame(
            {
                "detour_score": score,
                "extra_m": extra_m,
                "extra_s": extra_s,
                **_at_rows(details, rows, len(matched)),
                **_halt_columns(matched.trips, found.halted),
            }
        ).fill_nan(None)

    def _fault_columns(self, faults: Array) -> pl.DataFrame:
        scores = np.column_stack(list(map(Scale.__call__, self.scales, faults["strength"].T)))
        score = scores.max(axis=1)
        rows = np.flatnonzero(score >= 1)
        kind = scores.argmax(axis=1)[rows]
        displaced = faults[rows, DISPLACED]
        least = min(_PRIOR_THRESHOLDS[DISPLACED], self.scales[DISPLACED].threshold)
        kind[(displaced["strength"] >= least) & _explains(displaced, faults[rows, kind])] = (
            DISPLACED
        )
        details = {
            "fault_reason": pl.Series(_REASONS).gather(kind),
            "fault_size_m": faults["size_m"][rows, kind],
            "fault_first_fix": faults["first"][rows, kind],
            "fault_last_fix": faults["last"][rows, kind],
        }
        return pl.DataFrame({"fault_score": score, **_at_rows(details, rows, len(faults))})

    def save(self, folder: Path) -> None:
        groups: dict[str, Any] = dict(zip(_REASONS, self.scales, strict=True))
        groups |= {"habits": self.fleet.habits, "usual": self.usual_detours}
        save_state(folder, flatten(groups) | self.density.arrays(), {})

    @classmethod
    def load(cls, folder: Path) -> Self:
        arrays, _ = load_state(folder)
        density = FixDensity.from_arrays(arrays)
        if "limits" in arrays:  # version 0.1.0 fitted the density and these two thresholds
            thresholds = _PRIOR_THRESHOLDS.copy()
            thresholds[[DISPLACED, JUMP]] = arrays["limits"][2:4]
            return cls._with_thresholds(density, thresholds)
        return cls(
            density,
            FleetHabits(unflatten(arrays, "habits", RoadHabits)),
            unflatten(arrays, "usual", UsualDetours),
            [unflatten(arrays, name, Scale) for name in _REASONS],
        )

    def settings(self) -> dict[str, Any]:
        thresholds = (round(scale.threshold, 2) for scale in self.scales)
        return {"limits": dict(zip(_REASONS, thresholds, strict=True))}


_unknown_fleet = cache(FleetHabits.unknown)
"""One object, so that each city builds its router once."""


def _with_room_to_route(data: Dataset) -> Dataset:
    """The same matches on enough of the map file that no other trip affects an expected route."""
    matched, city = data.matched, within_reach(data.city, data.trips)
    if city is not data.city:
        segment = segment_numbers(city, data.city.network.segment_id)[matched.routes.segment]
        routes = replace(matched.routes, segment=segment.astype(matched.routes.segment.dtype))
        matched = replace(matched, city=city, routes=routes)
    return Dataset(matched)


def _detect(data: Dataset, density: FixDensity, fleet: FleetHabits) -> Iterator[_Findings]:
    whole = _with_room_to_route(data)
    usual = fleet.on(whole.city)
    with progress("Detecting anomalies", len(data)) as advance:
        for first, end in ragged.batches(data.trips.offsets, _BATCH_FIXES) or [(0, 0)]:
            matched = whole.take(np.arange(first, end)).matched
            faults, halted = find_faults(matched, density), find_halts(matched, usual)
            detours = find_detours(matched, usual, _clear(faults), halted)
            yield _Findings(matched, faults, detours, halted)
            advance(end - first)


def _clear(faults: Array) -> Array:
    """The faults that need no calibration to be believed, and that are therefore no driving."""
    clear = faults.copy()
    clear["strength"] *= faults["strength"] >= _PRIOR_THRESHOLDS[:_DETOUR]
    clear["strength"][:, JUMP] *= ~_explains(clear[:, DISPLACED], clear[:, JUMP])
    return clear


def _explains(displaced: Array, other: Array) -> Bools:
    """The two ends of a displaced stretch look like jumps, or like wild fixes."""
    touches = (other["first"] <= displaced["last"]) & (displaced["first"] <= other["last"])
    fits = other["size_m"] <= _OUT_AND_BACK * displaced["size_m"]
    return np.asarray((displaced["strength"] > 0) & touches & fits)


def _halt_columns(trips: Trips, halted: Bools) -> dict[str, Any]:
    first, last = runs(halted)
    trip = np.searchsorted(trips.offsets, first, "right") - 1
    halted_s = np.bincount(trip, trips.time[last] - trips.time[first], len(trips))
    start = trips.offsets[trip]
    listed = (
        pl.DataFrame({"trip": trip, "first": first - start, "last": last - start})
        .group_by("trip", maintain_order=True)
        .agg(halts=pl.format("[{},{}]", "first", "last").str.join(","))
    )
    halts = {"halts": "[" + listed["halts"] + "]"}
    return {
        "halted_s": np.where(trips.timed, halted_s, np.nan),
        **_at_rows(halts, listed["trip"].to_numpy(), len(trips)),
    }


def _as_wkt(matched: MatchedTrips, routes: Routes) -> pl.Series:
    points, offsets = route_points(matched.city, routes)
    lines = (
        pl.DataFrame(points.round(6), ["lon", "lat"], orient="row")
        .group_by(pl.Series("line", ragged.owners(offsets)), maintain_order=True)
        .agg(text=pl.format("{} {}", "lon", "lat").str.join(", "))
    )
    found = {"text": "MULTILINESTRING ((" + lines["text"] + "))"}
    return _at_rows(found, np.flatnonzero(routes.counts), len(routes))["text"]


def _at_rows(columns: Mapping[str, Any], rows: Ints, count: int) -> dict[str, pl.Series]:
    """Columns of `count` rows, with the given values at these and nulls elsewhere."""
    source = pl.repeat(None, count, dtype=pl.Int64, eager=True).scatter(rows, np.arange(len(rows)))
    return {name: pl.Series(values).gather(source) for name, values in columns.items()}
