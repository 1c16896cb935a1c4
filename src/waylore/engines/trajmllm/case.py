"""What there is to say and show about one question."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from waylore.city.area import Area
from waylore.drawing import Line, Mark, View
from waylore.engines.trajmllm.course import Course


@dataclass(frozen=True, eq=False)
class Case:
    """One question, in the terms that views work with."""

    course: Course
    opening: str
    """When and where the trip began, as far as that may be told."""
    question: str
    finished: bool = True
    numbered: bool = False
    """Whether the answer refers to fixes by number, so that some must be labelled."""
    choices: tuple[Mark, ...] = ()
    """Labelled places to choose among."""
    suspect: Line | None = None
    area: Area | None = None
    """The part of the map to show, if the rest may have been cropped by what is hidden."""

    @property
    def last_mark(self) -> Literal["end", "now"]:
        return "end" if self.finished else "now"


class Scene(NamedTuple):
    """A part of a trip at one scale, of which each layer makes a picture and a line of text."""

    title: str
    course: Course
    view: View
    lines: list[Line]
    marks: list[Mark]
