"""A fleet's preferences among roads and turns, as costs for the matcher.

They start from counts: a road or a turn that the fleet seldom takes costs more. An averaged
structured perceptron (Collins, 2002) then corrects them. It thins the trips, matches what is left,
raises the costs of what that match wrongly took, and lowers those of what it missed.
"""

from dataclasses import fields, replace
from typing import Any, NamedTuple

import numpy as np

from waylore._core import ragged
from waylore._core.arrays import Bools, Floats, Ints
from waylore._core.display import progress
from waylore.city import City
from waylore.city.routes import Routes
from waylore.engines.common.paces import known_segments
from waylore.engines.common.state import KnownSegments
from waylore.matching import MatchedTrips, RoutePreferences, match_trips
from waylore.matching.matched_trips import MatchedFixes
from waylore.routing.graph import list_turns
from waylore.tasks import Dataset
from waylore.tasks.recovery import mean_interval_s, one_fix_in, random_rows, thinned
from waylore.trips import Trips

_LEAST_FACTOR, _BUSY_FACTOR, _UNSEEN_FACTOR = 0.35, 0.6, 0.8
"""All are below 1: over minutes, a longer route is less unlikely than the matcher assumes."""
_TURN_M_PER_NAT = 5.0
_PRIOR_TURNS = 3.0
_DENSE_ROUNDS, _SPARSE_ROUNDS, _SPARSE_S = 16, 6, 45.0
"""The matches of sparse trips are guesses themselves, so the perceptron gains little from them."""
_ROUND_TRIPS = 8_000
_FACTOR_STEP, _TURN_STEP_M = 0.07, 15.0
_PRIOR_SQUARES = 4.0
"""Steps are AdaGrad's. This keeps a single wrong route from taking a whole one."""
_BAND_EDGES_S, _STRENGTHS = (50.0, 100.0), (0.0, 0.5, 1.0)
"""The share of the learnt change that applies, by a trip's typical gap. Costs that suit long gaps
would overrule what close fixes show."""
_TOWN_MPS = 8.0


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
    is_sparse = np.median(mean_interval_s(data.trips)) > _SPARSE_S
    rounds = _SPARSE_ROUNDS if is_sparse else _DENSE_ROUNDS
    with progress("Learning routes", rounds) as advance:
        for _ in range(rounds):
            true = matched.take(random_rows(rows, _ROUND_TRIPS, random))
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
    factor, turn_m = (np.mean(one, axis=0) for one in zip(*history[rounds // 2 :], strict=True))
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


def _costs_on(city: City, costs: LearntCosts) -> tuple[Floats, Floats]:
    """The factor of each of this city's segments, and the cost of each of its turns."""
    known = KnownSegments(costs.segment_id)
    factor = np.append(costs.factor, _UNSEEN_FACTOR)[known.rows(city)]
    # The matcher bounds its search by the least factor, which must not vary with the crop.
    factor[np.argmin(city.network.length_m)] = _LEAST_FACTOR
    keys = _turn_keys(city, known)
    place = np.searchsorted(costs.turn_key, keys)
    listed = np.append(costs.turn_key, -1)[place] == keys
    return factor, np.where(listed, np.append(costs.turn_cost_m, 0)[place], 0)


def match_with(data: Dataset, costs: LearntCosts, speed_mps: Floats) -> MatchedTrips:
    """Match each trip with the strength of preference that suits its own gaps."""
    trips, city = data.trips, data.city
    factor, turn_m = _costs_on(city, costs)
    band = np.digitize(_typical_gap_s(trips), _BAND_EDGES_S)
    parts = []
    for number in np.unique(band) if len(band) else [0]:
        strength, some = _STRENGTHS[number], trips.take(np.flatnonzero(band == number))
        preferences = RoutePreferences(1 + strength * (factor - 1), strength * turn_m, speed_mps)
        parts.append(match_trips(some, city, jobs=data.jobs, preferences=preferences))
    joined = parts[0]
    if len(parts) > 1:
        joined = _joined(parts).take(np.argsort(np.argsort(band, kind="stable")))
    return replace(joined, trips=trips)


def _typical_gap_s(trips: Trips) -> Floats:
    """The mean length of the gap that a random moment of each trip is in.

    For a trip without times, it is reckoned from the distances at a town's speed.
    """
    step_s = np.diff(trips.time, prepend=0)
    step_s = np.where(np.isnan(trips.time), trips.step_m() / _TOWN_MPS, step_s)
    step_s[trips.offsets[:-1][trips.fix_counts > 0]] = 0
    total_s = ragged.sums(step_s, trips.offsets)
    return np.asarray(ragged.sums(step_s**2, trips.offsets) / np.maximum(total_s, 1e-3))


def _joined(parts: list[MatchedTrips]) -> MatchedTrips:
    first = parts[0]
    per_row: dict[str, Any] = {
        each.name: np.concatenate([getattr(part, each.name) for part in parts])
        for each in fields(first)
        if isinstance(getattr(first, each.name), np.ndarray)
    }
    fixes = map(np.concatenate, zip(*(part.fixes for part in parts), strict=True))
    return replace(
        first,
        trips=Trips.join([part.trips for part in parts]),
        fixes=MatchedFixes(*fixes),
        routes=Routes.join([part.routes for part in parts]),
        **per_row,
    )
