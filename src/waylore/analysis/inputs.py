"""Whatever a Python caller passes for trips, a map or a budget."""

import math
import re
from collections.abc import Mapping, Sequence
from numbers import Integral, Real
from typing import Any, TypedDict, cast

import numpy as np
import polars as pl

from waylore.city import City, Profile, check_overlap, read_city
from waylore.engines import ASKING_ENGINE, Effort
from waylore.errors import InputError
from waylore.geometry import METRES_PER_DEGREE
from waylore.matching import MatchedTrips
from waylore.matching.datum_check import check_datum
from waylore.storage import PathLike
from waylore.tasks import Dataset
from waylore.trips import Trips, read_trips

_BEYOND_M = 2_000.0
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
    pictured: bool = False,
) -> Dataset:
    """Read what needs reading, and check that the trips belong on the map."""
    if jobs is not None and (not isinstance(jobs, Integral) or jobs < 1):
        raise InputError(f"--jobs must be 1 or more, not {jobs!r}.")
    given = as_trips(trips)
    if isinstance(given, MatchedTrips) and (city is None or city is given.city):
        return Dataset(given, jobs=jobs)
    if city is not None and not isinstance(city, City):
        around = Trips.join([_raw(part) for part in (given, *also_around)])
        city = read_city(
            city, around=with_surroundings(around) if pictured else around, profile=profile
        )
    if city is not None:
        check_overlap(_raw(given), city)
        check_datum(_raw(given), city)
    return Dataset(_raw(given), city, jobs)


def with_surroundings(trips: Trips) -> Trips:
    """What to read a map around, for it to fill every picture of these trips.

    A map that ended inside a picture would tell of other trips, or of a trip's hidden end. So each
    trip gains a planned route across the square that its pictures lie in, and a map is read far
    enough to each side of a planned route to hold that square.
    """
    starts = trips.offsets[:-1][trips.fix_counts > 0]
    if not len(starts):
        return trips
    low, high = (
        np.column_stack([pick.reduceat(axis, starts) for axis in (trips.lon, trips.lat)])
        for pick in (np.minimum, np.maximum)
    )
    middle = (low + high) / 2
    degree_m = METRES_PER_DEGREE * np.cos(np.radians(middle[:, 1:].clip(-85, 85))) ** [1, 0]
    half = (((high - low) * degree_m).max(axis=1, keepdims=True) * 0.7 + _BEYOND_M) / degree_m
    corners = np.stack([middle - half, middle + half], axis=1).reshape(-1, 2)
    lon, lat = corners.clip([-180, -90], [180, 90]).T
    table, unknown = pl.DataFrame({"trip_id": starts}), np.full(len(lon), np.nan)
    diagonals = Trips(table, 2 * np.arange(len(starts) + 1), lon, lat, unknown, unknown[::2])
    return Trips.join([trips, diagonals])


def listed(value: object) -> list[Any]:
    """An option that may be given once or several times."""
    if value is None:
        return []
    return list(value) if isinstance(value, list | tuple | set) else [value]


def _raw(trips: Trips | MatchedTrips) -> Trips:
    return trips.trips if isinstance(trips, MatchedTrips) else trips


class Training(TypedDict, total=False):
    """The options that `as_effort` takes."""

    budget: str | float
    steps: int | None
    pretraining_steps: int | None
    backbone: PathLike | None
    road_model: PathLike | None
    preset: str
    without: str | Sequence[str] | None


class Asking(TypedDict, total=False):
    """The options of trajmllm, named as their flags are."""

    llm: str | Sequence[str]
    base_url: str
    max_cost: float
    input_price: float
    output_price: float
    concurrency: int
    timeout_s: float
    max_tokens: int
    corpus: PathLike
    import_replies: PathLike | Sequence[PathLike]
    theta: float
    max_pictures: int
    without: str | Sequence[str] | None
    local_knowledge: PathLike
    ground: object
    """A model, its folder, or the name classic."""
    cascade: float


class Refining(Asking, total=False):
    """Those, and how far to refine the prompt."""

    rounds: int
    examples: int


class Options(Training, Refining, total=False):
    """For every engine."""


def split_options(
    options: Mapping[str, Any], engines: Sequence[str], *, learning: bool = True
) -> tuple[Effort, Refining]:
    """The options for engines that learn, and those for trajmllm, which are refused without it."""
    known = (Options if learning else Asking).__annotations__
    if unknown := [name for name in options if name not in known]:
        raise TypeError(f"There is no option {unknown[0]!r}. Choose from {', '.join(known)}.")
    given = {name: value for name, value in options.items() if value is not None}
    training = {
        name: options[name] for name in options if learning and name in Training.__annotations__
    }
    asking = {name: given[name] for name in given if name in Refining.__annotations__}
    if ASKING_ENGINE not in engines and (stray := sorted(asking.keys() - training.keys())):
        raise InputError(f"--{stray[0].replace('_', '-')} is for the trajmllm engine only.")
    return as_effort(**training), cast(Refining, asking)


def as_effort(
    budget: str | float = "5m",
    steps: int | None = None,
    pretraining_steps: int | None = None,
    backbone: PathLike | None = None,
    road_model: PathLike | None = None,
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
    parts = tuple(sorted(set(listed(without))))
    name, roads = (None if path is None else str(path) for path in (backbone, road_model))
    return Effort(float(budget), steps, name, preset, parts, pretraining_steps, roads)
