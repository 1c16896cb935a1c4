"""Log-odds of the five common modes, from how each kind of travel works.

The likelihoods are naive Bayes over a leg's measures, with round values for each kind. A mode's
probability is the sum over its kinds, since a tram has little in common with an intercity train.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import logsumexp

from waylore._core.arrays import Floats
from waylore.engines.classic.mode.features import FeatureColumns
from waylore.engines.classic.mode.measures import Measures
from waylore.tasks.mode import MODES


class _Kind(NamedTuple):
    """A kind of travel: how common it is beside the others, and its usual `Measures`."""

    mode: str
    share: float
    journey_mps: float
    top_mps: float
    km: float
    stops_per_km: float
    corners_per_km: float
    circuity: float
    unseen: float
    """The share of its legs on which the phone has no position for half of the way."""


_KINDS = {
    "walk": _Kind("walk", 0.30, 1.1, 1.8, 0.7, 3.0, 2.5, 0.15, 0.02),
    "bicycle": _Kind("bike", 0.12, 2.8, 4.8, 2.5, 1.3, 1.1, 0.2, 0.02),
    "fast or electric bicycle": _Kind("bike", 0.03, 4.5, 7, 4, 1.0, 1.0, 0.2, 0.02),
    "local bus": _Kind("bus", 0.13, 4.5, 11, 5, 1.8, 0.35, 0.2, 0.06),
    "limited-stop bus": _Kind("bus", 0.04, 7, 15, 12, 1.1, 0.2, 0.12, 0.08),
    "express bus": _Kind("bus", 0.015, 9, 22, 16, 0.5, 0.4, 0.2, 0.1),
    "car in a city centre": _Kind("car", 0.08, 5, 12, 2.5, 1.2, 1.1, 0.28, 0.08),
    "car in town": _Kind("car", 0.17, 7, 14, 4, 0.6, 0.7, 0.22, 0.08),
    "car on fast roads": _Kind("car", 0.10, 14, 25, 20, 0.2, 0.2, 0.2, 0.12),
    "car between cities": _Kind("car", 0.01, 23, 31, 60, 0.04, 0.07, 0.15, 0.12),
    "tram": _Kind("train", 0.025, 4, 9, 3, 2.2, 0.05, 0.12, 0.2),
    "metro": _Kind("train", 0.06, 10, 19, 10, 0.5, 0.02, 0.1, 0.7),
    "main line": _Kind("train", 0.05, 18, 32, 35, 0.15, 0.01, 0.05, 0.3),
    "high-speed line": _Kind("train", 0.01, 45, 65, 60, 0.02, 0.005, 0.06, 0.3),
}
_DEGREES_OF_FREEDOM = 4
"""Of Student's t. Heavy tails keep one unusual measure from outweighing the rest."""
_INDEPENDENT_SHARE = 0.8
"""The measures are correlated, so their evidence is worth less than its sum."""

_ON_RAILS = ("train", "rail", "subway", "metro", "underground", "tram", "light_rail")


def motion_log_odds(measures: Measures) -> Floats:
    """[legs, modes]."""
    modes, *columns = map(np.array, zip(*_KINDS.values(), strict=True))
    share, journey_mps, top_mps, km, stops_per_km, corners_per_km, circuity, unseen = columns
    leg = Measures(*(column[:, None] for column in measures))
    # The longer the steps, the nearer is the fastest of them to the mean.
    peak = (top_mps / journey_mps) ** np.interp(leg.step_s, (15, 60, 300), (1, 0.75, 0.2))
    hidden = np.clip(2 * np.nan_to_num(leg.unseen_share), 0, 1)
    by_kind = (
        np.log(share)
        + _log_t(leg.journey_mps.clip(1, 60), journey_mps, 0.35)
        + _log_t(leg.top_mps.clip(1.5, 80), journey_mps * peak, 0.25)
        + 0.6 * _log_t(leg.km.clip(0.3, 60), km, 0.9)
        + 0.5 * _log_t(leg.circuity.clip(0.03, 0.5), circuity, 0.8) * np.minimum(leg.km / 3, 1)
        + _log_count(leg.stops, stops_per_km * leg.stops_km, 5)
        + _log_count(leg.corners, corners_per_km * leg.corners_km, 1.5)
        + hidden * np.log(unseen)
        + (1 - hidden) * np.log1p(-unseen)
    )
    by_mode = [logsumexp(by_kind[:, modes == mode], axis=1) for mode in MODES]
    return np.asarray(_INDEPENDENT_SHARE * np.column_stack(by_mode))


def _log_t(values: Floats, median: Floats, spread: float) -> Floats:
    """Student's t on logarithms, up to a constant; 0 where there is no value."""
    off = np.log(values / median) / spread
    density = -(_DEGREES_OF_FREEDOM + 1) / 2 * np.log1p(off**2 / _DEGREES_OF_FREEDOM)
    return np.asarray(np.nan_to_num(density))


def _log_count(count: Floats, mean: Floats, shape: float) -> Floats:
    """The negative binomial, up to a constant. The lower the shape, the more legs differ."""
    mean = mean + 1e-9
    return np.asarray(count * np.log(mean / (mean + shape)) - shape * np.log1p(mean / shape))


class TransitRules(NamedTuple):
    """Log-odds at the points that `transit_log_odds` names."""

    along_any_rail: tuple[float, float, float]
    bus_halts: tuple[float, float, float]
    bus_ends: tuple[float, float, float]


RULES = TransitRules((-2, 0, 2), (0, 0.25, 0.6), (1, 0, 0))
"""Many maps lack most bus stops, so halting where none is mapped does not count against a bus."""
RELEASED_RULES = TransitRules((-3, 0, 0.5), (-0.15, 0, 0.5), (1, 0, -1))
"""Those with which models of release 0.1.0 answer."""


def transit_log_odds(
    columns: FeatureColumns, modes: Sequence[object], rules: TransitRules
) -> Floats:
    """Log-odds to add, [legs, modes], for the modes whose names say bus or rail."""
    # Roads run beside a railway for a while, seldom all the way. Tram streets carry cars too.
    railway, street_rail = columns["railway_share"], columns["street_rail_share"]
    rail = (
        _ramp(railway, (0.5, 0.9), (0, 3.5))
        + _ramp(np.fmax(railway, street_rail), (0.1, 0.5, 0.9), rules.along_any_rail)
        + _ramp(columns["station_farther_end_m"], (100, 300), (1, 0))
    )
    # Any vehicle halts near a bus stop now and then; a bus does so more often than by chance.
    beyond_chance = columns["stop_halt_share"] - columns["stop_way_share"]
    bus = np.minimum(columns["halts"], 6) * _ramp(beyond_chance, (0, 0.2, 0.6), rules.bus_halts)
    bus += _ramp(columns["stop_farther_end_m"], (30, 80, 300), rules.bus_ends)
    names = np.array([str(mode).lower() for mode in modes])
    return np.asarray(np.outer(rail, np.isin(names, _ON_RAILS)) + np.outer(bus, names == "bus"))


def _ramp(values: Floats, at: Sequence[float], log_odds: Sequence[float]) -> Floats:
    return np.asarray(np.nan_to_num(np.interp(values, at, log_odds)))
