"""Where a trip will end: the encoder's own place, and a ranking of the segments around it.

A mixture over places gives a shortlist of segments, and a small network ranks those.
"""

import math
from functools import cached_property
from typing import NamedTuple

import numpy as np
import polars as pl
import torch
from scipy.spatial import KDTree
from torch import Tensor, nn

from waylore._core.arrays import Array, Floats, Ints
from waylore.engines.common.state import KnownSegments, flatten, unflatten
from waylore.engines.trajcogn.classes import as_shortlist
from waylore.engines.trajcogn.compact.estimator import CompactEstimator, Fitting, in_chunks, infer
from waylore.engines.trajcogn.compact.fixes import ANY, NEAR, FixSequences, FixTokens
from waylore.engines.trajcogn.compact.inputs import Roads, as_features, to_plane, unit
from waylore.engines.trajcogn.compact.network import Head, tensor
from waylore.engines.trajcogn.compact.pretraining import FixModel, latest, seeded
from waylore.engines.trajcogn.distributed import gather
from waylore.tasks import Dataset
from waylore.tasks.destination import HIDDEN_FIXES, DestinationQuestions, TripEnds, as_predictions
from waylore.tasks.top_k import NO_LABEL, TOP_K

_PRETRAINING_SHARE = 0.7
_MOST_TUNING_FIXES = 700_000
_MOST_RANKED = 24_000
_COMPONENTS = 6
_SHORTLIST = 48
_MOST_ENDS = 30_000
_NEIGHBOURS = 16
_PRIOR_TRIPS = 0.3
_QUERY_WIDTH = 16


class Ends(NamedTuple):
    """The segments on which trips may end. The model keeps them, as a map may be cropped."""

    segment_id: Ints
    place: Floats  # [ends, 2]
    heading: Floats  # [ends, 2]
    trips: Floats
    """How many training trips ended there."""
    density: Floats
    """The log of the trips that ended on a square kilometre around it."""
    features: Floats

    @classmethod
    def of(cls, data: Dataset, model: FixModel) -> "Ends":
        matched, city, frame = data.matched, data.city, model.vocabulary.frame
        assert frame is not None
        network, last = city.network, matched.fix_segments[data.trips.offsets[1:] - 1]
        trips = np.bincount(last[last >= 0], minlength=len(city))
        passes = np.bincount(matched.routes.segment, minlength=len(city))
        chosen = np.lexsort((network.segment_id, -passes, -trips))[
            : np.clip((passes > 0).sum(), 1, _MOST_ENDS)
        ]
        chosen = chosen[np.argsort(network.segment_id[chosen])]
        place = (
            sum(
                to_plane(frame, network.lon[end[chosen]], network.lat[end[chosen]])
                for end in city.end_vertices
            )
            / 2
        )
        points, roads = as_features(np.asarray(place)), city.derived(Roads.of)
        apart_m, near = KDTree(points).query(
            points, list(range(1, min(_NEIGHBOURS, len(points)) + 1))
        )
        area_km2 = math.pi * (apart_m[:, -1] / 1_000 + 0.03) ** 2
        density = np.log((trips[chosen] + _PRIOR_TRIPS)[near].sum(axis=1) / area_km2)
        features = as_features(
            roads.features[chosen], np.log(passes[chosen] + 3) / 2 - 2, np.log(area_km2) / 2 + 1
        )
        heading = as_features(unit(roads.entering[chosen] + roads.leaving[chosen]))
        counts = trips[chosen].astype(np.float32)
        return cls(
            network.segment_id[chosen],
            points,
            heading,
            counts,
            density.astype(np.float32),
            features,
        )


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
        return (height[:, None] - 2 * (squares / 2).log1p()).logsumexp(2)

    def shortlist(self, queries: Queries, places: Tensor, share: Tensor) -> Tensor:
        """[Q, K]: the places with the highest density times `share`."""
        weight, centres, scale_m = self(queries)
        found, (east, north) = [], places.T.contiguous()
        for rows in torch.arange(len(weight)).split(4):  # few, so that they stay in the CPU's cache
            x, y = centres[rows, :, :, None].unbind(2)
            variance = 2 * scale_m[rows, :, None] ** 2
            falls = (east - x).square_().add_((north - y).square_()).add_(variance).pow_(-2)
            density = (weight[rows, None].exp() * variance.mT @ falls)[:, 0]
            found.append((density * share).topk(min(_SHORTLIST, len(share)))[1])
        return torch.cat(found)


