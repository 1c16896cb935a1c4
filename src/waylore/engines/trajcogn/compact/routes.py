"""The encoder of routes: its inputs, and the targets that every segment gives it in pretraining.

A token is a row of a route. It holds nothing of the fixes, whose number would give the time away.
The targets are the time on each row, the whole time, and the exit taken at each junction.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, nn

from waylore._core import ragged
from waylore._core.arrays import Array, Bools, Floats, Ints
from waylore._core.geometry import LocalProjection
from waylore.city import City
from waylore.city.routes import Routes, route_ends
from waylore.engines.common.state import KnownSegments
from waylore.engines.trajcogn.compact.delays import (
    BY_PERIOD,
    HOUR,
    TURN_OFF,
    TURN_ONTO,
    delay_keys,
    occasions,
)
from waylore.engines.trajcogn.compact.inputs import (
    Batch,
    Kind,
    Roads,
    as_features,
    cell_keys,
    compressed,
    context_keys,
    day_features,
    keys_of,
    to_plane,
    unit,
)
from waylore.engines.trajcogn.compact.network import (
    Head,
    SequenceEncoder,
    Sizes,
    sums,
    tensor,
    uniform,
)
from waylore.engines.trajcogn.compact.route_space import (
    RouteSpace,
    SegmentTables,
    folds_of,
    segment_keys,
)
from waylore.engines.trajcogn.config import CompactParams
from waylore.engines.trajcogn.distributed import gather
from waylore.routing.graph import list_turns
from waylore.tasks.travel_time import Form, TravelTimeQuestions

_BY_ROUTE = ("fold", "occasion", "context", "context_keys", "ends", "whole", "seconds")
_RECENT_DAYS = np.array([1.5, 10.0])
_MAX_EXITS = 6
_CHOICE_SHARE = 0.25
"""Of training routes, whose exits are predicted. Those cost as much as all other targets."""
_INITIAL_SPREAD = 0.15
_ENDS_S = 30.0
"""The scale of the time that starting and stopping add to any route."""
_HUBER_SHARE = 0.08
"""A smaller error, as a share of the time, is squared in training, for steadier gradients."""
_MAX_DELAY_S = 180.0
_AHEAD_FEATURES, _EXIT_FEATURES, _WHOLE_FEATURES = 10, 22, 16


def turn_keys(city: City, before: Ints, after: Ints) -> Ints:
    """Of the turns from these segments onto those."""
    return keys_of(Kind.TURN, city.network.segment_id[before], city.network.segment_id[after])


def route_keys(questions: TravelTimeQuestions, frame: LocalProjection) -> list[Ints]:
    """The keys that these driven routes use, for a vocabulary."""
    city, routes = questions.city, questions.known
    keys, place = segment_keys(city, frame)
    turns = turn_keys(city, np.roll(routes.segment, 1), routes.segment) * ~routes.part_starts
    return [
        *(column[routes.segment] for column in keys.T),
        turns,
        _context_keys(questions, routes, place),
    ]


def _context_keys(questions: TravelTimeQuestions, routes: Routes, place: Array) -> Ints:
    first, last = routes.segment[routes.offsets[:-1]], routes.segment[routes.offsets[1:] - 1]
    starts = keys_of(Kind.START, cell_keys(place[first], 100)) * (questions.form != Form.UNDER_WAY)
    ends = keys_of(Kind.END, cell_keys(place[last], 100))
    # Not the driver, whose embedding would learn the few shifts in training by heart.
    return np.column_stack([context_keys(questions.driver, questions.clock)[:, 2:], starts, ends])


class RouteBatch(NamedTuple):
    """The encoder's batch, and what the heads see besides its states."""

    tokens: Batch
    items: Ints  # [N] into the rows of all routes
    fold: Ints  # [N]
    usual_s: Floats  # [N]
    ahead: Floats  # [N, any] of the rest of the route, which choosing an exit must not know
    goal: Array  # [N] from the row's end to the destination
    has_next: Bools  # [N]


