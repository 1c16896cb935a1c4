"""The options of `read_trips`."""

from collections.abc import Mapping
from dataclasses import dataclass

from waylore.errors import InputError
from waylore.trips.clock import zone_named

_ROLES = (
    *("trip_id", "time", "date", "departure", "lon", "lat", "geometry"),
    *("driver", "vehicle", "mode", "occupied"),
    *("origin_lon", "origin_lat", "destination_lon", "destination_lat"),
    *("heading_deg", "speed_mps", "accuracy_m", "wait_s"),
)
UNTIMED = dict.fromkeys(("time", "date", "departure", "occupied", "wait_s"), "")
"""The `columns` that read positions only, so that times and occupancy raise no errors."""
ANY_ID = "(any id)"
POINTS = UNTIMED | {"trip_id": ANY_ID, "driver": "", "vehicle": "", "mode": ""}
"""The `columns` that read each row as a place, under whatever id or name it has."""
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

    def __post_init__(self) -> None:
        for role in self.columns:
            _check_choice("A role in `columns=`", role, _ROLES)
        _check_choice("`datum=`", self.datum, _DATUMS)
        if self.date_order is not None:
            _check_choice("`date_order=`", self.date_order, DATE_ORDERS)
        if self.timezone is not None:
            zone_named(self.timezone)
        for name in ("gap_s", "stop_s", "stop_m"):
            if (limit := getattr(self, name)) is not None and not limit > 0:
                raise InputError(f"`{name}=` must be above zero, not {limit}.")


def _check_choice(what: str, value: str, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise InputError(f"{what} must be one of {', '.join(choices)}, not {value!r}.")
