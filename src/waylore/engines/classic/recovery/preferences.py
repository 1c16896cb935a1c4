"""A fleet's preferences among roads and turns, as costs for the matcher.

They start from counts: a road or a turn that the fleet seldom takes costs more. An averaged
structured perceptron (Collins, 2002) then corrects them. It thins the trips, matches what is left,
raises the costs of what that match wrongly took, and lowers those of what it missed.
"""

from typing import NamedTuple

import numpy as np

from waylore._core.arrays import Bools, Floats, Ints
from waylore._core.display import progress
from waylore.city import City
from waylore.engines.classic.recovery.paces import known_segments
from waylore.engines.common.state import KnownSegments
from waylore.matching import MatchedTrips, RoutePreferences, match_trips
from waylore.routing.graph import list_turns
from waylore.tasks import Dataset
from waylore.tasks.recovery import mean_interval_s, one_fix_in, thinned
from waylore.trips import Trips

_LEAST_FACTOR = 0.5
_BUSY_FACTOR, _UNSEEN_FACTOR = 0.7, 0.9
_TURN_M_PER_NAT = 6.0
_PRIOR_TURNS = 3.0
_ROUNDS = 10
_ROUND_TRIPS = 8_000
_FACTOR_STEP, _TURN_STEP_M = 0.08, 15.0
_PRIOR_SQUARES = 4.0


class LearntCosts(NamedTuple):
    """Preferences by segment id, which hold on any crop of the map."""

    segment_id: Ints
    """Sorted. Any other segment has `_UNSEEN_FACTOR`."""
    factor: Floats
    turn_key: Ints
    """Sorted; see `_turn_keys`. Any other turn adds no cost."""
    turn_cost_m: Floats


class Usage(NamedTuple):
    """How often routes took each segment, in whole lengths, and each turn of `list_turns`."""

    segments: Floats
    turns: Floats

    @classmethod
    def of(cls, matched: MatchedTrips) -> "Usage":
        city, routes = matched.city, matched.routes
        turns, size = city.derived(list_turns), len(city)
        metres = np.bincount(routes.segment, routes.metres, size)
        onto = np.flatnonzero(~routes.part_starts)
        source, target = routes.segment[onto - 1], routes.segment[onto]
        # A U-turn between junctions is no turn of the list.
        at_junction = routes.from_m[onto] == 0
        turn = turns.offsets[source] + city.derived(_exit_numbers)[target]
        counts = np.bincount(turn[at_junction], minlength=len(turns.source))
        return cls(metres / city.network.length_m, counts.astype(float))


def _exit_numbers(city: City) -> Ints:
    """Each segment's position among the turns that any one segment has at its start."""
    turns, numbers = city.derived(list_turns), np.zeros(len(city), np.int64)
    numbers[turns.target] = np.arange(len(turns.target)) - turns.offsets[turns.source]
    return numbers


def _from_counts(city: City, usage: Usage) -> RoutePreferences:
    turns = city.derived(list_turns)
    busy = np.average(usage.segments, weights=usage.segments * city.network.length_m)
    rarity = np.log((busy + 1) / (usage.segments + 1)).clip(0) / np.log(busy + 1)
    most = np.maximum.reduceat(usage.turns, turns.offsets[:-1])[turns.source]
    nats = np.log((most + _PRIOR_TURNS) / (usage.turns + _PRIOR_TURNS))
    factor = _UNSEEN_FACTOR - (_UNSEEN_FACTOR - _BUSY_FACTOR) * (1 - rarity)
    return RoutePreferences(factor, _TURN_M_PER_NAT * nats)


def random_thinning(trips: Trips, random: np.random.Generator) -> Bools:
    """Fixes one to five minutes apart, and at least twice as far apart as they are."""
    interval_s = np.maximum(60 * 5 ** random.random(len(trips)), 2 * mean_interval_s(trips))
    return one_fix_in(trips, interval_s, random.random(len(trips)))


def learn_costs(data: Dataset, random: np.random.Generator) -> LearntCosts:
    """Learn from the trips' own matches."""
    city, matched = data.city, data.matched
    factor, turn_m, _ = _from_counts(city, Usage.of(matched))
    rows, history = np.flatnonzero(matched.whole), []
    squares = Usage(np.full(len(factor), _PRIOR_SQUARES), np.full(len(turn_m), _PRIOR_SQUARES))
    with progress("Learning routes", _ROUNDS) as advance:
        for _ in range(_ROUNDS):
            true = matched.take(np.sort(random.permutation(rows)[:_ROUND_TRIPS]))
            sparse = thinned(true.trips, random_thinning(true.trips, random))
            preferences = RoutePreferences(factor, turn_m)
            found = match_trips(sparse, city, jobs=data.jobs, preferences=preferences)
            excess = Usage(*map(np.subtract, Usage.of(found), Usage.of(true)))
            squares = Usage(*(total + one**2 for total, one in zip(squares, excess, strict=True)))
            step = Usage(*(one / total**0.5 for total, one in zip(squares, excess, strict=True)))
            factor = np.maximum(factor + _FACTOR_STEP * step.segments, _LEAST_FACTOR)
            turn_m = np.maximum(turn_m + _TURN_STEP_M * step.turns, 0)
            history.append((factor, turn_m))
            advance(1)
    factor, turn_m = (np.mean(one, axis=0) for one in zip(*history[_ROUNDS // 2 :], strict=True))
    return _by_id(city, factor, turn_m)


def _turn_keys(city: City, known: KnownSegments) -> Ints:
    turns, rows = city.derived(list_turns), known.rows(city)
    return np.asarray(rows[turns.source] * (len(known) + 1) + rows[turns.target])


def _by_id(city: City, factor: Floats, turn_m: Floats) -> LearntCosts:
    turns, costly = city.derived(list_turns), turn_m > 0
    changed = np.flatnonzero(~np.isclose(factor, _UNSEEN_FACTOR))
    segments = np.concatenate([changed, turns.source[costly], turns.target[costly]])
    known = KnownSegments.among(city, segments)
    keys, first = np.unique(_turn_keys(city, known)[costly], return_index=True)
    return LearntCosts(
        known.ids,
        factor[known_segments(city, known)].astype(np.float32),
        keys,
        turn_m[costly][first].astype(np.float32),
    )


def costs_on(city: City, costs: LearntCosts) -> RoutePreferences:
    """The preferences for this city's segments and turns."""
    known = KnownSegments(costs.segment_id)
    factor = np.append(costs.factor, _UNSEEN_FACTOR)[known.rows(city)]
    # The matcher bounds its search by the least factor, which must not vary with the crop.
    factor[np.argmin(city.network.length_m)] = _LEAST_FACTOR
    keys = _turn_keys(city, known)
    place = np.searchsorted(costs.turn_key, keys)
    listed = np.append(costs.turn_key, -1)[place] == keys
    return RoutePreferences(factor, np.where(listed, np.append(costs.turn_cost_m, 0)[place], 0))