@dataclass(frozen=True, eq=False)
class RouteSequences:
    """Routes, none of them empty, with their departures. In training, with their times."""

    city: City
    space: RouteSpace
    routes: Routes
    fold: Ints
    occasion: Ints
    context: Floats
    context_keys: Ints
    ends: Array
    whole: Floats
    """Features of each whole route, for the head."""
    seconds: Floats
    row_s: Floats
    """NaN where unknown, as on a route that was not driven."""

    @classmethod
    def of(
        cls,
        questions: TravelTimeQuestions,
        routes: Routes,
        space: RouteSpace,
        is_training: bool = False,
    ) -> Self:
        city, frame, form = questions.city, space.vocabulary.frame, questions.form
        assert frame is not None
        tables, ends = city.derived(space.tables), route_ends(city, routes)
        places = np.column_stack([to_plane(frame, *end) for end in (ends.origin, ends.destination)])
        occasion = occasions(questions)
        fold = folds_of(occasion, space.traffic.fold_h) * is_training
        under_way, (elapsed_s, speed_mps, bearing) = form == Form.UNDER_WAY, questions.progress.T
        known, course = questions.known, 1j * np.exp(-1j * bearing)
        pace = tables.pace[np.repeat(fold, known.counts), known.segment]
        so_far_s = ragged.sums(pace * known.metres, known.offsets)
        straight, length_m = places[:, 1] - places[:, 0], np.maximum(routes.length_m, 1)
        leaving = city.derived(Roads.of).entering[routes.segment[routes.offsets[:-1]]]
        off_road_m = np.full((len(form), 2), np.nan)
        if not questions.has_route.all():
            off_road_m[~questions.has_route] = questions.snapped.distance_m.reshape(-1, 2)
        # A question counts as a day old: the very last hours would be too few to set the level.
        age_days = np.maximum(
            (space.traffic.latest - questions.departure) / 86_400, not is_training
        )
        context = as_features(
            day_features(questions.clock),
            2 * np.exp(-age_days[:, None] / _RECENT_DAYS),
            ~questions.has_route,
            under_way,
            compressed(straight, 1_000),
            np.log1p(elapsed_s / 60) - 1,
            np.log((elapsed_s + 30) / (so_far_s + 30)).clip(-1.5, 1.5) * 2,
            np.log1p(speed_mps) - 1.5,
            course * leaving.conj(),
            course * unit(straight).conj(),
        )
        whole = as_features(
            np.log(length_m / 2_000),
            np.log(length_m / (ends.straight_m + 50)).clip(-1, 3) * 2,
            np.log(ends.straight_m / 2_000 + 0.02),
            *(np.log1p(np.maximum(metres, 0) / 5) / 1.5 - 1 for metres in ends.junctions_m),
            np.log1p(off_road_m / 5) - 1,
            ~questions.has_route,
            under_way,
            np.log1p(known.length_m / 500) * under_way,
            context[:, -4:],
        )
        keys = space.vocabulary.rows(_context_keys(questions, routes, tables.place))
        unknown = (np.full(size, np.nan, np.float32) for size in (len(form), len(routes.segment)))
        return cls(city, space, routes, fold, occasion, context, keys, places, whole, *unknown)

    @classmethod
    def join(cls, parts: list[Self]) -> Self:
        """Training examples on the first's map. A route that leaves that crop is left out."""
        city, routes, kept = parts[0].city, [], []
        known = KnownSegments(np.sort(city.network.segment_id))
        number = np.append(np.argsort(city.network.segment_id), -1).astype(np.int32)
        for part in parts:
            routes.append(
                replace(part.routes, segment=number[known.rows(part.city)][part.routes.segment])
            )
            kept.append(ragged.sums(routes[-1].segment < 0, part.routes.offsets) == 0)
        columns = (
            np.concatenate([getattr(part, name) for part in parts])
            for name in (*_BY_ROUTE, "row_s")
        )
        joined = cls(city, parts[0].space, Routes.join(routes), *columns)
        return (
            joined if all(map(np.all, kept)) else joined.take(np.flatnonzero(np.concatenate(kept)))
        )

    def take(self, rows: Ints) -> Self:
        columns = {name: getattr(self, name)[rows] for name in _BY_ROUTE}
        row_s = self.row_s[ragged.take(self.routes.offsets, rows)[1]]
        return replace(self, routes=self.routes.take(rows), row_s=row_s, **columns)

    def __len__(self) -> int:
        return len(self.routes)

    @property
    def counts(self) -> Ints:
        return self.routes.counts

    @cached_property
    def _tables(self) -> SegmentTables:
        return self.city.derived(self.space.tables)

    def batch(self, rows: Ints) -> Batch:
        return self.route_batch(rows).tokens

    def route_batch(self, rows: Ints) -> RouteBatch:
        city, tables, roads = self.city, self._tables, self.city.derived(Roads.of)
        routes, items = self.routes.take(rows), ragged.take(self.routes.offsets, rows)[1]
        segment, metres, owner = routes.segment, routes.metres, ragged.owners(routes.offsets)
        before, starts, fold = np.roll(segment, 1), routes.part_starts, self.fold[rows][owner]
        pace, place, heading = (
            tables.pace[fold, segment],
            tables.place[segment],
            roads.leaving[segment],
        )
        turn = np.where(starts, 1, roads.entering[segment] * roads.leaving[before].conj())
        usual_s, goal = pace * metres + 0.05, self.ends[rows, 1][owner] - place
        along_m = np.cumsum(metres, dtype=float)
        along_m -= (along_m - metres)[routes.offsets[:-1]][owner]
        kinds = delay_keys(city, routes, self.occasion[rows], tables.district)
        delay, evidence = self.space.traffic.delays.of(fold, kinds)
        delay[:, HOUR] += self.space.traffic.prior_hours[self.occasion[rows, 0] % 24][owner]
        features = as_features(
            roads.features[segment],
            4 * np.delete(delay, TURN_OFF, axis=1),
            evidence[:, [TURN_ONTO, BY_PERIOD]] / 2 - 1,
            np.log1p(metres / 10) - 2,
            metres / np.maximum(city.network.length_m[segment], 1) - 1,
            np.log1p(usual_s / 2) - 1.5,
            2 * np.log(pace * 8),
            tables.use[fold, segment],
            2 * (turn - 1),
            starts,
            heading,
            compressed(goal) * heading.conj(),
            np.log1p(along_m / 100) / 1.5 - 1.5,
        )
        has_next, left_m = ~np.roll(starts, -1), np.maximum(routes.length_m[owner] - along_m, 0)
        ahead = as_features(
            2 * (np.roll(turn, -1) - 1),
            ~has_next,
            np.log1p(left_m / 100) / 1.5 - 1.5,
            np.exp(-left_m / 100),
            np.log((left_m + 100) / (np.abs(goal) + 100)).clip(-1, 2),
            np.roll(2 * np.log(pace * 8), -1) * has_next,
            np.roll(tables.use[fold, segment], -1) * has_next,
            4 * delay[:, TURN_OFF],
            evidence[:, TURN_OFF] / 2 - 1,
        )
        usual_s = usual_s * np.exp(delay.sum(axis=1))
        turns = self.space.vocabulary.rows(turn_keys(city, before, segment)) * ~starts
        keys = np.column_stack([tables.keys[segment], turns])
        tokens = Batch(
            rows,
            routes.counts,
            features,
            place,
            keys,
            self.context[rows],
            self.ends[rows],
            self.context_keys[rows],
        )
        return RouteBatch(tokens, items, fold, usual_s, ahead, goal, has_next)

    def congestion(self, batch: RouteBatch) -> Floats:
        """For each route, the log ratio of its usual time at that hour to its time at free flow."""
        routes = self.routes.take(batch.tokens.rows)
        free_flow_s = routes.metres / self.city.network.speed_mps[routes.segment]
        usual, free = (ragged.sums(one, routes.offsets) for one in (batch.usual_s, free_flow_s))
        return np.asarray(np.log((usual + _ENDS_S) / (free + _ENDS_S)))

    def exits(self, batch: RouteBatch, tokens: Ints) -> tuple[Floats, Ints, Bools, Ints]:
        """At the end of these tokens' rows: the features and the token of each segment that can
        be reached, a mask [T, exits] of those, and which was taken (-1 if none of them)."""
        roads, turns = self.city.derived(Roads.of), self.city.derived(list_turns)
        segment, taken = (self.routes.segment[batch.items[tokens] + step] for step in (0, 1))
        turn = turns.offsets[segment, None] + np.arange(_MAX_EXITS)
        exists = turn < turns.offsets[segment + 1, None]
        turn = np.where(exists, turn, turn[:, :1])
        target, chosen = turns.target[turn], np.full(len(tokens), -1)
        row, column = np.nonzero((target == taken[:, None]) & exists)
        chosen[row] = column
        flat, source = target[exists], np.broadcast_to(segment[:, None], target.shape)[exists]
        token = np.broadcast_to(tokens[:, None], target.shape)[exists]
        use = self._tables.use[batch.fold[token], flat]
        features = as_features(
            roads.features[flat],
            2 * (roads.entering[flat] * roads.leaving[source].conj() - 1),
            unit(batch.goal[token], 30) * roads.leaving[flat].conj() * 2,
            use,
            3 * np.minimum(use - self._tables.use[batch.fold[token], source], 0),
            turns.banned[turn[exists]],
            flat == source ^ 1,
        )
        return features, token, exists, chosen


