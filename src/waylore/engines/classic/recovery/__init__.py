"""Recovery: match with the fleet's preferences, then divide each gap's time by its paces."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import polars as pl

from waylore._core.arrays import Floats, Ints
from waylore._core.boosting import load_trees, save_trees
from waylore.engines.base import Config, Estimator
from waylore.engines.classic.recovery import timing
from waylore.engines.common.fleet_routes import MOST_TRIPS, FleetRoutes, is_corrected, place
from waylore.engines.common.preferences import random_thinning
from waylore.engines.common.state import load_state, save_state
from waylore.matching import MatchedTrips
from waylore.tasks import Dataset, TrainingData
from waylore.tasks.gaps import RoutedGaps
from waylore.tasks.recovery import (
    HiddenFixes,
    RecoveryQuestions,
    hidden_instants,
    plain_match,
    random_rows,
    thinned,
)

_MOST_TIMING_FIXES = 120_000
_TREES = "timing.txt"


class PlainRecovery(Estimator[RecoveryQuestions, HiddenFixes]):
    """The matcher's own route at free-flow speeds, which needs no training trips."""

    @classmethod
    def fit(cls, training: TrainingData[RecoveryQuestions, HiddenFixes], config: Config) -> Self:
        return cls()

    def predict(self, questions: RecoveryQuestions) -> pl.DataFrame:
        return plain_match(questions)


@dataclass(frozen=True, eq=False)
class ClassicRecovery(Estimator[RecoveryQuestions, HiddenFixes]):
    """A fleet's route preferences and paces, and trees that correct the timing."""

    fleet: FleetRoutes
    trees: timing.TimingTrees | None = None

    @classmethod
    def fit(cls, training: TrainingData[RecoveryQuestions, HiddenFixes], config: Config) -> Self:
        random = np.random.default_rng(training.seed)
        data = training.train.take(random_rows(np.arange(len(training.train)), MOST_TRIPS, random))
        fleet = FleetRoutes.learn(data, random)
        # The trees must learn how good the paces are on trips that the paces have not seen.
        order = random.permutation(len(data))
        fixes = np.cumsum(data.trips.fix_counts[order])
        apart = np.searchsorted(fixes, min(fixes[-1] / 3, _MOST_TIMING_FIXES)) + 1
        held, rest = (np.sort(rows) for rows in np.split(order, [apart]))
        first = cls(fleet.paced_by(data.matched.take(rest)))
        trees = timing.fit_trees(*first._examples(data.take(held), random), training.seed)
        model = cls(fleet, trees)
        choices = [replace(model, trees=None), model]
        task, validation = training.task, training.validation_set
        routes = model.match(validation.questions.shown)
        answers = (place(routes, validation.questions.instants, one._reached_mm) for one in choices)
        scores = [task.metrics(task.errors(validation, one))[task.headline] for one in answers]
        return choices[int(np.argmin(scores))]

    @classmethod
    def unfitted(cls) -> PlainRecovery:
        return PlainRecovery()

    def predict(self, questions: RecoveryQuestions) -> pl.DataFrame:
        return place(self.match(questions.shown), questions.instants, self._reached_mm)

    def match(self, data: Dataset) -> MatchedTrips:
        """The likeliest routes for this fleet."""
        return self.fleet.match(data)

    def _reached_mm(self, routed: RoutedGaps, gap: Ints, elapsed: Floats) -> Ints:
        return timing.reached_mm(routed, self.fleet.clocks(routed), self.trees, gap, elapsed)

    def _examples(self, data: Dataset, random: np.random.Generator) -> tuple[Floats, Floats]:
        """Thin these trips: each hidden fix's features, and its metres ahead of the paces."""
        trips = data.trips
        kept = random_thinning(trips, random)
        routed = RoutedGaps(self.match(data.with_trips(thinned(trips, kept))))
        gap, elapsed = routed.gaps.find(hidden_instants(trips, kept))
        used = is_corrected(routed, gap)
        gap, elapsed, fixes = gap[used], elapsed[used], np.flatnonzero(~kept)[used]
        if not len(gap):
            return np.empty((0, 0)), np.empty(0)
        base_mm, features = timing.describe(routed, self.fleet.clocks(routed), gap, elapsed)
        true_mm = timing.nearest_mm(routed, gap, trips.lon[fixes], trips.lat[fixes])
        return features, (true_mm - base_mm) / 1000

    def settings(self) -> dict[str, Any]:
        return {"timing_trees": 0 if self.trees is None else self.trees.booster.num_trees()}

    def save(self, folder: Path) -> None:
        facts = {}
        if self.trees is not None:
            save_trees(self.trees.booster, folder / _TREES)
            facts["short_gap_s"] = self.trees.short_gap_s
        save_state(folder, self.fleet.arrays(), facts)

    @classmethod
    def load(cls, folder: Path) -> Self:
        arrays, facts = load_state(folder)
        trees = None
        if "short_gap_s" in facts:
            trees = timing.TimingTrees(load_trees(folder / _TREES), facts["short_gap_s"])
        return cls(FleetRoutes.from_arrays(arrays), trees)
