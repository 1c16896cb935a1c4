"""What a way's OpenStreetMap tags mean for a car, a bus, a bicycle or a pedestrian."""

import re
from collections.abc import Callable
from typing import NamedTuple

import polars as pl

from waylore.city.model import ROAD_CLASSES, Access, Profile, SegmentFlag
from waylore.city.osm import access
from waylore.city.osm.access import MOTOR_PROFILES, SIDES, Side

OPEN, RESTRICTED = Access.OPEN, Access.RESTRICTED


class _HighwayDefaults(NamedTuple):
    """The defaults for a `highway` value. Access is None where a profile cannot physically go."""

    road_class: str
    car_kmh: float
    car: Access | None
    bike: Access | None
    foot: Access | None


HIGHWAYS = {
    "motorway": _HighwayDefaults("motorway", 100, OPEN, RESTRICTED, RESTRICTED),
    "motorway_link": _HighwayDefaults("motorway", 55, OPEN, RESTRICTED, RESTRICTED),
    "trunk": _HighwayDefaults("motorway", 75, OPEN, OPEN, OPEN),
    "trunk_link": _HighwayDefaults("motorway", 45, OPEN, OPEN, OPEN),
    "primary": _HighwayDefaults("primary", 55, OPEN, OPEN, OPEN),
    "primary_link": _HighwayDefaults("primary", 40, OPEN, OPEN, OPEN),
    "secondary": _HighwayDefaults("secondary", 50, OPEN, OPEN, OPEN),
    "secondary_link": _HighwayDefaults("secondary", 35, OPEN, OPEN, OPEN),
    "tertiary": _HighwayDefaults("tertiary", 40, OPEN, OPEN, OPEN),
    "tertiary_link": _HighwayDefaults("tertiary", 30, OPEN, OPEN, OPEN),
    "unclassified": _HighwayDefaults("local", 35, OPEN, OPEN, OPEN),
    "residential": _HighwayDefaults("local", 30, OPEN, OPEN, OPEN),
    "living_street": _HighwayDefaults("local", 15, OPEN, OPEN, OPEN),
    "road": _HighwayDefaults("unknown", 30, OPEN, OPEN, OPEN),
    "service": _HighwayDefaults("service", 15, OPEN, OPEN, OPEN),
    "busway": _HighwayDefaults("service", 30, RESTRICTED, RESTRICTED, RESTRICTED),
    "track": _HighwayDefaults("service", 15, RESTRICTED, OPEN, OPEN),
    "pedestrian": _HighwayDefaults("path", 10, RESTRICTED, RESTRICTED, OPEN),
    "cycleway": _HighwayDefaults("path", 10, None, OPEN, OPEN),
    "path": _HighwayDefaults("path", 10, None, OPEN, OPEN),
    "footway": _HighwayDefaults("path", 10, None, RESTRICTED, OPEN),
    "bridleway": _HighwayDefaults("path", 10, None, RESTRICTED, OPEN),
    "steps": _HighwayDefaults("path", 3, None, RESTRICTED, OPEN),
    "corridor": _HighwayDefaults("path", 5, None, None, OPEN),
    "platform": _HighwayDefaults("path", 5, None, None, OPEN),
    "elevator": _HighwayDefaults("path", 3, None, None, OPEN),
}

_TOP_KMH: dict[Profile, float] = {"car": 140, "bus": 100, "bike": 16, "foot": 5}
_FERRY_KMH = 15.0
"""The speed of a ferry whose duration is not known."""
_SQUARES = ["pedestrian", "footway", "path", "cycleway", "living_street"]
_LIMIT_KEYS = ("maxspeed", "maxspeed:forward", "maxspeed:backward")

WAY_KEYS = ("highway", "route")
"""A way needs one of these tags to be part of a network."""
ROAD_KEYS = (
    *("name", "name:en", "ref", "lanes", "surface", "bridge", "tunnel", "area"),
    *_LIMIT_KEYS,
    *("route", "duration", "construction", "covered", "indoor", "location"),
    *access.ACCESS_KEYS,
)
"""The tags, besides `highway`, that `road_table` reads."""

_KMH_PER_UNIT = {"": 1.0, "km/h": 1.0, "kmh": 1.0, "kph": 1.0, "mph": 1.609344, "knots": 1.852}
_ZONES_KMH = {
    "walk": 7,
    "living_street": 15,
    "bicycle_road": 30,
    "urban": 50,
    "rural": 90,
    "trunk": 100,
    "motorway": 120,
    "nsl_restricted": 48,
    "nsl_single": 97,
    "nsl_dual": 113,
}
"""The limit that a zone code such as `PT:urban` implies in most countries."""


