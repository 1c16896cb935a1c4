"""Recovery: the fleet's likeliest route, and a network that divides each gap's time along it.

The network reads the encoder's states and times along the gap, and how likely the encoder finds the
route. It learns from the distance to hidden fixes.
"""

from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
import polars as pl
import torch
from torch import Tensor, nn

from waylore._core import ragged
from waylore._core.arrays import Floats, Ints
from waylore.engines.common.fleet_routes import (
    MOST_TRIPS,
    FleetRoutes,
    is_corrected,
    place,
    route_batches,
)
from waylore.engines.common.preferences import random_thinning
from waylore.engines.trajcogn.compact.estimator import CompactEstimator, Fitting, in_chunks
from waylore.engines.trajcogn.compact.gap_pieces import (
    GAP_FEATURES,
    PIECE_FEATURES,
    PIECES,
    GapPieces,
    HiddenGains,
    edges_mm,
)
from waylore.engines.trajcogn.compact.network import Head, tensor
from waylore.engines.trajcogn.compact.pretraining import Loss, RouteModel, driven, seeded
from waylore.engines.trajcogn.distributed import gather
from waylore.engines.trajcogn.hardware import capped_threads
from waylore.errors import ModelError
from waylore.matching import MatchedTrips
from waylore.tasks import Dataset
from waylore.tasks.gaps import RoutedGaps
from waylore.tasks.recovery import (
    HiddenFixes,
    RecoveryQuestions,
    hidden_instants,
    random_rows,
    thinned,
)

_PRETRAINING_SHARE = 0.4
_FOLDS = 4
_MOST_ROWS = 2_000_000
"""Of the routes that the network learns on, in whole folds. It holds a state for each."""
_WIDTH = 32
_SOFTNESS = 0.04
"""The loss spreads the moment at which a piece is passed over about this share of the gap."""
_BATCH_ROWS, _BATCH_GAPS = 8_192, 512


class Pacer(nn.Module):
    """Corrections to the pieces' times. As in an MLP-Mixer, layers across the pieces of a gap
    alternate with layers across each piece's features."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.state = nn.Linear(width, _WIDTH, bias=False)
        nn.init.zeros_(self.state.weight)
        self.piece, self.gap = nn.Linear(PIECE_FEATURES, _WIDTH), nn.Linear(GAP_FEATURES, _WIDTH)
        self.position = nn.Parameter(torch.zeros(PIECES, _WIDTH))
        self.across = nn.Parameter(torch.zeros(2, PIECES, PIECES))
        self.within = nn.Linear(_WIDTH, _WIDTH)
        self.out = Head(_WIDTH, _WIDTH, 1)

    def forward(self, pieces: GapPieces, states: Floats) -> Tensor:
        """[G, P] shares of each gap's time, from the encoder's states at all rows."""
        rows, which = np.unique(pieces.row, return_inverse=True)
        road = self.state(tensor(states[rows]) / 8).index_select(0, tensor(which.ravel()))
        hidden = self.piece(tensor(pieces.features)) + road.view(-1, PIECES, _WIDTH)
        hidden = hidden + self.gap(tensor(pieces.context))[:, None] + self.position
        active = nn.functional.silu(hidden)
        hidden = hidden + self.within(active + self.across[0] @ active)
        hidden = hidden + self.across[1] @ nn.functional.silu(hidden)
        change: Tensor = self.out(hidden.flatten(0, 1)).view(-1, PIECES)
        return (tensor(pieces.log_s) + change).softmax(1)


class _GapExamples(NamedTuple):
    """Gaps of thinned trips, and the encoder's states at the rows of their routes."""

    pieces: GapPieces
    hidden: HiddenGains
    states: Floats

    @classmethod
    def join(cls, parts: list[Self]) -> Self:
        first = ragged.offsets_from(np.array([len(part.states) for part in parts]))
        pieces = (
            part.pieces._replace(row=part.pieces.row + rows)
            for part, rows in zip(parts, first, strict=False)
        )
        hidden = (part.hidden for part in parts)
        return cls(
            GapPieces._make(map(np.concatenate, zip(*pieces, strict=True))),
            HiddenGains._make(map(np.concatenate, zip(*hidden, strict=True))),
            np.concatenate([part.states for part in parts]),
        )


