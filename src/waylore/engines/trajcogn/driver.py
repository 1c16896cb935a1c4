"""Who drove, from the trajectory and from the rhythm in which its receiver reports."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import polars as pl

from waylore._core.arrays import Ints
from waylore.engines.common.state import flatten, unflatten
from waylore.engines.common.trip_statistics import (
    BIN_COUNTS,
    FleetProfile,
    QuantileBins,
    driving_features,
)
from waylore.engines.trajcogn.classifier import Classifier
from waylore.engines.trajcogn.examples import Examples, as_columns, clock_facts
from waylore.engines.trajcogn.fix_points import trip_examples
from waylore.engines.trajcogn.model import Course
from waylore.engines.trajcogn.presets import Config
from waylore.matching import MatchedTrips
from waylore.tasks import Dataset, TrainingData
from waylore.tasks.driver import as_predictions
from waylore.tasks.shortlist import Shortlist
from waylore.trips.clock import local_time


class DriverModel(Classifier[MatchedTrips]):
    """Facts are how a trip's intervals, speeds and road offsets differ from the fleet's."""

    suffix = " the user connected to this trajectory is"

    @classmethod
    def suited(cls, config: Config) -> Config:
        """One trip says so little of its driver that the network would learn trips by heart."""
        if not config.has("summary"):
            return config
        return replace(config, weight_decay=1.0, dropout=0.3)

    def course(
        self, history: TrainingData[MatchedTrips, pl.Series], checked: Callable[[int], Ints]
    ) -> Course:
        train, check = history.train_set, history.validation_set
        self.enrol(train.answers)
        traffic = FleetProfile.of(train.questions, self.ground.known)
        readings, _ = driving_features(train.questions, self.ground.known, traffic)
        bins = {
            name: QuantileBins.of(readings[name].value, count) for name, count in BIN_COUNTS.items()
        }
        self.arrays |= flatten({"traffic": traffic, **bins})
        held = self.answered(check, checked(len(check.rows)))
        return Course(self.answered(train, train.rows), held, outputs=len(self.names))

    def examples(self, questions: MatchedTrips, rows: Ints) -> Examples:
        matched = questions.take(rows)
        trips, traffic = matched.trips, unflatten(self.arrays, "traffic", FleetProfile)
        readings, measures = driving_features(matched, self.ground.known, traffic)
        clock = local_time(trips.departure, trips.timezone)
        # Half-days from four o'clock, when cabs change hands.
        shift = (clock.weekday * 24 + clock.hour - 4) % 168 // 12
        facts = [measures, clock_facts(clock), shift[:, None] == np.arange(14)]
        for name, (trip, value) in readings.items():
            bins = unflatten(self.arrays, name, QuantileBins)
            facts.append(bins.excess(trip, np.digitize(value, bins.edges), len(trips)))
        examples = trip_examples(Dataset(matched), self.ground, self.config.points)
        return examples._replace(facts=as_columns(*facts))

    def frame(self, likeliest: Shortlist) -> pl.DataFrame:
        return as_predictions(self.names, likeliest)


MODEL = DriverModel
