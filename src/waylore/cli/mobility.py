"""`stays`, `summary` and `flows`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from typer import Option

from waylore.cli.options import MapFlags, ReadFlags, Sources, Table
from waylore.errors import InputError

if TYPE_CHECKING:
    import polars as pl

    from waylore.city import City
    from waylore.trips import Trips


def stays(
    sources: Sources,
    output: Table,
    *,
    radius_m: Annotated[float, Option(help="How far a stay reaches from its first fix.")] = 100.0,
    min_s: Annotated[float, Option(help="The shortest stay, in seconds.")] = 300.0,
    max_gap_s: Annotated[
        float | None, Option(help="The longest time without fixes in a stay. [default: 4 days]")
    ] = None,
    preset: Annotated[
        Literal["waylore", "trackintel"], Option(help="Whose rules apply to gaps and drift.")
    ] = "waylore",
    places: Annotated[bool, Option("--places", help="Write a row for each place.")] = False,
    diary: Annotated[
        bool, Option("--diary", help="Write a row for each stay, leg and gap.")
    ] = False,
    model: Annotated[
        Path | None, Option(help="A mode model for the diary. [default: general rules]")
    ] = None,
    mapping: MapFlags,
    reading: ReadFlags,
) -> None:
    """Write where each driver stayed, the places that recur, or a diary."""
    from waylore._io.tables import check_table_path
    from waylore.workflows import mobility

    check_table_path(output, [*sources, *mapping.files])
    trips = reading.trips(sources)
    options: dict[str, Any] = {"radius_m": radius_m, "min_s": min_s, "max_gap_s": max_gap_s}
    options |= {"preset": preset, "places": places, "diary": diary, "model": model}
    _write(mobility.stays(trips, _city(mapping, trips), **options), output)


def summary(
    sources: Sources,
    output: Annotated[Path, Option("--output", "-o", help=".parquet, .csv or .xlsx.")],
    *,
    by: Annotated[
        str, Option(metavar="NAME,...", help="Any of driver, day, week and month.")
    ] = "driver,day",
    mapping: MapFlags,
    reading: ReadFlags,
) -> None:
    """Write trips, distance, and driving, idle and vacant time, by driver and day."""
    from waylore._io.tables import check_table_path, is_layer
    from waylore.workflows import mobility

    if is_layer(output):
        raise InputError("A summary has no places to draw; write a .parquet, .csv or .xlsx file.")
    check_table_path(output, [*sources, *mapping.files])
    trips = reading.trips(sources)
    _write(mobility.summary(trips, _city(mapping, trips), by=by, jobs=mapping.jobs), output)


def flows(
    sources: Sources,
    output: Table,
    *,
    zones: Annotated[Path | None, Option(help="A layer of polygons. [default: a grid]")] = None,
    zone_column: Annotated[str | None, Option(help="The column that names the zones.")] = None,
    cell_m: Annotated[
        float | None, Option(help="The side of the grid's squares. [default: 1000]")
    ] = None,
    by: Annotated[
        str, Option(metavar="NAME,...", help="Any of hour, period, day_type, day, driver and mode.")
    ] = "",
    totals: Annotated[bool, Option("--totals", help="Write a row for each zone.")] = False,
    reading: ReadFlags,
) -> None:
    """Write the trips from each zone to each other one."""
    from waylore._io.tables import check_table_path
    from waylore.workflows import mobility

    check_table_path(output, [*sources, *filter(None, [zones])])
    options: dict[str, Any] = {"zone_column": zone_column, "cell_m": cell_m, "totals": totals}
    _write(mobility.flows(reading.trips(sources), zones, by=by, **options), output)


def _city(mapping: MapFlags, trips: "Trips") -> "City | None":
    from waylore.mobility.logs import between_trips
    from waylore.trips import Trips

    if mapping.map is None:
        return None
    return mapping.city(Trips.join([trips, between_trips(trips)]))


def _write(table: "pl.DataFrame", output: Path) -> None:
    from waylore._core.display import counted
    from waylore._io.tables import write_table

    write_table(table, output)
    print(f"{counted(len(table), 'row')}: {output}")
