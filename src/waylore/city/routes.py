"""Chains of segments, one for each trip."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from waylore._core import ragged
from waylore._core.arrays import Bools, Floats, Ints

ROW = np.dtype([("segment", "i4"), ("from_m", "f4"), ("to_m", "f4"), ("part", "i4")])
"""A row of `Routes`, as compiled code writes it."""


@dataclass(frozen=True, eq=False)
class Routes:
    """Route i has the rows `offsets[i]:offsets[i + 1]`; none if there is no route.

    Within a part, each row begins where the one before ends. A new part begins after a break.
    """

    offsets: Ints
    segment: Ints
    """The segment's number in its city."""
    from_m: Floats
    to_m: Floats
    """The stretch used, in metres from the segment's start."""
    part: Ints

    @classmethod
    def of_rows(cls, counts: Ints, rows: np.ndarray) -> "Routes":
        columns = (
            np.ascontiguousarray(rows[name]) for name in ("segment", "from_m", "to_m", "part")
        )
        return cls(ragged.offsets_from(counts), *columns)

    @classmethod
    def join(cls, parts: Sequence["Routes"]) -> "Routes":
        return cls(
            ragged.offsets_from(np.concatenate([routes.counts for routes in parts])),
            np.concatenate([routes.segment for routes in parts]),
            np.concatenate([routes.from_m for routes in parts]),
            np.concatenate([routes.to_m for routes in parts]),
            np.concatenate([routes.part for routes in parts]),
        )

    def __len__(self) -> int:
        return len(self.offsets) - 1

    @cached_property
    def counts(self) -> Ints:
        """The rows in each route."""
        return np.diff(self.offsets)

    @property
    def metres(self) -> Floats:
        """The length of each row."""
        return self.to_m - self.from_m

    @cached_property
    def length_m(self) -> Floats:
        """The length of each route."""
        return ragged.sums(self.metres, self.offsets)

    @property
    def part_starts(self) -> Bools:
        """Which rows begin a part."""
        starts = np.diff(self.part, prepend=-1) != 0
        starts[self.offsets[:-1][self.counts > 0]] = True
        return np.asarray(starts)

    @property
    def parts(self) -> Ints:
        """The parts in each route."""
        return ragged.sums(self.part_starts, self.offsets).astype(np.int32)

    def take(self, routes: Ints) -> "Routes":
        offsets, rows = ragged.take(self.offsets, routes)
        return Routes(
            offsets, self.segment[rows], self.from_m[rows], self.to_m[rows], self.part[rows]
        )
