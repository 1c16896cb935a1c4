"""JSON arrays and JSON Lines, streamed as records and flattened into tables."""

import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any, TextIO, TypeAlias

import numpy as np
import polars as pl

from waylore._io import limits
from waylore.errors import InputError
from waylore.trips.options import ReadOptions
from waylore.trips.read_log import ReadLog
from waylore.trips.readers import timeline
from waylore.trips.readers.columns import (
    NamedColumns,
    missing_position,
    named_for,
    normalise,
    position_roles,
)
from waylore.trips.readers.delimited import unique_names
from waylore.trips.readers.frames import NoPositionsError, TableBatches
from waylore.trips.readers.table import read_fixes, read_table
from waylore.trips.rows import RowBuffer

Record: TypeAlias = dict[str, Any]
_Leaves: TypeAlias = dict[tuple[str, ...], list[Any]]
_BLOCK_CHARACTERS = 4_000_000
_BATCH_RECORDS = 50_000
_GEOJSON = re.compile(
    r'[\s\x1e]*\{(?:[^\[{]*"type"\s*:\s*"(?:Feature|(?:Multi)?(?:LineString|Point|Polygon))"'
    r'|(?s:.*?)(?:"FeatureCollection"|"features"\s*:\s*\[\s*\{|"esriGeometry))'
)
_ARRAY = re.compile(r'\s*(?:\[|\{\s*"locations"\s*:\s*\[(?=\s*\{))')
"""The start of an array that can be streamed. Google's Records may hold gigabytes."""
_BETWEEN = re.compile(r"(?:[\s,\x1e\ufeff]+|(?://|#|```).*\n)*")
"""What may lie between values: separators, and lines of remarks."""
_VAGUE_KEYS = ("id", "name", "number", "value", "points")
_SPLIT_TIMES = (("_seconds", "_nanoseconds"), ("seconds", "nanoseconds"), ("seconds", "nanos"))
"""The keys of an instant as Firestore and Protocol Buffers write it."""
_ROW = "\0row"
"""The column that says which outer record each inner row came from."""
_OWNTRACKS = {"tid": "tracker", "acc": "accuracy", "vel": "speed_kmh"}


def is_geojson(path: Path, file: str, options: ReadOptions) -> bool:
    """Whether a .json file is one for GDAL."""
    with limits.open_text(path, file, options.codec) as (text, _):
        return bool(_GEOJSON.match(text.read(20_000)))


def read_json(path: Path, file: str, options: ReadOptions, rows: RowBuffer) -> None:
    """Append the records of a file, wherever in it their list is."""
    with limits.open_text(path, file, options.codec) as (text, _):
        records = _records(_under_header(_values(text, file, rows.report)))
        batches = iter(lambda: list(islice(records, _BATCH_RECORDS)), [])
        if not (first := next(batches, [])):
            raise NoPositionsError(f"{file} holds no JSON objects, such as one for each fix.")
        if (fixes := timeline.google_fixes(first, batches, file)) is not None:
            read_fixes(fixes, file, options, rows)
            return
        flattener = _Flattener(options.columns, file, path.stat().st_size, rows.report)
        read_table(TableBatches(flattener.tables(chain([first], batches))), file, options, rows)


def _under_header(values: Iterator[Any]) -> Iterator[Any]:
    """The values, as records if they are arrays below an array of names."""
    names = next(values, None)
    if type(names) is list and set(map(type, names)) == {str}:
        return (dict(zip(names, row, strict=False)) for row in values if type(row) is list)
    return chain([names], values)


def _records(values: Iterable[Any]) -> Iterator[Record]:
    for value in values:
        if type(value) is dict:
            yield value
        elif type(value) is list:
            yield from _records(value)


