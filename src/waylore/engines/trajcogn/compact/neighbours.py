"""The training prefixes that the encoder sends to about the same place, and where they ended.

The encoder knows the direction and the distance. These add the detail of where trips stop.
Places are complex metres.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy.spatial import KDTree

from waylore._core.arrays import Array, Floats, Ints
from waylore.engines.trajcogn.compact.inputs import as_features, unit

_GUESS_WEIGHT = 0.8
_HEADING_SCALE, _HOUR_SCALE, _ORIGIN_SCALE = 0.17, 0.1, 0.2
"""In mean remaining distances."""
_FEWEST, _MOST = 32, 192
_MEDIAN_STEPS, _SMOOTH_M = 6, 30.0
_SHIFTS, _SHARES = (0.6, 1.0), (0.25, 0.5, 0.75, 1.0)


def prefix_vectors(
    origin: Array, here: Array, guess: Array, heading: Array, hour: Floats, scale_m: Floats
) -> Floats:
    """[prefixes, 10] in metres, of which the first two are the encoder's guess, weighted."""
    return as_features(
        _GUESS_WEIGHT * guess,
        here,
        _HEADING_SCALE * scale_m * heading,
        _HOUR_SCALE * scale_m * np.exp(2j * np.pi * hour / 24),
        _ORIGIN_SCALE * scale_m * unit((here - origin) / scale_m, _ORIGIN_SCALE),
    )


def _guesses(vectors: Floats) -> Array:
    return np.asarray((vectors[:, 0] + 1j * vectors[:, 1]) / _GUESS_WEIGHT, np.complex64)


class StoredPrefixes(NamedTuple):
    """One of each training trip, for one horizon. The field names are keys in saved models."""

    vectors: Floats
    end: Floats  # [prefixes, 2]
    row: Ints
    """Of its last segment, among the ends."""


class Neighbours(NamedTuple):
    """K training prefixes for each of Q queries, nearest first."""

    guess: Array  # [Q] the encoder's own
    weight: Floats  # [Q, K] that add up to 1
    end: Array  # [Q, K]
    apart: Array  # [Q, K] from each one's guess to the query's
    row: Ints  # [Q, K]

    def place(self, shift: float, share: float) -> Array:
        """This share of the way from the guess to the geometric median of the ends, each of them
        moved by `shift` of the difference between the guesses."""
        votes = self.end + np.float32(shift) * self.apart - self.guess[:, None]
        median = np.zeros_like(self.guess)
        for _ in range(_MEDIAN_STEPS):
            pull = self.weight / (np.abs(votes - median[:, None]) + _SMOOTH_M)
            median = (pull * votes).sum(axis=1) / pull.sum(axis=1)
        return np.asarray(self.guess + share * median)

    def best_settings(self, end: Array) -> tuple[float, float]:
        """The arguments of `place` that come nearest to these ends."""
        errors = {(0.0, 0.0): np.abs(self.guess - end).mean()}
        for shift in _SHIFTS:
            move = self.place(shift, 1.0) - self.guess
            errors |= {
                (shift, one): np.abs(self.guess + one * move - end).mean() for one in _SHARES
            }
        return min(errors, key=errors.__getitem__)


@dataclass(frozen=True, eq=False)
class PrefixIndex:
    """Prefixes with a k-d tree of their vectors."""

    prefixes: StoredPrefixes

    @cached_property
    def _tree(self) -> KDTree:
        return KDTree(self.prefixes.vectors, 32, balanced_tree=False)

    @cached_property
    def _places(self) -> tuple[Array, Array]:
        east, north = self.prefixes.end.T
        return east + 1j * north, _guesses(self.prefixes.vectors)

    def neighbours(self, vectors: Floats) -> Neighbours:
        size, (ends, guesses) = self._tree.n, self._places
        count = min(int(np.clip(math.sqrt(size) / 2, _FEWEST, _MOST)), size)
        metres, near = self._tree.query(vectors, count, eps=1)
        metres, near = metres.reshape(-1, count), near.reshape(-1, count)
        weight = (1 + (metres / (metres[:, count // 4, None] + 1)) ** 2) ** -2
        weight = (weight / weight.sum(axis=1, keepdims=True)).astype(np.float32)
        guess = _guesses(vectors)
        apart = guess[:, None] - guesses[near]
        return Neighbours(guess, weight, ends[near], apart, self.prefixes.row[near])
