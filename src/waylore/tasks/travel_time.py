"""How long a route takes, given only the route and the departure.

Nothing about the fixes is in the question. At a steady sampling rate their number is the answer,
and their spacing is the speed.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from types import MappingProxyType
from typing import Any

import numpy as np
import polars as pl

from waylore._core.arrays import Bools, Floats, Ints
from waylore._core.display import as_duration
from waylore.city import City
from waylore.city.routes import Routes
from waylore.routing.router import Router, build_router, fastest_routes
from waylore.tasks.base import (
    Exclusions,
    Protocol,
    QuestionSet,
    ReportModel,
    ReportText,
    Task,
    TaskOptions,
    TrainingData,
    TripDetails,
    statuses,
)
from waylore.tasks.dataset import Dataset

_SHORTEST_M = 300


@dataclass(frozen=True, eq=False)
class TravelTimeQuestions:
    """Routes and departures."""

    city: City
    routes: Routes
    departure: Floats
    timezone: str
    open_ended: Bools
    """Only the ends were given. The route is the fastest at free flow until `routed` is called."""
    ends: Floats
    """[open-ended routes, 4]: longitude and latitude of the origin, then of the destination."""

    def __len__(self) -> int:
        return len(self.routes)

    def routed(self, router: Callable[[City], Router]) -> "TravelTimeQuestions":
        """The same, with open-ended routes chosen by an engine's own segment times."""
        if not self.open_ended.any():
            return self
        routes = _route_ends(self.routes, self.open_ended, self.ends, self.city.derived(router))
        return replace(self, routes=routes)


def _route_ends(routes: Routes, open_ended: Bools, ends: Floats, router: Router) -> Routes:
    found = fastest_routes(router, (ends[:, 0], ends[:, 1]), (ends[:, 2], ends[:, 3]))
    order: Ints = np.arange(len(routes))
    order[open_ended] = len(routes) + np.arange(len(found))
    return Routes.join([routes, found]).take(order)


class TravelTime(Task[TravelTimeQuestions, Floats]):
    """Predictions have `seconds`, and `seconds_p10` and `seconds_p90` if the engine gives them."""

    name = "travel-time"
    headline = "mae_s"
    higher_is_better = False
    columns = ("seconds",)
    reads_fixes = False
    trip_columns = MappingProxyType(
        {"seconds": "expected_s", "seconds_p10": "expected_s_p10", "seconds_p90": "expected_s_p90"}
    )
    held_out_column = "expected_held_out"
    report_text = ReportText(
        "Travel time",
        "Mean error",
        "Expected travel times are off by {} on average.",
        "{:,.0f} s",
        "The baseline divides the route's length by the mean speed of earlier trips.",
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

    def ask(self, data: Dataset, options: TaskOptions) -> QuestionSet[TravelTimeQuestions]:
        trips, routes = data.trips, data.matched.routes
        open_ended = (trips.fix_counts == 2) & ~trips.timed
        ends = np.column_stack(
            [at(axis) for at in (trips.at_start, trips.at_end) for axis in (trips.lon, trips.lat)]
        )
        if open_ended.any():
            routes = _route_ends(
                routes, open_ended, ends[open_ended], data.city.derived(build_router)
            )
        exclusions = {
            "fewer than two fixes": trips.fix_counts < 2,
            "no departure time": np.isnan(trips.departure),
            "no route": routes.counts == 0,
            # The time for a part of a trip would pass for the time of all of it.
            "not wholly matched": ~data.matched.whole & ~open_ended,
        }
        table, rows = statuses(data, exclusions)
        questions = TravelTimeQuestions(
            data.city,
            routes.take(rows),
            trips.departure[rows],
            trips.timezone,
            open_ended[rows],
            ends[rows][open_ended[rows]],
        )
        return QuestionSet(table, questions)

    def protocol(
        self, data: Dataset, seed: int, name: str | None = None
    ) -> Protocol[TravelTimeQuestions, Floats]:
        trips, closed = data.trips, np.zeros(len(data), bool)
        questions = TravelTimeQuestions(
            data.city,
            data.matched.routes,
            trips.departure,
            trips.timezone,
            closed,
            np.empty((0, 4)),
        )
        return Protocol("", questions, data.matched.duration_s, np.arange(len(data)))

    def errors(
        self, protocol: Protocol[TravelTimeQuestions, Floats], predictions: pl.DataFrame
    ) -> pl.DataFrame:
        """With no answer, the error is the whole duration."""
        times = pl.selectors.starts_with("seconds")
        table = predictions.select(times.fill_nan(None).fill_null(0), actual_s=protocol.answers)
        return table.with_columns(error_s=(pl.col("seconds") - pl.col("actual_s")).abs())

    def metrics(self, errors: pl.DataFrame) -> dict[str, float]:
        actual = errors["actual_s"].to_numpy()
        error = np.abs(errors["seconds"].to_numpy() - actual)
        scores = {
            "mae_s": error.mean(),
            "rmse_s": np.sqrt(np.mean(error**2)),
            "mape_pct": 100 * np.mean(error / actual),
        }
        if "seconds_p10" in errors.columns:
            low, high = errors["seconds_p10"].to_numpy(), errors["seconds_p90"].to_numpy()
            scores["inside_p10_p90_pct"] = 100 * np.mean((low <= actual) & (actual <= high))
        return {name: float(value) for name, value in scores.items()}

    def baselines(
        self, training: TrainingData[TravelTimeQuestions, Floats]
    ) -> dict[str, Callable[[TravelTimeQuestions], pl.DataFrame]]:
        protocol = training.train_set
        pace = protocol.answers.sum() / protocol.questions.routes.length_m.sum()
        return {"mean speed": lambda asked: pl.DataFrame({"seconds": asked.routes.length_m * pace})}

    def blend(self, first: pl.DataFrame, second: pl.DataFrame, weight: float) -> pl.DataFrame:
        """An engine that gives no range takes the other's, scaled to its own time."""
        scaled = first * (second["seconds"] / first["seconds"]).fill_nan(1)
        second = scaled.with_columns(second).select(first.columns)
        return first * (1 - weight) + second * weight

    def answer_text(self, answer: Mapping[str, Any]) -> str:
        return f"Expects {as_duration(answer['seconds'])}"

    def add_details(self, details: TripDetails, models: Sequence[ReportModel]) -> None:
        unfitted = "No model could be fitted: this is from speed limits and general rules."
        details.time_basis = models[0].basis or dict.fromkeys(details.rows.tolist(), unfitted)


TASK = TravelTime()
