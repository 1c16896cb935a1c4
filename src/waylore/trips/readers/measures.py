"""Finds and parses the columns that become `Trips.fix_values`, with the units in their names."""

import math
import re
import unicodedata
from typing import NamedTuple

import numpy as np
import polars as pl

from waylore._core.arrays import Floats
from waylore.errors import InputError
from waylore.trips.readers.columns import NamedColumns, named_for, normalise, read_ids
from waylore.trips.readers.coordinates import read_coordinates


class _Measure(NamedTuple):
    """The names of a kind of column, as a pattern, and the size of each unit by its spellings."""

    stem: str
    units: dict[str, float]


SPEED_UNITS = {"m/s": 1.0, "knots": 1852 / 3600, "mph": 0.44704, "km/h": 1 / 3.6}
"""In metres a second."""
_SOURCE = "(gps|gnss|vehicle|location|position|true)?"
_MEASURES = {
    "heading_deg": _Measure(
        f"{_SOURCE}(heading|bearing|course|courseoverground|cog|azimuth)",
        {"deg degree degrees": 1.0, "rad radians": 180 / math.pi},
    ),
    "speed_mps": _Measure(
        f"{_SOURCE}(speed|groundspeed|speedoverground|sog|velocity|spd|geschwindigkeit|速度)",
        {
            "mps ms msec meterspersecond metrespersecond": SPEED_UNITS["m/s"],
            "kmh kph kmph kmhr kmperhour": SPEED_UNITS["km/h"],
            "mph mih milesperhour": SPEED_UNITS["mph"],
            "kn kt kts knot knots": SPEED_UNITS["knots"],
        },
    ),
    # HDOP is left out: it becomes metres only through the receiver's range error, which is unknown.
    "accuracy_m": _Measure(
        f"{_SOURCE}((horizontal|horiz|h)?accuracy|hacc|eph)",
        {"m meters metres": 1.0, "cm": 0.01, "mm": 0.001, "ft feet": 0.3048},
    ),
    "wait_s": _Measure(
        "(stop)?(wait|waiting|dwell|unload|unloading)(time|duration)?|(service|stop)(time|duration)|stopservicetime",
        {"s sec secs second seconds": 1.0, "m min mins minute minutes": 60.0, "h hours": 3600.0},
    ),
}
_SPEED_WITH_UNIT = r"(?i)(km/h|kph|mph|kn|knots|m/s)\s*$"
_WAITS_WITH_UNITS = ("stop", "service")
"""Alone, these name a stop or a bus service."""
SENSOR_ROLES = ("heading_deg", "speed_mps", "accuracy_m")


def measure_roles(
    unused: pl.DataFrame, roles: tuple[str, ...], given: NamedColumns
) -> dict[str, str]:
    """The column for each of these roles, among those that have no other."""
    names = [c.name for c in unused if _may_hold_numbers(c)]
    found = {}
    for role in roles:
        usual = [n for n in names if n not in given.values() and _is_usual(role, n)]
        usual.sort(key=lambda name: stated_unit(role, name) is None)
        if chosen := named_for(role, names, given) if role in given else usual:
            found[role] = chosen[0]
    return found


def _may_hold_numbers(cells: pl.Series) -> bool:
    return cells.dtype.is_numeric() or cells.dtype in (pl.String, pl.Duration)


def _is_usual(role: str, name: str) -> bool:
    stem, unit = _split_unit(role, name)
    if role == "wait_s" and unit is not None and stem in _WAITS_WITH_UNITS:
        return normalise(name) not in ("stops", "services")
    return "%" not in name and bool(re.fullmatch(_MEASURES[role].stem, stem))


def stated_unit(role: str, name: str) -> float | None:
    """The size of the unit that a column's name ends in, in the role's own unit."""
    return _split_unit(role, name)[1]


def _split_unit(role: str, name: str) -> tuple[str, float | None]:
    """A name such as "Speed (km/h)" or "stopMinutes", as its stem and the size of its unit."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", unicodedata.normalize("NFKC", name))
    words = re.findall(r"[^\W_]+", spaced.lower())
    letters, endings = "".join(words), {"".join(words[start:]) for start in range(len(words))}
    measure = _MEASURES[role]
    sizes = {unit: size for units, size in measure.units.items() for unit in units.split()}
    for unit in sorted(filter(letters.endswith, sizes), key=len, reverse=True):
        stem = letters.removesuffix(unit).removesuffix("in")
        # The s of "waits" is not a unit.
        if unit in endings or (len(unit) > 1 and re.fullmatch(measure.stem, stem)):
            return stem, sizes[unit]
    return normalise(name), None


def read_sensor(role: str, cells: pl.Series) -> Floats:
    """Headings, accuracies or speeds; NaN for a placeholder. Speeds keep the column's unit."""
    values = read_coordinates(cells, None)
    if role == "speed_mps" and cells.dtype == pl.String and np.isnan(values).all():
        values = read_coordinates(cells.str.replace(_SPEED_WITH_UNIT, ""), None)
    if role == "speed_mps":
        return np.where(np.isfinite(values) & (values >= 0), values, np.nan)
    scaled = values * (stated_unit(role, cells.name) or 1)
    if role == "accuracy_m":
        return np.where(np.isfinite(scaled) & (scaled > 0), scaled, np.nan)
    # Some devices count from -180 to 180, but -1 is the usual mark for unknown.
    return np.where((scaled >= -180) & (scaled <= 360) & (values != -1), scaled, np.nan) % 360


def read_waits(cells: pl.Series, is_named: bool, file: str) -> Floats:
    """Seconds at each stop. A column that `is_named` in `columns=` is in seconds by default."""
    column, unit_s = f"Column {cells.name!r} of {file}", stated_unit("wait_s", cells.name)
    if cells.dtype == pl.Duration:
        cells, unit_s = cells.dt.total_milliseconds(), 0.001
    cells = read_ids(cells, file)
    if unit_s is None and not is_named and cells.count():
        raise InputError(
            f"{column} does not say its unit. Call it wait_s for seconds or wait_min for minutes, "
            f'or pass `columns={{"wait_s": "{cells.name}"}}` if it is in seconds. '
            'If it is not a wait at each stop, pass `columns={"wait_s": ""}`.'
        )
    waits = read_coordinates(cells, None)
    bad = cells.is_not_null().to_numpy() & ~(np.isfinite(waits) & (waits >= 0))
    if bad.any():
        raise InputError(
            f"{column} holds {str(cells[int(bad.argmax())])[:40]!r}. "
            "A wait is a number of zero or more, or an empty cell."
        )
    return waits * (unit_s or 1)
