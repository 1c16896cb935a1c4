"""A task that a user defines in a TOML file, with true answers from a table of labels."""

import csv
import io
import re
import tomllib
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Literal, Self

import numpy as np
import polars as pl
import pydantic

from waylore._core.arrays import Floats
from waylore._io.files import PathLike, as_path
from waylore._io.limits import COLUMNS, NESTING, SMALL_FILE, check_size
from waylore.city import City
from waylore.city.routes import Routes
from waylore.errors import InputError
from waylore.matching import MatchedTrips
from waylore.tasks.base import (
    Exclusions,
    Protocol,
    QuestionSet,
    Task,
    TaskOptions,
    TrainingData,
    statuses,
)
from waylore.tasks.dataset import Dataset
from waylore.tasks.tracks import undated_matches
from waylore.trips.readers.columns import read_ids
from waylore.trips.readers.parquet import open_parquet

SHIPPED = {"purpose": Path(__file__).with_name("purpose.toml")}
_RESERVED_COLUMNS = (
    *("trip_id", "status", "simulated", "geometry", "reasoning", "failure"),
    *("prompt_tokens", "completion_tokens", "latency_s", "cost_usd"),
)
_PLAIN_MESSAGES = {
    "tuple_type": 'it must be a list, such as ["one", "two"]',
    "model_type": "it must be a table with a heading of its own, such as [answer.euros]",
    "extra_forbidden": "there is no such key",
    "missing": "it is missing",
    "string_pattern_mismatch": "a name has up to 40 letters, digits, spaces, - and _",
}
"""In place of pydantic's messages, which speak of Python types."""

_DEEP_KEY = re.compile(
    rf"""(?:\.[ \t]*+(?:[\w-]++|"[^"\n]*+"|'[^'\n]*+')[ \t]*+){{{NESTING.most}}}"""
)
"""The parser's memory grows with the square of the parts of a key such as a.b.c."""

_Text = Annotated[str, pydantic.StringConstraints(strip_whitespace=True, min_length=1)]
_Name = Annotated[str, pydantic.StringConstraints(pattern=r"^\w[\w -]{0,39}$")]


class _TomlTable(pydantic.BaseModel, extra="forbid", frozen=True, allow_inf_nan=False):
    """A misspelt key is refused: it might have been meant to hide something."""


class AnswerField(_TomlTable, frozen=True):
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


class _PromptTable(_TomlTable, frozen=True):
    """The parts of the prompt that the task's author writes."""

    role: _Text = "You are an analyst of GPS tracks."
    task: _Text
    knowledge: str = ""


class TaskDefinition(_TomlTable, frozen=True):
    """The content of a task's file."""

    name: _Name
    visible: tuple[Literal["route", "fixes", "times", "departure"], ...]
    layers: tuple[Literal["road", "poi", "signal", "transit"], ...] = ("road", "poi", "signal")
    prompt: _PromptTable
    answer: Annotated[dict[_Name, AnswerField], pydantic.Field(min_length=1)]

    @pydantic.model_validator(mode="after")
    def _check(self) -> Self:
        if "times" in self.visible and "fixes" not in self.visible:
            raise ValueError("`visible` has times, which need fixes too")
        if taken := [name for name in self.answer if name in _RESERVED_COLUMNS]:
            raise ValueError(f"the output has a column {taken[0]} already; rename that answer")
        return self


def _read_definition(path: Path) -> tuple[TaskDefinition, str]:
    """The parsed file, and its text."""
    try:
        text = check_size(path, SMALL_FILE).read_text(encoding="utf-8-sig")
        if _DEEP_KEY.search(text):
            raise NESTING.error(path)
        return TaskDefinition.model_validate(tomllib.loads(text)), text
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
            key, message = (
                ".".join(map(str, fault["loc"])),
                _PLAIN_MESSAGES.get(fault["type"], fault["msg"]),
            )
            faults.append(f"{key}: {message}" if key else message)
        listed = "".join(f"\n  {fault.replace('Value error, ', '')}" for fault in faults)
        raise InputError(f"{path} does not define a task:{listed}") from error


def read_labels(source: PathLike | pl.DataFrame, name: str, field: AnswerField) -> pl.DataFrame:
    """`trip_id` as text, and `label`, for each trip that has one."""
    table = source if isinstance(source, pl.DataFrame) else _read_table(source)
    where = "the labels" if isinstance(source, pl.DataFrame) else str(source)
    columns = {column.strip().casefold(): column for column in table.columns}
    if not {"trip_id", name.casefold()} <= set(columns):
        raise InputError(
            f"The columns of {where} must include trip_id and {name}; "
            f"they are {', '.join(table.columns)}."
        )
    trip_id, given = (
        read_ids(table[columns[column]].cast(pl.String), where)
        for column in ("trip_id", name.casefold())
    )
    labels = pl.DataFrame({"trip_id": trip_id, "given": given}).drop_nulls()
    labels = labels.with_columns(label=_parse_labels(labels["given"], field))
    if len(unknown := labels.filter(pl.col("label").is_null())):
        wanted = ", ".join(field.choices) or "a number from {:g} to {:g}".format(*field.bounds)
        raise InputError(f"{name} is {unknown['given'][0]!r} in {where}; it must be {wanted}.")
    labels = labels.drop("given").unique(maintain_order=True)
    if len(twice := labels.filter(pl.col("trip_id").is_duplicated())):
        raise InputError(f"Trip {twice['trip_id'][0]} has two different labels in {where}.")
    return labels


