"""What a task's TOML file may say."""

import re
import tomllib
from pathlib import Path
from typing import Annotated, Literal, Self

import pydantic

from waylore._io.limits import NESTING, SMALL_FILE, check_size
from waylore.errors import InputError

SHIPPED = {"purpose": Path(__file__).with_name("purpose.toml")}
_TAKEN = (
    *("trip_id", "status", "simulated", "geometry", "reasoning", "failure"),
    *("prompt_tokens", "completion_tokens", "latency_s", "cost_usd"),
)
_PLAINER = {
    "tuple_type": 'it must be a list, such as ["one", "two"]',
    "model_type": "it must be a table with a heading of its own, such as [answer.euros]",
    "extra_forbidden": "there is no such key",
    "missing": "it is missing",
    "string_pattern_mismatch": "a name has up to 40 letters, digits, spaces, - and _",
}
"""Than pydantic's words, which are about Python."""

_DEEP_KEY = re.compile(
    rf"""(?:\.[ \t]*+(?:[\w-]++|"[^"\n]*+"|'[^'\n]*+')[ \t]*+){{{NESTING.most}}}"""
)
"""The parser's memory grows with the square of the parts of a key such as a.b.c."""

_Text = Annotated[str, pydantic.StringConstraints(strip_whitespace=True, min_length=1)]
_Name = Annotated[str, pydantic.StringConstraints(pattern=r"^\w[\w -]{0,39}$")]


class _Table(pydantic.BaseModel, extra="forbid", frozen=True, allow_inf_nan=False):
    """A misspelt key is refused: it might have been meant to hide something."""


class Field(_Table, frozen=True):
    """One column of the answer."""

    type: Literal["choice", "number", "text"]
    choices: tuple[_Text, ...] = ()
    minimum: float | None = None
    maximum: float | None = None
    description: str = ""

    @pydantic.model_validator(mode="after")
    def _check(self) -> Self:
        distinct = len({choice.casefold() for choice in self.choices})
        if (self.type == "choice") != (distinct == len(self.choices) > 1):
            raise ValueError("a choice, and only a choice, takes two or more different `choices`")
        ranged = None not in (self.minimum, self.maximum) and self.bounds[0] < self.bounds[1]
        if (self.type == "number") != ranged:
            raise ValueError("a number, and only a number, takes a `minimum` below a `maximum`")
        return self

    @property
    def bounds(self) -> tuple[float, float]:
        return self.minimum or 0.0, self.maximum or 0.0


class Wording(_Table, frozen=True):
    """The parts of the prompt that the task's author writes."""

    role: _Text = "You are an analyst of GPS tracks."
    task: _Text
    knowledge: str = ""


class Definition(_Table, frozen=True):
    """A whole file."""

    name: _Name
    visible: tuple[Literal["route", "fixes", "times", "departure"], ...]
    layers: tuple[Literal["road", "poi", "signal", "transit"], ...] = ("road", "poi", "signal")
    prompt: Wording
    answer: Annotated[dict[_Name, Field], pydantic.Field(min_length=1)]

    @pydantic.model_validator(mode="after")
    def _check(self) -> Self:
        if "times" in self.visible and "fixes" not in self.visible:
            raise ValueError("`visible` has times, which need fixes too")
        if taken := [name for name in self.answer if name in _TAKEN]:
            raise ValueError(f"the output has a column {taken[0]} already; rename that answer")
        return self


def read_definition(path: Path) -> tuple[Definition, str]:
    """A file's meaning, and its text."""
    try:
        text = check_size(path, SMALL_FILE).read_text(encoding="utf-8-sig")
        if _DEEP_KEY.search(text):
            raise NESTING.error(path)
        return Definition.model_validate(tomllib.loads(text)), text
    except OSError as error:
        raise InputError(f"Cannot read the task {path}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error
    except RecursionError:
        raise NESTING.error(path) from None
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{path} is not valid TOML: {error}.") from error
    except pydantic.ValidationError as error:
        faults = []
        for fault in error.errors()[:3]:
            key, said = ".".join(map(str, fault["loc"])), _PLAINER.get(fault["type"], fault["msg"])
            faults.append(f"{key}: {said}" if key else said)
        listed = "".join(f"\n  {fault.replace('Value error, ', '')}" for fault in faults)
        raise InputError(f"{path} does not define a task:{listed}") from error
