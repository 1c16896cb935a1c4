"""Where a vehicle was between its fixes.

The fixes that are shown are matched alone: a match of the whole trip has seen the hidden ones.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import polars as pl

from waylore._core import ragged
from waylore._core.arrays import Array, Bools, Floats, Ints
from waylore._core.geometry import distance_m
from waylore._core.options import option
from waylore.city import City
from waylore.errors import InputError
from waylore.matching.costs import COSTS
from waylore.matching.preprocessing import JITTER_M
from waylore.tasks.base import (
    OK,
    Exclusions,
    Protocol,
    QuestionSet,
    ReportText,
    Task,
    TaskOptions,
    TrainingData,
    statuses,
)
from waylore.tasks.dataset import Dataset
from waylore.tasks.gaps import Gaps, Instants, Positions, RoutedGaps, thousandths, trip_clock_ms
from waylore.trips import Trips
from waylore.trips.clock import as_datetimes

OFF_MAP = "off the map"
TOO_FAST = "too fast"
MOST_ROWS = 50_000_000

_PROTOCOLS = {
    "one fix in 120 s": (120, 45),
    "one fix in 60 s": (60, 30),
    "one fix in 300 s": (300, 120),
}
"""The interval to thin to, and the longest mean interval of a trip that is dense enough for it."""
_LEAST_DENSE_SHARE = 0.1
_MOST_SCORED_TRIPS = 3_000
_LISTS = ("lon", "lat", "segment_id")


@dataclass(frozen=True)
class RecoveryOptions(TaskOptions):
    """The times at which positions are wanted."""

    every_s: int = option(15, "The seconds between recovered positions.", minimum=1)

    def for_input(self, data: Dataset) -> Self:
        if self.every_s is None:
            raise InputError("`every_s=` must be 1 or more, not None.")
        rows = len(data.trips.lon) + int(np.nansum(data.trips.duration_s // self.every_s))
        if rows > MOST_ROWS:
            raise InputError(
                f"A position every {self.every_s} s would make up to {rows:,} rows, and the limit "
                f"is {MOST_ROWS:,}. Raise `every_s=`, or pass fewer trips at a time."
            )
        return self


@dataclass(frozen=True, eq=False)
class RecoveryQuestions:
    """Timed trips on their map, and the times within each at which its position is wanted."""

    shown: Dataset
    instants: Instants

    def __len__(self) -> int:
        return len(self.shown)


class HiddenFixes(NamedTuple):
    """The fix at each instant that was asked for."""

    lon: Floats
    lat: Floats
    segment_id: Ints
    """In the match of the whole trip; -1 if it is on no road there."""


def mean_interval_s(trips: Trips) -> Floats:
    """Each trip's mean time between fixes."""
    return np.asarray(trips.duration_s / np.maximum(trips.fix_counts - 1, 1))


def one_fix_in(trips: Trips, interval_s: float | Floats, phase: float | Floats = 0.0) -> Bools:
    """Which fixes are the first of their interval, or a trip's last.

    Intervals are counted from departure, with the share `phase` of the first already over. Either
    argument may have a value for each trip.
    """
    trip = ragged.owners(trips.offsets)
    interval_s, phase = (np.broadcast_to(one, len(trips))[trip] for one in (interval_s, phase))
    interval = np.floor((trips.time - trips.at_start(trips.time)[trip]) / interval_s + phase)
    return _with_ends(trips, np.diff(interval, prepend=-1) != 0)


def every_other_fix(trips: Trips) -> Bools:
    """Which fixes are a trip's first, third and so on, or its last."""
    number = np.arange(len(trips.lon)) - np.repeat(trips.offsets[:-1], trips.fix_counts)
    return _with_ends(trips, number % 2 == 0)


def _with_ends(trips: Trips, kept: Bools) -> Bools:
    kept[trips.offsets[:-1]] = kept[trips.offsets[1:] - 1] = True
    return kept


def thinned(trips: Trips, kept: Bools) -> Trips:
    """The trips with only these fixes."""
    offsets = ragged.offsets_from(kept)[trips.offsets]
    return trips.select(np.arange(len(trips)), offsets, np.flatnonzero(kept))


def hidden_instants(trips: Trips, kept: Bools) -> Instants:
    """The times of the other fixes."""
    return Instants(ragged.offsets_from(~kept)[trips.offsets], trips.time[~kept])


def random_rows(rows: Ints, most: int, random: np.random.Generator) -> Ints:
    """At most so many of these rows, in their order."""
    return np.sort(random.permutation(rows)[:most])


def position_lists(city: City, instants: Instants, found: Positions) -> pl.DataFrame:
    """The frame that every engine answers with: for each trip, lists with an item per instant."""
    ids = pl.Series(np.append(city.network.segment_id, -1)[found.segment])
    columns = (pl.Series(found.lon), pl.Series(found.lat), ids.set(ids < 0, None))
    named = dict(zip(_LISTS, columns, strict=True))
    named["confidence"] = pl.Series(found.confidence, dtype=pl.Float32).fill_nan(None)
    return pl.DataFrame({name: _lists(instants.offsets, one) for name, one in named.items()})


