"""Arguments and groups of options that several commands share."""

from collections.abc import Iterator, Sequence
from dataclasses import Field, dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from typer import Argument, Option

from waylore._core.options import option_fields
from waylore.cli.flags import FlagsOf
from waylore.errors import InputError

if TYPE_CHECKING:
    from waylore.city import City
    from waylore.engines import Engine
    from waylore.language import ChatSettings
    from waylore.trips import Trips

TaskName = Annotated[
    str,
    Argument(
        metavar="TASK",
        help="travel-time, destination, similar, driver, anomaly, mode or recovery; "
        "for trajmllm also purpose, or a .toml file.",
    ),
]
Sources = Annotated[list[str], Argument(metavar="TRIPS...", help="Track files, folders or globs.")]
Folder = Annotated[Path, Option("--output", "-o", help="The folder to write.")]
Engines = Annotated[
    list[str] | None,
    Option("--engine", help="auto (the default), classic, trajcogn or trajmllm; repeatable."),
]
Table = Annotated[Path, Option("--output", "-o", help=".parquet, .csv, .xlsx, .geojson or .gpkg.")]
Cluster = Annotated[
    str | None, Option(metavar="ADDRESS", help="Run on the workers of this Dask scheduler.")
]
Json = Annotated[bool, Option("--json", help="Print JSON.")]
Seed = Annotated[int, Option(min=0, max=2**31 - 1, help="The seed of every random choice.")]


@dataclass(frozen=True)
class ReadFlags:
    """How to read trips."""

    column: Annotated[
        list[str] | None,
        Option(metavar="ROLE=NAME", help="The column for a role, such as lon=x; repeatable."),
    ] = None
    timezone: Annotated[
        str | None, Option(help="The zone of times that state none. [default: local]")
    ] = None
    crs: Annotated[str | None, Option(help="The coordinate system, such as EPSG:32629.")] = None
    datum: Annotated[str, Option(help="wgs84, gcj02 or bd09.")] = "wgs84"
    date_order: Annotated[
        str | None, Option(help="dmy, mdy or ymd, if the dates are ambiguous.")
    ] = None
    layer: Annotated[str | None, Option(help="A GeoPackage's layer or a workbook's sheet.")] = None
    encoding: Annotated[
        str | None, Option(help="That of text files, such as cp1252 or utf-16. [default: utf-8]")
    ] = None
    cut: Annotated[bool, Option(help="Cut a log without trip ids into trips.")] = True
    gap_s: Annotated[
        float | None, Option(help="The longest gap between the fixes of one trip, in seconds.")
    ] = None
    stop_s: Annotated[
        float | None, Option(help="The shortest stop that ends a trip, in seconds.")
    ] = None
    stop_m: Annotated[float, Option(help="The radius of a stop, in metres.")] = 50.0

    @property
    def keywords(self) -> dict[str, Any]:
        """Those of `read_trips`."""
        options, columns = dict(vars(self)), {}
        for pair in options.pop("column") or ():
            role, equals, columns[role] = pair.partition("=")
            if not equals:
                raise InputError(f"--column takes ROLE=NAME, such as lon=x, not {pair!r}.")
        return {"columns": columns, **options}

    def trips(self, sources: list[str]) -> "Trips":
        from waylore.trips import read_trips

        return read_trips(sources, **self.keywords)


@dataclass(frozen=True)
class MapFlags:
    """Which map to use, and how."""

    map: Annotated[Path | None, Option(help="An OSM extract, or a layer of road lines.")] = None
    pois: Annotated[Path | None, Option(help="A layer of points of interest.")] = None
    profile: Annotated[
        Literal["car", "bus", "bike", "foot"] | None,
        Option(help="Whose access rules apply. [default: car]"),
    ] = None
    jobs: Annotated[int | None, Option(min=1, help="Threads. [default: one for each core]")] = None

    @property
    def files(self) -> list[Path]:
        return [path for path in (self.map, self.pois) if path is not None]

    def require(self) -> None:
        if self.map is None:
            raise InputError("This needs a map: pass --map.")

    def require_for(self, task: str) -> None:
        from waylore.tasks import find_task

        if find_task(task).needs_map:
            self.require()

    def city(self, around: "Trips", engines: "Sequence[Engine]" = ()) -> "City | None":
        from waylore.city import read_city

        if self.map is None:
            return None
        if any(engine.draws_map for engine in engines):
            from waylore.model.inputs import with_surroundings

            around = with_surroundings(around)
        return read_city(self.map, around=around, profile=self.profile or "car", pois=self.pois)


def _task_fields() -> Iterator[tuple[str, Field[Any]]]:
    from waylore.tasks import all_tasks

    for task in all_tasks():
        yield from ((task.name, field) for field in option_fields(task.options).values())


def _engine_fields(call: str) -> Iterator[tuple[str, Field[Any]]]:
    from waylore.engines.registry import ENGINES, options_of

    for engine in ENGINES.values():
        yield from ((engine.name, field) for field in options_of(engine, call).values())


def _chat_fields() -> Iterator[tuple[str, Field[Any]]]:
    from waylore.engines.chat import ChatModelOptions

    yield from (("", field) for field in option_fields(ChatModelOptions).values())


def _speed_fields() -> Iterator[tuple[str, Field[Any]]]:
    from waylore.mobility.speed_options import SpeedOptions

    yield from (("", field) for field in option_fields(SpeedOptions).values())


TaskFlags = Annotated[dict[str, Any], FlagsOf(_task_fields)]
FitFlags = Annotated[dict[str, Any], FlagsOf(partial(_engine_fields, "fit"))]
EvaluateFlags = Annotated[dict[str, Any], FlagsOf(partial(_engine_fields, "evaluate"))]
AnalyzeFlags = Annotated[dict[str, Any], FlagsOf(partial(_engine_fields, "analyze"))]
PredictFlags = Annotated[dict[str, Any], FlagsOf(partial(_engine_fields, "predict"))]
SpeedFlags = Annotated[dict[str, Any], FlagsOf(_speed_fields)]
ChatFlags = Annotated[dict[str, Any], FlagsOf(_chat_fields)]


def chat_settings(flags: dict[str, Any]) -> "ChatSettings":
    """For a command that asks one chat model, with no engine."""
    from waylore.engines.chat import ChatModelOptions

    return ChatModelOptions(**flags).chat_settings()


def engines_named(names: list[str], chat: bool = False) -> "list[Engine]":
    """The engines that these names may put to work; with `chat`, those that ask a chat model."""
    from waylore.engines.registry import AUTO, ENGINES, find_engine

    joining = [engine for engine in ENGINES.values() if engine.joins_auto and AUTO in names]
    paid = [engine for engine in ENGINES.values() if chat and engine.costs_money]
    return [*map(find_engine, names), *joining, *paid]
