"""From a user's rows to questions of the right form, and from the answers back to rows."""

from dataclasses import replace

import numpy as np
import polars as pl

from waylore._core import ragged
from waylore._core.arrays import Array, Bools, Ints
from waylore.city import City
from waylore.city.routes import Routes, route_wkb
from waylore.tasks.base import OK, QuestionSet, statuses
from waylore.tasks.dataset import Dataset
from waylore.tasks.tracks import track_length_m
from waylore.tasks.travel_time.questions import (
    FORM_NAMES,
    NO_ROUTE,
    OFF_MAP,
    Form,
    Stops,
    TravelTimeQuestions,
    make_questions,
    routing_map,
)
from waylore.trips import Trips
from waylore.trips.clock import as_datetimes
from waylore.trips.model import PLAN_FAULT

TIMES = ("seconds", "seconds_p10", "seconds_p90")
LEG_TIMES = ("leg_s", "leg_p10", "leg_p90")
_DESTINATION = ("destination_lon", "destination_lat")
_DENSE_POINTS, _DENSE_STEP_M = 20, 60.0
"""So many points, typically so close together, are a line whether or not they follow the roads."""
_LINE_POINTS, _LINE_STEP_M, _LINE_STRETCH = 5, 500.0, 1.2
"""Fewer or sparser points are stops, as are those whose route is so much longer than their line."""


def read_journeys(
    data: Dataset, points: str, geometry: bool, finished: bool
) -> QuestionSet[TravelTimeQuestions]:
    """A question for each trip that has an answer. The `_` columns are for `answer_table`."""
    trips, form = data.trips, _forms(data, points, finished)
    stops = _stops(trips, form)
    if (city := routing_map(data.city, stops)) is not data.city:
        data = Dataset(trips, city, data.jobs)
    to_match = np.flatnonzero((form != Form.PAIR) & (form != Form.ROUND))
    known, whole = Routes.empty(len(trips)), np.zeros(len(trips), bool)
    if len(to_match):
        matched, position = data.take(to_match).matched, np.full(len(trips), len(to_match))
        position[to_match], whole[to_match] = np.arange(len(to_match)), matched.whole
        known = Routes.join([matched.routes, Routes.empty(1)]).take(position)
    questions = make_questions(city, trips, form, known, stops)
    if len(stops.lon):  # so that the engine need not snap them again
        questions = replace(questions, places=questions.snapped)
    off_map = ~questions.snapped.on_map if len(stops.lon) else np.empty(0, bool)
    faults = trips.table.get_column(PLAN_FAULT) if PLAN_FAULT in trips.table else None
    exclusions = {
        **({} if faults is None else _by_fault(faults)),
        "fewer than two fixes": trips.fix_counts < 2 - (form == Form.UNDER_WAY),
        "no departure time": np.isnan(trips.departure),
        "no destination": (form == Form.UNDER_WAY)
        & (ragged.sums(np.isnan(stops.lon + stops.lat), stops.offsets) > 0),
        OFF_MAP: ragged.sums(off_map, stops.offsets) > 0,
        NO_ROUTE: questions.routes.counts == 0,
        # The time for a part of a trip would pass for the time of all of it.
        "not wholly matched": questions.has_route & ~whole,
    }
    table, rows = statuses(data, exclusions)
    wait_s, leg_offsets = stops.wait_s[stops.leg_starts], ragged.offsets_from(stops.leg_counts)
    facts = [
        *route_columns(city, questions.routes, geometry),
        pl.Series("form", FORM_NAMES)[form],
        pl.Series("departure", questions.departure),
        pl.Series("waited_s", ragged.sums(wait_s, leg_offsets)),
        as_lists(wait_s, leg_offsets).alias("wait_s"),
    ]
    table = table.hstack([one.alias(f"_{one.name}") for one in facts])
    return QuestionSet(table, replace(questions.take(rows), wants_geometry=geometry))


def _by_fault(faults: pl.Series) -> dict[str, Bools]:
    return {one: faults.eq_missing(one).to_numpy() for one in faults.drop_nulls().unique()}