class Ranker(nn.Module):
    """Scores of a shortlist, and of its not holding the last segment."""

    def __init__(self, width: int, features: int) -> None:
        super().__init__()
        self.query = nn.Linear(width + 1, _QUERY_WIDTH)
        self.pair = Head(_QUERY_WIDTH + features + 13, 48, 1)

    def forward(
        self, queries: Queries, ends: Ends, listed: Tensor, log_density: Tensor, own: Tensor
    ) -> Tensor:
        """[Q, K + 1] log probabilities. A training trip's `own` end is not counted for it."""
        ids, place, heading, trips, density, features = (tensor(column)[listed] for column in ends)
        log_trips = ((trips - 1.0 * (listed == own[:, None])).clamp(min=0) + _PRIOR_TRIPS).log()
        prior = log_density + log_trips - density
        move = torch.view_as_complex(place - queries.here[:, None])
        facing, metres = torch.view_as_complex(heading), move.abs()
        course, turned = (
            move / (metres + 30),
            torch.view_as_complex(queries.heading.contiguous()).conj()[:, None],
        )
        angles = [
            torch.view_as_real(one)
            for one in (course * turned, facing * turned, facing * course.conj())
        ]
        numbers = [
            prior / 2 + 2,
            log_trips / 2,
            log_density / 2,
            density / 2 - 2,
            (metres / 20).log1p() - 3,
        ]
        numbers += [metres / queries.scale_m - 1, 2.0 * (ids == queries.segment_id[:, None])]
        query = self.query(queries.states)[:, None].expand(-1, listed.shape[1], -1)
        pairs = torch.cat([query, features, *angles, torch.stack(numbers, 2)], 2)
        logits = prior + self.pair(pairs.flatten(0, 1)).view(listed.shape)
        elsewhere = (1 - prior.exp().sum(1, True)).clamp(min=0.05).log()
        return torch.cat([logits, elsewhere], 1).log_softmax(1)


