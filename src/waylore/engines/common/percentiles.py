"""Calibrated 10th and 90th percentiles around a travel time."""

from typing import NamedTuple

import numpy as np
import polars as pl

from waylore._core.arrays import Floats


class Percentiles(NamedTuple):
    """Where they lie, as multiples of each trip's own spread in log time."""

    low: float
    high: float

    @classmethod
    def calibrate(cls, seconds: Floats, spread: Floats, actual_s: Floats) -> "Percentiles":
        """From trips that were not trained on. Weibull's positions are unbiased even for few."""
        low, high = np.quantile(np.log(actual_s / seconds) / spread, [0.1, 0.9], method="weibull")
        return cls(min(float(low), 0.0), max(float(high), 0.0))

    def frame(self, seconds: Floats, spread: Floats) -> pl.DataFrame:
        low, high = seconds * np.exp(self.low * spread), seconds * np.exp(self.high * spread)
        return pl.DataFrame({"seconds": seconds, "seconds_p10": low, "seconds_p90": high})