def _forms(data: Dataset, points: str, finished: bool) -> Ints:
    trips = data.trips
    form = np.where(trips.fix_counts > 2, Form.ROUND, Form.PAIR)
    planned = np.flatnonzero(~trips.timed & (trips.fix_counts > 2))
    if points != "stops" and len(planned):
        is_line = (
            np.ones(len(planned), bool) if points == "line" else _are_lines(data.take(planned))
        )
        form[planned[is_line]] = Form.LINE
    form[trips.timed] = Form.DRIVEN
    if not finished and set(_DESTINATION) <= set(trips.table.columns):
        form[trips.timed] = Form.UNDER_WAY
    return form


def _are_lines(plans: Dataset) -> Bools:
    """Points are a line if they are dense, or close enough together and trace the roads."""
    trips, owner = plans.trips, ragged.owners(plans.trips.offsets)
    step_m = trips.step_m()
    step_m[trips.offsets[:-1]] = np.inf

    def mostly_within(most_m: float) -> Bools:
        return np.asarray(2 * np.bincount(owner, step_m <= most_m) >= trips.fix_counts - 1)

    no_waits = np.bincount(owner, _waits(trips) > 0) == 0
    is_line = no_waits & (trips.fix_counts >= _DENSE_POINTS) & mostly_within(_DENSE_STEP_M)
    maybe = no_waits & ~is_line & (trips.fix_counts >= _LINE_POINTS) & mostly_within(_LINE_STEP_M)
    if maybe.any():
        matched = plans.take(np.flatnonzero(maybe)).matched
        none_skipped = ragged.sums(matched.fix_rows < 0, matched.trips.offsets) == 0
        traced = matched.routes.length_m <= _LINE_STRETCH * track_length_m(matched.trips)
        is_line[maybe] = matched.whole & none_skipped & traced
    return np.asarray(is_line)


def _waits(trips: Trips) -> Array:
    """The wait at each point. One at a plan's first or last point is no part of the journey."""
    wait_s = np.nan_to_num(trips.fix_values.get("wait_s", np.zeros(len(trips.lon))))
    some = trips.fix_counts > 0
    wait_s[trips.offsets[:-1][some]] = wait_s[trips.offsets[1:][some] - 1] = 0
    return wait_s


def _stops(trips: Trips, form: Ints) -> Stops:
    """A plan's points; or for a trip under way, its last fix and its destination."""
    under_way = form == Form.UNDER_WAY
    counts = np.where(form <= Form.LINE, 0, np.where(under_way, 2, trips.fix_counts))
    offsets, fixes = ragged.spans(
        np.where(under_way, trips.offsets[1:] - 1, trips.offsets[:-1]), counts
    )
    if not len(fixes):
        return Stops.none(len(trips))
    ends = offsets[1:][under_way] - 1
    fixes[ends] = fixes[ends - 1]
    stops = Stops(offsets, trips.lon[fixes], trips.lat[fixes], _waits(trips)[fixes])
    if under_way.any():
        stops.lon[ends], stops.lat[ends] = trips.table[_DESTINATION].to_numpy()[under_way].T
    return stops


def route_columns(city: City, routes: Routes, geometry: bool) -> list[pl.Series]:
    """`distance_m`, `leg_m` and, if wanted, `geometry`, for routes with a part for each leg."""
    part_offsets = np.append(np.flatnonzero(routes.part_starts), len(routes.segment))
    leg_m = as_lists(ragged.sums(routes.metres, part_offsets), ragged.offsets_from(routes.parts))
    lengths = [pl.Series("distance_m", routes.length_m), leg_m.alias("leg_m")]
    return [*lengths, route_wkb(city, routes)] if geometry else lengths


def as_lists(values: Array, offsets: Ints) -> pl.Series:
    """A ragged array as a column of lists."""
    import pyarrow as pa

    # From buffers, since pyarrow would import pandas to look at an array.
    starts, items = map(pa.py_buffer, (offsets.astype(np.int64), values.astype(float)))
    flat = pa.Array.from_buffers(pa.float64(), len(values), [None, items])
    kind, rows = pa.large_list(flat.type), len(offsets) - 1
    return pl.Series(pa.Array.from_buffers(kind, rows, [None, starts], children=[flat]))


