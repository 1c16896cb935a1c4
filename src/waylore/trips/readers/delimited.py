"""CSV and other delimited text, as batches of text cells."""

import csv
import io
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import polars as pl

from waylore._io import limits
from waylore._io.formulas import unguarded
from waylore.errors import InputError
from waylore.trips.options import ReadOptions
from waylore.trips.read_log import ReadLog
from waylore.trips.readers.columns import NamedColumns, missing_position, named_for, position_roles
from waylore.trips.readers.coordinates import is_encoded_polyline
from waylore.trips.readers.frames import ATTRIBUTE

_SEPARATORS = ",;\t| "
HEADER_LINES = 100
_BLOCK_CHARACTERS = 16_000_000
_BLOCK_CELLS = 16_000_000
_SURPLUS = "\0surplus"
_UNIT = (
    r"(?i)^[\s(\[]*((decimal.)?deg(rees?)?(.?(east|north|[en]))?|°[en]?|dd|m|met(er|re)s)[\s.)\]]*$"
)
_TITLE_ZONE = re.compile(
    r"(?i)\b(?:time ?zone|times (?:are |shown |given )*in|all times(?: are)?)[\s:=,;|\"]{1,20}"
    r"((?:UTC|GMT)(?: ?[+-][\d:]+)?|[+-]\d\d:\d\d"
    r"|(?:Africa|America|Asia|Atlantic|Australia|Europe|Indian|Pacific)/[\w/-]+)"
    r"(?:[\s.)\"]*$|\"?[,;|\t]|  )"
)
"""Not "(GMT+00:00) Lisbon" or "GMT Standard Time", which are an hour ahead in summer."""


class CsvHeader(NamedTuple):
    """Where a table starts, its separator and its column names."""

    lines: int
    """How many lines to skip, including the header itself."""
    separator: str
    names: list[str]


@contextmanager
def csv_errors(file: str) -> Iterator[None]:
    """Raise errors in decoding and parsing a CSV file as `InputError`."""
    try:
        yield
    except UnicodeDecodeError as error:
        raise InputError(f"{file} is not UTF-8 text. Save it as 'CSV UTF-8'.") from error
    except csv.Error as error:
        raise InputError(f'{file} has a stray or unclosed quote mark ("): {error}.') from error


def split_line(line: str, separator: str) -> list[str]:
    """The cells of one line, without their padding."""
    cells = next(csv.reader([line[:50_000]], delimiter=separator, skipinitialspace=True), [])
    return [cell.strip().rstrip("\0") for cell in cells]


def read_cells(block: str, separator: str, names: list[str]) -> pl.DataFrame:
    """A column of text for each name. Short rows are padded, and long ones cut."""
    schema = dict.fromkeys(names, pl.String)
    # Polars is much faster, but reads RFC 4180 only: no padding round quotes or with runs of
    # spaces, and no bare quote marks as in 41°08'26"N.
    cell = f'(?:"(?:[^"]|"")*"|[^"\n{separator}]*)'
    strict = f"^(?:{cell}[\n{separator}])*{cell}$"
    if separator != " " and ('"' not in block or pl.Series([block]).str.contains(strict)[0]):
        return pl.read_csv(
            ("\n" + block).encode(),
            has_header=False,
            separator=separator,
            schema=schema,
            truncate_ragged_lines=True,
            missing_columns="insert",
        )
    csv.field_size_limit(max(csv.field_size_limit(), len(block)))
    lines = io.StringIO(re.sub(r'" +(?=[\n,;|\t])', '"', block))
    rows = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
    padded = [(row + [""] * len(schema))[: len(schema)] for row in rows]
    return pl.DataFrame(padded, schema, orient="row")


def read_delimited(
    path: Path, file: str, options: ReadOptions, report: ReadLog, reached: Callable[[float], object]
) -> Iterator[pl.DataFrame]:
    """Yield the rows below the header. `reached` is called with the share of the file read."""
    size = max(path.stat().st_size, 1)
    with csv_errors(file), limits.open_text(path, file, options.codec) as (text, raw):
        lines = limits.lines(text, file)
        head = _head(lines)
        if not "".join(head).strip():
            return
        header = find_header(head, options.columns, file)
        limits.COLUMNS.check(len(header.names), file)
        block, zone = "".join(head[header.lines :]), title_zone(head[: header.lines][:-1])
        while block := block + text.read(_BLOCK_CHARACTERS) + next(lines, ""):
            for piece in _pieces(_close_quotes(block, lines, file), len(header.names), file):
                yield with_zone(data_rows(block_cells(piece, header), file, report), zone)
            reached(raw.tell() / size)
            block = ""


def title_zone(lines: Iterable[str]) -> str | None:
    """The time zone that the lines above a header state, as in "Time zone: UTC"."""
    return next((found[1] for line in lines if (found := _TITLE_ZONE.search(line[:1000]))), None)


def with_zone(cells: pl.DataFrame, zone: str | None) -> pl.DataFrame:
    """The table with a column that holds the zone, unless it has one of its own."""
    if zone is None or named_for("zone", cells.columns, {}):
        return cells
    return cells.with_columns(pl.lit(zone).alias("time zone (title)"))


def block_cells(block: str, header: CsvHeader) -> pl.DataFrame:
    """The cells of whole rows, less the apostrophes that keep a spreadsheet from running them."""
    block = block.replace("\0", "")  # some loggers pad their cells with it
    cells = read_cells(block, header.separator, [*header.names, _SURPLUS])
    return cells.with_columns(unguarded(pl.all())) if "'" in block else cells


