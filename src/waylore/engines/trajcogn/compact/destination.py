"""Where a trip will end: the encoder's own place, and a ranking of the segments around it.

A mixture over places, and the trips that passed along the same segment, give a shortlist of
segments. A small network ranks those.
"""

import math
from typing import NamedTuple

import numpy as np
import polars as pl
import torch
from torch import Tensor, nn

from waylore._core.arrays import Array, Floats, Ints
from waylore.engines.common.state import flatten, unflatten
from waylore.engines.trajcogn.classes import as_shortlist
from waylore.engines.trajcogn.compact.ends import PRIOR_TRIPS, Ends
from waylore.engines.trajcogn.compact.estimator import CompactEstimator, Fitting, in_chunks, infer
from waylore.engines.trajcogn.compact.fixes import ANY, NEAR, FixSequences, FixTokens
from waylore.engines.trajcogn.compact.network import Head, tensor
from waylore.engines.trajcogn.compact.pretraining import FixModel, Loss, latest, seeded
from waylore.engines.trajcogn.distributed import gather
from waylore.tasks import Dataset
from waylore.tasks.destination import HIDDEN_FIXES, DestinationQuestions, TripEnds, as_predictions
from waylore.tasks.top_k import NO_LABEL, TOP_K
from waylore.trips import Trips

_PRETRAINING_SHARE = 0.7
_MOST_TUNING_FIXES = 700_000
_MOST_RANKED = 30_000
_COMPONENTS = 6
_SHORTLIST, _VOTED = 28, 12
"""Candidates from the mixture, and from each kind of vote."""
_QUERY_WIDTH = 16
_CACHED_QUERIES = 4
"""Few enough that their densities at all ends stay in the CPU's cache."""


