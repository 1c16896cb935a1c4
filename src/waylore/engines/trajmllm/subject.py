"""What the engine needs to know about a task: how to put a question, and how to read a reply."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any, Generic, Literal, NamedTuple, TypeAlias, TypeVar

import polars as pl
import pydantic

from waylore.engines.trajmllm.case import Case
from waylore.engines.trajmllm.prompt import Prompt

Q = TypeVar("Q")
A = TypeVar("A")

Row: TypeAlias = Mapping[str, Any]
Probability: TypeAlias = Annotated[float, pydantic.Field(ge=0, le=1)]


class Answer(pydantic.BaseModel, allow_inf_nan=False):
    """A valid reply."""

    reasoning: Annotated[str, pydantic.StringConstraints(strip_whitespace=True, min_length=1)]


class Posed(NamedTuple):
    """One question, ready to be shown."""

    case: Case
    schema: type[Answer]
    read: Callable[[Any], Row] = lambda answer: answer.model_dump(by_alias=True)
    """From an instance of the schema to the task's columns."""


class Subject(ABC, Generic[Q, A]):
    """A task, as this engine asks it."""

    layers: Sequence[str]
    """Names in `LAYERS`, the most needed first."""
    prompt: Prompt
    form: Mapping[str, str]
    """The keys of a reply after `reasoning`, and what each holds."""
    columns: Mapping[str, type[pl.DataType]]

    @abstractmethod
    def pose(self, questions: Q, index: int, hint: Row | None) -> Posed:
        """`hint` is another engine's answer, for a subject that can use one."""

    @abstractmethod
    def review(self, answers: A, index: int, row: Row) -> tuple[float, str]:
        """How wrong a valid reply was (0 if right), and the truth in words for the model."""


def one_of(choices: Sequence[str]) -> Any:
    """The type of a field that takes one of these, in any case of letters."""
    spelt = {choice.casefold(): choice for choice in choices}
    respell = pydantic.BeforeValidator(lambda said: spelt.get(str(said).strip().casefold(), said))
    return Annotated[Literal[tuple(choices)], respell]
