"""The true answers to a user's task, from a table of their own."""

import csv
import io

import polars as pl

from waylore._io.files import PathLike, as_path
from waylore._io.limits import COLUMNS, check_size
from waylore.errors import InputError
from waylore.tasks.own.definition import Field
from waylore.trips.readers.columns import read_ids
from waylore.trips.readers.parquet import open_parquet


def read_labels(source: PathLike | pl.DataFrame, name: str, field: Field) -> pl.DataFrame:
    """`trip_id` as text, and `label`, for each trip that has one."""
    table = source if isinstance(source, pl.DataFrame) else _read(source)
    where = "the labels" if isinstance(source, pl.DataFrame) else str(source)
    columns = {column.strip().casefold(): column for column in table.columns}
    if not {"trip_id", name.casefold()} <= set(columns):
        raise InputError(
            f"The columns of {where} must include trip_id and {name}; "
            f"they are {', '.join(table.columns)}."
        )
    trip_id, given = (
        read_ids(table[columns[column]].cast(pl.String), where)
        for column in ("trip_id", name.casefold())
    )
    labels = pl.DataFrame({"trip_id": trip_id, "given": given}).drop_nulls()
    labels = labels.with_columns(label=_understood(labels["given"], field))
    if len(unknown := labels.filter(pl.col("label").is_null())):
        wanted = ", ".join(field.choices) or "a number from {:g} to {:g}".format(*field.bounds)
        raise InputError(f"{name} is {unknown['given'][0]!r} in {where}; it must be {wanted}.")
    labels = labels.drop("given").unique(maintain_order=True)
    if len(twice := labels.filter(pl.col("trip_id").is_duplicated())):
        raise InputError(f"Trip {twice['trip_id'][0]} has two different labels in {where}.")
    return labels


def _understood(given: pl.Series, field: Field) -> pl.Series:
    if field.type == "number":
        # A comma before three digits may part thousands, so only the others are decimal commas.
        numbers = given.str.replace(r",(\d{1,2}|\d{4,})$", ".$1").cast(pl.Float64, strict=False)
        return numbers.set(~numbers.is_between(*field.bounds).fill_null(False), None)
    if field.type == "text":
        raise InputError("Free text cannot be scored: put a choice or a number first in [answer].")
    choices = {choice.casefold(): choice for choice in field.choices}
    return pl.Series([choices.get(label.casefold()) for label in given], dtype=pl.String)


def _read(source: PathLike) -> pl.DataFrame:
    path = as_path(source, "labels")
    try:
        if path.suffix.lower() == ".parquet":
            return open_parquet(path, reached=lambda _: None).whole()
        text = check_size(path).read_text(encoding="utf-8-sig").lstrip()
        separator = max(",;\t", key=text.partition("\n")[0].count)
        rows = csv.DictReader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
        COLUMNS.check(len(rows.fieldnames or ()), source)
        return pl.DataFrame(list(rows), dict.fromkeys(rows.fieldnames or (), pl.String))
    except UnicodeDecodeError as error:
        raise InputError(f"{source} is not UTF-8 text. Save it as 'CSV UTF-8'.") from error
    except (OSError, csv.Error, pl.exceptions.PolarsError) as error:
        raise InputError(f"Cannot read the labels {source}: {error}.") from error