def _head(lines: Iterator[str]) -> list[str]:
    """The first lines, in which to look for the header."""
    head: list[str] = []
    for line in islice(lines, HEADER_LINES):
        head.append(line)
        if sum(map(len, head)) > _BLOCK_CHARACTERS:
            break
    return head


def _close_quotes(block: str, lines: Iterator[str], file: str) -> str:
    """Extend a block to the end of a quoted cell that it leaves open."""
    rest: list[str] = []
    for line in islice(lines, 1000 if '"' in block and block.count('"') % 2 else 0):
        rest.append(line)
        limits.LINE.check(sum(map(len, rest)), file)
        if line.count('"') % 2:
            break
    return block + "".join(rest)


def _pieces(block: str, columns: int, file: str) -> Iterator[str]:
    """Split a block if padding its short rows to a wide header would make too many cells."""
    cells = block.count("\n") * columns
    if cells <= _BLOCK_CELLS:
        yield block
        return
    limits.check_expansion(cells * limits.NUMBER_BYTES, len(block), file)
    lines = io.StringIO(block)
    while piece := "".join(islice(lines, _BLOCK_CELLS // columns)):
        yield _close_quotes(piece, lines, file)


def is_numbered(given: NamedColumns) -> bool:
    """Whether the user gives columns by number, as for a table without a header."""
    return any(name and name.isdigit() for name in given.values())


def is_header(names: list[str], number: int, given: NamedColumns) -> bool:
    """Whether the row of this number names the coordinates."""
    roles = position_roles(names, given)
    # "Geometry: points" above the header is a remark, not two columns.
    return "lon" in roles or bool(roles and (sum(map(bool, names)) > 2 or number == 0))


def find_header(head: list[str], given: NamedColumns, file: str) -> CsvHeader:
    """The first line that names the coordinates, or else no line if columns are given by number."""
    last = next((line for line in reversed(head) if line.strip()), "")
    widest = max(_SEPARATORS, key=lambda s: min(len(split_line(last, s)), 2 if s == " " else 1e9))
    if is_numbered(given):
        if given.get("geometry") and is_encoded_polyline(pl.Series([last])):
            widest = "\t"  # the bar is one of the encoding's characters
        return CsvHeader(0, widest, [str(n + 1) for n in range(len(split_line(last, widest)))])
    # Spaces come last, so that a title such as "Fleet lat lon export" is not taken for the header.
    for separators in (_SEPARATORS[:-1], " "):
        for number, line in enumerate(head):
            if separators == " " and widest != " " and widest in line:
                continue
            for separator in sorted(separators, key=line.count, reverse=True):
                if is_header(names := split_line(line, separator), number, given):
                    return CsvHeader(number + 1, separator, unique_names(names))
    width = len(split_line(last, widest))
    lines = (split_line(line, widest) for line in head)
    names = next((cells for cells in lines if sum(map(bool, cells)) >= width), [last[:30]])
    raise missing_position(file, names)


def unique_names(names: list[str]) -> list[str]:
    """Replace names that are empty, duplicated, or would be patterns to polars."""
    found: dict[str, None] = {}
    for number, name in enumerate(names, 1):
        usable = name and name not in found and not re.fullmatch(r"\*|\^.*\$|\0.*", name)
        found[name if usable else f"column {number}"] = None
    return list(found)


def data_rows(cells: pl.DataFrame, file: str, report: ReadLog) -> pl.DataFrame:
    """Drop empty rows, repeated headers, totals, remarks and rows with too many cells."""
    if _SURPLUS not in cells.columns:
        cells = cells.with_columns(pl.lit(None, pl.String).alias(_SURPLUS))
    own = [name for name in cells.columns if name == _SURPLUS or not name.startswith(ATTRIBUTE)]
    cells = cells.select(pl.when(pl.all() != "").then(pl.all()))
    first, second = (pl.col(name) for name in cells.columns[:2])
    alone = pl.all_horizontal(pl.col(own[1:]).is_null())
    cells = cells.filter(~(alone & (first.is_null() | (first.str.strip_chars() == ""))))
    repeated = second.str.strip_chars() == cells.columns[1]
    total = first.str.contains(r"(?i)^\s*((grand |sub)?totals?|sum):?\s*$")
    shape = first.str.contains(r"[(\[]\s*-?\d+\.\d")
    remark = alone & first.str.contains(r"^#|^```|\S\s+\S") & ~shape
    dashes = second.str.contains(r"^[-\s]+$").fill_null(True)
    rule = first.str.contains(r"^\s*-[-+]{2,}\s*$") & dashes
    rows = cells.filter(~(repeated | total | remark | rule).fill_null(False))
    top = pl.Series(rows.row(0) if len(rows) else [], dtype=pl.String)
    if top.str.contains(_UNIT).sum() >= 2 and not top.str.contains(r"^\W*\d").any():
        rows = rows[1:]  # the coordinates' units
    report.tally("not fixes", "repeated headers, totals and remarks", len(cells) - len(rows))
    fitting = rows.filter(pl.col(_SURPLUS).str.strip_chars().fill_null("") == "")
    if len(fitting) < len(rows) / 2:
        raise InputError(
            f"Most rows of {file} have more cells than its header's {len(own) - 1}. Name every "
            "column, and put quotes round cells that hold the separator."
        )
    report.reject("more cells than the header", len(rows) - len(fitting))
    return fitting.drop(_SURPLUS)
