"""Who may use a way, in which direction, and pass a barrier, according to OpenStreetMap's tags."""

from functools import cache
from typing import Literal, TypeAlias

import polars as pl

from waylore.city.model import Access, Profile

Side: TypeAlias = Literal["forward", "backward"]
SIDES: tuple[Side, Side] = ("forward", "backward")

MODES: dict[Profile, tuple[str, ...]] = {
    "car": ("motorcar", "motor_vehicle", "vehicle"),
    "bus": ("bus", "psv", "motor_vehicle", "vehicle"),
    "bike": ("bicycle", "vehicle"),
    "foot": ("foot",),
}
"""The modes of transport that each profile belongs to, the most specific first."""
MOTOR_PROFILES: tuple[Profile, ...] = ("car", "bus")

_ALL_MODES = tuple(dict.fromkeys(mode for modes in MODES.values() for mode in modes))
_LANES = {
    "bike": ("cycleway", "cycleway:left", "cycleway:right"),
    "bus": ("busway", "busway:left", "busway:right"),
}
"""The keys whose value starts with `opposite` where a profile has a contraflow lane."""

ACCESS_KEYS = (
    *("oneway", "access", "motorroad", "junction", "impassable", "status", "smoothness"),
    *_ALL_MODES,
    *(f"{mode}:{side}" for mode in (*_ALL_MODES, "access") for side in SIDES),
    *(f"oneway:{mode}" for mode in _ALL_MODES if mode != "foot"),
    *(f"lanes:{mode}:{side}" for mode in ("bus", "psv") for side in SIDES),
    *(key for keys in _LANES.values() for key in keys),
)
BARRIER_KEYS = ("bollard", "kerb", "highway", "access", *_ALL_MODES)

_ALLOWED = ["yes", "designated", "permissive", "official", "destination", "unknown"]
_ONE_WAY = {"yes": 1, "1": 1, "true": 1, "-1": -1, "reverse": -1}

_PASSABLE_BY_CAR = [
    *("no", "arch", "border_control", "cattle_grid", "entrance", "gate", "height_restrictor"),
    *("lift_gate", "sally_port", "toll_booth"),
]
"""The barriers that OSRM's car profile passes. Any other stops a motor vehicle."""
_PASSABLE_BY_BUS = ["bus_trap", "sump_buster"]
_IMPASSABLE_ON_FOOT = ["yes", "wall", "fence"]
"""The only barriers that stop a walker or a cyclist, as in OSRM's profiles."""


def is_allowed(value: pl.Expr) -> pl.Expr:
    """Whether an access tag lets the public through; null where there is no tag."""
    return value.str.contains(rf"(^|;) *({'|'.join(_ALLOWED)}) *(;|$)")


def own_tag(profile: Profile, side: Side | None = None) -> pl.Expr:
    """The tag that can open to a profile a kind of way that is normally closed to it.

    `access=yes` does not open a footway to cars, and `vehicle=yes` may mean only bicycles.
    """
    return _first_tag([mode for mode in MODES[profile] if mode != "vehicle"], side)


def road_access(profile: Profile, side: Side, default: pl.Expr) -> pl.Expr:
    """OPEN or RESTRICTED in one direction, one-way rules aside. `default` is that of the class."""
    tagged = _first_tag([*MODES[profile], "access"], side)
    for_motors_only = (pl.col("motorroad") == "yes") & (profile not in MOTOR_PROFILES)
    return (
        pl.when(_is_impassable(profile))
        .then(Access.RESTRICTED.value)
        .when(is_allowed(own_tag(profile, side)))
        .then(Access.OPEN.value)
        .when(~is_allowed(tagged) | for_motors_only)
        .then(Access.RESTRICTED.value)
        .otherwise(default.fill_null(Access.RESTRICTED.value))
    )


def is_carried(profile: Profile) -> pl.Expr:
    """Whether a ferry takes the profile. One that names only walkers or bicycles takes no cars."""
    if profile not in MOTOR_PROFILES:
        return pl.coalesce(*MODES[profile], "access").ne_missing("no")
    named = pl.coalesce(*dict.fromkeys([*MODES[profile], "motorcar"]))
    unnamed = pl.coalesce("foot", "bicycle").is_null() & pl.col("access").ne_missing("no")
    return (named != "no").fill_null(unnamed)


@cache
def direction(profile: Profile, by_class: bool = True) -> pl.Expr:
    """1 for one-way along the way, -1 against it, 0 for both."""
    if profile == "foot":
        return pl.lit(0)
    keys = [pl.col(f"oneway:{mode}") for mode in MODES[profile]]
    if profile in _LANES:
        contraflow = pl.any_horizontal(pl.col(_LANES[profile]).str.starts_with("opposite"))
        keys.insert(len(_specific_modes(profile)), pl.when(contraflow).then(pl.lit("no")))
    motorway = (pl.col("highway") == "motorway") & by_class
    implied = pl.when(motorway | is_roundabout()).then(pl.lit("yes"))
    value = pl.coalesce(*keys, "oneway", implied)
    return value.replace_strict(_ONE_WAY, default=0, return_dtype=pl.Int8)


def has_own_lane(profile: Profile, side: Side) -> pl.Expr:
    """Whether a tag for one direction lets buses or bicycles go that way on a one-way street."""
    if profile not in _LANES:
        return pl.lit(False)
    modes = _specific_modes(profile)
    found = is_allowed(pl.coalesce(f"{mode}:{side}" for mode in modes))
    if profile == "bus":
        found = found.fill_null(pl.coalesce(f"lanes:{mode}:{side}" for mode in modes) != "0")
    return found.fill_null(False)


def mentions_buses() -> pl.Expr:
    """Whether a way has any tag that is particular to buses."""
    keys = [key for key in ACCESS_KEYS if "bus" in key or "psv" in key]
    return pl.any_horizontal(pl.col(keys).is_not_null())


def is_roundabout() -> pl.Expr:
    """Whether the way is part of a roundabout or a traffic circle."""
    return pl.col("junction").is_in(["roundabout", "circular"]).fill_null(False)


def is_blocking(profile: Profile) -> pl.Expr:
    """Whether a node tagged `barrier` stops the profile. Its own access tags come first."""
    barrier = pl.col("barrier")
    if profile in MOTOR_PROFILES:
        low_kerb = pl.col("kerb").is_in(["lowered", "flush"]) | (pl.col("highway") == "crossing")
        passable = pl.any_horizontal(
            barrier.is_in(_PASSABLE_BY_CAR + (_PASSABLE_BY_BUS if profile == "bus" else [])),
            pl.col("bollard") == "rising",
            (barrier == "kerb") & low_kerb,
        )
    else:
        passable = ~barrier.is_in(_IMPASSABLE_ON_FOOT)
    tagged = pl.coalesce(*MODES[profile], "access").replace("dismount", "yes")
    return ~pl.coalesce(is_allowed(tagged), passable, False)


def _specific_modes(profile: Profile) -> list[str]:
    return [mode for mode in MODES[profile] if not mode.endswith("vehicle")]


def _first_tag(modes: list[str], side: Side | None) -> pl.Expr:
    """The value for the most specific mode. For each mode, the tag for a direction comes first."""
    suffixes = [f":{side}", ""] if side else [""]
    return pl.coalesce(mode + suffix for mode in modes for suffix in suffixes)


def _is_impassable(profile: Profile) -> pl.Expr:
    for_wheels = (pl.col("smoothness") == "impassable") & (profile != "foot")
    return (pl.col("impassable") == "yes") | (pl.col("status") == "impassable") | for_wheels
