"""Task templates: for each task, its prompt, its query and the schema of a valid reply.

The key of a cached reply includes the JSON schema, and so the name and docstring of each pydantic
class here. Changing one, or adding a docstring, makes users pay again for their cached replies.
"""

import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from functools import cache, lru_cache, partial
from types import MappingProxyType
from typing import Annotated, Any, Generic, Literal, NamedTuple, Self, TypeAlias, TypeVar

import numpy as np
import polars as pl
import pydantic

from waylore._core.arrays import Bools, Floats
from waylore._core.geometry import LocalProjection, bearing_rad, distance_m
from waylore.city import ROAD_CLASSES, City
from waylore.city.area import Area
from waylore.drawing import Line, Mark
from waylore.engines.trajmllm.calibration import (
    Calibration,
    ChoiceCalibration,
    PlaceCalibration,
    ScoreCalibration,
    TimeCalibration,
)
from waylore.engines.trajmllm.candidates import DestinationCandidates, find_candidates
from waylore.engines.trajmllm.config import ViewSettings, pop_names
from waylore.engines.trajmllm.history import History
from waylore.engines.trajmllm.layout import Summary
from waylore.engines.trajmllm.prompt import PAPER_LEGEND, Prompt, compass, metres
from waylore.engines.trajmllm.trajectory import Trajectory
from waylore.engines.trajmllm.views import Query
from waylore.tasks import Dataset
from waylore.tasks.destination import HIDDEN_FIXES, RANK_COLUMNS, DestinationQuestions, TripEnds
from waylore.tasks.mode import MODES, ModeQuestions, labelled_legs, mode_names
from waylore.tasks.own import AnswerField, OwnQuestions, TaskDefinition
from waylore.tasks.top_k import TOP_K
from waylore.tasks.travel_time import TravelTimeQuestions

Q = TypeVar("Q")
A = TypeVar("A")

Row: TypeAlias = Mapping[str, Any]
Probability: TypeAlias = Annotated[float, pydantic.Field(ge=0, le=1)]

_Seconds = Annotated[float, pydantic.Field(gt=0, le=30 * 86_400)]

_ORDINARY = "ordinary"
_REASONS = (_ORDINARY, "detour", "round trip", "GPS fault", "other")


class Answer(pydantic.BaseModel, allow_inf_nan=False):
    """A valid reply."""

    reasoning: Annotated[str, pydantic.StringConstraints(strip_whitespace=True, min_length=1)]


class RequestSpec(NamedTuple):
    """What to show the model, the schema of its reply, and how to turn that into a row."""

    query: Query | Summary
    schema: type[Answer]
    parse: Callable[[Any], Row] = lambda answer: answer.model_dump(by_alias=True)


class Context(NamedTuple):
    """What a request may draw on beside its question."""

    settings: ViewSettings
    hint: Row | None = None
    """Another engine's answer, if the template `uses_hints`."""
    history: History | None = None


class TaskTemplate(ABC, Generic[Q, A]):
    """All that the engine needs to know about one task."""

    layers: Sequence[str]
    """Names in `LAYERS`, the most important first."""
    prompt: Prompt
    reply_keys: Mapping[str, str]
    """The keys of a reply after `reasoning`, and what each holds."""
    columns: Mapping[str, type[pl.DataType]]
    uses_hints = False
    calibration: type[Calibration] | None = None
    legend = PAPER_LEGEND
    reasoning_words = 150

    @abstractmethod
    def spec(self, questions: Q, index: int, context: Context) -> RequestSpec: ...

    @abstractmethod
    def feedback(self, answers: A, index: int, row: Row) -> tuple[float, str]:
        """The error of a valid reply, and the true answer in words for the model."""

    def fitted(self, data: Dataset) -> Self:
        """With what it takes from the labels of the training trips."""
        return self

    def settings(self) -> dict[str, Any]:
        """What `fitted` found, for a saved model."""
        return {}

    def with_settings(self, stored: dict[str, Any]) -> Self:
        """The reverse of `settings`. It removes its own keys from `stored`."""
        return self


def one_of(choices: Sequence[str]) -> Any:
    """The type of a field that takes one of these, ignoring case."""
    spelt = {choice.casefold(): choice for choice in choices}
    respell = pydantic.BeforeValidator(lambda said: spelt.get(str(said).strip().casefold(), said))
    return Annotated[Literal[tuple(choices)], respell]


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


