"""A trip's lines, fixes and arrows."""

from collections.abc import Sequence

import numpy as np

from waylore._core.arrays import Bools, Floats
from waylore.drawing.canvas import Canvas, Pen, packed
from waylore.drawing.overlay import Line, Role

_STYLES: dict[Role, tuple[float, str]] = {
    "rest": (4.5, "#86a5f0"),
    "trip": (5.5, "#1447d6"),
    "suspect": (6.5, "#e3101e"),
}
"""Width and colour. Later roles lie on top."""
_ARROW = np.array([10, -8 + 8j, -4, -8 - 8j])
"""Points are complex here, so that a product turns them."""
_TAIL_AND_TIP_PX = np.array([[-8], [8]])
_ARROW_GAP_PX = 110
_MAX_ARROWS = 2000
"""Along one line, most of which is then out of view."""


def draw_tracks(canvas: Canvas, lines: Sequence[Line]) -> None:
    """Each role's lines, then their arrows, then the fixes."""
    runs = {role: [_edges(canvas, line) for line in lines if line.role == role] for role in _STYLES}
    edges = {role: np.concatenate(own) for role, own in runs.items() if own}
    for role, own in edges.items():
        width_px, colour = _STYLES[role]
        canvas.stroke(own, width_px + 3, Pen(colour, "white", 1.5))
    for number, role in enumerate(edges):
        width_px, colour = _STYLES[role]
        arrows = np.concatenate([_arrows(run, width_px / 5.5) for run in runs[role]])
        arrows = arrows[canvas.holds(*arrows[:, 0].T)]
        for above in list(edges.values())[number + 1 :]:
            arrows = arrows[_clear_of(arrows[:, 2], above, 12.0)]
        _draw_arrows(canvas, arrows, colour)
    for line in lines:
        if line.role == "fixes":
            points = _points(canvas, line)
            draw_dots(canvas, points[np.isfinite(points).all(axis=1)], 4.5, "black")


def draw_dots(canvas: Canvas, points: Floats, width_px: float, colour: str) -> None:
    """Dots with a white rim."""
    canvas.stroke(np.hstack([points, points]), width_px + 2.5, Pen(colour, "white", 1.25))


def _draw_arrows(canvas: Canvas, arrows: Floats, colour: str) -> None:
    sides = np.concatenate([arrows, arrows[:, [1, 2, 3, 0]]], axis=2).reshape(-1, 4)
    canvas.stroke(sides, 3.5, Pen("white"))
    canvas.fill(sides, np.arange(len(sides)) // len(_ARROW), np.full(len(arrows), packed(colour)))
    canvas.stroke(sides, 1, Pen(colour))


def _clear_of(points: Floats, edges: Floats, gap_px: float) -> Bools:
    start, end = edges.view(complex).T
    step, away = end - start, points.copy().view(complex) - start
    along = np.clip((away * step.conj()).real / (np.abs(step) ** 2 + 1e-9), 0, 1)
    return np.asarray((np.abs(away - along * step) > gap_px).all(axis=1))


def _points(canvas: Canvas, line: Line) -> Floats:
    return np.column_stack(canvas.view.pixels(line.lon, line.lat)).astype(float)


def _edges(canvas: Canvas, line: Line) -> Floats:
    points = _points(canvas, line)
    known = np.isfinite(points[:, 0] + points[:, 1])
    return np.concatenate([points[:-1], points[1:]], axis=1)[known[:-1] & known[1:]]


def _arrows(edges: Floats, scale: float) -> Floats:
    """The corners of evenly spaced arrowheads: [arrows, corners, 2]."""
    starts, ends = edges.view(complex).T
    lengths = np.abs(ends - starts)
    reached = lengths.cumsum()
    if not len(edges) or reached[-1] < _ARROW_GAP_PX / 3:
        return np.zeros((0, len(_ARROW), 2))
    count = int(min(max(reached[-1] / _ARROW_GAP_PX, 1), _MAX_ARROWS))
    # An arrow follows the line from its tail to its tip, not the jitter of a single step.
    along = (np.arange(count) + 0.5) * (reached[-1] / count) + _TAIL_AND_TIP_PX
    edge = reached.searchsorted(along)
    tail, tip = ends[edge] - (ends - starts)[edge] * (reached[edge] - along) / lengths[edge]
    span = np.abs(tip - tail)
    kept = (span > 12) & (span < 17)  # neither at a hairpin nor across a break
    ahead = (tip - tail)[kept] / span[kept]
    corners = (tail + tip)[kept, None] / 2 + scale * ahead[:, None] * _ARROW
    return np.asarray(corners.view(float).reshape(-1, len(_ARROW), 2))
