"""Parses coordinates and geometries, and converts them to WGS84 degrees."""

import struct
from contextlib import suppress
from functools import cache
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import polars as pl
from polars.datatypes import DataTypeClass

from waylore._core.arrays import Array, Bools, Floats, Ints
from waylore._core.geometry import Box
from waylore._io import limits
from waylore.errors import InputError
from waylore.trips.read_log import ReadLog
from waylore.trips.readers.frames import NoPositionsError

if TYPE_CHECKING:
    import pyproj

_HEMISPHERES = {
    "lon": {"E": 1.0, "EAST": 1.0, "W": -1.0, "WEST": -1.0},
    "lat": {"N": 1.0, "NORTH": 1.0, "S": -1.0, "SOUTH": -1.0},
}
_ANGLE = (
    r"^(?<before>[A-Z]+)?\s*(?<sign>[+-])?\s*(?<degrees>\d+(?:\.\d+)?(?:E[+-]?\d+)?)"
    r"(?:(?:\s*(?:°|DEG|D|:)\s*|\s+)(?<minutes>[0-5]?\d(?:\.\d+)?)"
    r"(?:(?:\s*['M:]\s*|\s+)(?<seconds>(?:[0-5]?\d|60)(?:\.\d+)?))?)?"
    r"""\s*(?:°|DEG(?:REES)?|M|['"]+)?\s*(?<after>[A-Z]+|-)?$"""
)
_LOOKALIKES = {"\u2212": "-", "\u2013": "-", "\u2032": "'", "\u2019": "'", "\u201d": '"', ",": "."}
CHINA = Box(72.004, 0.8293, 137.8347, 55.8271)
"""GCJ-02 is the same as WGS84 outside this box."""
_KRASOVSKY_RADIUS_M = 6_378_245.0
_KRASOVSKY_ECCENTRICITY_SQUARED = 0.006693421622965943
_BAIDU_FREQUENCY = np.pi * 3000 / 180
_BRACKETS = bytes.maketrans(b'()[]{}"', b"[]     ")
_POINT, _LINE, _POLYGON, _ARC = 1, 2, 3, 8
_HAS_Z, _HAS_M, _HAS_SRID = 1 << 31, 1 << 30, 1 << 29
_HEADER_BYTES = 9
_CONTINUING = "".join(map(chr, range(95, 127)))
"""The characters of an encoded polyline that do not end a number."""


def read_coordinates(cells: pl.Series, axis: str | None) -> Floats:
    """Numbers from a column; NaN where a cell holds none.

    With an `axis`, "lon" or "lat", cells may also have hemispheres, minutes and seconds.
    """
    if cells.dtype.is_numeric():
        return cells.cast(pl.Float64).to_numpy()
    text = cells.cast(pl.String)
    numbers = text.cast(pl.Float64, strict=False)
    if numbers.null_count() > text.null_count():
        plain = text.str.strip_chars().str.replace(",", ".", literal=True)
        numbers = plain.cast(pl.Float64, strict=False)
        if axis:
            rest = (numbers.is_null() & text.is_not_null()).arg_true()
            numbers = numbers.scatter(rest, _angles(text.gather(rest), axis))
    return numbers.to_numpy()


def hemisphere_signs(cells: pl.Series, axis: str) -> pl.Series:
    """1 or -1 for each hemisphere's letter or name; otherwise null."""
    letters = cells.cast(pl.String).str.strip_chars().str.to_uppercase()
    return letters.replace_strict(_HEMISPHERES[axis], default=None, return_dtype=pl.Float64)


def from_nmea(values: Floats) -> Floats:
    """Degrees from a receiver's dddmm.mmmm."""
    degrees, minutes = np.divmod(np.abs(values), 100)
    return np.where(minutes < 60, np.sign(values) * (degrees + minutes / 60), np.nan)


