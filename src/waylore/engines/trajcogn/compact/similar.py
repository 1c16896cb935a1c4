"""Similar trips: a shortlist, ranked by a network that reads each against the query.

The distance is a sum of discrepancies that are zero for a copy. The network only weights them, so
a trip is nearest to itself. It learns to tell two samplings of one trip from those of two trips.
"""

from typing import NamedTuple

import numpy as np
import polars as pl
import torch
from torch import Tensor, nn

from waylore._core import ragged
from waylore._core.arrays import Floats, Ints
from waylore._core.display import progress
from waylore._core.geometry import LocalProjection
from waylore.engines.trajcogn.compact.candidates import OutlineIndex
from waylore.engines.trajcogn.compact.estimator import CompactEstimator, Fitting
from waylore.engines.trajcogn.compact.network import Head, sums, tensor
from waylore.engines.trajcogn.compact.pairs import DISCREPANCIES, MEASURES, Outlines
from waylore.engines.trajcogn.compact.pretraining import seeded
from waylore.engines.trajcogn.config import COMPACT_PARAMS
from waylore.engines.trajcogn.distributed import gather
from waylore.engines.trajcogn.hardware import capped_threads
from waylore.tasks import Dataset
from waylore.tasks.similar import SimilarQuestions, SimilarTargets, rankings
from waylore.tasks.tracks import undated

_MOST_TRIPS = 60_000
_POOL_TRIPS = 10_000
"""Negatives are the nearest in a pool of this size. In a larger one they would be too alike."""
_NEGATIVES, _HARD_CHOICES = 11, 40
_RANDOM_SHARE = 0.25
"""Of training trips, whose fixes are shared out at random and not in turn."""
_CANDIDATES, _SHORTLIST = 192, 16
"""The network reads the best few of the candidates."""
_BATCH_QUERIES, _BATCH_CANDIDATES = 64, 400_000


