"""Data frames and Arrow batches, as batches of rows with their coordinate system."""

import re
import sys
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import polars as pl

from waylore._io import limits
from waylore.errors import InputError
from waylore.trips.rows import BATCH_ROWS

_BATCH_BYTES = 32 * limits.MB
_DBF = (".dbf", ".DBF")
ATTRIBUTE = "\0"
"""Starts the name of a column in which a reader states one of the attributes of `rows.py`."""


class NoPositionsError(InputError):
    """A file holds no fixes or lines. In a folder, it may just be about something else."""


class TableBatches(NamedTuple):
    """Batches of rows, and the coordinate system of their `geometry` if it is not WGS84."""

    batches: Iterable[pl.DataFrame]
    crs: str | None = None

    def whole(self) -> pl.DataFrame:
        return pl.concat(list(self.batches) or [pl.DataFrame()])


@contextmanager
def read_errors(file: object, *kinds: type[Exception]) -> Iterator[None]:
    """Raise the usual errors of a damaged file, and any further `kinds`, as `InputError`."""
    kinds += (OSError, EOFError, ValueError, zlib.error)
    try:
        yield
    except InputError:
        raise
    except kinds as error:
        reason = getattr(error, "strerror", None) or re.split("[;\n]", str(error))[0]
        name = getattr(error, "filename", None) or file
        raise InputError(f"Cannot read {name}: {reason}") from error


def arrow_batches(reads: Iterable[Any], shape: str | None, path: Path) -> Iterator[pl.DataFrame]:
    """Regroup Arrow batches into frames of bounded size. `shape` names the geometry column."""
    held: list[pl.DataFrame] = []
    rows, held_bytes, total_bytes, size = 0, 0, 0, path.stat().st_size
    if path.suffix.lower() == ".shp":  # its attributes are in the .dbf file
        size += sum(p.stat().st_size for p in map(path.with_suffix, _DBF) if p.is_file())
    for read in reads:
        read.validate(full=True)  # polars trusts Arrow's offsets and UTF-8
        for number, cells in enumerate(read.columns):
            if hasattr(cells, "dictionary_decode"):
                read = read.set_column(number, read.schema.names[number], cells.dictionary_decode())
        total_bytes += (read_bytes := read.get_total_buffer_size())
        limits.check_expansion(total_bytes, size, path)
        if held and (rows + len(read) > BATCH_ROWS or held_bytes > _BATCH_BYTES):
            yield pl.concat(held, rechunk=True)
            held, rows, held_bytes = [], 0, 0
        if len(read):
            held.append(_from_arrow(read, shape))
            rows, held_bytes = rows + len(read), held_bytes + read_bytes
    if held:
        yield pl.concat(held, rechunk=True)


def as_recordings(fixes: pl.DataFrame) -> pl.DataFrame:
    """Mark fixes as started and stopped by someone: one recording, or each `part` by its `name`."""
    attributes = {
        "log": pl.col("name") if "name" in fixes.columns else pl.lit(""),
        "part": pl.col("part") if "part" in fixes.columns else pl.lit(0),
        "recorded": pl.lit(True),
    }
    marked = (value.alias(ATTRIBUTE + name) for name, value in attributes.items())
    return fixes.with_columns(marked).drop("name", "part", strict=False)


def open_frame(frame: Any) -> TableBatches:
    """A polars, pandas or GeoPandas frame."""
    if isinstance(frame, pl.LazyFrame):
        return TableBatches(frame.collect_batches(chunk_size=BATCH_ROWS))
    if isinstance(frame, pl.DataFrame):
        return TableBatches(frame.iter_slices(BATCH_ROWS))
    pandas = sys.modules.get("pandas")
    if pandas is None or not isinstance(frame, pandas.DataFrame):
        raise InputError(f"Trips come from paths or a data frame, not from {type(frame).__name__}.")
    columns = {str(name): _from_pandas(cells) for name, cells in frame.items()}
    for level, name in enumerate(frame.index.names):
        index = frame.index.get_level_values(level)
        if name is not None or index.dtype.kind == "M":
            name = "time" if name is None else str(name)
            columns.setdefault(name, _from_pandas(index.to_series()))
    crs = None
    if shape := getattr(frame, "active_geometry_name", None):
        columns["geometry"] = columns.pop(shape)
        crs = frame.crs.to_string() if frame.crs else None
    return TableBatches(pl.DataFrame(columns).iter_slices(BATCH_ROWS), stated_crs(crs))


def _from_pandas(cells: Any) -> pl.Series:
    if cells.dtype.name == "geometry":
        import shapely

        return pl.Series(shapely.to_wkb(cells.to_numpy()).tolist(), dtype=pl.Binary)
    if getattr(cells.dtype, "tz", None) is not None:
        cells = cells.dt.tz_convert("UTC")
    try:
        return pl.Series(pl.from_pandas(cells))
    except (TypeError, ValueError, NotImplementedError, OverflowError):  # objects of mixed types
        return pl.Series(pl.from_pandas(cells.astype("string")))


def _from_arrow(rows: Any, shape: str | None) -> pl.DataFrame:
    """A frame of plain columns, without the extension types that mark geometry and JSON."""
    columns = {
        name: pl.Series(pl.from_arrow(cells))
        for name, cells in zip(rows.schema.names, rows.columns, strict=True)
    }
    if shape in columns:
        columns["geometry"] = columns.pop(shape)
    extended = {n: c for n, c in columns.items() if isinstance(c.dtype, pl.BaseExtension)}
    return pl.DataFrame(columns | {name: cells.ext.storage() for name, cells in extended.items()})


def stated_crs(crs: str | None) -> str | None:
    """The CRS, or None for WGS84 degrees and for GeoPackage's undefined systems."""
    plain = crs in (None, "OGC:CRS84", "EPSG:4326", "EPSG:4979") or "Undefined" in str(crs)[:40]
    return None if plain else crs
