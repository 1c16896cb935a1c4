"""`roads align`, `roads evaluate-alignment` and `roads map-labels`."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

from waylore.cli.chat import Chatting
from waylore.cli.options import Json, Seed, with_groups
from waylore.cli.road_options import (
    MapFile,
    Report,
    Roads,
    Table,
    check_output,
    check_report,
    write_report,
    write_roads,
)

_LIST = "fhwa, osm, or a CSV file with label and description."


@dataclass(frozen=True)
class Aligning:
    """Which classes to use, and what is known of them."""

    to: Annotated[str, Option(metavar="fhwa|FILE", help=f"The classes to give: {_LIST}")]
    labels: Annotated[
        Path | None, Option(metavar="LINES", help="A line layer that has some roads' classes.")
    ] = None
    label_column: Annotated[str | None, Option(help="The column of --labels with the classes.")] = (
        None
    )
    source: Annotated[
        str,
        Option("--from", metavar="FILE", help="Describes the classes of a map that is not OSM's."),
    ] = "osm"
    seed: Seed = 0


@with_groups
def align(
    map_file: MapFile,
    output: Table,
    aligning: Aligning,
    roads: Roads,
    chatting: Chatting,
    method: Annotated[
        Literal["streets", "paper"], Option(help="paper is the two-layer classifier on DeepWalk.")
    ] = "streets",
    report: Report = None,
) -> None:
    """Label every road in an agency's classes, with few verified labels or none."""
    from waylore.roads import alignment

    check_output(output, map_file, aligning.to, aligning.source, aligning.labels)
    check_report(report)
    chat, city = chatting.settings(), roads.city(map_file)
    table = alignment.align(city, **vars(aligning), method=method, chat=chat)
    write_roads(table, output, city)
    counts = table["label"].value_counts(sort=True).rows()
    print(f"{len(table):,} segments ({', '.join(f'{n:,} {c}' for c, n in counts)}): {output}")
    write_report(table, report, city, aligning.seed)


@with_groups
def evaluate_alignment(
    map_file: MapFile,
    aligning: Aligning,
    roads: Roads,
    chatting: Chatting,
    draws: Annotated[int, Option(min=1, help="Random draws of labels for each fold.")] = 1,
    as_json: Json = False,
) -> None:
    """Score alignment and its baselines on --labels, using 100, 10, 1 and 0.1% of them."""
    from waylore.roads import alignment

    chat = chatting.settings()
    scores = alignment.evaluate_alignment(
        roads.city(map_file), **vars(aligning), draws=draws, chat=chat
    )
    print(json.dumps(scores.to_dicts(), indent=1) if as_json else alignment.score_table(scores))


@with_groups
def map_labels(
    source: Annotated[str, Argument(metavar="FROM", help=f"The labels to place: {_LIST}")],
    to: Annotated[str, Option(metavar="FILE", help=f"The labels to choose from: {_LIST}")],
    chatting: Chatting,
    output: Annotated[
        Path | None, Option("--output", "-o", help=".csv or .parquet. [default: print CSV]")
    ] = None,
) -> None:
    """Map any list of labels onto another, such as two sets of POI categories."""
    from waylore._io.tables import for_spreadsheets, write_table
    from waylore.roads import alignment

    if output:
        check_output(output, source, to)
    table = alignment.map_labels(source, to, chat=chatting.settings())
    if output:
        write_table(table, output)
    print(
        f"{len(table):,} labels: {output}"
        if output
        else for_spreadsheets(table).write_csv().rstrip()
    )
