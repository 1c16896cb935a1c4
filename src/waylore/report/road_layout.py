"""`RoadPage`, which collects the parts of a page on roads and renders them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from waylore._core.arrays import Floats, Ints
from waylore._core.display import as_distance, percent
from waylore.city.model import City, segment_numbers
from waylore.errors import InputError
from waylore.report.base_map import BaseMap, dictionary_encoded
from waylore.report.charts import PALETTE, Chart
from waylore.report.page import Tile, render_with_map
from waylore.roads.labels import WAY_URL
from waylore.tasks.cards import Finding

MAX_LISTED = 50
"""The most ways in a list beside the map."""
UNSURE_BELOW = 0.6
"""The probability below which an answer is called unsure."""
_EXAMPLES = 3
_CERTAINTY = {
    "90% or more": "#9ecae1",
    "75 to 90%": "#4292c6",
    "60 to 75%": "#e69f00",
    "under 60%": "#a50026",
}
_VECTOR_STEPS = 60
"""Vectors are quantised to this many steps each side of zero: enough to rank by, in two digits."""


class LinkedCell(NamedTuple):
    """A table's cell, which is a link if it has a `url`."""

    text: str
    url: str | None


class RoadPage:
    """Parts are shown in the order added. The first panel lies beside the findings."""

    def __init__(self, title: str, city: City) -> None:
        self._title, self._city = title, city
        self._tiles: list[Tile] = []
        self._findings: list[Finding] = []
        self._views: list[dict[str, Any]] = []
        self.panels: list[Chart | dict[str, Any]] = []

    def add_tile(self, label: str, figure: str, *lines: str) -> None:
        self._tiles.append(Tile(label, figure, lines))

    def add_extent_tile(self, roads: pl.DataFrame) -> None:
        counts = f"{len(roads):,} pieces of {roads['way_id'].n_unique():,} ways"
        self.add_tile("Roads", as_distance(float(roads["length_m"].sum())), counts)

    def add_finding(self, claim: str, detail: str) -> None:
        self._findings.append(Finding(claim, detail))

    def add_view(
        self,
        title: str,
        note: str,
        legend: Sequence[tuple[str, str, float]],
        roads: pl.DataFrame,
        bins: Ints,
        items: Sequence[tuple[list[int], str]],
        *,
        dotted: bool = False,
    ) -> None:
        """Add a colouring of the map, with a list of roads beside it.

        `legend` has labels, colours and line widths, and `bins` an index into it for each road.
        Each of `items` is a listed road's pieces and a line about it. If `dotted`, listed roads
        get a marker, because they are too short to see when zoomed out.
        """
        by_number = np.full(len(self._city.pieces), -1)
        by_number[roads["piece"].to_numpy()] = bins
        styles = [dict(zip(("label", "colour", "width"), row, strict=True)) for row in legend]
        view = {"title": title, "note": note, "styles": styles, "dotted": dotted}
        self._views.append(view | {"bins": by_number, "items": items})

    def add_category_view(
        self, title: str, note: str, roads: pl.DataFrame, column: str, order: Sequence[str]
    ) -> None:
        """Add a view with a colour for each value in `order`, listing the longest ways of each.

        Earlier values get wider lines. Values beyond the palette share its last colour.
        """
        names = order if len(order) <= len(PALETTE) else [*order[: len(PALETTE) - 1], "others"]
        widths = np.linspace(3.4, 1.3, len(names)).tolist()
        legend = list(zip(names, PALETTE, widths, strict=False))
        known = roads.drop_nulls(column)
        bins = ranks(known[column], order).clip(0, len(names) - 1)
        items = [
            (way["pieces"], f"{way[column]} · {as_distance(way['length_m'])}")
            for number in range(len(names))
            for longest in [by_way(known.filter(bins == number)).sort("length_m", descending=True)]
            for way in longest.head(_EXAMPLES).iter_rows(named=True)
        ]
        note += " The longest ways of each are listed."
        self.add_view(title, note, legend, known, bins, items)

    def add_probability_view(self, roads: pl.DataFrame, column: str) -> None:
        """Add a view coloured by `probability`, listing the least certain ways with `column`."""
        legend = [(label, colour, 2.2) for label, colour in _CERTAINTY.items()]
        bins = np.digitize(roads["probability"].to_numpy(), [0.9, 0.75, UNSURE_BELOW])
        ways = by_way(roads.sort("probability", "piece")).head(MAX_LISTED).iter_rows(named=True)
        items = [
            (way["pieces"], f"{way[column]}, at {percent(way['probability'])}") for way in ways
        ]
        note = "The probability of each road's answer. The least sure ways come first."
        self.add_view("Probability", note, legend, roads, bins, items)

    def add_bars(self, title: str, bars: Sequence[tuple[str, str, float]]) -> None:
        """Add a bar chart. Each bar has a name, a caption and a length from 0 to 1."""
        self.panels.append({"title": title, "bars": bars})

    def add_length_bars(
        self, title: str, roads: pl.DataFrame, column: str, order: Sequence[str]
    ) -> None:
        """Add a bar for the length of road with each value of `column`."""
        metres = lengths_by(roads, column)
        total = sum(metres.values())
        bars = [(it, as_distance(metres[it]), metres[it] / total) for it in order if it in metres]
        self.add_bars(title, bars)

    def add_table(self, title: str, header: list[str], rows: list[list[Any]], **extra: Any) -> None:
        """Add rows of text, perhaps with a `note`, and with `shades` from 0 to 1 for the cells."""
        self.panels.append({"title": title, "header": header, "rows": rows, **extra})

    def add_confusion_matrix(
        self,
        title: str,
        note: str,
        pairs: pl.DataFrame,
        rows: Sequence[str],
        columns: Sequence[str],
    ) -> None:
        """Add the counts of the two columns of `pairs`, shaded by share of the row."""
        counts = {(row, column): n for row, column, n in pairs.group_by(pl.all()).len().rows()}
        matrix = {row: [counts.get((row, column), 0) for column in columns] for row in rows}
        matrix = {row: cells for row, cells in matrix.items() if any(cells)}
        texts = [[row, *(f"{cell:,}" for cell in cells)] for row, cells in matrix.items()]
        shades = [[cell / sum(cells) for cell in cells] for cells in matrix.values()]
        self.add_table(title, ["", *columns], texts, shades=shades, note=note)

    def render(self, facts: pl.DataFrame, note: str, vectors: Floats | None = None) -> str:
        """The page as HTML, with a `note` on what was sampled.

        `facts` has `piece`, and a text column for each line of a road's card; one named `url`
        becomes a link. `vectors` has a row for each of its rows, for the similarity search.
        """
        city, pieces = self._city, facts["piece"].to_numpy()
        linked = "url" in facts.columns and facts["url"].is_not_null().any()
        facts = facts.drop("url", strict=False)
        weight = np.zeros(len(city.pieces))
        weight[pieces] = 1
        weight[[piece for view in self._views for item, _ in view["items"] for piece in item]] = 2
        base = BaseMap.of(city, weight)
        row = np.full(len(city.pieces), -1)
        row[pieces] = np.arange(len(pieces))
        rows = pl.Series(row[base.pieces]).replace(-1, None)
        starts = city.network.vertex_offsets[pieces]
        data = {
            "map": base.data(city.network.lon[starts], city.network.lat[starts]),
            "views": [_renumbered(view, base) for view in self._views],
            "facts": [(it.name, dictionary_encoded(it.gather(rows))) for it in facts.drop("piece")],
            "wayUrl": WAY_URL if linked else None,
        }
        if vectors is not None:
            vectors = np.where(row[base.pieces, None] >= 0, vectors[row[base.pieces]], 0)
            unit = vectors / np.linalg.norm(vectors, axis=1, keepdims=True).clip(1e-9)
            data["vectors"] = np.rint(_VECTOR_STEPS * unit).astype(int).ravel().tolist()
        return render_with_map(
            "roads.html",
            city.credit,
            ["roads_page"],
            data,
            title=self._title,
            subtitle=str(city.box).capitalize(),
            tiles=self._tiles,
            findings=self._findings,
            panels=self.panels,
            notes=[note, base.note("those with an answer")],
        )


