"""The HTML pages on road classes, alignment, embeddings and scores.

Each takes finished results with a row for each piece, as `road_layout.by_piece` gives them.
"""

from typing import NamedTuple

import numpy as np
import polars as pl

from waylore._core.arrays import Floats, Ints
from waylore._core.display import as_distance, counted, percent
from waylore.city import ROAD_CLASSES, City
from waylore.report.charts import PALETTE, Axis, Chart, Series
from waylore.report.road_layout import (
    MAX_LISTED,
    UNSURE_BELOW,
    LinkedCell,
    RoadPage,
    as_percent,
    by_way,
    length_share,
    lengths_by,
    ranks,
)
from waylore.roads.labels import CLASSES

EMBEDDING_COLUMNS = pl.selectors.matches(r"^e\d+$")

_MAX_TABULATED = 20
_MAX_PLOTTED = 3_000
_SPLITS = {"blocks": "1 km blocks held out", "random": "Pieces held out at random"}


def class_page(roads: pl.DataFrame, city: City) -> str:
    """Classes, suspect tags, probabilities and the confusion with the map's tags."""
    page = RoadPage("Road classes", city)
    tagged = roads.drop_nulls("tagged_class")
    untagged = roads.filter(pl.col("tagged_class").is_null())["way_id"].n_unique()
    marked = roads.filter("suspect").sort("tag_support", "piece")
    suspects, suspect_m = by_way(marked), float(marked["length_m"].sum())
    unsure = length_share(roads, pl.col("probability") < UNSURE_BELOW)
    page.add_extent_tile(roads)
    page.add_tile("Suspect tags", counted(len(suspects), "way"), as_distance(suspect_m))
    remedy = ["Each is given one"] if untagged else []
    page.add_tile("Without a class", counted(untagged, "way"), *remedy)
    page.add_tile("Unsure", unsure, f"of the length has a probability under {UNSURE_BELOW:.0%}")
    page.add_length_bars("Length by the model's class", roads, "road_class", CLASSES)
    if len(tagged):
        pairs = tagged.select("tagged_class", "road_class")
        note = "Pieces, by the map's tag (rows) and the model's class (columns)."
        page.add_confusion_matrix("Tags against the model", note, pairs, CLASSES, CLASSES)
        _describe_suspects(page, suspects)
        agreed = length_share(tagged, pl.col("road_class") == pl.col("tagged_class"))
        page.add_finding(
            f"The model agrees with the tag on {agreed} of the tagged length.",
            "If the model was fitted on this map it has seen these tags, so agreement is no test "
            "of it. For that, use roads evaluate.",
        )
    else:
        page.add_finding("The map gives no road a class.", "Every class here is the model's.")

    note = "The class that the model gives each street."
    page.add_category_view("Classes", note, roads, "road_class", CLASSES)
    note = "The class that the map gives it."
    page.add_category_view("Tags", note, roads, "tagged_class", CLASSES)
    _add_suspect_view(page, marked, suspects)
    page.add_probability_view(roads, "road_class")
    facts = roads.select(
        "piece",
        pl.col("road_class").alias("Model's class"),
        as_percent("probability").alias("Probability"),
        as_percent("tag_support").alias("Tag's support"),
        pl.col("highway").alias("Tag"),
        pl.col("suggested_highway").alias("Suggested tag"),
        "url",
    )
    note = f"Figures are from every street. Lists hold up to {MAX_LISTED} ways; the table has all."
    return page.render(facts, note)


def _describe_suspects(page: RoadPage, suspects: pl.DataFrame) -> None:
    if not len(suspects):
        detail = "Each has support from its road's form or neighbours."
        page.add_finding("No tag looks wrong.", detail)
        return
    tag, suggested, count = _commonest(suspects, "highway", "suggested_highway")
    first = suspects.row(0, named=True)
    page.add_finding(
        f"{counted(len(suspects), 'way has', 'ways have')} a tag worth checking.",
        f"The commonest case is {tag} where {suggested} fits better ({count:,}). "
        "Check each before changing it.",
    )
    page.add_finding(
        f"The least supported tag is on {first['street'] or 'an unnamed road'}.",
        f"Way {first['way_id']} is {_suggested_change(first)}.",
    )
    columns = "street", "way_id", "url", "highway", "suggested_highway", "tag_support"
    rows = [
        [street or "Unnamed road", LinkedCell(str(way), url), old, new, percent(support)]
        for street, way, url, old, new, support in suspects.head(10).select(columns).rows()
    ]
    header = ["Street", "Way", "Tagged", "Suggested", "Support"]
    page.add_table("The least supported tags", header, rows)