class TravelTimeTemplate(TaskTemplate[TravelTimeQuestions, Floats]):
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
    reply_keys = MappingProxyType(
        {
            "seconds": "median estimate",
            "seconds_p10": "10th percentile",
            "seconds_p90": "90th percentile",
        }
    )
    columns = dict.fromkeys(reply_keys, pl.Float64)
    uses_hints = True
    calibration = TimeCalibration

    def spec(self, questions: TravelTimeQuestions, index: int, context: Context) -> RequestSpec:
        trajectory = Trajectory.of_route(questions.city, questions.routes, index)
        question = f"How many seconds does this route take by {questions.city.profile}?"
        if context.hint is not None:
            question = f"{describe_expected_time(context.hint)}\n{question}"
        query = Query(trajectory, questions.wall_clock_s[index], "UTC", question)
        return RequestSpec(query, Estimate)

    def feedback(self, answers: Floats, index: int, row: Row) -> tuple[float, str]:
        return abs(row["seconds"] - answers[index]), f"It took {answers[index]:.0f} s."


def describe_expected_time(hint: Row) -> str:
    """Another engine's travel time."""
    return (
        f"A statistical model expects {hint['seconds']:.0f} s, and four times in five "
        f"{hint['seconds_p10']:.0f} to {hint['seconds_p90']:.0f} s."
    )


class DestinationTemplate(TaskTemplate[DestinationQuestions, TripEnds]):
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
    reply_keys = MappingProxyType(
        {
            "ranking": f'a list of up to {TOP_K} objects, likeliest first, each with "candidate", '
            'a number, and "probability", 0 to 1'
        }
    )
    columns = {"lon": pl.Float64, "lat": pl.Float64} | {
        name: dtype
        for names in RANK_COLUMNS
        for name, dtype in zip(names, (pl.Int64, pl.Float64), strict=True)
    }
    uses_hints = True
    calibration = PlaceCalibration

    def spec(self, questions: DestinationQuestions, index: int, context: Context) -> RequestSpec:
        city, matched = questions.prefixes.city, questions.prefixes.take(np.array([index]))
        prefix, area = Trajectory.of_match(matched, 0, on_route=True), Area.of_trips(matched.trips)
        found = find_candidates(city, prefix, questions.horizon, area)
        marks = tuple(
            Mark(float(lon), float(lat), "point", str(number))
            for number, (lon, lat) in enumerate(zip(found.lon, found.lat, strict=True), 1)
        )
        stage = describe_stage(prefix, questions)
        question = f"{_describe_candidates(city, found)}\n{stage} Where will it end?"
        if context.hint is not None:
            question = f"{describe_expected_end(prefix, context.hint)}\n{question}"
        start = matched.trips.departure[0], matched.trips.zone_of(0)
        query = Query(prefix, *start, question, finished=False, candidates=marks, area=area)
        ids = np.where(found.segment >= 0, city.network.segment_id[found.segment], -1)
        parse = partial(parse_ranking, found._replace(segment=ids))
        return RequestSpec(query, ranking_schema(len(marks)), parse)

    def feedback(self, answers: TripEnds, index: int, row: Row) -> tuple[float, str]:
        ends = row["lon"], row["lat"], answers.lon[index], answers.lat[index]
        error_m = float(distance_m(*ends))
        where = f"{metres(error_m)} {compass(float(bearing_rad(*ends)))}"
        return error_m, f"It ended {where} of the middle of the candidates chosen."


def describe_expected_end(prefix: Trajectory, hint: Row) -> str:
    """Another engine's destination."""
    ends = prefix.lon[-1], prefix.lat[-1], hint["lon"], hint["lat"]
    where = f"{metres(float(distance_m(*ends)))} {compass(float(bearing_rad(*ends)))}"
    return f"A statistical model expects the end {where} of NOW."


def describe_stage(prefix: Trajectory, questions: DestinationQuestions) -> str:
    """How much of the trip is left."""
    if questions.horizon == "any":
        return "How much of the trip is left is not known."
    if prefix.elapsed_s is None:
        return f"About {HIDDEN_FIXES} fixes are left."
    left_s = HIDDEN_FIXES * np.median(np.diff(prefix.elapsed_s))
    return f"About {left_s:.0f} s of the trip are left."


