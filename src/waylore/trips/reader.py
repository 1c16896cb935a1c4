"""`read_trips`: any source of fixes to `Trips`."""

import os
from collections.abc import Mapping

from waylore._core.display import log
from waylore.trips.assembly import assemble
from waylore.trips.frames import open_frame
from waylore.trips.model import Trips
from waylore.trips.options import Options
from waylore.trips.rows import Rows
from waylore.trips.sources import read_paths
from waylore.trips.tabular import read_table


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
) -> Trips:
    """Read trips, in order of departure. `Trips.reading` says what was inferred and dropped.

    Args:
        source: A file, folder or glob, a list of them, or a pandas, polars or GeoPandas frame.
        columns: Column names by role (see `options.ROLES`). An empty name leaves a role unfilled.
        timezone: The zone of times that state none; by default the place's.
        crs: The coordinate system, such as "EPSG:32629"; by default the file's own, or degrees.
        datum: "wgs84", or China's "gcj02" or "bd09".
        date_order: "dmy", "mdy" or "ymd", for dates that do not settle it themselves.
        layer: The layer to read from a GeoPackage that has several.
        cut: Whether logs without trip ids are cut into trips, and GeoLife files at their labels.
        gap_s: A longer silence ends a trip; by default 20 minutes, or an hour in a GPX track.
        stop_s: So does this long in one place; by default 10 minutes, 20 in a log that names no
            driver or vehicle, and an hour in a GPX track.
        stop_m: The radius of one place.
    """
    crs = None if crs is None else str(crs)
    datum = datum.lower().replace("-", "")
    timezone = None if timezone is None else str(timezone)
    named = {role: None if name is None else str(name) for role, name in (columns or {}).items()}
    options = Options(named, timezone, crs, datum, date_order, layer, cut, gap_s, stop_s, stop_m)
    rows = Rows()
    paths = [source] if isinstance(source, str | os.PathLike) else source
    if isinstance(paths, list | tuple) and all(isinstance(p, str | os.PathLike) for p in paths):
        name = str(paths[0]) if len(paths) == 1 else "these files"
        read_paths(paths, options, rows)
    else:
        name, table = "the frame", open_frame(source)
        read_table(table.batches, name, table.crs, options, rows)
    trips = assemble(rows, options, name)
    if dropped := trips.reading.dropped:
        reasons = ", ".join(f"{reason} ({count:,})" for reason, count in dropped.items())
        log.warning(
            "Kept %s of %s rows. Dropped: %s.",
            f"{len(trips.lon):,}",
            f"{trips.reading.rows_read:,}",
            reasons,
        )
    return trips
