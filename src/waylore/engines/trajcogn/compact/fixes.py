"""The encoder of fixes: its inputs, and the targets that every fix gives it in pretraining.

Nothing in a token depends on a later fix. Its road comes from matching it with one earlier fix,
since a match of the whole trip would tell which way the vehicle went on.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
import polars as pl
import torch
from torch import Tensor, nn

from waylore._core import ragged
from waylore._core.arrays import Array, Floats, Ints
from waylore._core.geometry import METRES_PER_DEGREE, LocalProjection
from waylore.city import Access, City
from waylore.engines.trajcogn.compact.inputs import (
    Batch,
    Kind,
    Roads,
    Vocabulary,
    as_features,
    cell_keys,
    compressed,
    context_keys,
    day_features,
    keys_of,
    to_plane,
    unit,
)
from waylore.engines.trajcogn.compact.network import Head, SequenceEncoder, Sizes, sums, tensor
from waylore.engines.trajcogn.config import CompactParams
from waylore.engines.trajcogn.distributed import gather
from waylore.routing.graph import list_turns
from waylore.tasks import Dataset
from waylore.tasks.destination import HIDDEN_FIXES
from waylore.trips import Trips

WINDOW = 48
"""The most fixes in a sequence. A longer trip is cut into several, counted from its end."""
_LAGS = (1, 2, 4, 8)
_MOVED_M = 30.0
"""A shorter move is within the GPS noise, and has no direction."""
_AHEAD_M = (100.0, 300.0, 800.0)
_MAX_AHEAD_SEGMENTS = 40
_CHUNK_FIXES = 200_000
_STEPS_ON = (1, 2, HIDDEN_FIXES, 10)
NEAR, _SLOPE, ANY = range(len(_STEPS_ON), len(_STEPS_ON) + 3)
"""After the places some steps on: the end if it is five fixes away, its change, and any end."""
_NEAR_SPREAD_FIXES = 2.0
LOSS_WEIGHTS = (0.3, 0.3, 1.0, 0.3, 0.0, 0.7, 0.4, 0.1)
"""Of `FixNetwork.errors`. The exact near end is one case of the target after it."""


class FixTokens(NamedTuple):
    """The fixes of some trips."""

    offsets: Ints
    features: Floats  # float16 [N, F]
    keys: Ints  # [N, K]
    place: Array  # [N] NaN in a model that has no frame
    step: Array  # [N] from the fix before
    heading: Array  # [N] a unit vector
    step_s: Floats  # [N] NaN at a first fix
    segment: Ints  # [N] -1 for none
    off_road_m: Floats  # [N]
    context: Floats  # [trips, C]
    context_keys: Ints  # [trips, J]

    @classmethod
    def of(cls, data: Dataset, frame: LocalProjection | None) -> "FixTokens":
        """With keys in place of rows. Every trip has a fix."""
        spans = ragged.batches(data.trips.offsets, _CHUNK_FIXES)
        return cls.join(
            [_tokens(data.with_trips(data.trips.take(np.arange(*span))), frame) for span in spans]
        )

    @classmethod
    def join(cls, parts: list["FixTokens"]) -> "FixTokens":
        counts = np.concatenate([np.diff(part.offsets) for part in parts])
        columns = (
            np.concatenate(column) for column in zip(*(part[1:] for part in parts), strict=True)
        )
        return cls(ragged.offsets_from(counts), *columns)

    def numbered(self, vocabulary: Vocabulary) -> "FixTokens":
        keys, context = vocabulary.rows(self.keys), vocabulary.rows(self.context_keys)
        return self._replace(keys=keys, context_keys=context)


def _tokens(data: Dataset, frame: LocalProjection | None) -> FixTokens:
    trips, fix = data.trips, np.arange(len(data.trips.lon))
    first = np.repeat(trips.offsets[:-1], trips.fix_counts)
    # Measured from each trip's own start, so that moves are right at any latitude.
    east = (trips.lon - trips.lon[first] + 180) % 360 - 180
    moved = east * np.cos(np.radians(trips.lat[first])) + 1j * (trips.lat - trips.lat[first])
    moved = (METRES_PER_DEGREE * moved).astype(np.complex64)
    anchor = np.maximum(fix - 1, first)
    for lag in (2, 3, 5, 8, 16):
        anchor = np.where(
            np.abs(moved - moved[anchor]) < _MOVED_M, np.maximum(fix - lag, first), anchor
        )
    course = moved - moved[anchor]
    road = _Matches.none(len(fix)) if data.map is None else _Matches.of(data, anchor, course)
    heading = np.where(road.segment >= 0, road.heading, np.where(course == 0, 1j, unit(course)))
    heading = heading.astype(np.complex64)
    turned, is_local = heading.conj(), frame is not None
    columns = [road.features, np.log1p(fix - first) / 2 - 1, fix == first, heading * is_local]
    columns += [
        unit(course, _MOVED_M) * turned,
        *(compressed(ahead) * turned for ahead in road.ahead),
    ]
    for before in (*(np.maximum(fix - lag, first) for lag in _LAGS), first):
        move, seconds = moved - moved[before], (trips.time - trips.time[before]).astype(np.float32)
        short, metres = compressed(move), np.abs(move)
        columns += [short * turned, short * is_local, np.log1p(metres / 20) / 2 - 1]
        columns += [np.log1p(seconds / 3) / 1.5 - 2, np.log1p(metres / (seconds + 0.5)) - 1.5]
    step_s = np.where(fix == first, np.nan, trips.time - trips.time[fix - 1]).astype(np.float32)
    keys = np.zeros((len(fix), 6), np.int64)
    place = np.full(len(fix), np.nan, np.complex64)
    origin: Ints = np.zeros(len(trips), np.int64)
    if frame is not None:
        place = to_plane(frame, trips.lon, trips.lat)
        keys[:, 0] = keys_of(Kind.INTERVAL, np.nan_to_num(step_s, nan=-1).round().astype(np.int64))
        keys[:, 1], keys[:, 2] = cell_keys(place, 100), cell_keys(place, 400)
        keys[:, 3], keys[:, 4] = cell_keys(place, 250, heading), cell_keys(place, 1_000, heading)
        origin = keys_of(Kind.START, keys[trips.offsets[:-1], 2])
        if data.map is not None:
            ids = data.map.network.segment_id[road.segment]
            keys[:, 5] = keys_of(Kind.SEGMENT, ids) * (road.segment >= 0)
    clock = trips.local_time(trips.departure)
    drivers = trips.table.get_column("driver", default=pl.repeat(None, len(trips), eager=True))
    return FixTokens(
        trips.offsets,
        as_features(*columns).astype(np.float16),
        keys,
        place,
        moved - moved[np.maximum(fix - 1, first)],
        heading,
        step_s,
        road.segment,
        road.off_road_m,
        day_features(clock) * is_local,
        np.column_stack([context_keys(drivers, clock), origin]) * is_local,
    )


class _Matches(NamedTuple):
    """Each fix's road, as known when the fix was taken."""

    segment: Ints
    heading: Array
    off_road_m: Floats
    features: Floats
    ahead: list[Array]
    """The moves to points further along the main road."""

    @classmethod
    def none(cls, size: int) -> Self:
        nowhere, features = np.zeros(size, np.complex64), np.zeros((size, 18), np.float32)
        off_road_m = np.full(size, np.nan, np.float32)
        return cls(
            np.full(size, -1, np.int32), nowhere, off_road_m, features, [nowhere] * len(_AHEAD_M)
        )

    @classmethod
    def of(cls, data: Dataset, anchor: Ints, course: Array) -> Self:
        trips, city, fix = data.trips, data.city, np.arange(len(anchor))
        used = np.column_stack([anchor != fix, np.ones(len(fix), bool)])
        fixes, offsets = np.column_stack([anchor, fix])[used], ragged.offsets_from(used.sum(axis=1))
        starts = trips.time[anchor]
        pairs = Trips(
            pl.DataFrame({"trip_id": fix}),
            offsets,
            trips.lon[fixes],
            trips.lat[fixes],
            trips.time[fixes],
            starts,
        )
        matched, last, roads = (
            data.with_trips(pairs).matched,
            offsets[1:] - 1,
            city.derived(Roads.of),
        )
        segment, off_road_m = (
            matched.fix_segments[last].astype(np.int32),
            matched.fixes.distance_m[last],
        )
        on_road, length_m = segment >= 0, city.network.length_m[segment]
        left_m = np.nan_to_num(length_m - matched.fixes.offset_m[last]).astype(np.float32)
        share = left_m / np.maximum(length_m, 1)
        heading = unit(
            roads.entering[segment] * share + roads.leaving[segment] * (1 - share) + 1e-2
        )
        features = as_features(
            roads.features[segment],
            on_road,
            np.log1p(off_road_m / 5) - 1,
            np.log1p(left_m / 10) / 1.5 - 1,
            np.log((matched.routes.length_m + 50) / (np.abs(course) + 50)).clip(-1, 2),
        )
        ahead = [(left_m * heading + far[segment]) * on_road for far in city.derived(_road_ahead)]
        return cls(segment, heading, off_road_m, features * on_road[:, None], ahead)


