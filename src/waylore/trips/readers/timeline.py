"""Google's location history: Takeout's Records and monthly files, and the phones' Timeline exports.

Visits are Google's inferences and not fixes. The two ends of an activity are fixes only where the
export has no path for it.
"""

from collections.abc import Iterable, Iterator
from datetime import datetime
from itertools import chain
from typing import Any

import numpy as np
import polars as pl

from waylore.errors import InputError
from waylore.trips.readers.frames import NoPositionsError

_Record = dict[str, Any]
_Fix = tuple[float, float, float, float | None, float | None]
_NAMES = dict.fromkeys(("lat", "lon", "time", "accuracy_m", "speed_mps"), pl.Float64)
_SECTIONS = {"semanticSegments", "rawSignals", "timelineObjects", "timelineEdits"}
_SEGMENTS = {"timelinePath", "visit", "activity", "timelineMemory"}
_RECORD_COLUMNS = {
    "latitudeE7": "lat",
    "longitudeE7": "lon",
    "accuracy": "accuracy_m",
    "velocity": "speed_mps",
    "heading": "heading_deg",
}
_ROUNDING_S = 60
"""The times of a path are rounded to the minute."""


def google_fixes(
    first: list[_Record], rest: Iterable[list[_Record]], file: str
) -> Iterable[pl.DataFrame] | None:
    """The fixes in batches of records, or None if the first batch is not Google's."""
    if any("latitudeE7" in r and r.keys() & {"timestamp", "timestampMs"} for r in first[:100]):
        if not any(key.lower().endswith("id") for key in first[0]):  # someone's own table has ids
            return map(_records, chain([first], rest))
        return None
    export = first[0]
    if export.keys() >= {"startTime", "endTime"} and export.keys() & _SEGMENTS:  # an iPhone's
        export = {"semanticSegments": [*first, *chain.from_iterable(rest)]}
    elif not export.keys() & _SECTIONS:
        return None
    try:
        fixes = _merged(*_fixes_of(export))
    except (KeyError, TypeError, AttributeError, ValueError) as error:
        raise InputError(
            f"{file} is not a Timeline export as Waylore knows it: {error!r}."
        ) from error
    if not len(fixes):
        raise NoPositionsError(f"{file} is a Timeline export without paths or positions.")
    return [fixes.with_columns((pl.col("time") * 1000).round().cast(pl.Datetime("ms", "UTC")))]


def _records(records: list[_Record]) -> pl.DataFrame:
    numbers = pl.DataFrame(
        pl.Series(name, [record.get(key) for record in records], pl.Float64, strict=False)
        for key, name in _RECORD_COLUMNS.items()
    )
    times = [record.get("timestamp") or record.get("timestampMs") for record in records]
    cells = pl.Series(times, dtype=pl.String, strict=False)
    instants = cells.str.to_datetime("%Y-%m-%dT%H:%M:%S%.f%#z", time_unit="ms", strict=False)
    counted = cells.cast(pl.Int64, strict=False).cast(pl.Datetime("ms", "UTC"))
    tags = pl.Series([record.get("deviceTag") for record in records], dtype=pl.String, strict=False)
    # Some exports have negative coordinates as unsigned 32-bit numbers.
    axes = pl.col("lat", "lon")
    return numbers.with_columns(
        (axes - (axes > 1.8e9) * 2.0**32) / 1e7,
        time=instants.fill_null(counted),
        vehicle=tags,
    )


def _fixes_of(export: _Record) -> tuple[list[_Fix], list[_Fix], list[_Fix]]:
    """Measured positions, the points of paths, and the start and end of each activity."""
    measured: list[_Fix] = []
    paths: list[_Fix] = []
    ends: list[_Fix] = []
    edits = (e.get("rawSignal", {}).get("signal", {}) for e in export.get("timelineEdits", ()))
    for signal in chain(export.get("rawSignals", ()), edits):
        if position := signal.get("position"):
            accuracy_m = position.get("accuracyMeters", position.get("accuracyMm", 0) / 1000)
            sensors = accuracy_m, position.get("speedMetersPerSecond")
            place = position.get("LatLng") or position.get("point") or position["latLng"]
            measured.append((*_place(place), _time(position), *sensors))
    for segment in export.get("semanticSegments", ()):
        paths += _path(segment)
        if {"start", "end"} <= (activity := segment.get("activity", {})).keys():
            for end in ("start", "end"):
                ends.append((*_place(activity[end]), _seconds(segment[f"{end}Time"]), None, None))
    for entry in export.get("timelineObjects", ()):
        activity = entry.get("activitySegment", {})
        for point in activity.get("simplifiedRawPath", {}).get("points", ()):
            measured.append((*_place(point), _time(point), point.get("accuracyMeters"), None))
        for end in ("start", "end"):
            if "latitudeE7" in (place := activity.get(f"{end}Location", {})):
                time = _time(activity["duration"], f"{end}Timestamp")
                measured.append((*_place(place), time, None, None))
    return measured, paths, ends


def _path(segment: _Record) -> Iterator[_Fix]:
    for point in segment.get("timelinePath", ()):
        if "time" in point:
            time = _seconds(point["time"])
        else:
            minutes = float(point["durationMinutesOffsetFromStartTime"])
            time = _seconds(segment["startTime"]) + 60 * minutes
        yield *_place(point["point"]), time, None, None


def _merged(measured: list[_Fix], paths: list[_Fix], ends: list[_Fix]) -> pl.DataFrame:
    """A path repeats the measured positions, with rounded times, and activities repeat both."""
    fixes, path, end = (pl.DataFrame(f, _NAMES, orient="row") for f in (measured, paths, ends))

    def has_none(starts_s: pl.Series, ends_s: pl.Series) -> pl.Series:
        known = np.sort(fixes["time"].to_numpy())
        before = np.searchsorted(known, starts_s.to_numpy() - _ROUNDING_S, side="right")
        return pl.Series(before == np.searchsorted(known, ends_s.to_numpy() + _ROUNDING_S))

    fixes = pl.concat([fixes, path.filter(has_none(path["time"], path["time"]))])
    pathless = has_none(end["time"][::2], end["time"][1::2]).to_numpy().repeat(2)
    return pl.concat([fixes, end.filter(pathless)])


def _place(place: str | _Record) -> tuple[float, float]:
    """Latitude and longitude from "47.26°, 11.38°", "geo:47.26,11.38" or numbers times 10^7."""
    if isinstance(place, str):
        lat, lon = place.removeprefix("geo:").replace("°", "").split(",")
        return float(lat), float(lon)
    if "latLng" in place:
        return _place(place["latLng"])
    keys = ("latE7", "lngE7") if "latE7" in place else ("latitudeE7", "longitudeE7")
    north, east = (place[key] - (place[key] > 1.8e9) * 2**32 for key in keys)
    return north / 1e7, east / 1e7


def _time(record: _Record, key: str = "timestamp") -> float:
    return _seconds(record[key]) if key in record else float(record[f"{key}Ms"]) / 1000


def _seconds(text: str) -> float:
    if (instant := datetime.fromisoformat(text)).tzinfo is None:
        raise ValueError(f"{text} has no offset from UTC")
    return instant.timestamp()
