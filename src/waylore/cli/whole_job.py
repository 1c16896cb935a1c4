"""`demo` and `analyze`."""

from pathlib import Path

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
    from waylore.demo.run import run_demo

    print(run_demo(output, budget, seed))


@with_groups
def analyze(
    sources: Sources,
    output: Folder,
    *,
    mapping: Mapping,
    engine: Engines = None,
    training: Training,
    reading: Reading,
) -> None:
    """Match trips, try every task, and write a report."""
    from waylore import api
    from waylore.storage import check_folder

    mapping.require()
    check_folder(output, "an analysis")
    trips = reading.trips(sources)
    options = {"engine": engine or "auto", "jobs": mapping.jobs, **vars(training)}
    print(api.analyze(trips, mapping.city(trips), output=output, **options))
