"""A task from a user's TOML file."""

import json
from typing import Annotated, Any

import polars as pl
import pydantic

from waylore.engines.trajmllm.case import Case
from waylore.engines.trajmllm.course import Course
from waylore.engines.trajmllm.motion import opening
from waylore.engines.trajmllm.prompt import Prompt
from waylore.engines.trajmllm.subject import Answer, Posed, Row, Subject, one_of
from waylore.tasks.own import Definition, Field, Questions


class Own(Subject[Questions, pl.Series]):
    """Layers, prompt and answer are as the file says."""

    def __init__(self, definition: Definition) -> None:
        fields = definition.answer
        self.layers = tuple(dict.fromkeys(definition.layers))
        self.prompt = Prompt(**definition.prompt.model_dump())
        self.form = {name: _wanted(field) for name, field in fields.items()}
        self.columns = {
            name: pl.Float64 if field.type == "number" else pl.String
            for name, field in fields.items()
        }
        # By alias, since a user's name, such as `copy`, may be one that pydantic has for itself.
        types: dict[str, Any] = {
            f"field_{number}": Annotated[_type(field), pydantic.Field(alias=name)]
            for number, (name, field) in enumerate(fields.items())
        }
        self._schema = pydantic.create_model("Reply", __base__=Answer, **types)

    def pose(self, questions: Questions, index: int, hint: Row | None) -> Posed:
        if questions.tracks is None:
            course = Course.of_route(questions.city, questions.routes, index)
        else:
            course = Course.of_match(questions.tracks, index, on_route=True)
        start = opening(course, questions.departure[index], questions.timezone)
        return Posed(Case(course, start, "Answer for this trip."), self._schema)

    def review(self, answers: pl.Series, index: int, row: Row) -> tuple[float, str]:
        name, actual = next(iter(self.columns)), answers[index]
        miss = float(row[name] != actual) if isinstance(actual, str) else abs(row[name] - actual)
        return miss, f"The true {name} was {actual}."


def _wanted(field: Field) -> str:
    kinds = {
        "choice": f"one of {json.dumps(field.choices, ensure_ascii=False)}",
        "number": "a number from {:g} to {:g}".format(*field.bounds),
        "text": "text",
    }
    return ": ".join(filter(None, [kinds[field.type], field.description]))


def _type(field: Field) -> Any:
    if field.type == "number":
        return Annotated[float, pydantic.Field(ge=field.minimum, le=field.maximum)]
    return one_of(field.choices) if field.type == "choice" else str
