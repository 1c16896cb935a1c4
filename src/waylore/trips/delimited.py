"""CSV and its kin, as batches of text cells."""

import io
import re
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path

import polars as pl

from waylore._io import limits
from waylore.errors import InputError
from waylore.trips.cells import Header, naming_faults, read_cells, split_line
from waylore.trips.columns import Given, missing_position, position_roles
from waylore.trips.rows import Account

_SEPARATORS = ",;\t| "
_HEADER_LINES = 100
_BLOCK_CHARACTERS = 16_000_000
_BLOCK_CELLS = 16_000_000
_SURPLUS = "\0surplus"
_UNIT = (
    r"(?i)^[\s(\[]*((decimal.)?deg(rees?)?(.?(east|north|[en]))?|°[en]?|dd|m|met(er|re)s)[\s.)\]]*$"
)


def read_delimited(
    path: Path, file: str, given: Given, account: Account, reached: Callable[[float], object]
) -> Iterator[pl.DataFrame]:
    """Yield the rows below the header. `reached` is told the share of the file that is read."""
    size = max(path.stat().st_size, 1)
    with path.open("rb") as raw:
        text = io.TextIOWrapper(limits.unpacked(raw, path.suffix, file), encoding="utf-8-sig")
        lines = limits.lines(text, file)
        with naming_faults(file):
            head = _head(lines)
            if not "".join(head).strip():
                return
            header = _find_header(head, given, file)
            limits.COLUMNS.check(len(header.names), file)
            block = "".join(head[header.lines :])
            while block := block + text.read(_BLOCK_CHARACTERS) + next(lines, ""):
                for piece in _pieces(_closed(block, lines, file), len(header.names), file):
                    cells = read_cells(piece, header.separator, [*header.names, _SURPLUS])
                    yield _data_rows(cells, header, file, account)
                reached(raw.tell() / size)
                block = ""


def _head(lines: Iterator[str]) -> list[str]:
    """The lines among which the header is."""
    head: list[str] = []
    for line in islice(lines, _HEADER_LINES):
        head.append(line)
        if sum(map(len, head)) > _BLOCK_CHARACTERS:
            break
    return head


def _closed(block: str, lines: Iterator[str], file: str) -> str:
    """A block with the further lines of a quoted cell that it leaves open."""
    rest: list[str] = []
    for line in islice(lines, 1000 if '"' in block and block.count('"') % 2 else 0):
        rest.append(line)
        limits.LINE.check(sum(map(len, rest)), file)
        if line.count('"') % 2:
            break
    return block + "".join(rest)


def _pieces(block: str, columns: int, file: str) -> Iterator[str]:
    """The block itself, unless short rows under a wide header would be padded to many cells."""
    cells = block.count("\n") * columns
    if cells <= _BLOCK_CELLS:
        yield block
        return
    limits.check_expansion(cells * limits.NUMBER_BYTES, len(block), file)
    lines = io.StringIO(block)
    while piece := "".join(islice(lines, _BLOCK_CELLS // columns)):
        yield _closed(piece, lines, file)


def _find_header(head: list[str], given: Given, file: str) -> Header:
    """The first line that names the coordinates, or else no line if columns are given by number."""
    last = next(line for line in reversed(head) if line.strip())
    widest = max(_SEPARATORS, key=lambda s: min(len(split_line(last, s)), 2 if s == " " else 1e9))
    if any(name and name.isdigit() for name in given.values()):
        return Header(0, widest, [str(n + 1) for n in range(len(split_line(last, widest)))])
    # Spaces come last, so that a title such as "Fleet lat lon export" is not taken for the header.
    for separators in (_SEPARATORS[:-1], " "):
        for number, line in enumerate(head):
            for separator in sorted(separators, key=line.count, reverse=True):
                names = split_line(line, separator)
                roles = position_roles(names, given)
                # "Geometry: points" above the header is a remark, not two columns.
                if "lon" in roles or (roles and (sum(map(bool, names)) > 2 or number == 0)):
                    return Header(number + 1, separator, _unique(names))
    width = len(split_line(last, widest))
    lines = (split_line(line, widest) for line in head)
    raise missing_position(
        file, next((n for n in lines if sum(map(bool, n)) >= width), [last[:30]])
    )


def _unique(names: list[str]) -> list[str]:
    """Names that polars takes for neither a pattern nor one another."""
    found: list[str] = []
    for number, name in enumerate(names, 1):
        usable = name and name not in found and not re.fullmatch(r"\*|\^.*\$", name)
        found.append(name if usable else f"column {number}")
    return found


def _data_rows(cells: pl.DataFrame, header: Header, file: str, account: Account) -> pl.DataFrame:
    """Leave out empty rows, repeated headers, totals and remarks, and rows that cannot line up."""
    cells = cells.select(pl.when(pl.all() != "").then(pl.all()))
    first, second = (pl.col(name) for name in cells.columns[:2])
    alone = pl.all_horizontal(pl.exclude(cells.columns[0]).is_null())
    cells = cells.filter(~(alone & (first.is_null() | (first.str.strip_chars() == ""))))
    repeated = second.str.strip_chars() == cells.columns[1]
    total = first.str.contains(r"(?i)^\s*((grand |sub)?totals?|sum):?\s*$")
    shape = first.str.contains(r"[(\[]\s*-?\d+\.\d")
    remark = alone & first.str.contains(r"^#|^```|\S\s+\S") & ~shape
    rule = first.str.contains(r"^\s*-[-+]{2,}\s*$") & second.str.contains(r"^[-\s]+$").fill_null(
        True
    )
    rows = cells.filter(~(repeated | total | remark | rule).fill_null(False))
    rows = (
        rows[1:] if len(rows) and _states_units(pl.Series(rows.row(0), dtype=pl.String)) else rows
    )
    account.tally("not fixes", "repeated headers, totals and remarks", len(cells) - len(rows))
    fitting = rows.filter(pl.col(_SURPLUS).str.strip_chars().fill_null("") == "")
    if len(fitting) < len(rows) / 2:
        raise InputError(
            f"Most rows of {file} have more cells than its header's {len(header.names)}. Name "
            f"every column, and put quotes round cells that hold {header.separator!r}."
        )
    account.reject("more cells than the header", len(rows) - len(fitting))
    return fitting.drop(_SURPLUS)


def _states_units(row: pl.Series) -> bool:
    """Whether a row under the header gives the coordinates' units, and holds no number."""
    return row.str.contains(_UNIT).sum() >= 2 and not row.str.contains(r"^\W*\d").any()
