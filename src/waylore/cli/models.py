"""`fit`, `evaluate`, `predict`, `embed`, `explain` and `detour-rates`."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Context, Exit, Option

from waylore._core import processes
from waylore.cli.options import (
    Cluster,
    Engines,
    EvaluateFlags,
    FitFlags,
    Json,
    MapFlags,
    PredictFlags,
    ReadFlags,
    Seed,
    Sources,
    TaskFlags,
    TaskName,
    engines_named,
)
from waylore.errors import InputError, ModelError

if TYPE_CHECKING:
    from waylore.city import City
    from waylore.engines import Engine
    from waylore.model.model import Model
    from waylore.trips import Trips

ModelFolder = Annotated[Path | None, Option(help="A folder that `fit` or `analyze` wrote.")]
Unfitted = Annotated[
    str | None, Option(help="With no model: classic, from physical priors, or trajmllm.")
]
ExportRequests = Annotated[
    Path | None,
    Option(
        metavar="F.jsonl",
        help="Write a chat engine's requests as a Batch file; ask nothing. With --import-replies, "
        "only those that failed.",
    ),
]
Labels = Annotated[
    Path | None, Option(help="For a task of your own: a table of trip_id and the true answer.")
]


def fit(
    context: Context,
    task: TaskName,
    sources: Sources,
    output: Annotated[Path | None, Option("--output", "-o", help="The folder to write.")] = None,
    *,
    mapping: MapFlags,
    engine: Annotated[str, Option(help="auto, classic, trajcogn or trajmllm.")] = "auto",
    labels: Labels = None,
    export_requests: ExportRequests = None,
    seed: Seed = 0,
    options: FitFlags,
    reading: ReadFlags,
) -> None:
    """Fit a model for a task."""
    _share_if_neural(context, engines := engines_named([engine]))
    from waylore import api
    from waylore._io.manifest import check_model_folder
    from waylore.engines.common.checkpoints import checkpoints_held
    from waylore.tasks import find_task

    mapping.require_for(task)
    if (output is None) == (export_requests is None):
        raise InputError("Pass either -o FOLDER or --export-requests.")
    if output is not None:
        check_model_folder(output, find_task(task).name)
    elif not _any_paid(engines):
        raise InputError("--export-requests needs --engine trajmllm.")
    trips = reading.trips(sources)
    city = mapping.city(trips, engines)
    options |= {"labels": labels, "seed": seed, "jobs": mapping.jobs}
    if export_requests is not None:
        print(*api.export_fit(task, trips, city, output=export_requests, **options), sep="\n")
        return
    with checkpoints_held():
        model = api.fit(task, trips, city, engine=engine, **options)
        if output is not None and not processes.rank():
            model.save(output)
            print(f"{model}: {output}")


def evaluate(
    context: Context,
    task: TaskName,
    sources: Sources,
    *,
    mapping: MapFlags,
    engine: Engines = None,
    model: Annotated[
        list[Path] | None,
        Option(help="Score this saved model; alone, on all of TRIPS. Repeatable."),
    ] = None,
    test: Annotated[
        list[str] | None,
        Option(metavar="TRIPS", help="Score on these trips, and fit on all of TRIPS. Repeatable."),
    ] = None,
    predictions: Annotated[
        Path | None,
        Option(metavar="OUT", help="Write each prediction with its errors, as a table."),
    ] = None,
    as_json: Json = False,
    exam: Annotated[
        str | None, Option(help="One protocol. [default: all; with trajmllm, the main one]")
    ] = None,
    sample: Annotated[
        int | None, Option(help="The most test trips. [default: all; with trajmllm, 200]")
    ] = None,
    labels: Labels = None,
    export_requests: ExportRequests = None,
    seed: Seed = 0,
    options: EvaluateFlags,
    reading: ReadFlags,
) -> None:
    """Score engines, saved models and baselines on held-out trips."""
    names = engine or ([] if model else ["auto"])
    _share_if_neural(context, engines := engines_named(names))
    from waylore import api
    from waylore._io.tables import check_table_path, is_layer, write_table
    from waylore.workflows.analyze import as_json as json_text

    mapping.require_for(task)
    if export_requests and (model or predictions or not _any_paid(engines)):
        raise InputError(
            "--export-requests needs --engine trajmllm, and no --model or --predictions."
        )
    if predictions is not None:
        check_table_path(
            predictions, [*sources, *(test or ()), *mapping.files, *filter(None, [labels])]
        )
        if is_layer(predictions):
            raise InputError("--predictions writes a .parquet or .csv file.")
    models = [_model(task, folder, None, {}) for folder in model or ()]
    trips, held_out = reading.trips(sources), reading.trips(test) if test else None
    city = _city(mapping, models, engines, trips, *([] if held_out is None else [held_out]))
    options |= {"test": held_out, "exam": exam, "sample": sample, "labels": labels}
    options |= {"seed": seed, "jobs": mapping.jobs}
    if export_requests:
        print(*api.export_exam(task, trips, city, output=export_requests, **options), sep="\n")
        return
    given: object = [*names, *models]
    if model and len(models) > 1:
        given = {name: name for name in names} | dict(zip(map(str, model), models, strict=True))
    evaluation = api.evaluate(task, trips, city, engine=given, **options)
    if not processes.rank():
        if predictions is not None:
            write_table(evaluation.predictions, predictions)
        print(json_text(evaluation.as_dict()) if as_json else evaluation)


def predict(
    task: TaskName,
    sources: Sources,
    output: Annotated[
        Path | None, Option("--output", "-o", help=".parquet, .csv, .xlsx, .geojson or .gpkg.")
    ] = None,
    *,
    mapping: MapFlags,
    model: ModelFolder = None,
    engine: Unfitted = None,
    asked: TaskFlags,
    cluster: Cluster = None,
    export_requests: ExportRequests = None,
    options: PredictFlags,
    reading: ReadFlags,
) -> None:
    """Answer a task for each trip."""
    from waylore._io.tables import check_table_path
    from waylore.model.inputs import paths_among

    mapping.require_for(task)
    if (output is None) == (export_requests is None):
        raise InputError("Pass either -o OUT or --export-requests.")
    if output is not None:
        lists = (value for value in asked.values() if isinstance(value, list))
        check_table_path(output, paths_among(sources, mapping.files, *lists))
    picked = _model(task, model, engine, options)
    trips, city = _read(picked, sources, asked, reading, mapping)
    if export_requests is not None:
        print(*picked.export_requests(trips, city, output=export_requests, **asked), sep="\n")
    elif output is not None:
        print(picked.predict_to_file(trips, city, output=output, cluster=cluster, **asked))


def embed(
    sources: Sources,
    output: Annotated[Path, Option("--output", "-o", help=".parquet, .csv or .xlsx.")],
    model: Annotated[Path, Option(help="A folder that `fit --engine trajcogn` wrote.")],
    *,
    mapping: MapFlags,
    cluster: Cluster = None,
    reading: ReadFlags,
) -> None:
    """Write a vector for each trip."""
    from waylore import api
    from waylore._io.tables import check_table_path

    check_table_path(output, [*sources, *mapping.files])
    picked = api.load(model)
    if picked.task.needs_map:
        mapping.require()
    trips, city = _read(picked, sources, {}, reading, mapping)
    print(picked.embed_to_file(trips, city, output=output, cluster=cluster, jobs=mapping.jobs))


def explain(
    task: TaskName,
    sources: Sources,
    trip: Annotated[str, Option(metavar="ID", help="The trip to explain.")],
    output: Annotated[
        Path | None, Option("--output", "-o", help="An .html page to write, with the pictures.")
    ] = None,
    *,
    mapping: MapFlags,
    model: ModelFolder = None,
    engine: Unfitted = None,
    asked: TaskFlags,
    follow_up: Annotated[
        list[str] | None,
        Option(
            metavar="TEXT", help="News or a question for a chat engine's next answer. Repeatable."
        ),
    ] = None,
    options: PredictFlags,
    reading: ReadFlags,
) -> None:
    """Show one trip's answer, and what lies behind it."""
    from waylore.report.page import check_page_path

    mapping.require_for(task)
    if output is not None:
        check_page_path(output)
    picked = _model(task, model, engine, options)
    trips, city = _read(picked, sources, asked, reading, mapping)
    explained = picked.explain(trips, city, trip=trip, follow_ups=follow_up or (), **asked)
    print(explained)
    if output is not None:
        explained.save(output)
        print(f"\nWith pictures: {output}")


