"""How anomalous a trip is, where, and why.

There are no labels, so the protocols inject anomalies into copies of test trips. No engine learns
from them. Each `inject_` function changes raw fixes only, and omits a trip that it cannot alter.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from waylore._core import ragged
from waylore._core.arrays import Bools, Floats, Ints
from waylore._core.geometry import METRES_PER_DEGREE, LocalProjection, bearing_rad, distance_m
from waylore.city import City
from waylore.city.routes import Routes
from waylore.city.spatial_index import nearest_roads
from waylore.matching.costs import COSTS
from waylore.routing.router import Router, build_router, fastest_routes
from waylore.routing.snapping import SNAP_M
from waylore.tasks import anomaly_report
from waylore.tasks.base import (
    Exclusions,
    Protocol,
    QuestionSet,
    ReportText,
    Task,
    TaskOptions,
    TrainingData,
    statuses,
)
from waylore.tasks.cards import DriverRates, ReportModel, TripDetails, TripList
from waylore.tasks.dataset import Dataset
from waylore.tasks.tracks import (
    along_routes,
    along_tracks,
    anonymous,
    anonymous_matches,
    endpoints,
    endpoints_m,
    track_length_m,
)
from waylore.trips import Trips
from waylore.trips.clock import as_datetimes

_SWITCH_M = 500
"""How far away another trip must be, at the moment of a switch, to count as another route."""
_REPLACED_SHARE = 0.3
_VIA_OFFSET_M = (400, 1_200)
_LEAST_EXTRA_M = 500
_EXTRA_SHARE = (0.25, 1.5)
"""What a driven detour adds to the length of its trip."""
_DETOUR_ATTEMPTS = 6
_SLOWEST_MPS = 2.0

# For iBAT:
_CELL_M = 250
_PEERS = 64  # one bit each
_ISOLATION_ROUNDS = 50
_MOST_KNOWN = 50_000
_MOST_POINTS = 2_000

_PREVALENCE = 0.05
"""The share of anomalous trips that the metric assumes."""
_MOST_ORDINARY = 3_000
_MOST_ALTERED = 600


class InjectedAnomalies(NamedTuple):
    """Anomalous copies of some trips, and the position of each one's original."""

    trips: Trips
    rows: Ints


def inject_shift(
    data: Dataset, random: np.random.Generator, share: float, sideways_m: float
) -> InjectedAnomalies:
    """Move one inner stretch, of this share of the fixes, at right angles to its direction."""
    trips = data.trips
    counts = np.rint(share * trips.fix_counts).astype(int).clip(1)
    first = trips.offsets[:-1] + random.integers(1, trips.fix_counts - counts)
    sideways = _sideways_rad(trips, first - 1, first + counts, random)
    _, moved = ragged.spans(first, counts)
    lon, lat = trips.lon.copy(), trips.lat.copy()
    lon[moved], lat[moved] = _moved(lon[moved], lat[moved], np.repeat(sideways, counts), sideways_m)
    return InjectedAnomalies(replace(trips, lon=lon, lat=lat, fix_values={}), np.arange(len(trips)))


def inject_switch(data: Dataset, random: np.random.Generator, mu: float) -> InjectedAnomalies:
    """Keep this share of the fixes, then go on with the rest of another trip.

    The other trip has the nearest endpoints among those that are elsewhere at the switch.
    """
    trips = data.trips
    lon, lat, time = trips.lon, trips.lat, trips.time
    first, last = trips.offsets[:-1], trips.offsets[1:] - 1
    kept = np.rint(mu * trips.fix_counts).astype(int)

    def apart_m(ours: Ints, theirs: Ints) -> Floats:
        return distance_m(lon[ours, None], lat[ours, None], lon[theirs], lat[theirs])

    ends_m = apart_m(first, first) + apart_m(last, last)
    ends_m[apart_m(first + kept, first + kept) < _SWITCH_M] = np.inf
    rows = np.flatnonzero(np.isfinite(ends_m.min(axis=1)))
    donor = ends_m.argmin(axis=1)[rows]
    cut, resume = (first + kept)[rows], (first + kept)[donor]
    offsets, rest = ragged.spans(resume, last[donor] + 1 - resume)
    clock = time[rest] + np.repeat(time[cut] - time[resume], np.diff(offsets))
    new = _NewFixes(offsets, lon[rest], lat[rest], clock)
    return InjectedAnomalies(
        _splice(trips, rows, cut, new, last[rows] + 1, np.zeros(len(rows))), rows
    )