def _angles(text: pl.Series, axis: str) -> pl.Series:
    """Degrees from forms such as 8.61 W, W8°36.6' and 8° 36' 36" W."""
    text = text.str.replace_all("º", "°").str.normalize("NFKC").str.to_uppercase()
    # Projected coordinates may come with their thousands grouped.
    text = text.str.replace(r"^(-?\d{1,3})[, ](\d{3})(?:[, ](\d{3}))?([.,]\d+)$", "$1$2$3$4")
    text = text.str.replace(r"^(-?\d{1,3})\.(\d{3})(?:\.(\d{3}))?(,\d+)$", "$1$2$3$4")
    text = text.str.replace_many(_LOOKALIKES).str.strip_chars().str.strip_prefix("'")
    parts = text.str.replace(r"^\((.*)\)$", "-$1").str.extract_groups(_ANGLE).struct.unnest()
    degrees, minutes, seconds = (
        pl.col(name).cast(pl.Float64) for name in ("degrees", "minutes", "seconds")
    )
    size = degrees + minutes.fill_null(0) / 60 + seconds.fill_null(0) / 3600
    letter = pl.coalesce("before", "after", "sign", pl.lit("+"))
    sign = letter.replace_strict(_HEMISPHERES[axis] | {"+": 1.0, "-": -1.0}, default=None)
    sign = pl.when(pl.col("sign") == "-").then(-sign.abs()).otherwise(sign)
    valid = minutes.is_null() | (degrees % 1 == 0)  # 41.1 4 is a damaged number, not an angle
    return parts.select(pl.when(valid).then(size * sign)).to_series()


class PositionConverter:
    """Converts one file's coordinates to WGS84, and counts the invalid ones as dropped."""

    def __init__(self, file: str, crs: str | None, datum: str, report: ReadLog) -> None:
        self._file, self._crs, self._datum, self._report = file, crs, datum, report
        self._numbers = self._outside = 0
        self._example = (0.0, 0.0)

    def convert(self, x: Floats, y: Floats, is_row: Bools | None = None) -> tuple[Floats, Floats]:
        """Longitudes and latitudes, NaN where dropped. `is_row` is false for an empty trip."""
        rows = len(x) if is_row is None else int(is_row.sum())
        missing = ~(np.isfinite(x) & np.isfinite(y))
        zero = (x == 0) & (y == 0)  # what receivers report before they have a fix
        lon, lat = (x, y) if self._crs is None else _transformer(self._crs).transform(x, y)
        good = (np.abs(lon) <= 180) & (np.abs(lat) <= 90) & ~zero
        outside = ~(good | missing | zero)
        self._report.rows_read += rows
        self._report.drop("no readable position", missing.sum() - (len(x) - rows))
        self._report.drop("position at (0, 0)", zero.sum())
        self._report.drop("position out of range", outside.sum())
        self._numbers += int(good.sum() + outside.sum())
        self._outside += int(outside.sum())
        if outside.any():
            self._example = (x[outside.argmax()], y[outside.argmax()])
        if not good.all():
            lon, lat = np.where(good, lon, np.nan), np.where(good, lat, np.nan)
        return to_wgs84(lon, lat, self._datum)

    def check(self) -> None:
        """Refuse a file in which most coordinates are out of range."""
        if self._outside <= self._numbers / 2:
            return
        x, y = self._example
        found = f"{self._file} has positions such as lon {x:.10g}, lat {y:.10g}"
        if self._crs is not None:
            raise InputError(f"{found}, which do not fit its coordinate system. Pass `crs=`.")
        if abs(x) <= 90 and abs(y) <= 180:
            raise InputError(
                f"{found}: the two look swapped. "
                'Name them with `columns={"lon": NAME}` and `columns={"lat": NAME}`, '
                'or one column that holds both with `columns={"lat_lon": NAME}`.'
            )
        raise InputError(
            f"{found}, which are not degrees. If they are projected, name the system with `crs=` "
            "(such as EPSG:32629); if a spreadsheet lost the decimal points, export them again."
        )