def detour_rates(
    sources: Sources,
    output: Annotated[Path, Option("--output", "-o", help=".parquet, .csv or .xlsx.")],
    *,
    mapping: MapFlags,
    model: Annotated[
        Path | None, Option(help="An anomaly model. [default: one fitted on TRIPS]")
    ] = None,
    reading: ReadFlags,
) -> None:
    """Write each driver's share of trips with a detour, and its interval."""
    from waylore._core.display import counted
    from waylore._io.tables import check_table_path, is_layer, write_table
    from waylore.workflows.detour_rates import detour_rates as rates_of

    mapping.require()
    if is_layer(output):
        raise InputError("Rates have no places to draw; write a .parquet or .csv file.")
    check_table_path(output, [*sources, *mapping.files])
    picked = None if model is None else _model("anomaly", model, None, {})
    trips = reading.trips(sources)
    city = _city(mapping, [picked] if picked else [], [], trips)
    rates = rates_of(trips, city, model=picked, jobs=mapping.jobs)
    write_table(rates, output)
    above = int(rates["above_fleet"].sum())
    print(f"{counted(len(rates), 'driver')}, {above:,} with more detours than the rest: {output}")


def _read(
    model: "Model", sources: list[str], asked: dict[str, Any], reading: ReadFlags, mapping: MapFlags
) -> "tuple[Trips, City | None]":
    """The trips and their map. `asked` gains `jobs`, and trips in place of their files' names."""
    from waylore.model.model import task_options, trips_options

    options = task_options(model.task, asked)
    trips = replace(reading, cut=reading.cut and options.cuts_logs).trips(sources)
    others = {name: reading.trips(files) for name, files in trips_options(options).items()}
    asked |= {**others, "jobs": mapping.jobs}
    return trips, _city(mapping, [model], [], trips, *others.values())


