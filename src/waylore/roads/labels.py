"""The five road classes, and the pieces on which they are learned and scored."""

from collections.abc import Iterable

import numpy as np

from waylore._core.arrays import Bools, Ints
from waylore.city import ROAD_CLASSES, City

CLASSES = ROAD_CLASSES[:5]
"""motorway (with trunk), primary, secondary, tertiary and local. Links go with their class."""

NO_CLASS = -1


def tagged_classes(city: City) -> Ints:
    """Each piece's place in CLASSES; NO_CLASS for `highway=road`, service roads and paths."""
    classes = city.network.road_class[::2].astype(np.int64)
    return np.where(classes < len(CLASSES), classes, NO_CLASS)


def count_classes(cities: Iterable[City]) -> int:
    """How many of the classes some piece of these cities has."""
    return len({found for city in cities for found in np.unique(tagged_classes(city))} - {NO_CLASS})


def is_street(city: City) -> Bools:
    """Whether each piece has one of the classes, or an unknown one: not a service road or path."""
    classes = city.network.road_class[::2]
    return np.asarray((classes < len(CLASSES)) | (classes == ROAD_CLASSES.index("unknown")))


def stretches(city: City) -> Ints:
    """A number for each piece, shared by the pieces of a way that no other street comes between.

    A driveway or a footpath cuts a street into pieces, but not into stretches.
    """
    return city.derived(_stretches)


def scored_pieces(city: City) -> Ints:
    """The longest piece of each stretch that has a class, in ascending order.

    With one piece standing for a stretch, a score does not depend on how many driveways are mapped.
    """
    stretch = stretches(city)
    order = np.lexsort((-city.network.length_m[::2], stretch))
    longest = np.sort(order[np.diff(stretch[order], prepend=-1) > 0])
    return np.asarray(longest[tagged_classes(city)[longest] != NO_CLASS])


def chains(size: int, first: Ints, second: Ints) -> Ints:
    """A number for each of `size` pieces, shared by all that these pairs join."""
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    pairs = coo_array((np.ones(len(first), bool), (first, second)), shape=(size, size))
    return np.asarray(connected_components(pairs, directed=False)[1])


def _stretches(city: City) -> Ints:
    source = city.network.source
    segments = np.flatnonzero(np.repeat(is_street(city), 2))
    segments = segments[np.bincount(source[segments])[source[segments]] == 2]
    first, second = segments[np.argsort(source[segments], kind="stable")].reshape(-1, 2).T
    same_way = city.way_ids[first] == city.way_ids[second]
    return chains(len(city) // 2, first[same_way] >> 1, second[same_way] >> 1)
