"""A road's class from its attributes alone, by two models that fail in different ways.

Both are held back hard, since what tells one city's primary roads from its secondary ones is mostly
not true of the next city.
"""

import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file, save
from scipy.special import expit

from waylore._core import boosting
from waylore._core.arrays import Floats, Ints
from waylore._core.boosting import apply, boost, load_trees, save_trees
from waylore.errors import ModelError
from waylore.roads.classes.customs import with_motorway
from waylore.roads.classes.lessons import Examples
from waylore.roads.features import Survey
from waylore.roads.labels import CLASSES
from waylore.roads.perceptron import Perceptron

_BALANCE = 0.8
"""Classes weigh their rarity to this power: every class counts alike in a macro-F1."""
_TREES = {
    "objective": "binary",
    "learning_rate": 0.06,
    "num_leaves": 6,
    "feature_fraction": 0.1,
    "extra_trees": True,
    "max_bin": 31,
    "bin_construct_sample_cnt": 5_000,
    "lambda_l2": 10,
}
_ROUNDS = 250
_RAISING = re.compile(
    r"flow|importance|above|extent|limit|lanes|dual|ref|_met|count|(stroke|street)_length"
)
"""More of these attributes can only speak for a higher class."""
_UNITS, _STEPS, _BATCH, _RATE = 96, 800, 256, 6e-3
_NOISE = 1.3
"""In standard deviations, added to every input in training, so that none is relied on alone."""
_ROWS_AT_ONCE = 1 << 16


@dataclass(frozen=True)
class Judge:
    """Trees that tell motorways and grade the other roads on one scale, and a perceptron."""

    motorway: boosting.Booster
    grade: boosting.Booster
    cuts: Floats
    """Added to a grade: the log odds of primary, of secondary or above, of tertiary or above."""
    perceptron: Perceptron
    mean: Floats
    scale: Floats
    shares: Floats
    """Of each class among the examples."""

    @classmethod
    def fit(cls, examples: Examples, names: list[str], seed: int) -> "Judge":
        random, classes = np.random.default_rng(seed), examples.classes
        counts = np.bincount(classes, minlength=len(CLASSES))
        weight = counts[classes] ** -_BALANCE
        weight /= weight.mean()
        settings = _TREES | {
            "min_data_in_leaf": min(200, len(classes) // 50 + 1),
            "monotone_constraints": [int(bool(_RAISING.search(name))) for name in names],
        }

        def trees(rows: Ints, label: Ints, start: Floats | None = None) -> boosting.Booster:
            data = boosting.Dataset(
                examples.attributes[rows], label, weight=weight[rows], init_score=start
            )
            return boost(settings, data.set_feature_name(names), None, _ROUNDS, seed)

        # Each example is asked about one cut, so one set of trees has to serve all three.
        masses = np.bincount(classes, weight, len(CLASSES))[1:] + 1e-3
        above = np.cumsum(masses)[:-1]
        cuts = 2 * np.log(above / (masses.sum() - above))
        graded = np.tile(np.flatnonzero(classes > 0), 2)
        cut = random.integers(len(cuts), size=len(graded))
        mean, spread = examples.attributes.mean(axis=0), examples.attributes.std(axis=0)
        scale = np.divide(1, spread, out=np.zeros_like(spread), where=spread > 1e-3)
        return cls(
            trees(np.arange(len(classes)), (classes == 0).astype(int)),
            trees(graded, (classes[graded] <= cut + 1).astype(int), cuts[cut]),
            cuts,
            _fit_perceptron(_standard(examples.attributes - mean, scale), classes, weight, random),
            mean,
            scale,
            counts / len(classes),
        )

    def probabilities(self, view: Survey) -> Floats:
        """[pieces, classes]; even for a piece that is not a street."""
        if view.table.columns != self.grade.feature_name():
            raise ModelError("This model was fitted on other road attributes. Fit it again.")
        result = np.ones((len(view.table), len(CLASSES)), np.float32) * (self.shares > 0)
        pieces = np.flatnonzero(view.streets.kept)
        for rows in np.split(pieces, range(_ROWS_AT_ONCE, len(pieces), _ROWS_AT_ONCE)):
            values = view.table[rows].to_numpy(order="c")
            motorway = apply(self.motorway, values)[:, None]
            grade = np.asarray(apply(self.grade, values)).clip(1e-9, 1 - 1e-9)[:, None]
            at_least = expit(np.log(grade / (1 - grade)) + self.cuts)
            by_trees = with_motorway(motorway, at_least)
            by_perceptron = self.perceptron.probabilities(_standard(values - self.mean, self.scale))
            result[rows] *= 1.5 * by_trees + by_perceptron + 1e-6
        return np.asarray(result / result.sum(axis=1, keepdims=True))

    def save(self, folder: Path) -> None:
        folder.mkdir()
        save_trees(self.motorway, folder / "motorway.txt")
        save_trees(self.grade, folder / "grade.txt")
        arrays = {"cuts": self.cuts, "mean": self.mean, "scale": self.scale, "shares": self.shares}
        (folder / "weights.safetensors").write_bytes(save(arrays | self.perceptron._asdict()))

    @classmethod
    def load(cls, folder: Path) -> "Judge":
        arrays = load_file(folder / "weights.safetensors")
        return cls(
            load_trees(folder / "motorway.txt"),
            load_trees(folder / "grade.txt"),
            arrays["cuts"],
            Perceptron(*(arrays[name] for name in Perceptron._fields)),
            *(arrays[name] for name in ("mean", "scale", "shares")),
        )


def _standard(centred: Floats, scale: Floats) -> Floats:
    return np.asarray((centred * scale).clip(-3, 3))


def _fit_perceptron(
    inputs: Floats, classes: Ints, weight: Floats, random: np.random.Generator
) -> Perceptron:
    steps = min(_STEPS, 100 + len(classes) // 20)
    batches = iter(random.choice(len(classes), (steps, _BATCH), p=weight / weight.sum()))
    noise = _NOISE * random.standard_normal((64 * _BATCH, inputs.shape[1]), np.float32)

    def batch() -> tuple[Floats, Ints]:
        rows = next(batches)
        return inputs[rows] + noise[random.integers(len(noise), size=_BATCH)], classes[rows]

    start = Perceptron.untrained(inputs.shape[1], _UNITS, len(CLASSES), int(random.integers(2**31)))
    return start.trained(batch, steps, _RATE)