def inject_detour(data: Dataset, random: np.random.Generator) -> InjectedAnomalies:
    """Replace a stretch by the fastest legal way round a point to one side of it.

    The new fixes have their trip's sampling interval, mean speed and distance from the road.
    """
    trips, city = data.trips, data.city
    found = nearest_roads(city, trips.lon, trips.lat, COSTS[city.profile].radius_m)
    on_road = found.piece >= 0
    square_m = ragged.sums(np.where(on_road, found.distance_m, 0) ** 2, trips.offsets)
    noise_m = np.sqrt(square_m / ragged.sums(on_road, trips.offsets).clip(1))
    rows, leave, rejoin, routes = _find_detours(trips, city, on_road, random)

    # Without times, only the spacing of the fixes matters: count a second for each.
    duration_s = np.where(trips.timed, trips.duration_s, trips.fix_counts - 1)[rows].clip(1)
    interval_s = duration_s / (trips.fix_counts[rows] - 1)
    speed_mps = (track_length_m(trips)[rows] / duration_s).clip(_SLOWEST_MPS)
    steps = np.rint(routes.length_m / speed_mps / interval_s).astype(int).clip(2)
    offsets, step = ragged.spans(np.ones_like(steps), steps - 1)
    detour = ragged.owners(offsets)
    # Traffic makes the steps uneven.
    covered = np.cumsum(random.gamma(3.0, size=steps.sum()))
    ends = np.append(0, covered)[ragged.offsets_from(steps)]
    share = (np.delete(covered, np.cumsum(steps) - 1) - ends[detour]) / np.diff(ends)[detour]
    lon, lat = along_routes(city, routes, detour, share * routes.length_m[detour])
    error_m = random.rayleigh(noise_m[rows][detour])
    lon, lat = _moved(lon, lat, random.uniform(0, 2 * np.pi, len(lon)), error_m)
    interval_s = interval_s.round().clip(1)
    new = _NewFixes(offsets, lon, lat, trips.time[leave][detour] + step * interval_s[detour])
    delay_s = steps * interval_s - (trips.time[rejoin] - trips.time[leave])
    return InjectedAnomalies(_splice(trips, rows, leave + 1, new, rejoin, delay_s), rows)


def _find_detours(
    trips: Trips, city: City, on_road: Bools, random: np.random.Generator
) -> tuple[Ints, Ints, Ints, Routes]:
    """The trips for which one is found, the fixes where it leaves and rejoins, and its route."""
    router, lon, lat = city.derived(build_router), trips.lon, trips.lat
    fix_m, length_m = np.cumsum(trips.step_m()), track_length_m(trips)
    pending, found, routes = np.arange(len(trips)), [], []
    for _ in range(_DETOUR_ATTEMPTS):
        span = np.rint(_REPLACED_SHARE * trips.fix_counts[pending]).astype(int)
        leave = trips.offsets[pending] + random.integers(0, trips.fix_counts[pending] - span)
        rejoin = leave + span
        middle = (lon[leave] + lon[rejoin]) / 2, (lat[leave] + lat[rejoin]) / 2
        sideways = _sideways_rad(trips, leave, rejoin, random)
        via = _moved(*middle, sideways, random.uniform(*_VIA_OFFSET_M, len(pending)))
        out = fastest_routes(router, (lon[leave], lat[leave]), via)
        good = np.flatnonzero((out.counts > 0) & on_road[leave] & on_road[rejoin])
        turn = along_routes(city, out, good, out.length_m[good])
        leave, rejoin, tried = leave[good], rejoin[good], pending[good]
        back = fastest_routes(router, turn, (lon[rejoin], lat[rejoin]))
        extra_m = out.length_m[good] + back.length_m - (fix_m[rejoin] - fix_m[leave])
        low, high = (share * length_m[tried] for share in _EXTRA_SHARE)
        fits = (back.counts > 0) & (extra_m >= low.clip(_LEAST_EXTRA_M)) & (extra_m <= high)
        chosen = np.flatnonzero(fits)
        pairs = np.column_stack([good[chosen], len(out) + chosen]).ravel()
        legs = Routes.join([out, back]).take(pairs)
        routes.append(replace(legs, offsets=legs.offsets[::2].copy()))
        found.append(np.stack([tried, leave, rejoin])[:, chosen])
        pending = np.setdiff1d(pending, tried[chosen])
    rows, leave, rejoin = np.concatenate(found, axis=1)
    return rows, leave, rejoin, Routes.join(routes)


