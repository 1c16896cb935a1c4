"""Transport mode: gradient-boosted trees on a leg's features, with temperature scaling.

One set of trees sees kinematics only; a second also sees the map. Priors replace missing trees.
"""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import numpy as np
import polars as pl
from scipy.special import softmax

from waylore._core import boosting, ragged
from waylore._core.arrays import Bools, Floats, Ints
from waylore.engines.base import Config, Estimator
from waylore.engines.classic.mode.batches import leg_batches
from waylore.engines.classic.mode.map_features import transit_layers
from waylore.engines.classic.mode.measures import too_thin
from waylore.engines.classic.mode.priors import (
    RELEASED_RULES,
    RULES,
    motion_log_odds,
    transit_log_odds,
)
from waylore.engines.common.state import load_state, save_state
from waylore.tasks import TrainingData
from waylore.tasks.driver import encode_drivers
from waylore.tasks.fix_filter import keep_fixes
from waylore.tasks.legs import SHORTEST_LEG_S, downsample
from waylore.tasks.mode import MODES, ModeQuestions, with_unknown
from waylore.trips import Trips

_SETTINGS = {
    "objective": "multiclass",
    "learning_rate": 0.1,
    "num_leaves": 24,
    "feature_fraction": 0.2,
    "max_bin": 31,
    "lambda_l2": 5,
    # Random thresholds reduce overfitting to single users and to mislabelled legs.
    "extra_trees": True,
}
_ROUNDS = 200
_AUGMENTED_WEIGHT = 0.3
_MAX_LEGS = 30_000
_SPARSER_S = (10, 15, 30, 60)
_INVERSE_TEMPERATURES = np.linspace(0.4, 1.6, 25)
_LEAST_PROBABILITY = 1 / 3
"""Below this, the priors' likeliest mode is twice as likely to be wrong as right."""


@dataclass(eq=False)
class ClassicMode(Estimator[ModeQuestions, pl.Series]):
    """The likeliest of `modes` for each leg."""

    modes: pl.Series
    trees: dict[str, boosting.Booster]
    """`motion`, and `map` if the training legs lay on one. Empty if unfitted."""
    map_layers: list[str] = field(default_factory=list)
    """The layers that the `map` trees need. Without bus stops they would never predict a bus."""
    inverse_temperature: float = 1.0
    """The factor on log-odds that calibrates the probabilities on validation legs."""
    filtered: bool = True
    """Whether unreliable fixes are left out. The trees of release 0.1.0 learnt from all."""
    shortest_s: float = 0.0
    """A briefer leg is unknown to the trees. It is under 30 s only if their own legs often were."""

    @classmethod
    def unfitted(cls) -> Self:
        return cls(pl.Series("mode", MODES), {})

    @classmethod
    def fit(cls, training: TrainingData[ModeQuestions, pl.Series], config: Config) -> Self:
        train, held, seed = training.train_set, training.validation_set, training.seed
        modes = train.answers.unique().sort()
        trees = _fit_trees(train.questions, encode_drivers(train.answers, modes), seed)
        model = cls(modes, trees, transit_layers(train.questions.map))
        brief_s = float(np.quantile(train.questions.legs.duration_s, 0.05))
        model.shortest_s = min(brief_s, SHORTEST_LEG_S)
        odds, labels = model._log_odds(held.questions)[0], encode_drivers(held.answers, modes)
        model.inverse_temperature = _fit_inverse_temperature(odds, labels)
        return model

    def _log_odds(self, questions: ModeQuestions) -> tuple[Floats, Bools]:
        """[legs, modes], before temperature scaling; and the legs that show too little."""
        use_map = "map" in self.trees and set(self.map_layers) <= set(transit_layers(questions.map))
        found, thin = [np.empty((0, len(self.modes)))], [np.empty(0, bool)]
        for batch in leg_batches(questions.legs, questions.map, self.filtered):
            if self.trees:
                odds = np.log(self.trees["motion"].predict(batch.motion_matrix))
                thin.append(batch.legs.duration_s < self.shortest_s)
            else:
                odds = motion_log_odds(batch.measures)
                thin.append(too_thin(batch.legs, batch.reliable, batch.measures))
            mapped = batch.mapped
            if mapped.any() and use_map:
                with_map = np.log(self.trees["map"].predict(batch.map_matrix()))
                odds[mapped] = (odds[mapped] + with_map) / 2 if self.filtered else with_map
            elif mapped.any():
                rules = RULES if self.filtered else RELEASED_RULES
                odds[mapped] += transit_log_odds(batch.transit, self.modes.to_list(), rules)[mapped]
            found.append(odds)
        return np.concatenate(found), np.concatenate(thin)

    def predict(self, questions: ModeQuestions) -> pl.DataFrame:
        odds, unknown = self._log_odds(questions)
        probability = softmax(self.inverse_temperature * odds, axis=1)
        best, chance = self.modes.gather(probability.argmax(axis=1)), probability.max(axis=1)
        if not self.trees:
            unknown |= chance < _LEAST_PROBABILITY
        return with_unknown(pl.DataFrame({"mode": best, "probability": chance}), unknown)

    def save(self, folder: Path) -> None:
        save_state(folder, {}, self.settings())
        for name, trees in self.trees.items():
            boosting.save_trees(trees, folder / f"{name}.txt")

    @classmethod
    def load(cls, folder: Path) -> Self:
        _, facts = load_state(folder)
        trees = {name: boosting.load_trees(folder / f"{name}.txt") for name in facts["trees"]}
        modes = pl.Series("mode", facts["modes"])
        rules = facts.get("filtered", False), facts.get("shortest_s", 0.0)
        return cls(modes, trees, facts["map_showed"], facts["sharpness"], *rules)

    def settings(self) -> dict[str, Any]:
        return {
            "modes": self.modes.to_list(),
            "trees": list(self.trees),
            "map_showed": self.map_layers,
            "sharpness": self.inverse_temperature,
            "filtered": self.filtered,
            "shortest_s": self.shortest_s,
        }


