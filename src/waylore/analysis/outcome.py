"""What the main job hands back."""

from dataclasses import dataclass
from pathlib import Path

import polars as pl

from waylore.analysis.evaluation import Evaluation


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

    def __repr__(self) -> str:
        lines = []
        for name, evaluation in self.evaluations.items():
            metric, metrics = evaluation.task.headline, evaluation.metrics
            scores = ", ".join(f"{engine} {found[metric]:.4g}" for engine, found in metrics.items())
            lines.append(f"{name}, {metric}: {scores}")
        lines += [f"{name} was skipped: {why}" for name, why in self.skipped.items()]
        kind = "simulated trips" if "simulated" in self.trips.columns else "trips"
        return "\n".join(
            [*lines, f"Report on {len(self.trips):,} {kind}: {self.folder / 'report.html'}"]
        )
