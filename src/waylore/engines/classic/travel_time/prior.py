"""Travel time with no history, from speed limits and rules of thumb."""

import numpy as np
import polars as pl

from waylore._core import ragged
from waylore.city.routes import signals_passed, turns_rad
from waylore.engines.common.percentiles import Percentiles
from waylore.tasks.travel_time import Questions
from waylore.trips.clock import local_time

_CRUISING_SHARE = {"car": 0.8, "bike": 1.0, "foot": 1.0}
_SIGNAL_S = 12.0  # red half the time, for about half of a 50-second phase
_RIGHT_ANGLE_S = 4.0
_RUSH_DELAY = 0.25
_WIDE = Percentiles(-0.3, 0.45)


class PriorTimes:
    """Times whose percentiles are a guess at the usual spread, not a calibration."""

    def predict(self, questions: Questions) -> pl.DataFrame:
        city, routes = questions.city, questions.routes
        speed_mps = city.network.speed_mps[routes.segment] * _CRUISING_SHARE[city.profile]
        row_s = routes.metres / speed_mps + _SIGNAL_S * signals_passed(city, routes)
        if city.profile != "car":
            return _WIDE.frame(ragged.sums(row_s, routes.offsets), np.ones(len(routes)))
        row_s += _RIGHT_ANGLE_S * np.abs(turns_rad(city, routes)) / (np.pi / 2)
        hour, weekday = local_time(questions.departure, questions.timezone)
        rush = np.exp(-((hour - 8.5) ** 2) / 2) + np.exp(-((hour - 17.5) ** 2) / 3)
        seconds = ragged.sums(row_s, routes.offsets) * (1 + _RUSH_DELAY * rush * (weekday < 5))
        return _WIDE.frame(seconds, np.ones(len(routes)))
