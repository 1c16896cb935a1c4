"""Spatial views of a trip, and their text and pictures interleaved in time order.

To add a scale, write a `SpatialView` here and list it in `VIEWS`.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any, ClassVar, NamedTuple

import numpy as np

from waylore.city import City
from waylore.city.area import Area, cells_at
from waylore.drawing import Line, Mark, View, draw, end_marks, nearby
from waylore.engines.trajmllm.config import ViewSettings
from waylore.engines.trajmllm.layers import LAYERS, Layer, LayerContext
from waylore.engines.trajmllm.prompt import tokens_at_most
from waylore.engines.trajmllm.trajectory import Trajectory

_NUMBERED_FIXES = 7


@dataclass(frozen=True, eq=False)
class Query:
    """All that is shown and said about one trip."""

    trajectory: Trajectory
    departure: float
    """NaN if it is unknown or hidden."""
    timezone: str
    question: str
    finished: bool = True
    numbered: bool = False
    """Whether the answer refers to fixes by number, so that some must be labelled."""
    candidates: tuple[Mark, ...] = ()
    suspect: Line | None = None
    area: Area | None = None
    """The part of the map to show, where the map's extent could leak the hidden fixes."""

    @property
    def ends(self) -> list[Mark]:
        return end_marks(self.trajectory.line, "end" if self.finished else "now")


class Scene(NamedTuple):
    """A part of a trip at one scale, of which each layer makes a picture and a line of text."""

    title: str
    trajectory: Trajectory
    view: View
    lines: list[Line]
    marks: list[Mark]


class SpatialView(ABC):
    """A way to group a trip's stretches into scenes."""

    priority: ClassVar[int]
    """When pictures or tokens run short, lower numbers are served first."""
    layered: ClassVar[bool] = True
    """Whether a scene is described and drawn for each layer, or once, around the candidates."""

    @abstractmethod
    def scenes(self, query: Query, stretches: list[Trajectory]) -> list[Scene]:
        """In time order."""


class GlobalView(SpatialView):
    """The whole trip, with the places where its stretches meet."""

    priority = 1

    def scenes(self, query: Query, stretches: list[Trajectory]) -> list[Scene]:
        whole = query.trajectory
        marks = [_mark(part, 0, f"S{number}") for number, part in enumerate(stretches[1:], 2)]
        marks = _fix_numbers(whole) if query.numbered else marks
        title = "Whole trip" if query.finished else "Trip so far"
        return [_scene(title, query, whole, marks)]


class LocalView(SpatialView):
    """Each stretch close up."""

    priority = 2

    def scenes(self, query: Query, stretches: list[Trajectory]) -> list[Scene]:
        if len(stretches) == 1:
            return []
        return [
            _scene(f"Stretch S{number}", query, part, _fix_numbers(part) if query.numbered else [])
            for number, part in enumerate(stretches, 1)
        ]


class CandidateView(SpatialView):
    """The candidate destinations, and the trip's approach to them."""

    priority = 0
    layered = False

    def scenes(self, query: Query, stretches: list[Trajectory]) -> list[Scene]:
        if not query.candidates:
            return []
        whole, marks = query.trajectory, [query.ends[-1], *query.candidates]
        lon, lat = np.array([(mark.lon, mark.lat) for mark in marks]).T
        return [Scene("Candidates", whole, View.around(lon, lat), _lines(query, whole), marks)]


VIEWS: tuple[SpatialView, ...] = (GlobalView(), LocalView(), CandidateView())


def _scene(title: str, query: Query, focus: Trajectory, marks: list[Mark]) -> Scene:
    view = View.around(focus.line.lon, focus.line.lat)
    return Scene(title, focus, view, _lines(query, focus), [*query.ends, *marks])


def _lines(query: Query, focus: Trajectory) -> list[Line]:
    lines = [] if focus is query.trajectory else [query.trajectory.line._replace(role="rest")]
    lines.append(focus.line)
    if query.suspect is not None:
        lines.append(query.suspect)
    return [*lines, Line(focus.lon, focus.lat, "fixes")] if focus.has_fixes else lines


def _mark(trajectory: Trajectory, point: int, label: str) -> Mark:
    return Mark(float(trajectory.lon[point]), float(trajectory.lat[point]), "point", label)


def _fix_numbers(trajectory: Trajectory) -> list[Mark]:
    spread = np.linspace(0, len(trajectory.lon) - 1, _NUMBERED_FIXES + 2)[1:-1]
    points = np.unique(spread.round().astype(int)).tolist()
    return [_mark(trajectory, point, str(trajectory.first + point)) for point in points]


@dataclass(eq=False)
class _Entry:
    """A line of text about a scene, and the picture that may follow it."""

    scene: Scene
    heading: str
    clauses: list[str]
    priority: int
    depth: int = -1
    """Its layer's place in the task's list; -1 for the scene's own line."""
    drawn: dict[str, Any] | None = None
    """None if it has no picture."""

    @property
    def text(self) -> str:
        heading = self.heading if self.drawn is None else f"{self.heading} (next picture)"
        if self.clauses:
            return f"{heading}: {'; '.join(self.clauses)}."
        return "" if self.drawn is None else f"{heading}."


