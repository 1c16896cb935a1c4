"""Boosted trees on a leg's motion; a second set that also sees the map; priors without either."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import polars as pl

from waylore._core import boosting
from waylore._core.arrays import Floats, Ints
from waylore._core.boosting import apply, boost, load_trees, save_trees
from waylore.engines.base import Config, Estimator
from waylore.engines.classic.mode.features import Features, as_matrix, cropped, measure, thinned
from waylore.engines.classic.mode.priors import motion_evidence, transit_evidence
from waylore.engines.classic.mode.transit import shown_by
from waylore.engines.common.state import load_state, save_state
from waylore.tasks import TrainingData
from waylore.tasks.mode import Questions
from waylore.tasks.mode.task import MODES

_SETTINGS = {
    "objective": "multiclass",
    "learning_rate": 0.1,
    "num_leaves": 24,
    "feature_fraction": 0.2,
    "max_bin": 31,
    "lambda_l2": 5,
    # Random thresholds keep the trees from learning one person's habits and mislabelled legs.
    "extra_trees": True,
}
_ROUNDS = 200
_COPY_WEIGHT = 0.3
_MOST_LEGS = 30_000
_SHARPNESS = np.linspace(0.4, 1.6, 25)


class Lessons(NamedTuple):
    """Rows to grow trees on."""

    features: Floats
    mode: Ints
    weight: Floats


@dataclass(eq=False)
class ModeModel(Estimator[Questions, pl.Series]):
    """The likeliest of `modes` for each leg."""

    modes: pl.Series
    trees: dict[str, boosting.Booster]
    """By what they see: `motion`, and `map` if the history lay on one. Empty if unfitted."""
    map_showed: list[str] = field(default_factory=list)
    """On a map without bus stops, say, trees that learnt with them would never find a bus."""
    sharpness: float = 1.0
    """The factor on log-odds that made the probabilities true to the validation legs."""

    @classmethod
    def unfitted(cls) -> Self:
        return cls(pl.Series("mode", MODES), {})

    @classmethod
    def fit(cls, history: TrainingData[Questions, pl.Series], config: Config) -> Self:
        exam = history.train_set
        modes = exam.answers.unique().sort()
        lessons = _lessons(exam.questions, _positions(exam.answers, modes), history.seed)
        trees = {sees: _grow(rows, history.seed, len(modes)) for sees, rows in lessons.items()}
        model = cls(modes, trees, shown_by(exam.questions.map))
        exam = history.validation_set
        model.sharpness = _sharpness(model._weigh(exam.questions), _positions(exam.answers, modes))
        return model

    def _weigh(self, questions: Questions) -> Floats:
        """Log-odds, [legs, modes], before sharpening."""
        map_trees = "map" in self.trees and set(self.map_showed) <= set(shown_by(questions.map))
        batches = measure(questions.legs, questions.map)
        found = [self._weigh_batch(batch, map_trees) for batch in batches]
        return np.concatenate([np.empty((0, len(self.modes))), *found])

    def _weigh_batch(self, features: Features, map_trees: bool) -> Floats:
        motion, transit, mapped, step_s = features
        if self.trees:
            odds = np.log(apply(self.trees["motion"], as_matrix(motion)))
        else:
            odds = motion_evidence(motion, step_s)
        if transit and map_trees:
            odds[mapped] = np.log(apply(self.trees["map"], as_matrix(motion | transit)[mapped]))
        elif transit:
            odds[mapped] += transit_evidence(transit, self.modes.to_list())[mapped]
        return odds

    def predict(self, questions: Questions) -> pl.DataFrame:
        chances = _softmax(self.sharpness * self._weigh(questions))
        best = self.modes.gather(chances.argmax(axis=1))
        return pl.DataFrame({"mode": best, "probability": chances.max(axis=1)})

    def save(self, folder: Path) -> None:
        save_state(folder, {}, self.settings())
        for sees, trees in self.trees.items():
            save_trees(trees, folder / f"{sees}.txt")

    @classmethod
    def load(cls, folder: Path) -> Self:
        _, facts = load_state(folder)
        trees = {sees: load_trees(folder / f"{sees}.txt") for sees in facts["trees"]}
        modes = pl.Series("mode", facts["modes"])
        return cls(modes, trees, facts["map_showed"], facts["sharpness"])

    def settings(self) -> dict[str, Any]:
        return {
            "modes": self.modes.to_list(),
            "trees": list(self.trees),
            "map_showed": self.map_showed,
            "sharpness": self.sharpness,
        }


def _positions(labels: pl.Series, modes: pl.Series) -> Ints:
    """Each label's place among the modes, or -1."""
    return labels.replace_strict(
        modes, range(len(modes)), default=-1, return_dtype=pl.Int64
    ).to_numpy()


def _lessons(questions: Questions, mode: Ints, seed: int) -> dict[str, Lessons]:
    """The legs, with a shorter and a sparser copy of each, as other people would log them."""
    random = np.random.default_rng(seed)
    legs = questions.legs
    if len(legs) > _MOST_LEGS:
        one_of_each = np.unique(mode, return_index=True)[1]
        chosen = np.union1d(one_of_each, random.choice(len(legs), _MOST_LEGS, replace=False))
        legs, mode = legs.take(chosen), mode[chosen]
    copies = (legs, cropped(legs, random), thinned(legs, random))
    batches = [batch for copy in copies for batch in measure(copy, questions.map)]
    mode, weight = np.tile(mode, 3), np.repeat([1, _COPY_WEIGHT, _COPY_WEIGHT], len(legs))
    lessons = {"motion": Lessons(np.vstack([as_matrix(b.motion) for b in batches]), mode, weight)}
    mapped = np.concatenate([batch.mapped for batch in batches])
    # Trees that had seen few of the legs, or only some of the modes, would be the worse for a map.
    if mapped.mean() >= 0.5 and len(np.unique(mode[mapped])) == mode.max() + 1:
        rows = [as_matrix(b.motion | b.transit)[b.mapped] for b in batches if b.transit]
        lessons["map"] = Lessons(np.vstack(rows), mode[mapped], weight[mapped])
    return lessons


def _grow(lessons: Lessons, seed: int, mode_count: int) -> boosting.Booster:
    leaf_rows = int(np.clip(len(lessons.mode) // 100, 3, 30))
    settings = _SETTINGS | {"num_class": mode_count, "min_data_in_leaf": leaf_rows}
    rows = boosting.Dataset(lessons.features, lessons.mode, weight=lessons.weight)
    return boost(settings, rows, None, _ROUNDS, seed)


def _softmax(odds: Floats) -> Floats:
    chances = np.exp(odds - odds.max(axis=1, keepdims=True))
    return np.asarray(chances / chances.sum(axis=1, keepdims=True))


def _sharpness(odds: Floats, mode: Ints) -> float:
    """The likeliest factor; a few validation legs cannot move it far from 1."""
    known = np.flatnonzero(mode >= 0)
    losses = [
        -np.log(_softmax(factor * odds)[known, mode[known]]).sum() + 20 * np.log(factor) ** 2
        for factor in _SHARPNESS
    ]
    return round(float(_SHARPNESS[np.argmin(losses)]), 2)
