"""A request of the fast preset: its pictures, and as many facts as fit beside them."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from waylore._core.arrays import Floats
from waylore.city import City
from waylore.city.area import Area
from waylore.drawing import LEGEND, Line, Mark, View, draw
from waylore.engines.trajmllm.prompt import tokens_at_most

MOST_TOKENS = 2_000
_SIZE_PX = 576
_PICTURE_TOKENS = 445
_FRAMING_TOKENS = 30
_LEAST_GAP_PX = 9
_FEWEST_FACT_TOKENS = 300
"""A prompt that a user has lengthened comes on top of the limit, rather than leave no facts."""

BASE_LEGEND = (
    f"North is up. The trip is {LEGEND['trip']}. Motorways are red, primary roads orange, "
    "secondary yellow, railways dark grey. Small arrows mark one-way streets; flat grey is "
    "unmapped."
)


class Panel(NamedTuple):
    """One picture."""

    title: str
    view: View
    lines: Sequence[Line]
    marks: Sequence[Mark]
    layers: Mapping[str, Any] = {}
    """Further arguments of `draw`."""


class Summary(NamedTuple):
    """All that is shown and said about one trip."""

    city: City | None
    opening: str
    panels: Sequence[Panel]
    """The most important first."""
    facts: Sequence[str]
    """Lines, the most important first. One that does not fit is left out."""
    question: str
    area: Area | None = None
    """The part of the map to show, where the map's extent could leak the hidden fixes."""


def view_of(*parts: Line, least_width_m: float = 500) -> View:
    """The view that holds these lines."""
    lon: Floats = np.concatenate([part.lon for part in parts])
    lat: Floats = np.concatenate([part.lat for part in parts])
    return View.around(lon, lat, least_width_m=least_width_m, size_px=_SIZE_PX)


def count_tokens(text: str) -> int:
    """Enough for any usual tokenizer, and for the estimate of cost."""
    return max(tokens_at_most(text), len(text.encode()) // 3 + 1)


def lay_out(summary: Summary, most_pictures: int, system_tokens: int) -> list[str | bytes]:
    """Text and JPEG pictures in turn."""
    panels, parts = summary.panels[:most_pictures], list[str | bytes]()
    texts = [summary.opening]
    for panel in panels:
        options = {"area": summary.area, "one_ways": True, "map_edge": True, **panel.layers}
        parts.append("\n".join([*texts, f"{panel.title}:"]))
        lines = [line for line in panel.lines if not _is_crowded(line, panel.view)]
        parts.append(draw(summary.city, panel.view, lines, panel.marks, **options))
        texts = []
    fixed = "\n".join([summary.opening, *(panel.title for panel in panels), summary.question])
    left = MOST_TOKENS - _FRAMING_TOKENS - _PICTURE_TOKENS * len(panels) - system_tokens
    left = max(left - count_tokens(fixed), _FEWEST_FACT_TOKENS)
    for fact in summary.facts:
        if (tokens := count_tokens(fact) + 1) <= left:
            texts.append(fact)
            left -= tokens
    return [*parts, "\n".join([*texts, summary.question])]


def _is_crowded(line: Line, view: View) -> bool:
    """Whether these are fixes whose dots would hide the trip's line."""
    if line.role != "fixes" or len(line.lon) < 2:
        return False
    return bool(np.hypot(*np.diff(view.pixels(line.lon, line.lat))).mean() < _LEAST_GAP_PX)
