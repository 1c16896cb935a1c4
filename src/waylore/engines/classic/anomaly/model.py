"""One score from several detectors, each measured against what is usual for the fleet."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
import polars as pl

from waylore._core import ragged
from waylore._core.arrays import Array, Bools, Floats
from waylore._core.display import progress
from waylore.engines.base import Config, Estimator
from waylore.engines.classic.anomaly.detours import find_detours
from waylore.engines.classic.anomaly.findings import (
    DETOUR,
    DISPLACED,
    FINDING,
    JUMP,
    KINDS,
    ROUND_TRIP,
    WILD,
    tracks_of,
)
from waylore.engines.classic.anomaly.ground import Ground
from waylore.engines.classic.anomaly.motion import find_faults
from waylore.engines.common.state import load_state, save_state
from waylore.tasks import Dataset, TrainingData

_ORDINARY = "ordinary"
_REASONS = {
    DETOUR: "detour",
    ROUND_TRIP: "round trip",
    DISPLACED: "GPS fault: displaced stretch",
    JUMP: "GPS fault: jump",
    WILD: "GPS fault: wild fix",
}
_LIMITS = {DETOUR: 0.4, ROUND_TRIP: 0.4, DISPLACED: 8.0, JUMP: 9.0, WILD: 50.0}
"""The strength at which a finding is odd, in its detector's own unit."""
_CEILINGS = {DETOUR: 1.4, ROUND_TRIP: 1.1, DISPLACED: 10.0, JUMP: 1.6, WILD: 1.05}
"""The score that each kind approaches. It is lower the more often the kind is innocent or harmless:
a fare may ask for a detour, a jump is often a pause in the log, and matching drops a wild fix."""
_PRIOR = np.array([_LIMITS[kind] for kind in KINDS])
_CEILING = np.array([_CEILINGS[kind] for kind in KINDS])
_NOISY = [DISPLACED, JUMP]
"""The kinds whose limits follow the fleet's receivers. A detour is one however common."""
_ODD_SHARE = 0.03
_LEEWAY = (0.6, 1.5)
"""How far a fit may move a limit: a faultless fleet has no odd trips, and a bad one has many."""
_OUT_AND_BACK = 3
"""The metres of road that each metre of displacement can add."""
_MOST_TRIPS = 20_000
_BATCH_FIXES = 200_000


@dataclass(frozen=True, eq=False)
class AnomalyModel(Estimator[Dataset, Bools]):
    """A score of 1 or more is odd, and comes with a reason, a stretch and its `size_m`."""

    ground: Ground
    limits: Floats

    @classmethod
    def fit(cls, history: TrainingData[Dataset, Bools], config: Config) -> Self:
        train, random = history.train, np.random.default_rng(history.seed)
        ground = Ground.of(train.trips)
        sample = train.take(np.sort(random.permutation(len(train))[:_MOST_TRIPS]))
        usual = np.quantile(_examine(sample, ground)["strength"], 1 - _ODD_SHARE, axis=0)
        limits = _PRIOR.copy()
        limits[_NOISY] = usual.clip(*np.outer(_LEEWAY, _PRIOR))[_NOISY]
        return cls(ground, limits)

    @classmethod
    def unfitted(cls) -> Self:
        return cls(Ground.unknown(), _PRIOR)

    def predict(self, questions: Dataset) -> pl.DataFrame:
        found = _examine(questions, self.ground)
        scores = _scores(found["strength"] / self.limits)
        _blame_displacements(found, scores)
        kind, score = scores.argmax(axis=1), scores.max(axis=1)
        chosen, odd = found[np.arange(len(kind)), kind], score >= 1
        reasons = pl.Series([*(_REASONS[kind] for kind in KINDS), _ORDINARY])
        stretch = {"first_fix": "first", "last_fix": "last", "size_m": "size_m"}
        where = pl.Series(np.where(odd, np.arange(len(odd)), -1)).replace(-1, None)
        return pl.DataFrame(
            {
                "score": score,
                "reason": reasons.gather(np.where(odd, kind, len(KINDS))),
                **{name: pl.Series(chosen[field]).gather(where) for name, field in stretch.items()},
                "detour_score": scores[:, [DETOUR, ROUND_TRIP]].max(axis=1),
                "fault_score": scores[:, [DISPLACED, JUMP, WILD]].max(axis=1),
            }
        )

    def save(self, folder: Path) -> None:
        save_state(folder, {"limits": self.limits, **self.ground.arrays()}, {})

    @classmethod
    def load(cls, folder: Path) -> Self:
        arrays, _ = load_state(folder)
        return cls(Ground.from_arrays(arrays), arrays["limits"])

    def settings(self) -> dict[str, Any]:
        return {"limits": {_REASONS[kind]: round(float(self.limits[kind]), 2) for kind in KINDS}}


def _examine(data: Dataset, ground: Ground) -> Array:
    """[trips, KINDS] of FINDING."""
    found, whole = np.zeros((len(data), len(KINDS)), FINDING), Dataset(data.matched)
    with progress("Examining", len(data)) as advance:
        for first, end in ragged.batches(data.trips.offsets, _BATCH_FIXES):
            matched = whole.take(np.arange(first, end)).matched
            offsets, tracks = np.array(matched.trips.offsets), tracks_of(matched)
            find_faults(offsets, tracks, ground.doubt(matched), found[first:end])
            find_detours(matched.city, matched.routes, offsets, tracks, found[first:end])
            advance(end - first)
    return found


def _scores(multiples: Floats) -> Floats:
    """Multiples of each limit, bent above 1 towards the kind's ceiling."""
    beyond, headroom = (multiples - 1).clip(0), _CEILING - 1
    return np.asarray(multiples.clip(max=1) + headroom * beyond / (beyond + headroom))


def _blame_displacements(found: Array, scores: Floats) -> None:
    """Hand a displaced stretch the scores that it accounts for.

    Its two ends are jumps, and the way out to it and back looks like a detour.
    """
    displaced, odd = found[:, DISPLACED, None], scores[:, DISPLACED, None] >= 1
    touches = (found["first"] <= displaced["last"]) & (displaced["first"] <= found["last"])
    explained = odd & touches & (found["size_m"] <= _OUT_AND_BACK * displaced["size_m"])
    highest = (scores * explained).max(axis=1)
    scores[explained] = 0
    scores[:, DISPLACED] += highest
