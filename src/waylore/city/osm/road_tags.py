"""What a way's OpenStreetMap tags mean for a car, a bicycle or a pedestrian."""

import re
from typing import NamedTuple

import polars as pl

from waylore.city.model import ROAD_CLASSES, Access, Profile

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

MODES: dict[Profile, tuple[str, ...]] = {
    "car": ("motorcar", "motor_vehicle", "vehicle"),
    "bus": ("bus", "psv", "motor_vehicle", "vehicle"),
    "bike": ("bicycle", "vehicle"),
    "foot": ("foot",),
}
"""The modes of transport that each profile belongs to, the most specific first."""

_TOP_KMH: dict[Profile, float] = {"car": 140, "bus": 100, "bike": 16, "foot": 5}
_ALL_MODES = tuple(dict.fromkeys(mode for modes in MODES.values() for mode in modes))
_CYCLE_LANES = ("cycleway", "cycleway:left", "cycleway:right")

ROAD_KEYS = (
    *("name", "name:en", "ref", "lanes", "surface", "bridge", "tunnel", "junction", "area"),
    *("maxspeed", "maxspeed:forward", "maxspeed:backward", "oneway", "access", "motorroad"),
    *_ALL_MODES,
    *(f"oneway:{mode}" for mode in _ALL_MODES if mode != "foot"),
    *_CYCLE_LANES,
)
"""The tags, besides `highway`, that `road_table` reads."""

_ALLOWED = ["yes", "designated", "permissive", "official", "destination", "unknown"]
_ONE_WAY = {"yes": 1, "1": 1, "true": 1, "-1": -1, "reverse": -1}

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


def road_table(ways: pl.DataFrame, profile: Profile) -> pl.DataFrame:
    """The ways that a profile could use, with their tags turned into attributes and rules.

    `ways` has a text column for `highway` and each of `ROAD_KEYS`; its other columns are kept.
    The result's columns that start with an underscore become arrays of the `Network`.
    """
    ways = ways.with_columns(_access=_access(profile))
    ways = ways.filter(pl.col("_access").is_not_null(), pl.col("area").ne_missing("yes"))
    access, direction = pl.col("_access"), _direction(profile)
    classes = {name: ROAD_CLASSES.index(way.road_class) for name, way in HIGHWAYS.items()}
    return ways.select(
        pl.exclude("highway", "_access", *ROAD_KEYS),
        "highway",
        "name",
        pl.col("name:en").alias("name_en"),
        "ref",
        maxspeed_kmh=_limit_kmh(ways, "maxspeed", "maxspeed:forward", "maxspeed:backward"),
        lanes=pl.col("lanes").str.extract(r"^\s*(\d+)").cast(pl.Int16, strict=False),
        oneway=_direction("car") != 0,
        tagged_oneway=_direction("car", by_class=False),
        bridge=_is_set("bridge"),
        tunnel=_is_set("tunnel"),
        roundabout=_is_roundabout(),
        surface="surface",
        link=pl.col("highway").str.ends_with("_link"),
        _road_class=pl.col("highway").replace_strict(classes, default=None, return_dtype=pl.UInt8),
        _forward_access=pl.when(direction < 0).then(Access.WRONG_WAY.value).otherwise(access),
        _backward_access=pl.when(direction > 0).then(Access.WRONG_WAY.value).otherwise(access),
        _forward_mps=_speed_kmh(ways, "maxspeed:forward", profile) / 3.6,
        _backward_mps=_speed_kmh(ways, "maxspeed:backward", profile) / 3.6,
    )


def _access(profile: Profile) -> pl.Expr:
    """OPEN, RESTRICTED, or null for a way that the profile cannot use at all."""
    by_class = {name: getattr(way, profile.replace("bus", "car")) for name, way in HIGHWAYS.items()}
    by_class = {name: int(access) for name, access in by_class.items() if access is not None}
    default = pl.col("highway").replace_strict(by_class, default=None, return_dtype=pl.UInt8)
    # `access=yes` does not open a footway to cars, and `vehicle=yes` may mean only bicycles.
    own = pl.coalesce(mode for mode in MODES[profile] if mode != "vehicle")
    tagged = pl.coalesce(*MODES[profile], "access")
    for_motors_only = (pl.col("motorroad") == "yes") & (profile != "car")
    return (
        pl.when(~pl.col("highway").is_in(list(HIGHWAYS)))
        .then(None)
        .when(_is_allowed(own))
        .then(OPEN.value)
        .when(default.is_not_null() & (~_is_allowed(tagged) | for_motors_only))
        .then(RESTRICTED.value)
        .otherwise(default)
    )


def _is_allowed(value: pl.Expr) -> pl.Expr:
    return value.str.contains(rf"(^|;) *({'|'.join(_ALLOWED)}) *(;|$)")


def _direction(profile: Profile, by_class: bool = True) -> pl.Expr:
    """1 for one-way along the way, -1 against it, 0 for both."""
    if profile == "foot":
        return pl.lit(0)
    keys = [pl.col(f"oneway:{mode}") for mode in MODES[profile]]
    if profile == "bike":
        contraflow = pl.any_horizontal(pl.col(_CYCLE_LANES).str.starts_with("opposite"))
        keys.insert(1, pl.when(contraflow).then(pl.lit("no")))
    motorway = (pl.col("highway") == "motorway") & by_class
    implied = pl.when(motorway | _is_roundabout()).then(pl.lit("yes"))
    value = pl.coalesce(*keys, "oneway", implied)
    return value.replace_strict(_ONE_WAY, default=0, return_dtype=pl.Int8)


def _is_roundabout() -> pl.Expr:
    return pl.col("junction").is_in(["roundabout", "circular"]).fill_null(False)


def _is_set(key: str) -> pl.Expr:
    return (pl.col(key) != "no").fill_null(False)


def _limit_kmh(ways: pl.DataFrame, *keys: str) -> pl.Expr:
    """The limit under the first of these keys that has one."""
    texts = {text for key in keys for text in ways[key].drop_nulls().unique()}
    limits = {text: float(limit) for text in texts if (limit := parse_maxspeed_kmh(text))}
    return pl.coalesce(
        pl.col(key).replace_strict(limits, default=None, return_dtype=pl.Float32) for key in keys
    )


def _speed_kmh(ways: pl.DataFrame, key: str, profile: Profile) -> pl.Expr:
    speeds = {name: float(way.car_kmh) for name, way in HIGHWAYS.items()}
    default = pl.col("highway").replace_strict(speeds, default=None, return_dtype=pl.Float32)
    if profile != "car":
        walked = pl.col("highway").is_in(["steps", "elevator"])
        default = pl.when(walked).then(default).otherwise(_TOP_KMH[profile])
    unlimited = pl.when(pl.coalesce(key, "maxspeed") == "none").then(_TOP_KMH[profile])
    return pl.coalesce(_limit_kmh(ways, key, "maxspeed"), unlimited, default).clip(
        1, _TOP_KMH[profile]
    )
