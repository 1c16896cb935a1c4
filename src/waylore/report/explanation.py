"""One trip's answer with whatever its engine can say about it, for a terminal or a page."""

import json
from dataclasses import dataclass
from html import escape
from typing import Any

import numpy as np
import polars as pl
import shapely

from waylore._core.display import as_duration, printable
from waylore._io.files import PathLike
from waylore.city.routes import route_points
from waylore.drawing import Line, Mark, View, draw, end_marks
from waylore.engines.base import Explanation
from waylore.report.page import render, write_page
from waylore.tasks import Dataset

_DRAWN = ("expected_route", "halts")
"""Columns that are drawn on the picture, and too long to print."""
_KEY = {
    "first_fix": "The odd stretch is red.",
    "expected_route": "The expected route is green.",
    "halts": "Each halt is tagged with its length.",
}
_USAGE = ("prompt_tokens", "completion_tokens", "latency_s", "cost_usd")


@dataclass(frozen=True, repr=False, eq=False)
class Explained:
    """One trip's answer and its explanation. Print it, or `save` it as a page."""

    answer: pl.DataFrame
    """The trip's rows, as `predict` gives them."""
    _title: str
    _details: Explanation
    _trip: Dataset
    _finished: bool

    def __repr__(self) -> str:
        blocks = [self._title, *(_lines(row) for row in _facts(self.answer))]
        for text, frame in self._details.follow_ups:
            blocks.append(f"> {text}\n{_lines(_facts(frame)[0])}")
        # A model's words, or a trip's id, must not send control codes to the terminal.
        return "\n".join(map(printable, "\n\n".join(blocks).split("\n")))

    def _repr_html_(self) -> str:
        page = escape(self.html())
        return f'<iframe sandbox srcdoc="{page}" width="100%" height="640" frameborder=0></iframe>'

    def html(self) -> str:
        """One page that makes no network request and runs no script."""
        details = self._details
        return render(
            "explanation.html",
            "" if self._trip.map is None else self._trip.map.credit,
            simulated=self._trip.trips.simulated,
            title=self._title,
            rows=_facts(self.answer),
            follow_ups=[(text, _facts(frame)[0]) for text, frame in details.follow_ups],
            usage=_USAGE,
            picture=self._picture(),
            caption=self._caption(),
            prompt=details.prompt,
            shown=details.shown,
        )

    def save(self, path: PathLike) -> None:
        """Write the page atomically."""
        write_page(self.html(), path)

    def _caption(self) -> str:
        row = self.answer.row(0, named=True)
        drawn = (text for column, text in _KEY.items() if row.get(column) is not None)
        return " ".join(["The trip is blue, and its GPS positions are dots.", *drawn])

    def _picture(self) -> bytes | None:
        """The trip, with whatever places the answer names."""
        trips, row = self._trip.trips, self.answer.row(0, named=True)
        if not len(trips.lon):
            return None
        track = Line(trips.lon, trips.lat)
        lines = [track, track._replace(role="fixes")]
        if self._trip.map is not None and self._trip.matched.whole[0]:
            lines[0] = Line(*route_points(self._trip.city, self._trip.matched.routes)[0].T)
        if row.get("first_fix") is not None:
            odd = slice(max(row["first_fix"] - 1, 0), row["last_fix"] + 2)
            lines.insert(1, Line(trips.lon[odd], trips.lat[odd], "suspect"))
        marks = end_marks(track, "end" if self._finished else "now")
        for part in shapely.get_parts(shapely.from_wkt(row.get("expected_route"))):
            points = shapely.get_coordinates(part)
            lines.append(Line(points[:, 0], points[:, 1], "expected"))
        for first, last in json.loads(row.get("halts") or "[]"):
            halted = as_duration(trips.time[last] - trips.time[first])
            marks.append(Mark(trips.lon[first], trips.lat[first], "halt", halted))
        if not self._finished and row.get("lon") is not None:
            marks.append(Mark(row["lon"], row["lat"], "point", "guess"))
        lon, lat = (
            np.concatenate([*(line[axis] for line in lines), [mark[axis] for mark in marks]])
            for axis in (0, 1)
        )
        return draw(self._trip.map, View.around(lon, lat), lines, marks)


def _facts(frame: pl.DataFrame) -> list[dict[str, str]]:
    return [
        {name: _formatted(name, value) for name, value in row.items() if value is not None}
        for row in frame.drop("trip_id", *_DRAWN, strict=False).iter_rows(named=True)
    ]


def _formatted(name: str, value: Any) -> str:
    if not isinstance(value, float):
        return str(value)
    if name.endswith(("lon", "lat")):
        return f"{value:.5f}"
    return f"{value:.0f}" if abs(value) >= 100 else f"{value:.3g}"


def _lines(facts: dict[str, str]) -> str:
    return "\n".join(f"{name}: {value}" for name, value in facts.items())
