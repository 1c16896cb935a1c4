"""The five road classes, the pieces on which they are scored, and the splits and metrics."""

import zlib
from typing import Literal, NamedTuple, TypeAlias

import numpy as np

from waylore._core.arrays import Array, Bools, Floats, Ints, f1_by_label
from waylore.city import ROAD_CLASSES, City
from waylore.city.preparation import splitmix64
from waylore.errors import InputError
from waylore.roads.graph import cached_on_city, components, road_graph

CLASSES = ROAD_CLASSES[:5]
"""motorway (with trunk), primary, secondary, tertiary and local. Links go with their class."""

NO_CLASS = -1

WAY_URL = "https://www.openstreetmap.org/way/"

SplitKind: TypeAlias = Literal["random", "blocks"]

SPLIT_KINDS: tuple[SplitKind, ...] = ("random", "blocks")
BLOCK_M = 1000


def tagged_classes(city: City) -> Ints:
    """Each piece's index in CLASSES; NO_CLASS for `highway=road`, service roads and paths."""
    classes = city.network.road_class[::2].astype(np.int64)
    return np.where(classes < len(CLASSES), classes, NO_CLASS)


def is_street(city: City) -> Bools:
    """Whether each piece has one of the classes, or an unknown one: not a service road or path."""
    classes = city.network.road_class[::2]
    return np.asarray((classes < len(CLASSES)) | (classes == ROAD_CLASSES.index("unknown")))


def check_streets(city: City) -> None:
    """Refuse a map that has no street to classify."""
    if city.profile != "car":
        raise InputError(f"Road classes need a map read for the car profile, not {city.profile}.")
    if not is_street(city).any():
        raise InputError("The map has only service roads and paths, which have no road class.")


@cached_on_city
def stretches(city: City) -> Ints:
    """Each piece's stretch: the part of its way between two junctions with other streets.

    A driveway or a footpath cuts a street into pieces, but not into stretches.
    """
    source = city.network.source
    segments = np.flatnonzero(np.repeat(is_street(city), 2))
    segments = segments[np.bincount(source[segments])[source[segments]] == 2]
    first, second = segments[np.argsort(source[segments], kind="stable")].reshape(-1, 2).T
    same_way = city.way_ids[first] == city.way_ids[second]
    return components(len(city) // 2, first[same_way] >> 1, second[same_way] >> 1)


def scored_pieces(city: City) -> Ints:
    """The longest piece of each stretch that has a class, in ascending order.

    Scoring one piece per stretch makes a score independent of how many driveways are mapped.
    """
    stretch = stretches(city)
    order = np.lexsort((-city.network.length_m[::2], stretch))
    longest = np.sort(order[np.diff(stretch[order], prepend=-1) > 0])
    return np.asarray(longest[tagged_classes(city)[longest] != NO_CLASS])


@cached_on_city
def piece_keys(city: City) -> Array:
    """A hash of each piece's id, ends and name. Ids alone could collide between line layers."""
    network, names = city.network, city.pieces["name"].fill_null("")
    hashes = {name: zlib.crc32(name.encode()) for name in names.unique()}
    ends = (
        np.rint(axis[vertex[::2]] * 1e5).astype(np.int64)
        for vertex in city.end_vertices
        for axis in (network.lon, network.lat)
    )
    return splitmix64(network.segment_id[::2], *ends, names.replace_strict(hashes).to_numpy())


def transfer_pieces(city: City, other: City) -> Ints:
    """The `scored_pieces` of `other`, without those that the training map `city` has too."""
    pieces = scored_pieces(other)
    return np.asarray(pieces[~np.isin(piece_keys(other)[pieces], piece_keys(city))])


def check_scorable(name: str, city: City) -> None:
    """Refuse a map that has no `scored_pieces`."""
    if not len(scored_pieces(city)):
        raise InputError(f"{name} has no roads with a class, so there is nothing to score.")


class TooSmallToSplitError(InputError):
    """A part of the split would be empty."""


class PieceSplit(NamedTuple):
    """The piece numbers of the training, validation and test sets."""

    train: Ints
    validation: Ints
    test: Ints


def folds(city: City, pieces: Ints, kind: SplitKind, seed: int = 0, count: int = 5) -> Ints:
    """The fold of each of `pieces`, from 0 to `count` - 1. Folds are about equal in size.

    A random split lets a model copy a label from the next piece of the same street; a split by
    blocks mostly does not. Both directions of a road are one piece, so they share a fold.
    """
    group = np.arange(len(pieces))
    if kind == "blocks":
        group = np.unique(road_graph(city).blocks(BLOCK_M)[pieces], return_inverse=True)[1]
    sizes = np.bincount(group)
    order = np.random.default_rng(seed).permutation(len(sizes))
    middle = np.empty(len(sizes))
    middle[order] = np.cumsum(sizes[order]) - sizes[order] / 2
    return np.asarray((middle * count // max(len(pieces), 1)).astype(np.int64)[group])


def class_split(city: City, kind: SplitKind, seed: int) -> PieceSplit:
    """Divide the scored pieces 7:2:1 for training, validation and test."""
    pieces = scored_pieces(city)
    tenth = folds(city, pieces, kind, seed, count=10)
    parts = PieceSplit(pieces[tenth < 7], pieces[np.isin(tenth, (7, 8))], pieces[tenth == 9])
    if not all(map(len, parts)):
        raise TooSmallToSplitError(
            f"The map has too few classed roads, or too small an area, for a {kind} split 7:2:1. "
            "Give a larger extract."
        )
    return parts


def macro_f1(actual: Ints, predicted: Ints) -> float:
    """The mean F1 of the labels that are true or predicted somewhere."""
    return float(f1_by_label(actual, predicted)[0].mean())


def calibration_error(confidence: Floats, right: Bools) -> float:
    """The mean gap between probability and accuracy, over ten bins; NaN with no probabilities."""
    if np.isnan(confidence).any():
        return np.nan
    bins = np.minimum(10 * confidence, 9).astype(np.int64)
    return float(np.abs(np.bincount(bins, confidence - right)).sum() / len(right))


def class_scores(city: City, pieces: Ints, predicted: Ints) -> dict[str, float]:
    """The `pieces`, `macro_f1` and `accuracy` columns of a table of scores."""
    actual = tagged_classes(city)[pieces]
    accuracy = float(np.mean(actual == predicted))
    return {"pieces": len(actual), "macro_f1": macro_f1(actual, predicted), "accuracy": accuracy}
