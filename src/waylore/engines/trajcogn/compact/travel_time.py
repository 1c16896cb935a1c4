"""Travel time, by the encoder of routes tuned on every form of question."""

from dataclasses import replace

import numpy as np
import polars as pl
import torch
from torch import Tensor

from waylore._core.arrays import Floats, Ints
from waylore.city import City
from waylore.city.routes import Routes
from waylore.engines.common.journeys import JourneyEstimator, JourneyModel, LegModel
from waylore.engines.trajcogn.compact.drift import Drift
from waylore.engines.trajcogn.compact.estimator import CompactEstimator, Fitting, in_chunks, infer
from waylore.engines.trajcogn.compact.network import tensor
from waylore.engines.trajcogn.compact.pretraining import RouteModel, driven, latest
from waylore.engines.trajcogn.compact.routes import RouteSequences
from waylore.tasks import Dataset
from waylore.tasks.travel_time import TravelTimeQuestions, protocols

_PRETRAINING_SHARE = 0.5
_TUNING_SHARE = 0.85
"""Of the rest of the budget. Calibration takes the remainder."""
_MOST_ROWS = 12_000_000
_UNDER_WAY_SHARE = 0.3
_CALIBRATION_TRIPS = 4_000


class CompactTravelTime(CompactEstimator[TravelTimeQuestions, Floats], LegModel, JourneyEstimator):
    """Between two stops it times the router's route, having learnt what drivers took instead."""

    def learn(self, fitting: Fitting) -> None:
        training, seed = fitting.training, fitting.training.seed
        self.routes = fitting.pretrain(RouteModel, _PRETRAINING_SHARE)
        self.routes.recount(training.train)
        train = self._examples(
            latest(training.train, training.train.matched.routes.counts, _MOST_ROWS), seed, True
        )
        held, network = self._examples(fitting.validation(), seed, False), self.routes.network
        fitting.train(
            "routes",
            network,
            (len(train), lambda rows: network.loss(train, rows, 0)),
            (len(held), lambda rows: network.errors(held, rows, 0)[0]),
            _TUNING_SHARE,
            is_tuning=True,
        )
        self.calibrate(fitting)

    def calibrate(self, fitting: Fitting) -> None:
        """Set the drift, and each form's range, on validation trips."""
        training, seed = fitting.training, fitting.training.seed
        some = fitting.validation(_CALIBRATION_TRIPS)
        questions, actual_s, _ = protocols.driven(some, seed)
        seconds, _, congestion = self._run(questions, questions.known, embeds=False).T
        self.facts["drift"] = Drift.fit(np.log(actual_s / seconds), congestion, questions.departure)
        self.arrays |= JourneyModel.fit(
            self, training.train, some, seed, correct_bias=False
        ).arrays()

    def _examples(self, data: Dataset, seed: int, is_training: bool) -> RouteSequences:
        space, most = self.routes.space, int(_UNDER_WAY_SHARE * len(data)) + 1
        parts = [driven(data, space, is_training)]
        for questions, actual_s, _ in (
            protocols.pairs(data, seed),
            protocols.under_way(data, seed, most),
        ):
            routes = self.route(questions)
            if len(rows := np.flatnonzero(routes.counts)):
                found = RouteSequences.of(
                    questions.take(rows), routes.take(rows), space, is_training
                )
                parts.append(replace(found, seconds=actual_s[rows]))
        return RouteSequences.join(parts)

    def route(self, questions: TravelTimeQuestions) -> Routes:
        router, keys = self.routes.space.traffic.times[0].router, np.zeros(len(questions), int)
        return questions.routed(lambda _: questions.city.derived(router), keys)

    def row_seconds(self, city: City, routes: Routes) -> Floats:
        return self.routes.space.traffic.times[0].seconds(city, routes)

    def time(self, questions: TravelTimeQuestions, routes: Routes) -> tuple[Floats, Floats]:
        seconds, spread, congestion = self._run(questions, routes, embeds=False).T.astype(float)
        return seconds * Drift(*self.facts["drift"]).factor(congestion), spread

    def embed(self, questions: TravelTimeQuestions) -> Floats:
        """The mean of the states along each route; NaN where there is none."""
        routes, found = (
            questions.routes,
            np.full((len(questions), self.routes.params.width), np.nan, np.float32),
        )
        rows = np.flatnonzero(routes.counts)
        found[rows] = self._run(questions.take(rows), routes.take(rows), embeds=True)
        return found

    def _run(self, questions: TravelTimeQuestions, routes: Routes, embeds: bool) -> Floats:
        network = self.routes.network

        def answer_chunk(chunk: Ints) -> Floats:
            examples = RouteSequences.of(
                questions.take(chunk), routes.take(chunk), self.routes.space
            )

            def answer(rows: Ints) -> Tensor:
                batch = examples.route_batch(rows)
                states = network.encoder(batch.tokens)
                if embeds:
                    return network.pooled(batch.tokens, states)
                seconds, spread, _ = network.times(examples, batch, states)
                return torch.stack([seconds, spread, tensor(examples.congestion(batch))], 1)

            return infer(examples, answer)

        return in_chunks(routes.counts, self.routes.params.width if embeds else 3, answer_chunk)

    def journey_parts(self) -> tuple[JourneyModel, LegModel]:
        return JourneyModel.from_arrays(self.arrays, None), self

    def predict(self, questions: TravelTimeQuestions) -> pl.DataFrame:
        return self.journey_parts()[0].predict(self, questions)
