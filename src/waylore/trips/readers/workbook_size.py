"""Measures what an .xlsx file would take in memory, before the library allocates it."""

import zipfile
from collections.abc import Iterator
from pathlib import Path

import polars as pl

from waylore._io import limits
from waylore.errors import InputError

_CELL_BYTES = 32
"""What the library takes for each cell of a sheet's rectangle, filled or not."""
_SCAN_BYTES = 8 * limits.MB


def check_workbook_size(path: Path, file: str) -> None:
    """Refuse a workbook that would unpack past the limit."""
    size = path.stat().st_size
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
