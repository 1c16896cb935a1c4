"""How much each key counts when prefixes are compared, learnt so that like prefixes end alike."""

import numpy as np

from waylore._core.arrays import Array, Floats
from waylore._core.jit import lean_kernel
from waylore.engines.classic.destination.prefixes import KEY_GROUPS
from waylore.engines.common.spatial import BLOCK_SIZE, BlockIndex, block_order

_USUAL = np.log([15, 15, 0.2, 0.2, 0.4, 0.07, 0.3, 0.1, 0.1])
"""Where the search starts: the weight of each group of keys, in units of its variance."""
_QUESTIONS = 3_000
_BLOCKS = 24


@lean_kernel
def closeness(square: np.float32) -> np.float32:
    """A neighbour's vote. Its long tail lets distant ones speak where there are no near ones."""
    root = np.float32(1) / (np.float32(1) + square)
    return (root * root) * (root * root)


@lean_kernel
def _vote(squares: Floats, votes: Floats) -> None:
    for index in range(len(squares)):
        votes[index] = closeness(min(squares[index], np.float32(1e6)))


def learn_scales(past: tuple[Floats, Array], asked: tuple[Floats, Array], near_m: float) -> Floats:
    """What to multiply keys by. Each pair is keys and ends; ends within `near_m` are alike."""
    from scipy.optimize import minimize

    spread = np.sqrt(np.bincount(KEY_GROUPS, past[0].var(axis=0)))[KEY_GROUPS]
    unit = np.divide(1, spread, out=np.zeros_like(spread), where=spread > 1e-6)
    gaps, alike = _compare(past, asked, unit, near_m)

    def loss(logs: Floats) -> tuple[float, Floats]:
        weights = np.exp(logs)[KEY_GROUPS].astype(np.float32)
        squares = gaps @ weights
        votes = np.empty_like(squares)
        _vote(squares.ravel(), votes.ravel())
        votes /= votes.sum(axis=1, keepdims=True)
        found = (votes * alike).sum(axis=1, keepdims=True)
        pull = 4 * votes * (alike / found - 1) / (1 + squares)
        slope = np.bincount(KEY_GROUPS, pull.ravel() @ gaps.reshape(-1, len(unit)) * weights)
        change = logs - _USUAL
        return 0.25 * change @ change - np.log(found).sum(dtype=float), 0.5 * change + slope

    limits = [(usual - 6, usual + 6) for usual in _USUAL]
    best = minimize(loss, _USUAL, jac=True, bounds=limits, options={"maxfun": 20}).x
    return np.asarray(np.exp(best / 2)[KEY_GROUPS] * unit)


def _compare(
    past: tuple[Floats, Array], asked: tuple[Floats, Array], unit: Floats, near_m: float
) -> tuple[Floats, Floats]:
    """For some questions and their neighbours: squared gaps in each key, and how alike they end."""
    some = slice(None, None, len(asked[0]) // _QUESTIONS + 1)
    keys, queries = ((part * unit).astype(np.float32) for part in (past[0], asked[0][some]))
    scales = np.exp(_USUAL / 2)[KEY_GROUPS].astype(np.float32)
    order = block_order(keys * scales)
    near = BlockIndex.of(keys[order] * scales).nearest_blocks(queries * scales, _BLOCKS)
    members = (near[:, :, None] * BLOCK_SIZE + np.arange(BLOCK_SIZE)).reshape(len(near), -1)
    neighbours = order[members % len(keys)]  # spare places are filled from the first block
    gaps = keys[neighbours]
    gaps -= queries[:, None]
    apart = np.abs(past[1][neighbours] - asked[1][some, None]) / near_m
    return np.square(gaps, out=gaps), (1 / (1 + apart**2) ** 2 + 1e-9).astype(np.float32)
