"""`download porto` and `download map`."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

from typer import Argument, Option, Typer

from waylore.cli.options import Reading, with_groups

app = Typer(no_args_is_help=True, help="Fetch public trips, or a map for yours.")

Mirror = Annotated[
    str | None, Option(metavar="URL", help="Another server, with the same paths as the usual one.")
]


@app.command()
def porto(
    output: Annotated[
        Path | None, Option("--output", "-o", help="A .csv file or a folder. [default: porto.csv]")
    ] = None,
    mirror: Mirror = None,
) -> None:
    """Fetch 1.7 million taxi trips from UCI: 0.5 GB to download, 1.9 GB unpacked."""
    from waylore.datasets import download_porto

    print(download_porto(output, mirror=mirror))


@app.command("map")
@with_groups
def extract(
    # A shell turns `--for *.gpx` into one value of the option, and arguments.
    more: Annotated[list[str] | None, Argument(metavar="TRIPS", hidden=True)] = None,
    *,
    sources: Annotated[
        list[str] | None, Option("--for", metavar="TRIPS", help="Track files, folders or globs.")
    ] = None,
    output: Annotated[
        Path | None,
        Option("--output", "-o", help="A .pbf file or a folder. [default: REGION.osm.pbf]"),
    ] = None,
    region: Annotated[
        str | None, Option(metavar="ID", help="Fetch this extract, such as us/california.")
    ] = None,
    mirror: Mirror = None,
    reading: Reading,
) -> None:
    """Fetch the smallest Geofabrik extract that covers the trips. No position is sent."""
    from waylore.datasets import download_map
    from waylore.trips.options import UNTIMED

    named = [*(sources or ()), *(more or ())]
    columns = [*(f"{role}=" for role in UNTIMED), *(reading.column or ())]
    trips = replace(reading, column=columns).trips(named) if named else None
    print(download_map(trips, output, region=region, mirror=mirror))
