"""A page on roads, from the table that it is about."""

from typing import Any

import numpy as np
import polars as pl

from waylore._io.files import PathLike
from waylore.city import City
from waylore.errors import InputError
from waylore.report.assets import Assets
from waylore.report.base_map import BaseMap, coded
from waylore.report.roads.alignment import alignment_contents
from waylore.report.roads.classes import class_contents
from waylore.report.roads.contents import Contents, View
from waylore.report.roads.embeddings import embedding_contents
from waylore.report.roads.scores import score_contents
from waylore.report.templates import check_page_path, render, write_page
from waylore.roads.maps import Map, as_city

_VECTOR_STEPS = 60
"""To each side of zero: enough to rank roads by, in two digits."""


def report_roads(table: pl.DataFrame, city: Map, output: PathLike, *, seed: int = 0) -> None:
    """Write a page on what `roads.classify`, `align`, `embed` or `evaluate` gave for this map.

    For `evaluate`, give its `seed`: the blocks are held out once more, to map the errors.
    """
    check_page_path(output)
    city = as_city(city)
    write_page(_html(_contents(table, city, seed), city), output)


def _contents(table: pl.DataFrame, city: City, seed: int) -> Contents:
    columns = set(table.columns) if isinstance(table, pl.DataFrame) else set()
    if {"segment_id", "road_class", "suspect"} <= columns:
        return class_contents(table, city)
    if {"segment_id", "label", "verified"} <= columns:
        return alignment_contents(table, city)
    if {"segment_id", "e0"} <= columns:
        return embedding_contents(table, city)
    if {"model", "split", "macro_f1"} <= columns:
        return score_contents(table, city, seed)
    raise InputError("This takes the table that roads.classify, align, embed or evaluate returned.")


def _html(page: Contents, city: City) -> str:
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
        "views": [_view(view, base) for view in page.views],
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


def _view(view: View, base: BaseMap) -> dict[str, Any]:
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
