"""Destination, as a choice among numbered roads ahead of the trip so far."""

from functools import cache, partial
from types import MappingProxyType
from typing import Annotated, Any

import numpy as np
import polars as pl
import pydantic

from waylore._core.geometry import LocalProjection, bearing_rad, distance_m
from waylore.city import ROAD_CLASSES, City
from waylore.city.area import Area
from waylore.drawing import Mark
from waylore.engines.trajmllm.candidates import Candidates, find_candidates
from waylore.engines.trajmllm.case import Case
from waylore.engines.trajmllm.course import Course
from waylore.engines.trajmllm.motion import opening
from waylore.engines.trajmllm.prompt import Prompt
from waylore.engines.trajmllm.subject import Answer, Posed, Probability, Row, Subject
from waylore.engines.trajmllm.wording import compass, metres
from waylore.tasks.destination import HIDDEN_FIXES, Ends, Questions
from waylore.tasks.shortlist import LENGTH

_MEDIAN_ROUNDS = 50


class Destination(Subject[Questions, Ends]):
    """Text, candidates and the pictures' centres all come from the fixes shown."""

    layers = ("road", "poi", "signal")
    prompt = Prompt(
        role="You are a taxi dispatcher who can tell where a trip is going.",
        task=(
            "The trip is under way, and has reached NOW. Judge from its direction, its speed and "
            "the map which of the numbered candidates, tagged in yellow, lie nearest to its end. "
            "Flat grey areas are left off the map."
        ),
        knowledge=(
            "Drivers take nearly the fastest route, so the end is seldom a place that could have "
            "been reached more directly from the start. Slowing down, or turning off main roads, "
            "means that the end is close. Trips end at stations, hotels, hospitals, offices and "
            "nightlife more than elsewhere; late at night, at homes; and never on a motorway."
        ),
    )
    form = MappingProxyType(
        {
            "ranking": f'a list of up to {LENGTH} objects, likeliest first, each with "candidate", '
            'a number, and "probability", 0 to 1'
        }
    )
    columns = {"lon": pl.Float64, "lat": pl.Float64} | {
        f"{name}_{place}": kind
        for place in range(1, LENGTH + 1)
        for name, kind in (("segment_id", pl.Int64), ("probability", pl.Float64))
    }

    def pose(self, questions: Questions, index: int, hint: Row | None) -> Posed:
        city, prefix = questions.prefixes.city, questions.prefixes.take(np.array([index]))
        course = Course.of_match(prefix, 0, on_route=True)
        area = Area.of_trips(prefix.trips)
        found = find_candidates(city, course, questions.horizon, area)
        choices = tuple(
            Mark(float(lon), float(lat), "point", str(number))
            for number, (lon, lat) in enumerate(zip(found.lon, found.lat, strict=True), 1)
        )
        question = f"{_listed(city, found)}\n{_stage(course, questions)} Where will it end?"
        start = opening(course, prefix.trips.departure[0], prefix.trips.timezone)
        case = Case(course, start, question, finished=False, choices=choices, area=area)
        ids = np.where(found.segment >= 0, city.network.segment_id[found.segment], -1)
        return Posed(case, _schema(len(choices)), partial(_read, found._replace(segment=ids)))

    def review(self, answers: Ends, index: int, row: Row) -> tuple[float, str]:
        ends = row["lon"], row["lat"], answers.lon[index], answers.lat[index]
        error_m = float(distance_m(*ends))
        where = f"{metres(error_m)} {compass(float(bearing_rad(*ends)))}"
        return error_m, f"It ended {where} of the middle of the candidates chosen."


def _stage(course: Course, questions: Questions) -> str:
    if questions.horizon == "any":
        return "How much of the trip is left is not known."
    if course.elapsed_s is None:
        return f"About {HIDDEN_FIXES} fixes are left."
    return (
        f"About {HIDDEN_FIXES * np.median(np.diff(course.elapsed_s)):.0f} s of the trip are left."
    )


def _listed(city: City, found: Candidates) -> str:
    """Models read small tags poorly, so the candidates are given in words as well."""
    ends = found.lon[0], found.lat[0], found.lon, found.lat
    away_m, bearing = distance_m(*ends), bearing_rad(*ends)
    items = ["1 here"]
    for row in range(1, len(away_m)):
        segment = found.segment[row]
        road = ROAD_CLASSES[city.network.road_class[segment]] if segment >= 0 else "unmapped"
        items.append(f"{row + 1} {compass(bearing[row])} {metres(away_m[row])} {road}")
    return f"Candidates from NOW: {'; '.join(items)}."


@cache
def _schema(count: int) -> type[Answer]:
    class Pick(pydantic.BaseModel):
        candidate: Annotated[int, pydantic.Field(ge=1, le=count)]
        probability: Probability

    class Ranking(Answer):
        ranking: Annotated[list[Pick], pydantic.Field(min_length=1, max_length=LENGTH)]

        @pydantic.field_validator("ranking")
        @classmethod
        def _check(cls, picks: list[Pick]) -> list[Pick]:
            if len({pick.candidate for pick in picks}) < len(picks):
                raise ValueError("name each candidate once")
            if not any(pick.probability for pick in picks):
                raise ValueError("some probability must be above 0")
            return picks

    return Ranking


def _read(found: Candidates, answer: Any) -> Row:
    """`found.segment` holds ids here. Probabilities that add up to more than 1 are scaled down."""
    picks = sorted(answer.ranking, key=lambda pick: -pick.probability)
    rows = np.array([pick.candidate - 1 for pick in picks])
    weights = np.array([pick.probability for pick in picks])
    weights /= max(weights.sum(), 1)
    frame = LocalProjection(found.lon[0], found.lat[0])
    places = np.column_stack(frame.to_metres(found.lon[rows], found.lat[rows]))
    middle = np.average(places, 0, weights)
    for _ in range(_MEDIAN_ROUNDS):  # Weiszfeld's way to the least expected distance
        middle = np.average(places, 0, weights / np.linalg.norm(places - middle, axis=1).clip(0.1))
    row: dict[str, Any] = dict(zip(("lon", "lat"), frame.to_degrees(*middle), strict=True))
    on_road = found.segment[rows] >= 0
    listed = zip(found.segment[rows][on_road].tolist(), weights[on_road].tolist(), strict=True)
    for place, (segment_id, probability) in enumerate(listed, 1):
        row |= {f"segment_id_{place}": segment_id, f"probability_{place}": probability}
    return row
