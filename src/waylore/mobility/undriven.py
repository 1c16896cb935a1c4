"""The speeds of roads that no trip drove, by ridge regression on those that were driven.

The logarithm of a segment's speed over the map's is a sum of effects: of its form, its junctions,
its street, and the squares of several sizes that it lies in.
"""

from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import polars as pl

from waylore._core import ragged
from waylore._core.arrays import Bools, Floats, Ints
from waylore.city import ROAD_CLASSES, City
from waylore.city.model import SegmentFlag

if TYPE_CHECKING:
    from scipy.sparse import csr_array

_NEAR_DEGREES = 0.01
"""A speed is predicted in each square of this size that has a driven road, and the eight around."""
_SQUARE_DEGREES = (0.0025, 0.01, 0.04)
_HALF_WEIGHT_PASSES = 3
_FULL_WEIGHT_M = 100
_RIDGE, _ITERATIONS = 2.0, 60
_SQUARE_SCALE, _AMOUNT_SCALE = 0.5, 2.0
"""Of these columns, beside 1 for the rest. The ridge shrinks a larger column's effect less."""
_LOCAL = ROAD_CLASSES.index("local")
_SLOWEST_RATIO = 0.05


class DrivenTotals(NamedTuple):
    """Sums over the passes of each segment. One with no metres or no seconds is ignored."""

    segment: Ints
    metres: Floats
    seconds: Floats


def predicted_speeds_mps(city: City, driven: DrivenTotals) -> Floats:
    """Each segment's mean speed, at most the map's; NaN for a ferry, or far from all driven."""
    network, found = city.network, np.full(len(city), np.nan)
    is_road = ~city.flagged(SegmentFlag.AUXILIARY)
    usable = is_road[driven.segment] & (driven.metres > 0) & (driven.seconds > 0)
    seen, metres, seconds = driven.segment[usable], driven.metres[usable], driven.seconds[usable]
    if not len(seen):
        return found
    near = np.flatnonzero(_is_near(city, seen) & is_road)
    length_m, passes = network.length_m[seen], metres / network.length_m[seen]
    weight = np.minimum(length_m / _FULL_WEIGHT_M, 1) * passes / (passes + _HALF_WEIGHT_PASSES)
    ratio = np.maximum(metres / seconds / network.speed_mps[seen], _SLOWEST_RATIO)
    rows = np.searchsorted(near, seen)
    fitted = np.exp(_regress(_design(city, near), rows, np.log(ratio), weight))
    # A mean of logarithms would make times too short on average.
    fitted /= np.average(fitted[rows] / ratio, weights=weight)
    found[near] = network.speed_mps[near] * fitted.clip(_SLOWEST_RATIO, 1)
    return found


def _regress(design: "csr_array", rows: Ints, values: Floats, weight: Floats) -> Floats:
    """Fit on some `rows` of the design matrix, and predict all."""
    from scipy.sparse.linalg import lsqr  # scipy is slow to import

    mean, root = np.average(values, weights=weight), np.sqrt(weight)
    weighted = design[rows].multiply(root[:, None]).tocsr()
    effects = lsqr(weighted, root * (values - mean), _RIDGE, iter_lim=_ITERATIONS)[0]
    return np.asarray(mean + design @ effects)


def _squares(lon: Floats, lat: Floats, degrees: float, shift: float = 0) -> Ints:
    east, north = (np.floor(axis / degrees + shift).astype(np.int64) for axis in (lon, lat))
    return east * 2**20 + north


def _is_near(city: City, seen: Ints) -> Bools:
    network = city.network
    square = _squares(network.lon, network.lat, _NEAR_DEGREES)
    covered = np.unique(square[ragged.take(network.vertex_offsets, seen >> 1)[1]])
    around = np.add.outer([-(2**20), 0, 2**20], [-1, 0, 1]).ravel()
    return np.isin(square[city.end_vertices[0]], np.add.outer(covered, around))


def _design(city: City, segments: Ints) -> "csr_array":
    """A row for each of `segments`: a column for each amount, and for each value of each factor."""
    from scipy import sparse

    network = city.network
    # 0 for a motorway, 1 for another main road, and 2 for the rest.
    level = np.digitize(network.road_class[segments], [1, _LOCAL])
    stated = city.pieces["maxspeed_kmh"].is_not_null().to_numpy()[segments >> 1]
    mapped = np.log(network.speed_mps[segments] / 10)
    amounts = mapped[:, None] * np.column_stack([stated, np.eye(3)[level], np.ones(len(level))])
    parts = [sparse.csr_array(_AMOUNT_SCALE * amounts)]
    for scale, keys in (
        (1.0, [2 * level + stated, *_form_keys(city, segments, level)]),
        (_SQUARE_SCALE, _square_keys(city, segments, level)),
    ):
        for key in keys:
            column, starts = np.unique(key, return_inverse=True)[1], np.arange(len(key) + 1)
            parts.append(sparse.csr_array((np.full(len(key), scale), column, starts)))
    return sparse.hstack(parts, "csr")


def _form_keys(city: City, segments: Ints, level: Ints) -> Iterator[Ints]:
    """Factors for each segment's tags, street, length and two junctions."""
    network = city.network
    tags = city.pieces.select(
        pl.col("highway").rank("dense").fill_null(0),
        pl.col("roundabout").fill_null(False),
        pl.col("name").rank("dense").cast(pl.Int64).fill_null(-pl.col("way_id").abs()),
        "way_id",
        oneway=pl.col("oneway").cast(pl.Int8).fill_null(0) != 0,
        lanes=pl.col("lanes").fill_null(0).clip(0, 4).cast(pl.Int64),
    )[segments >> 1]
    *plain, oneway, lanes = (column.to_numpy() for column in tags)
    kind = network.road_class.astype(np.int64)
    span = np.log2(network.length_m[segments].clip(8, 1000)).astype(np.int64)
    yield from (*plain, kind[segments], span, 2 * level + oneway, 2 * lanes + oneway)

    is_street = (kind <= _LOCAL) & ~city.flagged(SegmentFlag.AUXILIARY)
    streets = np.bincount(network.source, is_street).clip(max=4)
    highest = np.full(len(streets), len(ROAD_CLASSES))
    np.minimum.at(highest, network.source, kind)
    signalled = (np.bincount(network.target, network.signals, len(streets)) > 0).astype(int)
    source, target = network.source[segments], network.target[segments]
    yield from (signalled[source], 2 * span + signalled[target])
    for end in (source, target):
        yield from (end, 16 * kind[segments] + highest[end], 8 * level + streets[end])


def _square_keys(city: City, segments: Ints, level: Ints) -> Iterator[Ints]:
    """Factors for each segment's place, on two staggered grids of each size."""
    start, end = (vertex[segments] for vertex in city.end_vertices)
    lon, lat = ((axis[start] + axis[end]) / 2 for axis in (city.network.lon, city.network.lat))
    for degrees in _SQUARE_DEGREES:
        for shift in (0, 0.5):
            square = _squares(lon, lat, degrees, shift)
            yield from (square, 4 * square + level)
