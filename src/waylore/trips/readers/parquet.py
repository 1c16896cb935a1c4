"""Parquet and GeoParquet, in batches of bounded size however large the row groups are."""

import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import numpy as np
import polars as pl
import pyarrow
import pyarrow.compute
import pyarrow.parquet

from waylore._core import ragged
from waylore._core.arrays import Ints
from waylore._io import limits
from waylore.trips.readers.frames import TableBatches, arrow_batches, read_errors, stated_crs
from waylore.trips.rows import BATCH_ROWS

_READ_BYTES = 128 * limits.MB
"""The most that one read may decompress to, if every cell is as long as the longest."""
_UNKNOWN_CELL_BYTES = limits.MB
_NATIVE_DEPTHS = {"linestring": 1, "multipoint": 1, "multilinestring": 2, "polygon": 2}
_NATIVE_DEPTHS |= {"multipolygon": 3}
"""How many lists lie round the points in each of GeoParquet's native encodings."""


def open_parquet(path: Path, reached: Callable[[float], object]) -> TableBatches:
    """The file's rows, with the columns that folders such as driver=7 stand for."""
    with read_errors(path, pyarrow.ArrowException, AttributeError, TypeError):
        parquet = _opened(path)
        limits.COLUMNS.check(parquet.metadata.num_columns, path)
        text = (parquet.metadata.metadata or {}).get(b"geo", b"{}")
        limits.check_json_nesting(text, path)
        geo = json.loads(text)  # GeoParquet's metadata
        shape = geo.get("primary_column")
        described = geo.get("columns", {}).get(shape, {})
        crs, encoding = described.get("crs"), described.get("encoding")
        if "crs" not in described:
            shape, crs = _typed_geometry(parquet, shape)
        names = parquet.schema_arrow.names
    partitions = dict(part.split("=", 1) for part in path.parent.parts if "=" in part)
    added = {
        name: pl.lit(unquote(value)) for name, value in partitions.items() if name not in names
    }

    def batches() -> Iterator[pl.DataFrame]:
        done = 0
        with read_errors(path, pyarrow.ArrowException):
            for batch in arrow_batches(_reads(path, parquet), shape, path):
                if encoding in _NATIVE_DEPTHS and "geometry" in batch.columns:
                    batch = batch.with_columns(_as_wkb(batch["geometry"], encoding))
                yield batch.with_columns(**added)
                done += len(batch)
                reached(done / max(parquet.metadata.num_rows, done))

    return TableBatches(batches(), stated_crs(json.dumps(crs) if isinstance(crs, dict) else crs))


def _typed_geometry(parquet: Any, shape: str | None) -> tuple[str | None, str | None]:
    """The column of Parquet's own GEOMETRY or GEOGRAPHY type, and the CRS that the type has."""
    for column in parquet.schema:
        if column.physical_type != "BYTE_ARRAY" or shape not in (None, column.path):
            continue
        kind = str(column.logical_type)
        if found := re.fullmatch(r"(?s)Geo\w+\(crs=(.*?)(, algorithm=\w+)?\)", kind):
            crs = re.sub("^srid:0$", "", found[1]).replace("srid:", "EPSG:", 1)
            if crs.startswith("projjson:"):  # the key of the file's metadata that holds it
                key = crs.removeprefix("projjson:").encode()
                crs = (parquet.metadata.metadata or {}).get(key, key).decode()
            return column.path, crs or None
    return shape, None


def _as_wkb(cells: pl.Series, encoding: str) -> pl.Series:
    import shapely

    offsets: list[Ints] = []
    is_null = cells.is_null()
    for _ in range(_NATIVE_DEPTHS[encoding]):
        if not isinstance(cells.dtype, pl.List):
            raise ValueError(f"its geometry is not the {encoding} that its metadata states")
        offsets.insert(0, ragged.offsets_from(cells.list.len().fill_null(0).to_numpy()))
        cells = cells.explode(empty_as_null=False, keep_nulls=False)
    axes = cells.struct if cells.dtype == pl.Struct else cells.cast(pl.List(pl.Float64)).list
    points = np.column_stack([axes[0].to_numpy(), axes[1].to_numpy()])
    shapes = shapely.from_ragged_array(shapely.GeometryType[encoding.upper()], points, offsets)
    return pl.Series("geometry", shapely.to_wkb(shapes).tolist(), pl.Binary).set(is_null, None)


def _opened(path: Path, **options: Any) -> Any:
    return pyarrow.parquet.ParquetFile(
        path, pre_buffer=False, buffer_size=1 << 20, page_checksum_verification=True, **options
    )


def _reads(path: Path, parquet: Any) -> Iterator[Any]:
    """Arrow batches. The footer reveals most decompression bombs before anything is read."""
    metadata, size = parquet.metadata, path.stat().st_size
    groups = [metadata.row_group(number) for number in range(metadata.num_row_groups)]
    plain_bytes = [sum(map(_plain_bytes, _chunks(group))) for group in groups]
    limits.check_expansion(sum(plain_bytes), size, path)
    texts = [column.path for column in parquet.schema if column.physical_type == "BYTE_ARRAY"]
    packed = _opened(path, metadata=metadata, read_dictionary=texts)
    for number, (group, most_bytes) in enumerate(zip(groups, plain_bytes, strict=True)):
        for chunk, column in zip(_chunks(group), parquet.schema, strict=True):
            repeated_bytes = chunk.num_values * (column.length or _longest(packed, number, chunk))
            most_bytes += max(repeated_bytes, 0)
            if column.max_repetition_level:  # one row may hold all the values
                limits.check_expansion(repeated_bytes, size, path)
        rows = min(BATCH_ROWS, _READ_BYTES * group.num_rows // max(most_bytes, 1))
        yield from parquet.iter_batches(max(rows, 1), [number])


def _chunks(group: Any) -> list[Any]:
    return [group.column(number) for number in range(group.num_columns)]


def _plain_bytes(chunk: Any) -> int:
    return int(max(chunk.total_uncompressed_size, chunk.num_values * limits.NUMBER_BYTES))


def _longest(packed: Any, group: int, chunk: Any) -> int:
    """The bytes of the longest string that is stored once and may fill any number of cells."""
    if chunk.physical_type != "BYTE_ARRAY":
        return 0
    unknown = int(min(chunk.total_uncompressed_size, _UNKNOWN_CELL_BYTES))
    if "DELTA_BYTE_ARRAY" in chunk.encodings:
        return unknown
    if not any(encoding.endswith("DICTIONARY") for encoding in chunk.encodings):
        return 0
    if chunk.total_uncompressed_size * chunk.num_values < limits.MB:
        return unknown
    # The first row loads the whole dictionary.
    for first in packed.iter_batches(1, [group], [chunk.path_in_schema]):
        return max(map(_longest_entry, first.columns), default=0) or unknown
    return 0


def _longest_entry(cells: Any) -> int:
    if isinstance(cells, pyarrow.ExtensionArray):
        return _longest_entry(cells.storage)
    if isinstance(cells, pyarrow.DictionaryArray):
        return pyarrow.compute.max(pyarrow.compute.binary_length(cells.dictionary)).as_py() or 1
    if isinstance(cells, pyarrow.StructArray):
        return max(map(_longest_entry, cells.flatten()), default=0)
    return _longest_entry(cells.values) if hasattr(cells, "values") else 0
