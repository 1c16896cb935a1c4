"""Engines side by side, and what may honestly be said of them."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from waylore._core.display import counted
from waylore.report.charts import Axis, Chart
from waylore.report.wording import Finding

_FEWEST_TESTED = 30
"""Below this many test trips a bootstrap interval is too narrow to judge by."""


class _Phrases(NamedTuple):
    title: str
    measure: str
    claim: str
    amount: Callable[[float], str]
    key: str
    """What the names of its baselines and exams mean."""


def _pct(value: float) -> str:
    return f"{value:.1f}%"


_TASKS = {
    "travel-time": _Phrases(
        "Travel time",
        "Mean error",
        "Expected travel times are off by {} on average.",
        "{:,.0f} s".format,
        "The baseline divides the route's length by the mean speed of earlier trips.",
    ),
    "destination": _Phrases(
        "Destination",
        "Mean error with the last five fixes hidden",
        "Five fixes from the end, the destination is guessed {} off on average.",
        "{:,.0f} m".format,
        "Staying put guesses the last fix shown. Nearest prefixes is a vote among earlier trips "
        "that started and had got to about the same places.",
    ),
    "similar": _Phrases(
        "Similar trips",
        "Searches with the right trip first",
        "A search with half of a trip's fixes finds that same trip first {} of the time.",
        _pct,
        "Nearest ends compares starts and ends. SSPD is the mean distance between two tracks.",
    ),
    "driver": _Phrases(
        "Driver",
        "Named at the first try",
        "The driver is named correctly for {} of trips.",
        _pct,
        "Nearest trips is a vote among earlier trips that started close by, at a like hour.",
    ),
    "anomaly": _Phrases(
        "Odd trips",
        "Average precision on planted faults",
        "Faults planted in test trips are found with an average precision of {}.",
        "{:.2f}".format,
        "A perfect score is 1, and guessing gives 0.05. The main exam moves a stretch of fixes "
        "300 m aside. iBAT looks for places that trips with the same ends seldom pass.",
    ),
    "mode": _Phrases(
        "Travel mode",
        "Legs labelled correctly",
        "The travel mode is right for {} of legs.",
        _pct,
        "The baseline always names the commonest mode.",
    ),
}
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


def task_title(task: str) -> str:
    """What a page calls it."""
    return _TASKS[task].title


class Entrant(NamedTuple):
    """An engine's or a baseline's headline score, with its 95% interval."""

    name: str
    is_engine: bool
    value: float
    low: float
    high: float


class Section(NamedTuple):
    """One task's scores on one set of test trips."""

    task: str
    higher_is_better: bool
    entrants: Sequence[Entrant]
    chosen: str
    """The engine that is spoken of. It was not picked by these scores."""
    tested: int
    """The trips behind the main exam's questions."""
    tables: Sequence[tuple[str, list[str], list[list[str]]]]
    """Every metric, as (title, header, rows)."""
    notes: Sequence[str]
    charts: Sequence[Chart] = ()
    sampled: bool = False
    """Whether this is the few trips that trajmllm was asked about."""

    @property
    def phrases(self) -> _Phrases:
        return _TASKS[self.task]

    @property
    def worded_tables(self) -> list[tuple[str, list[str], list[list[str]]]]:
        """`tables`, with words in place of the names that metrics.json uses."""
        return [
            (
                title.replace(self.task, self.phrases.title, 1),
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
        claim = self.phrases.claim.format(self.phrases.amount(own.value))
        name = "a blend of engines" if own.name == "auto" else f"the {own.name} engine"
        source = f"Measured for {name} on {counted(self.tested, 'trip')} that it had not seen"
        if self.tested < _FEWEST_TESTED:
            return Finding(claim, f"{source}, too few to rank it against anything else.")
        pick = max if self.higher_is_better else min
        rivals = [
            one for one in self.entrants if one.is_engine and one.name not in (own.name, "auto")
        ]
        if baselines := [one for one in self.entrants if not one.is_engine]:
            rivals.insert(0, pick(baselines, key=lambda one: one.value))
        verdicts = "; ".join(self._against(own, rival) for rival in rivals)
        return Finding(claim, f"{source}: {verdicts}." if verdicts else f"{source}.")

    def _against(self, own: Entrant, rival: Entrant) -> str:
        amount = self.phrases.amount(rival.value)
        name = f"the best simple method ({rival.name}, {amount})"
        name = f"{rival.name} ({amount})" if rival.is_engine else name
        if own.low <= rival.high and rival.low <= own.high:
            return f"too close to call against {name}"
        better = (own.value > rival.value) == self.higher_is_better
        return f"{'better' if better else 'worse'} than {name}"
