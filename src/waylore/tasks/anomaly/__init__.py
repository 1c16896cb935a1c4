"""How anomalous a trip is, where, and why.

There are no labels, so the protocols inject anomalies into copies of test trips. No engine learns
from them.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from types import MappingProxyType
from typing import Any

import numpy as np
import polars as pl

from waylore._core.arrays import Bools, Floats
from waylore.tasks.anomaly import report
from waylore.tasks.anomaly.baselines import (
    IBAT,
    LengthRatio,
    distance_to_road,
    straight_line_ratio,
)
from waylore.tasks.anomaly.injection import (
    InjectedAnomalies,
    inject_detour,
    inject_shift,
    inject_splice,
    inject_switch,
)
from waylore.tasks.base import (
    Exclusions,
    Protocol,
    QuestionSet,
    ReportText,
    Task,
    TaskOptions,
    TrainingData,
    statuses,
)
from waylore.tasks.cards import DriverRates, ReportModel, TripDetails, TripList
from waylore.tasks.dataset import Dataset
from waylore.tasks.tracks import anonymous, anonymous_matches
from waylore.trips import Trips
from waylore.trips.clock import as_datetimes

__all__ = ["FLAGGED_SHARE", "TASK", "Anomaly", "inject_detour", "inject_shift"]

FLAGGED_SHARE = 0.01
"""The share of a fleet's own trips that a fitted model scores at 1 or more, by default."""

_PREVALENCE = 0.05
"""The share of anomalous trips that the metric assumes."""
_MOST_ORDINARY = 3_000
_MOST_ALTERED = 600

_DRIVEN, _SPLICED = "driven detour", "spliced detour"

_INJECTORS: dict[str, Callable[[Dataset, np.random.Generator], InjectedAnomalies]] = {
    **{f"shift {m} m": partial(inject_shift, share=0.1, sideways_m=m) for m in (300, 150, 600)},
    **{f"switch at {mu}": partial(inject_switch, mu=mu) for mu in (0.3, 0.5)},
    _DRIVEN: inject_detour,
    _SPLICED: inject_splice,
}
_KINDS = pl.Enum(_INJECTORS.keys())

_ALWAYS = ("score", "reason", "size_m", "first_fix", "last_fix")
_BY_CAUSE = (
    *("detour_score", "detour_reason", "detour_first_fix", "detour_last_fix"),
    *("extra_m", "extra_s", "halted_s", "halts", "expected_route", "expected_route_s"),
    *("fault_score", "fault_reason", "fault_size_m", "fault_first_fix", "fault_last_fix"),
)


@dataclass(frozen=True)
class _Injected(Protocol[Dataset, Bools]):
    kinds: pl.Series
    """What was injected into each question; null for an ordinary trip."""


def _average_precision(positive: Floats, sorted_negative: Floats) -> float:
    if not len(positive) or not len(sorted_negative):
        return np.nan
    positive = np.sort(positive)
    # True and false positives, as shares of all trips, at each altered trip's score.
    hits = _PREVALENCE * (1 - np.searchsorted(positive, positive) / len(positive))
    passed = np.searchsorted(sorted_negative, positive) / len(sorted_negative)
    return float(np.mean(hits / (hits + (1 - _PREVALENCE) * (1 - passed))))


