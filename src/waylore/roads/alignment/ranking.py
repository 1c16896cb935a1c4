"""Checks on a language model's reading of OpenStreetMap's classes, which need no labels.

OpenStreetMap ranks its classes. How the target classes rank is not known, but a mapping cannot
jump back and forth: if secondary roads and residential streets share one, so must tertiary roads.
"""

from itertools import groupby, product

import numpy as np

from waylore._core.arrays import Floats
from waylore.roads.alignment.definitions import HIGHWAY_MEANINGS
from waylore.roads.alignment.mapping import Poll
from waylore.roads.alignment.taxonomy import Taxonomy

_RANKED = ("motorway", "trunk", "primary", "secondary", "tertiary", "residential")
_LESSER = tuple(name for name in HIGHWAY_MEANINGS if name not in (*_RANKED, "unclassified"))
_USUAL_USE = 0.5


def checked_shares(sources: Taxonomy, poll: Poll) -> Floats:
    """How likely each source label is to be each target, once the checks have amended the poll."""
    shares = poll.shares
    row_of = {
        term.label: row
        for row, term in enumerate(sources)
        if HIGHWAY_MEANINGS.get(term.label) == term.meaning and shares[row].any()
    }
    ranked = [row_of[name] for name in _RANKED if name in row_of]
    if poll.leaning[ranked].any():
        shares[ranked] = _evened(poll.leaning[ranked])
    shares[ranked] = _in_order(shares[ranked])
    if "residential" in row_of:
        *higher, lowest = shares[ranked].argmax(axis=1)
        barred = np.isin(np.arange(shares.shape[1]), higher)
        for row in (row_of[name] for name in _LESSER if name in row_of):
            freed, shares[row, barred] = shares[row, barred].sum(), 0
            shares[row, lowest] += freed
    return shares


def _evened(leaning: Floats) -> Floats:
    """Discount the targets that the model leans to whatever it is asked about."""
    evened = leaning / (leaning.sum(axis=0) + _USUAL_USE)
    return np.asarray(evened / evened.sum(axis=1, keepdims=True))


def _in_order(shares: Floats) -> Floats:
    """Where a winner breaks the order, its share goes to the winners of the neighbouring ranks."""
    winners = shares.argmax(axis=1).tolist()
    nearby = [winners[max(rank - 1, 0) : rank + 2] for rank in range(len(shares))]

    def fault(chosen: tuple[int, ...]) -> tuple[int, float]:
        returns = len(list(groupby(chosen))) - len(set(chosen))
        return returns, -sum(shares[rank, target] for rank, target in enumerate(chosen))

    amended = shares.copy()
    for rank, chosen in enumerate(min(product(*nearby), key=fault)):
        if chosen != (winner := winners[rank]):
            heirs = np.setdiff1d(nearby[rank], winner)
            amended[rank, heirs] += shares[rank, winner] / len(heirs)
            amended[rank, winner] = 0
    return amended
