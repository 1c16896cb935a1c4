"""`fit` and `evaluate`."""

from typing import Annotated

from typer import Context, Option

from waylore._core import processes
from waylore.cli.asking import (
    ASKING,
    ExportRequests,
    ImportReplies,
    Labels,
    Refining,
    Showing,
    chosen,
)
from waylore.cli.chat import Chatting
from waylore.cli.launching import share_if_trained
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
from waylore.errors import InputError


@with_groups
def fit(
    context: Context,
    task: TaskName,
    sources: Sources,
    output: Folder,
    *,
    mapping: Mapping,
    engine: Annotated[str, Option(help="auto, classic, trajcogn or trajmllm.")] = "auto",
    labels: Labels = None,
    training: Training,
    refining: Refining,
    showing: Showing,
    chatting: Chatting,
    reading: Reading,
) -> None:
    """Fit a model for a task."""
    share_if_trained(context, [engine])
    from waylore import api
    from waylore._io.files import check_folder
    from waylore.engines.common.checkpoints import checkpoints_held

    mapping.require_for(task)
    check_folder(output, "a model")
    trips = reading.trips(sources)
    city = mapping.city(trips, pictured=engine == ASKING)
    options = chosen(training, refining, showing, chatting)
    options |= {"labels": labels, "jobs": mapping.jobs}
    with checkpoints_held():
        model = api.fit(task, trips, city, engine=engine, **options)
        if not processes.rank():
            model.save(output)
            print(f"{model}: {output}")


@with_groups
def evaluate(
    context: Context,
    task: TaskName,
    sources: Sources,
    *,
    mapping: Mapping,
    engine: Engines = None,
    as_json: Json = False,
    exam: Annotated[
        str | None, Option(help="One protocol. [default: all; with trajmllm, the main one]")
    ] = None,
    sample: Annotated[
        int | None, Option(help="The most test trips. [default: all; with trajmllm, 200]")
    ] = None,
    labels: Labels = None,
    export_requests: ExportRequests = None,
    import_replies: ImportReplies = None,
    training: Training,
    refining: Refining,
    showing: Showing,
    chatting: Chatting,
    reading: Reading,
) -> None:
    """Score engines and baselines on held-out trips."""
    share_if_trained(context, engines := engine or ["auto"])
    from waylore import api
    from waylore.analysis import main_job

    mapping.require_for(task)
    if export_requests and (ASKING not in engines or import_replies):
        raise InputError("--export-requests needs --engine trajmllm, and no --import-replies.")
    trips = reading.trips(sources)
    city = mapping.city(trips, pictured=ASKING in engines)
    options = chosen(training, refining, showing, chatting)
    options |= {"exam": exam, "sample": sample, "labels": labels, "jobs": mapping.jobs}
    if export_requests:
        print(*api.export_exam(task, trips, city, output=export_requests, **options), sep="\n")
        return
    options["import_replies"] = import_replies
    evaluation = api.evaluate(task, trips, city, engine=engines, **options)
    if not processes.rank():
        print(main_job.as_json(evaluation.as_dict()) if as_json else evaluation)
