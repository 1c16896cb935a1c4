"""One trip's answer with whatever its engine can say about it, for a terminal or a page."""

from dataclasses import dataclass
from html import escape
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import polars as pl

from waylore._core.display import printable
from waylore._io.files import PathLike
from waylore.analysis.rows import announce, tabulate
from waylore.city.routes import route_points
from waylore.drawing import Line, Mark, View, draw, end_marks
from waylore.engines.base import Estimator, Explanation
from waylore.report.assets import Assets
from waylore.report.explanation import Card, Heat, captioned
from waylore.report.templates import check_page_path, render, write_page
from waylore.tasks import Dataset, Request

if TYPE_CHECKING:
    from waylore.analysis.model import Model

__all__ = ["Explained", "check_page_path"]

_TOP_WORDS = 3
_MOST_TAGS = 24


@dataclass(frozen=True, repr=False, eq=False)
class Explained:
    """Print it, or `save` it as a page."""

    title: str
    answer: pl.DataFrame
    """The trip's rows, as `predict` gives them."""
    details: Explanation
    trip: Dataset
    finished: bool

    def __repr__(self) -> str:
        blocks = [self.title, *(_lines(row) for row in _facts(self.answer))]
        for text, frame in self.details.follow_ups:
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
        details = self.details
        return render(
            "explanation.html",
            Assets.plain("explanation"),
            "" if self.trip.map is None else self.trip.map.credit,
            simulated=self.trip.trips.simulated,
            title=self.title,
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
        words = self.details.words
        return None if words is None or not len(words) else Heat.of(words.drop("lon", "lat"))

    def _picture(self) -> bytes | None:
        """The trip, with the points that were read and whatever places the answer names."""
        trips, row = self.trip.trips, self.answer.row(0, named=True)
        if not len(trips.lon):
            return None
        track = Line(trips.lon, trips.lat)
        lines = [track, track._replace(role="fixes")]
        if self.trip.map is not None and self.trip.matched.whole[0]:
            lines[0] = Line(*route_points(self.trip.city, self.trip.matched.routes)[0].T)
        if row.get("first_fix") is not None:
            odd = slice(max(row["first_fix"] - 1, 0), row["last_fix"] + 2)
            lines.insert(1, Line(trips.lon[odd], trips.lat[odd], "suspect"))
        marks = end_marks(track, "end" if self.finished else "now")
        if not self.finished and row.get("lon") is not None:
            marks.append(Mark(row["lon"], row["lat"], "point", "guess"))
        if self.details.words is not None:
            points = list(enumerate(self.details.words.select("lon", "lat").rows(), 1))
            tagged = points[:: len(points) // (_MOST_TAGS + 1) + 1]
            marks += [Mark(lon, lat, "point", str(number)) for number, (lon, lat) in tagged]
        lon, lat = (
            np.concatenate([lines[0][axis], track[axis], [mark[axis] for mark in marks]])
            for axis in (0, 1)
        )
        return draw(self.trip.map, View.around(lon, lat), lines, marks)


def explain_trip(
    model: "Model",
    data: Dataset,
    trip: object,
    follow_ups: list[str],
    horizon: Literal["near", "any"],
) -> Explained:
    """Ask a model about the trip with this id."""
    row, details = data.trips.find(trip)[:1], Explanation()
    others = np.delete(np.arange(len(data)), row)
    among = data.take(others) if "among" in model.task.options else None

    def answer(questions: Any, names: pl.Series) -> pl.DataFrame:
        nonlocal details
        if model.consultant is not None:
            frame, details = model.consultant.explain(questions, names, follow_ups)
            return frame
        for _, answerer, _ in model.members:
            if len(names) and isinstance(answerer, Estimator) and details.words is None:
                details = answerer.explain(questions)
        return model.answer(questions)

    one = data.take(row)
    if model.place is not None:
        model.place.check(one)
    announce(model.task, horizon)
    table = tabulate(model, one, Request(horizon, among), answer, model.task.present)
    title = f"{model.task.name} of trip {trip}, by {model.engine}"
    return Explained(title, table, details, one, finished=model.task.name != "destination")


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
