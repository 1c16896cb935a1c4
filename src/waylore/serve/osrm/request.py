"""An OSRM request, read from its URL. Messages name options, and never repeat coordinates."""

import math
import re
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime
from itertools import chain
from typing import Any, NamedTuple
from urllib.parse import unquote_plus

import numpy as np
from pypolyline.cutil import decode_polyline

from waylore._core.arrays import Floats, Ints
from waylore.city.model import Profile
from waylore.trips.clock import FARTHEST_S

SERVICES = ("route", "table", "match", "nearest")
_ANNOTATIONS = ("nodes", "distance", "duration", "datasources", "weight", "speed")

_NUMBER = r"[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?"
_PAIRS = re.compile(rf"(?>{_NUMBER},{_NUMBER})(?:;(?>{_NUMBER},{_NUMBER}))*+", re.ASCII)
_POLYLINE = re.compile(r"polyline(6?)\(([?-~]+)\)")
_WHOLE = re.compile(r"\d{1,9}", re.ASCII)
_SECONDS = re.compile(r"\d{9,}(\.\d*)?")
_VERSION = re.compile(r"v\d+")
_END_YEAR = datetime.fromtimestamp(FARTHEST_S, UTC).year
_MOST_OPTIONS = 50
_TABLE_POINTS_FACTOR = 10
"""A table with few rows may have so many times the points of the largest square one."""

_PROFILE_NAMES: dict[str, tuple[Profile, ...]] = {
    **dict.fromkeys(("car", "auto", "bus"), ("car", "bus")),
    **dict.fromkeys(("bike", "bicycle", "cycle", "cycling"), ("bike",)),
    **dict.fromkeys(("foot", "walk", "walking", "pedestrian", "hiking"), ("foot",)),
}
"""The maps that suit each name. Clients send `driving` to any server, so it suits all."""


class Limits(NamedTuple):
    """The largest request that each service takes."""

    route_points: int = 500
    table_points: int = 1000
    """A table may have the square of this many cells."""
    match_points: int = 5000
    nearest: int = 100
    """Both the coordinates, and the places for each."""
    alternatives: int = 3


class OsrmError(Exception):
    """A request that gets status 400, with one of OSRM's codes."""

    def __init__(self, code: str, message: str, status: str | None = None) -> None:
        super().__init__(message)
        self.content = {"code": code, "message": message} | ({"status": status} if status else {})


class OsrmRequest(NamedTuple):
    """A request's coordinates and options, under OSRM's names and with its defaults."""

    service: str
    points: Floats
    """[points, 2]: longitude, latitude."""
    bearings: Floats | None = None
    """[points, 2]: the bearing and its range in degrees; NaN where none is given."""
    radiuses: Floats | None = None
    """NaN where none is given."""
    hints: list[str] | None = None
    approaches: Ints | None = None
    """1 for the curb, -1 for the opposite side and 0 for either."""
    exclude: str = "none"
    snapping: str = "default"
    generate_hints: bool = True
    skip_waypoints: bool = False
    # route and match
    alternatives: int = 0
    steps: bool = False
    annotations: tuple[str, ...] = ()
    geometries: str = "polyline"
    overview: str = "simplified"
    continue_straight: bool | None = None
    waypoints: Ints | None = None
    driver: str | None = None
    departure: str | float | datetime | None = None
    # match
    timestamps: Floats | None = None
    gaps: str = "split"
    tidy: bool = False
    # table
    sources: Ints | None = None
    destinations: Ints | None = None
    fallback_speed: float | None = None
    fallback_coordinate: str = "input"
    scale_factor: float = 1.0
    # nearest
    number: int = 1


class _Syntax(NamedTuple):
    """How to read an option's value. `read` raises `ValueError` or `KeyError` for a wrong one."""

    read: Callable[[str], Any]
    takes: str


