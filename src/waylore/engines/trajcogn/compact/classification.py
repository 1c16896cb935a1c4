"""Driver and mode: a head on the mean of the encoder's states and on features of the whole trip."""

from abc import abstractmethod
from typing import NamedTuple, TypeVar

import numpy as np
import polars as pl
import torch
from torch import Tensor, nn

from waylore._core.arrays import Floats, Ints
from waylore.engines.common.state import KnownSegments
from waylore.engines.trajcogn.classes import (
    INTERVALS_S,
    NamedClasses,
    as_shortlist,
    driver_features,
    fleet_arrays,
    leg_features,
    thinned,
    top_classes,
)
from waylore.engines.trajcogn.compact.estimator import CompactEstimator, Fitting, in_chunks, infer
from waylore.engines.trajcogn.compact.fixes import FixSequences, FixTokens
from waylore.engines.trajcogn.compact.network import Head, tensor, uniform
from waylore.engines.trajcogn.compact.pretraining import FixModel, latest, seeded
from waylore.engines.trajcogn.distributed import gather
from waylore.engines.trajcogn.layers import Standardiser
from waylore.matching import MatchedTrips
from waylore.tasks import Dataset
from waylore.tasks.driver import as_predictions, distinct_drivers, encode_drivers
from waylore.tasks.mode import ModeQuestions
from waylore.tasks.top_k import NO_LABEL, TOP_K, TopK
from waylore.tasks.tracks import anonymous_matches

Q = TypeVar("Q")

_PRETRAINING_SHARE = 0.25
_MOST_FIXES = 3_000_000
_DROPOUT = 0.35


class Described(NamedTuple):
    """Trips as runs of fixes, and the features of each whole trip."""

    runs: FixSequences
    features: Floats


class Classifier(nn.Module):
    """An MLP, plus a linear map of the features."""

    def __init__(self, width: int, features: int, classes: int) -> None:
        super().__init__()
        self.standard = Standardiser(features)
        self.mlp = Head(width + features, 2 * width, classes)
        self.direct = nn.Parameter(torch.zeros(features, classes))

    def forward(self, pooled: Tensor, features: Tensor, rows: Ints) -> Tensor:
        inputs = torch.cat([pooled, self.standard(features) / 2], 1)
        if self.training:
            kept = uniform(rows[:, None], np.arange(inputs.shape[1])) >= _DROPOUT
            inputs = inputs * tensor(kept) / (1 - _DROPOUT)
        logits: Tensor = self.mlp(inputs) + inputs[:, pooled.shape[1] :] @ self.direct / 2
        return logits


class _CompactClassifier(NamedClasses[Q], CompactEstimator[Q, pl.Series]):
    """A trip of several runs gets the mean of their logits, weighted by their fixes."""

    @abstractmethod
    def describe(self, questions: Q, rows: Ints) -> Described: ...

    @abstractmethod
    def fix_counts(self, questions: Q) -> Ints: ...

    def new_head(self) -> nn.Module:
        return Classifier(self.fixes.params.width, self.facts["features"], self.facts["classes"])

    def _logits(self, trips: Described, rows: Ints) -> Tensor:
        features = tensor(trips.features[trips.runs.trip[rows]])
        return self.head(self.fixes.network.pooled(trips.runs, rows), features, rows)  # type: ignore[no-any-return]

    def _train(self, fitting: Fitting, shares: list[tuple[Described, pl.Series]]) -> None:
        self.classes = distinct_drivers(shares[0][1])
        self.facts |= {"features": shares[0][0].features.shape[1], "classes": len(self.classes)}
        labels = [encode_drivers(answers, self.classes) for _, answers in shares]
        self.head = seeded(self.new_head, fitting.training.seed).cpu()
        self.head.standard.fit(torch.from_numpy(shares[0][0].features))
        self.head.mlp.second.bias.data.copy_(torch.from_numpy(np.log(np.bincount(labels[0]))))
        self.head.to(self.fixes.network.scales_m.device)

        def nats(share: int, rows: Ints) -> Tensor:
            trips = shares[share][0]
            label = tensor(labels[share][trips.runs.trip[rows]])
            logits = self._logits(trips, rows)
            return gather(
                nn.functional.cross_entropy(logits, label, ignore_index=NO_LABEL, reduction="none")
            ).mean()

        train, held = ((len(shares[n][0].runs), lambda rows, n=n: nats(n, rows)) for n in (0, 1))
        fitting.train(
            "classes", nn.ModuleList([self.fixes.network.encoder, self.head]), train, held
        )

    def embed(self, questions: Q) -> Floats:
        """The mean of the states at all fixes."""

        def answer(rows: Ints) -> Floats:
            return self.mean_states(self.describe(questions, rows).runs)

        return in_chunks(self.fix_counts(questions), self.fixes.params.width, answer)

    def _shortlist(self, questions: Q) -> TopK:
        def answer(rows: Ints) -> Floats:
            trips = self.describe(questions, rows)
            logits = trips.runs.trip_means(
                infer(trips.runs, lambda some: self._logits(trips, some))
            )
            return top_classes(torch.from_numpy(logits)).numpy()

        found = in_chunks(self.fix_counts(questions), 2 * TOP_K, answer)
        return as_shortlist(found, np.arange(len(self.classes)))


