"""The page of `roads embed`."""

import warnings

import numpy as np
import polars as pl

from waylore._core.arrays import Floats, Ints
from waylore._core.summaries import as_distance
from waylore.city import ROAD_CLASSES, City
from waylore.report.charts import PALETTE, Axis, Chart, Series
from waylore.report.roads import contents
from waylore.report.roads.contents import Contents, Table
from waylore.report.wording import Finding, Tile, percent

_GROUPS = 7
_COMPONENTS = 16
_FITTED, _PLOTTED = 20_000, 3_000


def embedding_contents(table: pl.DataFrame, city: City) -> Contents:
    """Groups of roads with like vectors, and the roads most like any one."""
    columns = pl.selectors.matches(r"^e\d+$")
    roads = contents.by_piece(table, city)
    vectors = roads.select(columns).to_numpy()
    some = np.random.default_rng(0).permutation(len(vectors))[:_FITTED]
    reduced, kept = _principal(vectors, some)
    group, off_centre = _groups(reduced, some)
    names = [f"Group {number + 1}" for number in range(group.max() + 1)]
    roads = roads.drop(columns).with_columns(
        group=pl.Series(names).gather(group),
        off_centre=off_centre,
        tag=pl.Series(ROAD_CLASSES).gather(city.network.road_class[2 * roads["piece"].to_numpy()]),
    )
    typical = (
        roads.sort(pl.col("street").is_null(), "off_centre")
        .unique("group", keep="first")
        .sort("group")
    )
    lines = {name: _describe(roads.filter(group=name)) for name in names}
    note = "Roads with like vectors. The most typical road of each group is listed."
    view = contents.categories("Groups", "", roads, "group", names)
    view = view._replace(
        note=note,
        styles=[style._replace(width=2.2) for style in view.styles],
        items=[
            ([piece], f"{name}: {lines[name]}")
            for piece, name in typical.select("piece", "group").rows()
        ],
    )
    tiles = [
        contents.extent(roads),
        Tile(
            "A road's vector",
            f"{vectors.shape[1]:,} numbers",
            ["The same in both directions"],
        ),
        Tile(
            "Kept in this page",
            percent(kept),
            [f"of the variance, in {reduced.shape[1]} components"],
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
    crossing: Table = contents.confusion(
        "Groups against the map's classes",
        "Pieces, by group (rows) and class (columns).",
        roads.select("group", "tag"),
        names,
        [name for name in ROAD_CLASSES if name in roads["tag"]],
    )
    notes = [
        f"Components and groups are fitted on {len(some):,} of {len(roads):,} pieces. Like roads "
        "are found by those components alone, so they approximate a search of the full vectors."
    ]
    return Contents(
        "Road embeddings",
        tiles,
        findings,
        _scatter(reduced[some[:_PLOTTED]], group[some[:_PLOTTED]], names),
        [view],
        roads.select("piece", Group="group"),
        [crossing, contents.lengths("Length by group", roads, "group", names)],
        notes,
        reduced,
    )


def _principal(vectors: Floats, some: Ints) -> tuple[Floats, float]:
    """The first components, and their share of the variance."""
    middle = vectors[some].mean(axis=0)
    centred = (vectors[some] - middle).astype(float)
    variance, axes = np.linalg.eigh(centred.T @ centred)
    kept = variance[-_COMPONENTS:].sum() / variance.sum() if variance.sum() else 1
    return (vectors - middle) @ axes[:, : -_COMPONENTS - 1 : -1].astype(np.float32), min(
        float(kept), 1
    )


def _groups(reduced: Floats, some: Ints) -> tuple[Ints, Floats]:
    """Each road's group, the largest first, and how far it lies from the group's centre."""
    from scipy.cluster.vq import kmeans2, vq

    distinct = np.unique(reduced[some], axis=0)
    starts = distinct[np.random.default_rng(0).permutation(len(distinct))[:_GROUPS]]
    with warnings.catch_warnings(action="ignore"):  # a group that ends up empty is simply absent
        centres, _ = kmeans2(reduced[some], starts, iter=30, minit="matrix")
    group, off_centre = vq(reduced, centres)
    return np.argsort(np.argsort(-np.bincount(group), kind="stable"))[group], off_centre


def _describe(group: pl.DataFrame) -> str:
    metres = group.group_by("tag").agg(pl.sum("length_m")).sort(-pl.col("length_m"), "tag")
    total = float(metres["length_m"].sum())
    parts = [f"{percent(length_m, total)} {tag}" for tag, length_m in metres.head(2).rows()]
    return f"{as_distance(total)}, {' and '.join(parts)}"


def _scatter(reduced: Floats, group: Ints, names: list[str]) -> Chart:
    shifted = (reduced - reduced.min(axis=0)).astype(float)
    x, y = shifted[:, 0], shifted[:, min(1, shifted.shape[1] - 1)]
    return Chart(
        "The vectors, flattened",
        f"{len(x):,} pieces, coloured as on the map.",
        Axis("First component", float(x.max()) or 1, 0),
        Axis("Second component", float(y.max()) or 1, 0),
        [
            Series("dots", x[group == n], y[group == n], name, PALETTE[n])
            for n, name in enumerate(names)
        ],
    )
