"""One trip's answer with whatever its engine can say about it, for a terminal or a page."""

from collections.abc import Sequence
from dataclasses import dataclass
from html import escape
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from waylore._core.display import printable
from waylore._io.files import PathLike
from waylore.city.routes import route_points
from waylore.drawing import Line, Mark, View, draw, end_marks
from waylore.engines.base import Explanation
from waylore.report.assets import Assets
from waylore.report.templates import render, write_page
from waylore.tasks import Dataset

_TOP_WORDS = 3
_MOST_TAGS = 24
_SMALL_PRINT = ("prompt_tokens", "completion_tokens", "latency_s", "cost_usd")


class Card(NamedTuple):
    """One row of an answer, by how much each part matters to a reader."""

    answer: dict[str, str]
    reasoning: str
    small_print: dict[str, str]

    @classmethod
    def of(cls, facts: dict[str, str]) -> "Card":
        answer = {name: fact for name, fact in facts.items() if (name, fact) != ("status", "ok")}
        small_print = {name: answer.pop(name) for name in _SMALL_PRINT if name in answer}
        return cls(answer, answer.pop("reasoning", ""), small_print)


def captioned(shown: Sequence[str | bytes]) -> list[tuple[str, bytes | None]]:
    """A request's texts, each with the picture that follows it."""
    pairs = zip(shown, [*shown[1:], ""], strict=False)
    return [
        (text, after if isinstance(after, bytes) else None)
        for text, after in pairs
        if isinstance(text, str)
    ]


class Heat(NamedTuple):
    """Attention by point and anchor word. The trained anchors are no words, and kept apart."""

    words: list[str]
    shares: list[tuple[float, ...]]
    least: float
    most: float
    rest: list[float]

    @classmethod
    def of(cls, table: pl.DataFrame) -> "Heat":
        rest = table.get_column("trained anchors", default=pl.zeros(len(table), eager=True))
        words = table.drop("trained anchors", strict=False)
        shares = words.to_numpy()
        return cls(words.columns, words.rows(), shares.min(), shares.max(), rest.to_list())

    def shade(self, share: float) -> float:
        """From 0 to 1. Attention is often nearly even, so the palest cell is the least, not 0."""
        return (share - self.least) / max(self.most - self.least, 1e-9)


@dataclass(frozen=True, repr=False, eq=False)
class Explained:
    """Print it, or `save` it as a page."""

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
        if heat := self._heat():
            points = (
                f"{number:4}  {', '.join(f'{heat.words[n]} {shares[n]:.0%}' for n in best)}"
                for number, shares in enumerate(heat.shares, 1)
                for best in [np.argsort(shares)[::-1][:_TOP_WORDS]]
            )
            blocks.append("\n".join(["The anchor words that each point attends to most:", *points]))
        # A model's words, or a trip's id, must not steer the terminal.
        return "\n".join(map(printable, "\n\n".join(blocks).split("\n")))

    def _repr_html_(self) -> str:
        page = escape(self.html())
        return f'<iframe sandbox srcdoc="{page}" width="100%" height="640" frameborder=0></iframe>'

    def html(self) -> str:
        """One page that makes no network request and runs no script."""
        details = self._details
        return render(
            "explanation.html",
            Assets.plain("explanation"),
            "" if self._trip.map is None else self._trip.map.credit,
            simulated=self._trip.trips.simulated,
            title=self._title,
            rows=[Card.of(row) for row in _facts(self.answer)],
            follow_ups=[(text, Card.of(_facts(frame)[0])) for text, frame in details.follow_ups],
            heat=self._heat(),
            picture=self._picture(),
            prompt=details.prompt,
            shown=captioned(details.shown),
        )

    def save(self, path: PathLike) -> None:
        """Write the page, whole or not at all."""
        write_page(self.html(), path)

    def _heat(self) -> Heat | None:
        words = self._details.words
        return None if words is None or not len(words) else Heat.of(words.drop("lon", "lat"))

    def _picture(self) -> bytes | None:
        """The trip, with the points that were read and whatever places the answer names."""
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
        if not self._finished and row.get("lon") is not None:
            marks.append(Mark(row["lon"], row["lat"], "point", "guess"))
        if self._details.words is not None:
            points = list(enumerate(self._details.words.select("lon", "lat").rows(), 1))
            tagged = points[:: len(points) // (_MOST_TAGS + 1) + 1]
            marks += [Mark(lon, lat, "point", str(number)) for number, (lon, lat) in tagged]
        lon, lat = (
            np.concatenate([lines[0][axis], track[axis], [mark[axis] for mark in marks]])
            for axis in (0, 1)
        )
        return draw(self._trip.map, View.around(lon, lat), lines, marks)


def _facts(frame: pl.DataFrame) -> list[dict[str, str]]:
    return [
        {name: _shown(name, value) for name, value in row.items() if value is not None}
        for row in frame.drop("trip_id", strict=False).iter_rows(named=True)
    ]


def _shown(name: str, value: Any) -> str:
    if not isinstance(value, float):
        return str(value)
    if name.endswith(("lon", "lat")):
        return f"{value:.5f}"
    return f"{value:.0f}" if abs(value) >= 100 else f"{value:.3g}"


def _lines(facts: dict[str, str]) -> str:
    return "\n".join(f"{name}: {value}" for name, value in facts.items())
