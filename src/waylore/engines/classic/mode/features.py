"""Legs to feature tables, and the coarser copies of legs that training adds."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from waylore._core import ragged
from waylore._core.arrays import Bools, Floats
from waylore.city import City
from waylore.engines.classic.mode.motion import Motion, motion_features, usual_step_s
from waylore.engines.classic.mode.summaries import Columns
from waylore.engines.classic.mode.transit import on_map, transit_features
from waylore.tasks.mode.steps import spaced
from waylore.trips import Trips

_BATCH_FIXES = 100_000
_SPARSER_S = (10, 15, 30, 60)


class Features(NamedTuple):
    """What is measured of some legs. `transit` is empty unless some are `mapped`."""

    motion: Columns
    transit: Columns
    mapped: Bools
    step_s: Floats
    """Kept from the trees, to which a device's rate would name its owner."""


def measure(legs: Trips, city: City | None) -> Iterator[Features]:
    """The legs' features, a batch at a time so that memory does not grow with their number."""
    for first, last in ragged.batches(legs.offsets, _BATCH_FIXES):
        motion = Motion.of(legs if last - first == len(legs) else legs.take(np.arange(first, last)))
        mapped = on_map(motion, city)
        transit = transit_features(motion, city) if city is not None and mapped.any() else {}
        yield Features(motion_features(motion), transit, mapped, usual_step_s(motion.steps))


def as_matrix(columns: Columns) -> Floats:
    """[legs, features]."""
    return np.array(list(columns.values()), np.float32).T


def cropped(legs: Trips, random: np.random.Generator) -> Trips:
    """A part of each leg, or all of it where the part would take no time."""
    whole = legs.fix_counts
    counts = np.minimum(np.maximum(whole * random.uniform(0.2, 0.8, len(legs)), 5), whole)
    counts = counts.astype(np.int64)
    starts = legs.offsets[:-1] + random.integers(whole - counts + 1)
    lasts = legs.time[starts + counts - 1] > legs.time[starts]
    starts, counts = np.where(lasts, starts, legs.offsets[:-1]), np.where(lasts, counts, whole)
    return legs.select(np.arange(len(legs)), *ragged.spans(starts, counts))


def thinned(legs: Trips, random: np.random.Generator) -> Trips:
    """Each leg as a slower device would have logged it."""
    fixes = np.flatnonzero(spaced(legs, random.choice(_SPARSER_S, len(legs))))
    return legs.select(np.arange(len(legs)), np.searchsorted(fixes, legs.offsets), fixes)