@cache
def _transformer(crs: str) -> "pyproj.Transformer":
    import pyproj

    try:
        return pyproj.Transformer.from_crs(crs, "OGC:CRS84", always_xy=True)
    except pyproj.exceptions.ProjError as error:
        raise InputError(
            f"{crs[:60]!r} is not a known coordinate system. Pass `crs=` a code like EPSG:32629."
        ) from error


def from_wgs84(lon: Floats, lat: Floats, datum: str) -> tuple[Floats, Floats]:
    """Convert WGS84 positions to `datum`, which may be China's GCJ-02 or BD-09."""
    if datum == "wgs84":
        return lon, lat
    east, north = _gcj02_shift(lon, lat)
    inside = CHINA.holds(lon, lat)
    lon, lat = lon + east * inside, lat + north * inside
    if datum == "gcj02":
        return lon, lat
    # BD-09 perturbs GCJ-02 in polar coordinates, and then adds a fixed shift.
    radius = np.hypot(lon, lat) + 2e-5 * np.sin(lat * _BAIDU_FREQUENCY)
    angle = np.arctan2(lat, lon) + 3e-6 * np.cos(lon * _BAIDU_FREQUENCY)
    return radius * np.cos(angle) + 0.0065, radius * np.sin(angle) + 0.006


def to_wgs84(lon: Floats, lat: Floats, datum: str) -> tuple[Floats, Floats]:
    """Convert positions in `datum` to WGS84, to about a centimetre."""
    if datum == "wgs84":
        return lon, lat
    # The shifts have no closed inverse, but change so slowly that each round gains two digits.
    true_lon, true_lat = lon, lat
    for _ in range(4):
        shifted_lon, shifted_lat = from_wgs84(true_lon, true_lat, datum)
        true_lon, true_lat = true_lon + (lon - shifted_lon), true_lat + (lat - shifted_lat)
    return true_lon, true_lat


def _gcj02_shift(lon: Floats, lat: Floats) -> tuple[Floats, Floats]:
    """Degrees east and north: a polynomial and sines in metres, on the Krasovsky ellipsoid."""
    x, y = lon - 105, lat - 35
    shared = 0.1 * x * y + _sines(x, {1 / 6: 20, 1 / 2: 20})
    root = np.sqrt(np.abs(x))
    east_m = 300 + x + 2 * y + 0.1 * x * x + 0.1 * root + shared
    east_m += _sines(x, {1: 20, 3: 40, 12: 150, 30: 300})
    north_m = -100 + 2 * x + 3 * y + 0.2 * y * y + 0.2 * root + shared
    north_m += _sines(y, {1: 20, 3: 40, 12: 160, 30: 320})
    phi = np.radians(lat)
    squeeze = 1 - _KRASOVSKY_ECCENTRICITY_SQUARED * np.sin(phi) ** 2
    parallel_m = _KRASOVSKY_RADIUS_M / np.sqrt(squeeze) * np.cos(phi)
    meridian_m = _KRASOVSKY_RADIUS_M * (1 - _KRASOVSKY_ECCENTRICITY_SQUARED) / squeeze**1.5
    return np.degrees(east_m / parallel_m), np.degrees(north_m / meridian_m)


def _sines(degrees: Floats, height_by_half_period: dict[float, float]) -> Floats:
    sines = (h * np.sin(np.pi * degrees / half) for half, h in height_by_half_period.items())
    return np.asarray(sum(sines) * 2 / 3)


class Vertices(NamedTuple):
    """A batch's positions. An empty line gets one NaN vertex, so that its trip is kept."""

    x: Floats
    y: Floats
    counts: Ints | None = None
    """The true number of vertices in each row; None if the rows are points."""
    lone_points: Ints | None = None
    """Rows that are points among lines: landmarks, not trips."""


