"""Excel workbooks: each visible sheet that has positions is a table of text cells, as in CSV."""

import re
import zipfile
from collections.abc import Iterable, Iterator
from io import StringIO
from pathlib import Path
from typing import Any

import fastexcel
import polars as pl

from waylore._io import limits
from waylore.errors import InputError
from waylore.trips.options import ReadOptions
from waylore.trips.readers import delimited
from waylore.trips.readers.columns import missing_position, named_for
from waylore.trips.readers.frames import ATTRIBUTE, TableBatches, read_errors
from waylore.trips.readers.table import read_table
from waylore.trips.readers.times import is_date
from waylore.trips.readers.workbook_size import check_workbook_size
from waylore.trips.rows import BATCH_ROWS, RowBuffer

_XLS_SIGNATURE = b"\xd0\xcf\x11\xe0"
_FIRST_DAYS = (("1899-12-31 ", "1900-01-01 "), ("1904-01-01 ", "1904-01-02 "))
"""Days zero and one in each of Excel's two date systems."""
_NOT_A_VEHICLE = re.compile(
    r"(?i)(sheet|tabelle|feuil(le)?|hoja|foglio|blad|planilha|folha|ark(usz)?|лист|工作表|シート"
    r"|page|part|data|day|week|trip|route|track)[\W_]*\d*|.*\(\d+\)|\d{4}[-_.]\d\d"
    r"|(mon|tues?|wed(nes)?|thu(rs)?|fri|sat(ur)?|sun)(day)?([\W_].*)?"
    r"|(\d+\W*)?(jan(uary)?|feb(ruary)?|mar(ch)?|apr(il)?|may|june?|july?|aug(ust)?|sep(t|tember)?"
    r"|(octo|novem|decem)ber|oct|nov|dec)[\W\d_]*|\d\d?[-.]\d\d?\.?"
)
"""The names of sheets that divide one log by size or by period."""


def read_workbook(path: Path, file: str, options: ReadOptions, rows: RowBuffer) -> None:
    """Append the sheets. If there are several and no column names vehicles, their names do."""
    with read_errors(file, fastexcel.FastExcelError, zipfile.BadZipFile, RuntimeError):
        with limits.check_size(path).open("rb") as raw:
            is_old = raw.read(len(_XLS_SIGNATURE)) == _XLS_SIGNATURE
        sheets = (_xls_sheets if is_old else _xlsx_sheets)(path, file, options.layer)
        tables = _tables(sheets, file, options)
    several = len(tables) > 1
    are_vehicles = several and not any(_NOT_A_VEHICLE.fullmatch(n) or is_date(n) for n in tables)
    for name, (cells, zone) in tables.items():
        label = f"{file}/{name}" if several else file
        cells = _as_typed(delimited.data_rows(cells, label, rows.report))
        for role in ("trip_id", "vehicle", "driver"):
            for column in named_for(role, cells.columns, options.columns)[:1]:
                _check_digits(cells[column], label)
                cells = cells.with_columns(_unmerged(cells[column]))
        for column in named_for("date", cells.columns, options.columns)[:1]:
            cells = cells.with_columns(_unmerged(cells[column]))
        cells = delimited.with_zone(cells, zone)
        if are_vehicles:
            cells = cells.with_columns(pl.lit(name.strip()).alias(f"{ATTRIBUTE}vehicle"))
        table = TableBatches(cells.iter_slices(BATCH_ROWS))
        read_table(table, label, options, rows)
    if several:
        rows.report.note("sheets", ", ".join(list(tables)[:10]) + ", ..." * (len(tables) > 10))


def _chosen(names: list[str], layer: str | None, file: str) -> list[str]:
    if layer is not None and layer not in names:
        raise InputError(f"Choose a sheet of {file} with `layer=`. It has: {', '.join(names)}.")
    return names if layer is None else [layer]


def _xlsx_sheets(path: Path, file: str, layer: str | None) -> Iterator[tuple[str, pl.DataFrame]]:
    check_workbook_size(path, file)
    book = fastexcel.read_excel(path.read_bytes())
    for name in _chosen(book.sheet_names, layer, file):
        sheet = book.load_sheet(name, header_row=None, dtypes="string", schema_sample_rows=1)
        if sheet.width and (sheet.visible == "visible" or layer):
            limits.COLUMNS.check(sheet.width, file)
            yield name, sheet.to_polars()


