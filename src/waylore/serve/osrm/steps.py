"""A leg's steps: each is a maneuver and the road that follows it."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np

from waylore._core.arrays import Floats
from waylore._core.geometry import bearing_rad, distance_m
from waylore.city import City
from waylore.serve.osrm.driving_side import keeps_left
from waylore.serve.osrm.lines import JUNCTION, LegLines, geometry
from waylore.serve.osrm.maneuvers import (
    Crossing,
    RoadExit,
    RoadSigns,
    modifier,
    whole_degrees,
    with_maneuver,
)

_MODES = {"car": "driving", "bus": "driving", "bike": "cycling", "foot": "walking"}
_ONE_JUNCTION_M = 30.0
"""Two maneuvers this close may be one, as at a road with two carriageways."""
_U_TURN_DEG = 150
_BESIDE_M = 5.0
"""A waypoint this far from its road is to the left or the right of it."""
_TURNS = ("turn", "continue", "end of road")


@dataclass
class _Step:
    point: int
    road: RoadExit
    maneuver: dict[str, Any]
    intersections: list[dict[str, Any]]
    exits_passed: int = 0
    rotary_name: str = ""


class StepWriter:
    """Writes the steps of one route's legs. `given` has the coordinates of its waypoints."""

    def __init__(self, city: City, lines: LegLines, given: Floats, form: str) -> None:
        self._signs, self._mode = city.derived(RoadSigns), _MODES[city.profile]
        self._lines, self._form = lines, form
        self._side = "left" if keeps_left(*given[0].tolist()) else "right"
        points, offsets = lines.points, lines.offsets
        self._points, self._segment = points.tolist(), lines.segment.tolist()
        self._change = lines.change.tolist()
        self._tenths_m, self._tenths_s = np.rint(10 * lines.totals).tolist()
        self._headings = whole_degrees(bearing_rad(*points[:-1].T, *points[1:].T)).tolist()
        ends = points[np.column_stack([offsets[:-1], offsets[1:] - 1]).ravel()].T
        waypoints = given.repeat(2, axis=0)[1:-1].T
        toward = whole_degrees(bearing_rad(*ends, *waypoints))
        self._toward = np.where(distance_m(*ends, *waypoints) < _BESIDE_M, -1, toward).tolist()

    def leg(self, number: int) -> tuple[list[dict[str, Any]], str]:
        """A leg's steps, and the names of its two longest roads."""
        first, end = self._lines.offsets[number : number + 2].tolist()
        steps = [self._end_step("depart", first, self._toward[2 * number])]
        for point in range(first + 1, end - 1):
            if self._change[point]:
                self._pass(steps, point)
        steps.append(self._end_step("arrive", end - 1, self._toward[2 * number + 1]))
        ends = [*(step.point for step in steps[1:]), end - 1]
        written = [self._write(step, end) for step, end in zip(steps, ends, strict=True)]
        lengths: Counter[str] = Counter()
        for step in written:
            if name := step["name"] or step.get("ref"):
                lengths[name] += step["distance"]
        longest = dict(lengths.most_common(2))
        return written, ", ".join(name for name in lengths if name in longest)

    def _end_step(self, kind: str, point: int, toward: int) -> _Step:
        departs, location = kind == "depart", self._points[point]
        heading = self._headings[point if departs else point - 1]
        maneuver = {
            "type": kind,
            "location": location,
            "bearing_before": 0 if departs else heading,
            "bearing_after": heading if departs else 0,
        }
        if toward >= 0:
            angle = (toward - heading + 180) % 360 - 180
            maneuver["modifier"] = modifier(angle).split()[-1]
        intersection = {
            "location": location,
            "bearings": [heading if departs else (heading + 180) % 360],
            "entry": [True],
            "out" if departs else "in": 0,
        }
        return _Step(point, self._signs.road(self._segment[point]), maneuver, [intersection])

    def _pass(self, steps: list[_Step], point: int) -> None:
        """Add a junction to the last step, or begin a new step there."""
        at, last = self._crossing(point), steps[-1]
        choice = at.maneuver
        if choice is None and len(at.exits) <= 2:
            return
        intersection = {
            "location": self._points[point],
            "bearings": [road.bearing for road in at.exits],
            "entry": at.allowed,
            "in": at.exits.index(at.back),
            "out": at.exits.index(at.taken),
        }
        if at.back.is_roundabout and at.taken.is_roundabout and at.others:
            last.exits_passed += 1
        if choice is None or self._extends(last, point, at, choice[0]):
            last.intersections.append(intersection)
            return
        is_first = choice[0] == "end of road" and len(last.intersections) == 1
        maneuver = {
            "type": "turn" if is_first else choice[0],  # as in OSRM, at a step's first junction
            "modifier": choice[1],
            "location": self._points[point],
            "bearing_before": at.heading,
            "bearing_after": at.taken.bearing,
        }
        steps.append(_Step(point, at.taken, maneuver, [intersection]))
        if choice[0] == "exit roundabout" and last.maneuver["type"] == "roundabout":
            self._leave_roundabout(*steps[-3:])

    def _crossing(self, point: int) -> Crossing:
        before, after = self._segment[point - 1 : point + 1]
        if self._change[point] == JUNCTION and (at := self._signs.crossing(before, after)):
            return at
        back = self._signs.road(before ^ 1)._replace(
            bearing=(self._headings[point - 1] + 180) % 360
        )
        taken = self._signs.road(after)._replace(bearing=self._headings[point])
        exits = sorted({back, taken}, key=lambda road: road.bearing)
        allowed = [road == taken for road in exits]
        return with_maneuver(self._signs, Crossing(back, taken, exits, allowed))

    def _extends(self, last: _Step, point: int, at: Crossing, kind: str) -> bool:
        """Whether a maneuver belongs to the last step, which is then changed to include it."""
        maneuver = last.maneuver
        if kind == "new name" and self._signs.is_same_road(last.road, at.taken):
            return True  # the road resumes after a stretch with no name
        if self._tenths_m[point] - self._tenths_m[last.point] > 10 * _ONE_JUNCTION_M:
            return False
        angle = (at.taken.bearing - maneuver["bearing_before"] + 180) % 360 - 180
        if kind == "new name" and maneuver["type"] in (*_TURNS, "new name"):
            last.road = at.taken
        elif kind in _TURNS and maneuver["type"] == "new name":
            maneuver |= {"type": kind, "modifier": modifier(angle)}
            last.road, maneuver["bearing_after"] = at.taken, at.taken.bearing
        elif kind in _TURNS and maneuver["type"] in _TURNS and abs(angle) >= _U_TURN_DEG:
            maneuver |= {"type": "continue", "modifier": "uturn"}
            last.road, maneuver["bearing_after"] = at.taken, at.taken.bearing
        else:
            return False
        return True

    def _leave_roundabout(self, before: _Step, inside: _Step, after: _Step) -> None:
        """Number the exit, and name the step by it. A circle with a name of its own is a rotary."""
        name, is_same = self._signs.labels[inside.road.label][0], self._signs.is_same_road
        if name and not (is_same(inside.road, before.road) or is_same(inside.road, after.road)):
            inside.rotary_name = name
            inside.maneuver["type"], after.maneuver["type"] = "rotary", "exit rotary"
        inside.maneuver["exit"] = after.maneuver["exit"] = inside.exits_passed + 1
        inside.road = after.road

    def _write(self, step: _Step, end: int) -> dict[str, Any]:
        start, points = step.point, self._lines.points
        line = points[start : end + 1] if end > start else points[[start, start]]
        name, ref = self._signs.labels[step.road.label]
        seconds = (self._tenths_s[end] - self._tenths_s[start]) / 10
        written = {
            "distance": (self._tenths_m[end] - self._tenths_m[start]) / 10,
            "duration": seconds,
            "weight": seconds,
            "geometry": geometry(line, self._form),
            "name": name,
            "mode": "ferry" if step.road.is_ferry else self._mode,
            "driving_side": self._side,
            "maneuver": step.maneuver,
            "intersections": step.intersections,
        }
        if ref:
            written["ref"] = ref
        if step.rotary_name:
            written["rotary_name"] = step.rotary_name
        return written
