"""`stays`, `summary` and `flows`."""

from collections.abc import Collection, Sequence
from functools import partial
from typing import TYPE_CHECKING

import polars as pl

from waylore._core.options import check_count, listed
from waylore._io.files import PathLike, as_path
from waylore.errors import InputError, ModelError
from waylore.matching import MatchedTrips
from waylore.mobility.logs import FleetRecord, between_trips
from waylore.mobility.stays import StayRules, find_stays, place_table, stay_table, with_places
from waylore.trips import Trips, read_trips

if TYPE_CHECKING:
    from waylore.city import City
    from waylore.model.model import Model

_CELL_M = 1_000.0


def stays(
    trips: object,
    city: "City | PathLike | None" = None,
    *,
    radius_m: float = 100.0,
    min_s: float = 300.0,
    max_gap_s: float | None = None,
    preset: str = "waylore",
    places: bool = False,
    diary: bool = False,
    model: "Model | PathLike | None" = None,
) -> pl.DataFrame:
    """Where each driver stayed and for how long, with a number for each recurring place.

    Args:
        trips: Matched trips, trips, or anything that `read_trips` takes.
        city: A map, which helps to tell the modes of a diary.
        radius_m: How far a stay reaches from its first fix.
        min_s: The shortest stay.
        max_gap_s: The longest time without fixes in a stay; by default four days.
        preset: "trackintel" finds that library's stay points, with its gap of 15 minutes.
        places: Give a row for each place instead.
        diary: Give a row for each stay, leg and gap instead.
        model: A mode model, or its folder, for a diary; by default general rules.
    """
    rules = StayRules(radius_m, min_s, max_gap_s, preset)
    if places and diary:
        raise InputError("Choose `places=True` or `diary=True`, not both.")
    if not diary and (city is not None or model is not None):
        raise InputError("Stays need neither `city=` nor `model=`, unless `diary=True`.")
    if diary:
        return _diary(trips, city, rules, model)
    fleet = FleetRecord(_read(trips))
    table = pl.concat(find_stays(logs, rules).frame() for logs in fleet.logs())
    table = with_places(table, radius_m)
    return fleet.labelled(place_table(table) if places else stay_table(table))


def _diary(
    trips: object,
    city: "City | PathLike | None",
    rules: StayRules,
    model: "Model | PathLike | None",
) -> pl.DataFrame:
    from waylore.engines.registry import AUTO, find_engine
    from waylore.model.files import read_pipeline, unfitted_pipeline
    from waylore.model.model import Model
    from waylore.tasks.mode import TASK
    from waylore.workflows.diary import diary_table, leg_rows

    if model is None:
        model = Model(unfitted_pipeline(TASK, find_engine(AUTO)))
    elif not isinstance(model, Model):
        model = Model(read_pipeline(as_path(model, "model")))
    if model.task is not TASK:
        raise ModelError(f"A diary needs a model for {TASK.name}, not for {model.task.name}.")
    fleet = FleetRecord(_read(trips))
    modes = partial(model.predict, city=_map_for(fleet, city))
    frames, legs = [], []
    for logs in fleet.logs():
        found = find_stays(logs, rules)
        frames.append(found.frame())
        legs.append(leg_rows(found, modes))
    return fleet.labelled(diary_table(with_places(pl.concat(frames), rules.radius_m), legs))


def summary(
    trips: object,
    city: "City | PathLike | None" = None,
    *,
    by: str | Sequence[str] = ("driver", "day"),
    jobs: int | None = None,
) -> pl.DataFrame:
    """Trips, whole distance, and driving, idle, vacant and parked time.

    `by` takes any of driver, day, week and month. Without a map, distances are the straight lines
    between fixes.
    """
    from waylore.mobility.summary import GROUPS, summary_table

    groups = _groups(by, GROUPS)
    check_count("jobs", jobs, 1)
    fleet = FleetRecord(_read(trips))
    city = trips.city if city is None and isinstance(trips, MatchedTrips) else city
    return summary_table(fleet, _map_for(fleet, city), groups, jobs)


def flows(
    trips: object,
    zones: object = None,
    *,
    zone_column: str | None = None,
    cell_m: float | None = None,
    by: str | Sequence[str] = (),
    totals: bool = False,
) -> pl.DataFrame:
    """Count the trips from each zone to each other one.

    Args:
        trips: Matched trips, trips, or anything that `read_trips` takes.
        zones: A layer of polygons, or a GeoPandas frame; by default a grid.
        zone_column: The column that names the zones; by default the first that tells them apart.
        cell_m: The side of the grid's squares; by default 1,000.
        by: Any of hour, period, day_type and day, of the departure in local time; driver and mode.
        totals: Give a row for each zone instead, with its departures and arrivals.
    """
    from waylore.mobility.flows import GROUPS, flow_table, zone_table, zoned_trips
    from waylore.mobility.zones import in_grid, in_polygons, read_zones

    groups = _groups(by, GROUPS)
    if zones is None:
        if zone_column is not None:
            raise InputError("`zone_column=` needs `zones=`.")
        if cell_m is not None and not 1 <= cell_m <= 1e6:
            raise InputError(f"`cell_m=` must be from 1 to 1,000,000, not {cell_m}.")
        locate = partial(in_grid, cell_m or _CELL_M)
    elif cell_m is not None:
        raise InputError("Choose `zones=` or `cell_m=`, not both.")
    else:
        locate = partial(in_polygons, read_zones(zones), zone_column)
    read = _read(trips)
    table = (zone_table if totals else flow_table)(*zoned_trips(read, locate, groups), groups)
    return table.with_columns(simulated=True) if read.simulated else table


def _groups(by: str | Sequence[str], choices: Collection[str]) -> list[str]:
    """The names in a list, or in text with commas."""
    given = (name.strip() for one in listed(by) for name in str(one).split(","))
    names = list(dict.fromkeys(name.lower().replace("-", "_") for name in given if name))
    if unknown := [name for name in names if name not in choices]:
        hint = " A vehicle is the driver, unless a column names one." * (unknown[0] == "vehicle")
        raise InputError(f"`by=` takes {', '.join(choices)}; not {unknown[0]!r}.{hint}")
    return names


def _read(trips: object) -> Trips:
    if isinstance(trips, MatchedTrips):
        return trips.trips
    return trips if isinstance(trips, Trips) else read_trips(trips)


def _map_for(fleet: FleetRecord, city: "City | PathLike | None") -> "City | None":
    """The map, read around the fixes between trips as well, and checked against the trips."""
    if city is None:
        return None
    from waylore.model.inputs import as_dataset

    return as_dataset(fleet.trips, city, also_around=[between_trips(fleet.trips)]).map