def _suggested_change(way: dict[str, object]) -> str:
    return f"tagged {way['highway']}, and looks {way['suggested_highway']}"


def _add_suspect_view(page: RoadPage, marked: pl.DataFrame, suspects: pl.DataFrame) -> None:
    promoted = ranks(marked["suggested_class"], CLASSES) < ranks(marked["tagged_class"], CLASSES)
    legend = [("Looks less important", "#d55e00", 5), ("Looks more important", "#0072b2", 5)]
    items = [
        (way["pieces"], f"{_suggested_change(way)} · {as_distance(way['length_m'])}")
        for way in suspects.head(MAX_LISTED).iter_rows(named=True)
    ]
    note = f"{len(items):,} of {counted(len(suspects), 'way')}, the least supported first."
    page.add_view("Suspect tags", note, legend, marked, promoted.astype(int), items, dotted=True)


def alignment_page(roads: pl.DataFrame, city: City) -> str:
    """The labels, which were verified, how sure the rest are, and what each tag became."""
    page = RoadPage("Roads in other classes", city)
    roads = roads.with_columns(
        pl.col("highway").fill_null("no class"),
        source=pl.when("verified").then(pl.lit("Verified")).otherwise(pl.lit("Predicted")),
    )
    labels, tags = list(lengths_by(roads, "label")), list(lengths_by(roads, "highway"))
    predicted = roads.filter(~pl.col("verified"))
    verified = length_share(roads, pl.col("verified"))
    origin = f"from {counted(len(tags), 'class')} of the map"
    page.add_extent_tile(roads)
    page.add_tile("Labels given", f"{len(labels):,}", origin)
    page.add_tile("Verified", verified, "of the length keeps a label that you gave")
    page.add_tile(
        "Unsure",
        length_share(predicted, pl.col("probability") < UNSURE_BELOW),
        f"of the predicted length has a probability under {UNSURE_BELOW:.0%}",
        "Probabilities are rough where no label is verified",
    )

    share = length_share(roads, pl.col("label") == labels[0])
    page.add_finding(f"The commonest label is {labels[0]}.", f"It covers {share} of the length.")
    if roads["verified"].any():
        advice = "This page does not score them; roads evaluate-alignment does."
        page.add_finding("The predicted labels were learnt from the verified ones.", advice)
    else:
        advice = "All rest on a language model's reading of the class descriptions: check a sample."
        page.add_finding("No label was verified.", advice)
    _describe_ambiguous_tag(page, roads)

    order = labels[::-1] if len(labels) <= len(PALETTE) else labels
    note = "Each road's label, verified or predicted."
    page.add_category_view("Labels", note, roads, "label", order)
    page.add_probability_view(predicted, "label")
    order = ["Verified", "Predicted"]
    page.add_category_view("Verified", "Which labels you gave.", roads, "source", order)

    labels, tags = labels[:_MAX_TABULATED], tags[:_MAX_TABULATED]
    page.add_length_bars("Length by label", roads, "label", labels)
    note = f"Pieces, by tag (rows) and label (columns); up to {_MAX_TABULATED} of each."
    page.add_confusion_matrix("What each tag became", note, roads["highway", "label"], tags, labels)
    chance = pl.when(~pl.col("verified")).then(as_percent("probability"))
    facts = roads.select("piece", Tag="highway", Label="label", Source="source", Probability=chance)
    note = f"Figures are from every road. Lists hold up to {MAX_LISTED} ways; the table has all."
    return page.render(facts, note)