class RouteNetwork(nn.Module):
    """A route's time is the sum of its rows' times, times a factor, plus a time for its ends."""

    typical_s: Tensor

    def __init__(self, params: CompactParams, sizes: Sizes) -> None:
        super().__init__()
        width = params.width
        self.encoder = SequenceEncoder(params, sizes)
        self.row = Head(width + _AHEAD_FEATURES, width, 2)
        self.whole = Head(3 * width + _WHOLE_FEATURES + 2, 2 * width, 3)
        self.query = nn.Linear(width, 32)
        self.exit = Head(32 + _EXIT_FEATURES, 32, 1)
        self.register_buffer("typical_s", torch.ones(()))

    def measure(self, examples: RouteSequences) -> None:
        self.typical_s.fill_(float(np.nanmean(np.append(examples.seconds, 600))))

    def times(
        self, examples: RouteSequences, batch: RouteBatch, states: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """[B] seconds, [B] the expected error of their logarithm, and [N] each row's log seconds.

        The rows' times are those that the matcher interpolates. Their shares of the whole differ,
        since sparse fixes spread a delay over many rows.
        """
        counts, usual_s = batch.tokens.counts, tensor(batch.usual_s)
        own, share = self.row(states, tensor(batch.ahead)).unbind(1)
        log_s = usual_s.log() + own.clamp(-4, 4)
        total_s = sums((log_s + share.clamp(-4, 4)).exp(), counts)
        pooled = sums(states * usual_s[:, None], counts) / sums(usual_s, counts)[:, None]
        offsets = ragged.offsets_from(counts)
        first, last = (states.index_select(0, tensor(at)) for at in (offsets[:-1], offsets[1:] - 1))
        length = torch.stack([(total_s / 500).log(), 6 * torch.exp(-total_s / 150)], 1)
        found = self.whole(pooled, first, last, tensor(examples.whole[batch.tokens.rows]), length)
        factor, spread = (found[:, :2] / 4).clamp(-2, 3).exp().T
        ends_s = _ENDS_S * nn.functional.softplus(found[:, 2])
        return total_s * factor + ends_s, _INITIAL_SPREAD * spread, log_s

    def pooled(self, batch: Batch, states: Tensor) -> Tensor:
        return sums(states, batch.counts) / tensor(batch.counts)[:, None]

    def surprisal(
        self, examples: RouteSequences, batch: RouteBatch, states: Tensor, asked: Bools
    ) -> Tensor:
        """[N]: in nats, of the exit taken at the end of each row that is `asked`; else zero."""
        tokens = np.flatnonzero(asked & batch.has_next)
        features, token, exists, chosen = examples.exits(batch, tokens)
        query = self.query(states.index_select(0, tensor(tokens)).float())
        scores = self.exit(
            query.index_select(0, tensor(np.searchsorted(tokens, token))), tensor(features)
        )
        logits = scores.new_full(exists.shape, -1e4).masked_scatter(tensor(exists), scores)
        nats = nn.functional.cross_entropy(
            logits, tensor(chosen), ignore_index=-1, reduction="none"
        )
        return nats.new_zeros(len(states)).index_copy(0, tensor(tokens), nats)

    def errors(self, examples: RouteSequences, rows: Ints, choice_share: float) -> Tensor:
        """The mean errors of the whole time, its spread, the rows' times and the exits."""
        batch = examples.route_batch(rows)
        states, counts = self.encoder(batch.tokens), batch.tokens.counts
        seconds, spread, log_s = self.times(examples, batch, states)
        timed = examples.seconds[rows] > 0
        actual = tensor(np.where(timed, examples.seconds[rows], 1))
        error = (seconds - actual).abs()
        if self.training:
            error = torch.hypot(error, _HUBER_SHARE * seconds.detach())
        error = error / self.typical_s
        # The spread is trained by a Laplace likelihood, which sends no gradient to the time.
        nats = torch.log(actual / seconds.detach()).abs() / spread + spread.log()
        row_s = examples.row_s[batch.items]
        driven = np.isfinite(row_s)
        row_s = np.nan_to_num(np.clip(row_s, 1e-3, batch.usual_s + _MAX_DELAY_S), nan=1)
        # Poisson deviance: its optimum is the mean, and means add up along a route.
        deviance = log_s.exp() - tensor(row_s) * (log_s - tensor(np.log(row_s) - 1))
        by_row = [
            deviance * tensor(driven),
            tensor(row_s * driven),
            tensor(0 * row_s),
            tensor(0 * row_s),
        ]
        if choice_share:
            asked = np.repeat(
                uniform(rows) < choice_share if self.training else rows % 4 == 0, counts
            )
            by_row[2:] = (
                self.surprisal(examples, batch, states, asked),
                tensor(1.0 * (asked & batch.has_next)),
            )
        weight = tensor(1.0 * timed)
        by_route = torch.stack([error * weight, weight, nats * weight, weight], 1)
        totals = gather(torch.cat([by_route, sums(torch.stack(by_row, 1), counts)], 1)).sum(0)
        return totals[::2] / totals[1::2].clamp(min=1)

    def loss(
        self, examples: RouteSequences, rows: Ints, choice_share: float = _CHOICE_SHARE
    ) -> Tensor:
        errors = self.errors(examples, rows, choice_share)
        return errors @ errors.new_tensor([1.0, 0.02, 1.0, 0.05])
