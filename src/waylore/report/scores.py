"""Engines side by side, and what may honestly be said of them."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from waylore.report.charts import Axis, Chart
from waylore.report.wording import Finding, counted

_FEWEST_TESTED = 30
"""Below this many test trips a bootstrap interval is too narrow to judge by."""


class _Phrases(NamedTuple):
    title: str
    measure: str
    claim: str
    amount: Callable[[float], str]


def _pct(value: float) -> str:
    return f"{value:.1f}%"


_TASKS = {
    "travel-time": _Phrases(
        "Travel time",
        "Mean error",
        "Expected travel times are off by {} on average.",
        "{:,.0f} s".format,
    ),
    "destination": _Phrases(
        "Destination",
        "Mean error with the last five fixes hidden",
        "Five fixes from the end, the destination is guessed {} off on average.",
        "{:,.0f} m".format,
    ),
    "similar": _Phrases(
        "Similar trips",
        "Half of a trip's fixes find the other half",
        "Half of a trip's fixes find the other half first in {} of searches.",
        _pct,
    ),
    "driver": _Phrases(
        "Driver",
        "Named at the first try",
        "The driver is named correctly for {} of trips.",
        _pct,
    ),
    "anomaly": _Phrases(
        "Odd trips",
        "Average precision on planted faults",
        "Faults planted in test trips are found with an average precision of {}.",
        "{:.2f}".format,
    ),
    "mode": _Phrases(
        "Travel mode", "Legs labelled correctly", "The travel mode is right for {} of legs.", _pct
    ),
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

    task: str
    higher_is_better: bool
    entrants: Sequence[Entrant]
    chosen: str
    """The engine that is spoken of. It was not picked by these scores."""
    tested: int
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
    def top(self) -> float:
        """Where the scale of the bars ends."""
        return Axis.reaching("", max((one.high for one in self.entrants), default=0)).top

    def finding(self) -> Finding | None:
        """The chosen engine against the best baseline and against each other engine."""
        own = next((one for one in self.entrants if one.name == self.chosen), None)
        if own is None:
            return None
        claim = self.phrases.claim.format(self.phrases.amount(own.value))
        name = "auto's blend of engines" if own.name == "auto" else own.name
        source = f"That is {name}, with {counted(self.tested, 'trip')} held out"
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
        name = f"the best baseline ({rival.name}, {amount})"
        name = f"{rival.name} ({amount})" if rival.is_engine else name
        if own.low <= rival.high and rival.low <= own.high:
            return f"too close to call against {name}"
        better = (own.value > rival.value) == self.higher_is_better
        return f"{'better' if better else 'worse'} than {name}"
