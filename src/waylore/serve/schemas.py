"""The requests and replies of `/v1`. A task's options come from its dataclass."""

from collections.abc import Hashable
from dataclasses import Field as DataclassField
from datetime import UTC, datetime
from functools import cache
from typing import Annotated, Any, Literal, Self, cast

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainValidator,
    Strict,
    WithJsonSchema,
    create_model,
    model_validator,
)

from waylore._core.options import option_fields
from waylore.serve.osrm.request import read_departure
from waylore.tasks import TaskOptions
from waylore.trips.readers.measures import SENSOR_ROLES

MOST_TRIPS = 1_000
MOST_POINTS = 20_000
MOST_HOURS = 100
"""Of recorded time in a request. An answer may have a row for each second."""
MOST_MINUTES = 120
MOST_AREAS = 8
_MOST_COUNT = 1_000_000
_YEARS = range(1990, 2101)


def _from_now(value: object) -> object:
    return datetime.now(UTC) if isinstance(value, str) and value.lower() == "now" else value


def _plausible(time: datetime) -> datetime:
    if time.year not in _YEARS:
        raise ValueError(f"the year should be from {_YEARS[0]} to {_YEARS[-1]}")
    return time


Time = Annotated[
    datetime,
    Strict(False),
    BeforeValidator(_from_now),
    AfterValidator(_plausible),
    WithJsonSchema({"type": ["string", "number"], "examples": ["2026-03-02T08:30"]}),
]
Longitude = Annotated[float, Field(ge=-180, le=180, description="Longitude, in degrees.")]
Latitude = Annotated[float, Field(ge=-90, le=90, description="Latitude, in degrees.")]
Name = Annotated[str, Field(min_length=1, max_length=200)] | Annotated[int, Field(ge=0, lt=2**53)]
_TIME = "ISO 8601 (local time, unless it has a zone), seconds since 1970, or now."


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, strict=True)


class Position(_Strict):
    """A place, in WGS84."""

    lon: Longitude
    lat: Latitude


class TripPoint(Position):
    """A GPS fix, with its time; or a planned stop, without."""

    time: Time | None = Field(None, description=_TIME)
    heading_deg: float | None = Field(None, ge=0, le=360)
    speed_mps: float | None = Field(None, ge=0, le=1_000)
    accuracy_m: float | None = Field(None, ge=0, le=100_000)
    wait_s: float | None = Field(None, ge=0, le=86_400, description="The wait at a planned stop.")


class Trip(_Strict):
    """A plan, a recorded trip, or with a `destination` a trip under way."""

    trip_id: Name | None = Field(None, description="By default its position, from 0.")
    driver: Name | None = None
    departure: Time | None = Field(None, description=f"For a plan; now by default. {_TIME}")
    destination: Position | None = Field(None, description="Where a trip under way is going.")
    points: list[TripPoint] = Field(min_length=1, max_length=MOST_POINTS, fail_fast=True)

    @property
    def kind(self) -> str:
        if self.points[0].time is None:
            return "plans"
        return "recorded trips" if self.destination is None else "trips under way"

    @model_validator(mode="after")
    def _check(self) -> Self:
        timed = {point.time is not None for point in self.points}
        if len(timed) > 1:
            raise ValueError("give every point a time, or none")
        if True in timed and self.departure is not None:
            raise ValueError("a trip whose points have times takes no departure")
        if False in timed and self.destination is not None:
            raise ValueError("only points with times take a destination; make it the last point")
        kind, unused = ("recorded", ["wait_s"]) if True in timed else ("planned", SENSOR_ROLES)
        for name in unused:
            if any(getattr(point, name) is not None for point in self.points):
                raise ValueError(f"a {kind} point takes no {name}")
        return self


def _alike(trips: list[Trip]) -> list[Trip]:
    if len(kinds := sorted({trip.kind for trip in trips})) > 1:
        raise ValueError(f"send {' and '.join(kinds)} in separate requests")
    if (count := sum(len(trip.points) for trip in trips)) > MOST_POINTS:
        raise ValueError(f"{count:,} points are over the limit of {MOST_POINTS:,}")
    for position, trip in enumerate(trips):
        if trip.trip_id is None:
            trip.trip_id = position
    if len({str(trip.trip_id) for trip in trips}) < len(trips):
        raise ValueError("each trip needs a trip_id of its own")
    return trips


TripArray = Annotated[
    list[Trip], Field(min_length=1, max_length=MOST_TRIPS, fail_fast=True), AfterValidator(_alike)
]


class PredictRequest(_Strict):
    """Trips of one kind, and the task's options."""

    trips: TripArray


def request_model(task: str, options: type[TaskOptions]) -> type[PredictRequest]:
    """The body of a task's requests. An option that holds trips takes them, and never a path."""
    return _request_model(task, cast(Hashable, options))


@cache
def _request_model(task: str, options: Any) -> type[PredictRequest]:
    fields: dict[str, Any] = {
        name: (_option_type(one), Field(one.default, description=one.metadata["help"]))
        for name, one in option_fields(options).items()
        if _option_type(one) is not None
    }
    name = "".join(filter(str.isalnum, task.title()))
    return create_model(f"{name}Request", __base__=PredictRequest, **fields)


def _option_type(option: DataclassField[Any]) -> Any:
    """None for free text, which a task might take for a file's name or a URL."""
    rules = option.metadata
    kind: Any = None
    if rules["trips"]:
        return TripArray | None
    if rules["choices"]:
        kind = Literal[rules["choices"]]
    elif option.type in (int, int | None):
        kind = Annotated[int, Field(ge=rules["minimum"], le=_MOST_COUNT)]
    elif option.type in (bool, bool | None, float, float | None):
        kind = option.type
    return list[kind] if kind and rules["repeatable"] else kind


def _from_commas(value: object) -> object:
    return value.split(",") if isinstance(value, str) else value


def _departure(text: str) -> object:
    try:
        return read_departure(text)
    except ValueError:
        raise ValueError("give now, seconds since 1970, or such as 2026-03-02T08:30") from None


class IsochroneQuery(Position):
    """The query of `/v1/isochrones`."""

    model_config = ConfigDict(strict=False)

    minutes: Annotated[
        list[Annotated[float, Field(gt=0, le=MOST_MINUTES)]],
        Field(min_length=1, max_length=MOST_AREAS, description="The time limits."),
        BeforeValidator(_from_commas),
    ] = [5, 10, 15]
    departure: Annotated[
        str | float | datetime,
        PlainValidator(_departure, json_schema_input_type=str),
        Field(description=_TIME),
    ] = "now"


class AnswerRow(BaseModel):
    """A row with the task's columns. Shapes are GeoJSON, and segment ids are text."""

    model_config = ConfigDict(extra="allow")

    trip_id: str | int
    status: str = Field(description="ok, or why there is no answer.")


class PredictReply(BaseModel):
    """The rows that `waylore predict` would write."""

    model: str = Field(description="The version of the model that answered.")
    answers: list[AnswerRow]


class IsochroneReply(BaseModel):
    """GeoJSON, with a feature for each limit. Its properties are `minutes` and `road_m`."""

    type: Literal["FeatureCollection"]
    status: str = Field(description="ok, or why there are no features.")
    features: list[dict[str, Any]]


class HealthReply(BaseModel):
    """A caller without the token gets the status alone."""

    status: Literal["ok"]
    models: dict[str, dict[str, str]] = Field({}, description="Each task's engine and version.")
    recent_trips: int = 0


class Refusal(BaseModel):
    """Why a request was not answered."""

    code: str
    message: str