def _road_ahead(city: City) -> list[Array]:
    """From each segment's end to each of `_AHEAD_M`, by the straightest and largest exits."""
    network, turns = city.network, city.derived(list_turns)
    cost = np.abs(turns.angle_rad) + 0.25 * network.road_class[turns.target]
    cost += 10 * (turns.banned | turns.reverses | (network.access[turns.target] != Access.OPEN))
    best = np.lexsort((network.segment_id[turns.target], cost, turns.source))[turns.offsets[:-1]]
    following, (start, end) = turns.target[best], city.end_vertices
    east = (network.lon[end] - network.lon[start]) * np.cos(np.radians(network.lat[start]))
    chord = METRES_PER_DEGREE * (east + 1j * (network.lat[end] - network.lat[start]))
    at, driven_m = following, np.zeros(len(city))
    found = [np.zeros(len(city), np.complex64) for _ in _AHEAD_M]
    for _ in range(_MAX_AHEAD_SEGMENTS):
        length_m, move = network.length_m[at] + 1e-6, chord[at]
        for ahead, limit_m in zip(found, _AHEAD_M, strict=True):
            ahead += move * ((limit_m - driven_m) / length_m).clip(0, 1)
        at, driven_m = following[at], driven_m + length_m
    return found


@dataclass(frozen=True, eq=False)
class FixSequences:
    """Runs of at most `WINDOW` fixes."""

    tokens: FixTokens
    trip: Ints
    start: Ints
    counts: Ints

    @classmethod
    def whole(cls, tokens: FixTokens) -> Self:
        """Every fix, in order."""
        windows = -(-np.diff(tokens.offsets) // WINDOW)
        offsets, back = ragged.spans(windows - 1, windows, -1)
        trip = ragged.owners(offsets)
        end = tokens.offsets[trip + 1] - WINDOW * back
        start = np.maximum(end - WINDOW, tokens.offsets[trip])
        return cls(tokens, trip, start, end - start)

    @classmethod
    def up_to(cls, tokens: FixTokens, trip: Ints, last: Ints) -> Self:
        """The run that ends at each of these fixes."""
        start = np.maximum(last + 1 - WINDOW, tokens.offsets[trip])
        return cls(tokens, trip, start, last + 1 - start)

    def take(self, rows: Ints) -> Self:
        return replace(self, trip=self.trip[rows], start=self.start[rows], counts=self.counts[rows])

    def __len__(self) -> int:
        return len(self.trip)

    def fixes(self, rows: Ints) -> Ints:
        return ragged.spans(self.start[rows], self.counts[rows])[1]

    def last_fixes(self, rows: Ints) -> Ints:
        """For each token of these sequences, the last fix of its trip."""
        return np.repeat(self.tokens.offsets[self.trip[rows] + 1] - 1, self.counts[rows])

    def trip_means(self, values: Floats) -> Floats:
        """From a row for each run of `whole` to one for each trip, weighted by their fixes."""
        firsts = ragged.offsets_from(np.bincount(self.trip))[:-1]
        totals = np.add.reduceat(values * self.counts[:, None], firsts)
        return np.asarray(totals / np.diff(self.tokens.offsets)[:, None], np.float32)

    @cached_property
    def travelled(self) -> Array:
        """Places whose differences within a trip are moves, with or without a frame."""
        return np.cumsum(self.tokens.step, dtype=np.complex128)

    def batch(self, rows: Ints) -> Batch:
        tokens, trip, fixes = self.tokens, self.trip[rows], self.fixes(rows)
        origin = tokens.place[tokens.offsets[trip]]
        return Batch(
            rows,
            self.counts[rows],
            tokens.features[fixes],
            tokens.place[fixes],
            tokens.keys[fixes],
            tokens.context[trip],
            np.column_stack([origin, np.full_like(origin, np.nan)]),
            tokens.context_keys[trip],
        )


class FixNetwork(nn.Module):
    """From each fix: where the vehicle is some fixes on, how soon, and where its trip ends."""

    scales_m: Tensor
    """The mean length of each move that is predicted."""

    def __init__(self, params: CompactParams, sizes: Sizes) -> None:
        super().__init__()
        self.encoder = SequenceEncoder(params, sizes)
        self.onward = Head(params.width, 2 * params.width, 4 * (ANY + 1) + 1)
        self.register_buffer("scales_m", torch.ones(ANY + 1))

    def measure(self, examples: FixSequences) -> None:
        """Set the scales from training examples."""
        rows = np.arange(0, len(examples), len(examples) // 5_000 + 1)
        moves, weights = _targets(examples, rows)
        scales_m = ((np.abs(moves) * weights).sum(axis=0) + 10) / (weights.sum(axis=0) + 0.1)
        scales_m[[NEAR, _SLOPE]] = scales_m[_STEPS_ON.index(HIDDEN_FIXES)]
        self.scales_m.copy_(tensor(scales_m.clip(min=1)))

    def pooled(self, examples: FixSequences, rows: Ints) -> Tensor:
        """[B, D]: the mean state of each run."""
        counts = examples.counts[rows]
        return sums(self.encoder(examples.batch(rows)), counts) / tensor(counts)[:, None]

    def moves(self, states: Tensor, heading: Array) -> tuple[Tensor, Tensor]:
        """[N, moves] in units of `scales_m`, and [N] the log time to the next fix.

        A move is one relative to the heading, which holds anywhere, plus one relative to north.
        """
        outputs = self.onward(states)
        ahead, aside, east, north = outputs[:, 1:].unflatten(1, (4, -1)).unbind(1)
        cos, sin = tensor(heading).T[:, :, None]
        moves = torch.stack(
            [east + ahead * cos - aside * sin, north + ahead * sin + aside * cos], 2
        )
        return moves, outputs[:, 0]

    def near_end(self, moves: Tensor) -> Tensor:
        """A trip that ends in five fixes is mostly one that goes on for five fixes."""
        return moves[:, _STEPS_ON.index(HIDDEN_FIXES)] + moves[:, NEAR] / 2

    def errors(self, examples: FixSequences, rows: Ints, states: Tensor) -> Tensor:
        """[targets]: the mean error of each move in its own scale, and then of the log time."""
        tokens, fixes, last = examples.tokens, examples.fixes(rows), examples.last_fixes(rows)
        moves, log_s = self.moves(states, tokens.heading[fixes])
        # Fixes a little more or less than five from the end teach that end too.
        left = tensor((last - fixes).clip(1, 3 * HIDDEN_FIXES) / HIDDEN_FIXES)[:, None]
        exact = self.near_end(moves)
        about = (exact + (left - 1) * moves[:, _SLOPE]) * left**0.8
        moves = torch.cat([moves[:, :NEAR], exact[:, None], about[:, None], moves[:, ANY:]], 1)
        actual, weights = _targets(examples, rows)
        error = moves - tensor(actual) / self.scales_m[:, None]
        next_s = tokens.step_s[np.minimum(fixes + 1, last)]
        late = log_s - tensor(np.log1p(np.nan_to_num(next_s) / 3) - 2)
        error = torch.cat([(error.square().sum(2) + 1e-4).sqrt(), late.abs()[:, None]], 1)
        weight = tensor(np.column_stack([weights, weights[:, 0] * np.isfinite(next_s)]))
        totals = gather(sums(torch.stack([error * weight, weight], 1), examples.counts[rows])).sum(
            0
        )
        return totals[0] / totals[1].clamp(min=1)

    def loss(self, examples: FixSequences, rows: Ints) -> Tensor:
        errors = self.errors(examples, rows, self.encoder(examples.batch(rows)))
        return errors @ errors.new_tensor(LOSS_WEIGHTS)


def _targets(examples: FixSequences, rows: Ints) -> tuple[Array, Floats]:
    """[N, moves]: each move, and its weight, which is 0 past the trip's end."""
    fixes, last, at = examples.fixes(rows), examples.last_fixes(rows), examples.travelled
    left = last - fixes
    later = [np.minimum(fixes + steps, last) for steps in _STEPS_ON] + [last] * 3
    weights = [left >= steps for steps in _STEPS_ON] + [left == HIDDEN_FIXES]
    weights += [np.exp(-0.5 * ((left - HIDDEN_FIXES) / _NEAR_SPREAD_FIXES) ** 2) * (left > 0)]
    # A trip is asked about once, however many fixes it has.
    length = last - np.repeat(examples.tokens.offsets[examples.trip[rows]], examples.counts[rows])
    weights += [(left > 0) * 10 / np.maximum(length, 10)]
    moves = (at[np.column_stack(later)] - at[fixes, None]).astype(np.complex64)
    return moves, np.column_stack(weights).astype(np.float32)
