"""The `roads` commands."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from typer import Argument, Option, Typer

import waylore as wl
from waylore.cli.options import ChatFlags, Folder, Json, Seed, Table, chat_settings
from waylore.errors import InputError, OutputError

if TYPE_CHECKING:
    import polars as pl

_MAP_HELP = "An OSM extract, or a layer of road lines."
MapFile = Annotated[Path, Argument(metavar="MAP", help=_MAP_HELP)]
Report = Annotated[
    Path | None, Option(metavar="PAGE.html", help="Also write a page with a map of the results.")
]

app = Typer(no_args_is_help=True, help="Road embeddings, road classes, and other class systems.")

ModelFolder = Annotated[
    Path | None, Option(help="A folder that `roads fit` wrote. [default: fit one on this map]")
]
Pois = Annotated[Path | None, Option(help="A layer of points of interest to add to MAP.")]
Embeddings = Annotated[bool, Option(help="Include the encoder and its gate.")]
Target = Annotated[
    Literal["highway", "maxspeed", "lanes", "surface"],
    Option(help="The tag to predict: highway for the class, or another to fill in."),
]

_TAXONOMY_HELP = "fhwa, osm, or a CSV file with label and description."


@dataclass(frozen=True)
class RoadMapOptions:
    """How the `roads` commands read a map."""

    box: Annotated[
        str | None, Option(metavar="W,S,E,N", help="Read only this part of MAP, in degrees.")
    ] = None
    jobs: Annotated[int | None, Option(min=1, help="Threads. [default: one for each core]")] = None

    def city(self, path: Path, pois: Path | None = None, *, whole: bool = False) -> "wl.City":
        """Read a map, cropped to --box unless `whole`."""
        from waylore._core.geometry import Box

        try:
            box = None if whole or self.box is None else Box(*map(float, self.box.split(",")))
        except (TypeError, ValueError) as error:
            raise InputError(
                f"--box takes west,south,east,north, such as -8.7,41.1,-8.5,41.2; not {self.box!r}."
            ) from error
        return wl.read_city(path, around=box, pois=pois)


def _check_output(output: Path, *inputs: Path | str | None) -> None:
    """Before any work, refuse an output of unknown format or one that would replace an input."""
    from waylore._io.tables import check_table_path

    check_table_path(output, [path for path in inputs if path])


def _check_report(path: Path | None) -> None:
    """Before any work, refuse a report path that is not an HTML file's."""
    if path is not None:
        from waylore.report.page import check_page_path

        check_page_path(path)


def _write_report(table: "pl.DataFrame", path: Path | None, city: "wl.City", seed: int) -> None:
    """Write the report, if asked for. Its path is logged, so that JSON output stays valid."""
    if path is not None:
        from waylore._core.display import log

        wl.report_roads(table, city, path, seed=seed)
        log.info("Report: %s", path)


@dataclass(frozen=True)
class RoadEncoderOptions:
    """The encoder's settings. None keeps the library's default."""

    text_model: Annotated[
        str | None, Option(help="The sentence-transformers name or folder that encodes POIs.")
    ] = None
    samples: Annotated[
        int | None, Option(metavar="K", help="The most POIs and land uses linked to one road.")
    ] = None
    radius_m: Annotated[float | None, Option(help="Their search radius, in metres.")] = None
    width: Annotated[int | None, Option(help="The dimensions of an embedding.")] = None
    steps: Annotated[int | None, Option(help="Training steps.")] = None
    objective: Annotated[
        str | None, Option(metavar="context|paper", help="What the encoder learns to predict.")
    ] = None

    def given(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if value is not None}


@app.command()
def fit(
    maps: Annotated[list[Path], Argument(metavar="MAP...", help=_MAP_HELP)],
    output: Folder,
    *,
    embeddings: Embeddings = True,
    pois: Pois = None,
    encoding: RoadEncoderOptions,
    seed: Seed = 0,
    roads: RoadMapOptions,
) -> None:
    """Fit a model of road classes and embeddings, for these maps or any other."""
    from waylore._io.manifest import check_model_folder

    check_model_folder(output, "roads")
    cities = [roads.city(path, pois) for path in maps]
    model = wl.roads.fit(cities, embeddings=embeddings, seed=seed, **encoding.given())
    model.save(output)
    print(f"{model}: {output}")


