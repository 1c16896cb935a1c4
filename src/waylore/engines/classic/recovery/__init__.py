"""Recovery: match with the fleet's preferences, then divide each gap's time by its paces."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import polars as pl

from waylore._core import ragged
from waylore._core.arrays import Floats, Ints
from waylore._core.boosting import load_trees, save_trees
from waylore.engines.base import Config, Estimator
from waylore.engines.classic.recovery import timing
from waylore.engines.classic.recovery.paces import Paces, learn_paces, route_clocks, segment_paces
from waylore.engines.classic.recovery.preferences import (
    LearntCosts,
    learn_costs,
    match_with,
    random_thinning,
)
from waylore.engines.common.state import KnownSegments, flatten, load_state, save_state, unflatten
from waylore.matching import MatchedTrips
from waylore.tasks import Dataset, TrainingData
from waylore.tasks.gaps import Instants, RoutedGaps
from waylore.tasks.recovery import (
    HiddenFixes,
    RecoveryQuestions,
    hidden_instants,
    plain_match,
    position_lists,
    random_rows,
    thinned,
)

_MOST_TRIPS = 60_000
_MOST_TIMING_FIXES = 120_000
_BATCH_M = 5_000_000
"""The length of route that is cut into cells at a time."""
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

    known: KnownSegments
    costs: LearntCosts
    paces: Paces
    trees: timing.TimingTrees | None = None

    @classmethod
    def fit(cls, training: TrainingData[RecoveryQuestions, HiddenFixes], config: Config) -> Self:
        random = np.random.default_rng(training.seed)
        data = training.train.take(random_rows(np.arange(len(training.train)), _MOST_TRIPS, random))
        matched = data.matched
        known = KnownSegments.among(data.city, matched.routes.segment)
        costs = learn_costs(data, random)
        # The trees must learn how good the paces are on trips that the paces have not seen.
        order = random.permutation(len(data))
        fixes = np.cumsum(data.trips.fix_counts[order])
        apart = np.searchsorted(fixes, min(fixes[-1] / 3, _MOST_TIMING_FIXES)) + 1
        held, rest = (np.sort(rows) for rows in np.split(order, [apart]))
        first = cls(known, costs, learn_paces(matched.take(rest), known))
        trees = timing.fit_trees(*first._examples(data.take(held), random), training.seed)
        model = cls(known, costs, learn_paces(matched, known), trees)
        choices = [replace(model, trees=None), model]
        task, validation = training.task, training.validation_set
        routes = model.match(validation.questions.shown)
        answers = (one._place(routes, validation.questions.instants) for one in choices)
        scores = [task.metrics(task.errors(validation, one))[task.headline] for one in answers]
        return choices[int(np.argmin(scores))]

    @classmethod
    def unfitted(cls) -> PlainRecovery:
        return PlainRecovery()

    def predict(self, questions: RecoveryQuestions) -> pl.DataFrame:
        return self._place(self.match(questions.shown), questions.instants)

    def match(self, data: Dataset) -> MatchedTrips:
        """The likeliest routes for this fleet."""
        usual, _ = segment_paces(data.city, self.known, self.paces)
        return match_with(data, self.costs, 1 / usual)

    def _place(self, matched: MatchedTrips, instants: Instants) -> pl.DataFrame:
        def place(rows: Ints) -> pl.DataFrame:
            offsets, items = ragged.take(instants.offsets, rows)
            wanted, routed = Instants(offsets, instants.time[items]), RoutedGaps(matched.take(rows))
            gap, elapsed = routed.gaps.find(wanted)
            clocks = route_clocks(routed, self.known, self.paces)
            reached_mm = timing.reached_mm(routed, clocks, self.trees, gap, elapsed)
            return position_lists(matched.city, wanted, routed.positions(gap, elapsed, reached_mm))

        spans = ragged.batches(ragged.offsets_from(matched.routes.length_m.astype(int)), _BATCH_M)
        return pl.concat([place(np.arange(*span)) for span in spans or [(0, 0)]])

    def _examples(self, data: Dataset, random: np.random.Generator) -> tuple[Floats, Floats]:
        """Thin these trips: each hidden fix's features, and its metres ahead of the paces."""
        trips = data.trips
        kept = random_thinning(trips, random)
        routed = RoutedGaps(self.match(data.with_trips(thinned(trips, kept))))
        gap, elapsed = routed.gaps.find(hidden_instants(trips, kept))
        used = timing.is_corrected(routed, gap)
        gap, elapsed, fixes = gap[used], elapsed[used], np.flatnonzero(~kept)[used]
        if not len(gap):
            return np.empty((0, 0)), np.empty(0)
        clocks = route_clocks(routed, self.known, self.paces)
        base_mm, features = timing.describe(routed, clocks, gap, elapsed)
        true_mm = timing.nearest_mm(routed, gap, trips.lon[fixes], trips.lat[fixes])
        return features, (true_mm - base_mm) / 1000

    def settings(self) -> dict[str, Any]:
        return {"timing_trees": 0 if self.trees is None else self.trees.booster.num_trees()}

    def save(self, folder: Path) -> None:
        arrays = flatten({"costs": self.costs, "paces": self.paces})
        facts = {}
        if self.trees is not None:
            save_trees(self.trees.booster, folder / _TREES)
            facts["short_gap_s"] = self.trees.short_gap_s
        save_state(folder, arrays | {"segment_id": self.known.ids}, facts)

    @classmethod
    def load(cls, folder: Path) -> Self:
        arrays, facts = load_state(folder)
        trees = None
        if "short_gap_s" in facts:
            trees = timing.TimingTrees(load_trees(folder / _TREES), facts["short_gap_s"])
        return cls(
            KnownSegments(arrays["segment_id"]),
            unflatten(arrays, "costs", LearntCosts),
            unflatten(arrays, "paces", Paces),
            trees,
        )