def _describe_candidates(city: City, found: DestinationCandidates) -> str:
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
def ranking_schema(count: int) -> type[Answer]:
    """A reply that ranks some of so many candidates."""

    class Pick(pydantic.BaseModel):
        candidate: Annotated[int, pydantic.Field(ge=1, le=count)]
        probability: Probability

    class Ranking(Answer):
        ranking: Annotated[list[Pick], pydantic.Field(min_length=1, max_length=TOP_K)]

        @pydantic.field_validator("ranking")
        @classmethod
        def _check(cls, picks: list[Pick]) -> list[Pick]:
            if len({pick.candidate for pick in picks}) < len(picks):
                raise ValueError("name each candidate once")
            if not any(pick.probability for pick in picks):
                raise ValueError("some probability must be above 0")
            return picks

    return Ranking


def parse_ranking(found: DestinationCandidates, answer: Any) -> Row:
    """`found.segment` holds ids here. Probabilities that add up to more than 1 are scaled down."""
    picks = sorted(answer.ranking, key=lambda pick: -pick.probability)
    rows = np.array([pick.candidate - 1 for pick in picks])
    weights = np.array([pick.probability for pick in picks])
    weights /= max(weights.sum(), 1)
    frame = LocalProjection(found.lon[0], found.lat[0])
    places = np.column_stack(frame.to_metres(found.lon[rows], found.lat[rows]))
    # Weiszfeld's geometric median. The shared kernel would differ in the last digits, which a
    # request to refine the prompt quotes, and so are in the keys of cached replies.
    median = np.average(places, 0, weights)
    for _ in range(50):
        median = np.average(places, 0, weights / np.linalg.norm(places - median, axis=1).clip(0.1))
    row: dict[str, Any] = dict(zip(("lon", "lat"), frame.to_degrees(*median), strict=True))
    on_road = found.segment[rows] >= 0
    listed = zip(found.segment[rows][on_road].tolist(), weights[on_road].tolist(), strict=True)
    for names, values in zip(RANK_COLUMNS, listed, strict=False):
        row.update(zip(names, values, strict=True))
    return row


class AnomalyTemplate(TaskTemplate[Dataset, Bools]):
    """The track is drawn as recorded, since a matched route would hide its faults.

    The answer is a graded score, since trips could not be ranked by yes or no.
    """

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
    reply_keys = MappingProxyType(
        {
            "score": "probability of abnormal, 0.00 to 1.00",
            "reason": f"one of {json.dumps(_REASONS)}",
            "first_fix": "where the odd part starts, or null",
            "last_fix": "its end, or null",
        }
    )
    columns = MappingProxyType(
        {"score": pl.Float64, "reason": pl.String, "first_fix": pl.Int64, "last_fix": pl.Int64}
    )
    uses_hints = True
    calibration = ScoreCalibration

    def spec(self, questions: Dataset, index: int, context: Context) -> RequestSpec:
        track, hint = Trajectory.of_match(questions.matched, index, on_route=False), context.hint
        question, suspect = "Is this trip abnormal?", None
        if hint is not None and hint.get("first_fix") is not None:
            first, last = hint["first_fix"], hint["last_fix"]
            own = slice(max(first - (first == last), 0), last + 1 + (first == last))
            suspect = Line(track.lon[own], track.lat[own], "suspect")
            question = (
                f"A statistical detector suspects fixes {first}-{last}, drawn in red "
                f"({hint['reason']}). It may be wrong.\n{question}"
            )
        elif hint is not None:
            question = f"A statistical detector marks no part as odd. It may be wrong.\n{question}"
        start = questions.trips.departure[index], questions.trips.zone_of(index)
        query = Query(track, *start, question, numbered=True, suspect=suspect)
        return RequestSpec(query, verdict_schema(track.last))

    def feedback(self, answers: Bools, index: int, row: Row) -> tuple[float, str]:
        truth = "abnormal" if answers[index] else _ORDINARY
        return abs(row["score"] - float(answers[index])), f"The trip was {truth}."


