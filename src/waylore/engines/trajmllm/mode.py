"""Transport mode, from one leg and, if there is one, the map."""

import json
from collections.abc import Sequence

import polars as pl
import pydantic

from waylore.engines.trajmllm.case import Case
from waylore.engines.trajmllm.course import Course
from waylore.engines.trajmllm.motion import opening
from waylore.engines.trajmllm.prompt import Prompt
from waylore.engines.trajmllm.subject import (
    Answer,
    Posed,
    Probability,
    Row,
    Subject,
    one_of,
)
from waylore.tasks.mode.task import Questions


class Mode(Subject[Questions, pl.Series]):
    """A leg is not matched: the roads of one profile would say nothing true of another mode."""

    layers = ("road", "transit", "poi")
    prompt = Prompt(
        role="You are a travel-survey analyst who reads GPS tracks.",
        task=(
            "Say by which mode of transport this leg was made. Rule modes out by speed first, "
            "then decide among the rest by how it stops and what it follows."
        ),
        knowledge=(
            "Walking is 3 to 6 km/h. Cycling is a steady 9 to 20 km/h. A bus averages 12 to "
            "25 km/h, seldom passes 55, keeps to main roads and is often still. A car or taxi is "
            "faster, and stops less. Trains and subways run straight or in wide curves at 40 km/h "
            "or more, along railways; underground, fixes are few and far apart. A top speed may "
            "be one bad fix."
        ),
    )
    columns = {"mode": pl.String} | {"probability": pl.Float64}

    def __init__(self, modes: Sequence[str]) -> None:
        listed = json.dumps(list(modes), ensure_ascii=False)
        self.form = {"mode": f"one of {listed}", "probability": "0 to 1"}
        self._schema = pydantic.create_model(
            "Choice", __base__=Answer, mode=one_of(modes), probability=Probability
        )

    def pose(self, questions: Questions, index: int, hint: Row | None) -> Posed:
        legs = questions.legs
        course = Course.of_track(questions.map, legs, index)
        start = opening(course, legs.departure[index], legs.timezone)
        return Posed(Case(course, start, "Which mode is this?"), self._schema)

    def review(self, answers: pl.Series, index: int, row: Row) -> tuple[float, str]:
        return float(row["mode"] != str(answers[index])), f"The mode was {answers[index]}."
