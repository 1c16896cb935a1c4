"""A geometry column, of points or of lines, as one row per vertex."""

from typing import NamedTuple

import numpy as np
import polars as pl

from waylore._core.arrays import Floats, Ints
from waylore.errors import InputError
from waylore.trips.positions import read_coordinates


class Vertices(NamedTuple):
    """A batch's positions. A line without vertices has one, of NaN, which keeps its trip."""

    x: Floats
    y: Floats
    counts: Ints | None = None
    """The true number of vertices in each row; None if the rows are points."""
    loose_points: Ints | None = None
    """Rows that are points among lines: landmarks, not trips."""


def read_shapes(cells: pl.Series, file: str) -> Vertices:
    """Vertices from WKB, WKT, GeoArrow, or lists of [lon, lat] as such or as text."""
    if cells.dtype == pl.Struct:
        x, y = (cells.struct[axis].cast(pl.Float64).to_numpy() for axis in (0, 1))
        return Vertices(x, y)
    if isinstance(cells.dtype, pl.List) and cells.dtype.inner.is_nested():
        pairs = cells.explode(empty_as_null=True)
        axes = pairs.struct if pairs.dtype == pl.Struct else pairs.cast(pl.List(pl.Float64)).list
        x, y = (axes[axis].to_numpy() for axis in (0, 1))
        return Vertices(x, y, cells.list.len().fill_null(0).to_numpy().astype(np.int64))
    if cells.dtype not in (pl.String, pl.Binary, pl.Null):
        raise InputError(f"Column {cells.name!r} of {file} holds neither points nor lines.")
    if cells.dtype == pl.String and cells.head(1000).str.contains(r"^\s*\[").any():
        return _from_brackets(cells)
    return _from_well_known(cells, file)


def _from_brackets(cells: pl.Series) -> Vertices:
    text = cells.fill_null("[]").str.replace_all(r"\s", "")
    # Spreadsheets cut long cells, perhaps in the middle of a number: spoil that last pair.
    text = text.zip_with(text.str.ends_with("]"), text + "?")
    lines = text.str.strip_chars("[]").str.split("],[")
    pairs = lines.explode().str.split_exact(",", 1).struct
    counts = np.where((text == "[]").to_numpy(), 0, lines.list.len().to_numpy()).astype(np.int64)
    return Vertices(read_coordinates(pairs[0], "lon"), read_coordinates(pairs[1], "lat"), counts)


def _from_well_known(cells: pl.Series, file: str) -> Vertices:
    import shapely

    from waylore.trips.well_known import from_wkb, from_wkt

    if cells.dtype == pl.String:
        cells = cells.str.replace(r"^SRID=4326;", "")
    is_text = cells.dtype == pl.String and not cells.str.contains("^0[01][0-9A-Fa-f]{16}").any()
    shapes = from_wkt(cells, file) if is_text else from_wkb(cells, file, "fix")
    dimensions = shapely.get_dimensions(shapes)
    if (dimensions == 2).any():
        raise InputError(f"{file} holds areas; trips are points or lines.")
    counts = shapely.get_num_coordinates(shapes).astype(np.int64)
    xy = np.full((np.maximum(counts, 1).sum(), 2), np.nan)
    xy[np.repeat(counts > 0, np.maximum(counts, 1))] = shapely.get_coordinates(shapes)
    if not (dimensions == 1).any() and (counts <= 1).all():
        return Vertices(xy[:, 0], xy[:, 1])
    return Vertices(xy[:, 0], xy[:, 1], counts, np.flatnonzero((dimensions == 0) & (counts == 1)))
