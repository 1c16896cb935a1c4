"""A task's section of the report: its engines and baselines compared, and their error charts."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from waylore._core.arrays import Floats
from waylore._core.display import counted
from waylore.engines.registry import AUTO
from waylore.report.charts import PALETTE, Axis, Chart, Series, by_hour
from waylore.tasks import Task
from waylore.tasks.cards import Finding

_MIN_TEST_TRIPS = 30
"""With fewer, a bootstrap interval is too narrow to rank engines by."""
_MIN_TRIPS_PER_HOUR = 5
_COLUMNS = {
    "mae_s": "Mean error, s",
    "rmse_s": "Root mean square error, s",
    "mape_pct": "Mean error, %",
    "median_error_s": "Bias (median error), s",
    "inside_longest_fifth_pct": "The same on the longest fifth, %",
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


class HeadlineScore(NamedTuple):
    """An engine's or a baseline's main metric, with its 95% interval."""

    name: str
    is_engine: bool
    value: float
    low: float
    high: float


class ScoreSection(NamedTuple):
    """One task's scores on one set of test trips."""

    task: Task[Any, Any]
    scores: Sequence[HeadlineScore]
    chosen: str
    """The engine that the finding is about. It was not picked by these scores."""
    finding: Finding | None
    tables: Sequence[tuple[str, list[str], list[list[str]]]]
    """Every metric, as (title, header, rows)."""
    notes: Sequence[str]
    charts: Sequence[Chart] = ()
    summary: Finding | None = None
    """The finding in plain words, for the first screen."""
    sampled: bool = False
    """Whether the test trips are the few that a chat engine was asked about."""

    @property
    def axis_top(self) -> float:
        return Axis.covering("", max((one.high for one in self.scores), default=0)).top

    def readable_tables(self) -> Iterator[tuple[str, list[str], list[list[str]]]]:
        """`tables`, with words in place of the names that metrics.json uses."""
        for title, header, rows in self.tables:
            words = [_COLUMNS.get(name, name.replace("_", " ").capitalize()) for name in header]
            yield title.replace(self.task.name, self.task.report_text.title, 1), words, rows


def compare(
    task: Task[Any, Any],
    scores: Sequence[HeadlineScore],
    chosen: str,
    test_trips: int,
    protocol: str = "",
) -> Finding | None:
    """The chosen engine against the best baseline and against each other engine."""
    own = next((one for one in scores if one.name == chosen), None)
    if own is None:
        return None
    claim = task.report_text.claim.format(
        task.report_text.amount.format(own.value), protocol=protocol
    )
    name = "a blend of engines" if chosen == AUTO else f"the {chosen} engine"
    source = f"Measured for {name} on {counted(test_trips, 'trip')} that it had not seen"
    if test_trips < _MIN_TEST_TRIPS:
        return Finding(claim, f"{source}, too few to rank it against anything else.")
    pick = max if task.higher_is_better else min
    others = [one for one in scores if one.is_engine and one.name not in (chosen, AUTO)]
    if baselines := [one for one in scores if not one.is_engine]:
        others.insert(0, pick(baselines, key=lambda one: one.value))
    verdicts = "; ".join(_verdict(task, own, other) for other in others)
    return Finding(claim, f"{source}: {verdicts}." if verdicts else f"{source}.")


def _verdict(task: Task[Any, Any], own: HeadlineScore, other: HeadlineScore) -> str:
    amount = task.report_text.amount.format(other.value)
    baseline = f"the best simple method ({other.name}, {amount})"
    name = f"{other.name} ({amount})" if other.is_engine else baseline
    if own.low <= other.high and other.low <= own.high:
        return f"too close to call against {name}"
    better = (own.value > other.value) == task.higher_is_better
    return f"{'better' if better else 'worse'} than {name}"


def error_charts(rows: dict[str, pl.DataFrame], chosen: str, hour: Floats) -> Iterator[Chart]:
    """Charts of errors in metres or seconds, from each engine's rows and the hours of departure."""
    if "error_m" in rows[chosen]:
        yield _error_cdf("How far off the guess is", "Error in metres", rows, "error_m")
    elif {"error_s", "actual_s", "seconds"} <= set(rows[chosen].columns):
        actual, expected = rows[chosen].select("actual_s", "seconds").fill_null(0).to_numpy().T
        yield _expected_against_actual(actual / 60, expected / 60, chosen)
        yield _error_cdf("How far off the time is", "Error in seconds", rows, "error_s")
        counts = np.bincount(hour.astype(int), minlength=24)
        if (enough := counts >= _MIN_TRIPS_PER_HOUR).sum() >= 3:
            sums = np.bincount(hour.astype(int), rows[chosen]["error_s"].to_numpy(), 24)
            means = sums / np.where(enough, counts, np.nan)
            note = f"{chosen}, in hours with {_MIN_TRIPS_PER_HOUR} or more of those trips."
            yield by_hour("Mean error by hour", note, "Seconds", means)


def _expected_against_actual(actual: Floats, expected: Floats, engine: str) -> Chart:
    x = Axis.covering("Actual minutes", float(np.quantile(np.maximum(actual, expected), 0.99)))
    note = f"{engine} on {counted(len(actual), 'test trip')}. Below the line, a trip ran late."
    if beyond := int(np.sum(np.maximum(actual, expected) > x.top)):
        note += f" {beyond:,} off the scale."
    diagonal = np.array([0, x.top])
    series = [Series("dots", actual, expected), Series("guide", diagonal, diagonal)]
    return Chart("Expected against actual", note, x, x._replace(label="Expected minutes"), series)


def _error_cdf(title: str, label: str, rows: dict[str, pl.DataFrame], column: str) -> Chart:
    shares = np.linspace(0, 1, 101)
    series = [
        Series("line", np.quantile(frame[column].to_numpy(), shares), 100 * shares, name, colour)
        for (name, frame), colour in zip(rows.items(), PALETTE, strict=False)
    ]
    count = counted(len(next(iter(rows.values()))), "test trip")
    x = Axis.covering(label, max(float(one.x[95]) for one in series))
    note = f"The share of {count} with an error this small. Higher is better."
    return Chart(title, note, x, Axis("% of trips", 100, 25), series)