def interleave(
    query: Query, layer_names: Sequence[str], settings: ViewSettings
) -> list[str | bytes]:
    """Text and JPEG pictures in turn. The first layer is the most important for the task."""
    layers = [LAYERS[name] for name in layer_names if name not in settings.without]
    evenly = "segmentation" in settings.without
    stretches = query.trajectory.stretches(settings.most_stretches, evenly=evenly)
    opening = query.trajectory.describe_start(query.departure, query.timezone)
    entries = [
        entry
        for view in VIEWS
        for scene in view.scenes(query, stretches)
        for entry in _entries(query, view, scene, layers, settings.theta_m)
    ]
    _limit_pictures(entries, settings.pictures)
    _limit_tokens(entries, settings.trip_tokens - tokens_at_most(opening + query.question))
    city = query.trajectory.city
    pictures = [
        draw(city, scene.view, scene.lines, scene.marks, area=query.area, **drawn)
        for scene, drawn in ((entry.scene, entry.drawn) for entry in entries)
        if drawn is not None
    ]
    if "order" in settings.without:
        pictures = _deranged(pictures)
    parts: list[str | bytes] = []
    lines = [opening]
    for entry in entries:
        lines.append(entry.text)
        if entry.drawn is not None:
            parts += ["\n".join(filter(None, lines)), pictures.pop(0)]
            lines = []
    return [*parts, "\n".join(filter(None, [*lines, query.question]))]


def _entries(
    query: Query, view: SpatialView, scene: Scene, layers: list[Layer], theta_m: float
) -> list[_Entry]:
    trajectory, city = scene.trajectory, scene.trajectory.city
    if city is not None and not view.layered:
        return [_candidate_entry(query, city, view, scene, layers, theta_m)]
    motion = trajectory.describe_motion(numbered=query.numbered)
    own = _Entry(scene, scene.title, motion, view.priority)
    if city is None or not layers:
        own.drawn = {}
        return [own]
    near = nearby(city, trajectory.line, theta_m)
    context = LayerContext(city, trajectory, near, whole=trajectory is query.trajectory)
    entries = [own]
    for depth, layer in enumerate(layers):
        drawn = layer.drawn(near)
        shown = drawn if depth == 0 or any(map(len, drawn.values())) else None
        heading = f"Its {layer.title}"
        entries.append(_Entry(scene, heading, layer.describe(context), view.priority, depth, shown))
    return entries


def _candidate_entry(
    query: Query, city: City, view: SpatialView, scene: Scene, layers: list[Layer], theta_m: float
) -> _Entry:
    apart = np.full((2 * len(query.candidates), 2), np.nan)  # a line that breaks after every place
    apart[::2] = [(mark.lon, mark.lat) for mark in query.candidates]
    near = nearby(city, Line(*apart.T), theta_m)
    if query.area is not None:
        pois = city.pois[near.pois]
        inside = query.area.holds(cells_at(pois["lon"].to_numpy(), pois["lat"].to_numpy()))
        near = near._replace(pois=near.pois[inside])
    clauses, drawn = [], dict[str, Any]()
    for layer in layers:
        if layer.shows_candidates:
            clauses += layer.describe_candidates(city, near, query.candidates)
            drawn |= layer.drawn(near)
    return _Entry(scene, scene.title, clauses, view.priority, 0, drawn)


def _limit_pictures(entries: list[_Entry], most: int) -> None:
    """Keep the first layer at every scale, then the other layers, widest scale first.

    A layer is pictured for all of a view's scenes or for none, so that no stretch is favoured.
    """

    def rank(entry: _Entry) -> tuple[bool, int, int]:
        return entry.depth > 0, entry.priority, entry.depth

    pictured = sorted((entry for entry in entries if entry.drawn is not None), key=rank)
    for _, members in groupby(pictured, rank):
        group = list(members)
        if len(group) <= most:
            most -= len(group)
            continue
        for entry in group:
            entry.drawn = None


def _limit_tokens(entries: list[_Entry], most_tokens: int) -> None:
    """Drop the least important clauses until the text fits, from all stretches alike."""

    def rank(entry: _Entry) -> tuple[int, int, int]:
        return len(entry.clauses) + entry.priority + entry.depth, entry.priority, entry.depth

    while tokens_at_most("\n".join(entry.text for entry in entries)) > most_tokens:
        with_text = [entry for entry in entries if entry.clauses]
        if not with_text:
            return
        least_important = max(map(rank, with_text))
        for entry in with_text:
            if rank(entry) == least_important:
                entry.clauses.pop()


def _deranged(pictures: list[bytes]) -> list[bytes]:
    """A derangement that depends only on their number: no picture follows its own text."""
    order = np.random.default_rng(len(pictures)).permutation(len(pictures))
    source = np.empty_like(order)
    source[order] = np.roll(order, 1)
    return [pictures[index] for index in source]
