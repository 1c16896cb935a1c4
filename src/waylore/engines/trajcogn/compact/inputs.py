"""What the encoders of fixes and of routes share: batches, the vocabulary, and scaled features.

Places and moves are complex numbers: metres east, plus i times metres north. Features have fixed
scales, and not those of the training trips, so that weights carry over to another city.
"""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass
from enum import IntEnum
from functools import lru_cache
from typing import NamedTuple, Protocol

import numpy as np
import polars as pl

from waylore._core.arrays import Array, Floats, Ints
from waylore._core.geometry import LocalProjection
from waylore.city import ROAD_CLASSES, Access, City
from waylore.engines.trajcogn.examples import as_columns
from waylore.routing.graph import list_turns
from waylore.trips.clock import LocalTime

_MAX_KEYS = 120_000
_MIN_COUNT = 4
_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


class Batch(NamedTuple):
    """B sequences of N tokens in all, one after the other. A token is a fix or a route's row."""

    rows: Ints  # [B] the examples' numbers, from which dropout is drawn
    counts: Ints  # [B] one or more
    features: Floats  # [N, F]
    place: Array  # [N]
    keys: Ints  # [N, K] rows of the embedding table; 0 for none
    context: Floats  # [B, C] features of a whole sequence
    ends: Array  # [B, 2] its origin and destination; NaN where not given
    context_keys: Ints  # [B, J] the driver's comes first


class Examples(Protocol):
    """Sequences from which batches are made."""

    def __len__(self) -> int: ...

    @property
    def counts(self) -> Ints:
        """The number of tokens in each."""

    def batch(self, rows: Ints) -> Batch: ...


class Kind(IntEnum):
    """What a key names. The numbers are part of saved models."""

    SEGMENT, TURN, CELL, DIRECTED_CELL, INTERVAL, DRIVER, SHIFT, HOUR, START, END, QUARTER = range(
        1, 12
    )


def mixed(*parts: Array | int) -> Array:
    """A 64-bit hash of some integers, element by element."""
    value = np.zeros(1, np.uint64)
    for part in parts:
        value = (value + np.asarray(part, np.int64).view(np.uint64)) * _MULTIPLIER
        value ^= value >> np.uint64(29)
    return value


def keys_of(kind: Kind, *parts: Array | int) -> Ints:
    """A key for each thing that gets an embedding."""
    return mixed(int(kind), *parts).view(np.int64)


def cell_keys(place: Array, size_m: int, heading: Array | None = None) -> Ints:
    """Of the grid square that holds each place, or of it and one of six directions of travel."""
    cell = [np.floor(axis / size_m).astype(np.int64) for axis in (place.real, place.imag)]
    if heading is None:
        return keys_of(Kind.CELL, size_m, *cell)
    sector = np.floor(np.angle(heading) * (3 / np.pi) + 0.25).astype(np.int64) % 6
    return keys_of(Kind.DIRECTED_CELL, size_m, *cell, sector)


@lru_cache(maxsize=65_536)
def _driver_number(name: str | None) -> int:
    return 0 if name is None else int.from_bytes(hashlib.sha256(name.encode()).digest()[:7]) + 1


def context_keys(drivers: pl.Series, clock: LocalTime) -> Ints:
    """[trips, 4]: the driver, their shift, the hour and the quarter of the day; 0 if unknown."""
    number = np.array(list(map(_driver_number, drivers.cast(pl.String).to_list())), np.int64)
    dated = np.isfinite(clock.hour)
    hour = np.nan_to_num(clock.weekday * 24 + clock.hour).astype(np.int64)
    shift = (hour - 4) % 168 // 12  # taxis change drivers at about four o'clock
    return np.column_stack(
        [
            keys_of(Kind.DRIVER, number) * (number != 0),
            keys_of(Kind.SHIFT, number, shift) * (number != 0) * dated,
            keys_of(Kind.HOUR, hour % 24, hour >= 120) * dated,
            keys_of(Kind.QUARTER, (hour - 4) % 168 // 6) * dated,
        ]
    )


def day_features(clock: LocalTime) -> Floats:
    """Fourier features of the time of day, and whether it is the weekend.

    The weekday is a key, so that one which training never saw is taken for an average one.
    """
    phases = np.exp(2j * np.pi * clock.hour[:, None] / 24 * np.arange(1, 5))
    return as_features(phases, np.sign(clock.weekday - 4.5) / 2)


@dataclass(frozen=True, eq=False)
class Vocabulary:
    """The keys that have an embedding, and the frame in which places are measured."""

    frame: LocalProjection | None
    """None for a model that works anywhere, and so is given no places."""
    keys: Ints
    """Sorted. Key i has row i + 1 of the table."""

    @classmethod
    def of(cls, frame: LocalProjection | None, seen: Iterable[Ints], kept: Ints) -> "Vocabulary":
        """The commonest of the keys seen, and those to be kept."""
        counts = pl.concat([pl.Series("key", keys.ravel()).value_counts() for keys in seen])
        counts = counts.group_by("key").sum().filter(pl.col("count") >= _MIN_COUNT)
        common = counts.filter(pl.col("key") != 0).sort("count", "key").tail(_MAX_KEYS)
        return cls(frame, np.union1d(common["key"].to_numpy(), kept))

    def __len__(self) -> int:
        return len(self.keys) + 1

    def rows(self, keys: Ints) -> Ints:
        found = np.searchsorted(self.keys, keys)
        return np.asarray((found + 1) * (np.append(self.keys, 1)[found] == keys), np.int32)


def to_plane(frame: LocalProjection, lon: Floats, lat: Floats) -> Array:
    """Places as complex metres."""
    east, north = frame.to_metres(lon, lat)
    return np.asarray(east + 1j * north, np.complex64)


def unit(move: Array, damping_m: float = 1e-3) -> Array:
    """A move's direction, shortened where it is too small to have one."""
    return np.asarray(move / (np.abs(move) + np.float32(damping_m)))


def compressed(move: Array, scale_m: float = 200.0) -> Array:
    """A move in the same direction, whose length grows with the logarithm of a long one's."""
    return np.asarray(unit(move) * np.arcsinh(np.abs(move) / np.float32(scale_m)) / 2)


def as_features(*columns: Array) -> Floats:
    """Side by side, a complex column as two, with 0 for NaN."""
    parts = [
        part
        for one in columns
        for part in ((one.real, one.imag) if one.dtype.kind == "c" else (one,))
    ]
    return np.nan_to_num(as_columns(*parts), copy=False)


class Roads(NamedTuple):
    """What the map says of each segment; get it through `city.derived`."""

    features: Floats
    entering: Array
    """The direction of travel at its start, as a unit vector."""
    leaving: Array

    @classmethod
    def of(cls, city: City) -> "Roads":
        network, turns = city.network, city.derived(list_turns)
        features = as_features(
            network.road_class[:, None] == np.arange(len(ROAD_CLASSES)),
            np.log(network.speed_mps / 12),
            np.log(network.length_m / 100 + 0.05) / 2,
            np.minimum(network.signals, 2),
            network.access != Access.OPEN,
            network.access[np.arange(len(city)) ^ 1] == Access.WRONG_WAY,
            np.minimum(np.diff(turns.offsets), 5) / 2 - 1.5,
        )
        entering, leaving = (1j * np.exp(-1j * bearing) for bearing in city.bearings_rad)
        return cls(features, entering.astype(np.complex64), leaving.astype(np.complex64))