def _lists(offsets: Ints, values: pl.Series) -> pl.Series:
    import pyarrow as pa

    return pl.Series(pa.LargeListArray.from_arrays(offsets, values.to_arrow()))


def _items(predictions: pl.DataFrame, name: str, counts: Ints, missing: float) -> Array:
    """A column of lists as one array, with `missing` for a null item or a null list."""
    column = predictions[name].cast(pl.List(type(missing)))
    given = column.is_not_null().to_numpy()
    if not np.array_equal(column.drop_nulls().list.len().to_numpy(), counts[given]):
        raise InputError(f"Each list in the column {name} needs an item for each time asked for.")
    items = np.full(counts.sum(), missing)
    if given.any():
        flat = pl.Series(column.to_arrow().flatten())
        items[np.repeat(given, counts)] = flat.fill_null(missing).to_numpy()
    return items


def _wanted_instants(trips: Trips, every_s: int) -> tuple[Instants, Bools]:
    """The times of the fixes and every so many seconds from departure; and which are of fixes."""
    counts = thousandths(trips.duration_s) // (1000 * every_s) + 1
    offsets, number = ragged.spans(np.zeros(len(trips), np.int64), counts)
    regular = Instants(offsets, np.repeat(trips.at_start(trips.time), counts) + number * every_s)
    both = (Instants(trips.offsets, trips.time), regular)
    clock_ms = np.concatenate([trip_clock_ms(trips, one) for one in both])
    _, first = np.unique(clock_ms, return_index=True)
    trip = np.concatenate([ragged.owners(one.offsets) for one in both])[first]
    time = np.concatenate([one.time for one in both])[first]
    offsets = ragged.offsets_from(np.bincount(trip, minlength=len(trips)))
    return Instants(offsets, time), first < len(trips.time)


def _too_fast(
    instants: Instants, observed: Bools, answers: pl.DataFrame, top_speed_mps: float
) -> Bools:
    """Which instants are in a gap with an impossible step. A gap includes the fix that ends it."""
    lon, lat = (_items(answers, axis, np.diff(instants.offsets), np.nan) for axis in ("lon", "lat"))
    step_m = distance_m(np.roll(lon, 1), np.roll(lat, 1), lon, lat)
    reach_m = np.maximum(top_speed_mps * (instants.time - np.roll(instants.time, 1)), JITTER_M)
    reach_m[instants.offsets[:-1]] = np.inf
    gap: Ints = np.cumsum(observed) - observed
    return np.isin(gap, gap[step_m > reach_m])


def _all_gaps(trips: Trips) -> Gaps:
    return Gaps.between(trips, np.ones(len(trips.lon), bool))


def _straight_lines(questions: RecoveryQuestions) -> pl.DataFrame:
    gaps = _all_gaps(questions.shown.trips)
    found = gaps.straight(*gaps.find(questions.instants))
    return position_lists(questions.shown.city, questions.instants, found)


def plain_match(questions: RecoveryQuestions) -> pl.DataFrame:
    """Positions along the matcher's own route, with the time divided by free-flow speeds."""
    routed = RoutedGaps(questions.shown.matched)
    gap, elapsed = routed.gaps.find(questions.instants)
    found = routed.positions(gap, elapsed, routed.at_free_flow(gap, elapsed))
    return position_lists(questions.shown.city, questions.instants, found)


