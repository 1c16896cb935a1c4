"""Writing a table as an Excel workbook, in which text is never taken for a number or a formula."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import polars as pl
import xlsxwriter

from waylore._core.display import log
from waylore.errors import OutputError

_SHEET_ROWS = 1_048_575
"""Below the header."""
_SHEET_COLUMNS = 16_384
_CELL_CHARACTERS = 32_767
_EXACT_BELOW = 10**15
"""Excel keeps 15 digits of a number."""


def write_workbook(frames: Iterable[pl.DataFrame], path: Path, credit: str | None) -> None:
    """Write frames of text, numbers and booleans. A full sheet continues on the next."""
    options = {"constant_memory": True, "tmpdir": str(path.parent), "use_zip64": True}
    book = xlsxwriter.Workbook(path, options)
    bold, whole = book.add_format({"bold": True}), book.add_format({"num_format": "0"})
    sheet, row, too_long = None, 0, 0
    try:
        for frame in frames:
            if frame.width > _SHEET_COLUMNS:
                raise OutputError(f"{path.name} would have too many columns; use .parquet.")
            frame, left_out = _fitted(frame, path.name)
            too_long += left_out
            sheet = sheet or _new_sheet(book, frame.columns, bold)
            for cells in frame.iter_rows():
                if row == _SHEET_ROWS:
                    sheet, row = _new_sheet(book, frame.columns, bold), 0
                row += 1
                _write_row(sheet, row, cells, whole)
        if credit:
            book.set_properties({"comments": credit})
            _write_text(book.add_worksheet("Attribution"), 0, 0, credit)
    finally:
        book.close()
    if too_long:
        log.warning(
            "%s shapes are longer than a cell of a workbook, and were left empty. "
            "A .gpkg, .parquet or .csv file holds them.",
            f"{too_long:,}",
        )


def _new_sheet(book: Any, names: list[str], bold: Any) -> Any:
    sheet = book.add_worksheet()
    sheet.freeze_panes(1, 0)
    sheet.set_row(0, None, bold)
    for column, name in enumerate(names):
        sheet.set_column(column, column, 21 if name.endswith("_id") else max(len(name) + 2, 12))
        _write_text(sheet, 0, column, name)
    return sheet


def _fitted(frame: pl.DataFrame, name: str) -> tuple[pl.DataFrame, int]:
    """The frame as cells can hold it, and the count of shapes that are too long for one."""
    changed, left_out = [], 0
    for cells in frame:
        if cells.dtype.is_float():
            changed.append(cells.set(~cells.is_finite(), None))
        elif cells.dtype.is_integer() and cells.name.endswith("segment_id"):
            changed.append(cells.cast(pl.String))  # all as text, so that look-ups find them
        elif cells.dtype == pl.String and (long := cells.str.len_chars() > _CELL_CHARACTERS).any():
            if not cells.filter(long).str.contains("^[A-Z]+ ?\\(").all():
                raise OutputError(
                    f"Column {cells.name!r} has text too long for a cell of {name}; use .csv."
                )
            changed.append(cells.set(long, None))
            left_out += int(long.sum())
    return frame.with_columns(changed), left_out


def _write_row(sheet: Any, row: int, cells: tuple[Any, ...], whole: Any) -> None:
    for column, cell in enumerate(cells):
        kind = type(cell)
        if kind is float:
            sheet.write_number(row, column, cell)
        elif kind is int and abs(cell) < _EXACT_BELOW:
            sheet.write_number(row, column, cell, whole)
        elif kind is bool:
            sheet.write_boolean(row, column, cell)
        elif cell is not None:
            _write_text(sheet, row, column, str(cell))


def _write_text(sheet: Any, row: int, column: int, text: str) -> None:
    if text.startswith("<r>") and text.endswith("</r>"):  # XlsxWriter would take it for its XML
        sheet.write_rich_string(row, column, text[:1], text[1:2], text[2:])
    else:
        sheet.write_string(row, column, text)
