"""`demo` and `analyze`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from waylore.cli.asking import ASKING, chosen
from waylore.cli.chat import Chatting
from waylore.cli.options import (
    Budget,
    Engines,
    Folder,
    Mapping,
    Reading,
    Seed,
    Sources,
    Training,
    with_groups,
)


def demo(output: Folder = Path("waylore-demo"), budget: Budget = "45s", seed: Seed = 0) -> None:
    """Run the main job on simulated trips and a real map."""
    from waylore.workflows.demo.run import run_demo

    print(run_demo(output, budget, seed))


@with_groups
def analyze(
    sources: Sources,
    output: Folder,
    *,
    mapping: Mapping,
    engine: Engines = None,
    sample: Annotated[
        int | None, Option(help="trajmllm: trips to ask about for each task. [default: 10]")
    ] = None,
    training: Training,
    chatting: Chatting,
    reading: Reading,
) -> None:
    """Match trips, try every task, and write a report."""
    from waylore import api
    from waylore._io.files import check_folder

    mapping.require()
    check_folder(output, "an analysis")
    trips, engines = reading.trips(sources), engine or ["auto"]
    city = mapping.city(trips, pictured=ASKING in engines)
    options = {"sample": sample, "jobs": mapping.jobs, **chosen(training, chatting)}
    print(api.analyze(trips, city, output=output, engine=engines, **options))
