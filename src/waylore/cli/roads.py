"""`roads fit`, `roads embed`, `roads classify` and `roads evaluate`, and their group."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option, Typer

from waylore.cli import alignment
from waylore.cli.options import Folder, Json, Seed, with_groups
from waylore.cli.road_options import (
    MAP_HELP,
    MapFile,
    Report,
    Roads,
    Table,
    check_output,
    check_report,
    write_report,
    write_roads,
)
from waylore.errors import InputError, OutputError

if TYPE_CHECKING:
    import polars as pl

app = Typer(no_args_is_help=True, help="Road embeddings, road classes, and other class systems.")

ModelFolder = Annotated[
    Path | None, Option(help="A folder that `roads fit` wrote. [default: fit one on this map]")
]
Pois = Annotated[Path | None, Option(help="A layer of points of interest to add to MAP.")]
Embeddings = Annotated[bool, Option(help="The encoder and its gate too, beside the classifier.")]


@dataclass(frozen=True)
class Encoding:
    """The encoder's settings; None leaves the library's."""

    text_model: Annotated[
        str | None, Option(help="Reads the POIs: a sentence-transformers hub name or folder.")
    ] = None
    samples: Annotated[
        int | None, Option(metavar="K", help="The most POIs and land uses for one road.")
    ] = None
    radius_m: Annotated[float | None, Option(help="How far from a road they may lie.")] = None
    width: Annotated[int | None, Option(help="The length of an embedding.")] = None
    steps: Annotated[int | None, Option(help="Training steps.")] = None

    def given(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if value is not None}


@app.command()
@with_groups
def fit(
    maps: Annotated[list[Path], Argument(metavar="MAP...", help=MAP_HELP)],
    output: Folder,
    *,
    embeddings: Embeddings = True,
    pois: Pois = None,
    encoding: Encoding,
    seed: Seed = 0,
    roads: Roads,
) -> None:
    """Fit a model of road classes and embeddings, for these maps or any other."""
    from waylore._io.files import check_folder
    from waylore.roads import api

    check_folder(output, "a model")
    cities = [roads.city(path, pois) for path in maps]
    model = api.fit(cities, embeddings=embeddings, seed=seed, **encoding.given())
    model.save(output)
    print(f"{model}: {output}")


@app.command()
@with_groups
def embed(
    source: MapFile,
    output: Table,
    *,
    model: ModelFolder = None,
    gated: Annotated[
        bool, Option("--gated", help="Use only the context that the gate admits.")
    ] = False,
    weights: Annotated[
        Path | None, Option(help="A table to write too: which POIs mattered for each road.")
    ] = None,
    report: Report = None,
    pois: Pois = None,
    encoding: Encoding,
    seed: Seed = 0,
    roads: Roads,
) -> None:
    """Write a vector for each segment."""
    from waylore.roads import api

    check_report(report)
    for path in filter(None, (output, weights)):
        check_output(path, source, model, pois)
    if weights and weights.expanduser().resolve() == output.expanduser().resolve():
        raise OutputError("--weights and --output name the same file; give each its own.")
    if model and encoding.given():
        raise InputError("A fitted model's settings are fixed: give them to `roads fit`.")
    chosen = api.load(model) if model else None
    city = roads.city(source, pois)
    chosen = chosen or api.fit_embeddings(
        city, gate=gated or bool(weights), seed=seed, **encoding.given()
    )
    if weights:
        table = chosen.weights(city)
        write_roads(table, weights, city)
        print(f"{len(table):,} links from a road to its context: {weights}")
    table = chosen.embed(city, gated=gated, geometry=output.suffix.lower() != ".csv")
    write_roads(table, output, city)
    print(f"{len(table):,} segments: {output}")
    write_report(table, report, city, seed)


@app.command()
@with_groups
def classify(
    source: MapFile,
    output: Table,
    *,
    model: ModelFolder = None,
    report: Report = None,
    seed: Seed = 0,
    roads: Roads,
) -> None:
    """Give each street a class, and mark the tags that look wrong."""
    from waylore.roads import api

    check_output(output, source, model)
    check_report(report)
    chosen, city = api.load(model) if model else None, roads.city(source)
    table = api.classify(city, chosen, seed=seed)
    write_roads(table, output, city)
    untagged, suspect = (
        table["way_id"].filter(marked).n_unique()
        for marked in (table["tagged_class"].is_null(), table["suspect"])
    )
    print(
        f"{len(table):,} segments of {table['way_id'].n_unique():,} ways "
        f"({untagged:,} untagged, {suspect:,} suspect): {output}"
    )
    write_report(table, report, city, seed)


@app.command()
@with_groups
def evaluate(
    source: MapFile,
    *,
    test: Annotated[
        list[Path] | None, Option(metavar="MAP", help="Another city to score on; repeatable.")
    ] = None,
    sweep: Annotated[
        str | None, Option(metavar="K,K,...", help="Train and score an encoder for each K too.")
    ] = None,
    embeddings: Embeddings = True,
    as_json: Json = False,
    report: Report = None,
    pois: Pois = None,
    encoding: Encoding,
    seed: Seed = 0,
    roads: Roads,
) -> None:
    """Score road class on held-out roads, at random and by 1 km blocks, and in other cities."""
    import json

    from waylore.roads import api

    check_report(report)
    try:
        sizes = [int(size) for size in sweep.split(",")] if sweep else []
    except ValueError as error:
        raise InputError(f"--sweep takes whole numbers, such as 1,8,64; not {sweep!r}.") from error
    city = roads.city(source, pois)
    others = {str(path): roads.city(path, whole=True) for path in test or ()}
    options = {"embeddings": embeddings, "sweep": sizes, "seed": seed, **encoding.given()}
    scores = api.evaluate(city, others, **options)
    print(json.dumps(scores.to_dicts(), indent=1) if as_json else _as_text(scores))
    write_report(scores, report, city, seed)


for command in (alignment.align, alignment.evaluate_alignment, alignment.map_labels):
    app.command()(command)


def _as_text(scores: "pl.DataFrame") -> str:
    lines = [f"{'Model':<14}{'K':>5}  {'Split':<9}{'Pieces':>8}{'Macro-F1':>10}{'Accuracy':>10}"]
    for model, samples, split, city, pieces, macro_f1, accuracy in scores.iter_rows():
        start = f"{model:<14}{'' if samples is None else samples:>5}  {split:<9}"
        lines.append(
            f"{start}{pieces:>8,}{macro_f1:>10.3f}{accuracy:>10.1%}  {city or ''}".rstrip()
        )
    return "\n".join(lines)
