"""Driver identification: a stacked ensemble of naive Bayes models and a linear discriminant.

Each naive Bayes model counts one kind of token: when and where a trip starts, its roads, its
receiver's sampling. The discriminant takes numeric features of driving style. A conditional logit,
fitted on validation trips, weights their log-odds.
"""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
import polars as pl

from waylore._core.arrays import Floats, Ints
from waylore._core.geometry import LocalProjection
from waylore._core.memory import release_freed_memory
from waylore.engines.base import Config, Estimator
from waylore.engines.classic import strangers
from waylore.engines.classic.batches import in_batches
from waylore.engines.classic.driver.discriminant import Discriminant, fit_discriminant
from waylore.engines.classic.driver.features import DriverExtractor, DriverFeatures
from waylore.engines.classic.driver.naive_bayes import NaiveBayes, fit_naive_bayes, log_counts
from waylore.engines.classic.logit import ChoiceSets, fit_logit
from waylore.engines.common.state import KnownSegments, flatten, load_state, save_state, unflatten
from waylore.engines.common.trip_statistics import (
    BIN_COUNTS,
    FleetProfile,
    QuantileBins,
)
from waylore.matching import MatchedTrips
from waylore.tasks import TrainingData
from waylore.tasks.driver import as_predictions, distinct_drivers, encode_drivers
from waylore.tasks.top_k import NO_LABEL, TopK

_VALIDATION_PAIRS = 5_000_000
"""Validation trips times drivers: enough for the few dozen parameters tuned on them."""
_BATCH_PAIRS = 250_000
_PRIOR_WEIGHT = 0.5
_STRANGER_FOLDS, _ENOUGH_STRANGERS = 4, 20
"""Groups of drivers are left out of a fit in turn, until so many drivers have been."""
_NOVELTIES = (("start", "end", "roads"), ("hour", "week"))
_STORED_AS = {"normaliser": "cost", "hourly_mean": "usual", "coef": "slope", "intercept": "level"}


