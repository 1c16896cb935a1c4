"""How much longer than usual an hour, a turn, a place or a driver takes, from plain sums.

Gradient descent would need many passes to learn these, and would then trust them too far, having
seen each trip's own day. As inputs they are out-of-fold, and mean the same in any city.
"""

from collections.abc import Iterable, Iterator
from typing import NamedTuple, Self

import numpy as np

from waylore._core import ragged
from waylore._core.arrays import Array, Floats, Ints
from waylore.city import City
from waylore.city.routes import Routes
from waylore.engines.trajcogn.compact.inputs import context_keys, mixed
from waylore.tasks.travel_time import TravelTimeQuestions

_PRIORS_S = (3e3, 1e4, 2e4, 200, 200, 3e3, 600, 1e4, 1e4, 1.5e4, 2e4)
"""For each of `delay_keys`, the seconds of driving that weigh as much as no delay."""
HOUR, TURN_ONTO, TURN_OFF, BY_PERIOD = 1, 3, 4, 6
"""Positions among those keys. Only the turn off a segment depends on the route ahead."""
_PRIOR_S_PER_ROW = 100.0
"""A key is stored if it has a row for so many seconds of its prior. Its times must not decide."""
_MOST_LOG_RATIO = 0.4
"""A trip that differs more from its usual time counts as if it differed by this much."""
_DAY_BEGINS_H = 4
"""So that a night belongs to its evening. Taxis also change drivers at about four o'clock."""
_FAST_MPS = 20.0


def occasions(questions: TravelTimeQuestions) -> Ints:
    """[questions, 2]: whole hours since the start of a Monday long ago, and the driver's key."""
    hours = np.nan_to_num(questions.wall_clock_s // 3_600).astype(np.int64) + 72 - _DAY_BEGINS_H
    return np.column_stack([hours, context_keys(questions.driver, questions.clock)[:, 0]])


def hour_keys(hour: Ints) -> list[Ints]:
    """The first two of `delay_keys`, which are the same in any city: day or night, and the hour."""
    is_day = (hour >= 7 - _DAY_BEGINS_H) & (hour < 20 - _DAY_BEGINS_H)
    return [mixed(0, is_day).view(np.int64), mixed(1, hour).view(np.int64)]


def delay_keys(city: City, routes: Routes, occasion: Ints, district: Ints) -> Iterator[Ints]:
    """Each kind's key for every row; 0 for none. `district` is a key for each segment."""
    (day, hour), driver = np.divmod(occasion[:, 0] % 168, 24), occasion[:, 1]
    road, follows = city.network.segment_id[routes.segment], ~routes.part_starts

    def by_row(*parts: Array | int, known: Array | bool = True) -> Ints:
        return np.repeat(mixed(*parts).view(np.int64) * known, routes.counts)

    yield from (np.repeat(keys, routes.counts) for keys in hour_keys(hour))
    yield by_row(2, hour, np.maximum(day, 3))  # Monday to Thursday are alike
    yield mixed(3, road, np.roll(road, 1) * follows).view(np.int64)
    yield mixed(4, road, np.roll(road * follows, -1)).view(np.int64)
    yield by_row(5, (hour + 1) // 2, day >= 5) ^ district[routes.segment]
    yield by_row(6, (hour + 2) // 4, day >= 5) ^ road
    yield (named := by_row(7, driver, known=driver != 0))
    yield named * np.where(city.network.speed_mps[routes.segment] > _FAST_MPS, 3, 5)
    # An id often names a vehicle that several people drive in shifts.
    yield by_row(9, driver, hour // 12, known=driver != 0)
    yield by_row(10, driver, hour // 12, day, known=driver != 0)


class Delays(NamedTuple):
    """The field names are keys in saved models."""

    keys: Ints
    """Sorted."""
    values: Floats  # [folds + 1, keys + 1, 2]
    """The log ratio to the time expected from the kinds before, and the weight of the evidence."""

    @classmethod
    def learn(
        cls,
        keys: Iterable[Ints],
        offsets: Ints,
        fold: Ints,
        seconds: Floats,
        usual_s: Iterable[Floats],
    ) -> Self:
        """`usual_s` gives the rows' times from all trips, and then without each fold."""
        counts, timed, kinds = np.diff(offsets), np.isfinite(seconds), list(map(_numbered, keys))
        tables = []
        for number, usual in enumerate(usual_s):
            used = timed & np.repeat(fold != number, counts)
            actual, expected = np.where(used, seconds, 0.0), usual * used.astype(float)
            ratio = (ragged.sums(actual, offsets) + 1) / (ragged.sums(expected, offsets) + 1)
            limited = np.exp(np.log(ratio).clip(-_MOST_LOG_RATIO, _MOST_LOG_RATIO))
            actual = actual * np.repeat(limited / ratio, counts).astype(float)
            expected *= (actual.sum() + 1) / (expected.sum() + 1)
            found = []
            for (distinct, rows), prior_s in zip(kinds, _PRIORS_S, strict=True):
                total, base = (np.bincount(rows, one, len(distinct)) for one in (actual, expected))
                ratio = np.where(distinct == 0, 1, (total + prior_s) / (base + prior_s))
                found.append(np.column_stack([np.log(ratio), np.log1p(base / prior_s)]))
                expected *= ratio[rows]
            tables.append(np.concatenate(found).astype(np.float16))
        every = np.concatenate([distinct for distinct, _ in kinds])
        is_common = [
            np.bincount(rows) * _PRIOR_S_PER_ROW >= prior_s
            for (_, rows), prior_s in zip(kinds, _PRIORS_S, strict=True)
        ]
        kept = np.flatnonzero(np.concatenate(is_common) & (every != 0))
        kept = kept[np.argsort(every[kept])]
        return cls(every[kept], np.pad(np.array(tables)[:, kept], ((0, 0), (0, 1), (0, 0))))

    def of(self, fold: Ints, keys: Iterable[Ints]) -> tuple[Floats, Floats]:
        """[rows, kinds] each: the log ratio and the evidence; zeros for an unknown key."""
        wanted = np.array(list(keys))
        rows = np.searchsorted(self.keys, wanted)
        if len(self.keys):
            rows[self.keys.take(rows, mode="clip") != wanted] = len(self.keys)
        rows += fold.astype(np.int64) * self.values.shape[1]
        found = self.values.reshape(-1, 2).take(rows.T, axis=0).astype(np.float32)
        return found[..., 0], found[..., 1]


def _numbered(keys: Ints) -> tuple[Ints, Ints]:
    """The distinct keys, and each row's among them. Only the first of each run is sorted."""
    first = np.flatnonzero(np.append(True, keys[1:] != keys[:-1]))
    distinct, rows = np.unique(keys[first], return_inverse=True)
    return distinct, np.repeat(rows.astype(np.int32), np.diff(first, append=len(keys)))
