"""A case as text and pictures, interleaved in time order and kept within a request's bounds."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import numpy as np

from waylore.city import City
from waylore.city.area import cells_at
from waylore.drawing import Line, draw, nearby
from waylore.engines.trajmllm.case import Case, Scene
from waylore.engines.trajmllm.config import ViewSettings
from waylore.engines.trajmllm.layers import LAYERS, Context, Layer
from waylore.engines.trajmllm.motion import describe_motion
from waylore.engines.trajmllm.views import VIEWS, SpatialView
from waylore.engines.trajmllm.wording import tokens_at_most


@dataclass(eq=False)
class _Entry:
    """A line of text about a scene, and the picture that may follow it."""

    scene: Scene
    heading: str
    clauses: list[str]
    priority: int
    """Of its spatial view."""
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


def interleave(case: Case, layer_names: Sequence[str], settings: ViewSettings) -> list[str | bytes]:
    """Text and JPEG pictures in turn. The first layer is the one that the task needs most."""
    layers = [LAYERS[name] for name in layer_names if name not in settings.without]
    stretches = case.course.stretches(
        settings.most_stretches, evenly="segmentation" in settings.without
    )
    entries = [
        entry
        for view in VIEWS
        for scene in view.scenes(case, stretches)
        for entry in _entries(case, view, scene, layers, settings.theta_m)
    ]
    _ration_pictures(entries, settings.pictures)
    _ration_words(entries, settings.trip_tokens - tokens_at_most(case.opening + case.question))
    pictures = [
        draw(case.course.city, scene.view, scene.lines, scene.marks, area=case.area, **entry.drawn)
        for entry in entries
        for scene in [entry.scene]
        if entry.drawn is not None
    ]
    if "order" in settings.without:
        pictures = _deranged(pictures)
    parts: list[str | bytes] = []
    lines = [case.opening]
    for entry in entries:
        lines.append(entry.text)
        if entry.drawn is not None:
            parts += ["\n".join(filter(None, lines)), pictures.pop(0)]
            lines = []
    return [*parts, "\n".join(filter(None, [*lines, case.question]))]


def _entries(
    case: Case, view: SpatialView, scene: Scene, layers: list[Layer], theta_m: float
) -> list[_Entry]:
    course, city = scene.course, scene.course.city
    if city is not None and not view.layered:
        return [_choices(case, city, view, scene, layers, theta_m)]
    own = _Entry(scene, scene.title, describe_motion(course, numbered=case.numbered), view.priority)
    if city is None or not layers:
        own.drawn = {}
        return [own]
    context = Context(city, course, nearby(city, course.line, theta_m), course is case.course)
    entries = [own]
    for depth, layer in enumerate(layers):
        drawn = layer.drawn(context.near)
        shown = drawn if depth == 0 or any(map(len, drawn.values())) else None
        heading = f"Its {layer.title}"
        entries.append(_Entry(scene, heading, layer.describe(context), view.priority, depth, shown))
    return entries


def _choices(
    case: Case, city: City, view: SpatialView, scene: Scene, layers: list[Layer], theta_m: float
) -> _Entry:
    apart = np.full((2 * len(case.choices), 2), np.nan)  # a line that breaks after every place
    apart[::2] = [(mark.lon, mark.lat) for mark in case.choices]
    near = nearby(city, Line(*apart.T), theta_m)
    if case.area is not None:
        pois = city.pois[near.pois]
        inside = case.area.holds(cells_at(pois["lon"].to_numpy(), pois["lat"].to_numpy()))
        near = near._replace(pois=near.pois[inside])
    added = [layer.at_choices(city, near, case.choices) for layer in layers]
    clauses = [clause for addition in added for clause in addition.clauses]
    drawn = {name: rows for addition in added for name, rows in addition.drawn.items()}
    return _Entry(scene, scene.title, clauses, view.priority, 0, drawn)


def _ration_pictures(entries: list[_Entry], most: int) -> None:
    """The first layer at every scale, then the others, widest first.

    A layer is pictured for all of a view's scenes or for none, so that no stretch is favoured.
    """

    def rank(entry: _Entry) -> tuple[bool, int, int]:
        return entry.depth > 0, entry.priority, entry.depth

    wanting = sorted((entry for entry in entries if entry.drawn is not None), key=rank)
    for _, members in groupby(wanting, rank):
        group = list(members)
        if len(group) <= most:
            most -= len(group)
            continue
        for entry in group:
            entry.drawn = None


def _ration_words(entries: list[_Entry], most_tokens: int) -> None:
    """Drop the least needed clauses until the text fits, from all stretches alike."""

    def rank(entry: _Entry) -> tuple[int, int, int]:
        return len(entry.clauses) + entry.priority + entry.depth, entry.priority, entry.depth

    while tokens_at_most("\n".join(entry.text for entry in entries)) > most_tokens:
        wordy = [entry for entry in entries if entry.clauses]
        if not wordy:
            return
        least_needed = max(map(rank, wordy))
        for entry in wordy:
            if rank(entry) == least_needed:
                entry.clauses.pop()


def _deranged(pictures: list[bytes]) -> list[bytes]:
    """Shuffled so that none follows its own text, in the same way for as many pictures."""
    order = np.random.default_rng(len(pictures)).permutation(len(pictures))
    source = np.empty_like(order)
    source[order] = np.roll(order, 1)
    return [pictures[index] for index in source]
