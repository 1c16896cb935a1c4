"""The options that a Python caller passes for the engines."""

import math
import re
from collections.abc import Mapping, Sequence
from numbers import Integral, Real
from typing import Any, TypedDict, cast

from waylore._io.files import PathLike
from waylore.engines import ASKING_ENGINE
from waylore.engines.trajcogn.config import PARTS, TrajCognConfig
from waylore.errors import InputError

_UNITS_S = {"h": 3600, "m": 60, "min": 60, "s": 1}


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
) -> tuple[TrajCognConfig, Refining]:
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
) -> TrajCognConfig:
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
    return TrajCognConfig(
        float(budget),
        steps,
        pretraining_steps,
        preset,
        tuple(p for p in parts if p in PARTS),
        roads,
        name,
    )


def listed(value: object) -> list[Any]:
    """An option that may be given once or several times."""
    if value is None:
        return []
    return list(value) if isinstance(value, list | tuple | set) else [value]
