"""Anomalies, by the surprisal of a trip's fixes and of the exits that its route takes."""

import numpy as np
import polars as pl
import torch
from torch import Tensor, nn

from waylore._core import ragged
from waylore._core.arrays import Bools, Floats, Ints
from waylore.engines.trajcogn.compact.estimator import CompactEstimator, Fitting, in_chunks
from waylore.engines.trajcogn.compact.fixes import FixSequences
from waylore.engines.trajcogn.compact.inputs import as_features, compressed
from waylore.engines.trajcogn.compact.network import Head, sums, tensor
from waylore.engines.trajcogn.compact.pretraining import (
    FixModel,
    RouteModel,
    driven,
    latest,
    seeded,
)
from waylore.engines.trajcogn.distributed import gather
from waylore.engines.trajcogn.hardware import capped_threads
from waylore.matching import MatchedTrips
from waylore.tasks import Dataset
from waylore.tasks.anomaly import FLAGGED_SHARE

_PRETRAINING_SHARE = 0.35
"""For each encoder."""
_MOST_FIXES = 500_000
_REASONS = ("GPS fault: jump", "GPS fault: off the road", "detour")
_FREEDOM = 4.0
"""The degrees of freedom of Student's t, whose heavy tails limit the effect of one bad fix."""
_MIN_SCALE = 0.1
_UNMATCHED_OFF_ROAD_M = 200.0
_WINDOW_FIXES, _WINDOW_ROWS = 4, 24
_USUAL_NATS = 0.5
"""An exit counts for what it exceeds this by, so that a long route is no odder than a short one."""
_BATCH_TOKENS = 8_192