@app.command()
def embed(
    source: MapFile,
    output: Table,
    *,
    model: ModelFolder = None,
    gated: Annotated[
        bool, Option("--gated", help="Use only the context that the gate admits.")
    ] = False,
    weights: Annotated[
        Path | None, Option(help="Also write this table of each POI's weight for each road.")
    ] = None,
    report: Report = None,
    pois: Pois = None,
    encoding: RoadEncoderOptions,
    seed: Seed = 0,
    roads: RoadMapOptions,
) -> None:
    """Write a vector for each segment."""
    from waylore.roads.model import fit_embeddings

    _check_report(report)
    for path in filter(None, (output, weights)):
        _check_output(path, source, model, pois)
    if weights and weights.expanduser().resolve() == output.expanduser().resolve():
        raise OutputError("--weights and --output name the same file; give each its own.")
    if model and encoding.given():
        raise InputError("A fitted model's settings are fixed: give them to `roads fit`.")
    fitted = wl.roads.load(model) if model else None
    city = roads.city(source, pois)
    fitted = fitted or fit_embeddings(
        city, gate=gated or bool(weights), seed=seed, **encoding.given()
    )
    if weights:
        table = fitted.weights(city)
        wl.write_table(table, weights, city.credit)
        print(f"{len(table):,} links from a road to its context: {weights}")
    table = fitted.embed(city, gated=gated, geometry=output.suffix.lower() != ".csv")
    wl.write_table(table, output, city.credit)
    print(f"{len(table):,} segments: {output}")
    _write_report(table, report, city, seed)


@app.command()
def classify(
    source: MapFile,
    output: Table,
    *,
    target: Target = "highway",
    model: ModelFolder = None,
    report: Report = None,
    seed: Seed = 0,
    roads: RoadMapOptions,
) -> None:
    """Give each street a class, and mark the tags that look wrong; or fill in another tag."""
    _check_output(output, source, model)
    _check_report(report)
    fitted, city = wl.roads.load(model) if model else None, roads.city(source)
    table = wl.roads.classify(city, fitted, target=target, seed=seed)
    wl.write_table(table, output, city.credit)
    if target == "highway":
        marks = {"untagged": table["tagged_class"].is_null(), "suspect": table["suspect"]}
    else:
        unknown = ~table["way_id"].is_in(table.drop_nulls(target)["way_id"].implode())
        marks = {f"with {target} filled in": table["filled"], "with no answer": unknown}
    ways = table["way_id"]
    counts = ", ".join(f"{ways.filter(rows).n_unique():,} {name}" for name, rows in marks.items())
    print(f"{len(table):,} segments of {ways.n_unique():,} ways ({counts}): {output}")
    _write_report(table, report, city, seed)


@app.command()
def evaluate(
    source: MapFile,
    *,
    target: Target = "highway",
    test: Annotated[
        list[Path] | None, Option(metavar="MAP", help="Another city to score on; repeatable.")
    ] = None,
    sweep: Annotated[
        str | None, Option(metavar="K,K,...", help="Also score an encoder for each --samples K.")
    ] = None,
    embeddings: Embeddings = True,
    as_json: Json = False,
    report: Report = None,
    pois: Pois = None,
    encoding: RoadEncoderOptions,
    seed: Seed = 0,
    roads: RoadMapOptions,
) -> None:
    """Score road class on held-out roads, at random and by 1 km blocks, and in other cities."""
    _check_report(report)
    if report and target != "highway":
        raise InputError(f"The scores for {target} are in the --report of `roads classify`.")
    try:
        sizes = [int(size) for size in sweep.split(",")] if sweep else []
    except ValueError as error:
        raise InputError(f"--sweep takes whole numbers, such as 1,8,64; not {sweep!r}.") from error
    city = roads.city(source, pois)
    others = {str(path): roads.city(path, whole=True) for path in test or ()}
    options = {"embeddings": embeddings, "sweep": sizes, "seed": seed, **encoding.given()}
    scores = wl.roads.evaluate(city, others, target=target, **options)
    print(json.dumps(scores.to_dicts(), indent=1) if as_json else _format_scores(scores))
    _write_report(scores, report, city, seed)