def read_shapes(cells: pl.Series, file: str, report: ReadLog) -> Vertices:
    """Vertices from WKB, WKT, GeoArrow, encoded polylines, or lists of [lon, lat] even as text."""
    if cells.dtype == pl.Struct:
        x, y = (cells.struct[axis].cast(pl.Float64).to_numpy() for axis in (0, 1))
        return Vertices(x, y)
    if isinstance(cells.dtype, pl.List) and cells.dtype.inner.is_nested():
        if _list_depth(cells.dtype) > 3:
            raise NoPositionsError(f"{file} holds areas; trips are points or lines.")
        if _list_depth(cells.dtype) == 3:  # the parts of a multi-line follow each other
            cells = cells.list.eval(pl.element().explode(empty_as_null=False).drop_nulls())
        pairs = cells.explode(empty_as_null=True)
        axes = pairs.struct if pairs.dtype == pl.Struct else pairs.cast(pl.List(pl.Float64)).list
        x, y = (axes[axis].to_numpy() for axis in (0, 1))
        return Vertices(x, y, cells.list.len().fill_null(0).to_numpy().astype(np.int64))
    if cells.dtype not in (pl.String, pl.Binary, pl.Null):
        raise InputError(f"Column {cells.name!r} of {file} holds neither points nor lines.")
    if cells.dtype == pl.String and is_encoded_polyline(cells):
        return _from_polylines(cells, report)
    if cells.dtype == pl.String and cells.head(1000).str.contains(r"^\s*\[").any():
        return _from_brackets(cells)
    return _from_well_known(cells, file)


def _list_depth(kind: pl.DataType | DataTypeClass) -> int:
    """How deep the numbers lie: 1 for a point, 2 for a line."""
    if isinstance(kind, pl.List | pl.Array):
        return 1 + _list_depth(kind.inner)
    return int(kind == pl.Struct)


def is_encoded_polyline(cells: pl.Series) -> bool:
    """Whether most cells use only the 64 characters of Google's encoding, which has no digits."""
    text = cells.drop_nulls().head(1000).str.strip_chars()
    text = text.filter(~text.str.to_lowercase().is_in(["", "[]", "null", "none"]))
    return bool(text.str.contains(r"^[?-~]{6,}$").sum() > len(text) / 2)


def _from_polylines(cells: pl.Series, report: ReadLog) -> Vertices:
    """Decode at Google's five decimals, or at six if the name says so or five leave the Earth."""
    from pypolyline.cutil import decode_polyline

    lines = []
    for text in cells.str.strip_chars().fill_null(""):
        # A spreadsheet may have cut the cell within a number, so invalidate that last pair.
        whole = _whole_pairs(text)
        try:
            pairs = np.array(decode_polyline(whole, 6)).reshape(-1, 2)
        except RuntimeError:
            pairs, whole = np.empty((0, 2)), ""
        lines.append(pairs if whole == text else np.vstack([pairs, [np.nan, np.nan]]))
    counts = np.array([len(line) for line in lines], np.int64)
    xy = np.concatenate([line if len(line) else np.full((1, 2), np.nan) for line in lines])
    too_far = (np.abs(xy) > [18, 9]).any(axis=1)
    is_six = "6" in cells.name or too_far.sum() > np.isfinite(xy[:, 0]).sum() / 10
    report.note("layout", f"encoded polylines with {6 if is_six else 5} decimals")
    xy = xy if is_six else np.round(xy * 10, 5)
    return Vertices(xy[:, 0].copy(), xy[:, 1].copy(), counts)


def _whole_pairs(text: str) -> str:
    text = text.rstrip(_CONTINUING)
    if len(text.encode().translate(None, _CONTINUING.encode())) % 2:
        return text[:-1].rstrip(_CONTINUING)
    return text


