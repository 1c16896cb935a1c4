"""How far along a gap's route the vehicle was, at each share of the gap's time.

The learnt paces give a first answer. Boosted trees correct it towards the median: a gap that took
longer than usual had a wait somewhere, rather than a lower speed throughout.
"""

from typing import NamedTuple

import numpy as np

from waylore._core import ragged
from waylore._core.arrays import Floats, Ints
from waylore._core.boosting import Booster, TrainingRows, boost
from waylore._core.geometry import distance_m
from waylore.engines.common.fleet_routes import is_corrected
from waylore.engines.common.paces import RouteClocks
from waylore.tasks.gaps import RoutedGaps, interpolate, thousandths

_KNOTS = 10
"""The trees are asked at every tenth of a gap's time, whichever times are wanted."""
_SECONDS = 0
"""The feature that holds the gap's duration."""
_FEWEST_ROWS = 500
_ROUNDS = 60
_SETTINGS = {
    "objective": "regression_l1",
    "learning_rate": 0.18,
    "num_leaves": 31,
    "min_data_in_leaf": 200,
    "max_bin": 63,
}


class TimingTrees(NamedTuple):
    """Trees for how far ahead of the paces' answer a vehicle was, in metres."""

    booster: Booster
    short_gap_s: float
    """The lower quartile of the gaps that they learnt from. Trees cannot extrapolate, so their
    correction is scaled down with any shorter gap."""

    def ahead_m(self, features: Floats) -> Floats:
        scale = np.minimum(features[:, _SECONDS] / self.short_gap_s, 1)
        return np.asarray(self.booster.predict(features) * scale)


def describe(
    routed: RoutedGaps, clocks: RouteClocks, gap: Ints, elapsed: Floats
) -> tuple[Ints, Floats]:
    """The distance reached by the cells' paces, and the features for correcting it."""
    gaps, edge_mm, trips = routed.gaps, clocks.edge_mm, routed.gaps.trips
    from_mm, to_mm = routed.from_mm[gap], routed.to_mm[gap]
    base_mm = routed.paced(gap, elapsed, edge_mm, clocks.cell_ms)
    seconds, length_m = gaps.seconds[gap], (to_mm - from_mm) / 1000

    def clock_at(at_mm: Ints, clock_ms: Ints) -> Ints:
        return interpolate(at_mm.clip(from_mm, to_mm), edge_mm, clock_ms)

    def ahead_m(at_mm: Ints) -> Floats:
        return np.asarray((at_mm.clip(from_mm, to_mm) - base_mm) / 1000)

    moving_from, moving_to = (clock_at(at, clocks.moving_ms) for at in (from_mm, to_mm))
    cell_from, cell_to = (clock_at(at, clocks.cell_ms) for at in (from_mm, to_mm))
    since_ms, until_ms = (
        np.rint(1000 * seconds * one).astype(int) for one in (elapsed, 1 - elapsed)
    )
    # Where it would be with all its waiting still to come, and with all of it done.
    most_mm = interpolate(moving_from + since_ms, clocks.moving_ms, edge_mm)
    least_mm = interpolate(moving_to - until_ms, clocks.moving_ms, edge_mm)
    straight_m = distance_m(
        trips.lon[gaps.start], trips.lat[gaps.start], trips.lon[gaps.end], trips.lat[gaps.end]
    )
    # A trip's last gap takes no time, which makes the neighbours across trips NaN.
    speed_mps = straight_m / np.where(gaps.seconds > 0, gaps.seconds, np.nan)
    here_ms = clock_at(base_mm, clocks.cell_ms)
    reported_mps = trips.fix_value("speed_mps")
    columns = [
        seconds,
        elapsed,
        since_ms,
        until_ms,
        length_m,
        length_m / seconds,
        straight_m[gap] / np.maximum(length_m, 1),
        (cell_to - cell_from) / seconds,
        (moving_to - moving_from) / seconds,
        np.roll(speed_mps, 1)[gap],
        np.roll(speed_mps, -1)[gap],
        reported_mps[gaps.start[gap]],
        reported_mps[gaps.end[gap]],
        ahead_m(from_mm),
        ahead_m(to_mm),
        ahead_m(most_mm),
        ahead_m(least_mm),
        ahead_m(most_mm) + ahead_m(least_mm),
        ahead_m(from_mm + np.rint(elapsed * (to_mm - from_mm)).astype(int)),
        *(
            ahead_m(routed.paced(gap, elapsed, edge_mm, one))
            for one in (clocks.usual_ms, clocks.moving_ms)
        ),
        ahead_m(routed.paced(gap, (elapsed - 0.15).clip(0), edge_mm, clocks.cell_ms))
        + ahead_m(routed.paced(gap, (elapsed + 0.15).clip(0, 1), edge_mm, clocks.cell_ms)),
        clock_at(from_mm + 40_000, clocks.cell_ms) - cell_from,
        cell_to - clock_at(to_mm - 40_000, clocks.cell_ms),
        clock_at(base_mm + 60_000, clocks.cell_ms) - here_ms,
        here_ms - clock_at(base_mm - 60_000, clocks.cell_ms),
        (routed.row_mm[routed.first_row[gap] + 1] - from_mm) / 1000,
        (to_mm - routed.row_mm[routed.last_row[gap]]) / 1000,
    ]
    return base_mm, np.column_stack(columns).astype(np.float32)