def _city(
    mapping: MapFlags, models: "list[Model]", engines: "list[Engine]", *trips: "Trips"
) -> "City | None":
    """The map round all these trips, by default in the models' own profile."""
    from waylore.trips import Trips

    for model in models:
        engines = [*engines, *(member.engine for member in model.pipeline.members)]
        if model.pipeline.coverage is not None:
            mapping = replace(mapping, profile=mapping.profile or model.pipeline.coverage.profile)
    return mapping.city(trips[0] if len(trips) == 1 else Trips.join(trips), engines)


def _model(task: str, folder: Path | None, engine: str | None, options: dict[str, Any]) -> "Model":
    from waylore import api
    from waylore.tasks import find_task

    if folder is None and engine is not None:
        return api.unfitted(task, engine, **options)
    if folder is None or engine is not None:
        raise InputError(
            "Pass either --model MODEL or, to answer without one, --engine; but not both."
        )
    model, named = api.load(folder, **options), find_task(task)
    if model.task.name != named.name:
        raise ModelError(f"{folder} is a model for {model.task.name}, not for {named.name}.")
    if model.task != named:
        raise ModelError(f"{task} has changed since {folder} was fitted. Fit it again.")
    return model


def _any_paid(engines: "list[Engine]") -> bool:
    return any(engine.costs_money for engine in engines)


def _share_if_neural(context: Context, engines: "list[Engine]") -> None:
    """Only a neural engine gains from a launcher's processes, and each would pay for replies."""
    if _any_paid(engines) or not any(engine.is_neural for engine in engines):
        leave_to_main_process(context)


def leave_to_main_process(context: Context) -> None:
    """Under a launcher, end every process but the main one."""
    if processes.rank():
        raise Exit
    if processes.count() > 1:
        logging.getLogger("waylore").info(
            "Only fit and evaluate with a neural engine use several processes; this runs in one."
        )
        context.with_resource(processes.alone())