class Queries(NamedTuple):
    """Q prefixes, as the frozen encoder sees them."""

    states: Tensor  # [Q, D + 1] the last says which horizon is asked
    here: Tensor  # [Q, 2]
    heading: Tensor  # [Q, 2]
    move: Tensor  # [Q, 2] to the predicted place
    scale_m: Tensor  # [Q, 1]
    segment_id: Tensor  # [Q] of the last fix

    def take(self, rows: Ints) -> "Queries":
        return Queries._make(column[tensor(rows)] for column in self)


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
    votes: Tensor  # [Q, K, 3]
    voters: Tensor  # [Q, 3]

    @classmethod
    @torch.no_grad()
    def of(cls, queries: Queries, mixture: Mixture, ends: Ends) -> "Shortlist":
        places, own = tensor(ends.place), ends.rows(queries.segment_id.cpu().numpy())
        likely = mixture.shortlist(
            queries, places, tensor((ends.trips + PRIOR_TRIPS) / np.exp(ends.density))
        )
        voted, votes = tensor(ends.voted[own]).long(), tensor(ends.votes[own])  # [Q, 3, V]
        rows = torch.cat([likely, voted[:, :, :_VOTED].flatten(1), tensor(own)[:, None]], 1)
        rows = torch.where((rows < 0) | (rows == len(places)), rows[:, :1], rows).sort(1)[0]
        shares = torch.einsum(
            "qkcv,qcv->qkc", (rows[:, :, None, None] == voted[:, None]).float(), votes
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
        self.pair = Head(_QUERY_WIDTH + features + 21, 64, 1)

    def forward(self, queries: Queries, ends: Ends, listed: Shortlist) -> Tensor:
        """[Q, K + 1] log probabilities."""
        ids, place, heading, trips, density, features = (
            tensor(column)[listed.rows] for column in ends[:6]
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
        whole = torch.cat([self.query(queries.states), listed.voters.log1p() / 2 - 1.5], 1)
        pairs = [whole[:, None].expand(-1, ids.shape[1], -1), features, *angles]
        pairs += [torch.stack(numbers, 2), (500 * listed.votes).log1p()]
        logits = prior + self.pair(torch.cat(pairs, 2).flatten(0, 1)).view(ids.shape)
        logits = logits.masked_fill(listed.is_repeat, -1e4)
        elsewhere = (1 - (prior.exp() * ~listed.is_repeat).sum(1, True)).clamp(min=0.05).log()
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

    def learn(self, fitting: Fitting) -> None:
        training = fitting.training
        self.fixes = fitting.pretrain(FixModel, _PRETRAINING_SHARE)
        network = self.fixes.network
        most = _MOST_TUNING_FIXES if fitting.is_pretrained else 8 * _MOST_TUNING_FIXES
        shares = latest(training.train, training.train.trips.fix_counts, most), fitting.validation()
        train, held = (FixSequences.whole(self.fixes.tokens(data)) for data in shares)
        fitting.train(
            "fixes",
            network,
            (len(train), lambda rows: network.loss(train, rows)),
            (len(held), lambda rows: network.loss(held, rows)),
            0.4 if fitting.is_pretrained else 0.8,
            is_tuning=True,
        )
        self.learn_ranking(fitting, list(zip(shares, (train.tokens, held.tokens), strict=True)))

    def _asked(self, data: Dataset, tokens: FixTokens, seed: int) -> tuple[Queries, Ints]:
        """Prefixes of these trips for both horizons, in order of trip, and each one's trip."""
        every = np.arange(len(data))
        trip = np.sort(np.concatenate([every, every[::3]]))
        last, is_any = tokens.offsets[trip + 1] - 1, np.diff(trip, prepend=-1) == 0
        anywhere = np.random.default_rng(seed).integers(tokens.offsets[trip], last)
        prefixes = FixSequences.up_to(tokens, trip, np.where(is_any, anywhere, last - HIDDEN_FIXES))
        return self._queries(data, prefixes, is_any), trip

    def learn_ranking(self, fitting: Fitting, shares: list[tuple[Dataset, FixTokens]]) -> None:
        """Train the heads on the frozen encoder, given some training and some validation trips."""
        train, seed, frame = (
            fitting.training.train,
            fitting.training.seed,
            self.fixes.vocabulary.frame,
        )
        assert frame is not None
        scale_m = float(self.fixes.network.scales_m[NEAR])
        # The ranker learns from trips that are not counted in the ends that it is shown.
        some = shares[0][0].trips
        ranked = np.random.default_rng(seed).permutation(len(some))[
            : min(len(train) // 3, _MOST_RANKED)
        ]
        others = np.flatnonzero(~np.isin(_names(train.trips), _names(some)[ranked]))
        tables = [Ends.of(data, frame, scale_m) for data in (train.take(others), train)]
        self.arrays |= flatten({"ends": tables[1]})
        self.head = seeded(self.new_head, seed)
        asked = [self._asked(*share, seed) for share in shares]
        places = (
            self._place_loss(queries, tokens.place[tokens.offsets[trip + 1] - 1])
            for (queries, trip), (_, tokens) in zip(asked, shares, strict=True)
        )
        fitting.train("head", self.head["mixture"], next(places), next(places), 0.2)
        rows = np.flatnonzero(np.isin(asked[0][1], ranked))
        asked[0] = asked[0][0].take(rows), asked[0][1][rows]
        rankings = (
            self._ranking_loss(queries, ends, TripEnds.of(data.matched).segment_id[trip])
            for (queries, trip), (data, _), ends in zip(asked, shares, tables, strict=True)
        )
        fitting.train("head", self.head["ranker"], next(rankings), next(rankings))

    def _place_loss(self, queries: Queries, end: Array) -> Loss:
        def nats(rows: Ints) -> Tensor:
            places = tensor(end[rows, None])
            return -gather(self.head["mixture"].log_density(queries.take(rows), places)).mean()

        return len(end), nats

    def _ranking_loss(self, queries: Queries, ends: Ends, segment_id: Ints) -> Loss:
        parts = [
            Shortlist.of(queries.take(rows), self.head["mixture"], ends)
            for rows in _runs(len(segment_id))
        ]
        listed = Shortlist._make(map(torch.cat, zip(*parts, strict=True)))
        is_right = (listed.rows == tensor(ends.rows(segment_id))[:, None]) & ~listed.is_repeat
        right = nn.functional.pad(2 * is_right, (0, 1), value=1).argmax(1)

        def nats(rows: Ints) -> Tensor:
            some = Shortlist._make(column[tensor(rows)] for column in listed)
            scores = self.head["ranker"](queries.take(rows), ends, some)
            return gather(
                nn.functional.nll_loss(scores, right[tensor(rows)], reduction="none")
            ).mean()

        return len(segment_id), nats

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
        segment = tokens.segment[last]
        return Queries(
            torch.cat([states, 2.0 * anywhere], 1),
            tensor(tokens.place[last]),
            tensor(tokens.heading[last]),
            scale_m * torch.where(anywhere, moves[:, ANY], network.near_end(moves)),
            scale_m,
            tensor(np.where(segment < 0, NO_LABEL, data.city.network.segment_id[segment])),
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
                listed = Shortlist.of(queries, self.head["mixture"], ends)
                scores = self.head["ranker"](queries, ends, listed)
                probability, best = scores[:, :-1].exp().topk(TOP_K)
                chosen = listed.rows.masked_fill(listed.is_repeat, len(ends.trips)).gather(1, best)
                found.append(torch.cat([queries.here + queries.move, chosen, probability], 1))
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
