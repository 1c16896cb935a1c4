"""`read_trips`: read the rows of a source, and clean them."""

import os
from collections.abc import Mapping

from waylore._core.display import log
from waylore._core.processes import refuse_if_forked
from waylore.trips.cleaning.assembly import assemble
from waylore.trips.formats import read_paths
from waylore.trips.model import Trips
from waylore.trips.options import ReadOptions
from waylore.trips.readers import frames
from waylore.trips.readers.table import read_table
from waylore.trips.rows import RowBuffer


def read_trips(
    source: object,
    *,
    columns: Mapping[str, str | None] | None = None,
    timezone: str | None = None,
    crs: str | None = None,
    datum: str = "wgs84",
    date_order: str | None = None,
    layer: str | None = None,
    cut: bool = True,
    gap_s: float | None = None,
    stop_s: float | None = None,
    stop_m: float = 50.0,
    encoding: str | None = None,
) -> Trips:
    """Read recorded trips in order of departure, and planned routes in the order of their rows.

    `Trips.reading` says what was inferred and dropped.

    Args:
        source: A file, folder or glob, a list of them, or a pandas, polars or GeoPandas frame.
        columns: Column names by role, such as {"lon": "x"}. An empty name leaves a role unfilled.
            "@file" or "@folder" makes that one's name the vehicle or the driver.
        timezone: The zone of times that state none; by default the one where each trip starts.
        crs: The coordinate system, such as "EPSG:32629"; by default the file's own, or degrees.
        datum: "wgs84", or China's "gcj02" or "bd09".
        date_order: "dmy", "mdy" or "ymd", for dates that are ambiguous.
        layer: The layer to read from a GeoPackage that has several, or a workbook's sheet.
        cut: Whether logs without trip ids are cut into trips, and GeoLife files at their labels.
        gap_s: The longest gap between fixes of a trip; by default 20 minutes, or an hour in GPX.
        stop_s: The shortest stop that ends a trip; by default 10 minutes, 20 in a log that names
            no driver or vehicle, and an hour in GPX.
        stop_m: The radius within which fixes count as one stop.
        encoding: That of delimited text, JSON and shapefiles, such as "cp1252"; by default UTF-8.
    """
    refuse_if_forked()
    options = ReadOptions.of(
        columns=columns,
        timezone=timezone,
        crs=crs,
        datum=datum,
        date_order=date_order,
        layer=layer,
        cut=cut,
        gap_s=gap_s,
        stop_s=stop_s,
        stop_m=stop_m,
        encoding=encoding,
    )
    rows = RowBuffer()
    paths = [source] if isinstance(source, str | os.PathLike) else source
    if isinstance(paths, list | tuple) and all(isinstance(p, str | os.PathLike) for p in paths):
        name = str(paths[0]) if len(paths) == 1 else "these files"
        read_paths(paths, options, rows)
    else:
        name = "the frame"
        read_table(frames.open_frame(source), name, options, rows)
    trips = assemble(rows, options, name)
    if dropped := trips.reading.dropped:
        kept = f"{len(trips.lon):,} of {trips.reading.rows_read:,}"
        reasons = ", ".join(f"{reason} ({count:,})" for reason, count in dropped.items())
        log.warning("Trips hold %s rows. Not in a trip: %s.", kept, reasons)
    return trips
