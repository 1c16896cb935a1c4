"""Arguments and groups of options that several commands share."""

import functools
import inspect
import os
from collections.abc import Callable
from dataclasses import dataclass, is_dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from typer import Argument, Option

from waylore.errors import InputError

if TYPE_CHECKING:
    from waylore.city import City
    from waylore.trips import Trips

TaskName = Annotated[
    str,
    Argument(
        metavar="TASK",
        help="travel-time, destination, similar, driver, anomaly or mode; "
        "for trajmllm also purpose, or a .toml file.",
    ),
]
Sources = Annotated[list[str], Argument(metavar="TRIPS...", help="Track files, folders or globs.")]
Folder = Annotated[Path, Option("--output", "-o", help="The folder to write.")]
Engines = Annotated[
    list[str] | None,
    Option("--engine", help="auto (the default), classic, trajcogn or trajmllm; repeatable."),
]
Cluster = Annotated[
    str | None, Option(metavar="ADDRESS", help="Run on the workers of this Dask scheduler.")
]
Json = Annotated[bool, Option("--json", help="Print JSON.")]
Budget = Annotated[str, Option(help="Wall time for all neural training, such as 90s or 15m.")]
Seed = Annotated[int, Option(min=0, max=2**31 - 1, help="For every random choice.")]


@dataclass(frozen=True)
class Reading:
    """How to read trips."""

    column: Annotated[
        list[str] | None,
        Option(metavar="ROLE=NAME", help="The column for a role, such as lon=x; repeatable."),
    ] = None
    timezone: Annotated[str | None, Option(help="Of times that state none. [default: local]")] = (
        None
    )
    crs: Annotated[str | None, Option(help="Of the coordinates, such as EPSG:32629.")] = None
    datum: Annotated[str, Option(help="wgs84, gcj02 or bd09.")] = "wgs84"
    date_order: Annotated[
        str | None, Option(help="dmy, mdy or ymd, if the dates are ambiguous.")
    ] = None
    layer: Annotated[str | None, Option(help="The layer of a GeoPackage with several.")] = None
    cut: Annotated[bool, Option(help="Cut a log without trip ids into trips.")] = True
    gap_s: Annotated[float | None, Option(help="A longer silence ends a trip.")] = None
    stop_s: Annotated[float | None, Option(help="So long in one place ends a trip.")] = None
    stop_m: Annotated[float, Option(help="The radius of one place.")] = 50.0

    def trips(self, sources: list[str]) -> "Trips":
        from waylore.trips import read_trips

        options, columns = dict(vars(self)), {}
        for pair in options.pop("column") or ():
            role, equals, columns[role] = pair.partition("=")
            if not equals:
                raise InputError(f"--column takes ROLE=NAME, such as lon=x, not {pair!r}.")
        return read_trips(sources, columns=columns, **options)


@dataclass(frozen=True)
class Mapping:
    """Which map to use, and how."""

    map: Annotated[Path | None, Option(help="An OSM extract, or a layer of road lines.")] = None
    pois: Annotated[Path | None, Option(help="A layer of points of interest.")] = None
    profile: Annotated[
        Literal["car", "bike", "foot"] | None, Option(help="Whose rules apply. [default: car]")
    ] = None
    jobs: Annotated[int | None, Option(min=1, help="Threads. [default: one for each core]")] = None

    def __post_init__(self) -> None:
        if self.jobs:  # these libraries size their pools when imported, which is after this
            os.environ["POLARS_MAX_THREADS"] = os.environ["OMP_NUM_THREADS"] = str(self.jobs)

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

    def city(self, around: "Trips", *, pictured: bool = False) -> "City | None":
        from waylore.city import read_city

        if self.map is None:
            return None
        if pictured:
            from waylore.analysis.inputs import with_surroundings

            around = with_surroundings(around)
        return read_city(self.map, around=around, profile=self.profile or "car", pois=self.pois)


@dataclass(frozen=True)
class Training:
    """What to train, and for how long."""

    budget: Budget = "5m"
    steps: Annotated[int | None, Option(help="Train for exactly so many steps instead.")] = None
    pretraining_steps: Annotated[
        int | None, Option(help="trajcogn: pretrain for exactly so many steps.")
    ] = None
    preset: Annotated[
        Literal["fast", "paper"], Option(help="trajcogn: compact, or as published.")
    ] = "fast"
    without: Annotated[
        list[str] | None, Option(metavar="PART", help="Leave out a part of the method; repeatable.")
    ] = None
    road_model: Annotated[
        Path | None, Option(help="trajcogn: start from the embeddings of this `roads fit` model.")
    ] = None
    backbone: Annotated[
        str | None, Option(help="trajcogn's language model: a hub name or folder. [default: GPT-2]")
    ] = None
    seed: Seed = 0


def with_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Let a command take dataclasses, whose fields typer then sees as its own options."""
    groups: dict[str, Any] = {}
    flat = []
    for name, parameter in inspect.signature(command).parameters.items():
        members = [parameter]
        if is_dataclass(parameter.annotation):
            groups[name] = parameter.annotation
            members = list(inspect.signature(groups[name]).parameters.values())
        flat += [member.replace(kind=member.KEYWORD_ONLY) for member in members]

    @functools.wraps(command)
    def run(**given: Any) -> None:
        for name, group in groups.items():
            given[name] = group(**{field: given.pop(field) for field in group.__annotations__})
        command(**given)

    run.__signature__ = inspect.Signature(flat)  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in flat}
    return run
