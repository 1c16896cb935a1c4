"""Checks a device's headings and speeds against its own track, and finds the unit of its speeds."""

import numpy as np
import polars as pl

from waylore._core import ragged
from waylore._core.arrays import Bools, Floats, Ints
from waylore._core.geometry import bearing_rad, distance_m
from waylore._io import spill
from waylore.trips.cleaning.timestamps import steps
from waylore.trips.encoding import distinct
from waylore.trips.read_log import ReadLog
from waylore.trips.readers.measures import SENSOR_ROLES, SPEED_UNITS
from waylore.trips.rows import BATCH_ROWS, TOP_M_S, FixColumns

_WINDOW_S = 10
"""Dense fixes are compared over about this long, so that GPS error adds little to the distance."""
_LONGEST_WINDOW_S = 150
_SLOWEST_M_S = 1
_FEWEST_WINDOWS = 3
_FEWEST_TO_REFUTE = 10
"""It takes more windows to overrule what a column's name states than to choose among units."""
_LEAST_AGREEMENT = 0.3
"""The mean cosine between heading and direction of travel. Unrelated headings give zero."""
_UNITS = np.array(list(SPEED_UNITS.values()))
_SUBJECTS = dict(zip(SENSOR_ROLES, ("headings", "speeds", "accuracies"), strict=True))


def check_sensors(fixes: FixColumns, offsets: Ints, attrs: pl.DataFrame, report: ReadLog) -> None:
    """Convert speeds to m/s, and clear a vehicle's values where its fixes contradict them."""
    if fixes.values.keys() & {"speed_mps", "heading_deg"}:
        device, devices = distinct(attrs.select("file", "vehicle", "driver"))
        windows = _Windows(fixes, offsets, device, len(devices))
        if "heading_deg" in fixes.values:
            _scale(fixes, "heading_deg", _heading_factors(windows, report)[device], 360)
        if "speed_mps" in fixes.values:
            stated = np.full(len(devices), np.nan)
            stated[device] = attrs["speed_unit"].to_numpy()
            file, _ = distinct(devices.select("file"))
            units = _speed_factors(windows, stated, file, report)
            _scale(fixes, "speed_mps", units[device], TOP_M_S)
    for role in SENSOR_ROLES:
        if role in fixes.values and all(np.isnan(p.values[role]).all() for p in fixes.parts()):
            del fixes.values[role]
            report.note(_SUBJECTS[role], "left out, since no value is usable")


def _scale(fixes: FixColumns, role: str, by_code: Floats, most: float) -> None:
    for part in fixes.parts():
        values = part.values[role]
        values *= by_code[part.code]
        values[values > most] = np.nan


class _Windows:
    """Sums for each device over the short stretches of its trips in which it moves."""

    def __init__(self, fixes: FixColumns, offsets: Ints, device: Ints, count: int) -> None:
        self.speed = np.zeros((7, count))
        """Sums of 1, seconds, d, r, d², dr and r²: d is the straight distance, r the reported."""
        self.heading = np.zeros((3, count))
        """Sums of 1, c and c²: c is the cosine between heading and direction of travel."""
        self.greatest = {role: np.full(count, np.nan) for role in ("heading_deg", "speed_mps")}
        """Each device's greatest value, moving or not; NaN if it has none."""
        for first, last in spill.releasing(ragged.batches(offsets, BATCH_ROWS)):
            part = fixes[offsets[first] : offsets[last]]
            if len(part):
                self._add(part, offsets[first : last + 1] - offsets[first], device[part.code])

    def _add(self, fixes: FixColumns, offsets: Ints, device: Ints) -> None:
        for role in self.greatest.keys() & fixes.values.keys():
            np.fmax.at(self.greatest[role], device, fixes.values[role])
        marks = np.flatnonzero(steps(np.floor(fixes.time / _WINDOW_S), offsets) != 0)
        start, end, step_s = marks[:-1], marks[1:], steps(fixes.time, offsets)
        span_s = fixes.time[end] - fixes.time[start]
        ends = fixes.lon[start], fixes.lat[start], fixes.lon[end], fixes.lat[end]
        straight_m, owner = distance_m(*ends), device[start]
        moving = (step_s[end] > 0) & (span_s <= _LONGEST_WINDOW_S) & (device[end] == owner)
        moving &= (straight_m > _SLOWEST_M_S * span_s) & (straight_m < TOP_M_S * span_s)
        if (speed := fixes.values.get("speed_mps")) is not None:
            covered = np.append((speed[:-1] + speed[1:]) / 2 * step_s[1:], 0)
            reported = np.add.reduceat(covered, marks)[:-1]
            # A parked receiver drifts while it rightly reports zero.
            used = moving & (reported > 0)
            d, r = straight_m[used], reported[used]
            _accumulate(self.speed, owner[used], span_s[used], d, r, d * d, d * r, r * r)
        if (heading := fixes.values.get("heading_deg")) is not None:
            cosine = np.cos(np.radians(heading[start]) - bearing_rad(*ends))
            used = moving & ~np.isnan(cosine)
            _accumulate(self.heading, owner[used], cosine[used], cosine[used] ** 2)


