"""The base classifier, which predicts a piece's class from its features, and its training data."""

import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import polars as pl
from safetensors.numpy import load_file, save
from scipy.special import expit

from waylore._core.arrays import Floats, Ints
from waylore._core.boosting import Booster, TrainingRows, boost, load_trees, save_trees
from waylore.city import City
from waylore.errors import ModelError
from waylore.roads.features import feature_table, road_features
from waylore.roads.graph import cached_on_city
from waylore.roads.labels import CLASSES, NO_CLASS, is_street, scored_pieces, tagged_classes
from waylore.roads.mlp import MLPWeights, initial_weights, train_mlp
from waylore.roads.streets import StreetNetwork

_BALANCE = 0.8
"""Class weights are inverse frequency to this power, since macro-F1 counts all classes equally."""
_TREE_SETTINGS = {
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
_MONOTONE = re.compile(
    r"flow|importance|above|extent|limit|lanes|dual|ref|_met|count|(stroke|street)_length"
)
"""Features with a monotone constraint: a higher value never lowers the class."""
_UNITS, _STEPS, _BATCH, _RATE = 96, 800, 256, 6e-3
_NOISE = 1.3
"""Standard deviations of Gaussian noise on the MLP's inputs, so that it relies on no single one."""
_PREDICTION_BATCH = 1 << 16
_SAVED_KEYS = {"thresholds": "cuts", "mean": "mean", "scale": "scale", "shares": "shares"}

LOCAL = CLASSES.index("local")

_DETAIL = ("maxspeed_kmh", "lanes")
_LINES_ONLY = (*_DETAIL, "ref", "tagged_oneway", "bridge", "tunnel", "roundabout")
_ALL_STREETS_MASKS = {(): 0.4, _DETAIL: 0.25, (*_DETAIL, "ref", "name"): 0.25, _LINES_ONLY: 0.1}
_MAIN_ROADS_MASKS = {(): 0.4, (*_DETAIL, "ref"): 0.2, _LINES_ONLY: 0.4}
"""The tags that each augmentation hides, and its share of the examples."""
_MAX_DRAWS_PER_PIECE = 3
_MAX_EXAMPLES = 120_000
_MIN_MAIN_PIECES = 200
_MIN_LOCAL_SHARE = 0.02


@dataclass(frozen=True)
class BaseClassifier:
    """Trees that detect motorways, ordinal trees for the other classes, and an MLP, averaged.

    All are strongly regularised: most of what separates one city's primary roads from its secondary
    roads does not hold in another.
    """

    motorway: Booster
    ordinal: Booster
    thresholds: Floats
    """Offsets from the ordinal score to the log odds of at least primary, secondary, tertiary."""
    mlp: MLPWeights
    mean: Floats
    scale: Floats
    shares: Floats
    """The share of each class among the training examples."""

    @classmethod
    def fit(cls, inputs: Floats, classes: Ints, names: list[str], seed: int) -> "BaseClassifier":
        random = np.random.default_rng(seed)
        counts = np.bincount(classes, minlength=len(CLASSES))
        weight = counts[classes] ** -_BALANCE
        weight /= weight.mean()
        settings = _TREE_SETTINGS | {
            "min_data_in_leaf": min(200, len(classes) // 50 + 1),
            "monotone_constraints": [int(bool(_MONOTONE.search(name))) for name in names],
        }

        def trees(rows: Ints, label: Ints, start: Floats | None = None) -> Booster:
            data = TrainingRows(inputs[rows], label, weight[rows], start, names)
            return boost(settings, data, None, _ROUNDS, seed)

        # Each example is compared with one random threshold, so all three share one set of trees.
        masses = np.bincount(classes, weight, len(CLASSES))[1:] + 1e-3
        above = np.cumsum(masses)[:-1]
        thresholds = 2 * np.log(above / (masses.sum() - above))
        ranked = np.tile(np.flatnonzero(classes > 0), 2)
        threshold = random.integers(len(thresholds), size=len(ranked))
        mean, spread = inputs.mean(axis=0), inputs.std(axis=0)
        scale = np.divide(1, spread, out=np.zeros_like(spread), where=spread > 1e-3)
        return cls(
            trees(np.arange(len(classes)), (classes == 0).astype(int)),
            trees(ranked, (classes[ranked] <= threshold + 1).astype(int), thresholds[threshold]),
            thresholds,
            _fit_mlp(_standardise(inputs - mean, scale), classes, weight, random),
            mean,
            scale,
            counts / len(classes),
        )

    def probabilities(self, city: City) -> Floats:
        """[pieces, classes]; uniform for a piece that is not a street."""
        table = road_features(city)
        if table.columns != self.ordinal.feature_name():
            raise ModelError("This model was fitted on other road features. Fit it again.")
        result = np.ones((len(table), len(CLASSES)), np.float32) * (self.shares > 0)
        pieces = np.flatnonzero(is_street(city))
        for rows in np.split(pieces, range(_PREDICTION_BATCH, len(pieces), _PREDICTION_BATCH)):
            values = table[rows].to_numpy(order="c")
            motorway = self.motorway.predict(values)[:, None]
            ordinal = self.ordinal.predict(values).clip(1e-9, 1 - 1e-9)[:, None]
            at_least = expit(np.log(ordinal / (1 - ordinal)) + self.thresholds)
            by_trees = with_motorway(motorway, at_least)
            by_mlp = self.mlp.probabilities(_standardise(values - self.mean, self.scale))
            result[rows] *= 1.5 * by_trees + by_mlp + 1e-6
        return np.asarray(result / result.sum(axis=1, keepdims=True))

    def save(self, folder: Path) -> None:
        folder.mkdir()
        save_trees(self.motorway, folder / "motorway.txt")
        save_trees(self.ordinal, folder / "grade.txt")
        arrays = {key: getattr(self, field) for field, key in _SAVED_KEYS.items()}
        (folder / "weights.safetensors").write_bytes(save(arrays | self.mlp._asdict()))

    @classmethod
    def load(cls, folder: Path) -> "BaseClassifier":
        arrays = load_file(folder / "weights.safetensors")
        return cls(
            load_trees(folder / "motorway.txt"),
            load_trees(folder / "grade.txt"),
            mlp=MLPWeights(*(arrays[name] for name in MLPWeights._fields)),
            **{field: arrays[key] for field, key in _SAVED_KEYS.items()},
        )


def with_motorway(motorway: Floats, at_least: Floats) -> Floats:
    """[pieces, classes], from P(motorway) and the cumulative probabilities of the other classes."""
    others = (1 - motorway) * np.diff(at_least, prepend=0, append=1)
    return np.hstack([motorway, others], dtype=np.float32)


def _standardise(centred: Floats, scale: Floats) -> Floats:
    return np.asarray((centred * scale).clip(-3, 3))


def _fit_mlp(
    inputs: Floats, classes: Ints, weight: Floats, random: np.random.Generator
) -> MLPWeights:
    # Drawing rows from a pool of noise is much faster than drawing new noise for every step.
    noise = _NOISE * random.standard_normal((64 * _BATCH, inputs.shape[1]), np.float32)
    chances = weight / weight.sum()

    def sample(count: int) -> tuple[Floats, Ints]:
        rows = random.choice(len(classes), count, p=chances)
        return inputs[rows] + noise[random.integers(len(noise), size=count)], classes[rows]

    start = initial_weights(inputs.shape[1], _UNITS, len(CLASSES), int(random.integers(2**31)))
    return train_mlp(start, sample, min(_STEPS, 100 + len(classes) // 20), _BATCH, _RATE)


def augmented_examples(
    training: list[tuple[City, Ints]], main_only: bool, seed: int
) -> tuple[Floats, Ints]:
    """Features and classes of some `scored_pieces` of each city, with tags hidden at random.

    Maps differ most in which tags they lack. Without this augmentation, a model trained on a fully
    tagged city takes a missing ref or name as a sign of a minor road. With `main_only`, features
    are measured as if no local street were mapped.
    """
    random, inputs, labels = np.random.default_rng(seed), [], []
    draws = min(_MAX_DRAWS_PER_PIECE, _MAX_EXAMPLES / sum(len(rows) for _, rows in training))
    for city, rows in (pair for pair in training if len(pair[1])):
        classes, scored = tagged_classes(city), scored_pieces(city)
        drop_local = main_only and not lacks_local_streets(city)
        for hidden, share in (_MAIN_ROADS_MASKS if main_only else _ALL_STREETS_MASKS).items():
            table = _augmented_table(city, drop_local, hidden)
            drawn = random.permutation(rows)[: int(np.ceil(len(rows) * share * draws))]
            inputs.append(table[np.searchsorted(scored, drawn)].to_numpy(order="c"))
            labels.append(classes[drawn])
    return np.concatenate(inputs), np.concatenate(labels)


def lacks_local_streets(city: City) -> bool:
    """Whether a map has only main roads, so that the lowest of them would rank like local streets.

    Like `is_street`, this uses the tags to tell what the map contains, not to classify any road.
    """
    classes = tagged_classes(city)[is_street(city)]
    main = classes[(classes != NO_CLASS) & (classes != LOCAL)]
    enough = len(main) >= _MIN_MAIN_PIECES and len(np.unique(main)) > 2
    return enough and not may_have_local_streets(city)


def may_have_local_streets(city: City) -> bool:
    """Whether at least 2% of streets are tagged local, or most are not tagged as main roads."""
    classes = tagged_classes(city)[is_street(city)]
    local, untagged = np.mean(classes == LOCAL), np.mean(classes == NO_CLASS)
    return bool(local >= _MIN_LOCAL_SHARE or local + untagged > 0.5)


@cached_on_city
def _augmented_table(city: City, main_only: bool, hidden: tuple[str, ...]) -> pl.DataFrame:
    """The features of the `scored_pieces` under one augmentation."""
    kept = is_street(city) & ((tagged_classes(city) != LOCAL) | (not main_only))
    if main_only or hidden:
        return feature_table(StreetNetwork(city, kept, hidden))[scored_pieces(city)]
    return road_features(city)[scored_pieces(city)]