def _from_brackets(cells: pl.Series) -> Vertices:
    text = cells.fill_null("[]").str.replace_all(r"\s", "")
    # Spreadsheets truncate long cells, perhaps within a number, so invalidate that last pair.
    text = text.zip_with(text.str.ends_with("]"), text + "?")
    lines = text.str.strip_chars("[]").str.split("],[")
    pairs = lines.explode().str.split_exact(",", 1).struct
    counts = np.where((text == "[]").to_numpy(), 0, lines.list.len().to_numpy()).astype(np.int64)
    return Vertices(read_coordinates(pairs[0], "lon"), read_coordinates(pairs[1], "lat"), counts)


def _from_well_known(cells: pl.Series, file: str) -> Vertices:
    import shapely

    if cells.dtype == pl.String:
        cells = cells.str.replace(r"^SRID=4326;", "")
    is_text = cells.dtype == pl.String and not cells.str.contains("^0[01][0-9A-Fa-f]{16}").any()
    if is_text:
        for text in cells.filter(cells.str.count_matches("(", literal=True) > limits.NESTING.most):
            limits.check_json_nesting(text.encode().translate(_BRACKETS), file)
        shapes = shapely.from_wkt(np.array(cells.to_list(), object), on_invalid="fix")
    else:
        shapes = from_wkb(cells, file, "fix")
    dimensions = shapely.get_dimensions(shapes)
    if (dimensions == 2).any():
        raise NoPositionsError(f"{file} holds areas; trips are points or lines.")
    counts = shapely.get_num_coordinates(shapes).astype(np.int64)
    xy = np.full((np.maximum(counts, 1).sum(), 2), np.nan)
    xy[np.repeat(counts > 0, np.maximum(counts, 1))] = shapely.get_coordinates(shapes)
    if not (dimensions == 1).any() and (counts <= 1).all():
        return Vertices(xy[:, 0], xy[:, 1])
    return Vertices(xy[:, 0], xy[:, 1], counts, np.flatnonzero((dimensions == 0) & (counts == 1)))


def from_wkb(cells: pl.Series, source: object, on_invalid: str) -> Array:
    """Shapes from WKB or its hex text. Nesting is checked first: GEOS crashes on deep ones."""
    import shapely

    raw = cells.cast(pl.Binary)
    for data in raw.filter(raw.bin.size() > _HEADER_BYTES * limits.NESTING.most):
        limits.NESTING.check(_depth(data), source)
    return np.asarray(shapely.from_wkb(np.array(cells.to_list(), object), on_invalid=on_invalid))


def _depth(data: bytes) -> int:
    """The nesting depth of WKB, as far as it can be read or until it passes the limit."""
    left, at, deepest, order = [1], 0, 0, "<I"
    with suppress(struct.error, IndexError):
        if data[0] > 1:  # hex text
            digits = data[: len(data) - len(data.lstrip(b"0123456789abcdefABCDEF"))]
            data = bytes.fromhex(digits[: len(digits) // 2 * 2].decode()) or data
        while left and deepest <= limits.NESTING.most:
            if not left[-1]:
                left.pop()
                continue
            left[-1] -= 1
            deepest = max(deepest, len(left))
            order = {0: ">I", 1: "<I"}.get(data[at], order)
            at, parts = _step(data, at + 1, order)
            left.append(parts)
    return deepest


def _step(data: bytes, at: int, order: str) -> tuple[int, int]:
    """Where a shape's own bytes end, and how many parts follow them."""
    code = struct.unpack_from(order, data, at)[0]
    thousands, kind = divmod(code & 0xFFFF, 1000)
    has_z, has_m = code & _HAS_Z or thousands in (1, 3), code & _HAS_M or thousands in (2, 3)
    vertex_bytes = 8 * (2 + bool(has_z) + bool(has_m))
    at += 8 if code & _HAS_SRID else 4
    if kind == _POINT:
        return at + vertex_bytes, 0
    count, at = struct.unpack_from(order, data, at)[0], at + 4
    if kind in (_LINE, _ARC):
        return at + count * vertex_bytes, 0
    if kind == _POLYGON:
        for _ in range(count):
            at += 4 + struct.unpack_from(order, data, at)[0] * vertex_bytes
        return at, 0
    return at, count
