"""Travel-time matrices and isochrones."""

from collections.abc import Sequence
from datetime import datetime
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from waylore._core.arrays import Floats
from waylore._core.geometry import Box
from waylore._core.options import check_count, listed
from waylore._core.threads import limit_jobs
from waylore._io.files import PathLike
from waylore.city import City, read_city
from waylore.engines.registry import AUTO, engine_for
from waylore.errors import InputError
from waylore.model.files import read_pipeline, unfitted_pipeline
from waylore.model.matrices import TABLE_STATUSES, PairTimes, TravelTable
from waylore.model.model import Model
from waylore.tasks.travel_time import TASK
from waylore.tasks.travel_time.questions import NO_ROUTE, RoadPoints, map_within
from waylore.trips import Trips, read_trips
from waylore.trips.clock import departures_s
from waylore.trips.options import POINTS

MOST_CELLS = 25_000_000
MARGIN_M = 20_000.0
"""Points with no road this near are on another map."""
_MOST_MINUTES = 600
_MOST_DEGREES = np.array([180.0, 90.0])
_STATUSES = pl.Enum(TABLE_STATUSES)


class _Points(NamedTuple):
    ids: pl.Series
    lon: Floats
    lat: Floats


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
    check_table_size(*shape)
    departure_s = departures_s(departure, *origins[1:])
    times, city = _setting(model, city, origins, destinations)
    found: list[TravelTable] = []

    def fill(city: City) -> float:
        """Returns the longest time."""
        found.clear()
        starts = RoadPoints.of(city, *origins[1:])
        ends = starts if to is None else RoadPoints.of(city, *destinations[1:])
        found.append(table := times.table(city, starts, ends, departure_s))
        if (table.status == TABLE_STATUSES.index(NO_ROUTE)).any():
            return np.inf
        return float(np.fmax.reduce(table.seconds, axis=None, initial=0))

    with limit_jobs(jobs):
        map_within(city, _box(origins, destinations), fill, always=True)
    seconds, metres, status, *_ = found[0]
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
    limits_s, origins = as_limits_s(minutes), _read_points(points)
    departure_s = departures_s(departure, *origins[1:])
    times, city = _setting(model, city, origins)
    city = map_within(city, _box(origins), lambda _: 2 * limits_s[-1])
    starts, found = RoadPoints.of(city, *origins[1:]), []
    for row in np.arange(len(origins.ids))[:, None]:
        status, areas = times.isochrones(city, starts.take(row), departure_s[row], limits_s)
        shapes: list[Any] = [(area.road_m, area.geometry.wkb) for area in areas]
        found += [
            (limit_s / 60, *shape, status)
            for limit_s, shape in zip(
                limits_s, shapes or [(None, None)] * len(limits_s), strict=True
            )
        ]
    schema = {
        "minutes": pl.Float64,
        "road_m": pl.Float64,
        "geometry": pl.Binary,
        "status": pl.String,
    }
    ids = origins.ids.gather(np.arange(len(origins.ids)).repeat(len(limits_s)))
    return pl.DataFrame(found, schema, orient="row").insert_column(0, ids.rename("origin_id"))


def check_table_size(origins: int, destinations: int) -> None:
    """Refuse a table that is too large."""
    if origins * destinations > MOST_CELLS:
        raise InputError(
            f"{origins:,} by {destinations:,} points are over {MOST_CELLS:,} pairs. Give fewer "
            "origins at a time, with all the destinations in `to=`."
        )


def as_limits_s(minutes: float | Sequence[float]) -> Floats:
    """The limits of isochrones in seconds, ascending."""
    limits = listed(minutes)
    if not limits or not all(
        isinstance(one, Real) and 0 < float(one) <= _MOST_MINUTES for one in limits
    ):
        raise InputError(
            f"`minutes=` takes numbers above 0 and up to {_MOST_MINUTES}, not {minutes!r}."
        )
    return np.asarray(60 * np.unique(np.array(limits, float)))


def as_lon_lat(points: object) -> tuple[Floats, Floats]:
    """From one or more (longitude, latitude) pairs."""
    try:
        places = np.array(points, float, ndmin=2)
    except (TypeError, ValueError):
        places = np.empty(0)
    has_pairs = places.shape[1:] == (2,)
    if not has_pairs or not 0 < np.count_nonzero(np.abs(places) <= _MOST_DEGREES) == places.size:
        raise InputError("Points are pairs of longitude and latitude, in degrees.")
    return places[:, 0].copy(), places[:, 1].copy()


def as_model(model: Model | PathLike | None) -> Model:
    """A model as it is or from its folder; for None, travel time from physical priors."""
    if model is None:
        return Model(unfitted_pipeline(TASK, engine_for(TASK, AUTO)))
    return model if isinstance(model, Model) else Model(read_pipeline(model))


def _setting(
    given: Model | PathLike | None, city: City | PathLike | None, *points: _Points
) -> tuple[PairTimes, City]:
    model = as_model(given)
    times, coverage = PairTimes.of(model.pipeline), model.pipeline.coverage
    if (city := model.city if city is None else city) is None:
        raise InputError("This needs a map: pass `city=`.")
    if not isinstance(city, City):
        city = read_city(
            city,
            around=_box(*points).grown(MARGIN_M),
            profile=coverage.profile if coverage else "car",
        )
    if coverage is not None:
        coverage.check_profile(city)
    return times, city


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
        lon, lat = as_lon_lat(source)
        return _Points(pl.Series(np.arange(len(lon))), lon, lat)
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