def answer_table(
    table: pl.DataFrame, own: pl.DataFrame, legs: bool, geometry: bool
) -> pl.DataFrame:
    """The answers with waits, arrivals and the user's `own` columns, for each journey or leg."""
    # Whole columns are moved by hand, since each query to polars costs as much as a route.
    columns = table.to_dict()
    answered = columns["status"] == OK
    if (negative := answered & (columns["seconds"].cast(pl.Float64) < 0)).any():
        columns["status"] = columns["status"].clone().scatter(negative.arg_true(), "no answer")
        answered = columns["status"] == OK
    for name in ("distance_m", "leg_m", "geometry"):  # at free flow, if the engine gives none
        if name not in columns and f"_{name}" in columns:
            columns[name] = pl.select(pl.when(answered).then(columns[f"_{name}"])).to_series()
    columns["form"], times = columns["_form"], [name for name in TIMES if name in columns]
    if legs:
        columns = _by_leg(pl.DataFrame(columns).with_row_index("_row"), times).to_dict()
        own = own[columns["_row"]]
    else:
        columns |= {name: columns[name].cast(pl.Float64) + columns["_waited_s"] for name in times}
        columns["_after_s"] = columns["seconds"]
    columns["arrival"] = as_datetimes((columns["_departure"] + columns["_after_s"]).to_numpy())
    first = ["trip_id", *["leg"] * legs, *times, "distance_m", "arrival", "form"]
    rest = [name for name in columns if not name.startswith(("_", "leg_"))]
    names = [name for name in dict.fromkeys([*first, *rest]) if name not in ("geometry", "status")]
    taken = (*names, "geometry", "status", "simulated")
    theirs = [
        one.alias(f"{one.name}_input") if one.name in taken else one
        for one in own.get_columns()
        if one.name not in ("trip_id", PLAN_FAULT)
    ]
    ours = [columns[name].alias(name) for name in (*names, *["geometry"] * geometry, "status")]
    return pl.DataFrame([*ours[: len(names)], *theirs, *ours[len(names) :]])


def _by_leg(table: pl.DataFrame, times: list[str]) -> pl.DataFrame:
    """A row for each leg, or one for a journey with no answer. The legs add up to the journey."""
    if "leg_s" not in table:  # an engine that times whole journeys: share the time out by length
        table = table.with_columns(leg_s=pl.col("leg_m") + 1e-3)
    ranges = {name: name.replace("seconds", "leg") for name in times[1:]}
    table = table.with_columns(
        (pl.col("leg_s") * (pl.col(name) / pl.col("seconds")).fill_nan(1)).alias(leg)
        for name, leg in ranges.items()
        if leg not in table
    )
    scale, is_leg = pl.col("seconds") / pl.col("leg_s").list.sum(), pl.col("leg_m").is_not_null()
    lists = ["leg_s", "leg_m", *ranges.values()]
    table = table.with_columns(_scale=scale.fill_nan(1)).explode(lists)
    number = pl.int_range(pl.len()).over("_row")
    table = table.with_columns(
        *(
            pl.col(leg).mul(pl.col("_scale")).alias(name)
            for name, leg in ({"seconds": "leg_s"} | ranges).items()
        ),
        leg=pl.when(is_leg).then(number + 1),
        distance_m="leg_m",
        _number=number,
    )
    wait_s = pl.col("_wait_s").list.get(pl.col("_number"), null_on_oob=True).fill_null(0)
    table = table.with_columns(_after_s=(pl.col("seconds") + wait_s).cum_sum().over("_row"))
    if "geometry" not in table:
        return table
    import shapely

    first_rows = table.filter(_number=0)["geometry"].to_numpy()
    journeys = shapely.from_wkb(first_rows)[table["_row"].to_numpy()]
    lines = shapely.to_wkb(shapely.get_geometry(journeys, table["_number"].to_numpy()))
    return table.with_columns(geometry=pl.Series(lines.tolist(), dtype=pl.Binary))