def _renumbered(view: dict[str, Any], base: BaseMap) -> dict[str, Any]:
    """A view for roads_page.js, with its pieces numbered as the page draws them."""
    items = [{"pieces": base.numbers[own].tolist(), "line": line} for own, line in view["items"]]
    return view | {"bins": view["bins"][base.pieces].tolist(), "items": items}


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


def by_way(roads: pl.DataFrame) -> pl.DataFrame:
    """The first row of each way, with a list of its `pieces` and their total `length_m`."""
    return roads.group_by("way_id", maintain_order=True).agg(
        pl.exclude("length_m").first(), pl.col("length_m").sum(), pieces="piece"
    )


def lengths_by(roads: pl.DataFrame, column: str) -> dict[str, float]:
    """The metres of road with each value of a column, the longest first."""
    totals = roads.group_by(column).agg(pl.sum("length_m"))
    return dict(totals.sort(-pl.col("length_m"), column).rows())


def ranks(names: pl.Series, order: Sequence[str]) -> Ints:
    """The position of each name in `order`."""
    return names.cast(pl.Enum(order)).to_physical().to_numpy().astype(int)


def as_percent(column: str) -> pl.Expr:
    """Probabilities as text. None is rounded to 0% or 100%, which would claim certainty."""
    whole = pl.format("{}%", (100 * pl.col(column)).round().cast(int))
    return whole.replace({"0%": "under 1%", "100%": "over 99%"})


def length_share(roads: pl.DataFrame, condition: pl.Expr) -> str:
    """The percentage of the roads' length that meets a condition."""
    return percent(float(roads.filter(condition)["length_m"].sum()), float(roads["length_m"].sum()))
