"""`fit`, `predict`, `embed` and `evaluate`."""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from typer import Option

from waylore.cli.options import (
    Engines,
    Folder,
    Json,
    Mapping,
    Reading,
    Sources,
    TaskName,
    Training,
    with_groups,
)
from waylore.errors import InputError, ModelError

if TYPE_CHECKING:
    import polars as pl

    from waylore.analysis.model import Model


@with_groups
def fit(
    task: TaskName,
    sources: Sources,
    output: Folder,
    *,
    mapping: Mapping,
    engine: Annotated[str, Option(help="auto, classic or trajcogn.")] = "auto",
    training: Training,
    reading: Reading,
) -> None:
    """Fit a model for a task."""
    from waylore import api
    from waylore.storage import check_folder

    _check_task(task, mapping)
    check_folder(output, "a model")
    trips = reading.trips(sources)
    options = {"engine": engine, "jobs": mapping.jobs, **vars(training)}
    model = api.fit(task, trips, mapping.city(trips), **options)
    model.save(output)
    print(f"{model}: {output}")


@with_groups
def predict(
    task: TaskName,
    sources: Sources,
    output: Annotated[Path, Option("--output", "-o", help=".parquet, .csv, .geojson or .gpkg.")],
    *,
    mapping: Mapping,
    model: Annotated[Path | None, Option(help="A folder that `fit` or `analyze` wrote.")] = None,
    engine: Annotated[
        str | None, Option(help="classic: answer from physical priors instead.")
    ] = None,
    horizon: Annotated[
        Literal["near", "any"],
        Option(help="destination: about five fixes from the end, or any stage."),
    ] = "near",
    among: Annotated[list[str] | None, Option(help="similar: search these trips.")] = None,
    top: Annotated[int, Option(min=1, help="similar: matches for each trip.")] = 10,
    legs: Annotated[bool, Option("--legs", help="mode: cut tracks into legs first.")] = False,
    reading: Reading,
) -> None:
    """Answer a task for each trip."""
    from waylore.tables import check_table_path, write_table
    from waylore.trips import Trips

    _check_task(task, mapping)
    check_table_path(output, [*sources, *(among or ()), *mapping.files])
    chosen = _model(task, model, engine)
    mapping = _for_model(mapping, chosen)
    trips = replace(reading, cut=reading.cut and not legs).trips(sources)
    others = reading.trips(among) if among else None
    city = mapping.city(trips if others is None else Trips.join([trips, others]))
    table = chosen.predict(
        trips, city, horizon=horizon, among=others, top=top, legs=legs, jobs=mapping.jobs
    )
    write_table(table, output)
    _report(table, output)


@with_groups
def embed(
    sources: Sources,
    output: Annotated[Path, Option("--output", "-o", help=".parquet or .csv.")],
    model: Annotated[Path, Option(help="A folder that `fit --engine trajcogn` wrote.")],
    *,
    mapping: Mapping,
    reading: Reading,
) -> None:
    """Write a vector for each trip."""
    from waylore.analysis.model_files import load_model
    from waylore.tables import check_table_path, write_table

    check_table_path(output, [*sources, *mapping.files])
    chosen = load_model(model)
    _check_task(chosen.task.name, mapping)
    trips = reading.trips(sources)
    city = _for_model(mapping, chosen).city(trips)
    table = chosen.embed(trips, city, jobs=mapping.jobs)
    write_table(table, output)
    _report(table, output)


@with_groups
def evaluate(
    task: TaskName,
    sources: Sources,
    *,
    mapping: Mapping,
    engine: Engines = None,
    as_json: Json = False,
    training: Training,
    reading: Reading,
) -> None:
    """Score engines and baselines on held-out trips."""
    from waylore import api
    from waylore.analysis import main_job

    _check_task(task, mapping)
    trips = reading.trips(sources)
    options = {"engine": engine or "auto", "jobs": mapping.jobs, **vars(training)}
    evaluation = api.evaluate(task, trips, mapping.city(trips), **options)
    print(main_job.as_json(evaluation.as_dict()) if as_json else evaluation)


def _report(table: "pl.DataFrame", output: Path) -> None:
    counts = table["status"].value_counts(sort=True).rows()
    print(f"{len(table):,} rows ({', '.join(f'{n:,} {status}' for status, n in counts)}): {output}")


def _for_model(mapping: Mapping, model: "Model") -> Mapping:
    if model.place is None:
        return mapping
    return replace(mapping, profile=mapping.profile or model.place.profile)


def _check_task(task: str, mapping: Mapping) -> None:
    from waylore.tasks import find_task

    if find_task(task).needs_map:
        mapping.require()


def _model(task: str, folder: Path | None, engine: str | None) -> "Model":
    from waylore.analysis.model import Model
    from waylore.analysis.model_files import load_model
    from waylore.tasks import find_task

    if folder is None and engine is not None:
        return Model.unfitted(find_task(task), engine)
    if folder is None or engine is not None:
        raise InputError("Pass either --model MODEL, or --engine classic to answer without one.")
    model = load_model(folder)
    if model.task.name != task:
        raise ModelError(f"{folder} is a model for {model.task.name}, not for {task}.")
    return model
