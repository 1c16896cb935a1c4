"""A task in one module: how far a trip ends from its start, given only its first half."""

from dataclasses import dataclass

import numpy as np
import polars as pl

from waylore._core.geometry import distance_m
from waylore.tasks import Protocol, QuestionSet, Task, TaskOptions, option, statuses


@dataclass(frozen=True)
class ReachOptions(TaskOptions):
    in_km: bool = option(False, "Answer in kilometres.")


def metres_to(trips, fix):
    start = trips.offsets[:-1]
    return distance_m(trips.lon[start], trips.lat[start], trips.lon[fix], trips.lat[fix])


class Reach(Task):
    name, headline, higher_is_better, columns = "reach", "mae_m", False, ("reach",)
    options, needs_map, trip_columns = ReachOptions, False, {"reach": "expected_reach"}

    def exclusions(self, data):
        return {"fewer than four fixes": data.trips.fix_counts < 4}

    def ask(self, data, options):
        table, rows = statuses(data, self.exclusions(data))
        trips = data.trips.take(rows)
        return QuestionSet(table, metres_to(trips, trips.offsets[1:] - 1))

    def protocol(self, data, seed, name=None):
        trips = data.trips
        so_far = metres_to(trips, trips.offsets[:-1] + trips.fix_counts // 2)
        return Protocol("", so_far, metres_to(trips, trips.offsets[1:] - 1), np.arange(len(trips)))

    def errors(self, protocol, predictions):
        return predictions.select(miss_m=(pl.col("reach") - protocol.answers).abs())

    def metrics(self, errors):
        return {"mae_m": errors["miss_m"].mean()}

    def baselines(self, training):
        return {"staying put": lambda so_far: pl.DataFrame({"reach": so_far})}

    def present(self, table, options, data):
        return table.with_columns(pl.col("reach") / (1000 if options.in_km else 1))
