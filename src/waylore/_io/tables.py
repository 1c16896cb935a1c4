"""Writing result tables. A `geometry` column holds WKB in longitude and latitude."""

import errno
import glob
import json
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import chain
from pathlib import Path
from typing import Any

import polars as pl
import polars.selectors as cs

from waylore._core.arrays import Floats
from waylore._io.files import PathLike, as_path, whole_file
from waylore.errors import InputError, OutputError

ATTRIBUTION = "© OpenStreetMap contributors"
_LAYERS = (".geojson", ".gpkg")
_SUFFIXES = (".parquet", ".csv", *_LAYERS)


def vector_frame(vectors: Floats) -> pl.DataFrame:
    """A column for each dimension, `e0`, `e1` and so on, which every kind of table can hold."""
    return pl.DataFrame(vectors, [f"e{n}" for n in range(vectors.shape[1])], orient="row")


def check_table_path(path: PathLike, inputs: Sequence[PathLike] = ()) -> str:
    """The format that a file's name asks for; an error if there is none, or if it is an input."""
    target = as_path(path, "output").resolve()
    if any(_is_input(target, source) for source in inputs):
        raise OutputError(f"{path} is also an input; name another file to write.")
    for source in inputs:
        if target.is_relative_to(Path(source).expanduser().resolve()):
            raise OutputError(
                f"{path} would be read as trips whenever the folder {source} is; write it outside."
            )
    suffix = Path(path).suffix.lower()
    if suffix not in _SUFFIXES:
        raise OutputError(f"Cannot tell the format of {path}: end it in {', '.join(_SUFFIXES)}.")
    return suffix


def is_layer(path: PathLike) -> bool:
    """Whether a file's suffix names a GIS format, in which each row needs a geometry."""
    return Path(path).suffix.lower() in _LAYERS


def check_places(table: pl.DataFrame, path: PathLike) -> tuple[str, str]:
    """The columns that give a point for each row of a layer; an error if there are none."""
    lon, lat = ("lon", "lat") if "lon" in table.columns else ("first_lon", "first_lat")
    if not {lon, lat} <= set(table.columns):
        name = Path(path).name
        raise InputError(f"This table has no places to put in {name}; use .csv or .parquet.")
    return lon, lat


def _is_input(target: Path, source: PathLike) -> bool:
    """Whether a file exists and is this source, is in this folder, or fits this pattern."""
    name = str(Path(source).expanduser())
    named = [name, *glob.glob(name, recursive=True)]  # noqa: PTH207 (the pattern may be absolute)
    return target.exists() and any(target.is_relative_to(Path(path).resolve()) for path in named)


def write_table(table: pl.DataFrame, path: PathLike, credit: str | None = None) -> None:
    """Write a whole table in the format that its name asks for.

    Roads are credited to OpenStreetMap, unless `credit` says otherwise; `City.credit` does.
    """
    write_frames([table], path, credit)


def write_frames(frames: Iterable[pl.DataFrame], path: PathLike, credit: str | None = None) -> None:
    """As `write_table`, for a table in parts. One part at a time is held in memory."""
    suffix, rest = check_table_path(path), iter(frames)
    first = next(rest)
    has_roads = "geometry" in first.columns and {
        "segment_id",
        "matched_share",
        "distance_m",
        "road_m",
    } & set(first.columns)
    if credit is None and has_roads:
        credit = ATTRIBUTION
    with whole_file(path) as staged:
        if suffix == ".parquet":
            with parquet_writer(staged, credit) as write:
                for frame in chain([first], rest):
                    write(frame)
        elif suffix == ".csv":
            with staged.open("wb") as file:
                for frame in chain([first], rest):
                    for_spreadsheets(frame).write_csv(
                        file, include_header=frame is first, datetime_format="%Y-%m-%dT%H:%M:%S%.fZ"
                    )
        else:
            _write_layer(first, rest, staged, credit)


