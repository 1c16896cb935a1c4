"""Gradient-boosted trees that correct an additive estimate, and the effects of drivers."""

import hashlib
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

from waylore._core import boosting
from waylore._core.arrays import Floats, Ints
from waylore.engines.classic.travel_time.features import half_day
from waylore.tasks.travel_time import TravelTimeQuestions

MEDIAN = {
    "objective": "huber",
    "alpha": 0.05,
    "metric": "l1",
    "learning_rate": 0.2,
    "num_leaves": 48,
    "min_data_in_leaf": 60,
    "feature_fraction": 0.6,
    "max_bin": 127,
}
_SPREAD = {"objective": "gamma", "learning_rate": 0.1, "num_leaves": 16, "min_data_in_leaf": 100}
_MOST_SPREAD_ROWS = 60_000
"""Enough for the few small trees of the spread."""
_MEDIAN_PATIENCE = 100
"""Huber's loss moves an estimate by at most 1% a round, so large corrections come late."""
_DRIVER_PRIOR_TRIPS = 15.0
_SHIFTS = np.array([[0, 1 + half % 2, 3 + half] for half in range(14)])


class DriverEffects(NamedTuple):
    """How much longer than estimated each driver takes, in log time. Names are kept as hashes."""

    key: Ints
    effect: Floats
    """[drivers, estimates]."""

    @classmethod
    def learn(cls, keys: Ints, log_errors: Floats) -> Self:
        """From `driver_keys` and [trips, estimates], with NaN where a trip has none."""
        keys, log_errors = keys.ravel(), np.repeat(log_errors, np.size(keys, 1), axis=0)
        key, driver = np.unique(keys[keys != 0], return_inverse=True)
        errors = log_errors[keys != 0]
        known = np.isfinite(errors)
        errors = np.where(known, errors.clip(-0.4, 0.4), 0)
        errors = (errors - errors.sum(axis=0) / np.maximum(known.sum(axis=0), 1)) * known
        total, count = (
            np.column_stack([np.bincount(driver, one, len(key)) for one in values.T])
            for values in (errors, known)
        )
        return cls(key, total / (count + _DRIVER_PRIOR_TRIPS))

    def for_questions(self, questions: TravelTimeQuestions) -> Floats:
        if questions.driver.null_count() == len(questions):
            return np.full((len(questions), _SHIFTS.shape[1] * self.effect.shape[1]), np.nan)
        return self.of(driver_keys(questions))

    def of(self, keys: Ints) -> Floats:
        """[trips, keys x estimates], with NaN for an unknown key."""
        shape = len(keys), keys.shape[1] * self.effect.shape[1]
        if not len(self.key):
            return np.full(shape, np.nan)
        rows = np.minimum(self.key.searchsorted(keys), len(self.key) - 1)
        effects = self.effect[rows]
        effects[self.key[rows] != keys] = np.nan
        return effects.reshape(shape)


def driver_keys(questions: TravelTimeQuestions) -> Ints:
    """[questions, 3]: hashes of the driver, alone, by day or night, and by half-day of the week.

    An id often names a vehicle that several people drive in shifts. Key 0 is for no driver.
    """
    driver = np.array(list(map(_driver_hash, questions.driver.to_list())), np.int64)[:, None]
    return np.asarray(
        (32 * driver + _SHIFTS[half_day(*questions.clock).astype(int)]) * (driver != 0)
    )


@lru_cache(100_000)
def _driver_hash(name: str | None) -> int:
    return 0 if name is None else int.from_bytes(hashlib.sha256(name.encode()).digest()[:7]) + 1


class TreeInputs(NamedTuple):
    """Features, and the estimate that the trees correct."""

    features: Floats
    estimate_s: Floats

    @classmethod
    def of(cls, features: Floats, estimates: Floats, length_m: Floats, *more: Floats) -> Self:
        """Add the finest estimate, its speed, and the ratio of each level of detail to the next."""
        best, ratios = estimates[:, -1:], estimates[:, :-1] / estimates[:, 1:]
        columns = features, best, length_m[:, None] / best, ratios, *more
        return cls(np.concatenate(columns, axis=1), best[:, 0])

    def rows(self, actual_s: Floats) -> boosting.TrainingRows:
        """Errors in log time, weighted by time, approximate errors in seconds."""
        weight = self.estimate_s / self.estimate_s.mean()
        return boosting.TrainingRows(self.features, np.log(actual_s / self.estimate_s), weight)


class Trees(NamedTuple):
    """One set for the median, and one for the spread."""

    median: boosting.Booster
    spread: boosting.Booster

    @classmethod
    def fit(
        cls, train: TreeInputs, train_s: Floats, held: TreeInputs, held_s: Floats, seed: int
    ) -> Self:
        """The held-out rows stop the training."""
        median = boosting.boost(
            MEDIAN, train.rows(train_s), held.rows(held_s), 600, seed, _MEDIAN_PATIENCE
        )

        def errors(inputs: TreeInputs, actual_s: Floats) -> boosting.TrainingRows:
            some = slice(None, None, len(actual_s) // _MOST_SPREAD_ROWS + 1)
            features = np.ascontiguousarray(inputs.features[some])
            error = np.log(actual_s / inputs.estimate_s)[some] - median.predict(features)
            return boosting.TrainingRows(features, np.clip(np.abs(error), 0.01, 1))

        return cls(
            median, boosting.boost(_SPREAD, errors(train, train_s), errors(held, held_s), 100, seed)
        )

    def predict(self, inputs: TreeInputs) -> tuple[Floats, Floats]:
        """Seconds and spread."""
        seconds = inputs.estimate_s * np.exp(self.median.predict(inputs.features))
        return seconds, self.spread.predict(inputs.features)

    def save(self, folder: Path, prefix: str) -> None:
        boosting.save_trees(self.median, folder / f"{prefix}middle.txt")
        boosting.save_trees(self.spread, folder / f"{prefix}spread.txt")

    @classmethod
    def load(cls, folder: Path, prefix: str) -> Self:
        return cls(
            *(boosting.load_trees(folder / f"{prefix}{name}.txt") for name in ("middle", "spread"))
        )