@dataclass(frozen=True, eq=False)
class ClassicDriver(Estimator[MatchedTrips, pl.Series]):
    """A probability for each driver seen in training, and one for all others."""

    drivers: pl.Series
    log_prior: Floats
    """The logarithm of each driver's number of trips."""
    extractor: DriverExtractor
    bayes: dict[str, NaiveBayes]
    discriminant: Discriminant
    weights: Floats
    """For each naive Bayes model, then for the discriminant."""
    stranger_weights: Floats | None = None
    """None in a model of version 0.1.0, which takes every driver for a known one."""

    @classmethod
    def fit(cls, training: TrainingData[MatchedTrips, pl.Series], config: Config) -> Self:
        train, validation = training.train_set, training.validation_set
        drivers = distinct_drivers(train.answers)
        driver, labels = (
            encode_drivers(train.answers, drivers),
            encode_drivers(validation.answers, drivers),
        )
        extractor, seen = DriverExtractor.of(train.questions)
        release_freed_memory()

        some = np.flatnonzero(labels != NO_LABEL)
        some = some[:: len(some) * len(drivers) // _VALIDATION_PAIRS + 1]
        held, labels = extractor.extract(validation.questions.take(some)), labels[some]
        model = cls._fit_known(drivers, extractor, (seen, driver), (held, labels))

        found, is_stranger = [], []
        fold = np.random.default_rng(training.seed).permutation(len(drivers)) % _STRANGER_FOLDS
        for left_out in range(min(len(drivers), _STRANGER_FOLDS) if len(drivers) > 1 else 0):
            kept = fold != left_out
            number, ours, known = np.cumsum(kept) - 1, kept[driver], kept[labels]
            fewer = cls._fit_known(
                drivers.filter(kept),
                extractor,
                (seen.take(ours), number[driver[ours]]),
                (held.take(known), number[labels[known]]),
                model.weights,
            )
            release_freed_memory()
            found.append(fewer._assess(held)[1])
            is_stranger.append(~known)
            if (fold <= left_out).sum() >= _ENOUGH_STRANGERS:
                break
        if not found:
            return model
        weights = strangers.fit_strangers(np.hstack(found), np.concatenate(is_stranger))
        return replace(model, stranger_weights=weights)

    @classmethod
    def _fit_known(
        cls,
        drivers: pl.Series,
        extractor: DriverExtractor,
        train: tuple[DriverFeatures, Ints],
        validation: tuple[DriverFeatures, Ints],
        weights: Floats | None = None,
    ) -> Self:
        (seen, driver), (held, labels) = train, validation
        bayes = {name: fit_naive_bayes(name, seen, driver, held, labels) for name in seen.tokens}
        release_freed_memory()
        discriminant = fit_discriminant(seen, driver, len(drivers))
        prior = np.full(len(bayes) + 1, _PRIOR_WEIGHT)
        model = cls(drivers, log_counts(driver), extractor, bayes, discriminant, prior)
        if weights is None:
            weights = fit_logit(model._choices(held), labels, prior, prior_sd=0.5)
        return replace(model, weights=weights)

    def _assess(self, features: DriverFeatures) -> tuple[Floats, Floats]:
        """[trips, drivers] of probabilities for a known driver, and the signs of a stranger."""
        choices = self._choices(features)
        probability = choices.probabilities(self.weights)
        log_odds = sum(map(np.multiply, choices.features, self.weights.tolist()))
        unseen = [
            sum(self.bayes[name].unseen(features.tokens[name], features.shift) for name in names)
            / len(names)
            for names in _NOVELTIES
        ]
        return probability, strangers.signs(probability, np.asarray(log_odds), np.array(unseen))

    def _choices(self, features: DriverFeatures) -> ChoiceSets:
        shape = (len(features.shift), len(self.drivers))
        stacked = np.empty((len(self.weights), *shape), np.float32)
        for row, (name, model) in zip(stacked, self.bayes.items(), strict=False):
            row[:] = model.log_odds(features.tokens[name], features.shift)
        stacked[-1] = self.discriminant.log_odds(features)
        return ChoiceSets(np.broadcast_to(self.log_prior, shape), stacked)

    def predict(self, questions: MatchedTrips) -> pl.DataFrame:
        found, unknown = TopK.empty(len(questions)), np.zeros(len(questions))

        def answer(rows: Ints) -> None:
            probability, signs = self._assess(self.extractor.extract(questions.take(rows)))
            found.labels[rows], found.probability[rows] = TopK.of_scores(probability)
            if self.stranger_weights is not None:
                unknown[rows] = strangers.stranger_probability(signs, self.stranger_weights)

        in_batches(answer, np.arange(len(questions)), _BATCH_PAIRS // len(self.log_prior) + 1)
        return as_predictions(
            self.drivers, found, None if self.stranger_weights is None else unknown
        )

    def save(self, folder: Path) -> None:
        extractor = self.extractor
        groups: dict[str, NamedTuple] = {"traffic": extractor.fleet, "manner": self.discriminant}
        groups |= {f"bins.{name}": bins for name, bins in extractor.bins.items()}
        groups |= {f"habit.{name}": model for name, model in self.bayes.items()}
        arrays = {
            "base": self.log_prior,
            "weights": self.weights,
            "known": extractor.known.ids,
            "haunts": extractor.centres,
        }
        if self.stranger_weights is not None:
            arrays["strangers"] = self.stranger_weights
        facts = {"origin": extractor.projection, "habits": list(self.bayes)}
        save_state(folder, arrays | flatten(groups, _STORED_AS), facts)
        self.drivers.to_frame().write_parquet(folder / "drivers.parquet")

    @classmethod
    def load(cls, folder: Path) -> Self:
        arrays, facts = load_state(folder)
        extractor = DriverExtractor(
            LocalProjection(*facts["origin"]),
            KnownSegments(arrays["known"]),
            unflatten(arrays, "traffic", FleetProfile),
            arrays["haunts"],
            {name: unflatten(arrays, f"bins.{name}", QuantileBins) for name in BIN_COUNTS},
        )
        return cls(
            pl.read_parquet((folder / "drivers.parquet").read_bytes()).to_series(),
            arrays["base"],
            extractor,
            {n: unflatten(arrays, f"habit.{n}", NaiveBayes, _STORED_AS) for n in facts["habits"]},
            unflatten(arrays, "manner", Discriminant, _STORED_AS),
            arrays["weights"],
            arrays.get("strangers"),
        )
