"""Whatever a Python caller passes for trips, a map or a budget."""

import math
import re
from collections.abc import Sequence
from numbers import Integral, Real
from typing import TypedDict

from waylore.city import City, Profile, check_overlap, read_city
from waylore.engines import Effort
from waylore.errors import InputError
from waylore.matching import MatchedTrips
from waylore.matching.datum_check import check_datum
from waylore.storage import PathLike
from waylore.tasks import Dataset
from waylore.trips import Trips, read_trips

_UNITS_S = {"h": 3600, "m": 60, "min": 60, "s": 1}


def as_trips(trips: object, *, cut: bool = True) -> Trips | MatchedTrips:
    """Trips as they are, or read from a file or frame."""
    return trips if isinstance(trips, Trips | MatchedTrips) else read_trips(trips, cut=cut)


def as_dataset(
    trips: object,
    city: City | PathLike | None,
    jobs: int | None = None,
    *,
    profile: Profile = "car",
    also_around: Sequence[Trips | MatchedTrips] = (),
) -> Dataset:
    """Read what needs reading, and check that the trips belong on the map."""
    if jobs is not None and (not isinstance(jobs, Integral) or jobs < 1):
        raise InputError(f"--jobs must be 1 or more, not {jobs!r}.")
    given = as_trips(trips)
    if isinstance(given, MatchedTrips) and (city is None or city is given.city):
        return Dataset(given, jobs=jobs)
    if city is not None and not isinstance(city, City):
        around = Trips.join([_raw(part) for part in (given, *also_around)])
        city = read_city(city, around=around, profile=profile)
    if city is not None:
        check_overlap(_raw(given), city)
        check_datum(_raw(given), city)
    return Dataset(_raw(given), city, jobs)


def _raw(trips: Trips | MatchedTrips) -> Trips:
    return trips.trips if isinstance(trips, MatchedTrips) else trips


class Training(TypedDict, total=False):
    """The options that `as_effort` takes."""

    budget: str | float
    steps: int | None
    pretraining_steps: int | None
    backbone: PathLike | None
    preset: str
    without: str | Sequence[str] | None


def as_effort(
    budget: str | float = "5m",
    steps: int | None = None,
    pretraining_steps: int | None = None,
    backbone: PathLike | None = None,
    preset: str = "fast",
    without: str | Sequence[str] | None = None,
) -> Effort:
    """Check how to train. The budget is in seconds, or text such as "90s", "15m" or "1h30m"."""
    for flag, count, least in (("steps", steps, 1), ("pretraining-steps", pretraining_steps, 0)):
        if count is not None and (not isinstance(count, Integral) or count < least):
            raise InputError(f"--{flag} must be {least} or more, not {count!r}.")
    if isinstance(budget, str):
        term = r"(\d+(?:\.\d+)?)\s*(h|min|m|s)\s*"
        if not re.fullmatch(f"(?:{term})+", text := budget.strip().lower()):
            raise InputError(
                f"--budget takes a time with its unit, such as 90s, 15m or 1h, not {budget!r}."
            )
        budget = sum(float(number) * _UNITS_S[unit] for number, unit in re.findall(term, text))
    if not isinstance(budget, Real) or not 0 <= float(budget) < math.inf:
        raise InputError(f"The budget must be zero seconds or more, not {budget}.")
    parts = tuple(sorted({without} if isinstance(without, str) else set(without or ())))
    name = None if backbone is None else str(backbone)
    return Effort(float(budget), steps, name, preset, parts, pretraining_steps)
