"""What the main job hands back."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import polars as pl

from waylore._core.display import as_figure, html_table, html_text
from waylore.analysis.evaluation import Evaluation

if TYPE_CHECKING:
    from matplotlib.axes import Axes


@dataclass(frozen=True, repr=False, eq=False)
class Analysis:
    """What `analyze` found and where it wrote it."""

    folder: Path
    trips: pl.DataFrame
    evaluations: dict[str, Evaluation]
    skipped: dict[str, str]
    """Why, by task."""

    @property
    def metrics(self) -> dict[str, dict[str, dict[str, float]]]:
        """By task, engine and metric."""
        return {task: evaluation.metrics for task, evaluation in self.evaluations.items()}

    def plot(self, ax: "Axes | None" = None) -> "Axes":
        """Draw each task's main score, by engine and baseline, and return the axes."""
        from waylore.analysis.plot import plot_evaluations

        return plot_evaluations(self.evaluations, ax)

    def _headlines(self) -> list[tuple[str, str, str]]:
        """The task, its main metric, and the scores."""
        rows = []
        for name, evaluation in self.evaluations.items():
            metric, metrics = evaluation.task.headline, evaluation.metrics.items()
            scores = (f"{engine} {as_figure(found[metric])}" for engine, found in metrics)
            rows.append((name, metric, ", ".join(scores)))
        return rows

    def _notes(self) -> list[str]:
        kind = "simulated trips" if "simulated" in self.trips.columns else "trips"
        return [
            *(f"{name} was skipped: {why}" for name, why in self.skipped.items()),
            f"Report on {len(self.trips):,} {kind}: {self.folder / 'report.html'}",
        ]

    def __repr__(self) -> str:
        lines = (f"{name}, {metric}: {scores}" for name, metric, scores in self._headlines())
        return "\n".join([*lines, *self._notes()])

    def _repr_html_(self) -> str:
        table = html_table("Scores on test trips", ("task", "metric", "scores"), self._headlines())
        return "".join([table, *map(html_text, self._notes())])
