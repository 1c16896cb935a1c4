"""`predict`, `embed` and `explain`."""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from typer import Option

from waylore.cli.asking import (
    ASKING,
    ExportRequests,
    ImportReplies,
    Showing,
    Without,
    chosen,
)
from waylore.cli.chat import Chatting
from waylore.cli.options import (
    Cluster,
    Mapping,
    Reading,
    Sources,
    TaskName,
    with_groups,
)
from waylore.errors import InputError, ModelError

if TYPE_CHECKING:
    from waylore.analysis.model import Model


ModelFolder = Annotated[Path | None, Option(help="A folder that `fit` or `analyze` wrote.")]
Unfitted = Annotated[
    str | None, Option(help="With no model: classic, from physical priors, or trajmllm.")
]
Horizon = Annotated[
    Literal["near", "any"], Option(help="destination: about five fixes from the end, or any stage.")
]


@with_groups
def predict(
    task: TaskName,
    sources: Sources,
    output: Annotated[
        Path | None, Option("--output", "-o", help=".parquet, .csv, .geojson or .gpkg.")
    ] = None,
    *,
    mapping: Mapping,
    model: ModelFolder = None,
    engine: Unfitted = None,
    horizon: Horizon = "near",
    among: Annotated[list[str] | None, Option(help="similar: search these trips.")] = None,
    top: Annotated[int, Option(min=1, help="similar: matches for each trip.")] = 10,
    legs: Annotated[bool, Option("--legs", help="mode: cut tracks into legs first.")] = False,
    cluster: Cluster = None,
    export_requests: ExportRequests = None,
    import_replies: ImportReplies = None,
    without: Without = None,
    showing: Showing,
    chatting: Chatting,
    reading: Reading,
) -> None:
    """Answer a task for each trip."""
    from waylore._io.tables import check_table_path
    from waylore.trips import Trips

    mapping.require_for(task)
    if (output is None) == (export_requests is None) or (export_requests and import_replies):
        raise InputError("Pass either -o OUT, with any --import-replies, or --export-requests.")
    if output is not None:
        check_table_path(output, [*sources, *(among or ()), *mapping.files])
    options = chosen(showing, chatting) | {"without": without, "import_replies": import_replies}
    picked = _model(task, model, engine, options)
    trips = replace(reading, cut=reading.cut and not legs).trips(sources)
    others = reading.trips(among) if among else None
    around = trips if others is None else Trips.join([trips, others])
    city = _for_model(mapping, picked).city(around, pictured=picked.engine == ASKING)
    asked: dict[str, Any] = {"horizon": horizon, "legs": legs, "jobs": mapping.jobs}
    if export_requests is not None:
        print(*picked.export_requests(trips, city, output=export_requests, **asked), sep="\n")
    elif output is not None:
        asked |= {"among": others, "top": top, "cluster": cluster}
        print(picked.predict_to_file(trips, city, output=output, **asked))


@with_groups
def embed(
    sources: Sources,
    output: Annotated[Path, Option("--output", "-o", help=".parquet or .csv.")],
    model: Annotated[Path, Option(help="A folder that `fit --engine trajcogn` wrote.")],
    *,
    mapping: Mapping,
    cluster: Cluster = None,
    reading: Reading,
) -> None:
    """Write a vector for each trip."""
    from waylore._io.tables import check_table_path
    from waylore.analysis.model_files import load_model

    check_table_path(output, [*sources, *mapping.files])
    picked = load_model(model)
    mapping.require_for(picked.task.name)
    trips = reading.trips(sources)
    city = _for_model(mapping, picked).city(trips)
    print(picked.embed_to_file(trips, city, output=output, cluster=cluster, jobs=mapping.jobs))


@with_groups
def explain(
    task: TaskName,
    sources: Sources,
    trip: Annotated[str, Option(metavar="ID", help="The trip to explain.")],
    output: Annotated[
        Path | None, Option("--output", "-o", help="An .html page to write, with the pictures.")
    ] = None,
    *,
    mapping: Mapping,
    model: ModelFolder = None,
    engine: Unfitted = None,
    horizon: Horizon = "near",
    follow_up: Annotated[
        list[str] | None,
        Option(metavar="TEXT", help="trajmllm: news or a question after its answer; repeatable."),
    ] = None,
    without: Without = None,
    showing: Showing,
    chatting: Chatting,
    reading: Reading,
) -> None:
    """Show one trip's answer, and what lies behind it."""
    from waylore.analysis.explaining import check_page_path

    mapping.require_for(task)
    if output is not None:
        check_page_path(output)
    picked = _model(task, model, engine, chosen(showing, chatting) | {"without": without})
    trips = reading.trips(sources)
    city = _for_model(mapping, picked).city(trips, pictured=picked.engine == ASKING)
    explained = picked.explain(
        trips, city, trip=trip, follow_ups=follow_up or (), horizon=horizon, jobs=mapping.jobs
    )
    print(explained)
    if output is not None:
        explained.save(output)
        print(f"\nWith pictures: {output}")


def _for_model(mapping: Mapping, model: "Model") -> Mapping:
    if model.place is None:
        return mapping
    return replace(mapping, profile=mapping.profile or model.place.profile)


def _model(task: str, folder: Path | None, engine: str | None, options: dict[str, Any]) -> "Model":
    from waylore import api
    from waylore.tasks import find_task

    if folder is None and engine is not None:
        return api.unfitted(task, engine, **options)
    if folder is None or engine is not None:
        raise InputError(
            "Pass either --model MODEL, or --engine classic or trajmllm to answer without one."
        )
    model = api.load(folder, **options)
    named = find_task(task)
    if model.task.name != named.name:
        raise ModelError(f"{folder} is a model for {model.task.name}, not for {named.name}.")
    if getattr(model.task, "definition", None) != getattr(named, "definition", None):
        raise ModelError(f"{task} has changed since {folder} was fitted. Fit it again.")
    return model
