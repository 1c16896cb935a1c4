"""The page of `roads evaluate`."""

import numpy as np
import polars as pl

from waylore.city import City
from waylore.report.roads import contents
from waylore.report.roads.contents import LISTED, Bars, Contents, Table, View
from waylore.report.wording import Finding, Tile, percent
from waylore.roads.classes.evaluation import cross_validate
from waylore.roads.graph import road_graph
from waylore.roads.labels import CLASSES, scored_pieces, tagged_classes
from waylore.roads.splits import folds

_SPLITS = {"blocks": "1 km blocks held out", "random": "Pieces held out at random"}


def score_contents(scores: pl.DataFrame, city: City, seed: int) -> Contents:
    """The scores, and where the classifier errs on blocks that it has not seen."""
    scores = scores.with_columns(
        test=pl.coalesce("In " + pl.col("city"), pl.col("split").replace(_SPLITS)),
        name=pl.concat_str("model", pl.col("samples"), separator=", K = ", ignore_nulls=True),
    )
    roads = _held_out(city, seed)
    own = scores.filter(model="classify").sort(pl.col("split") != "blocks", maintain_order=True)
    tiles = [
        Tile(
            row["test"],
            f"{row['macro_f1']:.3f}",
            [
                f"macro-F1 of classify on {row['pieces']:,} pieces",
                f"Accuracy {percent(row['accuracy'])}",
            ],
        )
        for row in own.iter_rows(named=True)
    ]
    bars = [
        Bars(
            f"{test}: macro-F1",
            [(name, f"{f1:.3f}", f1) for name, f1 in part.select("name", "macro_f1").rows()],
        )
        for (test,), part in scores.sort(pl.col("split") != "blocks", maintain_order=True).group_by(
            "test", maintain_order=True
        )
    ]
    wrong = roads.filter(pl.col("tag") != pl.col("answer"))
    right = percent(len(roads) - len(wrong), len(roads))
    findings = [
        Finding(
            f"In unseen parts of this map, {right} of pieces get their tagged class.",
            "Go by the blocks: a random split lets a model copy the class "
            "of the next piece of the same street.",
        ),
        *_commonest_error(wrong),
        Finding(
            "These scores have no intervals.",
            "Each is from one run, and embeddings are scored on other pieces than the classifier, "
            "so a small gap ranks nothing.",
        ),
    ]
    table = Table(
        "Every score",
        ["Model", "Test", "Pieces", "Macro-F1", "Accuracy"],
        [
            [name, test, f"{pieces:,}", f"{f1:.3f}", percent(accuracy)]
            for name, test, pieces, f1, accuracy in scores.select(
                "name", "test", "pieces", "macro_f1", "accuracy"
            ).rows()
        ],
    )
    note = "Pieces of held-out blocks, by their tag (rows) and the classifier's answer (columns)."
    confusion = contents.confusion(
        "Confusion", note, roads.select("tag", "answer"), CLASSES, CLASSES
    )
    views = [
        _error_view(roads),
        contents.categories(
            "Answers",
            "The class given while the road's block was held out.",
            roads,
            "answer",
            CLASSES,
        ),
        contents.categories("Tags", "The class that the map gives.", roads, "tag", CLASSES),
    ]
    facts = roads.select("piece", pl.col("answer").alias("Answer when held out"))
    notes = ["One piece is scored, and coloured, for each stretch between two streets."]
    return Contents(
        "Scores for road classes",
        tiles,
        findings,
        bars[0],
        views,
        facts,
        [confusion, table, *bars[1:]],
        notes,
    )


def _held_out(city: City, seed: int) -> pl.DataFrame:
    pieces, names = scored_pieces(city), pl.Series(CLASSES)
    answers = cross_validate(city, folds(road_graph(city), pieces, "blocks", seed), seed)
    return pl.DataFrame(
        {
            "piece": pieces,
            "way_id": city.way_ids[2 * pieces],
            "length_m": city.network.length_m[2 * pieces],
            "tag": names.gather(tagged_classes(city)[pieces]),
            "answer": names.gather(answers["classify"]),
        }
    )


def _commonest_error(wrong: pl.DataFrame) -> list[Finding]:
    pairs = wrong.group_by("tag", "answer").len().sort(-pl.col("len").cast(int), "tag", "answer")
    return [
        Finding(
            f"The commonest error is {tag} taken for {answer}.",
            f"It makes up {percent(count, len(wrong))} of {len(wrong):,} errors.",
        )
        for tag, answer, count in pairs.head(1).rows()
    ]


def _error_view(roads: pl.DataFrame) -> View:
    tag, answer = (
        roads[name].cast(pl.Enum(CLASSES)).to_physical().to_numpy().astype(int)
        for name in ("tag", "answer")
    )
    apart = np.abs(tag - answer)
    wrong = roads.with_columns(apart=apart).filter(pl.col("apart") > 0)
    worst = contents.ways(wrong.sort("apart", "length_m", descending=True)).head(LISTED)
    return View(
        "Errors",
        "Where the classifier missed the tag of a held-out block, the furthest off first.",
        [
            contents.Style("Two or more classes off", "#a50026", 3.4),
            contents.Style("One class off", "#e69f00", 2.6),
            contents.Style("Right", "#9ecae1", 1.4),
        ],
        roads["piece"].to_numpy(),
        2 - apart.clip(0, 2),
        [
            (way["pieces"], f"tagged {way['tag']}, taken for {way['answer']}")
            for way in worst.iter_rows(named=True)
        ],
    )
