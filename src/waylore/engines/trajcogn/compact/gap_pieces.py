"""The route of a gap between two fixes, cut into equal pieces, and what is known of each."""

from typing import NamedTuple, Self

import numpy as np

from waylore._core import ragged
from waylore._core.arrays import Floats, Ints
from waylore._core.geometry import distance_m
from waylore.engines.common.paces import RouteClocks
from waylore.engines.trajcogn.compact.inputs import as_features
from waylore.tasks.gaps import RoutedGaps, interpolate, thousandths

PIECES = 24
PIECE_FEATURES, GAP_FEATURES = 14, 18
_MOST_HIDDEN = 6
"""In a gap, to learn from. More would say little else."""


class GapPieces(NamedTuple):
    """G gaps, of P pieces each."""

    log_s: Floats  # [G, P] by the paces of the cells
    features: Floats  # float16 [G, P, PIECE_FEATURES]
    context: Floats  # [G, GAP_FEATURES]
    row: Ints  # [G, P] of the routes, at each piece's middle

    @classmethod
    def of(
        cls, routed: RoutedGaps, clocks: RouteClocks, gap: Ints, row_s: Floats, row_nats: Floats
    ) -> Self:
        """With the encoder's time for each row, and its surprisal at the exit taken from it."""
        edges, seconds = edges_mm(routed, gap), routed.gaps.seconds[gap, None]
        metres = (edges[:, -1:] - edges[:, :1]) / (1000 * PIECES)
        row = np.searchsorted(routed.row_mm, (edges[:, 1:] + edges[:, :-1]) // 2, "right") - 1

        def spent_s(edge_mm: Ints, clock_ms: Ints) -> Floats:
            return (np.diff(interpolate(edges, edge_mm, clock_ms)) / 1000 + 0.01).astype(np.float32)

        usual, moving, cell = (spent_s(clocks.edge_mm, clock) for clock in clocks[1:])
        own = spent_s(routed.row_mm, ragged.offsets_from(thousandths(row_s)))
        totals = np.hstack([one.sum(1, keepdims=True) for one in (usual, moving, cell, own)])
        before_s, middle_mm = moving.cumsum(1) - moving / 2, edges[:, :-1] + 500 * metres
        nats = ragged.offsets_from(thousandths(row_nats))
        by_piece = [
            *(np.log((metres + 0.1) / (8 * one)) for one in (moving, cell, own)),
            np.log(cell / usual) * 2,
            np.log(cell * PIECES / totals[:, 2:3]),
            # When it could be here at the earliest and at the latest, as shares of the gap's time.
            *(3 * (one / seconds).clip(0, 2) - 1 for one in (before_s, totals[:, 1:2] - before_s)),
            *(4 * (one.cumsum(1) - one / 2) / one.sum(1)[:, None] - 2 for one in (cell, own)),
            np.exp(-metres * np.arange(PIECES) / 50),
            np.exp(-metres * np.arange(PIECES)[::-1] / 50),
            np.log1p((routed.row_mm[row + 1] - middle_mm).clip(0) / 20_000) - 1.5,
            np.log1p((middle_mm - routed.row_mm[row]).clip(0) / 20_000) - 1.5,
            np.log1p(row_nats[row]),
        ]
        context = as_features(
            np.log(seconds / 120).clip(-1.5, 2),
            np.log(metres / 30 + 0.02),
            np.log(seconds / totals).clip(-2, 3),
            np.log1p((nats[routed.last_row[gap]] - nats[routed.first_row[gap]]) / 1000) - 1,
            *_surroundings(routed, clocks, gap),
        )
        features = np.stack(by_piece, 2, dtype=np.float32).astype(np.float16)
        return cls(np.log(cell), features, context, row)


def edges_mm(routed: RoutedGaps, gap: Ints) -> Ints:
    """[gaps, PIECES + 1]: the distances along the routes at which pieces meet."""
    from_mm, to_mm = routed.from_mm[gap, None], routed.to_mm[gap, None]
    return np.asarray(from_mm + (to_mm - from_mm) * np.arange(PIECES + 1) // PIECES)


def _surroundings(routed: RoutedGaps, clocks: RouteClocks, gap: Ints) -> list[Floats]:
    """How direct each gap is, how late those before and after it were, and reported speeds."""
    gaps, trips = routed.gaps, routed.gaps.trips
    from_ms, to_ms = (
        interpolate(at, clocks.edge_mm, clocks.cell_ms) for at in (routed.from_mm, routed.to_mm)
    )
    # A trip's last gap takes no time, which makes the neighbours across trips NaN.
    seconds = np.where(routed.on_route & (gaps.seconds > 0), gaps.seconds, np.nan)
    late = np.log((seconds + 10) / ((to_ms - from_ms) / 1000 + 10)).clip(-2, 3)
    start, end = gaps.start[gap], gaps.end[gap]
    straight_m = distance_m(trips.lon[start], trips.lat[start], trips.lon[end], trips.lat[end])
    length_m = (routed.to_mm[gap] - routed.from_mm[gap]) / 1000
    columns = [2 * np.log((length_m + 50) / (straight_m + 50)).clip(-1, 2)]
    for shift, fix in ((1, start), (-1, end)):
        beside, reported = np.roll(late, shift)[gap], trips.fix_value("speed_mps")[fix]
        off_road = np.log1p(routed.matched.fixes.distance_m[fix] / 5) - 1
        columns += [beside, np.isnan(beside), np.log1p(reported) - 1.5, np.isfinite(reported)]
        columns.append(off_road)
    return columns


class HiddenGains(NamedTuple):
    """Some hidden fixes of each of G gaps. A gap with fewer has gains of 0 for the rest."""

    elapsed: Floats  # [G, H] shares of the gap's time
    gain_m: Floats  # float16 [G, H, P]
    """How much nearer to the fix each piece's end is than its start."""

    @classmethod
    def of(cls, routed: RoutedGaps, gap: Ints, elapsed: Floats, lon: Floats, lat: Floats) -> Self:
        """From a row for each hidden fix, in order."""
        gaps, first, counts = np.unique(gap, return_index=True, return_counts=True)
        kept, slot = np.minimum(counts, _MOST_HIDDEN)[:, None], np.arange(_MOST_HIDDEN)
        fix = first[:, None] + (2 * np.minimum(slot, kept - 1) + 1) * counts[:, None] // (2 * kept)
        edges = edges_mm(routed, gaps)
        at = routed.positions(gaps.repeat(PIECES + 1), np.full(edges.size, 0.5), edges.ravel())
        on_route = (axis.reshape(len(gaps), 1, -1) for axis in (at.lon, at.lat))
        away_m = distance_m(lon[fix, None], lat[fix, None], *on_route)
        gain_m = -np.diff(away_m).clip(-1e4, 1e4) * (slot < kept)[:, :, None]
        return cls(elapsed[fix].astype(np.float32), gain_m.astype(np.float16))
