"""Delimited text to cells, for a file of fixes or any other list."""

import csv
import io
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import polars as pl

from waylore.errors import InputError


class Header(NamedTuple):
    """Where a table starts, and how its rows are divided."""

    lines: int
    """How many lines to pass over, the header's own included."""
    separator: str
    names: list[str]


@contextmanager
def naming_faults(file: str) -> Iterator[None]:
    """Turn the errors of decoding and splitting a file into messages."""
    try:
        yield
    except UnicodeDecodeError as error:
        raise InputError(f"{file} is not UTF-8 text. Save it as 'CSV UTF-8'.") from error
    except csv.Error as error:
        raise InputError(f'{file} has a stray or unclosed quote mark ("): {error}.') from error


def split_line(line: str, separator: str) -> list[str]:
    """The cells of one line, without their padding."""
    cells = next(csv.reader([line[:50_000]], delimiter=separator, skipinitialspace=True), [])
    return [cell.strip() for cell in cells]


def read_cells(block: str, separator: str, names: list[str]) -> pl.DataFrame:
    """A column of text for each name. Short rows are padded, and long ones cut."""
    schema = dict.fromkeys(names, pl.String)
    # Polars reads strict CSV only: no padding, and no bare quote marks as in 41°08'26"N.
    loose = f'[^"\n{separator}]"[^"\n{separator}]|{re.escape(separator)} +"'
    if separator != " " and not ('"' in block and pl.Series([block]).str.contains(loose)[0]):
        try:
            return pl.read_csv(
                ("\n" + block).encode(),
                has_header=False,
                separator=separator,
                schema=schema,
                truncate_ragged_lines=True,
                missing_columns="insert",
            )
        except pl.exceptions.ComputeError:
            pass
    csv.field_size_limit(max(csv.field_size_limit(), len(block)))
    lines = io.StringIO(re.sub(r'" +(?=[\n,;|\t])', '"', block))
    rows = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
    padded = [(row + [""] * len(schema))[: len(schema)] for row in rows]
    return pl.DataFrame(padded, schema, orient="row")
