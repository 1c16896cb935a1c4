"""Where a trip will end: a place near the encoder's own, and a ranking of the segments around it.

A mixture over places, the nearest training prefixes and the trips that passed along the same
segment give a shortlist of segments. A small network ranks those.
"""

import math
from functools import cached_property
from typing import NamedTuple

import numpy as np
import polars as pl
import torch
from torch import Tensor, nn

from waylore._core.arrays import Array, Bools, Floats, Ints
from waylore.engines.common.state import flatten, unflatten
from waylore.engines.trajcogn.classes import as_shortlist
from waylore.engines.trajcogn.compact.ends import PRIOR_TRIPS, Ends, hour_harmonics
from waylore.engines.trajcogn.compact.estimator import CompactEstimator, Fitting, in_chunks, infer
from waylore.engines.trajcogn.compact.fixes import ANY, NEAR, FixSequences, FixTokens
from waylore.engines.trajcogn.compact.inputs import as_features
from waylore.engines.trajcogn.compact.neighbours import (
    Neighbours,
    PrefixIndex,
    StoredPrefixes,
    prefix_vectors,
)
from waylore.engines.trajcogn.compact.network import Head, tensor
from waylore.engines.trajcogn.compact.pretraining import FixModel, Loss, latest, seeded
from waylore.engines.trajcogn.distributed import gather
from waylore.tasks import Dataset
from waylore.tasks.destination import (
    HIDDEN_FIXES,
    HORIZONS,
    DestinationQuestions,
    Horizon,
    TripEnds,
    as_predictions,
)
from waylore.tasks.top_k import NO_LABEL, TOP_K
from waylore.trips import Trips

_PRETRAINING_SHARE = 0.6
_MOST_FIXES, _MOST_TUNING_FIXES = 4_000_000, 700_000
_MOST_RANKED = 30_000
_NEAR_FOR_EACH_ANY = 3
"""The heads learn from fewer prefixes at any stage, whose segment can seldom be told."""
_COMPONENTS = 6
_SHORTLIST, _NEIGHBOURING, _VOTED = 24, 24, 10
"""Candidates from the mixture, from the neighbours, and from each kind of vote."""
_COMMONEST = 10_000
"""The ends among which the mixture chooses its candidates."""
_BANDWIDTH = 0.06
"""Of the density of the neighbours' ends, in mean remaining distances."""
_QUERY_WIDTH = 16
_CACHED_QUERIES = 8
"""Few enough that their densities at all ends stay in the CPU's cache."""


class Queries(NamedTuple):
    """Q prefixes, as the frozen encoder sees them."""

    states: Tensor  # [Q, D + 1] the last says which horizon is asked
    here: Tensor  # [Q, 2]
    heading: Tensor  # [Q, 2]
    move: Tensor  # [Q, 2] to the predicted place
    scale_m: Tensor  # [Q, 1]
    segment_id: Tensor  # [Q] of the last fix
    hours: Tensor  # [Q, 6]
    vectors: Floats  # by which neighbours are found
    is_any: Bools

    def take(self, rows: Ints) -> "Queries":
        return Queries._make(
            column[tensor(rows) if isinstance(column, Tensor) else rows] for column in self
        )


class _Asked(NamedTuple):
    """Prefixes of trips for both horizons, with their answers."""

    queries: Queries
    trip: Ints
    end: Array
    segment_id: Ints

    def take(self, rows: Ints) -> "_Asked":
        return _Asked(self.queries.take(rows), *(column[rows] for column in self[1:]))

    def of_horizon(self, name: Horizon) -> "_Asked":
        return self.take(np.flatnonzero(self.queries.is_any == (name == "any")))

    def indexes(self, ends: Ends) -> dict[Horizon, PrefixIndex]:
        found = {}
        for name in HORIZONS:
            some = self.of_horizon(name)
            row = ends.rows(some.segment_id).astype(np.int16)
            found[name] = PrefixIndex(
                StoredPrefixes(some.queries.vectors, as_features(some.end), row)
            )
        return found


