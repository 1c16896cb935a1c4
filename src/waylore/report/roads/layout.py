"""The parts of a page on roads, functions that build them from a table, and the page's HTML."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from waylore._core.arrays import Floats, Ints
from waylore._core.display import as_distance
from waylore.city import City
from waylore.errors import InputError
from waylore.report.assets import Assets
from waylore.report.base_map import BaseMap, coded
from waylore.report.charts import PALETTE, Chart
from waylore.report.templates import render
from waylore.report.traffic import segment_numbers
from waylore.report.wording import Finding, Tile, percent

MAX_LISTED = 50
"""The most ways in a list beside the map."""
_EXAMPLES = 3
UNSURE_BELOW = 0.6
"""The probability below which an answer is called unsure."""
_CERTAINTY = {
    "90% or more": "#9ecae1",
    "75 to 90%": "#4292c6",
    "60 to 75%": "#e69f00",
    "under 60%": "#a50026",
}

_VECTOR_STEPS = 60
"""Vectors are quantised to this many steps each side of zero: enough to rank by, in two digits."""


class LegendRow(NamedTuple):
    """A row of a legend."""

    label: str
    colour: str
    width: float = 2.2


class RoadMapView(NamedTuple):
    """One colouring of the map, with a list of roads beside it."""

    title: str
    note: str
    styles: Sequence[LegendRow]
    pieces: Ints
    grades: Ints
    """For each of `pieces`, its index in `styles`."""
    items: Sequence[tuple[list[int], str]] = ()
    """The listed roads: the pieces of each, and a line of text about it."""
    dotted: bool = False
    """Whether listed roads get a marker, because they are too short to see when zoomed out."""


class RoadTable(NamedTuple):
    """Rows of text. A confusion matrix also has a shade from 0 to 1 for each cell."""

    title: str
    header: list[str]
    rows: list[list[str]]
    shades: list[list[float]] | None = None
    note: str = ""


class RoadBars(NamedTuple):
    """A bar chart. Each row has a name, a caption and a length from 0 to 1."""

    title: str
    rows: Sequence[tuple[str, str, float]]


class RoadPage(NamedTuple):
    """Everything that a page shows."""

    title: str
    tiles: Sequence[Tile]
    findings: Sequence[Finding]
    beside: RoadBars | Chart
    """Shown next to the findings."""
    views: Sequence[RoadMapView]
    facts: pl.DataFrame
    """`piece`, and a text column for each line of a road's card."""
    details: Sequence[RoadTable | RoadBars | Chart] = ()
    notes: Sequence[str] = ()
    vectors: Floats | None = None
    """A vector for each row of `facts`, for the similarity search."""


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


def category_view(
    title: str, note: str, roads: pl.DataFrame, column: str, order: Sequence[str]
) -> RoadMapView:
    """A view with a colour for each value in `order`, listing the longest ways of each.

    Earlier values get wider lines. Values beyond the palette share its last colour.
    """
    names = list(order) if len(order) <= len(PALETTE) else [*order[: len(PALETTE) - 1], "others"]
    widths = np.linspace(3.4, 1.3, len(names)).tolist()
    styles = [LegendRow(*style) for style in zip(names, PALETTE, widths, strict=False)]
    known = roads.drop_nulls(column)
    grades = known[column].replace_strict(order, range(len(order)), return_dtype=pl.Int64)
    known = known.with_columns(grade=grades.clip(0, len(names) - 1))
    items = [
        (way["pieces"], f"{way[column]} · {as_distance(way['length_m'])}")
        for grade in range(len(names))
        for longest in [by_way(known.filter(grade=grade)).sort("length_m", descending=True)]
        for way in longest.head(_EXAMPLES).iter_rows(named=True)
    ]
    note += " The longest ways of each are listed."
    return RoadMapView(
        title, note, styles, known["piece"].to_numpy(), known["grade"].to_numpy(), items
    )


def probability_view(roads: pl.DataFrame, column: str) -> RoadMapView:
    """A view coloured by `probability`, listing the least certain ways with their `column`."""
    styles = [LegendRow(label, colour) for label, colour in _CERTAINTY.items()]
    grades = np.digitize(roads["probability"].to_numpy(), [0.9, 0.75, UNSURE_BELOW])
    items = [
        (way["pieces"], f"{way[column]}, at {percent(way['probability'])}")
        for way in by_way(roads.sort("probability", "piece")).head(MAX_LISTED).iter_rows(named=True)
    ]
    note = "The probability of each road's answer. The least sure ways come first."
    return RoadMapView("Probability", note, styles, roads["piece"].to_numpy(), grades, items)


