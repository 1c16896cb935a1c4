"""`matrix` and `isochrones`."""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from waylore.cli.options import MapFlags, ReadFlags, Table
from waylore.errors import InputError

if TYPE_CHECKING:
    import polars as pl

    from waylore.city import City
    from waylore.model.model import Model
    from waylore.trips import Trips

Points = Annotated[
    str, Argument(metavar="POINTS", help="A file with a row for each: id, lon, lat.")
]
TimeModel = Annotated[
    Path | None, Option(help="A travel-time model. [default: speed limits and general rules]")
]
Departure = Annotated[
    str,
    Option(metavar="TIME", help="Such as 2026-03-02T08:30, in local time unless it has a zone."),
]


def matrix(
    points: Points,
    output: Annotated[Path, Option("--output", "-o", help=".parquet, .csv or .xlsx.")],
    *,
    to: Annotated[
        str | None, Option(metavar="POINTS", help="Other points as destinations.")
    ] = None,
    mapping: MapFlags,
    model: TimeModel = None,
    departure: Departure = "now",
    reading: ReadFlags,
) -> None:
    """Write the travel time and distance between each pair of points."""
    from waylore._io.tables import is_layer
    from waylore.workflows import dispatch

    if is_layer(output):
        raise InputError("A matrix has no places to draw; write a .parquet or .csv file.")
    loaded, city, (origins, *others) = _read(
        [points, *filter(None, [to])], output, model, mapping, reading
    )
    options: dict[str, Any] = {
        "to": others[0] if others else None,
        "departure": departure,
        "jobs": mapping.jobs,
    }
    _write(dispatch.matrix(origins, city, model=loaded, **options), output, city)


def isochrones(
    points: Points,
    output: Table,
    *,
    minutes: Annotated[str, Option(metavar="M,M...", help="The time limits.")] = "5,10,15",
    mapping: MapFlags,
    model: TimeModel = None,
    departure: Departure = "now",
    reading: ReadFlags,
) -> None:
    """Write the areas that can be reached from each point within so many minutes."""
    from waylore.workflows import dispatch

    try:
        limits = [float(one) for one in minutes.split(",")]
    except ValueError as error:
        raise InputError(f"--minutes takes numbers such as 5,10,15; not {minutes!r}.") from error
    loaded, city, [origins] = _read([points], output, model, mapping, reading)
    areas = dispatch.isochrones(origins, city, minutes=limits, model=loaded, departure=departure)
    _write(areas, output, city)


def _read(
    files: list[str], output: Path, folder: Path | None, mapping: MapFlags, reading: ReadFlags
) -> "tuple[Model | None, City, list[Trips]]":
    from waylore import api
    from waylore._io.tables import check_table_path
    from waylore.city import read_city
    from waylore.trips import Trips
    from waylore.trips.options import POINTS
    from waylore.workflows.dispatch import MARGIN_M

    mapping.require()
    check_table_path(output, [*files, *mapping.files])
    if reading.timezone is not None:
        raise InputError("Give the zone in --departure, as in 2026-03-02T08:30+01:00.")
    model = None if folder is None else api.load(folder)
    if model is not None and model.pipeline.coverage is not None:
        mapping = replace(mapping, profile=mapping.profile or model.pipeline.coverage.profile)
    columns = [*(f"{role}={name}" for role, name in POINTS.items()), *(reading.column or ())]
    points = [replace(reading, column=columns, cut=False).trips([file]) for file in files]
    assert mapping.map is not None
    around, profile = Trips.join(points).box.grown(MARGIN_M), mapping.profile or "car"
    city = read_city(mapping.map, around=around, profile=profile, pois=mapping.pois)
    return model, city, points


def _write(table: "pl.DataFrame", output: Path, city: "City") -> None:
    from waylore._io.tables import write_table
    from waylore.batch.partitions import written

    write_table(table, output, city.credit)
    print(written(output, [table["status"].cast(str).value_counts()]))