def _values(text: TextIO, file: str, report: ReadLog) -> Iterator[Any]:
    """The items of a top-level array, or the values that follow each other in a file."""
    decode, at, lines_read, ended = json.JSONDecoder(strict=False).raw_decode, 0, 0, False
    block = text.read(_BLOCK_CHARACTERS)
    limits.check_json_nesting(block.encode(), file)
    if in_array := _ARRAY.match(block):
        at = in_array.end()
    while True:
        at = _BETWEEN.match(block, at).end()  # type: ignore[union-attr]
        if in_array and block.startswith("]", at):
            if "{" in in_array[0]:
                return
            in_array, at = None, at + 1
            continue
        try:
            value, at = decode(block, at)
        except RecursionError:
            raise limits.NESTING.error(file) from None
        except json.JSONDecodeError as error:
            if not ended:
                more = text.read(max(_BLOCK_CHARACTERS, len(block) - at))
                lines_read += block.count("\n", 0, at)
                block, at, ended = block[at:] + more, 0, not more
                limits.WHOLE_FILE.check(len(block) / limits.MB, file)
                limits.check_json_nesting(block.encode(), file)
                continue
            rest = block[at:].strip("` \n")
            is_cut = lines_read and "\n" not in rest and rest.count("{") > rest.count("}")
            if not in_array and (is_cut or not rest):
                report.reject("last line cut off", bool(rest))
                return
            line = lines_read + error.lineno
            raise InputError(f"{file} is not valid JSON: {error.msg}, line {line:,}.") from error
        yield value


class _Flattener:
    """Makes a column of each key, however deep, and a row of each record that has a position."""

    def __init__(self, given: NamedColumns, file: str, size: int, report: ReadLog) -> None:
        self._given, self._file, self._size, self._report = given, file, size, report
        self._cells = 0

    def tables(self, batches: Iterable[list[Record]]) -> Iterator[pl.DataFrame]:
        """A table for each batch, with the columns of the first."""
        schema = None
        for records in batches:
            table = self._without_other_messages(self._table(records))
            if schema is None and not self._has_positions(table):
                raise missing_position(self._file, table.columns)
            schema = schema or table.schema
            yield pl.DataFrame(
                table.get_column(name, default=pl.Series(name, [None] * len(table), kind))
                for name, kind in schema.items()
            )

    def _has_positions(self, table: pl.DataFrame) -> bool:
        return bool(position_roles(table.columns, self._given))

    def _table(self, records: list[Record]) -> pl.DataFrame:
        if len(records) == 1:
            records = self._unpivoted(records[0])
        leaves = self._leaves(records, ())
        lists = {path: leaves.pop(path) for path in list(leaves) if _holds_records(leaves[path])}
        table, best = self._named(leaves), 0
        most = len(table) if self._has_positions(table) else 0
        for values in lists.values():
            groups = [list(_records([value])) for value in values]
            counts = [len(group) for group in groups]
            if sum(counts) > max(most, best):
                inner = self._table(list(chain.from_iterable(groups)))
                if self._has_positions(inner):
                    best, found = sum(counts), self._joined(table, counts, inner)
        return found if best else table

    def _joined(self, outer: pl.DataFrame, counts: list[int], inner: pl.DataFrame) -> pl.DataFrame:
        """The inner rows, with what their outer record says of them all: an id, say."""
        owner = np.repeat(np.arange(len(counts)), counts)
        if _ROW in inner.columns:
            owner = owner[inner[_ROW].to_numpy()]
        elif len(owner) != len(inner):  # one record held whole columns
            owner = np.zeros(len(inner), np.int64)
        own = [*position_roles(outer.columns, self._given).values(), *inner.columns]
        if named_for("time", inner.columns, self._given):
            own += named_for("time", outer.columns, self._given)
        if "name" in outer.columns and "id" not in (*outer.columns, *inner.columns):
            outer = outer.rename({"name": "id"})  # of a trip or a vehicle
        kept = [cells.gather(owner) for cells in outer if cells.name not in own]
        self._count(len(inner) * len(kept))
        return inner.hstack(kept).with_columns(pl.Series(_ROW, owner))

    def _unpivoted(self, record: Record) -> list[Record]:
        """The records in a sole object: columns as pandas writes them, or values by their ids."""
        if isinstance(names := record.get("columns"), list) and type(record.get("data")) is list:
            lists = (row for row in record["data"] if type(row) is list)
            return [dict(zip(map(str, names), row, strict=False)) for row in lists] or [record]
        kinds = set(map(type, record.values()))
        if position_roles(list(record), self._given) and kinds in ({dict}, {list}):
            columns = {k: v if type(v) is dict else dict(enumerate(v)) for k, v in record.items()}
            keys = dict.fromkeys(chain.from_iterable(columns.values()))
            self._count(len(keys) * len(columns))
            return [{name: cells.get(key) for name, cells in columns.items()} for key in keys]
        firsts = [next(_records([value]), {}) for value in record.values()]
        if len(firsts) > 1 and all(position_roles(list(one), self._given) for one in firsts):
            if kinds == {list}:  # a list for each vehicle or trip
                return [{"id": key, "fixes": value} for key, value in record.items()]
            if kinds == {dict} and len(firsts) > 2:
                return firsts
        return [record]

    def _leaves(self, records: list[Record], path: tuple[str, ...]) -> _Leaves:
        found: _Leaves = {}
        keys = dict.fromkeys(chain.from_iterable(records))
        if {"type", "coordinates"} <= keys.keys():
            return _geojson_leaves(records, path)
        if path and (names := next((n for n in _SPLIT_TIMES if keys.keys() == set(n)), None)):
            whole, nanos = (_column(n, [record.get(n) for record in records]) for n in names)
            seconds = whole.cast(pl.Float64, strict=False)
            seconds += nanos.cast(pl.Float64, strict=False).fill_null(0) / 1e9
            return {path: seconds.to_list()}
        for key in keys:
            limits.COLUMNS.check(len(found) + 1, self._file)
            self._count(len(records))
            values = [record.get(key) for record in records]
            if dict in set(map(type, values)):
                inner = [value if type(value) is dict else {} for value in values]
                found |= self._leaves(inner, (*path, key))
            else:
                found[*path, key] = values
        return found

    def _count(self, cells: int) -> None:
        self._cells += cells
        limits.check_expansion(self._cells * limits.NUMBER_BYTES, self._size, self._file)

    def _named(self, leaves: _Leaves) -> pl.DataFrame:
        """A column takes its own key as its name, unless one as near the top has it too."""
        short = {path: _short_name(path) for path in leaves}
        top: dict[str, int] = {}
        for path, name in short.items():
            top[name] = min(len(path), top.get(name, len(path)))
        rivals = Counter(name for path, name in short.items() if len(path) == top[name])
        asked = {normalise(name) for name in self._given.values() if name}
        names = []
        for path, name in short.items():
            is_own = len(path) == top[name] and rivals[name] == 1
            is_asked = normalise(whole := ".".join(path)) in asked
            names.append(name if is_own and not is_asked else whole)
        return pl.DataFrame(map(_column, unique_names(names), leaves.values()))

    def _without_other_messages(self, table: pl.DataFrame) -> pl.DataFrame:
        """OwnTracks and gpsd mix fixes with other messages, and use some names in their own way."""
        table = table.drop(_ROW, strict=False)
        for name, kind in (("_type", "location"), ("class", "TPV")):
            if table.schema.get(name) == pl.String and (is_fix := table[name] == kind).any():
                self._report.tally("not fixes", "other messages", len(table) - int(is_fix.sum()))
                names = {old: new for old, new in _OWNTRACKS.items() if new not in table.columns}
                return table.filter(is_fix).drop("mode", strict=False).rename(names, strict=False)
        return table


