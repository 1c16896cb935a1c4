"""Scores that compare across detectors, from how rare each strength is among a fleet's trips."""

from typing import NamedTuple, Self

import numpy as np

from waylore._core.arrays import Floats

_TOP_RANK = 3
"""The strongest trips are too few to place a knot, so a Pareto tail takes over from this one."""
_KNOTS = 40
_TAIL_SHARE, _LEAST_TAIL_TRIPS = 0.005, 10
_PRIOR_TAIL_INDEX, _PRIOR_TAIL_TRIPS = 2.0, 5


class Scale(NamedTuple):
    """A rising function from one detector's strength to a score, with no upper bound."""

    strength: Floats
    score: Floats
    """The knots, which are joined by straight lines."""
    slope: Floats
    """One number: beyond the last knot, the rise in score per unit of log strength."""

    @classmethod
    def with_threshold(cls, threshold: float) -> Self:
        """For a fleet that was not seen: a score of 1 at this strength, and the prior tail."""
        slope = _PRIOR_TAIL_INDEX / np.log(100)
        return cls(np.array([0.0, threshold]), np.array([0.0, 1.0]), np.array([slope]))

    def __call__(self, strength: Floats) -> Floats:
        beyond = np.log((strength / self.strength[-1]).clip(1))
        return np.asarray(np.interp(strength, self.strength, self.score) + self.slope * beyond)

    @property
    def threshold(self) -> float:
        """The strength that scores 1."""
        beyond = max(1 - self.score[-1], 0) / self.slope[0]
        return float(np.interp(1, self.score, self.strength) * np.exp(beyond))


def calibrate(strengths: Floats, weights: Floats, floors: Floats, share: float) -> list[Scale]:
    """A scale for each column of [trips, detectors], such that `share` of the trips reach 1.

    The detectors divide that share by `weights`. None gives 1 to a strength under its floor, so a
    fleet with nothing wrong has fewer trips flagged.
    """
    scales = list(map(_surprisal, strengths.T, weights, floors))
    nats = np.max([scale(own) for scale, own in zip(scales, strengths.T, strict=True)], axis=0)
    level = np.quantile(nats, 1 - share) or -np.log(share)
    scales = [Scale(one.strength, one.score / level, one.slope / level) for one in scales]
    return list(map(_with_floor, scales, floors))


def _surprisal(strengths: Floats, weight: float, floor: float) -> Scale:
    """About -log(p / weight) for a small p, the share of trips that are at least as strong."""
    falling = np.sort(np.append(strengths[strengths > 0], floor))[::-1]
    ranks = np.geomspace(len(falling), min(_TOP_RANK, len(falling)), _KNOTS).round().astype(int)
    knots, first = np.unique(falling[ranks - 1], return_index=True)
    nats = np.log1p(weight * ((len(strengths) + 2) / ranks[first] - 1))
    # Hill's estimator, shrunk towards the prior.
    tail = falling[: max(round(_TAIL_SHARE * len(strengths)), _LEAST_TAIL_TRIPS)]
    spread = np.log(tail / tail[-1]).sum() + _PRIOR_TAIL_TRIPS / _PRIOR_TAIL_INDEX
    index = (len(tail) - 1 + _PRIOR_TAIL_TRIPS) / spread
    return Scale(np.append(0, knots), np.append(0, nats), np.array([index]))


def _with_floor(scale: Scale, floor: float) -> Scale:
    """Stretch the strengths until the threshold is at least the floor."""
    return scale._replace(strength=scale.strength * max(floor / scale.threshold, 1))
