"""The pages on road classes, alignment, embeddings and scores.

Each takes finished results with a row for each piece, as `layout.by_piece` gives them.
"""

from typing import NamedTuple

import numpy as np
import polars as pl

from waylore._core.arrays import Floats, Ints
from waylore._core.display import as_distance, counted
from waylore.city import ROAD_CLASSES, City
from waylore.report.charts import PALETTE, Axis, Chart, Series
from waylore.report.roads.layout import (
    MAX_LISTED,
    UNSURE_BELOW,
    LegendRow,
    RoadBars,
    RoadMapView,
    RoadPage,
    RoadTable,
    as_percent,
    by_way,
    category_view,
    confusion_table,
    extent_tile,
    length_bars,
    length_share,
    probability_view,
)
from waylore.report.wording import Finding, Tile, percent
from waylore.roads.labels import CLASSES

_CAUTION = (
    "If the model was fitted on this map it has seen these tags, so agreement is no test of it. "
    "For that, use roads evaluate."
)

_MOST_TABULATED = 20

EMBEDDING_COLUMNS = pl.selectors.matches(r"^e\d+$")
_MAX_PLOTTED = 3_000

_SPLITS = {"blocks": "1 km blocks held out", "random": "Pieces held out at random"}


def class_page(roads: pl.DataFrame) -> RoadPage:
    """Classes, suspect tags, probabilities and the confusion with the map's tags."""
    tagged = roads.drop_nulls("tagged_class")
    untagged = roads.filter(pl.col("tagged_class").is_null())
    marked = roads.filter("suspect").sort("tag_support", "piece")
    suspects = by_way(marked)
    agreed = length_share(tagged, pl.col("road_class") == pl.col("tagged_class"))
    unsure = length_share(roads, pl.col("probability") < UNSURE_BELOW)
    tiles = [
        extent_tile(roads),
        Tile(
            "Suspect tags",
            counted(len(suspects), "way"),
            [as_distance(float(marked["length_m"].sum()))],
        ),
        Tile(
            "Without a class",
            counted(untagged["way_id"].n_unique(), "way"),
            ["Each is given one"] * bool(len(untagged)),
        ),
        Tile("Unsure", unsure, [f"of the length has a probability under {percent(UNSURE_BELOW)}"]),
    ]
    findings, details = _suspect_findings(suspects), []
    if len(tagged):
        findings.append(
            Finding(f"The model agrees with the tag on {agreed} of the tagged length.", _CAUTION)
        )
        pairs = tagged.select("tagged_class", "road_class")
        note = "Pieces, by the map's tag (rows) and the model's class (columns)."
        details.append(confusion_table("Tags against the model", note, pairs, CLASSES, CLASSES))
    else:
        findings = [Finding("The map gives no road a class.", "Every class here is the model's.")]
    if len(suspects):
        details.append(_suspect_table(suspects))
    facts = roads.select(
        "piece",
        pl.col("road_class").alias("Model's class"),
        as_percent("probability").alias("Probability"),
        as_percent("tag_support").alias("Tag's support"),
        pl.col("suggested_class").alias("Suggested tag"),
    )
    views = [
        category_view(
            "Classes", "The class that the model gives each street.", roads, "road_class", CLASSES
        ),
        category_view("Tags", "The class that the map gives it.", roads, "tagged_class", CLASSES),
        _suspect_view(marked, suspects),
        probability_view(roads, "road_class"),
    ]
    beside = length_bars("Length by the model's class", roads, "road_class", CLASSES)
    notes = [
        f"Figures are from every street. Lists hold up to {MAX_LISTED} ways; the table has all."
    ]
    return RoadPage("Road classes", tiles, findings, beside, views, facts, details, notes)


def _suspect_findings(suspects: pl.DataFrame) -> list[Finding]:
    if not len(suspects):
        return [
            Finding("No tag looks wrong.", "Each has support from its road's form or neighbours.")
        ]
    changes = suspects.group_by("tagged_class", "suggested_class").len()
    tag, suggested, count = changes.sort(
        -pl.col("len").cast(int), "tagged_class", "suggested_class"
    ).row(0)
    first = suspects.row(0, named=True)
    return [
        Finding(
            f"{counted(len(suspects), 'way has', 'ways have')} a tag worth checking.",
            f"The commonest case is {tag} where {suggested} fits better ({count:,}). "
            "Check each before changing it.",
        ),
        Finding(
            f"The least supported tag is on {first['street'] or 'an unnamed road'}.",
            f"Way {first['way_id']} is {_suggested_change(first)}.",
        ),
    ]


