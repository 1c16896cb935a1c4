"""Coordinates as people write them, to WGS84 degrees."""

from functools import cache
from typing import TYPE_CHECKING

import numpy as np
import polars as pl

from waylore._core.arrays import Bools, Floats
from waylore.errors import InputError
from waylore.trips.datum import to_wgs84
from waylore.trips.rows import Account

if TYPE_CHECKING:
    import pyproj

HEMISPHERES = {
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


def read_coordinates(cells: pl.Series, axis: str) -> Floats:
    """Numbers from a `lon` or `lat` column; NaN where a cell holds none."""
    if cells.dtype.is_numeric():
        return cells.cast(pl.Float64).to_numpy()
    text = cells.cast(pl.String)
    numbers = text.cast(pl.Float64, strict=False)
    if numbers.null_count() > text.null_count():
        plain = text.str.strip_chars().str.replace(",", ".", literal=True)
        numbers = plain.cast(pl.Float64, strict=False)
        rest = (numbers.is_null() & text.is_not_null()).arg_true()
        numbers = numbers.scatter(rest, _angles(text.gather(rest), axis))
    return numbers.to_numpy()


def hemisphere_signs(cells: pl.Series, axis: str) -> pl.Series:
    """1 or -1 for each hemisphere's letter or name; otherwise null."""
    letters = cells.cast(pl.String).str.strip_chars().str.to_uppercase()
    return letters.replace_strict(HEMISPHERES[axis], default=None, return_dtype=pl.Float64)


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
    sign = letter.replace_strict(HEMISPHERES[axis] | {"+": 1.0, "-": -1.0}, default=None)
    return parts.select(size * pl.when(pl.col("sign") == "-").then(-sign.abs()).otherwise(sign))[
        :, 0
    ]


class Placer:
    """Turns one file's coordinates into WGS84 and accounts for those that are no position."""

    def __init__(self, file: str, crs: str | None, datum: str, account: Account) -> None:
        self._file, self._crs, self._datum, self._account = file, crs, datum, account
        self._numbers = self._outside = 0
        self._example = (0.0, 0.0)

    def place(self, x: Floats, y: Floats, is_row: Bools | None = None) -> tuple[Floats, Floats]:
        """Longitudes and latitudes, NaN where dropped. `is_row` is false for an empty trip."""
        rows = len(x) if is_row is None else int(is_row.sum())
        missing = ~(np.isfinite(x) & np.isfinite(y))
        zero = (x == 0) & (y == 0)  # what receivers report before they have a fix
        lon, lat = (x, y) if self._crs is None else _transformer(self._crs).transform(x, y)
        good = (np.abs(lon) <= 180) & (np.abs(lat) <= 90) & ~zero
        outside = ~(good | missing | zero)
        self._account.rows_read += rows
        self._account.drop("no readable position", missing.sum() - (len(x) - rows))
        self._account.drop("position at (0, 0)", zero.sum())
        self._account.drop("position out of range", outside.sum())
        self._numbers += int(good.sum() + outside.sum())
        self._outside += int(outside.sum())
        if outside.any():
            self._example = (x[outside.argmax()], y[outside.argmax()])
        if not good.all():
            lon, lat = np.where(good, lon, np.nan), np.where(good, lat, np.nan)
        return to_wgs84(lon, lat, self._datum)

    def check(self) -> None:
        """Refuse a file in which most coordinates are not what they were taken for."""
        if self._outside <= self._numbers / 2:
            return
        x, y = self._example
        found = f"{self._file} has positions such as lon {x:.10g}, lat {y:.10g}"
        if self._crs is not None:
            raise InputError(f"{found}, which do not fit its coordinate system. Set it with --crs.")
        if abs(x) <= 90 and abs(y) <= 180:
            raise InputError(
                f"{found}: the two look swapped. Name them with --column lon=NAME and lat=NAME."
            )
        raise InputError(
            f"{found}, which are not degrees. If they are projected, name the system with --crs "
            "(such as EPSG:32629); if a spreadsheet lost the decimal points, export them again."
        )


@cache
def _transformer(crs: str) -> "pyproj.Transformer":
    import pyproj

    try:
        return pyproj.Transformer.from_crs(crs, "OGC:CRS84", always_xy=True)
    except pyproj.exceptions.ProjError as error:
        raise InputError(
            f"{crs[:60]!r} is not a known coordinate system. Give --crs a code such as EPSG:32629."
        ) from error