def _fit_trees(questions: ModeQuestions, mode: Ints, seed: int) -> dict[str, boosting.Booster]:
    """The training data is augmented with a cropped and a downsampled copy of each leg."""
    random = np.random.default_rng(seed)
    legs = questions.legs
    if len(legs) > _MAX_LEGS:
        one_of_each = np.unique(mode, return_index=True)[1]
        chosen = np.union1d(one_of_each, random.choice(len(legs), _MAX_LEGS, replace=False))
        legs, mode = legs.take(chosen), mode[chosen]
    copies = (legs, _cropped(legs, random), _thinned(legs, random))
    motion, on_map, inside = [], [], []
    for batch in (batch for copy in copies for batch in leg_batches(copy, questions.map)):
        motion.append(batch.motion_matrix)
        inside.append(batch.mapped)
        if batch.mapped.any():
            on_map.append(batch.map_matrix())
    mode, weight = np.tile(mode, 3), np.repeat([1, _AUGMENTED_WEIGHT, _AUGMENTED_WEIGHT], len(legs))
    classes = int(mode.max()) + 1

    def fit(features: list[Floats], rows: Bools | slice) -> boosting.Booster:
        leaf_rows = int(np.clip(len(mode[rows]) // 100, 3, 30))
        settings = _SETTINGS | {"num_class": classes, "min_data_in_leaf": leaf_rows}
        dataset = boosting.TrainingRows(np.vstack(features), mode[rows], weight=weight[rows])
        return boosting.boost(settings, dataset, None, _ROUNDS, seed)

    trees = {"motion": fit(motion, slice(None))}
    mapped = np.concatenate(inside)
    # Map trees that saw few legs, or only some modes, would do worse than the motion trees.
    if mapped.mean() >= 0.5 and len(np.unique(mode[mapped])) == classes:
        trees["map"] = fit(on_map, mapped)
    return trees


def _cropped(legs: Trips, random: np.random.Generator) -> Trips:
    """A random crop of each leg, or the whole leg where the crop would have no duration."""
    whole = legs.fix_counts
    counts = np.minimum(np.maximum(whole * random.uniform(0.2, 0.8, len(legs)), 5), whole)
    counts = counts.astype(np.int64)
    starts = legs.offsets[:-1] + random.integers(whole - counts + 1)
    lasts = legs.time[starts + counts - 1] > legs.time[starts]
    starts, counts = np.where(lasts, starts, legs.offsets[:-1]), np.where(lasts, counts, whole)
    return legs.select(np.arange(len(legs)), *ragged.spans(starts, counts))


def _thinned(legs: Trips, random: np.random.Generator) -> Trips:
    """Each leg, downsampled to a random longer interval."""
    return keep_fixes(legs, np.flatnonzero(downsample(legs, random.choice(_SPARSER_S, len(legs)))))


def _fit_inverse_temperature(odds: Floats, mode: Ints) -> float:
    """The maximum a posteriori factor. The prior keeps it near 1 if there are few legs."""
    known = np.flatnonzero(mode >= 0)
    losses = [
        -np.log(softmax(factor * odds, axis=1)[known, mode[known]]).sum() + 20 * np.log(factor) ** 2
        for factor in _INVERSE_TEMPERATURES
    ]
    return round(float(_INVERSE_TEMPERATURES[np.argmin(losses)]), 2)
