"""The cells of a column of ids or modes, as the labels that they stand for."""

import polars as pl

from waylore.errors import InputError

_ROUNDED = r"^\s*\d([.,]\d{1,7})?E\+(09|[1-9]\d)\s*$"
"""How a spreadsheet saves a long number, having lost its last digits."""
_MISSING = ["", "NULL", "\\N", "#N/A", "<NA>", "NaN"]
_MISSING_AMONG_NUMBERS = ["NA", "N/A", "nan", "null", "None"]
"""Among names, these may be someone's initials."""


def read_ids(cells: pl.Series, file: str) -> pl.Series:
    """The cells without padding, and null where a tool wrote its word for a missing value."""
    if cells.dtype.is_float():
        return cells.fill_nan(None)
    if cells.dtype == pl.Binary:
        return cells.bin.encode("hex")
    if cells.dtype != pl.String:
        return cells
    refuse_rounded(cells, file)
    cells = cells.str.replace_all("\u00a0", " ", literal=True).str.strip_chars(" \t\r\n\0\u3000")
    missing = cells.is_in(_MISSING + _MISSING_AMONG_NUMBERS)
    if not missing.any():
        return cells
    if cells.filter(~missing).cast(pl.Float64, strict=False).has_nulls():
        missing = cells.is_in(_MISSING)
    return cells.set(missing, None)


def refuse_rounded(cells: pl.Series, file: str) -> None:
    """Stop at text such as 1.37E+18."""
    suspects = cells.filter(cells.str.contains("E+", literal=True))
    if len(suspects) and len(rounded := suspects.filter(suspects.str.contains(_ROUNDED))):
        raise InputError(
            f"Column {cells.name!r} of {file} has values such as {rounded[0]}: a "
            "spreadsheet has rounded them, so they can no longer be told apart. "
            "Use the original file, or import that column as text."
        )
