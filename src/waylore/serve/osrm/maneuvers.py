"""What a driver sees and must do at a junction, in the terms of OSRM's maneuvers."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np
import polars as pl

from waylore._core.arrays import Floats, Ints
from waylore._core.geometry import bearing_rad
from waylore.city import ROAD_CLASSES, Access, City
from waylore.city.model import SegmentFlag
from waylore.city.routes import locate
from waylore.routing.graph import list_turns

_SIGHT_M = 15.0
"""A road's bearing is taken over this length, since its first edge may be very short."""
_STRAIGHT_DEG, _SLIGHT_DEG, _SHARP_DEG = 20, 45, 135
_BEND_DEG = 60
"""A road that turns by more than this at a junction is not followed without an instruction."""
_KEPT_CROSSINGS = 8_192
_MOTORWAY, _LOCAL = ROAD_CLASSES.index("motorway"), ROAD_CLASSES.index("local")


class RoadExit(NamedTuple):
    """A segment, as seen from the junction where it starts."""

    segment: int
    bearing: int
    label: int
    """An index into `RoadSigns.labels`; 0 for a road with no name and no number."""
    rank: int
    """An index into `ROAD_CLASSES`."""
    is_link: int
    is_roundabout: int
    is_ferry: int
    is_open: int
    is_shown: int
    """Whether it is open in either direction, and no copy of another road."""


class Crossing(NamedTuple):
    """The way of a route through one junction."""

    back: RoadExit
    """The road that it arrives by."""
    taken: RoadExit
    exits: list[RoadExit]
    """All the roads there, by bearing."""
    allowed: list[bool]
    maneuver: tuple[str, str] | None = None
    """Its type and modifier; None if no instruction is needed."""

    @property
    def heading(self) -> int:
        """The direction of travel on arrival."""
        return (self.back.bearing + 180) % 360

    @property
    def others(self) -> list[RoadExit]:
        """The roads that could be taken instead."""
        pairs = zip(self.exits, self.allowed, strict=True)
        return [road for road, allowed in pairs if allowed and road is not self.taken]

    def angle(self, road: RoadExit) -> int:
        """The turn onto a road, in degrees to the right."""
        return (road.bearing - self.back.bearing) % 360 - 180


class RoadSigns:
    """The names and bearings of a city's roads. Build it through `city.derived`."""

    def __init__(self, city: City) -> None:
        network, pieces = city.network, city.pieces
        signs = pieces.select(pl.col("name", "ref").cast(pl.String).fill_null(""))
        distinct = pl.concat([pl.DataFrame({"name": [""], "ref": [""]}), signs]).unique(
            maintain_order=True
        )
        labelled = signs.join(distinct.with_row_index(), ["name", "ref"], maintain_order="left")
        self.labels: list[tuple[str, str]] = distinct.rows()
        """Each distinct name and road number."""
        segment, is_open = np.arange(len(city)), network.access == Access.OPEN
        columns = (
            segment,
            whole_degrees(
                bearing_rad(
                    *locate(city, segment, np.zeros(len(city))),
                    *locate(city, segment, np.minimum(network.length_m, _SIGHT_M)),
                )
            ),
            labelled["index"].to_numpy().repeat(2),
            network.road_class,
            *(
                pieces[name].fill_null(False).to_numpy().repeat(2)
                for name in ("link", "roundabout")
            ),
            city.flagged(SegmentFlag.FERRY),
            is_open,
            (is_open | is_open[segment ^ 1]) & ~city.flagged(SegmentFlag.CONNECTOR),
        )
        self._roads = np.column_stack(columns).astype(np.int32)
        self._label, self._turns = np.append(self._roads[:, 2], 0), city.derived(list_turns)
        self.crossing = lru_cache(_KEPT_CROSSINGS)(self._crossing)

    def names(self, segments: Ints) -> list[str]:
        """The name of each segment; none for segment -1."""
        return [self.labels[label][0] for label in self._label[segments].tolist()]

    def road(self, segment: int) -> RoadExit:
        return RoadExit._make(self._roads[segment].tolist())

    def _crossing(self, before: int, after: int) -> Crossing | None:
        """The junction between two segments; None if they do not meet."""
        turns = self._turns
        first, last = turns.offsets[before : before + 2].tolist()
        roads = map(RoadExit._make, self._roads.take(turns.target[first:last], 0).tolist())
        listed, back, taken = [], None, None
        for road, banned in zip(roads, turns.banned[first:last].tolist(), strict=True):
            if road.segment == before ^ 1:
                back = road
            if road.segment == after:
                taken = road
            if road.is_shown or road is back or road is taken:
                is_legal = bool(road.is_open and not banned and road is not back)
                listed.append((road.bearing, road, is_legal or road is taken))
        if back is None or taken is None:
            return None
        listed.sort()
        at = Crossing(back, taken, [one[1] for one in listed], [one[2] for one in listed])
        return with_maneuver(self, at)

    def is_same_road(self, one: RoadExit, other: RoadExit) -> bool:
        """Whether two roads share a name or, if one of them has none, a number."""
        (name, ref), (other_name, other_ref) = self.labels[one.label], self.labels[other.label]
        return name == other_name if name and other_name else bool(ref) and ref == other_ref


