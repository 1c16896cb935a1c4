"""What is commonly known of the five modes. None of these numbers was fitted to data."""

from collections.abc import Sequence

import numpy as np

from waylore._core.arrays import Floats
from waylore.engines.classic.mode.summaries import Columns

# Each in the order walk, bike, bus, car, train: the usual value, and the spread of its logarithm.
_PACE_MPS = (1.4, 4.6, 9.0, 12.5, 19.0), (0.35, 0.3, 0.35, 0.5, 0.45)
_TOP_MPS = (2.0, 6.0, 12.5, 18.0, 23.0), (0.5, 0.3, 0.3, 0.4, 0.45)
_HALTS_PER_KM = (3.0, 1.2, 1.8, 0.7, 0.4), (1.3, 1.0, 0.7, 1.0, 0.9)
_WINDING = (0.4, 0.3, 0.3, 0.35, 0.12), (1.1, 0.9, 0.8, 0.8, 0.8)
_MINUTE_DRAG = (0.95, 0.85, 0.7, 0.7, 0.9)
"""What is left of those speeds between fixes a minute apart, which hide halts and corners."""
_SHARES = (0.3, 0.12, 0.15, 0.35, 0.08)
_HEAVY_TAILS = 4
"""Student's degrees of freedom: one odd measure should not outvote the rest."""

_ON_RAILS = {"train", "rail", "subway", "metro", "underground", "tram", "light_rail"}


def motion_evidence(columns: Columns, step_s: Floats) -> Floats:
    """Log-odds, [legs, modes]. A leg lost in a tunnel still shows its speed from end to end."""
    pace = np.fmax(columns["speed_p75_15s"], columns["beeline_mps"])
    top = np.fmax(columns["speed_p97_15s"], pace)
    unheard = np.nan_to_num(columns["silent_way"]) * (np.nan_to_num(columns["silent_mps_p50"]) > 5)
    sparse = np.interp(step_s, (15, 60), (0, 1))[:, None]
    drag = 1 + sparse * (np.array(_MINUTE_DRAG) - 1)
    halts = np.clip(columns["halts_per_km"], 0.3, 5)[:, None]
    winding = np.clip(1 - columns["straightness"], 0.05, 0.6)[:, None]
    evidence = (
        np.log(_SHARES)
        + _likelihood(np.clip(pace[:, None] / drag, 1.2, 40), *_PACE_MPS)
        # These three partly repeat what the pace says.
        + 0.5 * _likelihood(np.clip(top[:, None] / drag, 1.5, 45), *_TOP_MPS)
        + 0.5 * _likelihood(halts, *_HALTS_PER_KM) * (1 - sparse)
        + 0.5 * _likelihood(winding, *_WINDING)
    )
    evidence[:, -1] += 2 * unheard
    return np.asarray(evidence)


def _likelihood(values: Floats, usual: Sequence[float], spread: Sequence[float]) -> Floats:
    off = np.log(values / np.array(usual)) / np.array(spread)
    density = -(_HEAVY_TAILS + 1) / 2 * np.log1p(off**2 / _HEAVY_TAILS) - np.log(spread)
    return np.asarray(np.nan_to_num(density))


def transit_evidence(columns: Columns, modes: Sequence[object]) -> Floats:
    """Log-odds to add, [legs, modes], for the modes whose names say bus or rail."""
    names = [str(mode).lower() for mode in modes]
    rail = np.outer(_rail_evidence(columns), [name in _ON_RAILS for name in names])
    return np.asarray(rail + np.outer(_bus_evidence(columns), [name == "bus" for name in names]))


def _rail_evidence(columns: Columns) -> Floats:
    """Roads run beside a railway for a while, seldom all the way. Tram streets carry cars too."""
    railway, street_rail = columns["railway_share"], columns["street_rail_share"]
    return (
        _ramp(railway, (0.5, 0.9), (0, 3.5))
        + _ramp(np.fmax(railway, street_rail), (0.1, 0.5, 0.9), (-3, 0, 0.5))
        + _ramp(columns["station_farther_end_m"], (100, 300), (1, 0))
    )


def _bus_evidence(columns: Columns) -> Floats:
    """Anything halts near a stop now and then; a bus does so more often than chance."""
    beyond_chance = columns["stop_halt_share"] - columns["stop_way_share"]
    halts = np.minimum(columns["halts"], 6)
    return halts * _ramp(beyond_chance, (0, 0.2, 0.6), (-0.15, 0, 0.5)) + _ramp(
        columns["stop_farther_end_m"], (30, 80, 300), (1, 0, -1)
    )


def _ramp(values: Floats, at: Sequence[float], evidence: Sequence[float]) -> Floats:
    return np.asarray(np.nan_to_num(np.interp(values, at, evidence)))