def _holds_records(values: list[Any]) -> bool:
    return any(type(value) is list and value and type(value[0]) is dict for value in values)


def _geojson_leaves(shapes: list[Record], path: tuple[str, ...]) -> _Leaves:
    places = [shape.get("coordinates") for shape in shapes]
    if any(shape.get("type", "Point") != "Point" for shape in shapes):
        lines = (shape.get("type") == "LineString" for shape in shapes)
        return {
            (*path, "geometry"): [p if ok else None for p, ok in zip(places, lines, strict=True)]
        }
    pairs = [place if type(place) is list and len(place) > 1 else (None, None) for place in places]
    return {(*path, axis): [pair[n] for pair in pairs] for n, axis in enumerate(("lon", "lat"))}


def _short_name(path: tuple[str, ...]) -> str:
    keys = [key for key in path if not key.startswith("$") and key != "properties"] or [path[-1]]
    return "_".join(keys[-2:]) if keys[-1] in _VAGUE_KEYS else keys[-1]


def _column(name: str, values: list[Any]) -> pl.Series:
    kinds = set(map(type, values)) - {type(None)}
    if kinds == {int}:
        if (whole := pl.Series(name, values, pl.Int64, strict=False)).count() == len(
            values
        ) - values.count(None):
            return whole
    elif kinds and kinds <= {int, float}:
        return pl.Series(name, values, pl.Float64, strict=False)
    if not kinds <= {str}:
        values = [v if v is None or type(v) is str else json.dumps(v) for v in values]
    text = pl.Series(name, values, pl.String)
    if text.str.starts_with("/Date(").any():  # .NET's count is in UTC, whatever offset follows it
        return text.str.replace(r"^/Date\((\d+)([+-]\d{4})?\)/$", "$1")
    return text
