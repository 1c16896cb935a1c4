"""Destination: gradient-boosted trees, weighted nearest neighbours and a conditional logit.

Trees estimate where a prefix ends. Training prefixes with a similar place, estimate and hour then
vote with their real ends, as do the trips that passed along the same segment. The predicted place
is the geometric median of the votes, and the logit ranks the segments.
"""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple, Self, TypeVar

import numpy as np
import polars as pl

from waylore._core import boosting
from waylore._core.arrays import Array, Floats, Ints
from waylore._core.geometry import LocalProjection
from waylore._core.memory import release_freed_memory
from waylore.engines.base import Config, Estimator
from waylore.engines.classic.batches import in_batches
from waylore.engines.classic.destination import features, voting
from waylore.engines.classic.destination.features import CandidateSegments, Prefixes, Transitions
from waylore.engines.classic.logit import ChoiceSets, fit_logit
from waylore.engines.common.spatial import BlockIndex, block_order, to_blocks
from waylore.engines.common.state import KnownSegments, flatten, load_state, save_state, unflatten
from waylore.tasks import TrainingData
from waylore.tasks.destination import (
    HORIZONS,
    DestinationQuestions,
    Horizon,
    TripEnds,
    any_stage_protocol,
    as_predictions,
)
from waylore.tasks.top_k import NO_LABEL, TopK

_Result = TypeVar("_Result")

_ROUNDS = 150
_BLOCKS = 48
_BATCH = 256
_PLACE_QUESTIONS = 3_000
_MAX_VALIDATION_TRIPS = 30_000
"""Enough for the few dozen parameters that are tuned on them."""
_UNDER_WAY_SHARE = 0.8
"""The horizon `any` tunes its probabilities on prefixes of at most this share of their trips.

Later ones end next to where they are. Their easy hits would outweigh all others, and raise the
probabilities of every prefix that looks alike, however far it has to go.
"""
_AXES = ("east", "north")


class _TunedParameters(NamedTuple):
    """What is fitted on validation trips."""

    scales: Floats
    """The learnt metric."""
    median: Floats
    """The last two arguments of `median_places`, then the weight of the trees' own estimate."""
    weights: Floats
    """Of the conditional logit."""


_GROUPS: dict[str, Any] = {
    "ending": Transitions,
    "onward": Transitions,
    "blocks": BlockIndex,
    "voters": voting.TrainingEnds,
    "tuning": _TunedParameters,
}
"""The groups of arrays that are saved for each horizon."""
_STORED_AS = {"candidate": "kerb", "heading": "facing", "time_lift": "busy", "estimate": "guess"}
_STORED_AS |= {"median": "aiming"}