def _accumulate(sums: Floats, owner: Ints, *terms: Floats) -> None:
    for row, weights in zip(sums, (None, *terms), strict=True):
        row += np.bincount(owner, weights, len(row))


def _heading_factors(windows: _Windows, report: ReadLog) -> Floats:
    """One for each device whose headings are kept, and NaN for the others."""
    count, total, squares = windows.heading
    mean = total / count.clip(1)
    error = np.sqrt((squares / count.clip(1) - mean**2).clip(0) / count.clip(1))
    wrong = (count >= _FEWEST_TO_REFUTE) & (mean + 2 * error < _LEAST_AGREEMENT)
    # Zero throughout is a placeholder, unless the vehicle does go due north.
    wrong |= (windows.greatest["heading_deg"] == 0) & (mean < 0.95)
    report.tally("headings", "vehicles or files left out as at odds with their fixes", wrong.sum())
    return np.where(wrong, np.nan, 1.0)


def _speed_factors(windows: _Windows, stated: Floats, file: Ints, report: ReadLog) -> Floats:
    """The size of each device's unit in m/s; NaN if its speeds are to be left out."""
    sums, greatest = windows.speed, windows.greatest["speed_mps"]
    fits = _fitting_units(sums)
    own = _sole(fits)
    # A vehicle that shows too little takes its file's unit, unless the file mixes units.
    pooled = _sole(_fitting_units(np.stack([np.bincount(file, row) for row in sums])))[file]
    dissent = np.bincount(file, (own >= 0) & (own != pooled)) > np.bincount(file, own >= 0) / 10
    follows = (pooled >= 0) & ~dissent[file] & fits[np.arange(len(own)), pooled]
    chosen = np.where(follows, pooled, own)
    has_unit, is_live = ~np.isnan(stated), greatest > 0
    low, high = _ratio_range(sums)
    refuted = (sums[0] >= _FEWEST_TO_REFUTE) & ((low * stated > 1.6) | (high * stated < 0.6))
    wrong = (greatest == 0) | np.where(has_unit, refuted, ~fits.any(axis=1))
    inferred = is_live & ~has_unit & ~wrong
    for number, name in enumerate(SPEED_UNITS):
        what = f"vehicles or files in {name}, judging by their fixes"
        report.tally("speeds", what, (inferred & (chosen == number)).sum())
    report.tally("speeds", "vehicles or files left out as at odds with their fixes", wrong.sum())
    unclear = "vehicles or files left out for want of a unit in the name, such as speed_kmh"
    report.tally("speeds", unclear, (inferred & (chosen < 0)).sum())
    return np.where(wrong, np.nan, np.where(has_unit, stated, np.append(_UNITS, np.nan)[chosen]))


def _ratio_range(sums: Floats) -> tuple[Floats, Floats]:
    """The reported distance over the straight one, less and plus three standard errors."""
    _, _, d, r, dd, dr, rr = sums
    ratio = r / d.clip(1)
    error = np.sqrt((rr - 2 * ratio * dr + ratio**2 * dd).clip(0)) / d.clip(1)
    return ratio - 3 * error, ratio + 3 * error


def _fitting_units(sums: Floats) -> Bools:
    """[devices, units]: whether the fixes allow the unit. Too few windows allow any."""
    low, high = _ratio_range(sums)
    # GPS error lengthens the straight line a little; bends shorten it, the more the sparser it is.
    most = 1.03 + 0.004 * (sums[1] / sums[0].clip(1)).clip(max=90)
    fits = (np.outer(high, _UNITS) >= 0.94) & (np.outer(low, _UNITS) <= most[:, None])
    return np.asarray(fits | (sums[0] < _FEWEST_WINDOWS)[:, None])


def _sole(fits: Bools) -> Ints:
    """The one unit that fits each device, or -1."""
    return np.where(fits.sum(axis=1) == 1, fits.argmax(axis=1), -1)