class CompactDriver(_CompactClassifier[MatchedTrips]):
    """The encoder is shown no driver here, as for some trips in pretraining."""

    def learn(self, fitting: Fitting) -> None:
        self.fixes, train = fitting.pretrain(FixModel, _PRETRAINING_SHARE), fitting.training.train
        known = KnownSegments.among(train.city, train.matched.routes.segment, 2)
        self.arrays |= fleet_arrays(train.matched, known) | {"known": known.ids}
        shares = latest(train, train.trips.fix_counts, _MOST_FIXES), fitting.validation()
        described = [
            self.describe(anonymous_matches(one.matched), np.arange(len(one))) for one in shares
        ]
        self._train(
            fitting,
            [
                (trips, one.trips.table["driver"])
                for trips, one in zip(described, shares, strict=True)
            ],
        )

    def fix_counts(self, questions: MatchedTrips) -> Ints:
        return questions.trips.fix_counts

    def describe(self, questions: MatchedTrips, rows: Ints) -> Described:
        matched = questions.take(rows)
        features = driver_features(matched, KnownSegments(self.arrays["known"]), self.arrays)
        return Described(FixSequences.whole(self.fixes.tokens(Dataset(matched))), features)

    def predict(self, questions: MatchedTrips) -> pl.DataFrame:
        return as_predictions(self.classes, self._shortlist(questions))


class CompactMode(_CompactClassifier[ModeQuestions]):
    """It gets no places, compass directions or clock, and so works anywhere."""

    local = False

    def learn(self, fitting: Fitting) -> None:
        train, held = fitting.training.train_set, fitting.training.validation_set
        legs, city = train.questions.legs, train.questions.map
        # Not the common trips: the split is by user, and those may be the held-out users'.
        self.fixes = fitting.pretrain(
            FixModel, _PRETRAINING_SHARE / 2, Dataset(thinned(legs, INTERVALS_S[0]), city)
        )
        # The map is optional in this task, so legs that have one are also learnt without it.
        copies = [
            Dataset(thinned(legs, interval_s), one)
            for one in dict.fromkeys([city, None])
            for interval_s in INTERVALS_S
        ]
        tokens = FixTokens.join([self.fixes.tokens(data) for data in copies])
        features = np.concatenate([leg_features(data.trips) for data in copies])
        learnt = (
            Described(FixSequences.whole(tokens), features),
            pl.concat([train.answers] * len(copies)),
        )
        self._train(
            fitting,
            [learnt, (self.describe(held.questions, np.arange(len(held.answers))), held.answers)],
        )

    def fix_counts(self, questions: ModeQuestions) -> Ints:
        return questions.legs.fix_counts

    def describe(self, questions: ModeQuestions, rows: Ints) -> Described:
        data = Dataset(thinned(questions.legs.take(rows), INTERVALS_S[0]), questions.map)
        return Described(FixSequences.whole(self.fixes.tokens(data)), leg_features(data.trips))

    def predict(self, questions: ModeQuestions) -> pl.DataFrame:
        return self.as_modes(self._shortlist(questions))
