"""The legs that users have labelled, and how they are shared out."""

from typing import NamedTuple

import numpy as np
import polars as pl

from waylore._core.arrays import Bools, Ints
from waylore._core.display import log
from waylore.tasks.base import Split, UnsuitableDataError
from waylore.trips import Trips

_MOST_MODES = 50
_FEWEST_USERS = 4
_VALIDATION_SHARE = 0.1


class Labelled(NamedTuple):
    """Runs of fixes in one known mode, each lasting some time."""

    trip: Ints
    start: Ints
    fixes: Ints
    mode: pl.Series


def labelled_legs(trips: Trips) -> Labelled:
    """Whole trips; or, where labels came fix by fix, each run of one label."""
    trip: Ints = np.flatnonzero(trips.fix_counts)
    start = trips.offsets[trip]
    if trips.fix_mode is None:
        unknown = pl.repeat(None, len(trips), dtype=pl.String, eager=True)
        mode = trips.table.get_column("mode", default=unknown).gather(trip)
    else:
        changes = np.flatnonzero(trips.fix_mode.ne_missing(trips.fix_mode.shift()).to_numpy())
        start = np.union1d(start, changes)
        trip = np.searchsorted(trips.offsets, start, side="right") - 1
        mode = trips.fix_mode.gather(start)
    if mode.dtype in (pl.Categorical, pl.Enum):
        mode = mode.cast(pl.String)
    fixes = np.diff(start, append=len(trips.time))
    kept = mode.is_not_null().to_numpy() & (trips.time[start + fixes - 1] > trips.time[start])
    return Labelled(trip[kept], start[kept], fixes[kept], mode.filter(kept).alias("mode"))


def split_by_user(trips: Trips, test_share: float, seed: int) -> Split:
    """Keep each user on one side, since people repeat their journeys; failing that, each trip."""
    legs = labelled_legs(trips)
    _check_modes(legs.mode)
    random = np.random.default_rng(seed)
    shares = (test_share, _VALIDATION_SHARE)
    users = _codes(trips.table["driver"]) if "driver" in trips.table.columns else np.zeros(1, int)
    if users.max() + 1 >= _FEWEST_USERS:
        split = _share_out(users, legs, shares, random)
        if len(split.validation) and (len(split.test) or not test_share):
            return split
    why = "Too few users to keep some apart" if users.max() else "No users to keep apart"
    log.warning("%s, so mode is split by trip: expect lower scores for other people.", why)
    return _share_out(np.arange(len(trips)), legs, shares, random)


def _check_modes(modes: pl.Series) -> None:
    count = modes.n_unique()
    if count == 1:
        raise UnsuitableDataError(
            f"mode needs trips in two or more modes, and all are {modes[0]!r}."
        )
    if count > _MOST_MODES or count > len(modes) / 2:
        raise UnsuitableDataError(
            f"There are {count:,} different modes in {len(modes):,} legs. mode learns up to "
            f"{_MOST_MODES}, from several legs each; name their column with --column mode=NAME."
        )


def _codes(values: pl.Series) -> Ints:
    """A number from 0 for each distinct value; the missing ones share the last."""
    ranks = values.cast(pl.String).rank("dense")
    return np.asarray(ranks.fill_null(values.n_unique()).to_numpy(), np.int64) - 1


def _share_out(
    groups: Ints, legs: Labelled, shares: tuple[float, float], random: np.random.Generator
) -> Split:
    counts = np.zeros((groups.max() + 1, legs.mode.n_unique()), np.int64)
    np.add.at(counts, (groups[legs.trip], _codes(legs.mode)), 1)
    free = np.ones(len(counts), bool)
    test, validation = (_draw(counts, free, share * counts.sum(), random) for share in shares)
    return Split(*(np.flatnonzero(side[groups]) for side in (free, validation, test)))


def _draw(counts: Ints, free: Bools, wanted: float, random: np.random.Generator) -> Bools:
    """Take groups out of `free` to make up about `wanted` legs; `counts` is [groups, modes].

    Every mode stays in what is left, and so do half of the legs.
    """
    sizes, left, drawn = counts.sum(axis=1), counts[free].sum(axis=0), np.zeros(len(free), bool)
    fewest_left, size = left.sum() / 2, 0
    shuffled = random.permutation(np.flatnonzero(free))
    # At random, those that bring the size nearer; then, if that left it far short, the smallest.
    by_size = shuffled[np.argsort(sizes[shuffled], kind="stable")]
    for order, enough, overshoot in ((shuffled, wanted, 0.5), (by_size, wanted / 2, 0)):
        for group in order:
            if size >= enough:
                break
            rest = left - counts[group]
            nearer = size + overshoot * sizes[group] <= wanted
            if free[group] and nearer and rest.all() and rest.sum() >= fewest_left:
                free[group], drawn[group], left, size = False, True, rest, size + sizes[group]
    return drawn