def whole_degrees(bearings_rad: Floats) -> Ints:
    """Bearings from 0 to 359."""
    return np.asarray(np.rint(np.degrees(bearings_rad)).astype(np.int64) % 360)


def modifier(angle: int) -> str:
    """OSRM's word for a turn of so many degrees to the right."""
    side = "right" if angle > 0 else "left"
    if abs(angle) <= _STRAIGHT_DEG:
        return "straight"
    if abs(angle) <= _SLIGHT_DEG:
        return f"slight {side}"
    return side if abs(angle) <= _SHARP_DEG else f"sharp {side}"


def with_maneuver(signs: RoadSigns, at: Crossing) -> Crossing:
    """A crossing with the instruction that a driver needs there."""
    return at._replace(maneuver=_choose_maneuver(signs, at))


def _choose_maneuver(signs: RoadSigns, at: Crossing) -> tuple[str, str] | None:
    back, taken, angle = at.back, at.taken, at.angle(at.taken)
    if taken.segment == back.segment:
        return "continue", "uturn"
    if taken.is_roundabout or back.is_roundabout:
        if taken.is_roundabout and back.is_roundabout:
            return None
        return "roundabout" if taken.is_roundabout else "exit roundabout", modifier(angle)
    if taken.is_ferry != back.is_ferry:
        return "notification", modifier(angle)
    if _is_motorway(taken) and back.is_link and (side := _merging_side(at)):
        return "merge", side
    is_same, others = signs.is_same_road(back, taken), at.others
    if _is_obvious(signs, at, others):
        return None if is_same or not taken.label else ("new name", modifier(angle))
    return _turn(at, others, is_same)


def _is_motorway(road: RoadExit) -> bool:
    return road.rank == _MOTORWAY and not road.is_link


def _merging_side(at: Crossing) -> str | None:
    """Which way to move to join a motorway that arrives beside the ramp."""
    for road in at.exits:
        if _is_motorway(road) and road is not at.taken and abs(at.angle(road)) > 90:
            return "slight right" if at.angle(road) > 0 else "slight left"
    return None


def _is_obvious(signs: RoadSigns, at: Crossing, others: list[RoadExit]) -> bool:
    """Whether a driver who is told nothing takes this road and no other."""
    back, taken, turn = at.back, at.taken, abs(at.angle(at.taken))
    is_same = signs.is_same_road(back, taken)
    if turn > _BEND_DEG:  # a road that may not be entered still makes this look like a turn
        seen = [road for road in at.exits if road is not back and road is not taken]
        is_bend = is_same and turn <= _SHARP_DEG
        return all(is_bend and _is_minor(road, back, taken) for road in seen)
    for road in others:
        other_turn, keeps_name = abs(at.angle(road)), signs.is_same_road(back, road)
        if taken.is_link and not back.is_link and not road.is_link and other_turn <= _BEND_DEG:
            return False
        if _is_minor(road, back, taken) or other_turn > max(turn + _STRAIGHT_DEG, _SLIGHT_DEG):
            continue
        is_lesser = (road.is_link and not taken.is_link) or (is_same and not keeps_name)
        if not is_lesser or (turn > _SLIGHT_DEG and other_turn <= _STRAIGHT_DEG):
            return False
    return True


def _is_minor(road: RoadExit, back: RoadExit, taken: RoadExit) -> bool:
    """Whether a road is a service road beside a street, or a street beside a main road."""
    rank = max(back.rank, taken.rank)
    return road.rank > rank + 1 or road.rank > _LOCAL >= rank


def _turn(at: Crossing, others: list[RoadExit], is_same: bool) -> tuple[str, str]:
    back, taken, angle = at.back, at.taken, at.angle(at.taken)
    rival = min(others, key=lambda road: abs(at.angle(road) - angle), default=back)
    forks = max(abs(angle), abs(at.angle(rival))) <= _SLIGHT_DEG
    side = f"slight {'right' if angle > at.angle(rival) else 'left'}" if forks else modifier(angle)
    if taken.is_link and not back.is_link:
        if _is_motorway(back):
            return "off ramp", side
        if taken.rank == _MOTORWAY:
            return "on ramp", side
    if forks and abs(taken.rank - rival.rank) <= 1:
        return "fork", side
    if is_same:
        return "continue", side
    angles = sorted(at.angle(road) for road in at.exits if road is not back)
    is_tee = len(angles) == 2 and angles[0] < -_BEND_DEG and angles[1] > _BEND_DEG
    return "end of road" if is_tee else "turn", side
