"""Log-odds of the five common modes from general knowledge. No number here was fitted to data."""

from collections.abc import Sequence

import numpy as np

from waylore._core.arrays import Floats
from waylore.engines.classic.mode.features import FeatureColumns

# Each in the order walk, bike, bus, car, train: the median, and the spread of its logarithm.
_PACE_MPS = (1.4, 4.6, 9.0, 12.5, 19.0), (0.35, 0.3, 0.35, 0.5, 0.45)
_TOP_MPS = (2.0, 6.0, 12.5, 18.0, 23.0), (0.5, 0.3, 0.3, 0.4, 0.45)
_HALTS_PER_KM = (3.0, 1.2, 1.8, 0.7, 0.4), (1.3, 1.0, 0.7, 1.0, 0.9)
_CIRCUITY = (0.4, 0.3, 0.3, 0.35, 0.12), (1.1, 0.9, 0.8, 0.8, 0.8)
_SPARSE_SPEED_SHARE = (0.95, 0.85, 0.7, 0.7, 0.9)
"""The share of those speeds that fixes a minute apart show, as they hide halts and corners."""
_SHARES = (0.3, 0.12, 0.15, 0.35, 0.08)
_DEGREES_OF_FREEDOM = 4
"""Of Student's t. Heavy tails keep one unusual feature from outweighing the rest."""

_ON_RAILS = {"train", "rail", "subway", "metro", "underground", "tram", "light_rail"}


def motion_log_odds(columns: FeatureColumns, step_s: Floats) -> Floats:
    """[legs, modes]. A leg with no fixes in a tunnel still has a straight-line speed."""
    pace = np.fmax(columns["speed_p75_15s"], columns["straight_mps"])
    top = np.fmax(columns["speed_p97_15s"], pace)
    underground = np.nan_to_num(columns["gap_way"]) * (np.nan_to_num(columns["gap_mps_p50"]) > 5)
    sparse = np.interp(step_s, (15, 60), (0, 1))[:, None]
    speed_share = 1 + sparse * (np.array(_SPARSE_SPEED_SHARE) - 1)
    halts = np.clip(columns["halts_per_km"], 0.3, 5)[:, None]
    circuity = np.clip(1 - columns["straightness"], 0.05, 0.6)[:, None]
    log_odds = (
        np.log(_SHARES)
        + _log_likelihood(np.clip(pace[:, None] / speed_share, 1.2, 40), *_PACE_MPS)
        # These three are correlated with the pace, so they count half.
        + 0.5 * _log_likelihood(np.clip(top[:, None] / speed_share, 1.5, 45), *_TOP_MPS)
        + 0.5 * _log_likelihood(halts, *_HALTS_PER_KM) * (1 - sparse)
        + 0.5 * _log_likelihood(circuity, *_CIRCUITY)
    )
    log_odds[:, -1] += 2 * underground
    return np.asarray(log_odds)


def _log_likelihood(values: Floats, median: Sequence[float], spread: Sequence[float]) -> Floats:
    off = np.log(values / np.array(median)) / np.array(spread)
    density = -(_DEGREES_OF_FREEDOM + 1) / 2 * np.log1p(off**2 / _DEGREES_OF_FREEDOM)
    return np.asarray(np.nan_to_num(density - np.log(spread)))


def transit_log_odds(columns: FeatureColumns, modes: Sequence[object]) -> Floats:
    """Log-odds to add, [legs, modes], for the modes whose names say bus or rail."""
    names = [str(mode).lower() for mode in modes]
    rail = np.outer(_rail_log_odds(columns), [name in _ON_RAILS for name in names])
    return np.asarray(rail + np.outer(_bus_log_odds(columns), [name == "bus" for name in names]))


def _rail_log_odds(columns: FeatureColumns) -> Floats:
    """Roads run beside a railway for a while, seldom all the way. Tram streets carry cars too."""
    railway, street_rail = columns["railway_share"], columns["street_rail_share"]
    return (
        _ramp(railway, (0.5, 0.9), (0, 3.5))
        + _ramp(np.fmax(railway, street_rail), (0.1, 0.5, 0.9), (-3, 0, 0.5))
        + _ramp(columns["station_farther_end_m"], (100, 300), (1, 0))
    )


def _bus_log_odds(columns: FeatureColumns) -> Floats:
    """Any vehicle halts near a bus stop now and then; a bus does so more often than by chance."""
    beyond_chance = columns["stop_halt_share"] - columns["stop_way_share"]
    halts = np.minimum(columns["halts"], 6)
    ends = _ramp(columns["stop_farther_end_m"], (30, 80, 300), (1, 0, -1))
    return halts * _ramp(beyond_chance, (0, 0.2, 0.6), (-0.15, 0, 0.5)) + ends


def _ramp(values: Floats, at: Sequence[float], log_odds: Sequence[float]) -> Floats:
    return np.asarray(np.nan_to_num(np.interp(values, at, log_odds)))
