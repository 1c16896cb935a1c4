"""A stretch's text tokens: its time, distance and speed."""

from datetime import datetime
from zoneinfo import ZoneInfo

import numpy as np

from waylore._core.arrays import Floats
from waylore._core.geometry import bearing_rad, distance_m
from waylore.engines.trajmllm.course import Course
from waylore.engines.trajmllm.wording import compass, metres

_WEEKDAYS = ("Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday")
_STILL_MPS = 0.5
_KMH = 3.6


def opening(course: Course, departure: float, timezone: str) -> str:
    """Where a trip starts, and when by the local clock unless that is NaN."""
    place = f"latitude {course.line.lat[0]:.3f}, longitude {course.line.lon[0]:.3f}"
    if np.isnan(departure):
        return f"Starts at {place}."
    clock = datetime.fromtimestamp(departure, ZoneInfo(timezone))
    return (
        f"Starts at {place} on {_WEEKDAYS[clock.weekday()]} {clock:%Y-%m-%d at %H:%M} local time."
    )


def describe_motion(course: Course, *, numbered: bool) -> list[str]:
    """Clauses, the most needed first."""
    line = course.line
    ends = line.lon[:1], line.lat[:1], line.lon[-1:], line.lat[-1:]
    net = f"{metres(distance_m(*ends)[0])} {compass(bearing_rad(*ends)[0])}"
    main = f"{metres(course.length_m)} long, ending {net} of its start"
    if numbered:
        main = f"fixes {course.first}-{course.last}, {main}"
    elif course.has_fixes:
        main = f"{len(course.lon)} fixes, {main}"
    clauses = [main]
    if course.elapsed_s is not None and course.elapsed_s[-1] > course.elapsed_s[0]:
        timing, *clauses = _timing(course, course.elapsed_s)
        clauses.insert(0, f"{main}; {timing}")
    if numbered and len(course.step_m):
        longest = int(course.step_m.argmax())
        step = f"longest step {metres(course.step_m[longest])}, after fix {course.first + longest}"
        clauses.insert(1, step)
    return clauses


def _timing(course: Course, elapsed_s: Floats) -> list[str]:
    step_s, duration_s = np.diff(elapsed_s), elapsed_s[-1] - elapsed_s[0]
    timed = step_s > 0
    step_s, speed_mps = step_s[timed], course.step_m[timed] / step_s[timed]
    # A single bad fix sets the top speed, so the 90th percentile goes beside it.
    low, high, top = _KMH * np.quantile(speed_mps, [0.1, 0.9, 1])
    mean = _KMH * course.length_m / duration_s
    still = step_s[speed_mps < _STILL_MPS].sum() / duration_s
    return [
        f"from {elapsed_s[0]:.0f} s to {elapsed_s[-1]:.0f} s, mean {mean:.0f} km/h",
        f"mostly {low:.0f}-{high:.0f}, top {top:.0f} km/h",
        f"still {still:.0%} of the time",
    ]