def parse_maxspeed_kmh(text: str) -> float | None:
    """A speed limit; None for `none`, `signals` and other values that give no number."""
    text = text.split(";")[0].strip().lower()
    if found := re.fullmatch(r"(?:[a-z-]+:(?:zone:?)?)?(\d+(?:[.,]\d+)?) ?([a-z/]*)", text):
        return float(found[1].replace(",", ".")) * _KMH_PER_UNIT.get(found[2], 0) or None
    return _ZONES_KMH.get(text.rpartition(":")[2])


def parse_duration_s(text: str) -> float | None:
    """A `duration` tag: minutes, hh:mm, hh:mm:ss, or ISO 8601 such as PT1H30M."""
    forms = (
        r"()()(\d+(?:\.\d+)?)(?: ?min)?()",
        r"()(\d+):(\d\d?)(?::(\d\d?))?",
        r"P(?:(\d+)D)?T?(?:(\d+)H)?(?:(\d+)M)?(?:(\d+)S)?",
    )
    for form in forms:
        if found := re.fullmatch(form, text.strip()):
            parts = zip(found.groups(), (86_400, 3_600, 60, 1), strict=True)
            return sum(float(part or 0) * unit_s for part, unit_s in parts) or None
    return None


def road_table(ways: pl.DataFrame, profile: Profile) -> pl.DataFrame:
    """The ways that a profile could use, with their tags turned into attributes and rules.

    `ways` has a text column for `highway` and each of `ROAD_KEYS`; its other columns are kept.
    The result's columns that start with an underscore are for building the `Network`.
    """
    classes = {name: ROAD_CLASSES.index(way.road_class) for name, way in HIGHWAYS.items()}
    limits = {f"_{key}": _parsed(ways[key], parse_maxspeed_kmh) for key in _LIMIT_KEYS}
    duration_s = _parsed(ways["duration"], parse_duration_s)
    highway = pl.when(_is_ferry()).then(pl.col("highway").fill_null("ferry")).otherwise("highway")
    return (
        _with_access(_usable(ways.lazy(), profile), profile)
        .with_columns(**limits)
        .select(
            pl.exclude("highway", "^_.*$", *ROAD_KEYS),
            highway.alias("highway"),
            "name",
            pl.col("name:en").alias("name_en"),
            "ref",
            maxspeed=pl.coalesce(_LIMIT_KEYS),
            maxspeed_forward=pl.coalesce("maxspeed:forward", "maxspeed"),
            maxspeed_backward=pl.coalesce("maxspeed:backward", "maxspeed"),
            maxspeed_kmh=pl.coalesce(*limits),
            lanes=pl.col("lanes").str.extract(r"^\s*(\d+)").cast(pl.Int16, strict=False),
            oneway=access.direction("car") != 0,
            tagged_oneway=access.direction("car", by_class=False),
            bridge=_is_set("bridge"),
            tunnel=_is_set("tunnel"),
            roundabout=access.is_roundabout(),
            surface="surface",
            link=pl.col("_kind").str.ends_with("_link"),
            _auxiliary="_auxiliary",
            _square="_square",
            _duration_s=pl.when(_is_ferry()).then(duration_s),
            _road_class=pl.col("_kind").replace_strict(
                classes, default=None, return_dtype=pl.UInt8
            ),
            _forward_access="_forward_access",
            _backward_access="_backward_access",
            _forward_flags=_flags("forward"),
            _backward_flags=_flags("backward"),
            _forward_mps=_speed_kmh("maxspeed:forward", profile) / 3.6,
            _backward_mps=_speed_kmh("maxspeed:backward", profile) / 3.6,
        )
        .collect()
    )


def _usable(ways: pl.LazyFrame, profile: Profile) -> pl.LazyFrame:
    """Keep the roads and the auxiliary ways. `_kind` is the key of each in `HIGHWAYS`.

    Roads decide where pieces end, and so their ids: what counts as one must never change.
    Buses share the cars' roads, so that a segment has one id in both profiles.
    """
    highway, by_motor = pl.col("highway"), profile in MOTOR_PROFILES
    base: Profile = "car" if by_motor else profile
    is_line = pl.col("area").ne_missing("yes")
    named = highway.is_in(list(HIGHWAYS)) & access.is_allowed(access.own_tag(base))
    is_road = (is_line & (_default_access(highway, base).is_not_null() | named)).fill_null(False)
    is_guideway = (highway == "bus_guideway") | (
        highway.is_in(["cycleway", "path"]) & access.is_allowed(pl.coalesce("bus", "psv"))
    )
    planned = pl.when(pl.col("construction").is_in(list(HIGHWAYS))).then("construction")
    kind = (
        pl.when(~pl.col("_auxiliary") | pl.col("_square"))
        .then(highway)
        .when(~is_line)
        .then(None)
        .when(highway == "construction")
        .then(planned.fill_null("road"))
        .when(_is_ferry() & access.is_carried(profile))
        .then(pl.lit("road"))
        .when(is_guideway & by_motor)
        .then(pl.lit("busway"))
    )
    is_square = (~is_line & highway.is_in(_SQUARES) & (not by_motor)).fill_null(False)
    return (
        ways.with_columns(_auxiliary=~is_road, _square=is_square)
        .with_columns(_kind=kind)
        .filter(~pl.col("_auxiliary") | _default_access(pl.col("_kind"), base).is_not_null())
    )


