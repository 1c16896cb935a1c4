"""Excel workbooks: each visible sheet that has positions is a table of text cells, as in CSV."""

import re
import zipfile
from collections.abc import Iterator
from pathlib import Path

import fastexcel
import polars as pl

from waylore._io import limits
from waylore.errors import InputError
from waylore.trips.options import ReadOptions
from waylore.trips.readers import delimited
from waylore.trips.readers.columns import NamedColumns, missing_position, named_for
from waylore.trips.readers.frames import ATTRIBUTE, TableBatches, read_errors
from waylore.trips.readers.table import read_table
from waylore.trips.readers.times import is_date
from waylore.trips.rows import BATCH_ROWS, RowBuffer

_CELL_BYTES = 32
"""What the library takes for each cell of a sheet's rectangle, filled or not."""
_SCAN_BYTES = 8 * limits.MB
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
        _check_size(path, file)
        tables = _tables(fastexcel.read_excel(path), file, options)
    several = len(tables) > 1
    are_vehicles = several and not any(_NOT_A_VEHICLE.fullmatch(n) or is_date(n) for n in tables)
    for name, cells in tables.items():
        label = f"{file}/{name}" if several else file
        cells = _as_typed(delimited.data_rows(cells, label, rows.report))
        _check_digits(cells, options.columns, label)
        if are_vehicles:
            cells = cells.with_columns(pl.lit(name.strip()).alias(f"{ATTRIBUTE}vehicle"))
        table = TableBatches(cells.iter_slices(BATCH_ROWS))
        read_table(table, label, options, rows)
    if several:
        rows.report.note("sheets", ", ".join(list(tables)[:10]) + ", ..." * (len(tables) > 10))


def _tables(
    book: fastexcel.ExcelReader, file: str, options: ReadOptions
) -> dict[str, pl.DataFrame]:
    """The cells below each header that names positions."""
    names = book.sheet_names
    if options.layer is not None and options.layer not in names:
        raise InputError(f"Choose a sheet of {file} with `layer=`. It has: {', '.join(names)}.")
    tables, seen = {}, list[str]()
    for name in names if options.layer is None else [options.layer]:
        sheet = book.load_sheet(name, header_row=None, dtypes="string", schema_sample_rows=1)
        if sheet.width < 1 or (sheet.visible != "visible" and options.layer is None):
            continue
        limits.COLUMNS.check(sheet.width, file)
        cells = sheet.to_polars()
        head = [
            [(c or "").strip() for c in row] for row in cells.head(delimited.HEADER_LINES).rows()
        ]
        if delimited.is_numbered(options.columns):
            cells.columns = [str(number + 1) for number in range(cells.width)]
            tables[name] = cells
            continue
        for number, row in enumerate(head):
            if delimited.is_header(row, number, options.columns):
                cells.columns = delimited.unique_names(row)
                tables[name] = cells[number + 1 :]
                break
        seen = seen or max(head, key=lambda row: sum(map(bool, row)), default=[])
    if not tables:
        raise missing_position(file, [name for name in seen if name])
    return tables


def _as_typed(cells: pl.DataFrame) -> pl.DataFrame:
    """Times of day without the date of day zero. Its next day is a clock past 24:00."""
    found = []
    for column in cells:
        if (
            column.str.starts_with("1899-12-31 ").any()
            or column.str.starts_with("1900-01-01 ").any()
        ):
            late = column.str.extract_groups(r"^1900-01-01 (\d\d)(.*)").struct
            later = (late[0].cast(pl.Int8) + 24).cast(pl.String) + late[1]
            found.append(later.fill_null(column.str.strip_prefix("1899-12-31 ")).alias(column.name))
    return cells.with_columns(found)


def _check_digits(cells: pl.DataFrame, given: NamedColumns, file: str) -> None:
    """Refuse ids that were stored as numbers, of which a workbook keeps 15 digits."""
    for role in ("trip_id", "vehicle", "driver"):
        for name in named_for(role, cells.columns, given)[:1]:
            long = cells[name].filter(cells[name].str.contains(r"^\d{17,}$"))
            if (
                len(long)
                and long.str.contains(r"^\d{16}0+$").all()
                and long.str.ends_with("00").all()
            ):
                raise InputError(
                    f"Column {name!r} of {file} has values such as {long[0]}: a spreadsheet has "
                    "rounded them, so they can no longer be told apart. Use the original file, or "
                    "import that column as text."
                )


def _check_size(path: Path, file: str) -> None:
    """Refuse a workbook that would unpack past the limit. The old .xls format is not packed."""
    size = limits.check_size(path).stat().st_size
    with path.open("rb") as raw:
        if raw.read(4) == b"\xd0\xcf\x11\xe0":
            return
    if not zipfile.is_zipfile(path):
        raise InputError(f"{file} is not an Excel workbook. Open it in Excel, and save it as one.")
    with zipfile.ZipFile(path) as archive:
        members = limits.zip_members(archive, file)
        if not any(member.filename.lower().endswith("workbook.xml") for member in members):
            raise InputError(f"{file} is not an Excel workbook. Save it as .xlsx.")
        total = sum(member.file_size for member in members)
        limits.check_expansion(total, size, file)
        limits.WHOLE_FILE.check(total / limits.MB, file)
        shared = [m for m in members if "sharedstrings" in m.filename.lower()]
        lengths = pl.concat(
            [pl.Series([0], dtype=pl.UInt32)]
            + [_string_lengths(archive.read(member)) for member in shared]
        )
        for member in members:
            total += _sheet_bytes(_pieces(archive, member), lengths) if member not in shared else 0
            limits.check_expansion(total, size, file)


def _string_lengths(content: bytes) -> pl.Series:
    text = pl.Series([content.decode("latin-1")]).str.replace_all(r"<(\w+:)?si\b", "\0")
    return text.str.split("\0").explode()[1:].str.len_bytes()


def _pieces(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> Iterator[pl.Series]:
    """A member's XML in pieces that end between rows."""
    with archive.open(member) as content:
        rest = b""
        while data := content.read(max(_SCAN_BYTES, len(rest))):
            whole, _, rest = (rest + data).rpartition(b"row>")
            yield pl.Series([whole.decode("latin-1")])
        yield pl.Series([rest.decode("latin-1")])


def _sheet_bytes(pieces: Iterator[pl.Series], lengths: pl.Series) -> int:
    """The memory for a sheet's rectangle, and for a shared string's copy in each of its cells."""
    width = height = text_bytes = 0
    has_long_strings = (lengths > 500).any()
    for xml in pieces:
        # Cells that hold only a style take no room.
        filled = xml.str.extract_all(
            r"""\sr\s*=\s*["'][A-Za-z]+\d+["'](?:[^>]*[^/>])?>"""
        ).explode()
        places = filled.str.extract_groups(r"""["']([A-Za-z]+)(\d+)""").struct
        for letters in places[0].drop_nulls().unique().str.to_uppercase():
            width = max(width, sum(26**n * (ord(c) - 64) for n, c in enumerate(letters[:8][::-1])))
        numbers = places[1].drop_nulls().cast(pl.Float64).clip(0, 1e12)
        height = int(numbers.to_numpy().max(initial=height))
        if has_long_strings:
            cells = xml.str.extract_all(r"""\st\s*=\s*["']s["'][^>]*>\s*<[\w:]+>\d+""").explode()
            numbers = cells.str.extract(r"(\d+)$").cast(pl.Int64, strict=False).drop_nulls() + 1
            text_bytes += int(
                lengths.gather(numbers.clip(0, len(lengths) - 1)).cast(pl.Int64).sum()
            )
    return width * height * _CELL_BYTES + text_bytes
