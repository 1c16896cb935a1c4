"""What the `roads` commands share: reading a whole map, and writing a table or a page on it."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from waylore.cli.options import Mapping
from waylore.errors import InputError

if TYPE_CHECKING:
    import polars as pl

    from waylore.city import City

MAP_HELP = "An OSM extract, or a layer of road lines."
MapFile = Annotated[Path, Argument(metavar="MAP", help=MAP_HELP)]
Table = Annotated[Path, Option("--output", "-o", help=".parquet, .csv, .geojson or .gpkg.")]
Report = Annotated[
    Path | None, Option(metavar="PAGE.html", help="Write a page with a map of the results too.")
]


@dataclass(frozen=True)
class Roads:
    """How to read the maps."""

    box: Annotated[
        str | None, Option(metavar="W,S,E,N", help="Read only this part of MAP, in degrees.")
    ] = None
    jobs: Annotated[int | None, Option(min=1, help="Threads. [default: one for each core]")] = None

    def __post_init__(self) -> None:
        Mapping(jobs=self.jobs)  # caps the libraries' threads

    def city(self, path: Path, pois: Path | None = None, *, whole: bool = False) -> "City":
        from waylore._core.geometry import Box
        from waylore.city import read_city

        try:
            box = None if whole or self.box is None else Box(*map(float, self.box.split(",")))
        except (TypeError, ValueError) as error:
            raise InputError(
                f"--box takes west,south,east,north, such as -8.7,41.1,-8.5,41.2; not {self.box!r}."
            ) from error
        return read_city(path, around=box, pois=pois)


def check_output(output: Path, *inputs: Path | str | None) -> None:
    """Refuse, before any work, a table of no known format or one that would replace an input."""
    from waylore._io.tables import check_table_path

    check_table_path(output, [path for path in inputs if path])


def write_roads(table: "pl.DataFrame", path: Path, city: "City") -> None:
    """CSV has nowhere but a column to keep the credit."""
    import polars as pl

    from waylore._io.tables import write_table

    if path.suffix.lower() == ".csv" and city.credit:
        table = table.with_columns(attribution=pl.lit(city.credit))
    write_table(table, path, city.credit)


def check_report(path: Path | None) -> None:
    """Refuse, before any work, a name that is not a page's."""
    if path is not None:
        from waylore.report.templates import check_page_path

        check_page_path(path)


def write_report(table: "pl.DataFrame", path: Path | None, city: "City", seed: int) -> None:
    """If one was asked for. It is named on standard error, which leaves JSON output whole."""
    if path is not None:
        from waylore._core.progress import log
        from waylore.report.roads.page import report_roads

        report_roads(table, city, path, seed=seed)
        log.info("Report: %s", path)
