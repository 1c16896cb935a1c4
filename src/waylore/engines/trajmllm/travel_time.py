"""Travel time, from the route and the departure alone."""

from types import MappingProxyType
from typing import Annotated, Self

import polars as pl
import pydantic

from waylore._core.arrays import Floats
from waylore.engines.trajmllm.case import Case
from waylore.engines.trajmllm.course import Course
from waylore.engines.trajmllm.motion import opening
from waylore.engines.trajmllm.prompt import Prompt
from waylore.engines.trajmllm.subject import Answer, Posed, Row, Subject
from waylore.tasks.travel_time import Questions

_Seconds = Annotated[float, pydantic.Field(gt=0, le=30 * 86_400)]


class Estimate(Answer):
    """A travel time."""

    seconds: _Seconds
    seconds_p10: _Seconds | None = None
    seconds_p90: _Seconds | None = None

    @pydantic.model_validator(mode="after")
    def _check(self) -> Self:
        if not (self.seconds_p10 or 0) <= self.seconds <= (self.seconds_p90 or self.seconds):
            raise ValueError("seconds must lie between seconds_p10 and seconds_p90")
        return self


class TravelTime(Subject[Questions, Floats]):
    """The route is cut by its roads, so the number of stretches says nothing of the time."""

    layers = ("road", "signal", "poi")
    prompt = Prompt(
        role="You are a dispatcher who knows how city traffic really moves.",
        task=(
            "Estimate how long the route takes from START to END. For each stretch, choose a "
            "running speed from its roads and the hour, add waits at signals and turns, then sum."
        ),
        knowledge=(
            "Free flow is the speed limit or the usual speed for the road; town traffic averages "
            "50 to 75% of it. Weekday peaks, near 08:30 and 18:00, add 20 to 40% to the time, and "
            "nights take about 20% off. A signal costs 10 to 20 s on average and a turn about "
            "5 s. Streets lined with shops and restaurants are slow. Starting and stopping add "
            "about 30 s. Delays are larger than gains, so the range is skewed upwards."
        ),
    )
    form = MappingProxyType(
        {
            "seconds": "median estimate",
            "seconds_p10": "10th percentile",
            "seconds_p90": "90th percentile",
        }
    )
    columns = dict.fromkeys(("seconds", "seconds_p10", "seconds_p90"), pl.Float64)

    def pose(self, questions: Questions, index: int, hint: Row | None) -> Posed:
        course = Course.of_route(questions.city, questions.routes, index)
        question = f"How many seconds does this route take by {questions.city.profile}?"
        if hint is not None:
            question = (
                f"A statistical model expects {hint['seconds']:.0f} s, and four times in five "
                f"{hint['seconds_p10']:.0f} to {hint['seconds_p90']:.0f} s.\n{question}"
            )
        start = opening(course, questions.departure[index], questions.timezone)
        return Posed(Case(course, start, question), Estimate)

    def review(self, answers: Floats, index: int, row: Row) -> tuple[float, str]:
        return abs(row["seconds"] - answers[index]), f"It took {answers[index]:.0f} s."
