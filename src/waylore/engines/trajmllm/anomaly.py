"""Anomaly, as a graded score: with yes or no, trips could not be ranked."""

import json
from functools import lru_cache
from types import MappingProxyType
from typing import Annotated, Self

import polars as pl
import pydantic

from waylore._core.arrays import Bools
from waylore.drawing import Line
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
from waylore.tasks import Dataset

ORDINARY = "ordinary"
_REASONS = (ORDINARY, "detour", "round trip", "GPS fault", "other")
_Reason = one_of(_REASONS)


class Anomaly(Subject[Dataset, Bools]):
    """The track is drawn as recorded, since a matched route would smooth its faults away."""

    layers = ("road", "poi", "signal")
    prompt = Prompt(
        role="You are a fleet auditor who checks GPS tracks against the map.",
        task=(
            "Judge how likely this trip is to be abnormal. Check that the fixes lie on roads, "
            "that each step could be driven in its time, and that the route is a sensible way "
            "from START to END. Yellow tags are fix numbers."
        ),
        knowledge=(
            "About one trip in twenty is abnormal. A GPS fault is a run of fixes shifted off the "
            "route with a long step at each end, or a jump to another route. A detour leaves the "
            "direct way and adds a quarter or more to the length. These are ordinary: noise up to "
            "30 m; lines that cut corners between fixes; waiting; one-way systems, ramps and the "
            "way round to a bridge; leaving the mapped area."
        ),
    )
    form = MappingProxyType(
        {
            "score": "probability of abnormal, 0.00 to 1.00",
            "reason": f"one of {json.dumps(_REASONS)}",
            "first_fix": "where the odd part starts, or null",
            "last_fix": "its end, or null",
        }
    )
    columns = {"score": pl.Float64, "reason": pl.String} | dict.fromkeys(
        ("first_fix", "last_fix"), pl.Int64
    )

    def pose(self, questions: Dataset, index: int, hint: Row | None) -> Posed:
        course, trips = Course.of_match(questions.matched, index, on_route=False), questions.trips
        question, suspect = "Is this trip abnormal?", None
        if hint is not None and hint.get("first_fix") is not None:
            first, last = hint["first_fix"], hint["last_fix"]
            own = slice(max(first - (first == last), 0), last + 1 + (first == last))
            suspect = Line(course.lon[own], course.lat[own], "suspect")
            question = (
                f"A statistical detector suspects fixes {first}-{last}, drawn in red "
                f"({hint['reason']}). It may be wrong.\n{question}"
            )
        elif hint is not None:
            question = f"A statistical detector marks no part as odd. It may be wrong.\n{question}"
        start = opening(course, trips.departure[index], trips.timezone)
        return Posed(
            Case(course, start, question, numbered=True, suspect=suspect), _schema(course.last)
        )

    def review(self, answers: Bools, index: int, row: Row) -> tuple[float, str]:
        truth = "abnormal" if answers[index] else ORDINARY
        return abs(row["score"] - float(answers[index])), f"The trip was {truth}."


@lru_cache(maxsize=1024)
def _schema(last: int) -> type[Answer]:
    class Verdict(Answer):
        score: Probability
        reason: _Reason  # type: ignore[valid-type]
        first_fix: Annotated[int, pydantic.Field(ge=0, le=last)] | None = None
        last_fix: Annotated[int, pydantic.Field(ge=0, le=last)] | None = None

        @pydantic.model_validator(mode="after")
        def _check(self) -> Self:
            half_given = (self.first_fix is None) != (self.last_fix is None)
            if half_given or (self.first_fix or 0) > (self.last_fix or 0):
                raise ValueError("first_fix and last_fix must be in order, or both null")
            if self.reason == ORDINARY:
                self.first_fix = self.last_fix = None
            return self

    return Verdict