class Recovery(Task[RecoveryQuestions, HiddenFixes]):
    """Predictions have `lon`, `lat` and `segment_id`: lists with an item for each instant.

    They may also have such lists of `confidence`.
    """

    name = "recovery"
    headline = "mean_error_m"
    higher_is_better = False
    protocol_names = tuple(_PROTOCOLS)
    columns = _LISTS
    options = RecoveryOptions
    report_text = ReportText(
        "Recovery",
        "Mean distance from the hidden fixes",
        "Hidden fixes are put back {} from where they were, on average.",
        "{:,.0f} m",
        "Trips are thinned to one fix in two minutes; if they are too sparse for that, every other "
        "fix is hidden. Straight lines join the fixes that are left. The plain match follows "
        "roads, but has learnt nothing from other trips.",
    )

    def exclusions(self, data: Dataset) -> Exclusions:
        return {
            "fewer than three fixes": data.trips.fix_counts < 3,
            "no times": ~(data.trips.duration_s > 0),
            "no route": data.matched.routes.length_m == 0,
        }

    def ask(self, data: Dataset, options: RecoveryOptions) -> QuestionSet[RecoveryQuestions]:
        exclusions = {"no fixes": data.trips.fix_counts == 0, "no times": ~data.trips.timed}
        table, rows = statuses(data, exclusions)
        shown = data.take(rows)
        instants, _ = _wanted_instants(shown.trips, options.every_s)
        return QuestionSet(table, RecoveryQuestions(shown, instants))

    def protocol(
        self, data: Dataset, seed: int, name: str | None = None
    ) -> Protocol[RecoveryQuestions, HiddenFixes]:
        name = name or self.protocol_names[0]
        interval_s, sparsest_s = _PROTOCOLS[name]
        dense = mean_interval_s(data.trips) <= sparsest_s
        by_time = dense.mean() >= _LEAST_DENSE_SHARE
        usable = np.flatnonzero(dense | ~by_time)
        rows = random_rows(usable, _MOST_SCORED_TRIPS, np.random.default_rng(seed))
        whole = data.take(rows)
        trips = whole.trips
        kept = one_fix_in(trips, interval_s) if by_time else every_other_fix(trips)
        if kept.all():
            kept = every_other_fix(trips)
        shown = whole.with_trips(thinned(trips, kept))
        ids = np.append(data.city.network.segment_id, -1)[whole.matched.fix_segments]
        answers = HiddenFixes(trips.lon[~kept], trips.lat[~kept], ids[~kept])
        return Protocol(name, RecoveryQuestions(shown, hidden_instants(trips, kept)), answers, rows)

    def errors(
        self, protocol: Protocol[RecoveryQuestions, HiddenFixes], predictions: pl.DataFrame
    ) -> pl.DataFrame:
        """Sums for each trip, so that intervals resample trips: a trip's fixes err together."""
        true, instants = protocol.answers, protocol.questions.instants
        counts, gaps = np.diff(instants.offsets), _all_gaps(protocol.questions.shown.trips)
        lon, lat = (_items(predictions, axis, counts, np.nan) for axis in ("lon", "lat"))
        error_m = distance_m(true.lon, true.lat, lon, lat)
        # No answer is as bad as the farther end of the gap.
        gap, _ = gaps.find(instants)
        ends = (
            (gaps.trips.lon[end], gaps.trips.lat[end]) for end in (gaps.start[gap], gaps.end[gap])
        )
        farther_m = np.maximum(*(distance_m(true.lon, true.lat, *end) for end in ends))
        on_road = true.segment_id >= 0
        right = on_road & (_items(predictions, "segment_id", counts, -1) == true.segment_id)
        sums = {
            "hidden": np.ones(len(gap)),
            "total_error_m": np.where(np.isnan(error_m), farther_m, error_m),
            "on_road": on_road,
            "right_segment": right,
            "_gap_s": gaps.seconds[gap],
        }
        frame = pl.DataFrame(
            {name: ragged.sums(one, instants.offsets) for name, one in sums.items()}
        )
        return frame.cast(dict.fromkeys(("hidden", "on_road", "right_segment"), pl.Int64))

    def metrics(self, errors: pl.DataFrame) -> dict[str, float]:
        total = {column.name: float(column.sum()) for column in errors}
        hidden, on_road = total["hidden"] or np.nan, total["on_road"] or np.nan
        return {
            "mean_error_m": total["total_error_m"] / hidden,
            "right_segment_pct": 100 * total["right_segment"] / on_road,
            "mean_gap_s": total["_gap_s"] / hidden,
        }

    def baselines(
        self, training: TrainingData[RecoveryQuestions, HiddenFixes]
    ) -> dict[str, Callable[[RecoveryQuestions], pl.DataFrame]]:
        return {"straight lines": _straight_lines, "plain match": plain_match}

    def present(self, table: pl.DataFrame, options: RecoveryOptions, data: Dataset) -> pl.DataFrame:
        """A row for each position, and one for each trip that has none."""
        answered = (table["status"] == OK).to_numpy()
        trips = data.trips.take(np.flatnonzero(answered))
        instants, observed = _wanted_instants(trips, options.every_s)
        source = pl.Series(np.cumsum(answered) - 1).set(pl.Series(~answered), None)
        top_speed_mps = COSTS[data.city.profile].top_speed_mps
        too_fast = _too_fast(instants, observed, table.filter(answered), top_speed_mps)
        added = {
            "time": as_datetimes(instants.time),
            "observed": pl.Series(observed),
            "_too_fast": pl.Series(too_fast),
        }
        if "confidence" not in table.columns:
            added["confidence"] = pl.repeat(None, len(observed), dtype=pl.Float32, eager=True)
        table = table.with_columns(
            _lists(instants.offsets, values).gather(source).alias(name)
            for name, values in added.items()
        )
        columns = ("time", *_LISTS, "observed")
        off_map = (pl.col("status") == OK) & pl.col("segment_id").is_null()
        status = pl.when("_too_fast").then(pl.lit(TOO_FAST)).when(off_map).then(pl.lit(OFF_MAP))
        rows = table.explode(*columns, "_too_fast", "confidence")
        return rows.select(
            "trip_id", *columns, status.otherwise("status").alias("status"), "confidence"
        )


TASK = Recovery()