def _describe_ambiguous_tag(page: RoadPage, roads: pl.DataFrame) -> None:
    """Add a finding on the tag that a lookup table would mislabel over the greatest length."""
    pairs = roads.group_by("highway", "label").agg(pl.sum("length_m"))
    by_tag = pairs.group_by("highway").agg(wrong_m=pl.sum("length_m") - pl.max("length_m"))
    tag, wrong_m = by_tag.sort(-pl.col("wrong_m"), "highway").row(0)
    if wrong_m:
        metres = lengths_by(roads.filter(highway=tag), "label")
        parts = [f"{label} {percent(metres[label], sum(metres.values()))}" for label in metres]
        detail = f"By length: {', '.join(parts[:3])}."
        page.add_finding(f"Roads tagged {tag} fall under several labels.", detail)


class RoadClusters(NamedTuple):
    """The principal components and k-means clusters of road embeddings, with a row per piece."""

    sample: Ints  # the rows on which both were fitted, in random order
    components: Floats
    explained_variance: float  # a share, from 0 to 1
    cluster: Ints  # 0 is the largest
    distance: Floats  # to the centre of the cluster


def embedding_page(roads: pl.DataFrame, city: City, clusters: RoadClusters) -> str:
    """Clusters of roads with similar vectors, and a search for the roads most like any one."""
    page = RoadPage("Road embeddings", city)
    sample, components, explained, group, distance = clusters
    dimensions = roads.select(EMBEDDING_COLUMNS).width
    names = [f"Group {number + 1}" for number in range(group.max() + 1)]
    roads = roads.drop(EMBEDDING_COLUMNS).with_columns(
        group=pl.Series(names).gather(group),
        distance=distance,
        tag=pl.Series(ROAD_CLASSES).gather(city.network.road_class[2 * roads["piece"].to_numpy()]),
    )
    page.add_extent_tile(roads)
    page.add_tile("A road's vector", f"{dimensions:,} numbers", "The same in both directions")
    kept = f"of the variance, in {components.shape[1]} components"
    page.add_tile("Kept in this page", percent(explained), kept)

    central_first = roads.sort(pl.col("street").is_null(), "distance")
    typical = central_first.unique("group", keep="first").sort("group")
    lines = {name: _describe_cluster(roads.filter(group=name)) for name in names}
    page.add_finding(
        f"The roads are split here into {len(names)} groups.",
        "They are k-means clusters: a way to look at the vectors, not the model's classes.",
    )
    for name, street in typical["group", "street"].head(4).rows():
        page.add_finding(f"{name} is {lines[name]}.", f"A typical road is {street or 'unnamed'}.")
    legend = [(name, colour, 2.2) for name, colour in zip(names, PALETTE, strict=False)]
    items = [([one], f"{name}: {lines[name]}") for one, name in typical["piece", "group"].rows()]
    note = "Roads with similar vectors. The most typical road of each group is listed."
    page.add_view("Groups", note, legend, roads, group, items)

    plotted = sample[:_MAX_PLOTTED]
    page.panels.append(_scatter(components[plotted], group[plotted], names))
    title = "Groups against the map's classes"
    note = "Pieces, by group (rows) and class (columns)."
    tags = [name for name in ROAD_CLASSES if name in roads["tag"]]
    page.add_confusion_matrix(title, note, roads["group", "tag"], names, tags)
    page.add_length_bars("Length by group", roads, "group", names)
    note = (
        f"Components and groups are fitted on {len(sample):,} of {len(roads):,} pieces. The search "
        "for similar roads uses those components alone, so it approximates one of the full vectors."
    )
    return page.render(roads.select("piece", Group="group"), note, components)


def _describe_cluster(group: pl.DataFrame) -> str:
    metres = lengths_by(group, "tag")
    total = sum(metres.values())
    parts = [f"{percent(length_m, total)} {tag}" for tag, length_m in metres.items()]
    return f"{as_distance(total)}, {' and '.join(parts[:2])}"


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


