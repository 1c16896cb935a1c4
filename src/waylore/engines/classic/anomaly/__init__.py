"""Anomalies: one score from detectors of detours and GPS faults, each with its own threshold."""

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
from waylore.engines.classic.anomaly.faults import FixDensity, find_faults
from waylore.engines.classic.anomaly.findings import (
    DETOUR,
    DISPLACED,
    FINDING,
    JUMP,
    OUTLYING,
    ROUND_TRIP,
    tracks_of,
)
from waylore.engines.common.state import load_state, save_state
from waylore.tasks import Dataset, TrainingData

_REASONS = (
    "detour",
    "round trip",
    "GPS fault: displaced stretch",
    "GPS fault: jump",
    "GPS fault: wild fix",
)
"""Indexed by the kind of finding, like the next two."""
_THRESHOLDS = np.array([0.4, 0.4, 8.0, 9.0, 50.0])
"""The strength from which a finding is an anomaly, in its detector's own unit."""
_CEILINGS = np.array([1.4, 1.1, 10.0, 1.6, 1.05])
"""The highest score. It is lower for kinds that are often harmless: a passenger may ask for a
detour, a jump is often a pause in the log, and map matching drops an outlying fix."""
_FITTED_KINDS = [DISPLACED, JUMP]
"""The kinds whose thresholds adapt to the fleet's receivers. A detour is one however common."""
_CONTAMINATION = 0.03
_THRESHOLD_RANGE = (0.6, 1.5)
"""Bounds on a fitted threshold over its prior, since the true share of faults varies."""
_OUT_AND_BACK = 3
"""The metres of road that each metre of displacement can add."""
_MAX_TRIPS = 20_000
_BATCH_FIXES = 200_000


@dataclass(frozen=True, eq=False)
class ClassicAnomaly(Estimator[Dataset, Bools]):
    """A score of 1 or more is an anomaly, and comes with a reason, a stretch and its `size_m`."""

    density: FixDensity
    thresholds: Floats

    @classmethod
    def fit(cls, training: TrainingData[Dataset, Bools], config: Config) -> Self:
        train, random = training.train, np.random.default_rng(training.seed)
        density = FixDensity.of(train.trips)
        sample = train.take(np.sort(random.permutation(len(train))[:_MAX_TRIPS]))
        quantiles = np.quantile(_detect(sample, density)["strength"], 1 - _CONTAMINATION, axis=0)
        thresholds, bounds = _THRESHOLDS.copy(), np.outer(_THRESHOLD_RANGE, _THRESHOLDS)
        thresholds[_FITTED_KINDS] = quantiles.clip(*bounds)[_FITTED_KINDS]
        return cls(density, thresholds)

    @classmethod
    def unfitted(cls) -> Self:
        return cls(FixDensity.unknown(), _THRESHOLDS)

    def predict(self, questions: Dataset) -> pl.DataFrame:
        found = _detect(questions, self.density)
        scores = _scores(found["strength"] / self.thresholds)
        _attribute_to_displacements(found, scores)
        kind, score = scores.argmax(axis=1), scores.max(axis=1)
        chosen, flagged = found[np.arange(len(kind)), kind], score >= 1
        stretch = {"first_fix": "first", "last_fix": "last", "size_m": "size_m"}
        where = pl.Series(np.where(flagged, np.arange(len(flagged)), -1)).replace(-1, None)
        return pl.DataFrame(
            {
                "score": score,
                "reason": pl.Series(["ordinary", *_REASONS]).gather(flagged * (kind + 1)),
                **{name: pl.Series(chosen[field]).gather(where) for name, field in stretch.items()},
                "detour_score": scores[:, [DETOUR, ROUND_TRIP]].max(axis=1),
                "fault_score": scores[:, [DISPLACED, JUMP, OUTLYING]].max(axis=1),
            }
        )

    def save(self, folder: Path) -> None:
        save_state(folder, {"limits": self.thresholds, **self.density.arrays()}, {})

    @classmethod
    def load(cls, folder: Path) -> Self:
        arrays, _ = load_state(folder)
        return cls(FixDensity.from_arrays(arrays), arrays["limits"])

    def settings(self) -> dict[str, Any]:
        return {"limits": dict(zip(_REASONS, self.thresholds.round(2).tolist(), strict=True))}


def _detect(data: Dataset, density: FixDensity) -> Array:
    """[trips, kinds] of FINDING."""
    found, whole = np.zeros((len(data), len(_REASONS)), FINDING), Dataset(data.matched)
    with progress("Detecting anomalies", len(data)) as advance:
        for first, end in ragged.batches(data.trips.offsets, _BATCH_FIXES):
            matched = whole.take(np.arange(first, end)).matched
            offsets, tracks = np.array(matched.trips.offsets), tracks_of(matched)
            find_faults(offsets, tracks, density.off_road_odds(matched), found[first:end])
            find_detours(matched.city, matched.routes, offsets, tracks, found[first:end])
            advance(end - first)
    return found


def _scores(multiples: Floats) -> Floats:
    """Multiples of each threshold, saturating above 1 towards the kind's ceiling."""
    beyond, headroom = (multiples - 1).clip(0), _CEILINGS - 1
    return np.asarray(multiples.clip(max=1) + headroom * beyond / (beyond + headroom))


def _attribute_to_displacements(found: Array, scores: Floats) -> None:
    """Move to a displaced stretch the scores of the findings that it explains.

    Its two ends look like jumps, and the route out to it and back looks like a detour.
    """
    displaced, flagged = found[:, DISPLACED, None], scores[:, DISPLACED, None] >= 1
    touches = (found["first"] <= displaced["last"]) & (displaced["first"] <= found["last"])
    explained = flagged & touches & (found["size_m"] <= _OUT_AND_BACK * displaced["size_m"])
    highest = (scores * explained).max(axis=1)
    scores[explained] = 0
    scores[:, DISPLACED] += highest