def by_way(roads: pl.DataFrame) -> pl.DataFrame:
    """The first row of each way, with a list of its `pieces` and their total `length_m`."""
    return roads.group_by("way_id", maintain_order=True).agg(
        pl.exclude("length_m").first(), pl.col("length_m").sum(), pieces="piece"
    )


def length_bars(title: str, roads: pl.DataFrame, column: str, order: Sequence[str]) -> RoadBars:
    """The length of road with each value of `column`."""
    metres = dict(roads.group_by(column).agg(pl.col("length_m").sum()).rows())
    total = sum(metres.values())
    rows = [
        (name, as_distance(metres[name]), metres[name] / total) for name in order if name in metres
    ]
    return RoadBars(title, rows)


def confusion_table(
    title: str, note: str, pairs: pl.DataFrame, rows: Sequence[str], columns: Sequence[str]
) -> RoadTable:
    """A confusion matrix of the two columns of `pairs`, shaded by share of the row."""
    counts = {(row, column): n for row, column, n in pairs.group_by(pl.all()).len().rows()}
    matrix = {row: [counts.get((row, column), 0) for column in columns] for row in rows}
    matrix = {row: cells for row, cells in matrix.items() if any(cells)}
    return RoadTable(
        title,
        ["", *columns],
        [[row, *(f"{cell:,}" for cell in cells)] for row, cells in matrix.items()],
        [[cell / sum(cells) for cell in cells] for cells in matrix.values()],
        note,
    )


def as_percent(column: str) -> pl.Expr:
    """Probabilities as text. None is rounded to 0% or 100%, which would claim certainty."""
    whole = pl.format("{}%", (100 * pl.col(column)).round().cast(int))
    return whole.replace({"0%": "under 1%", "100%": "over 99%"})


def extent_tile(roads: pl.DataFrame) -> Tile:
    """The total length of the roads, and their numbers of pieces and ways."""
    counts = f"{len(roads):,} pieces of {roads['way_id'].n_unique():,} ways"
    return Tile("Roads", as_distance(float(roads["length_m"].sum())), [counts])


def length_share(roads: pl.DataFrame, condition: pl.Expr) -> str:
    """The percentage of the roads' length that meets a condition."""
    return percent(float(roads.filter(condition)["length_m"].sum()), float(roads["length_m"].sum()))


def render_road_page(page: RoadPage, city: City) -> str:
    """The page as one HTML document."""
    pieces, weight = page.facts["piece"].to_numpy(), np.zeros(len(city.pieces))
    weight[pieces] = 1
    weight[[piece for view in page.views for item, _ in view.items for piece in item]] = 2
    base = BaseMap.of(city, weight)
    row = np.full(len(city.pieces), -1)
    row[pieces] = np.arange(len(pieces))
    rows = pl.Series(row[base.pieces]).replace(-1, None)
    ends = city.network.vertex_offsets[pieces]
    data = {
        "map": base.data(city.network.lon[ends], city.network.lat[ends]),
        "views": [_view_data(view, base) for view in page.views],
        "facts": [(column.name, coded(column.gather(rows))) for column in page.facts.drop("piece")],
        "vectors": None,
    }
    if page.vectors is not None:
        vectors = np.where(row[base.pieces, None] >= 0, page.vectors[row[base.pieces]], 0)
        unit = vectors / np.linalg.norm(vectors, axis=1, keepdims=True).clip(1e-9)
        data["vectors"] = np.rint(_VECTOR_STEPS * unit).astype(int).ravel().tolist()
    return render(
        "roads.html",
        Assets.with_map(["roads_page"], data),
        city.credit,
        title=page.title,
        subtitle=str(city.box).capitalize(),
        page=page,
        notes=[*page.notes, base.note("those with an answer")],
    )


def _view_data(view: RoadMapView, base: BaseMap) -> dict[str, Any]:
    grades = np.full(len(base.numbers), -1)
    grades[view.pieces] = view.grades
    return {
        "title": view.title,
        "note": view.note,
        "styles": [style._asdict() for style in view.styles],
        "dotted": view.dotted,
        "grades": grades[base.pieces].tolist(),
        "items": [
            {"pieces": base.numbers[pieces].tolist(), "line": line} for pieces, line in view.items
        ],
    }
