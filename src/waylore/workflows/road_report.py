"""`report_roads`: fit what a page on roads shows beyond its table, then render the page."""

import warnings

import numpy as np
import polars as pl

from waylore._core.arrays import Floats, Ints
from waylore._io.files import PathLike
from waylore.city import City
from waylore.errors import InputError
from waylore.report import road_pages
from waylore.report.page import check_page_path, write_page
from waylore.report.road_layout import by_piece
from waylore.report.road_tag_page import tag_page
from waylore.roads.classes.tag_values import FILLED_TAGS, check_tag
from waylore.roads.graph import Map, as_city

_CLUSTERS = 7
_COMPONENTS = 16
_MAX_FITTED_PIECES = 20_000


def report_roads(table: pl.DataFrame, city: Map, output: PathLike, *, seed: int = 0) -> None:
    """Write a page on what `roads.classify`, `align`, `embed` or `evaluate` gave for this map.

    For `evaluate`, pass the same `seed`: the cross-validation by blocks is repeated to map errors.
    """
    check_page_path(output)
    write_page(_page(table, as_city(city), seed), output)


def _page(table: pl.DataFrame, city: City, seed: int) -> str:
    columns = set(table.columns) if isinstance(table, pl.DataFrame) else set()
    if {"segment_id", "road_class", "suspect"} <= columns:
        return road_pages.class_page(by_piece(table, city), city)
    if {"segment_id", "filled"} <= columns and (tags := columns.intersection(FILLED_TAGS)):
        from waylore.roads.classes.tags import held_out_tags

        tag = tags.pop()
        held_out = held_out_tags(city, check_tag(tag), "streets", seed)
        # A road with a limit in one direction only is shown with that one.
        given_first = table.sort(pl.col(tag).is_null(), maintain_order=True)
        return tag_page(by_piece(given_first, city), tag, held_out, city)
    if {"segment_id", "label", "verified"} <= columns:
        return road_pages.alignment_page(by_piece(table, city), city)
    if {"segment_id", "e0"} <= columns:
        roads = by_piece(table, city)
        vectors = roads.select(road_pages.EMBEDDING_COLUMNS).to_numpy()
        return road_pages.embedding_page(roads, city, _cluster(vectors))
    if {"model", "split", "macro_f1"} <= columns:
        if "commonest" in table["model"]:
            raise InputError("The scores for a filled tag are on the page of its `classify` table.")
        from waylore.roads.classes.evaluation import held_out_classes  # loads LightGBM

        return road_pages.score_page(table, held_out_classes(city, seed), city)
    raise InputError("This takes the table that roads.classify, align, embed or evaluate returned.")


def _cluster(vectors: Floats) -> road_pages.RoadClusters:
    """PCA and then k-means, both fitted on a random sample."""
    from scipy.cluster.vq import kmeans2, vq

    sample = np.random.default_rng(0).permutation(len(vectors))[:_MAX_FITTED_PIECES]
    components, explained = _pca(vectors, sample)
    distinct = np.unique(components[sample], axis=0)
    starts = distinct[np.random.default_rng(0).permutation(len(distinct))[:_CLUSTERS]]
    with warnings.catch_warnings(action="ignore"):  # an empty cluster is simply not shown
        centres, _ = kmeans2(components[sample], starts, iter=30, minit="matrix")
    cluster, distance = vq(components, centres)
    rank_by_size = np.argsort(np.argsort(-np.bincount(cluster), kind="stable"))
    return road_pages.RoadClusters(sample, components, explained, rank_by_size[cluster], distance)


def _pca(vectors: Floats, sample: Ints) -> tuple[Floats, float]:
    """The first principal components, and the share of the variance that they explain."""
    mean = vectors[sample].mean(axis=0)
    centred = (vectors[sample] - mean).astype(float)
    variance, axes = np.linalg.eigh(centred.T @ centred)
    explained = variance[-_COMPONENTS:].sum() / variance.sum() if variance.sum() else 1
    components = (vectors - mean) @ axes[:, : -_COMPONENTS - 1 : -1].astype(np.float32)
    return components, min(float(explained), 1)
