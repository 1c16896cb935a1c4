"""Parquet files, spatial layers and data frames, as batches with their coordinate system."""

import json
import sys
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote

import polars as pl

from waylore.errors import InputError
from waylore.trips.rows import BATCH_ROWS


class Table(NamedTuple):
    """Rows, and the coordinate system of their `geometry` column if it is not WGS84."""

    batches: Iterable[pl.DataFrame]
    crs: str | None = None


def open_parquet(path: Path, reached: Callable[[float], object]) -> Table:
    """A Parquet or GeoParquet file, with the columns that folders such as driver=7 stand for."""
    import pyarrow.parquet

    parquet = pyarrow.parquet.ParquetFile(path, pre_buffer=False, buffer_size=1 << 20)
    geo = json.loads((parquet.metadata.metadata or {}).get(b"geo", b"{}"))
    shape = geo.get("primary_column")
    crs = geo.get("columns", {}).get(shape, {}).get("crs", "OGC:CRS84")
    names = parquet.schema_arrow.names
    partitions = dict(part.split("=", 1) for part in path.parent.parts if "=" in part)
    added = {
        name: pl.lit(unquote(value)) for name, value in partitions.items() if name not in names
    }

    def batches() -> Iterator[pl.DataFrame]:
        done = 0
        for batch in parquet.iter_batches(BATCH_ROWS):
            yield _from_arrow(batch, shape).with_columns(**added)
            done += len(batch)
            reached(done / parquet.metadata.num_rows)

    return Table(batches(), _stated(json.dumps(crs) if isinstance(crs, dict) else crs))


def open_layer(path: Path, file: str, layer: str | None) -> Table:
    """A layer of a GeoPackage, GeoJSON file or shapefile."""
    import pyogrio

    try:
        layers = [name for name, shape in pyogrio.list_layers(path) if shape is not None]
        if layer not in layers and (layer is not None or len(layers) != 1):
            raise InputError(f"Choose a layer of {file} with --layer. It has: {', '.join(layers)}.")
        # As text, times keep their zone or their lack of one, and dates their order.
        as_text = {"DATE_AS_STRING": "YES"} if path.suffix.lower().endswith("json") else {}
        meta, table = pyogrio.read_arrow(
            path, layer=layer or layers[0], return_fids=True, datetime_as_string=True, **as_text
        )
    except (pyogrio.errors.DataSourceError, pyogrio.errors.DataLayerError) as error:
        raise InputError(f"Cannot read {file}: {str(error).split(';')[0]}") from error
    if as_text:
        _check_features(path.read_bytes(), len(table), file)
    shape = meta["geometry_name"] or "wkb_geometry"
    return Table(_from_arrow(table, shape).iter_slices(BATCH_ROWS), _stated(meta["crs"]))


def _check_features(content: bytes, read: int, file: str) -> None:
    """GDAL passes over, without a word, any member of a collection that is not typed Feature."""
    if content.count(b'"geometry"') <= read or b'"FeatureCollection"' not in content:
        return
    features = json.loads(content).get("features", [])
    if len(features) > read:
        raise InputError(
            f"Only {read:,} of the {len(features):,} features in {file} can be read. "
            'Each needs "type": "Feature".'
        )


def open_frame(frame: object) -> Table:
    """A polars, pandas or GeoPandas frame."""
    if isinstance(frame, pl.LazyFrame):
        return Table(frame.collect_batches(chunk_size=BATCH_ROWS))
    if isinstance(frame, pl.DataFrame):
        return Table(frame.iter_slices(BATCH_ROWS))
    pandas = sys.modules.get("pandas")
    if pandas is None or not isinstance(frame, pandas.DataFrame):
        raise InputError(f"Trips come from paths or a data frame, not from {type(frame).__name__}.")
    return _open_pandas(frame)


def _open_pandas(frame: Any) -> Table:
    columns = {str(name): _from_pandas(cells) for name, cells in frame.items()}
    for level, name in enumerate(frame.index.names):
        index = frame.index.get_level_values(level)
        if name is not None or index.dtype.kind == "M":
            columns.setdefault(
                "time" if name is None else str(name), _from_pandas(index.to_series())
            )
    crs = None
    if shape := getattr(frame, "active_geometry_name", None):
        columns["geometry"] = columns.pop(shape)
        crs = frame.crs.to_string() if frame.crs else None
    return Table(pl.DataFrame(columns).iter_slices(BATCH_ROWS), _stated(crs))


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
    """Plain columns, without the extension types that mark geometry and JSON."""
    columns = {
        name: pl.Series(pl.from_arrow(cells))
        for name, cells in zip(rows.schema.names, rows.columns, strict=True)
    }
    if shape in columns:
        columns["geometry"] = columns.pop(shape)
    return pl.DataFrame(
        {
            n: c.ext.storage() if isinstance(c.dtype, pl.BaseExtension) else c
            for n, c in columns.items()
        }
    )


def _stated(crs: str | None) -> str | None:
    """None for plain degrees, and for GeoPackage's ways of saying that the system is unknown."""
    plain = crs in (None, "OGC:CRS84", "EPSG:4326", "EPSG:4979") or "Undefined" in str(crs)[:40]
    return None if plain else crs
