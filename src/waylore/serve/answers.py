"""The answers of `/v1`: from a request to the library's frames, and from those to JSON."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import UTC, datetime
from typing import Any
from urllib.parse import parse_qsl

import orjson
import polars as pl
import shapely
from pydantic import ValidationError

from waylore.errors import WayloreError
from waylore.serve.catalog import Snapshot
from waylore.serve.replies import JsonReply, RefusalError
from waylore.serve.schemas import MOST_HOURS, IsochroneQuery, Trip, TripPoint, request_model
from waylore.trips import Trips, read_trips
from waylore.trips.plain import plain_trip
from waylore.trips.readers.columns import is_plain_id, read_ids

_MOST_FAULTS = 3
_EXTRA_VALUES = [name for name in TripPoint.model_fields if name not in ("lon", "lat", "time")]


def predict(snapshot: Snapshot, task: str, body: bytes) -> JsonReply:
    """The rows that `Model.predict` gives."""
    served = snapshot.models[task]
    with _as_refusal():
        request = request_model(task, served.model.task.options).model_validate_json(body)
        given = {name: getattr(request, name) for name in request.model_fields_set}
        options: dict[str, Any] = {
            name: _read(value) if _holds_trips(value) else value
            for name, value in given.items()
            if value is not None
        }
        table = snapshot.planner.predict(served.model, options.pop("trips"), **options)
    return JsonReply({"model": served.version, "answers": _rows(table)})


def isochrones(snapshot: Snapshot, query: str) -> JsonReply:
    """A GeoJSON feature for each time limit."""
    pairs = parse_qsl(query, keep_blank_values=True)
    if len(dict(pairs)) < len(pairs):
        raise RefusalError(400, "InvalidQuery", "Give each parameter once, as in minutes=5,10.")
    with _as_refusal():
        asked = IsochroneQuery.model_validate(dict(pairs))
        status, areas = snapshot.planner.isochrones(
            (asked.lon, asked.lat), asked.minutes, asked.departure
        )
    features = [
        {
            "type": "Feature",
            "properties": {"minutes": area.limit_s / 60, "road_m": float(area.road_m)},
            "geometry": orjson.Fragment(shapely.to_geojson(shapely.orient_polygons(area.geometry))),
        }
        for area in areas
    ]
    return JsonReply({"type": "FeatureCollection", "status": status, "features": features})


@contextmanager
def _as_refusal() -> Iterator[None]:
    try:
        yield
    except ValidationError as error:
        faults = error.errors(include_input=False, include_url=False, include_context=False)
        message = " ".join(
            f"{'.'.join(map(str, fault['loc']))[:100] or 'The body'}: "
            f"{fault['msg'].removeprefix('Value error, ')}."
            for fault in faults[:_MOST_FAULTS]
        )
        raise RefusalError(400, "InvalidValue", message) from None
    except WayloreError as error:
        raise RefusalError(400, "InvalidValue", re.sub("`(\\w+)=`", r"\1", str(error))) from None


def _holds_trips(value: object) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], Trip)


def _read(trips: Sequence[Trip]) -> Trips:
    """The id's column is named, or the reader might take 0 for a placeholder and drop that trip."""
    frame = _frame(trips)
    return plain_trip(frame) or read_trips(frame, columns={"trip_id": "trip_id"})


def _frame(trips: Sequence[Trip]) -> pl.DataFrame:
    """The table that a file of these trips would hold, so that both give the same answers."""
    points = [point for trip in trips for point in trip.points]

    def each_point(values: list[Any]) -> list[Any]:
        return [value for value, trip in zip(values, trips, strict=True) for _ in trip.points]

    for trip in trips:
        _check_id(trip.trip_id)
    columns = [
        _names("trip_id", each_point([trip.trip_id for trip in trips])),
        pl.Series("lon", [point.lon for point in points]),
        pl.Series("lat", [point.lat for point in points]),
    ]
    if points[0].time is None:
        now = datetime.now(UTC)
        columns.append(_times("departure", each_point([trip.departure or now for trip in trips])))
    else:
        _check_duration(trips)
        columns.append(_times("time", [point.time for point in points if point.time]))
    if any(trip.driver is not None for trip in trips):
        columns.append(_names("driver", each_point([trip.driver for trip in trips])))
    for axis in ("lon", "lat") if trips[0].destination else ():
        ends = [getattr(trip.destination, axis) for trip in trips]
        columns.append(pl.Series(f"destination_{axis}", each_point(ends)))
    for name in _EXTRA_VALUES:
        values = [getattr(point, name) for point in points]
        if values.count(None) < len(values):
            columns.append(pl.Series(name, values, pl.Float64))
    return pl.DataFrame(columns)


def _check_id(name: str | int | None) -> None:
    """The reader strips ids and takes some for missing, which would join two trips or drop one."""
    if not isinstance(name, str) or is_plain_id(name):
        return
    if read_ids(pl.Series("trip_id", [name]), "the request")[0] != name:
        message = f"The trip_id {name!r} stands for a missing value, or has spaces at an end."
        raise RefusalError(400, "InvalidValue", message)


def _names(column: str, values: list[str | int | None]) -> pl.Series:
    if not any(isinstance(value, str) for value in values):
        return pl.Series(column, values, pl.Int64)
    return pl.Series(column, [None if value is None else str(value) for value in values])


def _times(column: str, values: list[datetime]) -> pl.Series:
    """Times with and without a zone can share a column only as text."""
    zoned = [value.astimezone(UTC) for value in values if value.tzinfo]
    if 0 < len(zoned) < len(values):
        return pl.Series(column, [value.isoformat(timespec="microseconds") for value in values])
    return pl.Series(column, zoned or values)


def _check_duration(trips: Sequence[Trip]) -> None:
    hours = 0.0
    for trip in trips:
        times = [one.replace(tzinfo=one.tzinfo or UTC) for p in trip.points if (one := p.time)]
        hours += (max(times) - min(times)).total_seconds() / 3600
    if hours > MOST_HOURS:
        message = f"The trips last {hours:,.0f} hours in all, and the limit is {MOST_HOURS}."
        raise RefusalError(400, "TooBig", message)


def _rows(table: pl.DataFrame) -> object:
    """Shapes become GeoJSON, and segment ids text, since JavaScript rounds such large numbers."""
    ids = [one.cast(pl.String) for one in table if "segment_id" in one.name]
    table = table.with_columns(ids) if ids else table
    shapes = [name for name, kind in table.schema.items() if kind == pl.Binary]
    if not shapes:
        return orjson.Fragment(table.write_json())
    rows = orjson.loads(table.with_columns(**dict.fromkeys(shapes)).write_json())
    for name in shapes:
        texts = shapely.to_geojson(shapely.from_wkb(table[name].to_numpy()))
        for row, text in zip(rows, texts, strict=True):
            row[name] = text and orjson.Fragment(text)
    return rows