def _format_scores(scores: "pl.DataFrame") -> str:
    lines = [f"{'Model':<14}{'K':>5}  {'Split':<9}{'Pieces':>8}{'Macro-F1':>10}{'Accuracy':>10}"]
    for model, samples, split, city, pieces, macro_f1, accuracy in scores.iter_rows():
        start = f"{model:<14}{'' if samples is None else samples:>5}  {split:<9}"
        lines.append(
            f"{start}{pieces:>8,}{macro_f1:>10.3f}{accuracy:>10.1%}  {city or ''}".rstrip()
        )
    return "\n".join(lines)


@dataclass(frozen=True)
class AlignmentOptions:
    """The source and target taxonomies, and the verified labels."""

    to: Annotated[str, Option(metavar="fhwa|FILE", help=f"The target classes: {_TAXONOMY_HELP}")]
    labels: Annotated[
        Path | None, Option(metavar="LINES", help="A line layer with verified classes.")
    ] = None
    label_column: Annotated[str | None, Option(help="The class column of --labels.")] = None
    source: Annotated[
        str,
        Option("--from", metavar="FILE", help="Describes the classes of a map that is not OSM's."),
    ] = "osm"
    seed: Seed = 0


@app.command()
def align(
    map_file: MapFile,
    output: Table,
    options: AlignmentOptions,
    roads: RoadMapOptions,
    chat_flags: ChatFlags,
    method: Annotated[
        Literal["streets", "paper"], Option(help="paper is an MLP on DeepWalk vectors.")
    ] = "streets",
    report: Report = None,
) -> None:
    """Label every road in an agency's classes, with few verified labels or none."""
    _check_output(output, map_file, options.to, options.source, options.labels)
    _check_report(report)
    chat, city = chat_settings(chat_flags), roads.city(map_file)
    table = wl.roads.align(city, **vars(options), method=method, chat=chat)
    wl.write_table(table, output, city.credit)
    counts = table["label"].value_counts(sort=True).rows()
    print(f"{len(table):,} segments ({', '.join(f'{n:,} {c}' for c, n in counts)}): {output}")
    _write_report(table, report, city, options.seed)


@app.command()
def evaluate_alignment(
    map_file: MapFile,
    options: AlignmentOptions,
    roads: RoadMapOptions,
    chat_flags: ChatFlags,
    draws: Annotated[int, Option(min=1, help="Random draws of labels for each fold.")] = 1,
    as_json: Json = False,
) -> None:
    """Score alignment and its baselines on --labels, using 100, 10, 1 and 0.1% of them."""
    from waylore.roads.alignment import score_table

    chat, city = chat_settings(chat_flags), roads.city(map_file)
    scores = wl.roads.evaluate_alignment(city, **vars(options), draws=draws, chat=chat)
    print(json.dumps(scores.to_dicts(), indent=1) if as_json else score_table(scores))


@app.command()
def map_labels(
    source: Annotated[str, Argument(metavar="FROM", help=f"The labels to map: {_TAXONOMY_HELP}")],
    to: Annotated[str, Option(metavar="FILE", help=f"The labels to choose from: {_TAXONOMY_HELP}")],
    chat_flags: ChatFlags,
    output: Annotated[
        Path | None, Option("--output", "-o", help=".csv or .parquet. [default: print CSV]")
    ] = None,
) -> None:
    """Map any list of labels onto another, such as two sets of POI categories."""
    from waylore._io.tables import for_spreadsheets

    if output:
        _check_output(output, source, to)
    table = wl.roads.map_labels(source, to, chat=chat_settings(chat_flags))
    if output:
        wl.write_table(table, output)
        print(f"{len(table):,} labels: {output}")
    else:
        print(for_spreadsheets(table).write_csv().rstrip())
