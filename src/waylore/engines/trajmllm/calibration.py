"""Correcting a chat model's answers by validation trips, and blending them with a ground's.

Each trip costs a request, so each calibration has a few parameters and a prior for them.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import numpy as np
import polars as pl

from waylore._core.arrays import Bools, Floats
from waylore._core.geometry import distance_m
from waylore.tasks import Protocol
from waylore.tasks.destination import RANK_COLUMNS, TASK
from waylore.tasks.top_k import TopK
from waylore.tasks.travel_time import Form

FEWEST_ANSWERS = 20
_WEIGHTS = np.linspace(0, 1, 21)
_PRIOR_TRIPS = 20
"""How many trips a prior counts for."""
_NARROWEST, _USUAL_WIDTH, _WIDEST = 0.15, 0.35, 0.8
"""Of half a range, as the logarithm of a ratio."""
_ANOMALOUS_SHARE = 0.05
"""As the prompt says, and as the task's metric assumes."""


@dataclass(frozen=True)
class Calibration(ABC):
    """Its fields are stored keys. `ground` has a row for each answer, with the `ground_columns`."""

    ground_columns: ClassVar[tuple[str, ...]] = ()

    @classmethod
    @abstractmethod
    def fit(
        cls, protocol: Protocol[Any, Any], answers: pl.DataFrame, ground: pl.DataFrame | None
    ) -> Self:
        """From the answers that did not fail."""

    @abstractmethod
    def apply(self, answers: pl.DataFrame, ground: pl.DataFrame | None) -> pl.DataFrame:
        """New columns for all the answers. The caller blanks those that failed."""

    def holds_for(self, questions: Any, position: int) -> bool:
        """Whether a question has the form of the main protocol's, which it was fitted to."""
        return True


@dataclass(frozen=True)
class TimeCalibration(Calibration):
    """A weighted geometric mean, a bias, and a conformal range scaled by the model's own."""

    ground_columns = ("seconds",)
    weight: float = 1.0
    """On the chat model."""
    log_bias: float = 0.0
    low: float = -1.0
    high: float = 1.0

    @classmethod
    def fit(
        cls, protocol: Protocol[Any, Any], answers: pl.DataFrame, ground: pl.DataFrame | None
    ) -> Self:
        valid, actual = _valid(answers), np.log(protocol.answers)

        def errors(weight: float) -> Floats:
            return np.asarray((actual - cls(weight)._log_seconds(answers, ground))[valid])

        weight = 1.0
        if ground is not None:
            losses = [np.abs(one - np.median(one)).mean() for one in map(errors, _WEIGHTS)]
            weight = _blend_weight(_WEIGHTS[np.argmin(losses)], valid)
        log_bias = _shrunk(np.median(errors(weight)), 0, valid)
        scaled = (errors(weight) - log_bias) / _half_width(answers)[valid]
        low, high = np.quantile(scaled, [0.1, 0.9], method="weibull")
        return cls(weight, log_bias, min(float(low), 0), max(float(high), 0))

    def apply(self, answers: pl.DataFrame, ground: pl.DataFrame | None) -> pl.DataFrame:
        middle, width = self._log_seconds(answers, ground), _half_width(answers)
        sides = {"seconds": 0, "seconds_p10": self.low, "seconds_p90": self.high}
        return pl.DataFrame({name: np.exp(middle + side * width) for name, side in sides.items()})

    def holds_for(self, questions: Any, position: int) -> bool:
        return bool(questions.form[position] <= Form.LINE)

    def _log_seconds(self, answers: pl.DataFrame, ground: pl.DataFrame | None) -> Floats:
        own = np.log(answers["seconds"].to_numpy())
        theirs = own if ground is None else np.log(ground["seconds"].to_numpy().clip(1))
        theirs = np.where(np.isfinite(theirs), theirs, own)
        return np.asarray(self.weight * own + (1 - self.weight) * theirs + self.log_bias)


def _half_width(answers: pl.DataFrame) -> Floats:
    width = (answers["seconds_p90"] / answers["seconds_p10"]).log() / 2
    return width.fill_null(_USUAL_WIDTH).clip(_NARROWEST, _WIDEST).to_numpy()