def _one_of(*words: str, **values: object) -> _Syntax:
    choices = {word: word for word in words} | values
    return _Syntax(choices.__getitem__, " or ".join(choices))


def _names(*names: str, **groups: tuple[str, ...]) -> _Syntax:
    def read(text: str) -> tuple[str, ...]:
        chosen = groups.get(text, tuple(text.split(",")))
        if not set(chosen) <= set(names):
            raise ValueError
        return chosen

    return _Syntax(read, " or ".join([*groups, f"some of {','.join(names)}"]))


def _whole(text: str) -> int:
    if not _WHOLE.fullmatch(text):
        raise ValueError
    return int(text)


def _indices(text: str) -> Ints:
    return np.array([_whole(part) for part in text.split(";")])


def _bearings(text: str) -> Floats:
    pairs = [
        [_whole(number) for number in part.split(",")] if part else [np.nan] * 2
        for part in text.split(";")
    ]
    return np.array([(value, spread) for value, spread in pairs], float)


def _radiuses(text: str) -> Floats:
    """OSRM takes a negative radius as unlimited, and some clients send -1."""
    radiuses = [-1 if part in ("", "unlimited") else float(part) for part in text.split(";")]
    return np.array([one if 0 <= one < math.inf else math.nan for one in radiuses])


def _approaches(text: str) -> Ints:
    sides = {"": 0, "unrestricted": 0, "curb": 1, "opposite": -1}
    return np.array([sides[part] for part in text.split(";")])


def _seconds(text: str) -> list[float]:
    seconds = list(map(float, text.split(";")))
    if not all(0 <= one < FARTHEST_S for one in seconds):  # a later one is in milliseconds
        raise ValueError
    return seconds


def _timestamps(text: str) -> Floats:
    if (seconds := _seconds(text)) != sorted(seconds):
        raise OsrmError("InvalidValue", "The option timestamps must not decrease.")
    return np.array(seconds)


def read_departure(text: str) -> str | float | datetime:
    """Read `now`, seconds since 1970 or ISO 8601. Raises `ValueError` for anything else."""
    if text.lower() == "now":
        return "now"
    if _SECONDS.fullmatch(text):
        return _seconds(text)[0]
    # A plus that was not escaped arrives as a space.
    time = datetime.fromisoformat(re.sub(r"(:\d\d(?:\.\d+)?) (?=\d\d)", r"\1+", text))
    if not 1970 <= time.year < _END_YEAR:
        raise ValueError
    return time


_FLAG = _one_of(true=True, false=False)
_CHOSEN = _Syntax(lambda text: None if text == "all" else _indices(text), "all, or such as 0;2;5")
_FACTOR = _Syntax(float, "a number")
_DEPARTURE = _Syntax(
    read_departure,
    f"now, seconds since 1970, or a time such as 2026-03-02T08:30, before {_END_YEAR}",
)
_GENERAL = {
    "bearings": _Syntax(_bearings, "whole degrees and their range, such as 90,20;;270,45"),
    "radiuses": _Syntax(_radiuses, "metres or unlimited, such as 50;;unlimited"),
    "hints": _Syntax(lambda text: text.split(";"), ""),
    "approaches": _Syntax(_approaches, "curb, opposite or unrestricted, joined by ;"),
    "exclude": _Syntax(str, ""),
    "snapping": _one_of("default", "any"),
    "generate_hints": _FLAG,
    "skip_waypoints": _FLAG,
}
_ROUTES = {
    "steps": _FLAG,
    "annotations": _names(*_ANNOTATIONS, true=_ANNOTATIONS, false=()),
    "geometries": _one_of("polyline", "polyline6", "geojson"),
    "overview": _one_of("simplified", "full", "false", "by_legs"),
    "waypoints": _Syntax(_indices, "positions of coordinates, such as 0;2;5"),
    "driver": _Syntax(lambda text: text or None, ""),
    "departure": _DEPARTURE,
}
_OPTIONS = {
    "route": _GENERAL
    | _ROUTES
    | {
        "continue_straight": _one_of(default=None, true=True, false=False),
        "alternatives": _Syntax(
            lambda text: _whole({"true": "1", "false": "0"}.get(text, text)),
            "true, false or a number",
        ),
    },
    "match": _GENERAL
    | _ROUTES
    | {
        "timestamps": _Syntax(_timestamps, "seconds (not milliseconds) since 1970, joined by ;"),
        "gaps": _one_of("split", "ignore"),
        "tidy": _FLAG,
    },
    "table": _GENERAL
    | {
        "sources": _CHOSEN,
        "destinations": _CHOSEN,
        "annotations": _names("duration", "distance"),
        "fallback_speed": _FACTOR,
        "fallback_coordinate": _one_of("input", "snapped"),
        "scale_factor": _FACTOR,
        "departure": _DEPARTURE,
    },
    "nearest": _GENERAL | {"number": _Syntax(_whole, "a whole number")},
}