def _xls_sheets(path: Path, file: str, layer: str | None) -> Iterator[tuple[str, pl.DataFrame]]:
    """The old format has no checksum, and a damaged one can make fastexcel end the process."""
    import xlrd

    def text(cell: Any) -> str:
        if cell.ctype == xlrd.XL_CELL_DATE and 0 <= cell.value < 100_000:
            return str(xlrd.xldate_as_datetime(cell.value, book.datemode if cell.value >= 2 else 0))
        if cell.ctype == xlrd.XL_CELL_NUMBER:
            return f"{cell.value:.0f}" if cell.value % 1 == 0 else str(cell.value)
        return "" if cell.ctype == xlrd.XL_CELL_ERROR else str(cell.value)

    try:
        book = xlrd.open_workbook(path, StringIO(), ragged_rows=True, use_mmap=False)
    except Exception as error:  # it has no one kind of error for damage
        raise InputError(f"{file} is damaged, or has a password: {error!r}.") from error
    for sheet in map(book.sheet_by_name, _chosen(book.sheet_names(), layer, file)):
        if sheet.ncols and (not sheet.visibility or layer):
            limits.COLUMNS.check(sheet.ncols, file)
            rows = [list(map(text, row)) for row in sheet.get_rows()]
            taken = sum(len(cell) for row in rows for cell in row) + sheet.nrows * sheet.ncols * 8
            limits.check_expansion(taken, path.stat().st_size, file)
            padded = [row + [""] * (sheet.ncols - len(row)) for row in rows]
            yield sheet.name, pl.DataFrame(padded, orient="row")


def _tables(
    sheets: Iterable[tuple[str, pl.DataFrame]], file: str, options: ReadOptions
) -> dict[str, tuple[pl.DataFrame, str | None]]:
    """The cells below each header that names positions, and the zone that is stated above it."""
    tables: dict[str, tuple[pl.DataFrame, str | None]] = {}
    seen: list[str] = []
    for name, cells in sheets:
        head = [
            [(c or "").strip() for c in row] for row in cells.head(delimited.HEADER_LINES).rows()
        ]
        if delimited.is_numbered(options.columns):
            cells.columns = [str(number + 1) for number in range(cells.width)]
            tables[name] = cells, None
            continue
        for number, row in enumerate(head):
            if delimited.is_header(row, number, options.columns):
                cells.columns = delimited.unique_names(row)
                tables[name] = (
                    cells[number + 1 :],
                    delimited.title_zone(map(" ".join, head[:number])),
                )
                break
        seen = max([seen, *head], key=lambda row: sum(map(bool, row)))
    if not tables:
        raise missing_position(file, [name for name in seen if name])
    return tables


def _as_typed(cells: pl.DataFrame) -> pl.DataFrame:
    """Times of day without the date of day zero. Its next day is a clock past 24:00."""
    found = []
    for column in cells:
        for zero, one in _FIRST_DAYS:
            if column.str.starts_with(zero).any() or column.str.starts_with(one).any():
                late = column.str.extract_groups(rf"^{one}(\d\d)(.*)").struct
                later = (late[0].cast(pl.Int8) + 24).cast(pl.String) + late[1]
                found.append(later.fill_null(column.str.strip_prefix(zero)).alias(column.name))
                break
    return cells.with_columns(found)


def _unmerged(ids: pl.Series) -> pl.Series:
    """Fill in ids or dates that are on the first of their rows only, as in merged cells."""
    rows = ids.is_not_null().arg_true()
    heads_runs = len(rows) and rows[0] == 0 and (rows.diff() > 1).sum() >= 0.9 * (len(rows) - 1)
    return ids.forward_fill() if heads_runs and len(rows) <= len(ids) / 2 else ids


def _check_digits(ids: pl.Series, file: str) -> None:
    """Refuse ids that were stored as numbers, of which a workbook keeps 15 digits."""
    long = ids.filter(ids.str.contains(r"^\d{18,}$"))
    if len(long) and long.str.contains(r"^\d{16}0+$").all():
        raise InputError(
            f"Column {ids.name!r} of {file} has values such as {long[0]}: a spreadsheet has "
            "rounded them, so they can no longer be told apart. Use the original file, or import "
            "that column as text."
        )