@dataclass(eq=False)
class _HorizonModel:
    """The model for one horizon."""

    trees: list[boosting.Booster]
    """For the remaining displacement: east, then north."""
    known: KnownSegments
    candidates: CandidateSegments
    transitions: tuple[Transitions, Transitions]
    index: BlockIndex
    ends: voting.TrainingEnds
    tuned: _TunedParameters

    def predict(self, prefixes: Prefixes) -> tuple[Array, TopK]:
        """The predicted places, and the likeliest segments by id."""
        places, found = np.empty(len(prefixes.here), complex), TopK.empty(len(prefixes.here))

        def answer(rows: Ints, place: Array, ids: Ints, choices: ChoiceSets) -> None:
            best = TopK.of_scores(choices.probabilities(self.tuned.weights)[:, :-1])
            places[rows], found.probability[rows] = place, best.probability
            chosen = np.take_along_axis(ids, best.labels, axis=1)
            found.labels[rows] = np.where(best.labels == NO_LABEL, NO_LABEL, chosen)

        self._map_batches(prefixes, answer)
        return places, found

    def tune_place(self, held: Prefixes, estimate: Array, end: Array) -> None:
        """Grid search for the least mean distance to the ends of validation prefixes."""
        some = np.arange(0, len(end), len(end) // _PLACE_QUESTIONS + 1)
        near = self._search(held.vectors(estimate)[some], estimate[some], held.segment[some])
        errors = {}
        for settings in product((0.01, 0.3, 3.0), (0.0, 0.003, 0.03, 0.2)):
            median = self._place(near, *settings, 0)
            for trees_weight in (0.0, 0.25, 0.5, 0.75):
                place = median + trees_weight * (near.estimate @ [1, 1j] - median)
                errors[*settings, trees_weight] = np.abs(place - end[some]).mean()
        self.tuned = self.tuned._replace(median=np.array(min(errors, key=errors.__getitem__)))

    def tune_ranking(self, held: Prefixes, segment_id: Ints) -> None:
        """Fit the conditional logit to the last segments of validation trips."""

        def label(rows: Ints, _: Array, ids: Ints, choices: ChoiceSets) -> tuple[Ints, ChoiceSets]:
            right = (ids == segment_id[rows, None]) & (ids != NO_LABEL)
            return np.where(right.any(axis=1), right.argmax(axis=1), voting.SHORTLIST_SIZE), choices

        chosen, batches = zip(*self._map_batches(held, label), strict=True)
        choices = ChoiceSets(*(np.concatenate(parts, -2) for parts in zip(*batches, strict=True)))
        weights = fit_logit(choices, np.concatenate(chosen), voting.PRIOR_WEIGHTS, prior_sd=0.5)
        self.tuned = self.tuned._replace(weights=weights)

    def _map_batches(
        self, prefixes: Prefixes, use: Callable[[Ints, Array, Ints, ChoiceSets], _Result]
    ) -> list[_Result]:
        """Call `use` on each batch's rows, predicted places, candidate ids and choice sets."""
        estimate = _estimate(self.trees, prefixes)
        vectors, all_ids = prefixes.vectors(estimate), np.append(self.known.ids, NO_LABEL)

        def run(rows: Ints) -> _Result:
            batch = prefixes.take(rows)
            near = self._search(vectors[rows], estimate[rows], batch.segment)
            place = self._place(near, *self.tuned.median.tolist())
            counts = voting.count_votes(near, self.candidates, self.transitions)
            ids = np.column_stack([batch.segment_id, all_ids[counts.candidate[:, 1:]]])
            return use(rows, place, ids, voting.choice_sets(self.candidates, counts, batch, place))

        # Similar questions share a batch, so that their neighbours stay in the CPU cache.
        return in_batches(run, block_order(vectors * self.tuned.scales), _BATCH)

    def _search(self, vectors: Floats, estimate: Array, segment: Ints) -> voting.PrefixNeighbours:
        queries = np.ascontiguousarray(vectors * self.tuned.scales, np.float32)
        blocks = self.index.nearest_blocks(queries, _BLOCKS)
        squares, pairs = self.index.squared_distances(queries, blocks), features.as_pairs(estimate)
        return voting.PrefixNeighbours(blocks, squares, segment, pairs, self.ends)

    def _place(
        self, near: voting.PrefixNeighbours, half_shift: float, weight: float, trees_weight: float
    ) -> Array:
        places, ending = self.candidates.place, self.transitions[0]
        median = voting.median_places(near, places, ending, half_shift, weight)
        estimate = near.estimate[:, 0] + 1j * near.estimate[:, 1]
        return np.asarray(median + trees_weight * (estimate - median))


def _fit_trees(
    train: Prefixes, end: Array, held: Prefixes, held_end: Array, seed: int
) -> list[boosting.Booster]:
    to_go, held_to_go = end - train.here, held_end - held.here
    settings = {
        "objective": "huber",
        "alpha": max(0.65 * float(np.median(np.abs(to_go))), 1),
        "learning_rate": 0.12,
        "num_leaves": 63,
        "min_data_in_leaf": int(np.clip(np.sqrt(len(end)) / 3, 3, 100)),
        "feature_fraction": 0.6,
        "max_bin": 127,
    }
    trees = []
    for axis in (np.real, np.imag):
        train_set = boosting.TrainingRows(train.features, axis(to_go))
        held_set = boosting.TrainingRows(held.features, axis(held_to_go))
        trees.append(boosting.boost(settings, train_set, held_set, _ROUNDS, seed))
    return trees


def _estimate(trees: list[boosting.Booster], prefixes: Prefixes) -> Array:
    east, north = (axis.predict(prefixes.features) for axis in trees)
    return np.asarray(prefixes.here + east + 1j * north)


@dataclass(frozen=True, eq=False)
class ClassicDestination(Estimator[DestinationQuestions, TripEnds]):
    """A model for each horizon."""

    projection: LocalProjection
    horizons: dict[Horizon, _HorizonModel]

    @classmethod
    def fit(cls, training: TrainingData[DestinationQuestions, TripEnds], config: Config) -> Self:
        matched, validation, seed = training.train.matched, training.validation, training.seed
        projection = LocalProjection.around(matched.trips.lon, matched.trips.lat)
        known = KnownSegments.among(matched.city, matched.routes.segment)
        candidates, end, end_candidate = features.summarise_arrivals(matched, known, projection)
        some = np.arange(0, len(validation), len(validation) // _MAX_VALIDATION_TRIPS + 1)

        def fit_horizon(horizon: Horizon) -> _HorizonModel:
            # This needs the most memory, so it comes before the prefixes are matched.
            transitions = features.count_transitions(matched, known, end_candidate, horizon, seed)
            near = horizon == "near"
            train_set = training.train_set if near else any_stage_protocol(training.train, seed)
            held_set = training.validation_set if near else any_stage_protocol(validation, seed)
            train = features.prefix_features(train_set.questions.prefixes, projection, known)
            held_prefixes = held_set.questions.prefixes.take(some)
            held = features.prefix_features(held_prefixes, projection, known)
            lon, lat, segment_id = TripEnds._make(column[some] for column in held_set.answers)
            held_end = features.to_plane(projection, lon, lat)

            trees = _fit_trees(train, end, held, held_end, seed)
            estimate, held_estimate = _estimate(trees, train), _estimate(trees, held)
            vectors, held_vectors = train.vectors(estimate), held.vectors(held_estimate)
            near_m = max(float(np.abs(held_estimate - held_end).mean()) / 6, 10)
            release_freed_memory()
            scales = voting.learn_metric((vectors, end), (held_vectors, held_end), near_m)

            order = block_order(vectors * scales)
            index = BlockIndex.of(vectors[order] * scales)
            places = (to_blocks(features.as_pairs(each[order]), 0) for each in (end, estimate))
            labels = to_blocks(end_candidate[order, None], len(known))[:, 0]
            ends = voting.TrainingEnds(labels, *places)
            tuned = _TunedParameters(scales, np.empty(0), voting.PRIOR_WEIGHTS)
            model = _HorizonModel(trees, known, candidates, transitions, index, ends, tuned)
            model.tune_place(held, held_estimate, held_end)
            share = held.fixes / validation.trips.fix_counts[some]
            rows = np.flatnonzero(near | (share <= max(_UNDER_WAY_SHARE, share.min())))
            model.tune_ranking(held.take(rows), segment_id[rows])
            return model

        return cls(projection, {horizon: fit_horizon(horizon) for horizon in HORIZONS})

    def predict(self, questions: DestinationQuestions) -> pl.DataFrame:
        if not len(questions):
            return as_predictions(np.empty(0), np.empty(0), TopK.empty(0))
        model = self.horizons[questions.horizon]
        prefixes = features.prefix_features(questions.prefixes, self.projection, model.known)
        places, segments = model.predict(prefixes)
        return as_predictions(*self.projection.to_degrees(places.real, places.imag), segments)

    def save(self, folder: Path) -> None:
        near = self.horizons["near"]
        groups: dict[str, NamedTuple] = {"kerbs": near.candidates}
        for horizon, model in self.horizons.items():
            parts = (*model.transitions, model.index, model.ends, model.tuned)
            groups.update(zip((f"{horizon}.{name}" for name in _GROUPS), parts, strict=True))
            for axis, trees in zip(_AXES, model.trees, strict=True):
                boosting.save_trees(trees, folder / f"{horizon}-{axis}.txt")
        arrays = {"known": near.known.ids} | flatten(groups, _STORED_AS)
        save_state(folder, arrays, {"origin": self.projection})

    @classmethod
    def load(cls, folder: Path) -> Self:
        arrays, facts = load_state(folder)
        known = KnownSegments(arrays["known"])
        candidates = unflatten(arrays, "kerbs", CandidateSegments, _STORED_AS)

        def read(horizon: Horizon) -> _HorizonModel:
            trees = [boosting.load_trees(folder / f"{horizon}-{axis}.txt") for axis in _AXES]
            ending, onward, *rest = (
                unflatten(arrays, f"{horizon}.{name}", kind, _STORED_AS)
                for name, kind in _GROUPS.items()
            )
            return _HorizonModel(trees, known, candidates, (ending, onward), *rest)

        projection = LocalProjection(*facts["origin"])
        return cls(projection, {horizon: read(horizon) for horizon in HORIZONS})