def _class_ranks(names: pl.Series) -> Ints:
    return names.cast(pl.Enum(CLASSES)).to_physical().to_numpy().astype(int)


def _suggested_change(way: dict[str, object]) -> str:
    return f"tagged {way['tagged_class']}, and looks {way['suggested_class']}"


def _suspect_view(marked: pl.DataFrame, suspects: pl.DataFrame) -> RoadMapView:
    tag, suggested = _class_ranks(marked["tagged_class"]), _class_ranks(marked["suggested_class"])
    count = f"{min(len(suspects), MAX_LISTED):,} of {counted(len(suspects), 'way')}"
    listed = suspects.head(MAX_LISTED).iter_rows(named=True)
    return RoadMapView(
        "Suspect tags",
        f"{count}, the least supported first.",
        [
            LegendRow("Looks less important", "#d55e00", 5),
            LegendRow("Looks more important", "#0072b2", 5),
        ],
        marked["piece"].to_numpy(),
        np.asarray(suggested < tag, np.int64),
        [
            (way["pieces"], f"{_suggested_change(way)} · {as_distance(way['length_m'])}")
            for way in listed
        ],
        dotted=True,
    )


def _suspect_table(suspects: pl.DataFrame) -> RoadTable:
    rows = [
        [
            way["street"] or "Unnamed road",
            str(way["way_id"]),
            way["tagged_class"],
            way["suggested_class"],
            percent(way["tag_support"]),
        ]
        for way in suspects.head(10).iter_rows(named=True)
    ]
    return RoadTable(
        "The least supported tags", ["Street", "Way", "Tagged", "Suggested", "Support"], rows
    )


def alignment_page(roads: pl.DataFrame) -> RoadPage:
    """The labels, which were verified, how sure the rest are, and what each tag became."""
    roads = roads.with_columns(
        pl.col("highway").fill_null("no class"),
        source=pl.when("verified").then(pl.lit("Verified")).otherwise(pl.lit("Predicted")),
    )
    labels, tags = _by_length(roads, "label"), _by_length(roads, "highway")
    predicted, verified = roads.filter(~pl.col("verified")), length_share(roads, pl.col("verified"))
    unsure = length_share(predicted, pl.col("probability") < UNSURE_BELOW)
    tiles = [
        extent_tile(roads),
        Tile(
            "Labels given", f"{len(labels):,}", [f"from {counted(len(tags), 'class')} of the map"]
        ),
        Tile("Verified", verified, ["of the length keeps a label that you gave"]),
        Tile(
            "Unsure",
            unsure,
            [
                f"of the predicted length has a probability under {percent(UNSURE_BELOW)}",
                "With few verified labels, probabilities only rank the roads",
            ],
        ),
    ]
    commonest = length_share(roads, pl.col("label") == labels[0])
    findings = [
        Finding(f"The commonest label is {labels[0]}.", f"It covers {commonest} of the length."),
        Finding(
            "The predicted labels were learnt from the verified ones.",
            "This page does not score them; roads evaluate-alignment does.",
        )
        if roads["verified"].any()
        else Finding(
            "No label was verified.",
            "All rest on a language model's reading of the class descriptions: check a sample.",
        ),
        *_most_ambiguous_tag(roads),
    ]
    facts = roads.select(
        "piece",
        Tag="highway",
        Label="label",
        Source="source",
        Probability=pl.when(~pl.col("verified")).then(as_percent("probability")),
    )
    views = [
        category_view(
            "Labels",
            "Each road's label, verified or predicted.",
            roads,
            "label",
            labels[::-1] if len(labels) <= len(PALETTE) else labels,
        ),
        probability_view(predicted, "label"),
        category_view(
            "Verified", "Which labels you gave.", roads, "source", ["Verified", "Predicted"]
        ),
    ]
    matrix = confusion_table(
        "What each tag became",
        f"Pieces, by tag (rows) and label (columns); up to {_MOST_TABULATED} of each.",
        roads.select("highway", "label"),
        tags[:_MOST_TABULATED],
        labels[:_MOST_TABULATED],
    )
    beside = length_bars("Length by label", roads, "label", labels[:_MOST_TABULATED])
    notes = [f"Figures are from every road. Lists hold up to {MAX_LISTED} ways; the table has all."]
    return RoadPage(
        "Roads in other classes", tiles, findings, beside, views, facts, [matrix], notes
    )


