"""What the user may say about a source."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import timedelta, timezone, tzinfo
from zoneinfo import ZoneInfo, available_timezones

from waylore.errors import InputError
from waylore.trips.datum import DATUMS

ROLES = (
    *("trip_id", "time", "date", "departure", "lon", "lat", "geometry"),
    *("driver", "vehicle", "mode", "occupied"),
)
UNTIMED = dict.fromkeys(("time", "date", "departure", "occupied"), "")
"""Columns for a reading that needs only positions, and so asks nothing about dates or vehicles."""
DATE_ORDERS = ("dmy", "mdy", "ymd")


@dataclass(frozen=True)
class Options:
    """The keywords of `read_trips`, checked."""

    columns: Mapping[str, str | None]
    timezone: str | None
    crs: str | None
    datum: str
    date_order: str | None
    layer: str | None
    cut: bool
    gap_s: float | None
    stop_s: float | None
    stop_m: float

    def __post_init__(self) -> None:
        for role in self.columns:
            _check_choice("The ROLE in --column ROLE=NAME", role, ROLES)
        _check_choice("--datum", self.datum, DATUMS)
        if self.date_order is not None:
            _check_choice("--date-order", self.date_order, DATE_ORDERS)
        if self.timezone is not None:
            zone_named(self.timezone)
        limits = {"--gap-s": self.gap_s, "--stop-s": self.stop_s, "--stop-m": self.stop_m}
        for flag, limit in limits.items():
            if limit is not None and not limit > 0:
                raise InputError(f"{flag} must be above zero, not {limit}.")


def zone_named(name: str) -> tzinfo:
    """A zone from its name in any case, or from an offset such as +08:00 or UTC-3."""
    if offset := re.fullmatch(r"(?i)(?:UTC|GMT)?([+-])(0?\d|1[0-4])(?::?([0-5]\d))?", name):
        ahead = timedelta(hours=int(offset[2]), minutes=int(offset[3] or 0))
        return timezone(-ahead if offset[1] == "-" else ahead)
    try:
        return ZoneInfo(name)
    except (KeyError, ValueError, OSError):
        for known in available_timezones():
            if known.lower() == name.lower():
                return ZoneInfo(known)
    raise InputError(f"--timezone takes a zone such as Europe/Lisbon, UTC or +08:00, not {name!r}.")


def _check_choice(what: str, value: str, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise InputError(f"{what} must be one of {', '.join(choices)}, not {value!r}.")