class CompactAnomaly(CompactEstimator[Dataset, Bools]):
    """Trained without labels. A score of 1 or more is anomalous."""

    def new_head(self) -> nn.Module:
        """From the state at a fix and the time to the next: that next fix's distribution."""
        return Head(self.fixes.params.width + 1, self.fixes.params.width, 6)

    def learn(self, fitting: Fitting) -> None:
        train = fitting.training.train
        self.fixes = fitting.pretrain(FixModel, _PRETRAINING_SHARE)
        if train.matched.whole.sum() > len(train) / 10:
            self.routes = fitting.pretrain(RouteModel, _PRETRAINING_SHARE)
        self.head = seeded(self.new_head, fitting.training.seed)
        shares = latest(train, train.trips.fix_counts, _MOST_FIXES), fitting.validation(1_000)
        runs = [FixSequences.whole(self.fixes.tokens(data)) for data in shares]

        def nats(examples: FixSequences, rows: Ints) -> Tensor:
            excess, _, log_scale = self._next_fixes(examples, rows)
            return gather(sums((excess + log_scale).sum(1), examples.counts[rows])).mean() / 20

        learnt, held = ((len(one), lambda rows, one=one: nats(one, rows)) for one in runs)
        fitting.train("head", self.head, learnt, held, 0.7)
        found = self._worst(fitting.validation(10_000))[:, :, 0]
        levels = np.quantile(found, 1 - FLAGGED_SHARE, axis=0).clip(min=1)
        self.arrays["odd_nats"] = levels * np.quantile(
            (found / levels).max(axis=1), 1 - FLAGGED_SHARE
        ).clip(min=1)

    def _next_fixes(self, runs: FixSequences, rows: Ints) -> tuple[Tensor, Tensor, Tensor]:
        """[N, 3] each, of the move to the next fix and of its distance from the road: nats beyond
        those of the mode, the z-score, and the log scale. Zero at a trip's last fix."""
        tokens, fixes, last = runs.tokens, runs.fixes(rows), runs.last_fixes(rows)
        after, known = np.minimum(fixes + 1, last), tensor(fixes < last)[:, None]
        with torch.no_grad():
            states = self.fixes.network.encoder(runs.batch(rows))
        off_road_m = np.nan_to_num(tokens.off_road_m[after], nan=_UNMATCHED_OFF_ROAD_M)
        move = compressed(tokens.step[after], 100) * tokens.heading[fixes].conj()
        actual = tensor(as_features(2 * move, np.log1p(off_road_m / 10)))
        location, width = self.head(
            states, tensor(as_features(np.log1p(tokens.step_s[after] / 3) - 2))
        ).chunk(2, 1)
        scale = _MIN_SCALE + width.clamp(max=4).exp() / 2
        z = (actual - location) / scale * known
        return (_FREEDOM + 1) / 2 * (z.square() / _FREEDOM).log1p(), z, scale.log() * known

    def _fix_nats(self, data: Dataset) -> Floats:
        """[fixes, 2]: of each fix's move, and of its being further from the road than expected."""
        runs, found = FixSequences.whole(self.fixes.tokens(data)), []
        for span in ragged.batches(ragged.offsets_from(runs.counts), _BATCH_TOKENS):
            nats, z, _ = self._next_fixes(runs, np.arange(*span))
            found.append(
                torch.stack([nats[:, :2].sum(1), nats[:, 2] * (z[:, 2] > 0)], 1).cpu().numpy()
            )
        return np.roll(np.concatenate(found), 1, axis=0)

    def _exit_nats(self, data: Dataset) -> Floats:
        """For each row of the routes: of the exit taken at its end, given the destination."""
        routed = np.flatnonzero(data.matched.routes.counts)
        if not hasattr(self, "routes") or not len(routed):
            return np.zeros(len(data.matched.routes.segment), np.float32)
        examples, network, found = (
            driven(data.take(routed), self.routes.space, False),
            self.routes.network,
            [],
        )
        for span in ragged.batches(examples.routes.offsets, _BATCH_TOKENS):
            batch = examples.route_batch(np.arange(*span))
            found.append(
                network.surprisal(examples, batch, network.encoder(batch.tokens), batch.has_next)
                .cpu()
                .numpy()
            )
        return np.concatenate(found)

    @torch.no_grad()
    def _worst(self, data: Dataset) -> Floats:
        """[trips, reasons, 3]: the nats of the worst stretch, and its first and last fix."""

        def answer(rows: Ints) -> Floats:
            some = Dataset(data.matched.take(rows), jobs=data.jobs)
            offsets, routes = some.trips.offsets, some.matched.routes
            found = [_worst_window(nats, offsets, _WINDOW_FIXES) for nats in self._fix_nats(some).T]
            excess = np.maximum(self._exit_nats(some) - _USUAL_NATS, 0)
            nats, first, last = _worst_window(excess, routes.offsets, _WINDOW_ROWS)
            before, upto = (_fixes_up_to(some.matched, row) for row in (first, last))
            found.append((nats, (before - 1).clip(min=0), upto.clip(max=np.diff(offsets) - 1)))
            return np.column_stack([column for one in found for column in one])

        with capped_threads():
            return in_chunks(data.trips.fix_counts, 3 * len(_REASONS), answer).reshape(
                -1, len(_REASONS), 3
            )

    def embed(self, questions: Dataset) -> Floats:
        """The mean of the states at all fixes."""

        def answer(rows: Ints) -> Floats:
            return self.mean_states(FixSequences.whole(self.fixes.tokens(questions.take(rows))))

        return in_chunks(questions.trips.fix_counts, self.fixes.params.width, answer)

    def predict(self, questions: Dataset) -> pl.DataFrame:
        found = self._worst(questions)
        scores = found[:, :, 0] / self.arrays["odd_nats"]
        worst = scores.argmax(axis=1)
        first, last = found[np.arange(len(found)), worst, 1:].astype(np.int64).T
        table = pl.DataFrame({"score": scores.max(axis=1), "first_fix": first, "last_fix": last})
        anomalous = pl.col("score") >= 1
        return table.select(
            "score",
            pl.when(anomalous)
            .then(pl.Series(_REASONS).gather(worst))
            .otherwise(pl.lit("ordinary"))
            .alias("reason"),
            pl.when(anomalous).then(pl.col("first_fix", "last_fix")),
            detour_score=scores[:, 2],
            fault_score=scores[:, :2].max(axis=1),
        )


def _fixes_up_to(matched: MatchedTrips, row: Ints) -> Ints:
    """How many of each trip's fixes were taken before it left this row of its route."""
    trips = matched.trips
    fixes = pl.DataFrame({"trip": ragged.owners(trips.offsets), "row": matched.fixes.row})
    reached = fixes.select(pl.col("row").cum_max().over("trip")).to_series().to_numpy()
    return ragged.sums(reached <= np.repeat(row, trips.fix_counts), trips.offsets).astype(np.int64)


def _worst_window(values: Floats, offsets: Ints, width: int) -> tuple[Floats, Ints, Ints]:
    """For each trip: the greatest sum of so many values in a row, and the first and last."""
    owner, position = ragged.owners(offsets), np.arange(len(values))
    # Whole thousandths add up exactly, whichever trips come before.
    before, end = (
        np.append(0, np.cumsum(np.rint(1_000 * values.astype(float)))),
        np.minimum(position + width, offsets[owner + 1]),
    )
    totals, filled = (before[end] - before[position]) / 1_000, np.flatnonzero(np.diff(offsets))
    best = np.lexsort((-totals, owner))[offsets[filled]]
    found = (
        np.zeros(len(offsets) - 1),
        np.zeros(len(offsets) - 1, np.int64),
        np.zeros(len(offsets) - 1, np.int64),
    )
    for column, part in zip(
        found, (totals[best], best - offsets[filled], end[best] - 1 - offsets[filled]), strict=True
    ):
        column[filled] = part
    return found
