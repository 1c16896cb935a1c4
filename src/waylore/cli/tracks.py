"""`inspect`, `match`, `speeds`, `analyze`, `demo` and `download`."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Annotated

from typer import Argument, Option, Typer

from waylore._core.flag_names import with_flags
from waylore.cli.options import (
    AnalyzeFlags,
    Cluster,
    Engines,
    Folder,
    Json,
    MapFlags,
    ReadFlags,
    Seed,
    Sources,
    SpeedFlags,
    Table,
    engines_named,
)
from waylore.errors import InputError


def inspect(sources: Sources, *, as_json: Json = False, reading: ReadFlags) -> None:
    """Say what was read, inferred and dropped."""
    from waylore.trips.model import summarise

    trips = reading.trips(sources)
    found = summarise(trips)
    if as_json:
        print(json.dumps(found, indent=1))
        return
    lines = [
        ("trips", f"{found['trips']:,}"),
        ("rows", f"{found['rows_kept']:,} kept of {found['rows_read']:,} read"),
        *(("dropped", f"{count:,} {reason}") for reason, count in found["dropped"].items()),
        ("period", f"{found['start']} to {found['end']}" if found["start"] else "no times"),
        ("area", f"{trips.box} ({found['timezone']})"),
        *((subject, with_flags(text)) for subject, text in found["inferred"].items()),
    ]
    width = max(len(subject) for subject, _ in lines)
    print("\n".join(f"{subject:{width}}  {finding}" for subject, finding in lines))


def match(
    sources: Sources,
    output: Folder,
    *,
    mapping: MapFlags,
    model: Annotated[
        Path | None, Option(help="A folder that `fit recovery` wrote: prefer its fleet's routes.")
    ] = None,
    cluster: Cluster = None,
    reading: ReadFlags,
) -> None:
    """Put trips on roads: fixes, traversals and routes."""
    from waylore._io.files import check_folder
    from waylore.model.files import read_pipeline
    from waylore.model.inputs import as_dataset
    from waylore.workflows.matches import route_learner, save_matches

    mapping.require()
    check_folder(output, "matches")
    pipeline = None if model is None else read_pipeline(model)
    if pipeline is not None:
        route_learner(pipeline)  # refuses another task's model before any trips are read
        if pipeline.coverage is not None:
            mapping = replace(mapping, profile=mapping.profile or pipeline.coverage.profile)
    trips = reading.trips(sources)
    data = as_dataset(trips, mapping.city(trips), mapping.jobs)
    print(save_matches(data, output, cluster, pipeline))


def speeds(
    sources: Sources,
    output: Table,
    *,
    mapping: MapFlags,
    options: SpeedFlags,
    cluster: Cluster = None,
    reading: ReadFlags,
) -> None:
    """Observed speeds by road and hour, their change between periods, or a street's times."""
    from waylore.workflows.speeds import checked_options, speeds

    mapping.require()
    checked_options(options, output, [*sources, *mapping.files])
    trips = reading.trips(sources)
    table = speeds(
        trips, mapping.city(trips), output=output, cluster=cluster, jobs=mapping.jobs, **options
    )
    share = ""
    if options.get("osrm") and len(table):
        predicted = len(table.filter(observed=False))
        share = f" ({predicted:,} predicted, {predicted / len(table):.0%})"
    print(f"{len(table):,} rows{share}: {output}")


def analyze(
    sources: Sources,
    output: Folder,
    *,
    mapping: MapFlags,
    engine: Engines = None,
    sample: Annotated[
        int | None,
        Option(
            help="Detours for --llm to review, and trips to score trajmllm on. [default: 30 and 10]"
        ),
    ] = None,
    seed: Seed = 0,
    options: AnalyzeFlags,
    reading: ReadFlags,
) -> None:
    """Match trips, evaluate every task, and write a report."""
    from waylore import api
    from waylore._io.files import check_folder

    mapping.require()
    check_folder(output, "an analysis")
    names = engine or ["auto"]
    engines, trips = engines_named(names, chat="llm" in options), reading.trips(sources)
    options |= {"engine": names, "sample": sample, "seed": seed, "jobs": mapping.jobs}
    print(api.analyze(trips, mapping.city(trips, engines), output=output, **options))


def demo(
    output: Folder = Path("waylore-demo"),
    budget: Annotated[str, Option(help="Wall time for all neural training.")] = "45s",
    seed: Seed = 0,
) -> None:
    """Run analyze on simulated trips and a real map."""
    from waylore.workflows.demo.run import run_demo

    print(run_demo(output, budget, seed))


download = Typer(no_args_is_help=True, help="Fetch public trips, or a map for yours.")

Mirror = Annotated[
    str | None, Option(metavar="URL", help="Another server, with the same paths as the usual one.")
]


@download.command()
def porto(
    output: Annotated[
        Path | None, Option("--output", "-o", help="A .csv file or a folder. [default: porto.csv]")
    ] = None,
    mirror: Mirror = None,
) -> None:
    """Fetch 1.7 million taxi trips from UCI: 0.5 GB to download, 1.9 GB unpacked."""
    from waylore.datasets import download_porto

    print(download_porto(output, mirror=mirror))


@download.command("map")
def extract(
    # A shell turns `--for *.gpx` into one value of the option, and arguments.
    more: Annotated[list[str] | None, Argument(metavar="TRIPS", hidden=True)] = None,
    *,
    sources: Annotated[
        list[str] | None, Option("--for", metavar="TRIPS", help="Track files, folders or globs.")
    ] = None,
    output: Annotated[
        Path | None,
        Option("--output", "-o", help="A .pbf file or a folder. [default: REGION.osm.pbf]"),
    ] = None,
    region: Annotated[
        str | None, Option(metavar="ID", help="Fetch this extract, such as us/california.")
    ] = None,
    mirror: Mirror = None,
    reading: ReadFlags,
) -> None:
    """Fetch the smallest Geofabrik extract that covers the trips. No position is sent."""
    from waylore.datasets import download_map
    from waylore.trips.options import UNTIMED

    named = [*(sources or ()), *(more or ())]
    if not named and region is None:
        raise InputError("Pass --for TRIPS, or --region ID.")
    columns = [*(f"{role}=" for role in UNTIMED), *(reading.column or ())]
    trips = replace(reading, column=columns).trips(named) if named else None
    print(download_map(trips, output, region=region, mirror=mirror))
