"""Travel-time matrices and isochrones."""

from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from waylore._core.arrays import Floats, Ints
from waylore._core.geometry import Box
from waylore._core.options import check_count, listed
from waylore._core.threads import limit_jobs
from waylore._io.files import PathLike
from waylore.city import City, read_city
from waylore.engines.common.journeys import MatrixModel
from waylore.engines.registry import AUTO, engine_for
from waylore.errors import InputError, ModelError
from waylore.model.coverage import OUT_OF_AREA, Coverage
from waylore.model.files import read_pipeline, unfitted_pipeline
from waylore.model.model import Model
from waylore.routing.isochrones import isochrones as reachable_areas
from waylore.routing.snapping import snap
from waylore.tasks import OK
from waylore.tasks.travel_time import TASK
from waylore.tasks.travel_time.questions import RoadPoints, map_within
from waylore.trips import Trips, read_trips
from waylore.trips.clock import LocalTime, local_time, utc_offsets_s
from waylore.trips.options import POINTS

MOST_CELLS = 25_000_000
MARGIN_M = 20_000.0
"""Points with no road this near are on another map."""
_MOST_MINUTES = 600
_STATUSES = pl.Enum([OK, "a stop is off the map", "no route", OUT_OF_AREA])


class _Points(NamedTuple):
    ids: pl.Series
    lon: Floats
    lat: Floats


class _Setting(NamedTuple):
    """A model that can time many pairs, and its map."""

    model: MatrixModel
    coverage: Coverage | None
    city: City


def matrix(
    points: object,
    city: City | PathLike | None = None,
    *,
    to: object = None,
    model: Model | PathLike | None = None,
    departure: str | datetime = "now",
    jobs: int | None = None,
) -> pl.DataFrame:
    """The time and distance from each point to each other, or to each of `to`.

    Points are a file or frame with a row for each, or (longitude, latitude) pairs. Without a
    `model`, the times come from physical priors.
    """
    check_count("jobs", jobs, 1)
    origins = _read_points(points)
    destinations = origins if to is None else _read_points(to)
    shape = len(origins.ids), len(destinations.ids)
    if shape[0] * shape[1] > MOST_CELLS:
        raise InputError(
            f"{shape[0]:,} by {shape[1]:,} points are over {MOST_CELLS:,} pairs. Give fewer "
            "origins at a time, with all the destinations in `to=`."
        )
    clocks = list(_clocks(origins, departure))
    timer, coverage, city = _setting(model, city, origins, destinations)
    seconds, metres = np.empty((2, *shape), np.float32)
    with limit_jobs(jobs):

        def fill(city: City) -> float:
            """Returns the longest time."""
            starts = RoadPoints(origins.lon, origins.lat, snap(city, origins[1:]))
            ends = (
                starts
                if to is None
                else RoadPoints(*destinations[1:], snap(city, destinations[1:]))
            )
            on_map[:] = starts.places.on_map[:, None] & ends.places.on_map
            for rows, clock in clocks:
                seconds[rows], metres[rows] = timer.matrix(city, starts.take(rows), ends, clock)
            return float(seconds.max(initial=0, where=on_map))

        on_map = np.empty(shape, bool)
        map_within(city, _box(origins, destinations), fill, always=True)
    status = np.where(on_map, 2 * ~np.isfinite(seconds), 1).astype(np.uint8)
    if coverage is not None:
        status[~(coverage.holds(*origins[1:])[:, None] | coverage.holds(*destinations[1:]))] = 3
    seconds[metres == 0] = 0
    seconds[status > 0] = metres[status > 0] = np.nan
    rows, columns = np.divmod(np.arange(status.size, dtype=np.uint32), np.uint32(max(shape[1], 1)))
    table = {
        "origin_id": origins.ids.gather(rows),
        "destination_id": destinations.ids.gather(columns),
        "seconds": seconds.ravel(),
        "distance_m": metres.ravel(),
        "status": _STATUSES.categories.cast(_STATUSES).gather(status.ravel()),
    }
    return pl.DataFrame(table, nan_to_null=True)


