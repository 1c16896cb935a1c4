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

import numpy as np
import polars as pl
import polars.selectors as cs

from waylore._core.arrays import Floats
from waylore._core.processes import refuse_if_forked
from waylore._io.files import PathLike, as_path, whole_file
from waylore._io.formulas import guarded
from waylore.errors import InputError, OutputError

ATTRIBUTION = "© OpenStreetMap contributors"
_ISO = "%Y-%m-%dT%H:%M:%S%.f"
_LAYERS = (".geojson", ".gpkg")
_SUFFIXES = (".parquet", ".csv", ".xlsx", *_LAYERS)
_ENDS = (("origin_", "destination_"), ("start_", "end_"))
"""The prefixes of two places that a layer shows as a straight line."""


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


def check_places(table: pl.DataFrame, path: PathLike) -> tuple[str, ...]:
    """The prefixes of `lon` and `lat` for each row's point, or for its line's two ends."""
    names = set(table.select(cs.numeric() | cs.by_dtype(pl.Null)).columns)
    starts = (name.removesuffix("lon") for name in table.columns if name in names)
    found = [start for start in starts if {f"{start}lon", f"{start}lat"} <= names]
    if not found:
        name = Path(path).name
        raise InputError(f"This table has no places to put in {name}; use .csv or .parquet.")
    usual = (("",), ("first_",), *_ENDS)
    return next((ends for ends in usual if set(ends) <= set(found)), (found[0],))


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
    refuse_if_forked()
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
            credited = {"attribution": pl.lit(credit)} if credit else {}
            with staged.open("wb") as file:
                for number, frame in enumerate(chain([first], rest)):
                    cells = for_spreadsheets(frame.with_columns(**credited))
                    cells.write_csv(file, include_header=not number)
        elif suffix == ".xlsx":
            from waylore._io.workbooks import write_workbook

            write_workbook(map(_as_cells, chain([first], rest)), staged, credit)
        else:
            _write_layer(first, rest, staged, credit)


@contextmanager
def parquet_writer(
    path: Path, credit: str | None = None
) -> Iterator[Callable[[pl.DataFrame], None]]:
    """Yield a function that appends a frame to a Parquet file; GeoParquet if it has geometry."""
    import pyarrow.parquet as pq

    writer, kinds = None, set[str]()

    def write(frame: pl.DataFrame) -> None:
        nonlocal writer
        table, known = frame.to_arrow(), len(kinds)
        kinds.update(_geometry_types(frame))
        if writer is None:
            times = frame.select(cs.datetime()).columns
            repeating = frame.select(cs.integer() | cs.string()).columns
            writer = pq.ParquetWriter(
                path,
                table.schema.with_metadata(_metadata(frame, kinds, credit)),
                use_dictionary=repeating,
                column_encoding=dict.fromkeys(times, "DELTA_BINARY_PACKED"),
                write_statistics=[*times, "trip_id"],
            )
            stack.enter_context(writer)
        elif len(kinds) > known:
            writer.add_key_value_metadata(_metadata(frame, kinds, credit))
        writer.write_table(table)

    with ExitStack() as stack:
        yield write


def _metadata(frame: pl.DataFrame, kinds: set[str], credit: str | None) -> dict[str, str]:
    metadata = {"attribution": credit} if credit else {}
    if "geometry" in frame.columns:
        # GeoParquet 1.1: no `crs` means WGS84, longitude first.
        column: dict[str, Any] = {"encoding": "WKB", "geometry_types": sorted(kinds)}
        geo = {"version": "1.1.0", "primary_column": "geometry", "columns": {"geometry": column}}
        metadata["geo"] = json.dumps(geo)
    return metadata


def _geometry_types(frame: pl.DataFrame) -> list[str]:
    """The types of a frame's shapes. The first five bytes of WKB tell them apart."""
    if frame.schema.get("geometry") != pl.Binary:
        return []
    import shapely

    cells = frame["geometry"].drop_nulls()
    examples = map(shapely.from_wkb, cells.filter(cells.bin.slice(0, 5).is_first_distinct()))
    return sorted({shape.geom_type + " Z" * shape.has_z for shape in examples})


