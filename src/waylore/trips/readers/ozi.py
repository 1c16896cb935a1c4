"""OziExplorer's .plt tracks. The day number is the time, in UTC; the text after it is optional."""

from pathlib import Path

import polars as pl

from waylore._io import limits
from waylore.errors import InputError
from waylore.trips.options import ReadOptions
from waylore.trips.readers.frames import as_recordings
from waylore.trips.readers.table import read_fixes
from waylore.trips.readers.times import read_times
from waylore.trips.rows import RowBuffer

_HEADER_LINES = 6


def is_ozi(path: Path) -> bool:
    """Whether a .plt file is OziExplorer's own, and not GeoLife's imitation of one."""
    with path.open("rb") as raw:
        return b"OziExplorer" in limits.unpacked(raw, path.suffix, path.name).read(16)


def read_ozi(path: Path, file: str, options: ReadOptions, rows: RowBuffer) -> None:
    """Append the track as one recording."""
    with path.open("rb") as raw:
        lines = limits.whole(limits.unpacked(raw, path.suffix, file), file).splitlines()
    datum = b"".join(lines[1:2]).decode("latin-1").split(",")[0].strip()
    if datum.upper().replace(" ", "") != "WGS84" and options.crs is None:
        raise InputError(f"{file} has the datum {datum[:40]!r}. Name its system with `crs=`.")
    text = pl.Series([line.decode("latin-1") for line in lines[_HEADER_LINES:]], dtype=pl.String)
    cells = text.filter(text.str.strip_chars() != "").str.split_exact(",", 4).struct
    days = cells[4].str.strip_chars().cast(pl.Float64, strict=False)
    seconds = read_times(days.set(days <= 0, None), "serial")["time"]
    time = (seconds * 1000).round().cast(pl.Int64, strict=False).cast(pl.Datetime("ms"))
    fixes = pl.DataFrame({"lon": cells[1], "lat": cells[0], "time_utc": time})
    read_fixes([as_recordings(fixes)], file, options, rows)