def isochrones(
    points: object,
    city: City | PathLike | None = None,
    *,
    minutes: float | Sequence[float] = (5, 10, 15),
    model: Model | PathLike | None = None,
    departure: str | datetime = "now",
) -> pl.DataFrame:
    """For each point and each of `minutes`, the area that can be reached from it in that time."""
    limits = listed(minutes)
    if not limits or not all(
        isinstance(one, Real) and 0 < float(one) <= _MOST_MINUTES for one in limits
    ):
        raise InputError(
            f"`minutes=` takes numbers above 0 and up to {_MOST_MINUTES}, not {minutes!r}."
        )
    origins, limits_s = _read_points(points), 60 * np.unique(np.array(limits, float))
    clocks = {row: clock for rows, clock in _clocks(origins, departure) for row in rows.tolist()}
    timer, coverage, city = _setting(model, city, origins)
    city = map_within(city, _box(origins), lambda _: 2 * limits_s[-1])
    starts, found = RoadPoints(origins.lon, origins.lat, snap(city, origins[1:])), []
    for row in range(len(origins.ids)):
        start, status = starts.take(np.array([row])), OK
        if not start.places.on_map[0]:
            status = "a stop is off the map"
        elif coverage is not None and not coverage.holds(start.lon, start.lat)[0]:
            status = OUT_OF_AREA
        shapes: list[Any] = [(None, None)] * len(limits_s)
        if status == OK:
            router, router_limits_s = timer.reach(city, start, clocks[row], limits_s)
            areas = reachable_areas(router, start.places, router_limits_s)
            shapes = [(area.road_m, area.geometry.wkb) for area in areas]
        found += [
            (limit_s / 60, *shape, status) for limit_s, shape in zip(limits_s, shapes, strict=True)
        ]
    schema = {
        "minutes": pl.Float64,
        "road_m": pl.Float64,
        "geometry": pl.Binary,
        "status": pl.String,
    }
    ids = origins.ids.gather(np.arange(len(origins.ids)).repeat(len(limits_s)))
    return pl.DataFrame(found, schema, orient="row").insert_column(0, ids.rename("origin_id"))


def _setting(
    model: Model | PathLike | None, city: City | PathLike | None, *points: _Points
) -> _Setting:
    if model is None:
        pipeline = unfitted_pipeline(TASK, engine_for(TASK, AUTO))
    else:
        pipeline = model.pipeline if isinstance(model, Model) else read_pipeline(model)
    able = (one.estimator for one in pipeline.members if isinstance(one.estimator, MatrixModel))
    if (timer := next(able, None)) is None:
        raise ModelError(
            f"This needs a {TASK.name} model by the classic engine, or a blend with it; not "
            f"one for {pipeline.task.name} by {pipeline.name}."
        )
    coverage, city = pipeline.coverage, getattr(model, "city", None) if city is None else city
    if city is None:
        raise InputError("This needs a map: pass `city=`.")
    if not isinstance(city, City):
        city = read_city(
            city,
            around=_box(*points).grown(MARGIN_M),
            profile=coverage.profile if coverage else "car",
        )
    if coverage is not None:
        coverage.check_profile(city)
    return _Setting(timer, coverage, city)


def _box(*points: _Points) -> Box:
    lon, lat = (np.concatenate([one[axis] for one in points]) for axis in (1, 2))
    return Box.of(lon[np.isfinite(lon)], lat[np.isfinite(lon)])


def _read_points(source: object) -> _Points:
    """Points without ids are numbered from 0."""
    if isinstance(source, tuple) and all(isinstance(one, Real) for one in source):
        source = [source]
    if isinstance(source, np.ndarray) or (
        isinstance(source, list) and source and isinstance(source[0], list | tuple)
    ):
        places = np.asarray(source, float)
        if (
            places.ndim != 2
            or places.shape[1] != 2
            or not len(places)
            or not (np.abs(places) <= [180, 90]).all()
        ):
            raise InputError("Points are pairs of longitude and latitude, in degrees.")
        return _Points(pl.Series(np.arange(len(places))), *places.T.copy())
    trips = source if isinstance(source, Trips) else read_trips(source, columns=POINTS, cut=False)
    if trips.fix_counts.max() <= 1:
        return _Points(trips.ids, trips.at_start(trips.lon), trips.at_start(trips.lat))
    if len(trips) > 1:
        twice = trips.ids[int(trips.fix_counts.argmax())]
        raise InputError(f"Each point needs an id of its own, and {twice!r} has several rows.")
    if trips.reading.dropped:
        raise InputError(
            f"Some rows cannot be used ({', '.join(trips.reading.dropped)}), so the points cannot "
            "be numbered. Mend them, or add a column of ids."
        )
    return _Points(pl.Series(np.arange(len(trips.lon))), np.array(trips.lon), np.array(trips.lat))


def _clocks(origins: _Points, departure: object) -> Iterator[tuple[Ints, LocalTime]]:
    """The origins that share each local time. A departure without a zone is local to each."""
    if isinstance(departure, str):
        try:
            text = departure.strip()
            departure = datetime.now(UTC) if text.lower() == "now" else datetime.fromisoformat(text)
        except ValueError:
            pass
    if not isinstance(departure, datetime):
        raise InputError(
            f"`departure=` takes now, or a time such as 2026-03-02T08:30; not {departure!r}."
        )
    wall = np.full(len(origins.ids), departure.replace(tzinfo=departure.tzinfo or UTC).timestamp())
    if departure.tzinfo is not None:
        wall += np.nan_to_num(utc_offsets_s(origins.lon, origins.lat, wall))
    for one in np.unique(wall):
        yield np.flatnonzero(wall == one), local_time(np.array([one]), "UTC")