class _NewFixes(NamedTuple):
    """New fixes for each of some trips."""

    offsets: Ints
    lon: Floats
    lat: Floats
    time: Floats


def _splice(
    trips: Trips, rows: Ints, cut: Ints, new: _NewFixes, resume: Ints, delay_s: Floats
) -> Trips:
    """These trips with new fixes in place of `cut:resume`, and what follows delayed."""
    first, end = trips.offsets[rows], trips.offsets[rows + 1]
    starts = np.column_stack([first, len(trips.lon) + new.offsets[:-1], resume]).ravel()
    counts = np.column_stack([cut - first, np.diff(new.offsets), end - resume]).ravel()
    offsets, fixes = ragged.spans(starts, counts)
    both = replace(
        trips,
        fix_values={},
        lon=np.append(trips.lon, new.lon),
        lat=np.append(trips.lat, new.lat),
        time=np.append(trips.time, new.time),
    )
    spliced = both.select(rows, offsets[::3].copy(), fixes)
    delays = np.column_stack([np.zeros((len(rows), 2)), delay_s]).ravel()
    return replace(spliced, time=spliced.time + np.repeat(delays, counts))


def _sideways_rad(trips: Trips, start: Ints, end: Ints, random: np.random.Generator) -> Floats:
    """A bearing at right angles to the line between two fixes, left or right at random."""
    ahead = bearing_rad(trips.lon[start], trips.lat[start], trips.lon[end], trips.lat[end])
    return np.asarray(ahead + random.choice([-np.pi / 2, np.pi / 2], len(start)))


def _moved(
    lon: Floats, lat: Floats, bearing: Floats, by_m: Floats | float
) -> tuple[Floats, Floats]:
    degrees = by_m / METRES_PER_DEGREE
    east = degrees * np.sin(bearing) / np.cos(np.radians(lat))
    return lon + east, lat + degrees * np.cos(bearing)


def distance_to_road(data: Dataset) -> pl.DataFrame:
    """The greatest distance from a fix to a road."""
    trips = data.trips
    away_m = nearest_roads(data.city, trips.lon, trips.lat, SNAP_M).distance_m.clip(max=SNAP_M)
    return pl.DataFrame({"score": np.maximum.reduceat(away_m, trips.offsets[:-1])})


class LengthRatio:
    """The length driven, over that of the shortest route between the trip's ends."""

    def __init__(self) -> None:
        self.shortest_m: dict[bytes, float] = {}
        """A cache by endpoints, since most trips are in every protocol."""

    def __call__(self, data: Dataset) -> pl.DataFrame:
        trips = data.trips
        ends = endpoints(trips).T
        keys = [each.tobytes() for each in ends.T]
        new = {key: row for row, key in enumerate(keys) if key not in self.shortest_m}
        lon, lat, to_lon, to_lat = ends[:, list(new.values())]
        routes = fastest_routes(
            data.city.derived(_shortest_path_router), (lon, lat), (to_lon, to_lat)
        )
        self.shortest_m.update(zip(new, routes.length_m, strict=True))
        # Off the map, straight lines stand in for both.
        driven_m = np.maximum(data.matched.routes.length_m, track_length_m(trips))
        least_m = np.maximum([self.shortest_m[key] for key in keys], distance_m(*ends))
        return pl.DataFrame({"score": driven_m / least_m.clip(1)})


def _shortest_path_router(city: City) -> Router:
    return build_router(city, city.network.length_m / 3)  # at 3 m/s, turns count for little