def nearest_mm(routed: RoutedGaps, gap: Ints, lon: Floats, lat: Floats) -> Ints:
    """The distance at which each gap's route comes nearest to a point, by two coarse searches."""
    from_mm, to_mm = routed.from_mm[gap], routed.to_mm[gap]
    best_mm, reach_mm = (from_mm + to_mm) // 2, (to_mm - from_mm) / 2
    midway, best_m = np.full(len(gap), 0.5), np.full(len(gap), np.inf)
    for steps in (8, 4):
        centre_mm = best_mm
        for share in np.linspace(-1, 1, 2 * steps + 1):
            at_mm = (centre_mm + (share * reach_mm).astype(int)).clip(from_mm, to_mm)
            place = routed.positions(gap, midway, at_mm)
            away_m = distance_m(lon, lat, place.lon, place.lat)
            best_mm, best_m = np.where(away_m < best_m, at_mm, best_mm), np.minimum(away_m, best_m)
        reach_mm = reach_mm / (2 * steps)
    return np.asarray(best_mm)


def fit_trees(features: Floats, ahead_m: Floats, seed: int) -> TimingTrees | None:
    """Learn from the features of hidden fixes; None if there are too few."""
    if len(ahead_m) < _FEWEST_ROWS:
        return None
    booster = boost(_SETTINGS, TrainingRows(features, ahead_m), None, _ROUNDS, seed)
    return TimingTrees(booster, float(np.quantile(features[:, _SECONDS], 0.25)))


def reached_mm(
    routed: RoutedGaps, clocks: RouteClocks, trees: TimingTrees | None, gap: Ints, elapsed: Floats
) -> Ints:
    """The distance along the routes at these shares of these gaps. It never decreases with time."""
    found = routed.paced(gap, elapsed, clocks.edge_mm, clocks.cell_ms)
    chosen = np.flatnonzero(is_corrected(routed, gap) & (elapsed > 0))
    if trees is None or not len(chosen):
        return found
    gaps, which = np.unique(gap[chosen], return_inverse=True)
    offsets, knot = ragged.spans(np.ones(len(gaps), np.int64), np.full(len(gaps), _KNOTS - 1))
    base_mm, features = describe(routed, clocks, gaps[ragged.owners(offsets)], knot / _KNOTS)
    inner_mm = (base_mm + thousandths(trees.ahead_m(features))).reshape(len(gaps), -1)
    from_mm, to_mm = routed.from_mm[gaps, None], routed.to_mm[gaps, None]
    knots_mm = np.hstack([from_mm, np.sort(inner_mm.clip(from_mm, to_mm)), to_mm])
    before, share = np.divmod(elapsed[chosen] * _KNOTS, 1)
    low_mm, high_mm = (knots_mm[which, before.astype(int) + side] for side in (0, 1))
    found[chosen] = low_mm + np.rint(share * (high_mm - low_mm)).astype(int)
    return found
