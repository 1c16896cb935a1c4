"""The probability of each target class for roads of a known kind and level, under each reading."""

from typing import NamedTuple

import numpy as np
from scipy.special import softmax

from waylore._core.arrays import Floats, Ints
from waylore.roads.alignment.hierarchy import Readings, WayKind, class_vectors, read_hierarchy
from waylore.roads.alignment.taxonomy import Taxonomy

_SPREAD = 0.6
"""How far apart, in levels, two agencies tend to put the same road."""
_SHARE_SPREAD = 0.35
_LEAST_SHARE = 0.003
_NOISE = 0.04
"""The share of roads whose class has nothing to do with their level."""
_TO_RAMP_CLASS = 0.8
_UNRANKED_RAMPS = 0.3
"""The share of readings in which ramps are in the lowest class, and not in their road's."""
_SIMILARITY_WEIGHT = 10.0
_NO_ROAD = 99.0


class RoadSets(NamedTuple):
    """Where some sets of roads stand, with an entry for each set."""

    source: Ints
    """An index among the source classes."""
    kind: Ints
    level: Floats
    share: Floats
    """Of the network's length; all zero if there is no network."""


class Crosswalk:
    """Two lists of road classes, read onto one scale of levels."""

    def __init__(self, sources: Readings, similarity: Floats, targets: Readings) -> None:
        self._similarity, self._targets = similarity, targets
        self.kind = np.eye(len(WayKind))[sources.kind].sum(axis=0).argmax(axis=1)
        known = ~np.isnan(sources.level)
        self.level = np.nansum(sources.level, axis=0) / np.maximum(known.sum(axis=0), 1)

    @classmethod
    def read(cls, sources: Taxonomy, listed: Taxonomy, targets: Taxonomy, seed: int) -> "Crosswalk":
        """`listed` is the whole list from which `sources` come, in its own order."""
        similarity = class_vectors(sources) @ class_vectors(targets).T
        columns = [listed.index(term) for term in sources]
        kind, level = read_hierarchy(listed, seed, partial=True)
        ours = Readings(kind[:, columns], level[:, columns])
        return cls(ours, similarity, read_hierarchy(targets, seed))

    def by_class(self, share: Floats | None = None) -> Floats:
        """[sources, targets], given each source class's share of the network, if known."""
        count = len(self.kind)
        share = np.zeros(count) if share is None else share
        places = RoadSets(np.arange(count), self.kind, self.level, share)
        return np.asarray(self.probabilities(places).mean(axis=0, dtype=float))

    def probabilities(self, places: RoadSets) -> Floats:
        """[readings, places, targets], as float32."""
        kinds, levels = self._targets
        count = len(kinds)
        unranked = np.arange(count) < _UNRANKED_RAMPS * count  # the readings are in random order
        return np.array(
            [
                self._under_reading(places, kinds[row], levels[row], unranked[row])
                for row in range(count)
            ],
            np.float32,
        )

    def _under_reading(self, places: RoadSets, kind: Ints, level: Floats, unranked: bool) -> Floats:
        lowest = np.arange(len(kind)) == np.where(kind == WayKind.ROAD, level, -np.inf).argmax()
        found = _by_level(places, np.where(kind == WayKind.ROAD, level, _NO_ROAD))

        ramps, ramp_class = places.kind == WayKind.RAMP, kind == WayKind.RAMP
        if ramp_class.any():
            found[ramps] += (ramp_class / ramp_class.sum() - found[ramps]) * _TO_RAMP_CLASS
        elif unranked:
            found[ramps] = lowest

        minor = ~ramps & (places.kind != WayKind.ROAD)
        own = places.kind[minor, None]
        weights = np.where(lowest, np.where(own == WayKind.LANE, 0.3, 0.01), _AFFINITY[own, kind])
        weights *= np.exp(_SIMILARITY_WEIGHT * self._similarity[places.source[minor]])
        found[minor] = weights / weights.sum(axis=1, keepdims=True)
        return np.asarray(found * (1 - _NOISE) + _NOISE / len(kind))


def _affinities() -> Floats:
    """How readily a way of each kind joins a class of each kind, whatever their texts."""
    table = np.zeros((len(WayKind), len(WayKind)))
    table[:, [WayKind.LANE, WayKind.OTHER]] = 0.02
    table[WayKind.FOOT, WayKind.CYCLE] = table[WayKind.CYCLE, WayKind.FOOT] = 0.1
    np.fill_diagonal(table, 1)
    return table


_AFFINITY = _affinities()


def _by_level(places: RoadSets, levels: Floats) -> Floats:
    """[places, targets]. The nearest level is likeliest.

    A class with a small share of the network cannot take many roads from one with a large share,
    so such a move is less likely, by the ratio of the two.
    """
    squares = (places.level[:, None] - levels) ** 2 / 2
    ranked = places.share * (places.kind == WayKind.ROAD)
    share = ranked @ softmax(-squares / _SHARE_SPREAD**2, axis=1) / max(ranked.sum(), 1e-9)
    size = np.log(share + _LEAST_SHARE)
    logits = np.minimum(size - size[squares.argmin(axis=1), None], 0) - squares / _SPREAD**2
    return np.asarray(softmax(logits, axis=1))