@lru_cache(maxsize=1024)
def verdict_schema(last: int) -> type[Answer]:
    """A reply about a trip whose last fix has this number."""

    class Verdict(Answer):
        score: Probability
        reason: one_of(_REASONS)  # type: ignore[valid-type]
        first_fix: Annotated[int, pydantic.Field(ge=0, le=last)] | None = None
        last_fix: Annotated[int, pydantic.Field(ge=0, le=last)] | None = None

        @pydantic.model_validator(mode="after")
        def _check(self) -> Self:
            half_given = (self.first_fix is None) != (self.last_fix is None)
            if half_given or (self.first_fix or 0) > (self.last_fix or 0):
                raise ValueError("first_fix and last_fix must be in order, or both null")
            if self.reason == _ORDINARY:
                self.first_fix = self.last_fix = None
            return self

    return Verdict


class ModeTemplate(TaskTemplate[ModeQuestions, pl.Series]):
    """A leg is not matched, since one profile's roads do not suit the other modes."""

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
    columns = MappingProxyType({"mode": pl.String, "probability": pl.Float64})
    calibration = ChoiceCalibration

    def __init__(self, modes: tuple[str, ...] = MODES) -> None:
        self.modes = modes
        listed = json.dumps(modes, ensure_ascii=False)
        self.reply_keys = {"mode": f"one of {listed}", "probability": "0 to 1"}
        self.schema = pydantic.create_model(
            "Choice", __base__=Answer, mode=one_of(modes), probability=Probability
        )

    def spec(self, questions: ModeQuestions, index: int, context: Context) -> RequestSpec:
        legs = questions.legs
        leg = Trajectory.of_track(questions.map, legs, index)
        query = Query(leg, legs.departure[index], legs.zone_of(index), "Which mode is this?")
        return RequestSpec(query, self.schema)

    def feedback(self, answers: pl.Series, index: int, row: Row) -> tuple[float, str]:
        return float(row["mode"] != str(answers[index])), f"The mode was {answers[index]}."

    def fitted(self, data: Dataset) -> Self:
        return type(self)(mode_names(labelled_legs(data.trips)))

    def settings(self) -> dict[str, Any]:
        return {"modes": self.modes}

    def with_settings(self, stored: dict[str, Any]) -> Self:
        return type(self)(pop_names(stored, "modes") or MODES)


class OwnTemplate(TaskTemplate[OwnQuestions, pl.Series]):
    """A task from a user's TOML file, which gives the layers, the prompt and the answer."""

    def __init__(self, definition: TaskDefinition) -> None:
        fields = definition.answer
        self.layers = tuple(dict.fromkeys(definition.layers))
        self.prompt = Prompt(**definition.prompt.model_dump())
        self.reply_keys = {name: _describe_field(field) for name, field in fields.items()}
        self.columns = {
            name: pl.Float64 if field.type == "number" else pl.String
            for name, field in fields.items()
        }
        # By alias, since a user's name, such as `copy`, may be reserved by pydantic.
        types: dict[str, Any] = {
            f"field_{number}": Annotated[_field_type(field), pydantic.Field(alias=name)]
            for number, (name, field) in enumerate(fields.items())
        }
        self.schema = pydantic.create_model("Reply", __base__=Answer, **types)

    def spec(self, questions: OwnQuestions, index: int, context: Context) -> RequestSpec:
        if questions.tracks is None:
            trajectory = Trajectory.of_route(questions.city, questions.routes, index)
        else:
            trajectory = Trajectory.of_match(questions.tracks, index, on_route=True)
        start = questions.departure[index], questions.zones[index]
        return RequestSpec(Query(trajectory, *start, "Answer for this trip."), self.schema)

    def feedback(self, answers: pl.Series, index: int, row: Row) -> tuple[float, str]:
        name, actual = next(iter(self.columns)), answers[index]
        error = float(row[name] != actual) if isinstance(actual, str) else abs(row[name] - actual)
        return error, f"The true {name} was {actual}."


def _describe_field(field: AnswerField) -> str:
    kinds = {
        "choice": f"one of {json.dumps(field.choices, ensure_ascii=False)}",
        "number": "a number from {:g} to {:g}".format(*field.bounds),
        "text": "text",
    }
    return ": ".join(filter(None, [kinds[field.type], field.description]))


def _field_type(field: AnswerField) -> Any:
    if field.type == "number":
        return Annotated[float, pydantic.Field(ge=field.minimum, le=field.maximum)]
    return one_of(field.choices) if field.type == "choice" else str
