"""For each row of a route, how much more the best path that avoids it costs.

Every such path leaves the route somewhere and either ends elsewhere or rejoins it by a turn that
the search has priced. So the search trees that Viterbi left behind hold the rivals, and no further
search is needed. The method is that of the sidetrack edges in k-shortest-path algorithms.
"""

from typing import Any, NamedTuple

import numpy as np

from waylore._core.arrays import Array, Ints
from waylore._core.jit import lean_kernel
from waylore.matching.search import SearchGraph
from waylore.matching.trellis import BREAK, Matcher, TrackNoise, Trellis
from waylore.matching.viterbi import graph_kind

WIDEST_MARGIN_M = 150.0  # the search sees few rivals beyond its beam
_LONGEST_RIVAL = 200  # in key fixes; it bounds the work on a long road with another beside it
_index: Any = np.uint32


class RouteMarks(NamedTuple):
    """Lookups into the route so far. They hold -1 between trips."""

    segment_row: Ints
    """The latest row on each segment."""
    junction_row: Ints
    """The row of the current transition that begins at each junction, after a spare -1."""


def new_marks(segments: int) -> RouteMarks:
    """Allocate the lookups. A city has no more junctions than segments."""
    return RouteMarks(np.full(segments, -1, np.int32), np.full(segments + 1, -1, np.int32))


@lean_kernel
def find_margins(
    matcher: Matcher,
    trellis: Trellis,
    chain: Ints,
    noise: TrackNoise,
    rows: Array,
    places: Array,
    marks: RouteMarks,
) -> None:
    """Set each row's `margin_m`. It is `WIDEST_MARGIN_M` where no rival is that close."""
    states, keys, steps = trellis.states, trellis.keys, trellis.search.steps
    for row in rows:
        row.margin_m = WIDEST_MARGIN_M
    for position, number in enumerate(chain):
        state = states[number]
        key = keys[state.key]
        last = first = places[key.fix].row
        rows[last].cost, step = state.leaving, state.step
        while step >= 0:
            first -= 1
            rows[first].cost, step = steps[step].cost, steps[step].parent
        for index in range(first, last + 1):
            marks.segment_row[rows[index].segment] = index
        if state.arrival != BREAK:
            graph = matcher.graphs[graph_kind(keys, state.key, noise)]
            tree, span = (key.first_step, key.end_step), (first, last, state.previous)
            _rejoining_rivals(graph, states, steps, tree, rows, span, marks)
            for skipped in keys[states[state.previous].key + 1 : state.key]:
                if skipped.credible:  # a route by way of it is as likely
                    _lower(rows, first, last, 0.0)
        if position + 1 == len(chain) or states[chain[position + 1]].arrival == BREAK:
            _ending_rivals(trellis, number, rows[: last + 1], marks.segment_row)
    for row in rows:
        marks.segment_row[row.segment] = -1


@lean_kernel
def _rejoining_rivals(
    graph: SearchGraph,
    states: Array,
    steps: Array,
    tree: tuple[int, int],
    rows: Array,
    span: tuple[int, int, int],
    marks: RouteMarks,
) -> None:
    """Count the paths in one search tree that join the route.

    `span` has the first and last rows of the tree's transition, and the state before it.
    """
    (segment_row, junction_row), (first, last, previous) = marks, span
    for index in range(first, last + 1):
        junction_row[graph.nodes[rows[index].segment ^ 1].junction + 1] = index
    number = tree[0]
    while number < tree[1] and steps[number].parent < 0:
        row = segment_row[steps[number].segment]
        if row >= first and steps[number].origin // 2 != previous:  # it starts on the route
            margin_m = steps[number].cost - rows[row].cost
            if margin_m < WIDEST_MARGIN_M:
                _lower(rows, _fork(states, steps, segment_row, number, row), row, margin_m)
        number += 1
    for number in range(*tree):
        step = steps[_index(number)]
        row = junction_row[_index(step.junction + 1)]
        if (row < 0) | (rows[_index(max(row - 1, 0))].segment == step.segment):
            continue
        node = graph.nodes[step.segment]
        margin_m, wanted = np.inf, rows[row].segment
        for index in range(node.first_link, node.first_link + node.links):
            link = graph.links[index]
            margin_m = link.cost if link.segment == wanted else margin_m
        margin_m += step.cost - rows[row].cost
        if margin_m < WIDEST_MARGIN_M:
            _lower(rows, _fork(states, steps, segment_row, number, row), row, margin_m)
    for index in range(first, last + 1):
        junction_row[graph.nodes[rows[index].segment ^ 1].junction + 1] = -1


@lean_kernel
def _ending_rivals(trellis: Trellis, number: int, rows: Array, segment_row: Ints) -> None:
    """Count the paths that end at another state of a part's last key fix."""
    states, best = trellis.states, trellis.states[number]
    while number and states[number - 1].key == best.key:
        number -= 1
    for rival in range(number, number + trellis.keys[best.key].states):
        fork = _state_fork(states, trellis.search.steps, segment_row, rival, len(rows))
        _lower(rows, fork, len(rows), states[rival].cost - best.cost)


@lean_kernel
def _fork(states: Array, steps: Array, segment_row: Ints, step: int, before: int) -> int:
    """The last row before `before` that the path to a step shares with the route; -1 for none."""
    origin = steps[step].origin
    while step >= 0:
        row = segment_row[_index(steps[step].segment)]
        if 0 <= row < before:
            return int(row)
        step = steps[step].parent
    return _state_fork(states, steps, segment_row, origin // 2, before)


@lean_kernel
def _state_fork(states: Array, steps: Array, segment_row: Ints, state: int, before: int) -> int:
    """The same for the path to a state."""
    for _ in range(_LONGEST_RIVAL):
        if state < 0:
            return -1
        row, step = segment_row[states[state].segment], states[state].step
        while step >= 0 and not 0 <= row < before:
            row, step = segment_row[steps[step].segment], steps[step].parent
        if 0 <= row < before:
            return int(row)
        state = states[state].previous
    return max(before - _LONGEST_RIVAL, -1)


@lean_kernel
def _lower(rows: Array, fork: int, merge: int, margin_m: float) -> None:
    for index in range(fork + 1, merge):
        rows[index].margin_m = min(rows[index].margin_m, max(margin_m, 0.0))
