"""The two horizons as one model."""

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
import polars as pl

from waylore._core.boosting import load_trees, save_trees
from waylore._core.geometry import LocalProjection
from waylore.engines.base import Config, Estimator
from waylore.engines.classic.destination.horizon import (
    Cases,
    HorizonModel,
    Streets,
    Tuning,
    fit_horizon,
)
from waylore.engines.classic.destination.kerbs import Kerbs, survey
from waylore.engines.classic.destination.passing import Passing, list_passing
from waylore.engines.classic.destination.prefixes import describe, to_plane
from waylore.engines.classic.destination.voting import Voters
from waylore.engines.common.spatial import BlockIndex
from waylore.engines.common.state import KnownSegments, flatten, load_state, save_state, unflatten
from waylore.tasks import TrainingData
from waylore.tasks.destination import (
    HORIZONS,
    Ends,
    Horizon,
    Questions,
    any_stage_exam,
    as_predictions,
)
from waylore.tasks.shortlist import Shortlist

_MOST_CHECKS = 30_000
"""Validation trips that are enough for the few dozen numbers chosen on them."""
_AXES = ("east", "north")


@dataclass(frozen=True, eq=False)
class DestinationModel(Estimator[Questions, Ends]):
    """The classic engine's answer to `destination`."""

    frame: LocalProjection
    known: KnownSegments
    horizons: dict[Horizon, HorizonModel]

    @classmethod
    def fit(cls, history: TrainingData[Questions, Ends], config: Config) -> Self:
        matched, seed = history.train.matched, history.seed
        frame = LocalProjection.around(matched.trips.lon, matched.trips.lat)
        known = KnownSegments.among(matched.city, matched.routes.segment)
        kerbs, arrivals = survey(matched, known, frame)
        some = np.arange(0, len(history.validation), len(history.validation) // _MOST_CHECKS + 1)

        def learn(horizon: Horizon) -> HorizonModel:
            near = horizon == "near"
            train = history.train_set if near else any_stage_exam(history.train, seed)
            check = history.validation_set if near else any_stage_exam(history.validation, seed)
            ends = Ends._make(column[some] for column in check.answers)
            prefixes = describe(check.questions.prefixes.take(some), frame, known)
            return fit_horizon(
                describe(train.questions.prefixes, frame, known),
                arrivals,
                Streets(known, kerbs, *list_passing(matched, known, arrivals.kerb, horizon, seed)),
                Cases(prefixes, to_plane(frame, ends.lon, ends.lat), ends.segment_id),
                seed,
            )

        return cls(frame, known, {horizon: learn(horizon) for horizon in HORIZONS})

    def predict(self, questions: Questions) -> pl.DataFrame:
        if not len(questions):
            return as_predictions(np.empty(0), np.empty(0), Shortlist.empty(0))
        prefixes = describe(questions.prefixes, self.frame, self.known)
        places, segments = self.horizons[questions.horizon].predict(prefixes)
        return as_predictions(*self.frame.to_degrees(places.real, places.imag), segments)

    def save(self, folder: Path) -> None:
        groups: dict[str, NamedTuple] = {"kerbs": self.horizons["near"].streets.kerbs}
        for horizon, model in self.horizons.items():
            groups |= {
                f"{horizon}.ending": model.streets.ending,
                f"{horizon}.onward": model.streets.onward,
                f"{horizon}.blocks": model.blocks,
                f"{horizon}.voters": model.voters,
                f"{horizon}.tuning": model.tuning,
            }
            for axis, trees in zip(_AXES, model.trees, strict=True):
                save_trees(trees, folder / f"{horizon}-{axis}.txt")
        save_state(folder, {"known": self.known.ids} | flatten(groups), {"origin": self.frame})

    @classmethod
    def load(cls, folder: Path) -> Self:
        arrays, facts = load_state(folder)
        known, kerbs = KnownSegments(arrays["known"]), unflatten(arrays, "kerbs", Kerbs)

        def read(horizon: Horizon) -> HorizonModel:
            ending = unflatten(arrays, f"{horizon}.ending", Passing)
            onward = unflatten(arrays, f"{horizon}.onward", Passing)
            return HorizonModel(
                tuple(load_trees(folder / f"{horizon}-{axis}.txt") for axis in _AXES),
                Streets(known, kerbs, ending, onward),
                unflatten(arrays, f"{horizon}.blocks", BlockIndex),
                unflatten(arrays, f"{horizon}.voters", Voters),
                unflatten(arrays, f"{horizon}.tuning", Tuning),
            )

        return cls(
            LocalProjection(*facts["origin"]),
            known,
            {horizon: read(horizon) for horizon in HORIZONS},
        )
