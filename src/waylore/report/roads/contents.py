"""What a page on roads is made of."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import polars as pl

from waylore._core.arrays import Floats, Ints
from waylore._core.summaries import as_distance
from waylore.city import City
from waylore.errors import InputError
from waylore.report.charts import PALETTE, Chart
from waylore.report.traffic import segment_numbers
from waylore.report.wording import Finding, Tile, percent

LISTED = 50
_EXAMPLES = 3
SURE = 0.6
"""The probability below which an answer is called unsure."""
_CERTAINTY = {
    "90% or more": "#9ecae1",
    "75 to 90%": "#4292c6",
    "60 to 75%": "#e69f00",
    "under 60%": "#a50026",
}


class Style(NamedTuple):
    """A row of a legend."""

    label: str
    colour: str
    width: float = 2.2


class View(NamedTuple):
    """One colouring of the map, with a list of roads beside it."""

    title: str
    note: str
    styles: Sequence[Style]
    pieces: Ints
    grades: Ints
    """The style of each of `pieces`."""
    items: Sequence[tuple[list[int], str]] = ()
    """Roads to choose: their pieces, and a line about each."""
    dotted: bool = False
    """Whether those get a dot, being too few and short to see from afar."""


class Table(NamedTuple):
    """Text in rows, with cells shaded from 0 to 1 if it is a matrix."""

    title: str
    header: list[str]
    rows: list[list[str]]
    shades: list[list[float]] | None = None
    note: str = ""


class Bars(NamedTuple):
    """Shares from 0 to 1, each with its name and its text."""

    title: str
    rows: Sequence[tuple[str, str, float]]


class Contents(NamedTuple):
    """A page."""

    title: str
    tiles: Sequence[Tile]
    findings: Sequence[Finding]
    beside: Bars | Chart
    """Shown next to the findings."""
    views: Sequence[View]
    facts: pl.DataFrame
    """`piece`, and a text column for each line of a road's card."""
    details: Sequence[Table | Bars | Chart] = ()
    notes: Sequence[str] = ()
    vectors: Floats | None = None
    """For each row of `facts`, to find similar roads by."""


def by_piece(table: pl.DataFrame, city: City) -> pl.DataFrame:
    """A row for each piece in a table of segments, with its `piece`, `street` and `length_m`."""
    segment = segment_numbers(city, table["segment_id"].to_numpy())
    if not len(segment):
        raise InputError("The table has no roads to report on.")
    if (segment < 0).any():
        raise InputError("The table has roads that this map lacks; pass the map it was made from.")
    piece, rows = np.unique(segment >> 1, return_index=True)
    return table.drop("geometry", strict=False)[rows].with_columns(
        piece=piece,
        street=city.pieces["name"].gather(piece),
        length_m=city.network.length_m[2 * piece],
    )


def categories(
    title: str, note: str, roads: pl.DataFrame, column: str, order: Sequence[str]
) -> View:
    """A colour for each value, the first the widest, and a list of the longest ways with each.

    Values past the palette share its last colour.
    """
    names = list(order) if len(order) <= len(PALETTE) else [*order[: len(PALETTE) - 1], "others"]
    widths = np.linspace(3.4, 1.3, len(names)).tolist()
    styles = [Style(*style) for style in zip(names, PALETTE, widths, strict=False)]
    known = roads.drop_nulls(column)
    grades = known[column].replace_strict(order, range(len(order)), return_dtype=pl.Int64)
    known = known.with_columns(grade=grades.clip(0, len(names) - 1))
    items = [
        (way["pieces"], f"{way[column]} · {as_distance(way['length_m'])}")
        for grade in range(len(names))
        for longest in [ways(known.filter(grade=grade)).sort("length_m", descending=True)]
        for way in longest.head(_EXAMPLES).iter_rows(named=True)
    ]
    note += " The longest ways of each are listed."
    return View(title, note, styles, known["piece"].to_numpy(), known["grade"].to_numpy(), items)


def certainty(roads: pl.DataFrame, column: str) -> View:
    """By the `probability` of the answer in this column, with the least sure ways listed."""
    styles = [Style(label, colour) for label, colour in _CERTAINTY.items()]
    grades = np.digitize(roads["probability"].to_numpy(), [0.9, 0.75, SURE])
    items = [
        (way["pieces"], f"{way[column]}, at {percent(way['probability'])}")
        for way in ways(roads.sort("probability", "piece")).head(LISTED).iter_rows(named=True)
    ]
    note = "The probability of each road's answer. The least sure ways come first."
    return View("Probability", note, styles, roads["piece"].to_numpy(), grades, items)


def ways(roads: pl.DataFrame) -> pl.DataFrame:
    """The first row of each way, with all its `pieces` here and their `length_m`."""
    return roads.group_by("way_id", maintain_order=True).agg(
        pl.exclude("length_m").first(), pl.col("length_m").sum(), pieces="piece"
    )


def lengths(title: str, roads: pl.DataFrame, column: str, order: Sequence[str]) -> Bars:
    """How much road has each value."""
    metres = dict(roads.group_by(column).agg(pl.col("length_m").sum()).rows())
    total = sum(metres.values())
    rows = [
        (name, as_distance(metres[name]), metres[name] / total) for name in order if name in metres
    ]
    return Bars(title, rows)


def confusion(
    title: str, note: str, pairs: pl.DataFrame, rows: Sequence[str], columns: Sequence[str]
) -> Table:
    """How many pieces have each pair of values in two columns, shaded by share of the row."""
    counts = {(row, column): n for row, column, n in pairs.group_by(pl.all()).len().rows()}
    matrix = {row: [counts.get((row, column), 0) for column in columns] for row in rows}
    matrix = {row: cells for row, cells in matrix.items() if any(cells)}
    return Table(
        title,
        ["", *columns],
        [[row, *(f"{cell:,}" for cell in cells)] for row, cells in matrix.items()],
        [[cell / sum(cells) for cell in cells] for cells in matrix.values()],
        note,
    )


def as_percent(column: str) -> pl.Expr:
    """A column of shares as text. No model is wholly sure, so none is rounded to all or none."""
    whole = pl.format("{}%", (100 * pl.col(column)).round().cast(int))
    return whole.replace({"0%": "under 1%", "100%": "over 99%"})


def extent(roads: pl.DataFrame) -> Tile:
    """How much road a page is about."""
    counts = f"{len(roads):,} pieces of {roads['way_id'].n_unique():,} ways"
    return Tile("Roads", as_distance(float(roads["length_m"].sum())), [counts])


def share(roads: pl.DataFrame, condition: pl.Expr) -> str:
    """Of their length."""
    return percent(float(roads.filter(condition)["length_m"].sum()), float(roads["length_m"].sum()))