def score_page(scores: pl.DataFrame, roads: pl.DataFrame, city: City) -> str:
    """The scores, and the errors among `roads`: each piece's `tag` and held-out `answer`."""
    page = RoadPage("Scores for road classes", city)
    scores = scores.with_columns(
        test=pl.coalesce("In " + pl.col("city"), pl.col("split").replace(_SPLITS)),
        name=pl.concat_str("model", pl.col("samples"), separator=", K = ", ignore_nulls=True),
    )
    blocks_first = scores.sort(pl.col("split") != "blocks", maintain_order=True)
    columns = "name", "test", "pieces", "macro_f1", "accuracy"
    for _, test, pieces, f1, accuracy in blocks_first.filter(model="classify")[columns].rows():
        metric = f"macro-F1 of classify on {pieces:,} pieces"
        page.add_tile(test, f"{f1:.3f}", metric, f"Accuracy {percent(accuracy)}")

    wrong = roads.filter(pl.col("tag") != pl.col("answer"))
    right = percent(len(roads) - len(wrong), len(roads))
    page.add_finding(
        f"In unseen parts of this map, {right} of pieces get their tagged class.",
        "Rely on the block split: a random split lets a model copy the class "
        "of the next piece of the same street.",
    )
    if len(wrong):
        tag, answer, count = _commonest(wrong, "tag", "answer")
        detail = f"It makes up {percent(count, len(wrong))} of {len(wrong):,} errors."
        page.add_finding(f"The commonest error is {tag} taken for {answer}.", detail)
    page.add_finding(
        "These scores have no intervals.",
        "Each is from one run, and embeddings are scored on other pieces than the classifier, "
        "so a small difference may be chance.",
    )

    _add_error_view(page, roads)
    note = "The class given while the road's block was held out."
    page.add_category_view("Answers", note, roads, "answer", CLASSES)
    page.add_category_view("Tags", "The class that the map gives.", roads, "tag", CLASSES)

    first, *others = blocks_first.partition_by("test")
    _add_f1_bars(page, first)
    note = "Pieces of held-out blocks, by their tag (rows) and the classifier's answer (columns)."
    page.add_confusion_matrix("Confusion", note, roads["tag", "answer"], CLASSES, CLASSES)
    rows = [
        [name, test, f"{pieces:,}", f"{f1:.3f}", percent(accuracy)]
        for name, test, pieces, f1, accuracy in scores[columns].rows()
    ]
    page.add_table("Every score", ["Model", "Test", "Pieces", "Macro-F1", "Accuracy"], rows)
    for other in others:
        _add_f1_bars(page, other)
    note = "One piece is scored, and coloured, for each stretch between two streets."
    return page.render(roads.select("piece", pl.col("answer").alias("Answer when held out")), note)


def _add_f1_bars(page: RoadPage, scores: pl.DataFrame) -> None:
    bars = [(name, f"{f1:.3f}", f1) for name, f1 in scores["name", "macro_f1"].rows()]
    page.add_bars(f"{scores['test'][0]}: macro-F1", bars)


def _add_error_view(page: RoadPage, roads: pl.DataFrame) -> None:
    apart = np.abs(ranks(roads["tag"], CLASSES) - ranks(roads["answer"], CLASSES))
    wrong = roads.with_columns(apart=apart).filter(apart > 0)
    worst = by_way(wrong.sort("apart", "length_m", descending=True)).head(MAX_LISTED)
    legend = [
        ("Two or more classes off", "#a50026", 3.4),
        ("One class off", "#e69f00", 2.6),
        ("Right", "#9ecae1", 1.4),
    ]
    items = [
        (pieces, f"tagged {tag}, taken for {answer}")
        for pieces, tag, answer in worst["pieces", "tag", "answer"].rows()
    ]
    note = "Where the classifier missed the tag of a held-out block, the furthest off first."
    page.add_view("Errors", note, legend, roads, 2 - apart.clip(0, 2), items)


def _commonest(table: pl.DataFrame, first: str, second: str) -> tuple[str, str, int]:
    """The commonest pair of values in two columns, and its count."""
    return table.group_by(first, second).len().sort(-pl.col("len").cast(int), first, second).row(0)
