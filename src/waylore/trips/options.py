"""The options of `read_trips`."""

import codecs
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Self

from waylore.errors import InputError
from waylore.trips.clock import zone_named

_ROLES = (
    *("trip_id", "time", "date", "departure", "lon", "lat", "geometry"),
    *("lat_lon", "lon_lat", "zone", "service_date"),
    *("driver", "vehicle", "mode", "occupied"),
    *("origin_lon", "origin_lat", "destination_lon", "destination_lat"),
    *("heading_deg", "speed_mps", "accuracy_m", "wait_s"),
)
UNTIMED = dict.fromkeys(("time", "date", "departure", "occupied", "wait_s"), "")
"""The `columns` that read positions only, so that times and occupancy raise no errors."""
ANY_ID = "(any id)"
POINTS = UNTIMED | {"trip_id": ANY_ID, "driver": "", "vehicle": "", "mode": ""}
"""The `columns` that read each row as a place, under whatever id or name it has."""
FILE_NAME, FOLDER_NAME = "@file", "@folder"
"""In place of a column's name, these make the file's or its folder's name the vehicle or driver."""
DATE_ORDERS = ("dmy", "mdy", "ymd")
_DATUMS = ("wgs84", "gcj02", "bd09")


@dataclass(frozen=True)
class ReadOptions:
    """The validated keywords of `read_trips`."""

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
    encoding: str | None = None
    owners: Mapping[str, str] = field(default_factory=dict)
    """The roles that `FILE_NAME` or `FOLDER_NAME` fills."""

    @classmethod
    def of(
        cls,
        columns: Mapping[str, object] | None,
        timezone: object,
        crs: object,
        datum: str,
        **others: Any,
    ) -> Self:
        """From the keywords as a caller gives them."""
        named = {role: _as_text(name) for role, name in (columns or {}).items()}
        owners = {
            role: str(name) for role, name in named.items() if name in (FILE_NAME, FOLDER_NAME)
        }
        named |= dict.fromkeys(owners, "")
        datum = datum.lower().replace("-", "")
        return cls(named, _as_text(timezone), _as_text(crs), datum, owners=owners, **others)

    @property
    def codec(self) -> str:
        return self.encoding or "utf-8"

    def __post_init__(self) -> None:
        for role in self.columns:
            _check_choice("A role in `columns=`", role, _ROLES)
        _check_choice("`datum=`", self.datum, _DATUMS)
        if self.date_order is not None:
            _check_choice("`date_order=`", self.date_order, DATE_ORDERS)
        for role, name in self.owners.items():
            _check_choice(f"The role of {name}", role, ("vehicle", "driver"))
        try:
            "".encode(codecs.lookup(self.codec).name)
        except LookupError:
            raise InputError(
                f"`encoding=` takes a name such as cp1252, utf-16 or gbk, not {self.codec!r}."
            ) from None
        if self.timezone is not None:
            zone_named(self.timezone)
        for name in ("gap_s", "stop_s", "stop_m"):
            if (limit := getattr(self, name)) is not None and not limit > 0:
                raise InputError(f"`{name}=` must be above zero, not {limit}.")


def _as_text(value: object) -> str | None:
    return None if value is None else str(value)


def _check_choice(what: str, value: str, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise InputError(f"{what} must be one of {', '.join(choices)}, not {value!r}.")
