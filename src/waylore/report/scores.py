"""Engines side by side, and what may honestly be said of them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from waylore._core.display import counted
from waylore.report.charts import Axis, Chart
from waylore.report.wording import Finding
from waylore.tasks import Task

_FEWEST_TESTED = 30
"""Below this many test trips a bootstrap interval is too narrow to judge by."""


_COLUMNS = {
    "mae_s": "Mean error, s",
    "rmse_s": "Root mean square error, s",
    "mape_pct": "Mean error, %",
    "inside_p10_p90_pct": "Inside the 8 in 10 range, %",
    "mean_error_m": "Mean error, m",
    "median_error_m": "Median error, m",
    "acc1_pct": "Right first time, %",
    "acc5_pct": "Right within five, %",
    "mean_rank": "Mean rank",
    "accuracy_pct": "Right, %",
    "macro_f1": "Macro-F1",
    "weighted_f1": "Weighted F1",
    "average_precision": "Average precision",
    "failed_pct": "Failed, %",
    "fit_s": "Fitting, s",
    "predict_s": "Answering, s",
    "mean_latency_s": "Mean wait, s",
    "cost_usd": "Cost, US$",
}


class Entrant(NamedTuple):
    """An engine's or a baseline's headline score, with its 95% interval."""

    name: str
    is_engine: bool
    value: float
    low: float
    high: float


class Section(NamedTuple):
    """One task's scores on one set of test trips."""

    task: Task[Any, Any]
    entrants: Sequence[Entrant]
    chosen: str
    """The engine that is spoken of. It was not picked by these scores."""
    tested: int
    """The trips behind the main protocol's questions."""
    tables: Sequence[tuple[str, list[str], list[list[str]]]]
    """Every metric, as (title, header, rows)."""
    notes: Sequence[str]
    charts: Sequence[Chart] = ()
    sampled: bool = False
    """Whether this is the few trips that a chat engine was asked about."""

    def amount(self, score: float) -> str:
        return self.task.report_text.amount.format(score)

    @property
    def worded_tables(self) -> list[tuple[str, list[str], list[list[str]]]]:
        """`tables`, with words in place of the names that metrics.json uses."""
        return [
            (
                title.replace(self.task.name, self.task.report_text.title, 1),
                [_COLUMNS.get(name, name.replace("_", " ").capitalize()) for name in header],
                rows,
            )
            for title, header, rows in self.tables
        ]

    @property
    def top(self) -> float:
        """Where the scale of the bars ends."""
        return Axis.reaching("", max((one.high for one in self.entrants), default=0)).top

    def finding(self) -> Finding | None:
        """The chosen engine against the best baseline and against each other engine."""
        own = next((one for one in self.entrants if one.name == self.chosen), None)
        if own is None:
            return None
        claim = self.task.report_text.claim.format(self.amount(own.value))
        name = "a blend of engines" if own.name == "auto" else f"the {own.name} engine"
        source = f"Measured for {name} on {counted(self.tested, 'trip')} that it had not seen"
        if self.tested < _FEWEST_TESTED:
            return Finding(claim, f"{source}, too few to rank it against anything else.")
        pick = max if self.task.higher_is_better else min
        rivals = [
            one for one in self.entrants if one.is_engine and one.name not in (own.name, "auto")
        ]
        if baselines := [one for one in self.entrants if not one.is_engine]:
            rivals.insert(0, pick(baselines, key=lambda one: one.value))
        verdicts = "; ".join(self._against(own, rival) for rival in rivals)
        return Finding(claim, f"{source}: {verdicts}." if verdicts else f"{source}.")

    def _against(self, own: Entrant, rival: Entrant) -> str:
        amount = self.amount(rival.value)
        name = f"the best simple method ({rival.name}, {amount})"
        name = f"{rival.name} ({amount})" if rival.is_engine else name
        if own.low <= rival.high and rival.low <= own.high:
            return f"too close to call against {name}"
        better = (own.value > rival.value) == self.task.higher_is_better
        return f"{'better' if better else 'worse'} than {name}"
