"""A protocol for each form of question, made from recorded trips."""

from collections.abc import Callable
from dataclasses import replace
from typing import TypeAlias

import numpy as np

from waylore._core import ragged
from waylore._core.arrays import Floats, Ints
from waylore._core.geometry import LocalProjection
from waylore.city.routes import route_points
from waylore.tasks.dataset import Dataset
from waylore.tasks.travel_time.questions import (
    FORM_NAMES,
    Form,
    RecentTrips,
    Stops,
    TravelTimeQuestions,
    driven_questions,
    make_questions,
    routing_map,
)
from waylore.trips import Trips

Made: TypeAlias = tuple[TravelTimeQuestions, Floats, Ints]
"""Questions, their answers in seconds of driving, and the trip behind each."""

_SAMPLE = 8_000
"""The most questions in a protocol that needs trips matched again, or several legs routed."""
_SAME_STOP_M = 150.0
_ROUND_LEGS = (2, 3, 4, 5)
_LINE_TOLERANCE_M = 10.0


def driven(data: Dataset, seed: int) -> Made:
    """Each trip's matched route."""
    return driven_questions(data.matched), data.matched.duration_s, np.arange(len(data))


def pairs(data: Dataset, seed: int) -> Made:
    """Each trip's first and last fix. Whatever detour the driver made stays in the answer."""
    trips = data.trips
    stops = Stops.pairs(_at(trips, trips.offsets[:-1]), _at(trips, trips.offsets[1:] - 1))
    questions = make_questions(routing_map(data.city, stops), trips, Form.PAIR, None, stops)
    return questions, data.matched.duration_s, np.arange(len(data))


def lines(data: Dataset, seed: int) -> Made:
    """Each route as a planner would draw it: a simplified line with no times, matched afresh."""
    import shapely

    rows = _sample(data, seed)
    matched = data.take(rows).matched
    points, offsets = route_points(matched.city, matched.routes)
    plane = LocalProjection.around(*points.T)
    drawn = shapely.linestrings(*plane.to_metres(*points.T), indices=ragged.owners(offsets))
    drawn = shapely.simplify(drawn, _LINE_TOLERANCE_M, preserve_topology=False)
    metres, owner = shapely.get_coordinates(drawn, return_index=True)
    planned = Trips(
        matched.trips.table,
        ragged.offsets_from(np.bincount(owner, minlength=len(rows))),
        *plane.to_degrees(*metres.T),
        np.full(len(owner), np.nan),
        matched.trips.departure,
        matched.trips.timezone,
    )
    again = data.with_trips(planned).matched
    questions = make_questions(again.city, planned, Form.LINE, again.routes, None)
    whole = np.flatnonzero(again.whole)  # `predict` gives the others a status
    return questions.take(whole), matched.duration_s[whole], rows[whole]


def rounds(data: Dataset, seed: int) -> Made:
    """Chains of two to five trips, each the next to leave from where the one before ended.

    Every leg is thus a real trip from a stop to a stop. The time between two is given as a wait.
    """
    trips, duration_s, following = data.trips, data.matched.duration_s, _following(data.trips)
    first = _sample(data, seed)
    wanted = np.random.default_rng(seed).choice(_ROUND_LEGS, len(first))
    chains = [first]
    for number in range(1, max(_ROUND_LEGS)):
        chains.append(np.where((chains[-1] >= 0) & (number < wanted), following[chains[-1]], -1))
    table = np.column_stack(chains)
    table = table[table[:, 1] >= 0]
    offsets, legs = ragged.offsets_from((table >= 0).sum(axis=1)), table[table >= 0]
    wait_s = trips.departure[legs] - np.roll(trips.at_end(trips.time)[legs], 1)
    wait_s[offsets[:-1]] = 0
    fixes = np.insert(
        trips.offsets[legs], offsets[1:], trips.offsets[legs[offsets[1:] - 1] + 1] - 1
    )
    stops = Stops(
        offsets + np.arange(len(offsets)), *_at(trips, fixes), np.insert(wait_s, offsets[1:], 0)
    )
    starts = trips.take(table[:, 0])
    starts = replace(starts, table=starts.table.select("trip_id"))  # the legs have other drivers
    questions = make_questions(routing_map(data.city, stops), starts, Form.ROUND, None, stops)
    return questions, ragged.sums(duration_s[legs], offsets), table[:, 0]


def _following(trips: Trips) -> Ints:
    """For each trip, the next to leave from the grid square in which it ended; -1 if none does."""
    ends = [_at(trips, fixes) for fixes in (trips.offsets[:-1], trips.offsets[1:] - 1)]
    plane = LocalProjection.around(*ends[0])
    squares = np.concatenate([np.column_stack(plane.to_metres(*end)) for end in ends])
    number = np.unique(squares // _SAME_STOP_M, axis=0, return_inverse=True)[1].reshape(2, -1)
    leaving, arriving = number + 1j * np.stack([trips.departure, trips.at_end(trips.time)])
    order = np.argsort(leaving)  # complex numbers sort by square, then by time
    place = np.searchsorted(leaving[order], arriving, side="right")
    found = np.append(order, -1)[place]
    return np.where((found >= 0) & (number[0][found] == number[1]), found, -1)


def under_way(data: Dataset, seed: int, most: int = _SAMPLE) -> Made:
    """Each trip up to a random fix after its first and before its last, and its destination."""
    rows = _sample(data, seed, most)
    rows = rows[data.trips.fix_counts[rows] >= 3]
    trips = data.trips.take(rows)
    shown = np.random.default_rng(seed).integers(2, trips.fix_counts)
    left_s = trips.at_end(trips.time) - trips.time[trips.offsets[:-1] + shown - 1]
    rows, shown, left_s = rows[left_s > 0], shown[left_s > 0], left_s[left_s > 0]
    so_far = data.trips.select(rows, *ragged.spans(data.trips.offsets[rows], shown))
    stops = Stops.pairs(
        _at(so_far, so_far.offsets[1:] - 1), _at(data.trips, data.trips.offsets[rows + 1] - 1)
    )
    matched = Dataset(so_far, routing_map(data.city, stops), data.jobs).matched
    return make_questions(matched.city, so_far, Form.UNDER_WAY, matched.routes, stops), left_s, rows


def with_recent(make: Callable[[Dataset, int], Made]) -> Callable[[Dataset, int], Made]:
    """The same protocol, with those of the same trips that had finished by each departure."""

    def made(data: Dataset, seed: int) -> Made:
        questions, answers, rows = make(data, seed)
        return replace(questions, recent=data.derived(RecentTrips.of)), answers, rows

    return made


BY_FORM: dict[Form, Callable[[Dataset, int], Made]] = {
    Form.DRIVEN: driven,
    Form.PAIR: pairs,
    Form.LINE: lines,
    Form.ROUND: rounds,
    Form.UNDER_WAY: under_way,
}
PROTOCOLS = {FORM_NAMES[form]: make for form, make in BY_FORM.items()} | {
    f"{FORM_NAMES[form]}, recent": with_recent(BY_FORM[form]) for form in (Form.DRIVEN, Form.PAIR)
}


def _at(trips: Trips, fixes: Ints) -> tuple[Floats, Floats]:
    return trips.lon[fixes], trips.lat[fixes]


def _sample(data: Dataset, seed: int, most: int = _SAMPLE) -> Ints:
    return np.sort(np.random.default_rng(seed).permutation(len(data))[:most])