@dataclass(frozen=True)
class PlaceCalibration(Calibration):
    """A weighted mean of two places, and a factor on the segments' probabilities."""

    ground_columns = ("lon", "lat", *(name for pair in RANK_COLUMNS for name in pair))
    weight: float = 1.0
    """On the chat model."""
    factor: float = 1.0

    @classmethod
    def fit(
        cls, protocol: Protocol[Any, Any], answers: pl.DataFrame, ground: pl.DataFrame | None
    ) -> Self:
        valid, (lon, lat, segment_id) = _valid(answers), protocol.answers

        def error_m(weight: float) -> float:
            found = cls(weight).apply(answers, ground)
            return float(distance_m(lon, lat, *found["lon", "lat"].to_numpy().T)[valid].mean())

        blend = cls()
        if ground is not None:
            blend = cls(_blend_weight(min(_WEIGHTS, key=error_m), valid))
        top = TopK.of_columns(blend.apply(answers, ground), RANK_COLUMNS)
        hits = top.hits(segment_id)["top5"].to_numpy()[valid].sum()
        return replace(blend, factor=float((hits + 1) / (top.probability[valid].sum() + 1)))

    def apply(self, answers: pl.DataFrame, ground: pl.DataFrame | None) -> pl.DataFrame:
        mixed = answers if ground is None else TASK.blend(ground, answers, self.weight)
        chances = pl.col([name for _, name in RANK_COLUMNS])
        factor = pl.min_horizontal(self.factor, 1 / pl.sum_horizontal(chances))
        return mixed.select(self.ground_columns).with_columns(chances * factor)

    def holds_for(self, questions: Any, position: int) -> bool:
        return bool(questions.horizon == "near")


@dataclass(frozen=True)
class ScoreCalibration(Calibration):
    """Logistic regression on both scores: the chance of an anomaly, if one trip in 20 has one."""

    ground_columns = ("score",)
    intercept: float
    slope: float
    ground_slope: float

    @classmethod
    def fit(
        cls, protocol: Protocol[Any, Any], answers: pl.DataFrame, ground: pl.DataFrame | None
    ) -> Self:
        valid = _valid(answers)
        altered = protocol.answers[valid]
        intercept, slope, theirs = _fit_logistic(cls._features(answers, ground)[valid], altered)
        odds = _logit(np.array([_ANOMALOUS_SHARE, altered.mean()]))
        return cls(intercept + float(odds[0] - odds[1]), slope, 0 if ground is None else theirs)

    def apply(self, answers: pl.DataFrame, ground: pl.DataFrame | None) -> pl.DataFrame:
        odds = self.intercept + self._features(answers, ground) @ [self.slope, self.ground_slope]
        return pl.DataFrame({"score": 1 / (1 + np.exp(-odds))})

    @staticmethod
    def _features(answers: pl.DataFrame, ground: pl.DataFrame | None) -> Floats:
        own = _logit(answers["score"].to_numpy())
        theirs = np.ones(len(own)) if ground is None else ground["score"].fill_null(0).to_numpy()
        return np.column_stack([own, np.log((theirs.clip(0) + 0.1) / 1.1)])


@dataclass(frozen=True)
class ChoiceCalibration(Calibration):
    """Platt scaling of the probability that the chosen mode is right."""

    intercept: float
    slope: float

    @classmethod
    def fit(
        cls, protocol: Protocol[Any, Any], answers: pl.DataFrame, ground: pl.DataFrame | None
    ) -> Self:
        valid, odds = _valid(answers), _logit(answers["probability"].to_numpy())
        right = answers["mode"].eq_missing(protocol.answers.cast(pl.String)).to_numpy()
        return cls(*_fit_logistic(odds[valid, None], right[valid]))

    def apply(self, answers: pl.DataFrame, ground: pl.DataFrame | None) -> pl.DataFrame:
        odds = self.intercept + self.slope * _logit(answers["probability"].to_numpy())
        return pl.DataFrame({"probability": 1 / (1 + np.exp(-odds))})


def _valid(answers: pl.DataFrame) -> Bools:
    return answers["failure"].is_null().to_numpy()


def _blend_weight(best: float, valid: Bools) -> float:
    """Drawn towards a half, unless the chat model added nothing."""
    return _shrunk(best, 0.5, valid) if best else 0.0


def _shrunk(found: Any, prior: float, valid: Bools) -> float:
    return float((found * valid.sum() + prior * _PRIOR_TRIPS) / (valid.sum() + _PRIOR_TRIPS))


def _logit(probability: Floats) -> Floats:
    probability = probability.clip(0.005, 0.995)
    return np.asarray(np.log(probability / (1 - probability)))


def _fit_logistic(features: Floats, labels: Bools) -> list[float]:
    """The intercept and the slopes. These have a prior at 1, and never reverse a ranking."""
    from scipy.optimize import minimize

    prior = np.append(0, np.ones(features.shape[1]))

    def loss(weights: Floats) -> float:
        odds = weights[0] + features @ weights[1:]
        misfit = np.logaddexp(0, np.where(labels, -odds, odds)).sum()
        return float(misfit + np.sum((weights - prior) ** 2) / 2)

    bounds = [(None, None), *[(0.05, None)] * features.shape[1]]
    return [round(float(weight), 4) for weight in minimize(loss, prior, bounds=bounds).x]