class Mixture(nn.Module):
    """Bivariate Student's t distributions with two degrees of freedom, over the end's place."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.head = Head(width + 1, width, 6 * _COMPONENTS)
        turn = torch.arange(_COMPONENTS) * (2 * math.pi / _COMPONENTS)
        self.head.second.bias.data[: 2 * _COMPONENTS] = 0.4 * torch.cat([turn.cos(), turn.sin()])

    def forward(self, queries: Queries) -> tuple[Tensor, Tensor, Tensor]:
        """Log weights [Q, M], centres [Q, M, 2] and scales [Q, M], in metres."""
        ahead, aside, east, north, weight, width = self.head(queries.states).chunk(6, 1)
        cos, sin = queries.heading.T[:, :, None]
        offset = torch.stack(
            [east + ahead * cos - aside * sin, north + ahead * sin + aside * cos], 2
        )
        centres = (queries.here + queries.move)[:, None] + offset * queries.scale_m[:, :, None]
        return weight.log_softmax(1), centres, 10 + 0.3 * queries.scale_m * width.clamp(-5, 3).exp()

    def log_density(self, queries: Queries, places: Tensor) -> Tensor:
        """At [Q, K, 2] places; for each square kilometre."""
        weight, centres, scale_m = self(queries)
        squares = (places[:, :, None] - centres[:, None]).square().sum(3) / scale_m[:, None] ** 2
        height = weight - (2 * math.pi * (scale_m / 1_000) ** 2).log()
        return torch.logsumexp(height[:, None] - 2 * (squares / 2).log1p(), 2)

    def shortlist(self, queries: Queries, places: Tensor, share: Tensor) -> Tensor:
        """[Q, K]: the places with the highest density times `share`."""
        weight, centres, scale_m = self(queries)
        found, (east, north) = [], places.T.contiguous()
        for rows in torch.split(torch.arange(len(weight)), _CACHED_QUERIES):
            x, y = centres[rows, :, :, None].unbind(2)
            variance = 2 * scale_m[rows, :, None] ** 2
            falls = (east - x).square_().add_((north - y).square_()).add_(variance).pow_(-2)
            density = (weight[rows, None].exp() * variance.mT @ falls)[:, 0]
            found.append((density * share).topk(min(_SHORTLIST, len(share)))[1])
        return torch.cat(found)


class Shortlist(NamedTuple):
    """K candidates for each of Q queries."""

    rows: Tensor  # [Q, K] among the ends
    is_repeat: Tensor  # [Q, K]
    log_density: Tensor  # [Q, K]
    votes: Tensor  # [Q, K, 6] three kinds by the last segment, and three by the neighbours
    voters: Tensor  # [Q, 3]

    @classmethod
    @torch.no_grad()
    def of(cls, queries: Queries, mixture: Mixture, ends: Ends, near: Neighbours) -> "Shortlist":
        places, own = tensor(ends.place), ends.rows(queries.segment_id.cpu().numpy())
        some = np.argsort(-ends.trips, kind="stable")[:_COMMONEST]
        share = (ends.trips[some] + PRIOR_TRIPS) / np.exp(ends.density[some])
        likely = tensor(some)[mixture.shortlist(queries, places[tensor(some)], tensor(share))]
        voted, votes = tensor(ends.voted[own]).long(), tensor(ends.votes[own])  # [Q, 3, V]
        theirs, weight = tensor(near.row).long(), tensor(near.weight)
        wide, narrow = (
            one.new_zeros(len(own), len(places) + 1).scatter_add_(1, theirs, one)
            for one in (weight, weight**3 / (weight**3).sum(1, True))
        )
        # Padded, so that the shortlist has one length however few the neighbours are.
        common = nn.functional.pad(theirs, (0, _NEIGHBOURING), value=len(places)).sort(1)[0]
        is_new = (torch.diff(common, prepend=common[:, :1] - 1) > 0) & (common < len(places))
        common = common.gather(1, (wide.gather(1, common) * is_new).topk(_NEIGHBOURING)[1])
        rows = torch.cat([likely, common, voted[:, :, :_VOTED].flatten(1), tensor(own)[:, None]], 1)
        rows = torch.where((rows < 0) | (rows == len(places)), rows[:, :1], rows).sort(1)[0]
        shares = torch.einsum(
            "qkcv,qcv->qkc", (rows[:, :, None, None] == voted[:, None]).float(), votes
        )
        origin, bandwidth_m = queries.here[:, None], _BANDWIDTH * queries.scale_m[:, :, None]
        at, stops = ((one - origin) / bandwidth_m for one in (places[rows], tensor(near.end)))
        around = torch.cdist(at, stops).square_().add_(1).pow_(-2) @ weight[:, :, None]
        shares = torch.cat(
            [shares, wide.gather(1, rows)[..., None], narrow.gather(1, rows)[..., None], around], 2
        )
        is_repeat = torch.diff(rows, prepend=rows[:, :1] - 1) == 0
        return cls(
            rows,
            is_repeat,
            mixture.log_density(queries, places[rows]),
            shares,
            tensor(ends.voters[own]),
        )


class Ranker(nn.Module):
    """Scores of a shortlist, and of its not holding the last segment."""

    def __init__(self, width: int, features: int) -> None:
        super().__init__()
        self.query = nn.Linear(width + 1, _QUERY_WIDTH)
        self.pair = Head(_QUERY_WIDTH + features + 26, 64, 1)

    def forward(self, queries: Queries, ends: Ends, listed: Shortlist) -> Tensor:
        """[Q, K + 1] log probabilities."""
        ids, place, heading, trips, density, features, hours = (
            tensor(column)[listed.rows] for column in ends[:7]
        )
        log_trips = (trips + PRIOR_TRIPS).log()
        prior = listed.log_density + log_trips - density
        move = torch.view_as_complex(place - queries.here[:, None])
        facing, metres = torch.view_as_complex(heading), move.abs()
        turned = torch.view_as_complex(queries.heading.contiguous()).conj()[:, None]
        course = move / (metres + 30)
        angles = map(torch.view_as_real, (course * turned, facing * turned, facing * course.conj()))
        numbers = [
            prior / 2 + 2,
            log_trips / 2 - 1,
            listed.log_density / 2,
            (log_trips - density) / 2 + 2,
        ]
        numbers += [(metres / 20).log1p() - 3, ((move * turned).imag.abs() / 10).log1p() - 3]
        numbers += [metres / queries.scale_m - 1, 2.0 * (ids == queries.segment_id[:, None])]
        numbers += [queries.states[:, -1:].expand_as(metres)]
        pooled = (prior.exp() / 2 + listed.votes[:, :, :5].mean(2) / 2 + 1e-8).log()
        numbers += [3 * (hours * queries.hours[:, None]).sum(2), pooled + 5]
        whole = torch.cat([self.query(queries.states), listed.voters.log1p() / 2 - 1.5], 1)
        pairs = [whole[:, None].expand(-1, ids.shape[1], -1), features, *angles]
        pairs += [torch.stack(numbers, 2), (500 * listed.votes).log1p()]
        logits = pooled + self.pair(torch.cat(pairs, 2).flatten(0, 1)).view(ids.shape)
        logits = logits.masked_fill(listed.is_repeat, -1e4)
        elsewhere = (1 - (pooled.exp() * ~listed.is_repeat).sum(1, True)).clamp(min=0.05).log()
        return torch.cat([logits, elsewhere], 1).log_softmax(1)


class CompactDestination(CompactEstimator[DestinationQuestions, TripEnds]):
    """One causal pass over a training trip asks both horizons at every fix."""

    def new_head(self) -> nn.Module:
        width = self.fixes.params.width
        ranker = Ranker(width, self._ends.features.shape[1])
        return nn.ModuleDict({"mixture": Mixture(width), "ranker": ranker})

    @property
    def _ends(self) -> Ends:
        return unflatten(self.arrays, "ends", Ends)

    @cached_property
    def _indexes(self) -> dict[Horizon, PrefixIndex]:
        return {
            name: PrefixIndex(unflatten(self.arrays, name, StoredPrefixes)) for name in HORIZONS
        }

    def learn(self, fitting: Fitting) -> None:
        train = fitting.training.train
        self.fixes = fitting.pretrain(FixModel, _PRETRAINING_SHARE)
        network = self.fixes.network
        shares = latest(train, train.trips.fix_counts, _MOST_FIXES), fitting.validation()
        tokens = [self.fixes.tokens(data) for data in shares]
        runs, held = map(FixSequences.whole, tokens)
        if fitting.is_pretrained:
            recent = latest(train, train.trips.fix_counts, _MOST_TUNING_FIXES).trips
            is_recent = np.isin(_names(shares[0].trips), _names(recent))
            runs = runs.take(np.flatnonzero(is_recent[runs.trip]))
        fitting.train(
            "fixes",
            network,
            (len(runs), lambda rows: network.loss(runs, rows)),
            (len(held), lambda rows: network.loss(held, rows)),
            0.3 if fitting.is_pretrained else 0.7,
            is_tuning=True,
        )
        seed = fitting.training.seed
        asked = (self._asked(*share, seed) for share in zip(shares, tokens, strict=True))
        self.learn_heads(fitting, shares[0].trips, *asked)

    def _asked(self, data: Dataset, tokens: FixTokens, seed: int) -> _Asked:
        trip = np.repeat(np.arange(len(data)), 2)
        last, is_any = tokens.offsets[trip + 1] - 1, np.arange(len(trip)) % 2 == 1
        anywhere = np.random.default_rng(seed).integers(tokens.offsets[trip], last)
        prefixes = FixSequences.up_to(tokens, trip, np.where(is_any, anywhere, last - HIDDEN_FIXES))
        segment_id = TripEnds.of(data.matched).segment_id[trip]
        return _Asked(self._queries(data, prefixes, is_any), trip, tokens.place[last], segment_id)

    def learn_heads(self, fitting: Fitting, trips: Trips, asked: _Asked, held: _Asked) -> None:
        """On the frozen encoder. `asked` is about these training trips, `held` about others."""
        train, seed = fitting.training.train, fitting.training.seed
        frame, scale_m = self.fixes.vocabulary.frame, float(self.fixes.network.scales_m[NEAR])
        assert frame is not None
        # The ranker learns from trips that are not in the ends and neighbours it is shown.
        ranked = np.random.default_rng(seed).permutation(len(trips))
        ranked = ranked[: min(len(trips) // 3, _MOST_RANKED)]
        others = np.flatnonzero(~np.isin(_names(train.trips), _names(trips)[ranked]))
        fewer, ends = (Ends.of(data, frame, scale_m) for data in (train.take(others), train))
        indexes = asked.indexes(ends)
        self.arrays |= flatten({"ends": ends, **{n: one.prefixes for n, one in indexes.items()}})
        for name, index in indexes.items():
            some = held.of_horizon(name)
            self.facts[name] = index.neighbours(some.queries.vectors).best_settings(some.end)
        self.head = seeded(self.new_head, seed)
        is_ranked = np.isin(asked.trip, ranked)
        is_learnt = ~asked.queries.is_any | (asked.trip % _NEAR_FOR_EACH_ANY == 0)
        places = self._place_loss(asked.take(np.flatnonzero(is_learnt))), self._place_loss(held)
        fitting.train("head", self.head["mixture"], *places, 0.2)
        unranked = asked.take(np.flatnonzero(~is_ranked)).indexes(fewer)
        fitting.train(
            "head",
            self.head["ranker"],
            self._ranking_loss(asked.take(np.flatnonzero(is_ranked & is_learnt)), fewer, unranked),
            self._ranking_loss(held, ends, indexes),
        )

    def _place_loss(self, asked: _Asked) -> Loss:
        def nats(rows: Ints) -> Tensor:
            queries, places = asked.queries.take(rows), tensor(asked.end[rows, None])
            return -gather(self.head["mixture"].log_density(queries, places)).mean()

        return len(asked.end), nats

    def _ranking_loss(self, asked: _Asked, ends: Ends, indexes: dict[Horizon, PrefixIndex]) -> Loss:
        asked, parts = asked.take(np.argsort(asked.queries.is_any, kind="stable")), []
        for name in HORIZONS:
            every = asked.of_horizon(name).queries
            for some in map(every.take, _runs(len(every.vectors))):
                near = indexes[name].neighbours(some.vectors)
                parts.append(Shortlist.of(some, self.head["mixture"], ends, near))
        listed, queries = Shortlist._make(map(torch.cat, zip(*parts, strict=True))), asked.queries
        is_right = (listed.rows == tensor(ends.rows(asked.segment_id))[:, None]) & ~listed.is_repeat
        right = nn.functional.pad(2 * is_right, (0, 1), value=1).argmax(1)

        def nats(rows: Ints) -> Tensor:
            some = Shortlist._make(column[tensor(rows)] for column in listed)
            scores = self.head["ranker"](queries.take(rows), ends, some)
            return gather(
                nn.functional.nll_loss(scores, right[tensor(rows)], reduction="none")
            ).mean()

        return len(right), nats

    def _queries(self, data: Dataset, prefixes: FixSequences, is_any: Array) -> Queries:
        network, tokens, last = (
            self.fixes.network,
            prefixes.tokens,
            prefixes.start + prefixes.counts - 1,
        )
        states = tensor(
            infer(
                prefixes,
                lambda rows: network.encoder(prefixes.batch(rows))[
                    tensor(prefixes.counts[rows].cumsum() - 1)
                ],
            )
        )
        with torch.no_grad():
            moves, anywhere = (
                network.moves(states, tokens.heading[last])[0],
                tensor(is_any)[:, None],
            )
        scale_m = torch.where(anywhere, network.scales_m[ANY], network.scales_m[NEAR])
        segment, trips, trip = tokens.segment[last], data.trips, prefixes.trip
        move = scale_m * torch.where(anywhere, moves[:, ANY], network.near_end(moves))
        vectors = prefix_vectors(
            tokens.place[tokens.offsets[trip]],
            tokens.place[last],
            tokens.place[last] + torch.view_as_complex(move.cpu()).numpy(),
            tokens.heading[last],
            trips.local_time(trips.departure).hour[trip],
            scale_m[:, 0].cpu().numpy(),
        )
        return Queries(
            torch.cat([states, 2.0 * anywhere], 1),
            tensor(tokens.place[last]),
            tensor(tokens.heading[last]),
            move,
            scale_m,
            tensor(np.where(segment < 0, NO_LABEL, data.city.network.segment_id[segment])),
            tensor(hour_harmonics(trips)[trip]),
            vectors,
            is_any,
        )

    def queries(self, questions: DestinationQuestions, rows: Ints) -> Queries:
        data = Dataset(questions.prefixes.trips.take(rows), questions.prefixes.city)
        tokens = self.fixes.tokens(data)
        prefixes = FixSequences.up_to(tokens, np.arange(len(rows)), tokens.offsets[1:] - 1)
        return self._queries(data, prefixes, np.full(len(rows), questions.horizon == "any"))

    def embed(self, questions: DestinationQuestions) -> Floats:
        """The state at the last fix."""
        return in_chunks(
            questions.prefixes.trips.fix_counts,
            self.fixes.params.width,
            lambda rows: self.queries(questions, rows).states[:, :-1].cpu().numpy(),
        )

    def predict(self, questions: DestinationQuestions) -> pl.DataFrame:
        @torch.no_grad()
        def answer(chunk: Ints) -> Floats:
            every, ends, found = self.queries(questions, chunk), self._ends, []
            for rows in _runs(len(chunk)):
                queries = every.take(rows)
                near = self._indexes[questions.horizon].neighbours(queries.vectors)
                place = tensor(near.place(*self.facts[questions.horizon]))
                listed = Shortlist.of(queries, self.head["mixture"], ends, near)
                scores = self.head["ranker"](queries, ends, listed)
                probability, best = scores[:, :-1].exp().topk(TOP_K)
                chosen = listed.rows.masked_fill(listed.is_repeat, len(ends.trips)).gather(1, best)
                found.append(torch.cat([place, chosen, probability], 1))
            return torch.cat(found).cpu().numpy()

        found = in_chunks(questions.prefixes.trips.fix_counts, 2 + 2 * TOP_K, answer).astype(float)
        frame = self.fixes.vocabulary.frame
        assert frame is not None
        lon, lat = frame.to_degrees(found[:, 0], found[:, 1])
        return as_predictions(lon, lat, as_shortlist(found[:, 2:], self._ends.segment_id))


def _runs(size: int) -> list[Ints]:
    return np.array_split(np.arange(size), size // 256 + 1)


def _names(trips: Trips) -> Array:
    """A number that tells a trip from others, wherever it stands among them."""
    return np.asarray(
        trips.at_start(trips.lon) + 1j * (trips.at_end(trips.lat) + np.nan_to_num(trips.departure))
    )