def read_request(path: str, query: str, profile: Profile, limits: Limits) -> OsrmRequest:
    """Read a decoded path and a raw query string. Raises `OsrmError` for a wrong request."""
    service, coordinates = _split_path(path, profile)
    most = {
        "route": limits.route_points,
        "table": limits.table_points * _TABLE_POINTS_FACTOR,
        "match": limits.match_points,
        "nearest": limits.nearest,
    }[service]
    points = _read_points(coordinates, most)
    if service != "nearest" and len(points) < 2:
        raise OsrmError("InvalidOptions", f"The {service} service needs two coordinates.")
    request = OsrmRequest(service, points, **_read_options(service, query))
    _check_lengths(request)
    _check_values(request)
    _check_support(request)
    _check_size(request, limits)
    return request


def _split_path(path: str, profile: Profile) -> tuple[str, str]:
    parts = path.split("/", 4)
    if len(parts) < 5 or not all(parts[1:]) or not _VERSION.fullmatch(parts[2]):
        raise OsrmError("InvalidUrl", "The URL must be /SERVICE/v1/PROFILE/COORDINATES.")
    _, service, version, name, coordinates = parts
    if service not in SERVICES:
        named = f"The {service} service" if service in ("trip", "tile") else "That service"
        raise OsrmError("InvalidService", f"{named} is not supported: use {', '.join(SERVICES)}.")
    if version != "v1":
        raise OsrmError("InvalidVersion", "The only version is v1.")
    if profile not in _PROFILE_NAMES.get(name.lower().partition("-")[0], (profile,)):
        raise OsrmError("InvalidValue", f"This server's profile is {profile}, not {name}.")
    if coordinates.endswith(".flatbuffers"):
        raise OsrmError("InvalidValue", "The flatbuffers format is not supported: use json.")
    return service, coordinates.removesuffix(".json")


