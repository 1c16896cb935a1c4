"""Periods of local time, such as "mon-fri 07:00-09:30", and grouping by hour, day or period."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import polars as pl

from waylore._core.arrays import Bools, Floats, Ints
from waylore.errors import InputError
from waylore.trips import Trips
from waylore.trips.clock import DAY_S

DAY_MINUTES = 1440
_WEEKDAYS = ("monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday")
_DAY_TYPES = {"weekday": "mon-fri", "weekend": "sat-sun"}
USUAL_PERIODS = {
    "am_peak": "7-10",
    "midday": "10-16",
    "pm_peak": "16-19",
    "evening": "19-23",
    "night": "23-7",
}
GROUPINGS = ("hour", "weekday", "day_type", "period")

_THROUGH = r"(?:-|\.\.)"
_DATE, _CLOCK = r"(\d{4}-\d\d(?:-\d\d)?)", r"(\d\d?)(?::([0-5]\d))?"


def local_minutes(trips: Trips, seconds: Floats, trip: Ints) -> Ints:
    """Instants within these trips as minutes since 1970 on each trip's own clock; 0 if unknown."""
    # Looking up a zone is slow, and only a trip across a change of clocks needs it at each instant.
    first, last = (_offsets_min(trips, at(trips.time)) for at in (trips.at_start, trips.at_end))
    changes = np.flatnonzero((trips.timed & (first != last) | (trips.duration_s > DAY_S))[trip])
    offset_min = first[trip]
    offset_min[changes] = _offsets_min(trips, seconds[changes], trip[changes])
    minute = np.floor((seconds + 5e-4) / 60) + offset_min  # tables round times to milliseconds
    return np.where(np.isnan(minute), 0, minute).astype(np.int32)


def _offsets_min(trips: Trips, seconds: Floats, trip: Ints | None = None) -> Floats:
    """How far the local clock is ahead of UTC."""
    local, week = trips.local_time(seconds, trip), 7 * DAY_MINUTES
    ahead = DAY_MINUTES * (local.weekday - 3) + 60 * local.hour - seconds / 60
    return np.asarray(np.rint((ahead + week / 2) % week - week / 2))


def _weekdays(minute: Ints) -> Ints:
    return np.asarray((minute // DAY_MINUTES + 3) % 7)  # 1 January 1970 was a Thursday


class Period(NamedTuple):
    """Ranges, with both ends included. A moment must lie in one of each kind that has any."""

    days: list[tuple[int, int]]
    weekdays: list[tuple[int, int]]
    minutes: list[tuple[int, int]]

    @classmethod
    def parse(
        cls, text: object, keyword: str, named: Mapping[str, str] = USUAL_PERIODS
    ) -> "Period":
        """Read the value of the option `keyword`, in which the `named` hours may stand."""
        period = cls([], [], [])
        words = re.sub(r"\s*(-|\.\.)\s*", r"\1", re.sub("[\u2013\u2014]| to ", "-", str(text)))
        for word in re.findall(r"[^\s,]+", words.lower()) or [""]:
            try:
                hours = named.get(word.replace("-", "_"))
                period._add(hours or _DAY_TYPES.get(word.removesuffix("s"), word))
            except ValueError:
                raise InputError(
                    f"Cannot read {word!r} in `{keyword}=`. Give dates (2024-03-01..2024-03-31), "
                    "days (mon-fri, weekend), times of day (07:00-09:30), or several of these."
                ) from None
        return period

    def _add(self, word: str) -> None:
        if found := re.fullmatch(rf"{_DATE}(?:{_THROUGH}{_DATE})?", word):
            # Each is a day, or a whole month.
            start, final = (np.array(one, "datetime64") for one in found.groups(found[1]))
            first, end = np.array([start, final + 1], "datetime64[D]").astype(int).tolist()
            last = end - 1
            if first > last:
                raise ValueError
            self.days.append((first, last))
        elif found := re.fullmatch(rf"([a-z]{{3,}})(?:{_THROUGH}([a-z]{{3,}}))?", word):
            first, last = (
                [name.startswith(one) for name in _WEEKDAYS].index(True)
                for one in found.groups(found[1])
            )
            self.weekdays.append((first, last))
        elif found := re.fullmatch(rf"{_CLOCK}{_THROUGH}{_CLOCK}", word):
            hour, minute, end_hour, end_minute = map(int, found.groups(0))
            first, end = 60 * hour + minute, 60 * end_hour + end_minute
            if first == end or max(first + 1, end) > DAY_MINUTES:
                raise ValueError
            self.minutes.append((first, (end - 1) % DAY_MINUTES))
        else:
            raise ValueError

    def holds(self, minute: Ints) -> Bools:
        """Which of these `local_minutes` lie in the period."""
        held = np.ones(len(minute), bool)
        clocks = (minute // DAY_MINUTES, _weekdays(minute), minute % DAY_MINUTES)
        for ranges, value in zip(self, clocks, strict=True):
            inside = np.full(len(minute), not ranges)
            for first, last in ranges:
                join = np.logical_and if first <= last else np.logical_or  # as in 23-7 or sat-mon
                inside |= join(value >= first, value <= last)
            held &= inside
        return held


@dataclass(frozen=True)
class Grouping:
    """Numbers each combination of the groups in `by`, for the moments that lie in `when`."""

    by: Sequence[str]
    periods: Mapping[str, Period]
    when: Period | None

    @property
    def count(self) -> int:
        return int(np.prod([len(self._labels(name)) for name in self.by]))

    def groups(self, minute: Ints) -> Ints:
        """The group of each of these `local_minutes`, or -1."""
        group = np.zeros(len(minute), np.int64)
        kept = np.ones(len(minute), bool) if self.when is None else self.when.holds(minute)
        for name in self.by:
            code = self._codes(name, minute)
            group, kept = group * len(self._labels(name)) + code, kept & (code >= 0)
        return np.where(kept, group, -1)

    def columns(self, group: Ints) -> list[pl.Series]:
        """A column of labels for each name in `by`."""
        columns = []
        for name in reversed(self.by):
            group, code = np.divmod(group, len(labels := self._labels(name)))
            columns.append(pl.Series(name, labels).gather(code))
        return columns[::-1]

    def _labels(self, name: str) -> Sequence[int | str]:
        names = {"weekday": [day[:3] for day in _WEEKDAYS], "day_type": list(_DAY_TYPES)}
        return list(range(24)) if name == "hour" else names.get(name, list(self.periods))

    def _codes(self, name: str, minute: Ints) -> Ints:
        if name == "hour":
            return np.asarray(minute % DAY_MINUTES // 60)
        if name == "period":
            held = [period.holds(minute) for period in self.periods.values()]
            return np.select(held, list(range(len(held))), -1)
        return _weekdays(minute) // (5 if name == "day_type" else 1)
