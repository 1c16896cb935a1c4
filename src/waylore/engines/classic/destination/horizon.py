"""All that is learnt for one horizon."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import product
from typing import NamedTuple, TypeVar

import numpy as np

from waylore._core import boosting
from waylore._core.arrays import Array, Floats, Ints
from waylore._core.boosting import apply, boost
from waylore.engines.classic.batches import in_batches
from waylore.engines.classic.choice import Options, fit_weights
from waylore.engines.classic.destination.kerbs import Arrivals, Kerbs
from waylore.engines.classic.destination.likeness import learn_scales
from waylore.engines.classic.destination.median import median_places
from waylore.engines.classic.destination.passing import Passing
from waylore.engines.classic.destination.prefixes import Prefixes, pairs
from waylore.engines.classic.destination.ranking import USUAL_WEIGHTS, weigh_kerbs
from waylore.engines.classic.destination.voting import CANDIDATES, Nearby, Voters, count_votes
from waylore.engines.common.spatial import BlockIndex, block_order, to_blocks
from waylore.engines.common.state import KnownSegments
from waylore.tasks.shortlist import NOTHING, Shortlist

T = TypeVar("T")

_ROUNDS = 150
_BLOCKS = 48
_BATCH = 256
_QUESTIONS_FOR_PLACE = 3_000


class Cases(NamedTuple):
    """Prefixes, and where their trips ended."""

    prefixes: Prefixes
    end: Array
    segment_id: Ints


class Streets(NamedTuple):
    """What is known of each segment; see `list_passing` for the last two."""

    known: KnownSegments
    kerbs: Kerbs
    ending: Passing
    onward: Passing


class Tuning(NamedTuple):
    """What is chosen on validation trips."""

    scales: Floats
    """For keys."""
    aiming: Floats
    """`reach` and `heed` for `median_places`, then the weight of the trees' own guess."""
    weights: Floats
    """For the clues of `weigh_kerbs`."""


@dataclass(frozen=True, eq=False)
class HorizonModel:
    """The trees that guess, and the trips that vote."""

    trees: tuple[boosting.Booster, ...]
    """For the way still to go: east, then north."""
    streets: Streets
    blocks: BlockIndex
    voters: Voters
    tuning: Tuning

    def predict(self, prefixes: Prefixes) -> tuple[Array, Shortlist]:
        """Places, and segment ids."""
        places, found = np.empty(len(prefixes.here), complex), Shortlist.empty(len(prefixes.here))

        def answer(rows: Ints, aim: Array, ids: Ints, options: Options) -> None:
            best = Shortlist.of_scores(options.probabilities(self.tuning.weights)[:, :-1])
            places[rows], found.probability[rows] = aim, best.probability
            chosen = np.take_along_axis(ids, best.labels, axis=1)
            found.labels[rows] = np.where(best.labels == NOTHING, NOTHING, chosen)

        self.for_candidates(prefixes, answer)
        return places, found

    def for_candidates(
        self, prefixes: Prefixes, use: Callable[[Ints, Array, Ints, Options], T]
    ) -> list[T]:
        """Call `use` on batches: their rows, places, candidates' ids, and what speaks for those."""
        known, kerbs, *_ = streets = self.streets
        guess = _guess(self.trees, prefixes)
        keys, all_ids = prefixes.keys(guess), np.append(known.ids, NOTHING)

        def run(rows: Ints) -> T:
            batch = prefixes.take(rows)
            nearby = self.search(keys[rows], guess[rows], batch.segment)
            aim = self.aim(nearby, self.tuning.aiming)
            count = count_votes(kerbs, self.voters, (streets.ending, streets.onward), nearby)
            ids = np.column_stack([batch.segment_id, all_ids[count.kerb[:, 1:]]])
            return use(rows, aim, ids, weigh_kerbs(kerbs, count, batch, aim))

        # Like questions go together, and find their neighbours in the processor's cache.
        return in_batches(run, block_order(keys * self.tuning.scales), _BATCH)

    def search(self, keys: Floats, guess: Array, segment: Ints) -> Nearby:
        queries = np.ascontiguousarray(keys * self.tuning.scales, np.float32)
        near = self.blocks.nearest_blocks(queries, _BLOCKS)
        return Nearby(near, self.blocks.squared_distances(queries, near), segment, pairs(guess))

    def aim(self, nearby: Nearby, aiming: Floats) -> Array:
        (reach, heed, trust), (_, kerbs, ending, _) = aiming.tolist(), self.streets
        median = median_places(kerbs.place, self.voters, ending, nearby, reach, heed)
        return np.asarray(median + trust * (nearby.guess[:, 0] + 1j * nearby.guess[:, 1] - median))