def _default_access(kind: pl.Expr, profile: Profile) -> pl.Expr:
    """OPEN, RESTRICTED, or null for a kind of way that the profile cannot use at all."""
    field = "car" if profile == "bus" else profile
    by_kind = {name: getattr(way, field) for name, way in HIGHWAYS.items()}
    if profile == "bus":
        by_kind["busway"] = OPEN
    by_kind = {name: int(value) for name, value in by_kind.items() if value is not None}
    return kind.replace_strict(by_kind, default=None, return_dtype=pl.UInt8)


def _with_access(ways: pl.LazyFrame, profile: Profile) -> pl.LazyFrame:
    """Add each direction's access, and whether it is open to buses but not to cars."""
    if profile not in MOTOR_PROFILES:
        return ways.with_columns(
            **{f"_{side}_access": _access(profile, side) for side in SIDES},
            **{f"_{side}_bus_only": pl.lit(False) for side in SIDES},
        )
    ways = ways.with_columns(
        _access(motor, side).alias(f"_{side}_{motor}") for motor in MOTOR_PROFILES for side in SIDES
    )
    for_buses = access.mentions_buses() | (pl.col("_kind") == "busway")
    columns: dict[str, pl.Expr] = {}
    for side in SIDES:
        car, bus = pl.col(f"_{side}_car"), pl.col(f"_{side}_bus")
        bus_only = for_buses & (bus == OPEN.value) & (car != OPEN.value)
        car = pl.when(bus_only).then(RESTRICTED.value).otherwise(car)
        columns |= {
            f"_{side}_access": car if profile == "car" else bus,
            f"_{side}_bus_only": bus_only,
        }
    return ways.with_columns(**columns)


def _access(profile: Profile, side: Side) -> pl.Expr:
    against = access.direction(profile) == (-1 if side == "forward" else 1)
    return (
        pl.when(against & ~access.has_own_lane(profile, side))
        .then(Access.WRONG_WAY.value)
        .when(pl.col("highway") == "construction")
        .then(RESTRICTED.value)
        .otherwise(access.road_access(profile, side, _default_access(pl.col("_kind"), profile)))
    )


def _flags(side: Side) -> pl.Expr:
    highway = pl.col("highway")
    indoors = _is_set("indoor") | (highway == "corridor") | (pl.col("location") == "underground")
    conditions = {
        SegmentFlag.COVERED: _is_set("tunnel") | _is_set("covered") | indoors,
        SegmentFlag.FERRY: _is_ferry(),
        SegmentFlag.BUS_ONLY: pl.col(f"_{side}_bus_only"),
        SegmentFlag.SERVICE: pl.col("_kind") == "service",
        SegmentFlag.CONSTRUCTION: highway == "construction",
        SegmentFlag.SQUARE: pl.col("_square"),
        SegmentFlag.AUXILIARY: pl.col("_auxiliary"),
    }
    return pl.sum_horizontal(holds.cast(pl.UInt16) * int(bit) for bit, holds in conditions.items())


def _is_ferry() -> pl.Expr:
    return pl.col("route").eq_missing("ferry")


def _is_set(key: str) -> pl.Expr:
    return (pl.col(key) != "no").fill_null(False)


def _parsed(texts: pl.Series, parse: Callable[[str], float | None]) -> pl.Expr:
    """A column as numbers. Each distinct text is parsed once."""
    if texts.null_count() == len(texts):
        return pl.lit(None, pl.Float32)
    numbers = {text: float(found) for text in texts.drop_nulls().unique() if (found := parse(text))}
    return pl.col(texts.name).replace_strict(numbers, default=None, return_dtype=pl.Float32)


def _speed_kmh(key: str, profile: Profile) -> pl.Expr:
    speeds = {name: float(way.car_kmh) for name, way in HIGHWAYS.items()}
    default = pl.col("_kind").replace_strict(speeds, default=None, return_dtype=pl.Float32)
    if profile not in MOTOR_PROFILES:
        walked = pl.col("_kind").is_in(["steps", "elevator"])
        default = pl.when(walked).then(default).otherwise(_TOP_KMH[profile])
    unlimited = pl.when(pl.coalesce(key, "maxspeed") == "none").then(_TOP_KMH[profile])
    speed = pl.coalesce(f"_{key}", "_maxspeed", unlimited, default)
    return pl.when(_is_ferry()).then(_FERRY_KMH).otherwise(speed.clip(1, _TOP_KMH[profile]))
