"""Tracks in known modes, laid out in metres on the maps of `tests.maps`."""

import numpy as np
import polars as pl

from tests.maps import degrees
from waylore._core import ragged
from waylore.trips import Trips

START = 1_700_000_000.0

# Cruising speed (m/s), acceleration (m/s2), metres between halts, seconds at each.
HABITS = {
    "walk": (1.4, 1.0, 400, 15),
    "bike": (4.6, 0.6, 900, 20),
    "bus": (10.0, 0.7, 400, 25),
    "car": (16.0, 2.0, 1800, 30),
    "train": (32.0, 0.6, 7000, 45),
}


def speeds(mode, seconds, random):
    """The speed at each second of a ride from halt to halt."""
    cruise, acceleration, apart_m, halt_s = HABITS[mode]
    cruise *= random.uniform(0.9, 1.1)
    parts = []
    while sum(map(len, parts)) < seconds:
        run_s = int(apart_m * random.uniform(0.8, 1.2) / cruise + cruise / acceleration)
        from_halt_s = np.minimum(np.arange(run_s), np.arange(run_s)[::-1])
        parts += [np.minimum(from_halt_s * acceleration, cruise), np.zeros(halt_s)]
    return np.concatenate(parts)[:seconds]


def track(speed_mps, random, every_s=5, north_m=0, noise_m=0.7):
    """Rows of east, north and seconds for a journey east; a NaN speed is a silent 10 m/s."""
    east = np.cumsum(np.nan_to_num(speed_mps, nan=10))
    rows = np.column_stack([east, np.full(len(east), north_m), np.arange(len(east))])
    rows[:, :2] += random.normal(0, noise_m, (len(rows), 2))
    return rows[::every_s][~np.isnan(speed_mps[::every_s])]


def with_corners(rows, block_m=1800):
    """The same journey on a street grid: east for a block, then north for one, and so on."""
    pairs, rest_m = np.divmod(rows[:, 0].clip(0), 2 * block_m)
    north_m = pairs * block_m + (rest_m - block_m).clip(0)
    return rows + np.outer(north_m, [-1, 1, 0])


def as_trips(tracks, **columns):
    east, north, seconds = np.concatenate([np.empty((0, 3)), *tracks]).T
    offsets = ragged.offsets_from(np.array([len(rows) for rows in tracks], int))
    table = pl.DataFrame({"trip_id": [f"t{number}" for number in range(len(tracks))], **columns})
    departure = np.array([START + rows[0, 2] if len(rows) else np.nan for rows in tracks])
    return Trips(table, offsets, *degrees(east, north), START + seconds, departure)


def labelled_trips(count, seed=0, every_s=5, users=10, names=tuple(HABITS)):
    """Trips that take the five modes in turn, under these names; each user has all of them."""
    random = np.random.default_rng(seed)
    modes = [list(HABITS)[number % 5] for number in range(count)]
    tracks = [
        track(speeds(mode, random.integers(600, 1200), random), random, every_s) for mode in modes
    ]
    tracks = [
        with_corners(rows) if mode == "car" else rows
        for rows, mode in zip(tracks, modes, strict=True)
    ]
    drivers = [f"u{number // 5 % users}" for number in range(count)]
    return as_trips(tracks, driver=drivers, mode=[names[number % 5] for number in range(count)])