def _read_points(text: str, most: int) -> Floats:
    numbers = None
    if encoded := _POLYLINE.fullmatch(text):
        with suppress(RuntimeError):
            numbers = list(chain(*decode_polyline(encoded[2].encode(), int(encoded[1] or 5))))
        if not numbers:
            raise OsrmError("InvalidQuery", "The polyline cannot be decoded.")
    if (count := text.count(";") + 1 if numbers is None else len(numbers) // 2) > most:
        raise OsrmError("TooBig", f"There are {count:,} coordinates; the limit is {most:,}.")
    if numbers is None:
        if not _PAIRS.fullmatch(text):
            raise OsrmError(
                "InvalidQuery", "Coordinates are longitude,latitude;... or polyline(...)."
            )
        numbers = list(map(float, text.replace(";", ",").split(",")))
    if max(map(abs, numbers)) > 180 or max(map(abs, numbers[1::2])) > 90:
        raise OsrmError("InvalidValue", "A coordinate is out of range. Longitude comes first.")
    return np.array(numbers).reshape(-1, 2)


def _read_options(service: str, query: str) -> dict[str, Any]:
    if query.count("&") > _MOST_OPTIONS:
        raise OsrmError("InvalidQuery", "There are too many options.")
    known, is_quoted = _OPTIONS[service], "%" in query or "+" in query
    options: dict[str, Any] = {}
    for pair in filter(None, query.split("&")):
        name, _, text = map(unquote_plus, pair.partition("=")) if is_quoted else pair.partition("=")
        if name not in known:
            named = f"the option {name}" if re.fullmatch(r"[\w-]{1,40}", name) else "that option"
            offered = ", ".join(one for one in known if one not in ("exclude", "snapping"))
            raise OsrmError(
                "InvalidQuery",
                f"The {service} service does not support {named}. It has {offered}.",
            )
        if name in options and name != "annotations":
            raise OsrmError("InvalidQuery", f"The option {name} is given twice.")
        try:
            value = known[name].read(text)
            options[name] = options[name] + value if name in options else value
        except (ValueError, KeyError):
            raise OsrmError(
                "InvalidQuery", f"The option {name} takes {known[name].takes}."
            ) from None
    return options


def _check_lengths(request: OsrmRequest) -> None:
    count = len(request.points)
    for name in ("bearings", "radiuses", "hints", "approaches", "timestamps"):
        if (values := getattr(request, name)) is not None and len(values) != count:
            raise OsrmError(
                "InvalidOptions",
                f"The option {name} has {len(values):,} elements for {count:,} coordinates.",
            )
    for name in ("sources", "destinations", "waypoints"):
        if (chosen := getattr(request, name)) is not None and chosen.max() >= count:
            raise OsrmError(
                "InvalidOptions", f"The option {name} takes positions from 0 to {count - 1:,}."
            )


def _check_values(request: OsrmRequest) -> None:
    chosen, last = request.waypoints, len(request.points) - 1
    if chosen is not None and (chosen[0] or chosen[-1] != last or (np.diff(chosen) <= 0).any()):
        raise OsrmError("InvalidValue", f"The option waypoints must increase from 0 to {last:,}.")
    if request.bearings is not None and (request.bearings > (360, 180)).any():
        raise OsrmError(
            "InvalidOptions", "The option bearings takes up to 360 degrees, and a range up to 180."
        )
    for name in ("fallback_speed", "scale_factor"):
        if (factor := getattr(request, name)) is not None and not 1e-6 <= factor <= 1e6:
            raise OsrmError("InvalidOptions", f"The option {name} takes 0.000001 to 1000000.")
    if request.number < 1:
        raise OsrmError("InvalidOptions", "The option number must be at least 1.")


def _check_support(request: OsrmRequest) -> None:
    sides = () if request.approaches is None else request.approaches
    for name, supported, is_other in (
        ("approaches", "unrestricted", request.service == "match" and any(sides)),
        ("exclude", "none", request.exclude != "none"),
        ("snapping", "default", request.snapping != "default"),
    ):
        if is_other:
            raise OsrmError(
                "InvalidValue", f"The option {name} is not supported, except as {supported}."
            )


def _check_size(request: OsrmRequest, limits: Limits) -> None:
    for name, most in (("number", limits.nearest), ("alternatives", limits.alternatives)):
        if getattr(request, name) > most:
            raise OsrmError("TooBig", f"The option {name} may be at most {most:,}.")
    if request.service == "table":
        rows, columns = (
            len(request.points if chosen is None else chosen)
            for chosen in (request.sources, request.destinations)
        )
        side = limits.table_points
        if rows * columns > side**2 or max(rows, columns) > side * _TABLE_POINTS_FACTOR:
            raise OsrmError(
                "TooBig",
                f"A table of {rows:,} by {columns:,} is too large. The limit is {side**2:,} "
                f"cells, and {side * _TABLE_POINTS_FACTOR:,} on one side.",
            )