class IBAT:
    """iBAT (Zhang and others, 2011): how few of a trip's grid cells isolate it from its peers.

    Its peers are the training trips with the nearest endpoints. The paper takes trips between the
    same two cells, which leaves most trips with none.
    """

    def __init__(self, known: Trips) -> None:
        self.known = known.take(np.arange(len(known))[-_MOST_KNOWN:])
        self.frame = LocalProjection.around(self.known.lon, self.known.lat)

    def __call__(self, data: Dataset) -> pl.DataFrame:
        from scipy.spatial import KDTree

        count = min(_PEERS, len(self.known))
        tree = KDTree(endpoints_m(self.known, self.frame))
        peers = tree.query(endpoints_m(data.trips, self.frame), range(1, count + 1))[1]
        visits, known = self._visits(data.trips), self._known_visits
        trip, peer_bits = visits >> 32, np.zeros(len(visits), np.uint64)
        for bit, peer in enumerate(peers.T):
            wanted = peer[trip] << 32 | visits & 0xFFFFFFFF
            shared = known[np.searchsorted(known[:-1], wanted)] == wanted
            peer_bits |= shared.astype(np.uint64) << np.uint64(bit)
        each = np.split(peer_bits, np.flatnonzero(np.diff(trip)) + 1)
        draws = np.array([_draws_to_isolate(cells) for cells in each])
        return pl.DataFrame({"score": 2 ** (-draws / (2 * np.log(count + 1)))})

    @cached_property
    def _known_visits(self) -> Ints:
        return self._visits(self.known)

    def _visits(self, trips: Trips) -> Ints:
        """Trip << 32 | cell for each cell passed through, gaps between fixes filled in; sorted."""
        counts = (track_length_m(trips) * 2 // _CELL_M).astype(int).clip(max=_MOST_POINTS) + 2
        offsets, step = ragged.spans(np.zeros_like(counts), counts)
        trip = ragged.owners(offsets)
        points = self.frame.to_metres(*along_tracks(trips, trip, step / (counts - 1)[trip]))
        column, row = ((axis // _CELL_M).astype(np.int64) & 0xFFFF for axis in points)
        visits = np.sort(trip << 32 | column << 16 | row)  # `np.unique` takes ten times as long
        return visits[np.diff(visits, prepend=-1) > 0]


def _draws_to_isolate(peer_bits: Ints) -> float:
    """The mean over rounds. Peers that share every cell add an isolation tree's expected depth."""
    drawn = np.random.default_rng(0).permuted(np.tile(peer_bits, (_ISOLATION_ROUNDS, 1)), axis=1)
    left = np.bitwise_and.accumulate(drawn, axis=1)
    inseparable = int(left[0, -1]).bit_count()
    return float(1 + np.count_nonzero(left) / _ISOLATION_ROUNDS + 2 * np.log1p(inseparable))


_INJECTORS: dict[str, Callable[[Dataset, np.random.Generator], InjectedAnomalies]] = {
    **{f"shift {m} m": partial(inject_shift, share=0.1, sideways_m=m) for m in (300, 150, 600)},
    **{f"switch at {mu}": partial(inject_switch, mu=mu) for mu in (0.3, 0.5)},
    "driven detour": inject_detour,
}


class Anomaly(Task[Dataset, Bools]):
    """Questions are trips without ids or drivers, and the answers say which were altered.

    Predictions have `score` and, if the engine gives them, `reason` and the stretch: `first_fix`
    and `last_fix`, counted from 0 in each trip and null where there is no anomaly.
    """

    name = "anomaly"
    headline = "average_precision"
    higher_is_better = True
    columns = ("score",)
    protocol_names = tuple(_INJECTORS)
    cascade_column = "score"
    trip_columns = MappingProxyType(
        {name: f"anomaly_{name}" for name in ("score", "reason", "size_m", "first_fix", "last_fix")}
    )
    report_text = ReportText(
        "Odd trips",
        "Average precision on injected faults",
        "Faults injected into test trips are found with an average precision of {}.",
        "{:.2f}",
        "A perfect score is 1, and guessing gives 0.05. The main protocol moves a stretch of fixes "
        "300 m aside. iBAT looks for places that trips with the same ends seldom pass.",
        listing="detours",
    )

    def exclusions(self, data: Dataset) -> Exclusions:
        return {"fewer than five fixes": data.trips.fix_counts < 5}

    def ask(self, data: Dataset, options: TaskOptions) -> QuestionSet[Dataset]:
        table, rows = statuses(data, {"fewer than two fixes": data.trips.fix_counts < 2})
        return QuestionSet(
            table, Dataset(anonymous_matches(data.take(rows).matched), jobs=data.jobs)
        )

    def protocol(
        self, data: Dataset, seed: int, name: str | None = None
    ) -> Protocol[Dataset, Bools]:
        """Trips as they are, shuffled with altered copies of them, all to be matched afresh.

        Altering one trip in twenty would leave a small test set with a handful to find. So all are
        altered, up to a limit, and `metrics` reweights the copies to one in twenty.
        """
        name = name or self.protocol_names[0]
        random = np.random.default_rng(seed)
        ordinary = random.permutation(len(data))[:_MOST_ORDINARY]
        altered = _INJECTORS[name](data.take(ordinary[:_MOST_ALTERED]), random)
        rows = np.append(ordinary, ordinary[altered.rows])
        order = random.permutation(len(rows))
        trips = Trips.join([data.trips.take(ordinary), altered.trips]).take(order)
        return Protocol(
            name, data.with_trips(anonymous(trips)), order >= len(ordinary), rows[order]
        )

    def errors(self, protocol: Protocol[Dataset, Bools], predictions: pl.DataFrame) -> pl.DataFrame:
        """With no score, an altered trip is missed and an ordinary one is a false alarm."""
        wrong = pl.Series(np.where(protocol.answers, -np.inf, np.inf))
        score = pl.col("score").cast(pl.Float64).fill_nan(None).fill_null(wrong)
        return predictions.select(score, altered=protocol.answers)

    def metrics(self, errors: pl.DataFrame) -> dict[str, float]:
        score, altered = errors["score"].to_numpy(), errors["altered"].to_numpy()
        positive, negative = np.sort(score[altered]), np.sort(score[~altered])
        if not len(positive) or not len(negative):
            return {"average_precision": np.nan}
        # True and false positives, as shares of all trips, at each altered trip's score.
        hits = _PREVALENCE * (1 - np.searchsorted(positive, positive) / len(positive))
        alarms = (1 - _PREVALENCE) * (1 - np.searchsorted(negative, positive) / len(negative))
        return {"average_precision": float(np.mean(hits / (hits + alarms)))}

    def baselines(
        self, training: TrainingData[Dataset, Bools]
    ) -> dict[str, Callable[[Dataset], pl.DataFrame]]:
        return {
            "distance to road": distance_to_road,
            "route-length ratio": LengthRatio(),
            "iBAT": IBAT(training.train.trips),
        }

    def present(self, table: pl.DataFrame, options: TaskOptions, data: Dataset) -> pl.DataFrame:
        """Add when and where each stretch starts and ends."""
        trips, columns = data.trips, []
        for end in ("first", "last"):
            if f"{end}_fix" in table.columns:
                fix = table[f"{end}_fix"] + pl.Series(trips.offsets[:-1])
                time = pl.Series(trips.time).gather(fix).to_numpy()
                columns += [
                    as_datetimes(time).alias(f"{end}_time"),
                    pl.Series(f"{end}_lon", trips.lon).gather(fix),
                    pl.Series(f"{end}_lat", trips.lat).gather(fix),
                ]
        return table.with_columns(columns)

    def answer_text(self, answer: Mapping[str, Any]) -> str:
        return f"{answer['reason']} ({answer['score']:.0%} likely to be abnormal)"

    def trip_lists(self, table: pl.DataFrame) -> Sequence[TripList]:
        return list(anomaly_report.trip_lists(table))

    def driver_rates(self, table: pl.DataFrame) -> DriverRates | None:
        return anomaly_report.driver_rates(table)

    def add_details(self, details: TripDetails, models: Sequence[ReportModel]) -> None:
        anomaly_report.add_anomalies(details)


TASK = Anomaly()
