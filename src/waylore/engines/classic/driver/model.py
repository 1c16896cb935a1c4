"""The evidence of each kind, weighed into one probability for each driver."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
import polars as pl

from waylore._core.arrays import Floats, Ints
from waylore._core.geometry import LocalProjection
from waylore.engines.base import Config, Estimator
from waylore.engines.classic.batches import in_batches
from waylore.engines.classic.choice import Options, fit_weights
from waylore.engines.classic.driver.habits import Habit, learn_habit
from waylore.engines.classic.driver.manner import Manner, learn_manner
from waylore.engines.classic.driver.traits import Observer, Traits
from waylore.engines.common.readings import BINS, Bins, Traffic
from waylore.engines.common.state import KnownSegments, flatten, load_state, save_state, unflatten
from waylore.matching import MatchedTrips
from waylore.tasks import TrainingData
from waylore.tasks.driver import as_predictions, numbers, roster
from waylore.tasks.shortlist import NOTHING, Shortlist

_CHECKED_PAIRS = 5_000_000
"""Validation trips times drivers: enough to choose a few dozen numbers by."""
_BATCH_PAIRS = 250_000
_USUAL_WEIGHT = 0.5


@dataclass(frozen=True, eq=False)
class DriverModel(Estimator[MatchedTrips, pl.Series]):
    """The classic engine's answer to `driver`."""

    drivers: pl.Series
    base: Floats
    """The logarithm of each driver's number of trips."""
    observer: Observer
    habits: dict[str, Habit]
    manner: Manner
    weights: Floats
    """For each habit, then the manner."""

    @classmethod
    def fit(cls, history: TrainingData[MatchedTrips, pl.Series], config: Config) -> Self:
        train, validation = history.train_set, history.validation_set
        drivers = roster(train.answers)
        driver, right = numbers(train.answers, drivers), numbers(validation.answers, drivers)
        base = np.log(np.bincount(driver), dtype=np.float32)
        observer, past = Observer.of(train.questions)

        some = np.flatnonzero(right != NOTHING)
        some = some[:: len(some) * len(drivers) // _CHECKED_PAIRS + 1]
        check, right = observer.describe(validation.questions.take(some)), right[some]
        habits = {
            name: learn_habit(
                (marks, past.shift), driver, (check.marks[name], check.shift), right, base
            )
            for name, marks in past.marks.items()
        }
        manner = learn_manner(past, driver, len(drivers))
        usual = np.full(len(habits) + 1, _USUAL_WEIGHT)
        model = cls(drivers, base, observer, habits, manner, usual)
        return replace(model, weights=fit_weights(model._options(check), right, usual, doubt=0.5))

    def _options(self, traits: Traits) -> Options:
        clues = np.empty((len(self.weights), len(traits.shift), len(self.base)), np.float32)
        for clue, (name, habit) in zip(clues, self.habits.items(), strict=False):
            clue[:] = habit.evidence(traits.marks[name], traits.shift)
        clues[-1] = self.manner.evidence(traits)
        return Options(np.broadcast_to(self.base, clues.shape[1:]), clues)

    def predict(self, questions: MatchedTrips) -> pl.DataFrame:
        found = Shortlist.empty(len(questions))

        def answer(rows: Ints) -> None:
            options = self._options(self.observer.describe(questions.take(rows)))
            best = Shortlist.of_scores(options.probabilities(self.weights))
            found.labels[rows], found.probability[rows] = best

        in_batches(answer, np.arange(len(questions)), _BATCH_PAIRS // len(self.base) + 1)
        return as_predictions(self.drivers, found)

    def save(self, folder: Path) -> None:
        observer = self.observer
        groups: dict[str, NamedTuple] = {"traffic": observer.traffic, "manner": self.manner}
        groups |= {f"bins.{name}": bins for name, bins in observer.bins.items()}
        groups |= {f"habit.{name}": habit for name, habit in self.habits.items()}
        arrays = {
            "base": self.base,
            "weights": self.weights,
            "known": observer.known.ids,
            "haunts": observer.haunts,
        }
        facts = {"origin": observer.frame, "habits": list(self.habits)}
        save_state(folder, arrays | flatten(groups), facts)
        self.drivers.to_frame().write_parquet(folder / "drivers.parquet")

    @classmethod
    def load(cls, folder: Path) -> Self:
        arrays, facts = load_state(folder)
        observer = Observer(
            LocalProjection(*facts["origin"]),
            KnownSegments(arrays["known"]),
            unflatten(arrays, "traffic", Traffic),
            arrays["haunts"],
            {name: unflatten(arrays, f"bins.{name}", Bins) for name in BINS},
        )
        return cls(
            pl.read_parquet((folder / "drivers.parquet").read_bytes()).to_series(),
            arrays["base"],
            observer,
            {name: unflatten(arrays, f"habit.{name}", Habit) for name in facts["habits"]},
            unflatten(arrays, "manner", Manner),
            arrays["weights"],
        )
