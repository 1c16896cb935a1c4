"""How long a journey takes: by a given route, between stops, or from where a trip has got to.

Nothing about the fixes to come is in a question. At a steady sampling rate their number is the
answer, and their spacing is the speed.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from types import MappingProxyType
from typing import Any

import numpy as np
import polars as pl

from waylore._core import ragged
from waylore._core.arrays import Floats
from waylore._core.display import as_duration, log
from waylore._core.geometry import distance_m
from waylore._core.options import option
from waylore.tasks.base import (
    Exclusions,
    Protocol,
    QuestionSet,
    ReportText,
    Task,
    TaskOptions,
    TrainingData,
)
from waylore.tasks.cards import ReportModel, TripDetails, TripList
from waylore.tasks.dataset import Dataset
from waylore.tasks.travel_time.protocols import PROTOCOLS
from waylore.tasks.travel_time.questions import (
    FORM_NAMES,
    Form,
    RecentTrips,
    TravelTimeQuestions,
)
from waylore.tasks.travel_time.report import add_times, bias_and_coverage, delays
from waylore.tasks.travel_time.tables import TIMES, answer_table, read_journeys

__all__ = ["TASK", "Form", "TravelTimeQuestions"]

_SHORTEST_M = 300
_RECENT_S = 7 * 86_400


@dataclass(frozen=True)
class TravelTimeOptions(TaskOptions):
    """How to read planned points, what else is known, and what to give back."""

    recent: Dataset | None = option(
        None,
        "Adjust for the traffic that these trips met, up to each departure.",
        metavar="TRIPS",
        trips=True,
    )
    legs: bool = option(False, "Give a row for each leg of a round, with its arrival.")
    points: str = option(
        "auto",
        "Whether a plan's points are stops to route between, or a line to follow.",
        choices=("auto", "stops", "line"),
    )
    geometry: bool = option(True, "Give each route's line.")
    finished: bool = False
    """Whether recorded trips are whole, even if their rows name a destination."""


class TravelTimeTask(Task[TravelTimeQuestions, Floats]):
    """Predictions have `seconds` of driving, without waits at stops.

    An engine may add `seconds_p10` and `seconds_p90`; and if it chooses its own routes, the columns
    of `tables.route_columns` and the lists `leg_s`, `leg_p10` and `leg_p90`.
    """

    name = "travel-time"
    headline = "mae_s"
    higher_is_better = False
    columns = ("seconds",)
    protocol_names = tuple(PROTOCOLS)
    featured_protocol = FORM_NAMES[Form.PAIR]
    options = TravelTimeOptions
    reads_fixes = False
    road_columns = ("geometry",)
    trip_columns = MappingProxyType({name: name.replace("seconds", "expected_s") for name in TIMES})
    held_out_column = "expected_held_out"
    report_text = ReportText(
        "Travel time",
        "Mean error",
        "Given the {protocol}, travel times are off by {} on average.",
        "{:,.0f} s",
        "The baseline divides the distance by the mean speed of earlier trips.",
        on_first_screen=True,
        listing="sample",
    )

    def exclusions(self, data: Dataset) -> Exclusions:
        duration_s = data.matched.duration_s
        # Far longer trips than a fleet usually makes are meters left running, not journeys.
        usual_s = np.median(duration_s[duration_s > 0]) if (duration_s > 0).any() else 0
        longest_h = max(round(4 * usual_s / 3600), 1)
        return {
            "no times": ~data.trips.timed,
            "not wholly matched": ~data.matched.whole,
            "under 2 minutes": duration_s < 120,
            f"over {60 * longest_h} minutes": duration_s > 3600 * longest_h,
            "under 300 m": data.matched.routes.length_m < _SHORTEST_M,
        }

    def ask(self, data: Dataset, options: TravelTimeOptions) -> QuestionSet[TravelTimeQuestions]:
        asked = read_journeys(data, options.points, options.geometry, options.finished)
        recent = None if options.recent is None else options.recent.derived(RecentTrips.of)
        asked_at = asked.questions.asked_at
        if recent is not None and len(asked_at):
            in_time = recent.count_before(asked_at) > recent.count_before(asked_at - _RECENT_S)
            if not in_time.any():
                log.warning("No recent trip was matched and ended in the week before a departure.")
        return QuestionSet(asked.table, replace(asked.questions, recent=recent))

    def standalone_options(self, data: Dataset) -> TravelTimeOptions:
        return TravelTimeOptions(geometry=False, finished=True)

    def present(
        self, table: pl.DataFrame, options: TravelTimeOptions, data: Dataset
    ) -> pl.DataFrame:
        return answer_table(table, data.trips.table, options.legs, options.geometry)

    def protocol(
        self, data: Dataset, seed: int, name: str | None = None
    ) -> Protocol[TravelTimeQuestions, Floats]:
        name = name or self.protocol_names[0]
        return Protocol(name, *PROTOCOLS[name](data, seed))

    def errors(
        self, protocol: Protocol[TravelTimeQuestions, Floats], predictions: pl.DataFrame
    ) -> pl.DataFrame:
        """With no answer, the error is the whole duration."""
        times = pl.col([name for name in TIMES if name in predictions]).cast(pl.Float64)
        table = predictions.select(times.fill_nan(None).fill_null(0), actual_s=protocol.answers)
        table = table.with_columns(error_s=(pl.col("seconds") - pl.col("actual_s")).abs())
        if protocol.questions is None or not len(table):
            return table
        length_m = _length_m(protocol.questions)
        return table.with_columns(_is_long=length_m >= np.quantile(length_m, 0.8))

    def metrics(self, errors: pl.DataFrame) -> dict[str, float]:
        actual = errors["actual_s"].to_numpy()
        error = errors["seconds"].to_numpy() - actual
        scores = {
            "mae_s": np.abs(error).mean(),
            "rmse_s": np.sqrt(np.mean(error**2)),
            "mape_pct": 100 * np.mean(np.abs(error) / actual),
            "median_error_s": np.median(error),
        }
        if "seconds_p10" in errors:
            low, high = errors["seconds_p10"].to_numpy(), errors["seconds_p90"].to_numpy()
            inside = (low <= actual) & (actual <= high)
            scores["inside_p10_p90_pct"] = 100 * inside.mean()
            if "_is_long" in errors:
                long = inside[errors["_is_long"].to_numpy()]
                scores["inside_longest_fifth_pct"] = 100 * long.mean() if len(long) else np.nan
        return {name: float(value) for name, value in scores.items()}

    def baselines(
        self, training: TrainingData[TravelTimeQuestions, Floats]
    ) -> dict[str, Callable[[TravelTimeQuestions], pl.DataFrame]]:
        trips, seconds = training.train.trips, training.train_set.answers.sum()
        ends = (
            at(axis) for at in (trips.at_start, trips.at_end) for axis in (trips.lon, trips.lat)
        )
        along_route = seconds / training.train_set.questions.routes.length_m.sum()
        straight = seconds / max(distance_m(*ends).sum(), 1)

        def mean_speed(asked: TravelTimeQuestions) -> pl.DataFrame:
            pace = np.where(asked.has_route, along_route, straight)
            return pl.DataFrame({"seconds": _length_m(asked) * pace})

        return {"mean speed": mean_speed}

    def label_columns(self, data: Dataset) -> list[pl.Series]:
        return data.trips.table.select(
            pl.selectors.by_name("driver", require_all=False)
        ).get_columns()

    def blend(self, first: pl.DataFrame, second: pl.DataFrame, weight: float) -> pl.DataFrame:
        """The routes are the first's. So is the shape of the range, if the second gives none."""
        times = first.select(name for name in TIMES if name in first)
        scaled = times * (second["seconds"] / first["seconds"]).fill_nan(1)
        theirs = scaled.with_columns(second[name] for name in times.columns if name in second)
        return first.with_columns(times * (1 - weight) + theirs * weight)

    def answer_text(self, answer: Mapping[str, Any]) -> str:
        return f"Expects {as_duration(answer['seconds'])}"

    def score_text(self, metrics: Mapping[str, float]) -> str:
        return bias_and_coverage(metrics)

    def trip_lists(self, table: pl.DataFrame) -> Sequence[TripList]:
        return [delays(table)]

    def add_details(self, details: TripDetails, models: Sequence[ReportModel]) -> None:
        add_times(details, models[0].basis)


def _length_m(questions: TravelTimeQuestions) -> Floats:
    """The length of a given route, or else of the straight lines between the stops."""
    stops = questions.stops
    starts = stops.leg_starts
    legs_m = distance_m(
        stops.lon[starts], stops.lat[starts], stops.lon[starts + 1], stops.lat[starts + 1]
    )
    straight_m = ragged.sums(legs_m, ragged.offsets_from(stops.leg_counts))
    return np.where(questions.has_route, questions.known.length_m, straight_m)


TASK = TravelTimeTask()
