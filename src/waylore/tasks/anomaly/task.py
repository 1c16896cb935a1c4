"""Scoring trips without labels, and the exams in which some have been altered."""

from collections.abc import Callable, Mapping
from functools import partial
from types import MappingProxyType
from typing import Any

import numpy as np
import polars as pl

from waylore._core.arrays import Bools
from waylore.tasks.anomaly.baselines import Isolation, LengthRatio, distance_to_road
from waylore.tasks.anomaly.generators import Altered, drive, shift, switch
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
from waylore.tasks.dataset import Dataset
from waylore.tasks.tracks import anonymous, anonymous_matches
from waylore.trips import Trips
from waylore.trips.clock import as_datetimes

_ODD_SHARE = 0.05
_MOST_ORDINARY = 3_000
_MOST_ALTERED = 600
_GENERATORS: dict[str, Callable[[Dataset, np.random.Generator], Altered]] = {
    "shift 300 m": partial(shift, share=0.1, sideways_m=300),
    "shift 150 m": partial(shift, share=0.1, sideways_m=150),
    "shift 600 m": partial(shift, share=0.1, sideways_m=600),
    "switch at 0.3": partial(switch, mu=0.3),
    "switch at 0.5": partial(switch, mu=0.5),
    "driven detour": drive,
}


class Anomaly(Task[Dataset, Bools]):
    """Questions are trips without ids or drivers, and the answers say which were altered.

    Predictions have `score` and, if the engine gives them, `reason` and the stretch: `first_fix`
    and `last_fix`, counted from 0 in each trip and null where nothing is odd.
    """

    name = "anomaly"
    headline = "average_precision"
    higher_is_better = True
    columns = ("score",)
    protocol_names = tuple(_GENERATORS)
    cascade_column = "score"
    trip_columns = MappingProxyType(
        {name: f"anomaly_{name}" for name in ("score", "reason", "size_m", "first_fix", "last_fix")}
    )
    report_text = ReportText(
        "Odd trips",
        "Average precision on injected faults",
        "Faults injected into test trips are found with an average precision of {}.",
        "{:.2f}",
        "A perfect score is 1, and guessing gives 0.05. The main protocol moves a stretch of fixes "
        "300 m aside. iBAT looks for places that trips with the same ends seldom pass.",
        listing="odd",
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
        altered, up to a limit, and `metrics` weighs the copies down to one in twenty.
        """
        name = name or self.protocol_names[0]
        random = np.random.default_rng(seed)
        ordinary = random.permutation(len(data))[:_MOST_ORDINARY]
        altered = _GENERATORS[name](data.take(ordinary[:_MOST_ALTERED]), random)
        rows = np.append(ordinary, ordinary[altered.rows])
        order = random.permutation(len(rows))
        trips = Trips.join([data.trips.take(ordinary), altered.trips]).take(order)
        return Protocol(
            name, data.with_trips(anonymous(trips)), order >= len(ordinary), rows[order]
        )

    def errors(self, protocol: Protocol[Dataset, Bools], predictions: pl.DataFrame) -> pl.DataFrame:
        """With no score, an altered trip is missed and an ordinary one is a false alarm."""
        wrong = pl.Series(np.where(protocol.answers, -np.inf, np.inf))
        score = pl.col("score").cast(pl.Float64).fill_nan(None).fill_null(wrong)
        return predictions.select(score, altered=protocol.answers)

    def metrics(self, errors: pl.DataFrame) -> dict[str, float]:
        score, altered = errors["score"].to_numpy(), errors["altered"].to_numpy()
        odd, ordinary = np.sort(score[altered]), np.sort(score[~altered])
        if not len(odd) or not len(ordinary):
            return {"average_precision": np.nan}
        # The share of all trips, of each sort, that score at least as high as each altered one.
        hits = _ODD_SHARE * (1 - np.searchsorted(odd, odd) / len(odd))
        alarms = (1 - _ODD_SHARE) * (1 - np.searchsorted(ordinary, odd) / len(ordinary))
        return {"average_precision": float(np.mean(hits / (hits + alarms)))}

    def baselines(
        self, training: TrainingData[Dataset, Bools]
    ) -> dict[str, Callable[[Dataset], pl.DataFrame]]:
        return {
            "distance to road": distance_to_road,
            "route-length ratio": LengthRatio(),
            "iBAT": Isolation(training.train.trips),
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
