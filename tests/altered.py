"""Trips changed in the ways that the destination and driver tests share."""

from dataclasses import replace

import numpy as np

from waylore._core import ragged


def first_fixes(trips, counts):
    """Each trip cut to so many fixes."""
    counts = np.minimum(counts, trips.fix_counts)
    return trips.select(np.arange(len(trips)), *ragged.spans(trips.offsets[:-1], counts))


def untimed(trips):
    return replace(trips, time=trips.time * np.nan, departure=trips.departure * np.nan)


def at_sea(trips):
    """Far from the roads of any map."""
    return replace(trips, lat=trips.lat - 0.7)


def assert_same_matches(first, second):
    """Everything that an engine could read of two sets of matched trips."""
    assert first.trips.table.equals(second.trips.table)
    assert first.trips.reading == second.trips.reading
    for name in ("offsets", "lon", "lat", "time", "departure"):
        np.testing.assert_array_equal(getattr(first.trips, name), getattr(second.trips, name))
    for name in ("offsets", "segment", "from_m", "to_m", "part"):
        np.testing.assert_array_equal(getattr(first.routes, name), getattr(second.routes, name))
    np.testing.assert_equal(
        (*first.fixes, first.enter, first.exit), (*second.fixes, second.enter, second.exit)
    )