class CompactDestination(CompactEstimator[DestinationQuestions, TripEnds]):
    """One causal pass over a training trip asks both horizons at every fix."""

    def new_head(self) -> nn.Module:
        width = self.fixes.params.width
        ranker = Ranker(width, self._ends.features.shape[1])
        return nn.ModuleDict({"mixture": Mixture(width), "ranker": ranker})

    @cached_property
    def _ends(self) -> Ends:
        return unflatten(self.arrays, "ends", Ends)

    def learn(self, fitting: Fitting) -> None:
        training, seed = fitting.training, fitting.training.seed
        self.fixes = fitting.pretrain(FixModel, _PRETRAINING_SHARE)
        self.arrays |= flatten({"ends": Ends.of(training.train, self.fixes)})
        self.head, network = seeded(self.new_head, seed), self.fixes.network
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
        self._learn_ranking(
            fitting,
            [
                self._asked(*pair, seed)
                for pair in zip(shares, (train.tokens, held.tokens), strict=True)
            ],
        )

    def _asked(self, data: Dataset, tokens: FixTokens, seed: int) -> tuple[Queries, Tensor, Tensor]:
        """Prefixes of these trips for both horizons, their ends' places, and those ends' rows."""
        random, trips = np.random.default_rng(seed), np.arange(len(data))
        trip = np.concatenate([trips, trips[::3]])
        last, is_any = tokens.offsets[trip + 1] - 1, np.arange(len(trip)) >= len(trips)
        cut = np.where(is_any, random.integers(tokens.offsets[trip], last), last - HIDDEN_FIXES)
        queries = self._queries(data, FixSequences.up_to(tokens, trip, cut), is_any)
        rows = np.append(
            KnownSegments(self._ends.segment_id).rows(data.city), len(self._ends.trips)
        )
        return queries, tensor(tokens.place[last]), tensor(rows[data.matched.fix_segments[last]])

    def _learn_ranking(
        self, fitting: Fitting, shares: list[tuple[Queries, Tensor, Tensor]]
    ) -> None:
        mixture, ranker = self.head["mixture"], self.head["ranker"]

        def mixture_nats(queries: Queries, end: Tensor, rows: Ints) -> Tensor:
            return -gather(mixture.log_density(queries.take(rows), end[tensor(rows), None])).mean()

        train, held = (
            (len(end), lambda rows, q=queries, e=end: mixture_nats(q, e, rows))
            for queries, end, _ in shares
        )
        fitting.train("head", mixture, train, held, 0.3)

        def ranking(queries: Queries, label: Tensor, is_training: bool) -> tuple[int, object]:
            some = np.arange(0, len(label), len(label) // _MOST_RANKED + 1)
            queries, label = queries.take(some), label[tensor(some)]
            listed, log_density = self._shortlist(queries)
            right = torch.cat([listed == label[:, None], listed.new_ones(len(label), 1)], 1).argmax(
                1
            )
            own = label if is_training else torch.full_like(label, -1)

            def nats(rows: Ints) -> Tensor:
                at = tensor(rows)
                scores = ranker(
                    queries.take(rows), self._ends, listed[at], log_density[at], own[at]
                )
                return gather(nn.functional.nll_loss(scores, right[at], reduction="none")).mean()

            return len(label), nats

        (asked, _, label), (held_asked, _, held_label) = shares
        fitting.train(
            "head", ranker, ranking(asked, label, True), ranking(held_asked, held_label, False)
        )

    @torch.no_grad()
    def _shortlist(self, queries: Queries) -> tuple[Tensor, Tensor]:
        ends, mixture = self._ends, self.head["mixture"]
        places, share = (
            tensor(ends.place),
            tensor((ends.trips + _PRIOR_TRIPS) / np.exp(ends.density)),
        )
        listed, ids = mixture.shortlist(queries, places, share), tensor(ends.segment_id)
        own = torch.searchsorted(ids, queries.segment_id).clamp(max=len(ids) - 1)
        is_missing = (ids[own] == queries.segment_id) & (listed != own[:, None]).all(1)
        listed[:, -1] = torch.where(is_missing, own, listed[:, -1])  # the trip may end where it is
        return listed, mixture.log_density(queries, places[listed])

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
            every, found = self.queries(questions, chunk), []
            for rows in np.array_split(np.arange(len(chunk)), len(chunk) // 256 + 1):
                queries = every.take(rows)
                listed, log_density = self._shortlist(queries)
                scores = self.head["ranker"](
                    queries, self._ends, listed, log_density, -1 + 0 * listed[:, 0]
                )
                probability, best = nn.functional.pad(scores[:, :-1].exp(), (0, TOP_K)).topk(TOP_K)
                chosen = nn.functional.pad(listed, (0, TOP_K), value=len(self._ends.trips)).gather(
                    1, best
                )
                found.append(torch.cat([queries.here + queries.move, chosen, probability], 1))
            return torch.cat(found).cpu().numpy()

        found = in_chunks(questions.prefixes.trips.fix_counts, 2 + 2 * TOP_K, answer).astype(float)
        frame = self.fixes.vocabulary.frame
        assert frame is not None
        lon, lat = frame.to_degrees(found[:, 0], found[:, 1])
        return as_predictions(lon, lat, as_shortlist(found[:, 2:], self._ends.segment_id))