def fit_horizon(
    train: Prefixes, arrivals: Arrivals, streets: Streets, check: Cases, seed: int
) -> HorizonModel:
    """Grow the trees and index the training prefixes; then tune on the `check` cases."""
    trees = _grow(train, arrivals.place, check, seed)
    guess, check_guess = _guess(trees, train), _guess(trees, check.prefixes)
    keys, check_keys = train.keys(guess), check.prefixes.keys(check_guess)
    near_m = max(float(np.abs(check_guess - check.end).mean()) / 6, 10)
    scales = learn_scales((keys, arrivals.place), (check_keys, check.end), near_m)

    order = block_order(keys * scales)
    voters = Voters(
        to_blocks(arrivals.kerb[order, None], len(streets.known))[:, 0],
        *(to_blocks(pairs(places[order]), 0) for places in (arrivals.place, guess)),
    )
    tuning = Tuning(scales, np.empty(0), USUAL_WEIGHTS)
    model = HorizonModel(trees, streets, BlockIndex.of(keys[order] * scales), voters, tuning)
    some = np.arange(0, len(check_keys), len(check_keys) // _QUESTIONS_FOR_PLACE + 1)
    nearby = model.search(check_keys[some], check_guess[some], check.prefixes.segment[some])
    tuning = tuning._replace(aiming=_choose_aiming(model, nearby, check.end[some]))
    weights = _weigh_clues(replace(model, tuning=tuning), check)
    return replace(model, tuning=tuning._replace(weights=weights))


def _grow(train: Prefixes, end: Array, check: Cases, seed: int) -> tuple[boosting.Booster, ...]:
    to_go, check_to_go = end - train.here, check.end - check.prefixes.here
    settings = {
        "objective": "huber",
        "alpha": max(0.65 * float(np.median(np.abs(to_go))), 1),
        "learning_rate": 0.12,
        "num_leaves": 63,
        "min_data_in_leaf": int(np.clip(np.sqrt(len(end)) / 3, 3, 100)),
        "feature_fraction": 0.6,
        "max_bin": 127,
    }
    return tuple(
        boost(
            settings,
            boosting.Dataset(train.features, half(to_go)),
            boosting.Dataset(check.prefixes.features, half(check_to_go)),
            _ROUNDS,
            seed,
        )
        for half in (np.real, np.imag)
    )


def _guess(trees: tuple[boosting.Booster, ...], prefixes: Prefixes) -> Array:
    east, north = (apply(axis, prefixes.features) for axis in trees)
    return np.asarray(prefixes.here + east + 1j * north)


def _choose_aiming(model: HorizonModel, nearby: Nearby, end: Array) -> Floats:
    guess, errors = nearby.guess @ [1, 1j], {}
    for reach, heed in product((0.01, 0.3, 3.0), (0.0, 0.003, 0.03, 0.2)):
        median = model.aim(nearby, np.array([reach, heed, 0]))
        for trust in (0.0, 0.25, 0.5, 0.75):
            aim = median + trust * (guess - median)
            errors[reach, heed, trust] = np.abs(aim - end).mean()
    return np.array(min(errors, key=errors.__getitem__))


def _weigh_clues(model: HorizonModel, check: Cases) -> Floats:
    def mark(rows: Ints, _: Array, ids: Ints, options: Options) -> tuple[Ints, Options]:
        right = (ids == check.segment_id[rows, None]) & (ids != NOTHING)
        return np.where(right.any(axis=1), right.argmax(axis=1), CANDIDATES), options

    chosen, batches = zip(*model.for_candidates(check.prefixes, mark), strict=True)
    options = Options(*(np.concatenate(parts, axis=-2) for parts in zip(*batches, strict=True)))
    return fit_weights(options, np.concatenate(chosen), USUAL_WEIGHTS, doubt=0.5)