class Anomaly(Task[Dataset, Bools]):
    """Questions are trips without ids or drivers, and the answers say which were altered.

    Predictions have `score` and, if the engine gives them, `reason` and the stretch: `first_fix`
    and `last_fix`, counted from 0 in each trip and null where there is no anomaly. An engine that
    tells detours from faults adds the columns of `_BY_CAUSE`.
    """

    name = "anomaly"
    headline = "average_precision"
    higher_is_better = True
    routes_beyond_trips = True
    road_columns = ("expected_route",)
    columns = ("score",)
    protocol_names = ("all kinds", *_INJECTORS)
    main_pools_others = True
    cascade_column = "score"
    trip_columns = MappingProxyType(
        {name: f"anomaly_{name}" for name in _ALWAYS} | {name: name for name in _BY_CAUSE}
    )
    report_text = ReportText(
        "Odd trips",
        "Average precision on injected detours and faults",
        "Detours and faults injected into test trips are found with an average precision of {}.",
        "{:.2f}",
        "A perfect score is 1, and guessing gives 0.05. All kinds is the mean over the other "
        "protocols. iBAT looks for places that trips with the same ends seldom pass.",
        listing="detours",
    )

    def exclusions(self, data: Dataset) -> Exclusions:
        return {"fewer than five fixes": data.trips.fix_counts < 5}

    def ask(self, data: Dataset, options: TaskOptions) -> QuestionSet[Dataset]:
        table, rows = statuses(data, {"fewer than two fixes": data.trips.fix_counts < 2})
        return QuestionSet(
            table, Dataset(anonymous_matches(data.take(rows).matched), jobs=data.jobs)
        )

    def protocol(
        self, data: Dataset, seed: int, name: str | None = None
    ) -> Protocol[Dataset, Bools]:
        """Trips as they are, shuffled with altered copies of them, all to be matched afresh.

        Altering one trip in twenty would leave a small test set with a handful to find. So all are
        altered, up to a limit, and `metrics` reweights the copies to one in twenty. For `all
        kinds`, the trips are dealt out among the other protocols.
        """
        name = name or self.protocol_names[0]
        random = np.random.default_rng(seed)
        ordinary = random.permutation(len(data))[:_MOST_ORDINARY]
        names = [name] if name in _INJECTORS else list(_INJECTORS)
        parts, rows, kinds = [data.trips.take(ordinary)], [ordinary], [""] * len(ordinary)
        for turn, kind in enumerate(names):
            # Few trips end where a given one starts, so a splice may draw on all of them.
            own = ordinary if kind == _SPLICED else ordinary[:_MOST_ALTERED]
            altered = _INJECTORS[kind](data.take(own), random)
            dealt = np.flatnonzero(altered.rows[:_MOST_ALTERED] % len(names) == turn)
            parts.append(altered.trips.take(dealt))
            rows.append(own[altered.rows[dealt]])
            kinds += [kind] * len(rows[-1])
        order = random.permutation(len(kinds))
        return _Injected(
            name,
            data.with_trips(anonymous(Trips.join(parts).take(order))),
            order >= len(ordinary),
            np.concatenate(rows)[order],
            pl.Series(kinds).cast(_KINDS, strict=False).gather(order),
        )

    def errors(self, protocol: Protocol[Dataset, Bools], predictions: pl.DataFrame) -> pl.DataFrame:
        """With no score, an altered trip is missed and an ordinary one is a false alarm."""
        wrong = pl.Series(np.where(protocol.answers, -np.inf, np.inf))
        names = ["score"]
        if protocol.name in (_DRIVEN, _SPLICED) and "detour_score" in predictions.columns:
            names.append("detour_score")
        scores = (pl.col(one).cast(pl.Float64).fill_nan(None).fill_null(wrong) for one in names)
        errors = predictions.select(*scores, altered=protocol.answers)
        return (
            errors.with_columns(kind=protocol.kinds) if isinstance(protocol, _Injected) else errors
        )

    def pool(self, tables: Sequence[pl.DataFrame]) -> pl.DataFrame:
        """The ordinary trips, which every protocol shares, and the altered copies of each."""
        first, *others = tables
        copies = (table.filter("altered").select(first.columns) for table in others)
        return pl.concat([first, *copies])

    def metrics(self, errors: pl.DataFrame) -> dict[str, float]:
        """The mean over the kinds of injected anomaly. Driven detours are given beside it."""
        score, altered = errors["score"].to_numpy(), errors["altered"].to_numpy()
        kind = np.zeros(len(score), int)
        if "kind" in errors.columns:
            kind = errors["kind"].to_physical().fill_null(0).to_numpy()
        negative = np.sort(score[~altered])
        by_kind = {
            name: _average_precision(positive, negative)
            for number, name in enumerate(_INJECTORS)
            if len(positive := score[altered & (kind == number)])
        }
        found = {"average_precision": float(np.mean([*by_kind.values()] or np.nan))}
        if len(by_kind) > 1:
            found["driven_detour_precision"] = by_kind.get(_DRIVEN, np.nan)
        if "detour_score" in errors.columns:
            score = errors["detour_score"].to_numpy()
            found["detour_score_precision"] = _average_precision(
                score[altered], np.sort(score[~altered])
            )
        return found

    def baselines(
        self, training: TrainingData[Dataset, Bools]
    ) -> dict[str, Callable[[Dataset], pl.DataFrame]]:
        return {
            "distance to road": distance_to_road,
            "straight-line ratio": straight_line_ratio,
            "route-length ratio": LengthRatio(),
            "iBAT": IBAT(training.train.trips),
        }

    def present(self, table: pl.DataFrame, options: TaskOptions, data: Dataset) -> pl.DataFrame:
        """Add when and where each stretch starts and ends."""
        trips, columns = data.trips, []
        for end in ("first", "last"):
            if f"{end}_fix" in table.columns:
                fix = table[f"{end}_fix"] + pl.Series(trips.offsets[:-1])
                time = pl.Series(trips.time).gather(fix).to_numpy()
                columns += [
                    as_datetimes(time).alias(f"{end}_time"),
                    pl.Series(f"{end}_lon", trips.lon).gather(fix),
                    pl.Series(f"{end}_lat", trips.lat).gather(fix),
                ]
        return table.with_columns(columns)

    def answer_text(self, answer: Mapping[str, Any]) -> str:
        return f"{answer['reason']} ({answer['score']:.0%} likely to be abnormal)"

    def trip_lists(self, table: pl.DataFrame) -> Sequence[TripList]:
        return [one._replace(is_flagged=True) for one in report.trip_lists(table)]

    def driver_rates(self, table: pl.DataFrame) -> DriverRates | None:
        return report.driver_rates(table)

    def add_details(self, details: TripDetails, models: Sequence[ReportModel]) -> None:
        report.add_anomalies(details)


TASK = Anomaly()
