"""Positions that a row holds in pairs: "lat, lon" in one cell, or an origin and a destination."""

import re
from collections.abc import Sequence

import polars as pl

END_ROLES = ("origin_lon", "origin_lat", "destination_lon", "destination_lat")

_LON, _LAT = "(?:longitude|long|lon|lng)", "(?:latitude|lat)"
_AXES = {
    "lon": f"(?:{_LAT}?{_LON}|{_LON}{_LAT}|x)",
    "lat": f"(?:{_LON}?{_LAT}|{_LAT}{_LON}|y)",
}
_ENDS = {
    "origin": "(?:origin|orig|o|from|start|pickup|source|src)",
    "destination": "(?:destination|dest|dst|d|to|end|dropoff|target)",
}
_BOTH = f"(?:location|position|coordinates|coords|gps)?(?:{_LAT}{_LON}|{_LON}{_LAT})"


def end_roles(names: Sequence[str]) -> dict[str, str]:
    """The columns of a route's origin and destination, if all are there."""
    found = {}
    for role in END_ROLES:
        end, axis = role.split("_")
        if name := _first(names, f"{_ENDS[end]}{_AXES[axis]}|{_AXES[axis]}{_ENDS[end]}"):
            found[role] = name
    return found if len(found) == len(END_ROLES) else {}


def shared_roles(names: Sequence[str]) -> dict[str, str]:
    """The column that holds both coordinates, if its name gives their order."""
    name = _first(names, _BOTH) if len(names) > 1 else None  # alone, "lat lon" is two columns
    return {"lon": name, "lat": name} if name else {}


def half_of(cells: pl.Series, axis: str) -> pl.Series:
    """One coordinate from cells such as "41.15, -8.61" or "(41,15; -8,61)"."""
    place = int((axis == "lat") != bool(re.search(_LAT + _LON, _letters(cells.name))))
    if cells.dtype.is_nested():
        return cells.cast(pl.List(pl.Float64)).list.get(place, null_on_oob=True)
    text = cells.cast(pl.String).str.strip_chars(" ()[]")
    # The first that gives two parts, since a comma may be decimal and a space part of an angle.
    splits = (pl.first().str.split(mark) for mark in (";", ", ", ",", " "))
    halves = (pl.when(s.list.len() == 2).then(s.list.get(place, null_on_oob=True)) for s in splits)
    return text.to_frame().select(pl.coalesce(halves)).to_series()


def _first(names: Sequence[str], pattern: str) -> str | None:
    return next((name for name in names if re.fullmatch(pattern, _letters(name))), None)


def _letters(name: str) -> str:
    return re.sub(r"[\W_]|deg(?:rees)?", "", name.lower())