class Comparer(nn.Module):
    """Weights for each fix's discrepancies, from its own measures and the means of both trips'."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.fix = nn.Linear(2 * MEASURES, width)
        self.pair = nn.Sequential(
            nn.Linear(2 * width + 1, 2 * width), nn.SiLU(), nn.Linear(2 * width, width)
        )
        self.weights = Head(width, width, DISCREPANCIES)

    def forward(self, ours: Outlines, own: Ints, theirs: Outlines, other: Ints) -> Tensor:
        """[pairs]: a distance that is the same from either side."""
        measures = np.concatenate(
            [ours.measures(own, theirs, other), theirs.measures(other, ours, own)]
        )
        counts = np.concatenate([ours.counts[own], theirs.counts[other]])
        offsets, size = ragged.offsets_from(counts), tensor(counts)[:, None]
        before = np.roll(measures, 1, axis=0)
        before[offsets[:-1]] = 0
        states = nn.functional.silu(self.fix(tensor(np.hstack([measures, before]))))  # [N, D]
        means = sums(states, counts) / size  # [2 * pairs, D]
        context = self.pair(torch.cat([means, means.roll(len(own), 0), size.log() - 1.5], 1))
        weights = self.weights(states + context.index_select(0, tensor(ragged.owners(offsets))))
        costs = (nn.functional.softplus(weights - 1) * tensor(measures[:, :DISCREPANCIES])).sum(1)
        return (sums(costs, counts) / size[:, 0].sqrt()).view(2, -1).mean(0)


class Halves(NamedTuple):
    """Two samplings of each trip, and for each first one the second ones of other trips."""

    first: Outlines
    second: Outlines
    negatives: Ints

    @classmethod
    def of(cls, data: Dataset, frame: LocalProjection, seed: int) -> "Halves":
        random, parts, done = np.random.default_rng(seed), [], 0
        order = random.permutation(len(data))[:_MOST_TRIPS]
        for number, rows in enumerate(np.array_split(order, len(order) // _POOL_TRIPS + 1)):
            # The map is optional in this task, so one pool of several is learnt without it.
            pool = Dataset(data.trips.take(rows), None if number == 4 else data.map, data.jobs)
            first, second = (Outlines.of(half, frame) for half in _halves(pool, random))
            near, _ = OutlineIndex.of(second).candidates(first, 2 * _HARD_CHOICES)
            hardest = near[:, np.minimum(np.arange(_HARD_CHOICES), near.shape[1] - 1)]
            parts.append((first, second, done + hardest))
            done += len(rows)
        firsts, seconds, negatives = map(list, zip(*parts, strict=True))
        return cls(Outlines.join(firsts), Outlines.join(seconds), np.concatenate(negatives))


def _halves(data: Dataset, random: np.random.Generator) -> list[Dataset]:
    trips = data.trips
    trip = ragged.owners(trips.offsets)
    rank = np.arange(len(trip)) - trips.offsets[trip]
    is_first = (rank + random.integers(2, size=len(trips))[trip]) % 2 == 0
    at_random = (random.random(len(trips)) < _RANDOM_SHARE)[trip] & (rank > 1)
    masks = (
        np.where(at_random, random.random(len(trip)) < 0.6, own) for own in (is_first, ~is_first)
    )
    every = np.arange(len(trips))
    return [
        data.with_trips(
            undated(
                trips.select(every, ragged.offsets_from(kept)[trips.offsets], np.flatnonzero(kept))
            )
        )
        for kept in masks
    ]


class CompactSimilar(CompactEstimator[SimilarQuestions, SimilarTargets]):
    """It needs neither encoder: what decides a match is how two trips' fixes lie to each other."""

    def new_head(self) -> nn.Module:
        return Comparer(self.facts["width"])

    def learn(self, fitting: Fitting) -> None:
        data, seed = fitting.training.train, fitting.training.seed
        frame = LocalProjection.around(data.trips.lon, data.trips.lat)
        self.facts |= {
            "frame": frame,
            "mapped": data.map is not None,
            "width": COMPACT_PARAMS["pairs"].width,
        }
        self.head = seeded(self.new_head, seed)
        train, held = (Halves.of(one, frame, seed) for one in (data, fitting.validation()))
        fitting.train(
            "pairs",
            self.head,
            (len(train.negatives), lambda rows: self._nats(train, rows)),
            (len(held.negatives), lambda rows: self._nats(held, rows)),
        )

    def _nats(self, halves: Halves, rows: Ints) -> Tensor:
        """The nearest negatives are always shown, and in training some others in turn."""
        ranks = np.arange(_NEGATIVES)
        if self.head.training:
            ranks[5:] = 5 + torch.randperm(_HARD_CHOICES - 5)[: _NEGATIVES - 5].numpy()
        other = np.column_stack([rows, halves.negatives[rows][:, ranks]])
        own = np.repeat(rows, other.shape[1])
        logits = -self.head(halves.first, own, halves.second, other.ravel()).view(other.shape)
        repeated = (other == rows[:, None]) & (np.arange(other.shape[1]) > 0)
        return -gather(logits.masked_fill(tensor(repeated), -1e4).log_softmax(1)[:, 0]).mean()

    def _outlines(self, data: Dataset) -> Outlines:
        return Outlines.of(
            data if self.facts["mapped"] else Dataset(data.trips),
            LocalProjection(*self.facts["frame"]),
        )

    def _index(self, data: Dataset) -> OutlineIndex:
        return OutlineIndex.of(self._outlines(data))

    def embed(self, questions: SimilarQuestions | Dataset) -> Floats:
        """The vectors by which candidates are found."""
        data = questions if isinstance(questions, Dataset) else questions.queries
        return self._outlines(data).vectors() if len(data) else np.empty((0, 15), np.float32)

    @torch.no_grad()
    def predict(self, questions: SimilarQuestions) -> pl.DataFrame:
        top = min(questions.top, len(questions.among) - questions.own)
        if not len(questions) or top < 1:
            return rankings(np.empty((len(questions), 0), int), np.empty((len(questions), 0)))
        index = questions.among.derived(self._index)
        queries = index.outlines if questions.own else self._outlines(questions.queries)
        size = int(np.clip(_BATCH_CANDIDATES // min(4 * top, index.tree.n), 1, _BATCH_QUERIES))
        found = []
        with capped_threads(), progress("Searching", len(questions)) as advance:
            for rows in np.split(questions.rows, range(size, len(questions), size)):
                near, distance = self._search(queries.take(rows), index, top + questions.own)
                distance[(near == rows[:, None]) & questions.own] = np.inf
                best = np.argsort(distance, axis=1, kind="stable")[:, :top]
                found.append([np.take_along_axis(column, best, 1) for column in (near, distance)])
                advance(len(rows))
        matches, distance = map(np.concatenate, zip(*found, strict=True))
        return rankings(matches, 1 / (1 + distance / 10))

    def _search(self, queries: Outlines, index: OutlineIndex, count: int) -> tuple[Ints, Floats]:
        """At least `count` trips for each query, with distances. Any count has one shortlist."""
        near, quick = index.candidates(queries, _CANDIDATES)
        listed = near[:, :_SHORTLIST]
        own = np.repeat(np.arange(len(listed)), listed.shape[1])
        read = self.head(queries, own, index.outlines, listed.ravel())
        distance = read.view(listed.shape).cpu().numpy()
        if count <= _SHORTLIST:
            return listed, distance
        if 4 * count > _CANDIDATES:
            near, quick = index.candidates(queries, 4 * count)
        # Trips beyond the shortlist follow it, in the order of their quick distances.
        quick[(near[:, None] == listed[:, :, None]).any(axis=1)] = np.inf
        beyond = distance.max(axis=1, keepdims=True) + quick
        return np.hstack([listed, near]), np.hstack([distance, beyond])