def _by_length(roads: pl.DataFrame, column: str) -> list[str]:
    """The values of a column, in descending order of road length."""
    totals = roads.group_by(column).agg(pl.col("length_m").sum())
    return totals.sort(-pl.col("length_m"), column)[column].to_list()


def _most_ambiguous_tag(roads: pl.DataFrame) -> list[Finding]:
    """A finding on the tag that a lookup table would mislabel over the greatest length."""
    pairs = roads.group_by("highway", "label").agg(pl.col("length_m").sum())
    mislabelled = pairs.group_by("highway").agg(
        mislabelled_m=pl.sum("length_m") - pl.max("length_m")
    )
    tag, mislabelled_m = mislabelled.sort(-pl.col("mislabelled_m"), "highway").row(0)
    if not mislabelled_m:
        return []
    own = roads.filter(highway=tag)
    parts = (
        f"{label} {length_share(own, pl.col('label') == label)}"
        for label in _by_length(own, "label")[:3]
    )
    return [
        Finding(f"Roads tagged {tag} fall under several labels.", f"By length: {', '.join(parts)}.")
    ]


class RoadClusters(NamedTuple):
    """The principal components and k-means clusters of road embeddings, with a row per piece."""

    sample: Ints  # the rows on which both were fitted, in random order
    components: Floats
    explained_variance: float  # a share, from 0 to 1
    cluster: Ints  # 0 is the largest
    distance: Floats  # to the centre of the cluster


def embedding_page(roads: pl.DataFrame, city: City, clusters: RoadClusters) -> RoadPage:
    """Clusters of roads with similar vectors, and a search for the roads most like any one."""
    sample, components, explained, group, distance = clusters
    dimensions = roads.select(EMBEDDING_COLUMNS).width
    names = [f"Group {number + 1}" for number in range(group.max() + 1)]
    roads = roads.drop(EMBEDDING_COLUMNS).with_columns(
        group=pl.Series(names).gather(group),
        distance=distance,
        tag=pl.Series(ROAD_CLASSES).gather(city.network.road_class[2 * roads["piece"].to_numpy()]),
    )
    typical = (
        roads.sort(pl.col("street").is_null(), "distance")
        .unique("group", keep="first")
        .sort("group")
    )
    lines = {name: _describe_cluster(roads.filter(group=name)) for name in names}
    note = "Roads with similar vectors. The most typical road of each group is listed."
    view = category_view("Groups", "", roads, "group", names)
    view = view._replace(
        note=note,
        styles=[style._replace(width=2.2) for style in view.styles],
        items=[
            ([piece], f"{name}: {lines[name]}")
            for piece, name in typical.select("piece", "group").rows()
        ],
    )
    tiles = [
        extent_tile(roads),
        Tile("A road's vector", f"{dimensions:,} numbers", ["The same in both directions"]),
        Tile(
            "Kept in this page",
            percent(explained),
            [f"of the variance, in {components.shape[1]} components"],
        ),
    ]
    findings = [
        Finding(
            f"The roads are split here into {len(names)} groups.",
            "They are k-means clusters: a way to look at the vectors, not the model's classes.",
        ),
        *(
            Finding(f"{name} is {lines[name]}.", f"A typical road is {street or 'unnamed'}.")
            for name, street in typical.select("group", "street").head(4).rows()
        ),
    ]
    matrix = confusion_table(
        "Groups against the map's classes",
        "Pieces, by group (rows) and class (columns).",
        roads.select("group", "tag"),
        names,
        [name for name in ROAD_CLASSES if name in roads["tag"]],
    )
    notes = [
        f"Components and groups are fitted on {len(sample):,} of {len(roads):,} pieces. The search "
        "for similar roads uses those components alone, so it approximates one of the full vectors."
    ]
    return RoadPage(
        "Road embeddings",
        tiles,
        findings,
        _scatter(components[sample[:_MAX_PLOTTED]], group[sample[:_MAX_PLOTTED]], names),
        [view],
        roads.select("piece", Group="group"),
        [matrix, length_bars("Length by group", roads, "group", names)],
        notes,
        components,
    )


