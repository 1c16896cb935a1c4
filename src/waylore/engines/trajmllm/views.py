"""Spatial views: the scales at which a trip is shown. A new one is a class, listed in `VIEWS`."""

from abc import ABC, abstractmethod
from typing import ClassVar

import numpy as np

from waylore.drawing import Line, Mark, View, end_marks
from waylore.engines.trajmllm.case import Case, Scene
from waylore.engines.trajmllm.course import Course

_NUMBERED_FIXES = 7


class SpatialView(ABC):
    """A way to group a trip's stretches into scenes."""

    priority: ClassVar[int]
    """Where pictures or words run short, lower numbers are served first."""
    layered: ClassVar[bool] = True
    """Whether a scene is described and drawn for each layer, or once, around the choices."""

    @abstractmethod
    def scenes(self, case: Case, stretches: list[Course]) -> list[Scene]:
        """In time order."""


class Global(SpatialView):
    """The whole trip, with the places where its stretches meet."""

    priority = 1

    def scenes(self, case: Case, stretches: list[Course]) -> list[Scene]:
        whole = case.course
        marks = [_mark(part, 0, f"S{number}") for number, part in enumerate(stretches[1:], 2)]
        marks = _fix_numbers(whole) if case.numbered else marks
        title = "Whole trip" if case.finished else "Trip so far"
        ends = end_marks(whole.line, case.last_mark)
        return [Scene(title, whole, _frame(whole.line), _lines(case, whole), [*ends, *marks])]


class Local(SpatialView):
    """Each stretch close up."""

    priority = 2

    def scenes(self, case: Case, stretches: list[Course]) -> list[Scene]:
        if len(stretches) == 1:
            return []
        return [
            Scene(
                f"Stretch S{number}",
                part,
                _frame(part.line),
                _lines(case, part),
                [
                    *end_marks(case.course.line, case.last_mark),
                    *(_fix_numbers(part) if case.numbered else ()),
                ],
            )
            for number, part in enumerate(stretches, 1)
        ]


class Choices(SpatialView):
    """The places to choose among, and the way the trip came towards them."""

    priority = 0
    layered = False

    def scenes(self, case: Case, stretches: list[Course]) -> list[Scene]:
        if not case.choices:
            return []
        whole = case.course
        marks = [end_marks(whole.line, case.last_mark)[-1], *case.choices]
        lon, lat = np.array([(mark.lon, mark.lat) for mark in marks]).T
        return [Scene("Candidates", whole, View.around(lon, lat), _lines(case, whole), marks)]


VIEWS: tuple[SpatialView, ...] = (Global(), Local(), Choices())


def _frame(line: Line) -> View:
    return View.around(line.lon, line.lat)


def _lines(case: Case, focus: Course) -> list[Line]:
    lines = [] if focus is case.course else [case.course.line._replace(role="rest")]
    lines.append(focus.line)
    if case.suspect is not None:
        lines.append(case.suspect)
    return [*lines, Line(focus.lon, focus.lat, "fixes")] if focus.has_fixes else lines


def _mark(course: Course, point: int, label: str) -> Mark:
    return Mark(float(course.lon[point]), float(course.lat[point]), "point", label)


def _fix_numbers(course: Course) -> list[Mark]:
    spread = np.linspace(0, len(course.lon) - 1, _NUMBERED_FIXES + 2)[1:-1]
    points = np.unique(spread.round().astype(int)).tolist()
    return [_mark(course, point, str(course.first + point)) for point in points]