def _parse_labels(given: pl.Series, field: AnswerField) -> pl.Series:
    if field.type == "number":
        # A comma before three digits may separate thousands, so is not read as a decimal comma.
        numbers = given.str.replace(r",(\d{1,2}|\d{4,})$", ".$1").cast(pl.Float64, strict=False)
        return numbers.set(~numbers.is_between(*field.bounds).fill_null(False), None)
    if field.type == "text":
        raise InputError("Free text cannot be scored: put a choice or a number first in [answer].")
    choices = {choice.casefold(): choice for choice in field.choices}
    return pl.Series([choices.get(label.casefold()) for label in given], dtype=pl.String)


def _read_table(source: PathLike) -> pl.DataFrame:
    path = as_path(source, "labels")
    try:
        if path.suffix.lower() == ".parquet":
            return open_parquet(path, reached=lambda _: None).whole()
        text = check_size(path).read_text(encoding="utf-8-sig").lstrip()
        separator = max(",;\t", key=text.partition("\n")[0].count)
        rows = csv.DictReader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
        COLUMNS.check(len(rows.fieldnames or ()), source)
        return pl.DataFrame(list(rows), dict.fromkeys(rows.fieldnames or (), pl.String))
    except UnicodeDecodeError as error:
        raise InputError(f"{source} is not UTF-8 text. Save it as 'CSV UTF-8'.") from error
    except (OSError, csv.Error, pl.exceptions.PolarsError) as error:
        raise InputError(f"Cannot read the labels {source}: {error}.") from error


@dataclass(frozen=True, eq=False)
class OwnQuestions:
    """What the task's file makes visible, and nothing else."""

    city: City
    routes: Routes
    tracks: MatchedTrips | None
    """With times counted from each trip's start, or with none."""
    departure: Floats
    zones: list[str]

    def __len__(self) -> int:
        return len(self.routes)


class OwnTask(Task[OwnQuestions, pl.Series]):
    """Predictions have a column for each field of the answer. The first is scored."""

    def __init__(self, path: Path, labels: PathLike | pl.DataFrame | None = None) -> None:
        self.definition, self.source = _read_definition(path)
        self.name = self.definition.name
        self.scored, self.field = next(iter(self.definition.answer.items()))
        self.columns = (self.scored,)
        self.higher_is_better = self.field.type != "number"
        self.headline = "accuracy_pct" if self.higher_is_better else "mae"
        self._labels = None if labels is None else read_labels(labels, self.scored, self.field)

    @property
    def kind(self) -> str:
        return "toml"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, OwnTask) and other.definition == self.definition

    def __hash__(self) -> int:
        return hash(self.name)

    def label_columns(self, data: Dataset) -> list[pl.Series]:
        return [self._labels_of(data)]

    def exclusions(self, data: Dataset) -> Exclusions:
        return {"no label": self._labels_of(data).is_null().to_numpy(), **self._unanswerable(data)}

    def _unanswerable(self, data: Dataset) -> Exclusions:
        exclusions = {"fewer than two fixes": data.trips.fix_counts < 2}
        if "fixes" not in self.definition.visible:
            exclusions["not wholly matched"] = ~data.matched.whole
        return exclusions

    def _labels_of(self, data: Dataset) -> pl.Series:
        if self._labels is None:
            raise InputError(
                f"To fit or score {self.name}, pass `labels=`: a table with the columns "
                f"trip_id and {self.scored}."
            )
        ids = data.trips.ids.cast(pl.String).to_frame()
        return ids.join(self._labels, "trip_id", "left", maintain_order="left")["label"]

    def _questions(self, data: Dataset) -> OwnQuestions:
        visible, trips, matched = self.definition.visible, data.trips, data.matched
        tracks = undated_matches(matched) if "fixes" in visible else None
        if tracks is not None and "times" not in visible:
            untimed = replace(tracks.trips, time=trips.time * np.nan)
            unknown = tracks.enter * np.nan
            tracks = replace(tracks, trips=untimed, enter=unknown, exit=unknown)
        departure = trips.departure if "departure" in visible else trips.departure * np.nan
        zones = [trips.zone_of(trip) for trip in range(len(trips))]
        return OwnQuestions(data.city, matched.routes, tracks, departure, zones)

    def ask(self, data: Dataset, options: TaskOptions) -> QuestionSet[OwnQuestions]:
        table, rows = statuses(data, self._unanswerable(data))
        return QuestionSet(table, self._questions(data.take(rows)))

    def protocol(
        self, data: Dataset, seed: int, name: str | None = None
    ) -> Protocol[OwnQuestions, pl.Series]:
        return Protocol("", self._questions(data), self._labels_of(data), np.arange(len(data)))

    def errors(
        self, protocol: Protocol[OwnQuestions, pl.Series], predictions: pl.DataFrame
    ) -> pl.DataFrame:
        """A missing choice is wrong. A missing number has the largest error in its range."""
        given, actual = predictions[self.scored], protocol.answers
        if self.higher_is_better:
            return pl.DataFrame({"actual": actual, "correct": given.eq_missing(actual)})
        low, high = self.field.bounds
        worst = pl.Series(np.maximum(actual.to_numpy() - low, high - actual.to_numpy()))
        error = (given - actual).abs().zip_with(given.is_not_null(), worst)
        return pl.DataFrame({"actual": actual, "error": error})

    def metrics(self, errors: pl.DataFrame) -> dict[str, float]:
        values = (
            errors["correct"].cast(pl.Float64) * 100 if self.higher_is_better else errors["error"]
        )
        return {self.headline: float(values.to_numpy().mean())}

    def baselines(
        self, training: TrainingData[OwnQuestions, pl.Series]
    ) -> dict[str, Callable[[OwnQuestions], pl.DataFrame]]:
        known = self._labels_of(training.train)
        name, usual = (
            ("commonest answer", known.mode().min())
            if self.higher_is_better
            else ("median answer", known.median())
        )
        return {name: lambda asked: pl.DataFrame({self.scored: [usual] * len(asked)})}