@contextmanager
def parquet_writer(
    path: Path, credit: str | None = None
) -> Iterator[Callable[[pl.DataFrame], None]]:
    """Yield a function that appends a frame to a Parquet file; GeoParquet if it has geometry."""
    import pyarrow.parquet as pq

    writer = None

    def write(frame: pl.DataFrame) -> None:
        nonlocal writer
        table = frame.to_arrow()
        if writer is None:
            times = frame.select(cs.datetime()).columns
            repeating = frame.select(cs.integer() | cs.string()).columns
            writer = pq.ParquetWriter(
                path,
                table.schema.with_metadata(_metadata(frame, credit)),
                use_dictionary=repeating,
                column_encoding=dict.fromkeys(times, "DELTA_BINARY_PACKED"),
                write_statistics=[*times, "trip_id"],
            )
            stack.enter_context(writer)
        writer.write_table(table)

    with ExitStack() as stack:
        yield write


def _metadata(frame: pl.DataFrame, credit: str | None) -> dict[str, str]:
    metadata = {"attribution": credit} if credit else {}
    if "geometry" in frame.columns:
        # GeoParquet 1.1: no `crs` means WGS84, longitude first.
        column: dict[str, Any] = {"encoding": "WKB", "geometry_types": _geometry_types(frame)}
        geo = {"version": "1.1.0", "primary_column": "geometry", "columns": {"geometry": column}}
        metadata["geo"] = json.dumps(geo)
    return metadata


def _geometry_types(frame: pl.DataFrame) -> list[str]:
    """Waylore's tables hold one type each. An empty list says that it is not known."""
    import shapely

    return [shapely.from_wkb(wkb).geom_type for wkb in frame["geometry"].drop_nulls().head(1)]


def for_spreadsheets(table: pl.DataFrame) -> pl.DataFrame:
    """Geometry as WKT, and an apostrophe before text that a spreadsheet would run as a formula."""
    if "geometry" in table.columns:
        import shapely

        text = shapely.to_wkt(shapely.from_wkb(table["geometry"].to_numpy()), rounding_precision=7)
        table = table.with_columns(geometry=pl.Series(text.tolist(), dtype=pl.String))
    table, text = table.cast({pl.Categorical: pl.String, pl.Enum: pl.String}), pl.col(pl.String)
    formula = text.str.contains(r"^[=+\-@\t\r]") & ~text.str.contains(r"^[+-][\d.]*$")
    return table.with_columns(pl.when(formula).then(text.str.replace("^", "'")).otherwise(text))


def _write_layer(
    first: pl.DataFrame, rest: Iterable[pl.DataFrame], path: Path, credit: str | None
) -> None:
    import pyarrow as pa
    import pyogrio

    kinds = _geometry_types(first) if "geometry" in first.columns else ["Point"]
    head = _with_geometry(first, path).to_arrow()
    errors: list[BaseException] = []

    def batches() -> Iterator[Any]:
        try:
            yield from head.to_batches()
            for frame in rest:
                yield from _with_geometry(frame, path).to_arrow().to_batches()
        except BaseException as error:  # GDAL would pass on neither a message nor Ctrl-C
            errors.append(error)

    pyogrio.write_arrow(
        pa.RecordBatchReader.from_batches(head.schema, batches()),
        path,
        geometry_name="geometry",
        geometry_type=kinds[0] if kinds else "Unknown",
        crs="EPSG:4326",
        layer_options={"DESCRIPTION": credit} if credit else None,
    )
    if errors:
        raise errors[0]
    # GDAL reports no error when there was room for the rows but not for their index.
    if path.suffix.lower() == ".gpkg":
        is_indexed = pyogrio.read_info(path)["capabilities"]["fast_spatial_filter"]
        if not is_indexed:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def _with_geometry(table: pl.DataFrame, path: Path) -> pl.DataFrame:
    import shapely

    if "geometry" in table.columns:
        return table
    lon, lat = check_places(table, path)
    points = shapely.to_wkb(shapely.points(table[lon].to_numpy(), table[lat].to_numpy()))
    wkb = pl.lit(pl.Series(points.tolist(), dtype=pl.Binary))
    return table.with_columns(geometry=pl.when(pl.col(lon).is_not_null()).then(wkb))