def for_spreadsheets(table: pl.DataFrame) -> pl.DataFrame:
    """The cells of a CSV file, with an apostrophe before text that a spreadsheet would run."""
    table = _as_cells(table).with_columns(guarded(pl.col(pl.String)))
    table.columns = pl.select(guarded(pl.lit(pl.Series(table.columns)))).to_series().to_list()
    return table


def _as_cells(table: pl.DataFrame) -> pl.DataFrame:
    """Geometry as WKT, and instants in ISO 8601: a spreadsheet's own times have no zone."""
    if "geometry" in table.columns:
        import shapely

        text = shapely.to_wkt(shapely.from_wkb(table["geometry"].to_numpy()), rounding_precision=7)
        table = table.with_columns(geometry=pl.Series(text.tolist(), dtype=pl.String))
    return table.cast({pl.Categorical: pl.String, pl.Enum: pl.String}).with_columns(
        cs.datetime(time_zone="*").dt.convert_time_zone("UTC").dt.to_string(f"{_ISO}Z"),
        cs.datetime(time_zone=None).dt.to_string(_ISO),
    )


def _write_layer(
    first: pl.DataFrame, rest: Iterable[pl.DataFrame], path: Path, credit: str | None
) -> None:
    import pyarrow as pa
    import pyogrio

    placed = _for_layer(first, path)
    kinds, head = _geometry_types(placed), placed.to_arrow()
    if "geometry" not in first.columns:
        kinds = ["Point" if len(check_places(first, path)) == 1 else "LineString"]
    options = {"DESCRIPTION": credit} if credit else {}
    if path.suffix.lower() == ".gpkg":  # its own two columns must not take the names of others
        taken = {name.lower() for name in placed.columns}
        options |= {"FID": _unused("fid", taken), "GEOMETRY_NAME": _unused("geom", taken)}
    errors: list[BaseException] = []

    def batches() -> Iterator[Any]:
        try:
            yield from head.to_batches()
            for frame in rest:
                yield from _for_layer(frame, path).to_arrow().to_batches()
        except BaseException as error:  # GDAL would pass on neither a message nor Ctrl-C
            errors.append(error)

    pyogrio.write_arrow(
        pa.RecordBatchReader.from_batches(head.schema, batches()),
        path,
        geometry_name="geometry",
        geometry_type=kinds[0] if len(kinds) == 1 else "Unknown",
        crs="EPSG:4326",
        layer_options=options,
    )
    if errors:
        raise errors[0]
    # GDAL reports no error when there was room for the rows but not for their index.
    if path.suffix.lower() == ".gpkg":
        is_indexed = pyogrio.read_info(path)["capabilities"]["fast_spatial_filter"]
        if not is_indexed:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def _unused(name: str, taken: set[str]) -> str:
    while name.lower() in taken:
        name += "_"
    return name


def _for_layer(table: pl.DataFrame, path: Path) -> pl.DataFrame:
    """The table with a geometry, and with names that differ in more than case."""
    import shapely

    taken, names = {"geometry"}, {}
    for name in (name for name in table.columns if name != "geometry"):
        names[name] = _unused(name, taken)
        taken.add(names[name].lower())
    if "geometry" in table.columns:
        return table.rename(names)
    axes = [f"{start}{axis}" for start in check_places(table, path) for axis in ("lon", "lat")]
    places = table.select(axes).cast(pl.Float64).to_numpy().reshape(len(table), len(axes) // 2, 2)
    known, shapes = np.isfinite(places).all(axis=(1, 2)), np.full(len(table), None)
    make = shapely.points if len(axes) == 2 else shapely.linestrings
    shapes[known] = make(places[known]).ravel()
    wkb = pl.Series(shapely.to_wkb(shapes).tolist(), dtype=pl.Binary)
    return table.rename(names).with_columns(geometry=wkb)
