"""Parses small CSV files with one header together, since each step has a fixed cost for a file."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import polars as pl

from waylore._io import limits
from waylore.errors import InputError
from waylore.trips.options import ReadOptions
from waylore.trips.read_log import ReadLog
from waylore.trips.readers import columns, delimited
from waylore.trips.readers.coordinates import read_coordinates
from waylore.trips.readers.frames import ATTRIBUTE, TableBatches
from waylore.trips.readers.table import read_table
from waylore.trips.readers.times import join_parts
from waylore.trips.rows import RowBuffer

SMALL_BYTES = 100_000
_FEWEST_FILES = 8
_POOL_CHARACTERS = 4_000_000
_WIDEST = 100
_NEXT_FILE = "\x01"
_FILE = f"{ATTRIBUTE}file"


class SourceFile(NamedTuple):
    """A file to read, and its name in ids and messages."""

    path: Path
    name: str
    size: int


class _Pool(NamedTuple):
    header: delimited.CsvHeader | None
    line: str
    files: list[SourceFile]
    bodies: list[str]


def read_together(
    files: Sequence[SourceFile], options: ReadOptions, rows: RowBuffer
) -> Iterator[tuple[list[SourceFile], bool]]:
    """Yield the files in order, in groups, and whether each group was read or is left unread."""
    if len(files) < _FEWEST_FILES:
        yield list(files), False
        return
    for pool in _pools(files, options):
        yield pool.files, len(pool.files) >= _FEWEST_FILES and _read_pool(pool, options, rows)


def _pools(files: Sequence[SourceFile], options: ReadOptions) -> Iterator[_Pool]:
    pool, size = _Pool(None, "", [], []), 0
    for file in files:
        text = ""
        with (
            suppress(InputError, OSError),  # it is raised again when the file is read alone
            limits.open_text(file.path, file.name, options.codec) as (stream, _),
        ):
            text = stream.read()
        body = _body(text, pool) if size < _POOL_CHARACTERS else None
        if body is None:
            yield pool
            pool, size = _new_pool(text, options), 0
            if (body := _body(text, pool)) is None:
                pool, body = pool._replace(header=None), ""
        pool.files.append(file)
        pool.bodies.append(body)
        size += len(body)
    yield pool


def _new_pool(text: str, options: ReadOptions) -> _Pool:
    head = [line + "\n" for line in text.split("\n")[: delimited.HEADER_LINES]]
    try:
        with delimited.csv_errors(""):
            header = delimited.find_header(head, options.columns, "")
    except InputError:
        return _Pool(None, "", [], [])
    return _Pool(header, "".join(head[: header.lines][-1:]), [], [])


def _body(text: str, pool: _Pool) -> str | None:
    """The lines below the header, if that is the pool's with no open quote and no stated zone."""
    if not text or pool.header is None or len(pool.header.names) > _WIDEST:
        return None
    *head, body = text.split("\n", pool.header.lines)
    if "".join(line + "\n" for line in head[-1:]) != pool.line or body.count('"') % 2:
        return None
    return None if delimited.title_zone(head[:-1]) else body


def _read_pool(pool: _Pool, options: ReadOptions, rows: RowBuffer) -> bool:
    """Append the rows, unless reading each file alone might give another result."""
    assert pool.header is not None
    name, names = f"{pool.files[0].name} or a file like it", pl.Series([f.name for f in pool.files])
    try:
        with delimited.csv_errors(name):
            block = "".join(f"{_NEXT_FILE}\n{body}\n" for body in pool.bodies)
            cells = delimited.block_cells(block, pool.header)
        is_start = cells.to_series().eq_missing(_NEXT_FILE)
        if is_start.sum() != len(names):
            return False
        file = names.gather(is_start.cum_sum().clip(1) - 1).alias(_FILE)
        cells = cells.with_columns(file).filter(~is_start)
        trial = delimited.data_rows(cells, name, trial_log := ReadLog())
        unused = None if trial_log.rows_read else _unused_columns(trial, options, name)
    except InputError:
        return False
    if unused is None:
        return False
    table = delimited.data_rows(cells, name, rows.report).drop(unused)
    read_table(TableBatches([table]), name, options, rows)
    return True


def _unused_columns(table: pl.DataFrame, options: ReadOptions, name: str) -> list[str] | None:
    """The columns that seem to be ids only in the pool; None if the files are not all alike."""
    if table.is_empty():
        return None
    file, table = table[_FILE], join_parts(table.drop(_FILE))
    samples = table, table.filter(file == file[0]), table.filter(file == file[-1])
    roles, first, last = (columns.find_roles(sample, options.columns, name) for sample in samples)
    unused = [roles.pop("generic_id")] if "generic_id" in roles.keys() - first.keys() else []
    if not roles == first == last or "lon" not in roles or "departure" in roles:
        return None
    lon, lat = (pl.Series(read_coordinates(table[roles[a]], a)) for a in ("lon", "lat"))
    forms = pl.DataFrame({"file": file, "far": (lon.abs() > 180) | (lat.abs() > 90)})
    forms = forms.with_columns(time=table[roles["time"]] if "time" in roles else pl.lit(""))
    forms = forms.filter(lon.is_not_nan() & lat.is_not_nan())
    time = pl.col("time").drop_nulls().first().str.replace_all(r"\d{9,}", "#")
    time = time.str.replace_all(r"[\d.]+|\pL+", "0")
    found = forms.group_by("file").agg(pl.col("far").mean() > 0.5, time)
    return unused if found.drop("file").drop_nulls().n_unique() <= 1 else None