def _describe_cluster(group: pl.DataFrame) -> str:
    metres = group.group_by("tag").agg(pl.sum("length_m")).sort(-pl.col("length_m"), "tag")
    total = float(metres["length_m"].sum())
    parts = [f"{percent(length_m, total)} {tag}" for tag, length_m in metres.head(2).rows()]
    return f"{as_distance(total)}, {' and '.join(parts)}"


def _scatter(components: Floats, group: Ints, names: list[str]) -> Chart:
    shifted = (components - components.min(axis=0)).astype(float)
    x, y = shifted[:, 0], shifted[:, min(1, shifted.shape[1] - 1)]
    return Chart(
        "The first two principal components",
        f"{len(x):,} pieces, coloured as on the map.",
        Axis("First component", float(x.max()) or 1, 0),
        Axis("Second component", float(y.max()) or 1, 0),
        [
            Series("dots", x[group == n], y[group == n], name, PALETTE[n])
            for n, name in enumerate(names)
        ],
    )


def score_page(scores: pl.DataFrame, roads: pl.DataFrame) -> RoadPage:
    """The scores, and the errors among `roads`: each piece's `tag` and held-out `answer`."""
    scores = scores.with_columns(
        test=pl.coalesce("In " + pl.col("city"), pl.col("split").replace(_SPLITS)),
        name=pl.concat_str("model", pl.col("samples"), separator=", K = ", ignore_nulls=True),
    )
    blocks_first = scores.sort(pl.col("split") != "blocks", maintain_order=True)
    tiles = [
        Tile(
            row["test"],
            f"{row['macro_f1']:.3f}",
            [
                f"macro-F1 of classify on {row['pieces']:,} pieces",
                f"Accuracy {percent(row['accuracy'])}",
            ],
        )
        for row in blocks_first.filter(model="classify").iter_rows(named=True)
    ]
    bars = [
        RoadBars(
            f"{test}: macro-F1",
            [(name, f"{f1:.3f}", f1) for name, f1 in part.select("name", "macro_f1").rows()],
        )
        for (test,), part in blocks_first.group_by("test", maintain_order=True)
    ]
    wrong = roads.filter(pl.col("tag") != pl.col("answer"))
    right = percent(len(roads) - len(wrong), len(roads))
    findings = [
        Finding(
            f"In unseen parts of this map, {right} of pieces get their tagged class.",
            "Rely on the block split: a random split lets a model copy the class "
            "of the next piece of the same street.",
        ),
        *_commonest_error(wrong),
        Finding(
            "These scores have no intervals.",
            "Each is from one run, and embeddings are scored on other pieces than the classifier, "
            "so a small difference may be chance.",
        ),
    ]
    table = RoadTable(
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
    matrix = confusion_table("Confusion", note, roads.select("tag", "answer"), CLASSES, CLASSES)
    views = [
        _error_view(roads),
        category_view(
            "Answers",
            "The class given while the road's block was held out.",
            roads,
            "answer",
            CLASSES,
        ),
        category_view("Tags", "The class that the map gives.", roads, "tag", CLASSES),
    ]
    facts = roads.select("piece", pl.col("answer").alias("Answer when held out"))
    details: list[RoadTable | RoadBars] = [matrix, table, *bars[1:]]
    notes = ["One piece is scored, and coloured, for each stretch between two streets."]
    return RoadPage(
        "Scores for road classes", tiles, findings, bars[0], views, facts, details, notes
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


def _error_view(roads: pl.DataFrame) -> RoadMapView:
    apart = np.abs(_class_ranks(roads["tag"]) - _class_ranks(roads["answer"]))
    wrong = roads.with_columns(apart=apart).filter(pl.col("apart") > 0)
    worst = by_way(wrong.sort("apart", "length_m", descending=True)).head(MAX_LISTED)
    return RoadMapView(
        "Errors",
        "Where the classifier missed the tag of a held-out block, the furthest off first.",
        [
            LegendRow("Two or more classes off", "#a50026", 3.4),
            LegendRow("One class off", "#e69f00", 2.6),
            LegendRow("Right", "#9ecae1", 1.4),
        ],
        roads["piece"].to_numpy(),
        2 - apart.clip(0, 2),
        [
            (way["pieces"], f"tagged {way['tag']}, taken for {way['answer']}")
            for way in worst.iter_rows(named=True)
        ],
    )
