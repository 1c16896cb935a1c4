"""Models and their scores on a plot."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from waylore.analysis.evaluation import Evaluation
from waylore.analysis.model import Model
from waylore.city import City
from waylore.city.model import draw_roads, piece_lines
from waylore.errors import InputError
from waylore.plots.axes import BLUE, MOST_LINES, Bar, Lines, MapPlot, draw_bars, padded, sample
from waylore.tasks import Task

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def plot_evaluation(
    evaluation: Evaluation, ax: "Axes | None", metric: str | None, exam: str | None
) -> "Axes":
    """See `Evaluation.plot`."""
    task, exams = evaluation.task, list(dict.fromkeys(one.exam for one in evaluation.scores))
    if exam is not None and exam not in exams:
        known = ", ".join(map(repr, exams)) if exams[0] else "only one"
        raise InputError(f"There is no exam {exam!r}; this evaluation has {known}.")
    metric = metric or task.headline
    groups = {
        _heading(task.name, task, name, metric): bars
        for name in (exams if exam is None else [exam])
        if (bars := _bars(evaluation, name, metric))
    }
    if not groups:
        known = ", ".join(dict.fromkeys(name for one in evaluation.scores for name in one.metrics))
        raise InputError(f"There is no metric {metric!r}; {task.name} has {known}.")
    kind = "simulated test trips" if evaluation.simulated else "test trips"
    return draw_bars(ax, f"{evaluation.scores[0].trips:,} {kind}, with 95% intervals", groups)


def plot_evaluations(evaluations: Mapping[str, Evaluation], ax: "Axes | None") -> "Axes":
    """See `Analysis.plot`."""
    if not evaluations:
        raise InputError("Every task was skipped, so there are no scores to draw.")
    groups = {
        _heading(name, one.task, exam, one.task.headline): _bars(one, exam, one.task.headline)
        for name, one in evaluations.items()
        for exam in [one.scores[0].exam]
    }
    simulated = any(one.simulated for one in evaluations.values())
    title = f"on {'simulated ' if simulated else ''}test trips, with 95% intervals"
    return draw_bars(ax, title, groups, alike=False)


def _heading(name: str, task: Task[Any, Any], exam: str, metric: str) -> str:
    heading = f"{name}{f', {exam}' if exam else ''}: {metric}"
    better = f" ({'higher' if task.higher_is_better else 'lower'} is better)"
    return heading + better if metric == task.headline else heading


def _bars(evaluation: Evaluation, exam: str, metric: str) -> list[Bar]:
    models = evaluation.models
    return [
        Bar(one.engine, one.metrics[metric], one.intervals.get(metric), one.engine not in models)
        for one in evaluation.scores
        if one.exam == exam and metric in one.metrics
    ]


def plot_model(model: Model, ax: "Axes | None", city: City | None, style: dict[str, Any]) -> "Axes":
    """See `Model.plot`."""
    origin = ", from simulated trips" if model.record.get("simulated") else ""
    title, place = f"{model.task.name} by {model.engine}{origin}", model.place
    if place is None:
        if not model.record:
            raise InputError("This model was not fitted, so it has no place or scores to draw.")
        scores, headline = model.record["scores"], model.task.headline
        # Only scores in one unit can share an axis.
        unit = headline.rpartition("_")[2]
        bars = [Bar(name, value) for name, value in scores.items() if name.endswith(unit)]
        return draw_bars(ax, title, {"on validation trips": bars})
    if city is not None and not isinstance(city, City):
        raise InputError("`city` takes a City: read the map with `read_city` first.")
    chart, city = MapPlot(ax), model.city if city is None else city
    west, south, east, north = place.box
    lon, lat = np.array([[west, east, east, west, west], [south, south, north, north, south]])
    edge = chart.lines(Lines(lon, lat, np.array([0, 5])), {}, color="black", linestyle="dashed")
    chart.legend({"area of its trips": edge})
    if city is not None:
        if chart.first:
            draw_roads(chart, city, padded(place.box), {})
        pieces = np.unique(np.flatnonzero(place.known.rows(city) < len(place.known)) >> 1)
        if len(pieces) > MOST_LINES:
            chart.note(f"a random {MOST_LINES:,} of {len(pieces):,} known pieces of road")
        lines = piece_lines(city, pieces[sample(len(pieces), MOST_LINES)])
        chart.legend({"roads it has seen": chart.lines(lines, style, color=BLUE, linewidth=0.8)})
        chart.credit(city.credit)
    return chart.finish(title, place.box)
