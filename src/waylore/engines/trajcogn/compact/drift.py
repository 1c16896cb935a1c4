"""How traffic has changed between the training trips and the later validation trips."""

from typing import NamedTuple, Self

import numpy as np

from waylore._core.arrays import Floats
from waylore.trips.clock import DAY_S

_DAILY_LEVEL, _DAILY_SLOPE = 0.02, 0.05
"""How much each differs between ordinary days."""
_MOST_LOG_ERROR = 0.4
_LEAST_VARIANCE = 0.01
_FEWEST_TRIPS = 10


class Drift(NamedTuple):
    """A change in log time. The slope is there because a holiday clears the roads and hours that
    are congested, and leaves the others as they were."""

    level: float = 0.0
    slope: float = 0.0
    usual_congestion: float = 0.0

    @classmethod
    def fit(cls, log_error: Floats, congestion: Floats, departure: Floats) -> Self:
        """Only as far as it exceeds the noise of so few trips and days, which would not last."""
        if len(log_error) < _FEWEST_TRIPS:
            return cls()
        shares = np.unique(departure // DAY_S, return_counts=True)[1] / len(departure)
        level, excess = float(np.median(log_error)), congestion - congestion.mean()
        rest = (log_error - level).clip(-_MOST_LOG_ERROR, _MOST_LOG_ERROR)
        variance = max(excess.var(), _LEAST_VARIANCE)
        slope, noise = np.mean(rest * excess) / variance, rest.var() / len(rest)
        return cls(
            _shrunk(level, np.pi / 2 * noise + _DAILY_LEVEL**2 * (shares @ shares)),
            _shrunk(slope, noise / variance + _DAILY_SLOPE**2 * (shares @ shares)),
            float(congestion.mean()),
        )

    def factor(self, congestion: Floats) -> Floats:
        return np.asarray(np.exp(self.level + self.slope * (congestion - self.usual_congestion)))


def _shrunk(value: float, variance: float) -> float:
    """The positive-part James-Stein estimate."""
    return float(value * (1 - variance / max(value**2, variance)))