class CompactRecovery(CompactEstimator[RecoveryQuestions, HiddenFixes]):
    """A gap's positions lie along one route and never go back, whichever times are asked."""

    fleet: FleetRoutes

    def new_head(self) -> nn.Module:
        return Pacer(self.routes.params.width) if hasattr(self, "routes") else nn.Module()

    def learn(self, fitting: Fitting) -> None:
        train, random = fitting.training.train, np.random.default_rng(fitting.training.seed)
        data = train.take(random_rows(np.arange(len(train)), MOST_TRIPS, random))
        self.fleet = FleetRoutes.learn(data, random)
        self.arrays |= self.fleet.arrays()
        if train.matched.whole.sum() <= len(train) / 10:
            return  # too few whole routes for an encoder, so the paces answer alone
        self.routes = fitting.pretrain(RouteModel, _PRETRAINING_SHARE)
        # The network must learn how good the paces are on trips that the paces have not seen.
        fold, parts = random.permutation(len(data)) % _FOLDS, []
        for number in np.unique(fold):
            fleet = self.fleet.paced_by(data.matched.take(np.flatnonzero(fold != number)))
            parts += self._examples(data.take(np.flatnonzero(fold == number)), fleet, random, True)
            if sum(len(part.states) for part in parts) > _MOST_ROWS:
                break
        held = self._examples(fitting.validation(), self.fleet, random, False)
        self.head = seeded(self.new_head, fitting.training.seed)
        if parts and held:
            fitting.train("gaps", self.head, self._loss(parts), self._loss(held))

    def _examples(
        self, data: Dataset, fleet: FleetRoutes, random: np.random.Generator, is_training: bool
    ) -> list[_GapExamples]:
        every, found = random_thinning(data.trips, random), []
        matched = fleet.match(data.with_trips(thinned(data.trips, every)))
        for rows in route_batches(matched):
            trips, kept = data.trips.take(rows), every[ragged.take(data.trips.offsets, rows)[1]]
            routed = RoutedGaps(matched.take(rows))
            gap, elapsed = routed.gaps.find(hidden_instants(trips, kept))
            if (used := is_corrected(routed, gap)).any():
                fixes = np.flatnonzero(~kept)[used]
                places = trips.lon[fixes], trips.lat[fixes]
                hidden = HiddenGains.of(routed, gap[used], elapsed[used], *places)
                states, *read = self._read(routed.matched, is_training)
                pieces = GapPieces.of(routed, fleet.clocks(routed), np.unique(gap[used]), *read)
                found.append(_GapExamples(pieces, hidden, states.astype(np.float16)))
        return found

    def _loss(self, parts: list[_GapExamples]) -> Loss:
        """The distance to a hidden fix is that from the gap's start, less the gains of the pieces
        that are passed by its time. So this is the error itself, less a constant."""
        pieces, hidden, states = _GapExamples.join(parts)

        def error(rows: Ints) -> Tensor:
            share = self.head(GapPieces._make(column[rows] for column in pieces), states)
            lead = tensor(hidden.elapsed[rows, :, None]) - (share.cumsum(1) - share / 2)[:, None]
            gain_m = (torch.sigmoid(lead / _SOFTNESS) * tensor(hidden.gain_m[rows])).sum((1, 2))
            return -gather(gain_m).mean() / 100

        return len(hidden.elapsed), error

    @torch.no_grad()
    def _read(self, matched: MatchedTrips, is_training: bool = False) -> list[Floats]:
        """For each row of the routes: the encoder's state, its time, and its exit's surprisal."""
        routed = Dataset(matched.take(np.flatnonzero(matched.routes.counts)))
        examples, network = driven(routed, self.routes.space, is_training), self.routes.network
        found = []
        for span in ragged.batches(examples.routes.offsets, _BATCH_ROWS):
            batch = examples.route_batch(np.arange(*span))
            states = network.encoder(batch.tokens)
            seconds = network.times(examples, batch, states)[2].exp()
            nats = network.surprisal(examples, batch, states, batch.has_next)
            found.append((states, seconds, nats))
        return [torch.cat(column).cpu().numpy() for column in zip(*found, strict=True)]

    def match(self, data: Dataset) -> MatchedTrips:
        """The likeliest routes for this fleet."""
        return self.fleet.match(data)

    def embed(self, questions: RecoveryQuestions) -> Floats:
        """The mean of the states along each recovered route; NaN where there is none."""
        if not hasattr(self, "routes"):
            raise ModelError("This model has no encoder: too few of its trips were on the map.")
        matched, width = self.match(questions.shown), self.routes.params.width

        def answer(rows: Ints) -> Floats:
            some, found = matched.take(rows), np.full((len(rows), width), np.nan, np.float32)
            counts, starts = some.routes.counts, some.routes.offsets[:-1]
            if (routed := counts > 0).any():
                totals = np.add.reduceat(self._read(some)[0], starts[routed])
                found[routed] = totals / counts[routed, None]
            return found

        with capped_threads():
            return in_chunks(matched.routes.counts, width, answer)

    def predict(self, questions: RecoveryQuestions) -> pl.DataFrame:
        with capped_threads():
            return place(self.match(questions.shown), questions.instants, self._reached_mm)

    @torch.no_grad()
    def _reached_mm(self, routed: RoutedGaps, gap: Ints, elapsed: Floats) -> Ints:
        clocks = self.fleet.clocks(routed)
        found = routed.paced(gap, elapsed, clocks.edge_mm, clocks.cell_ms)
        chosen = np.flatnonzero(is_corrected(routed, gap) & (elapsed > 0))
        if not len(chosen) or not hasattr(self, "routes"):
            return found
        gaps, which = np.unique(gap[chosen], return_inverse=True)
        states, *read = self._read(routed.matched)
        pieces, shares = GapPieces.of(routed, clocks, gaps, *read), []
        for first in range(0, len(gaps), _BATCH_GAPS):
            some = GapPieces._make(column[first : first + _BATCH_GAPS] for column in pieces)
            shares.append(self.head(some, states).cpu().numpy())
        share = np.concatenate(shares).astype(float)[which]
        passed = ((elapsed[chosen, None] - share.cumsum(1)) / (share + 1e-12) + 1).clip(0, 1)
        edges = edges_mm(routed, gaps)[which]
        found[chosen] = edges[:, 0] + np.rint((passed * np.diff(edges)).sum(1)).astype(int)
        return found

    @classmethod
    def load(cls, folder: Path) -> Self:
        model = super().load(folder)
        model.fleet = FleetRoutes.from_arrays(model.arrays)
        return model
