"""The base classifier, which predicts a piece's class from its features, and its training data."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import polars as pl
from safetensors.numpy import load_file, save
from scipy.special import expit, logit

from waylore._core.arrays import Floats, Ints
from waylore._core.boosting import Booster, TrainingRows, boost, load_trees, save_trees
from waylore.city import City
from waylore.errors import ModelError
from waylore.roads.classes.ref_features import class_features, with_ref_features
from waylore.roads.features import feature_table
from waylore.roads.graph import cached_on_city
from waylore.roads.labels import CLASSES, NO_CLASS, is_street, scored_pieces, tagged_classes
from waylore.roads.mlp import MLPWeights, initial_weights, train_mlp
from waylore.roads.streets import StreetNetwork

_BALANCE, _RARE_SHARE = 0.8, 0.02
"""A map's classes are drawn by inverse frequency to this power, since macro-F1 counts all alike.
A class below the rare share is drawn as if it had that share."""
_TREE_SETTINGS = {
    "objective": "binary",
    "learning_rate": 0.08,
    "feature_fraction": 0.12,
    "extra_trees": True,
    "max_bin": 31,
    "bin_construct_sample_cnt": 5_000,
    "lambda_l2": 10,
}
_MOTORWAY_ROUNDS, _ORDINAL_ROUNDS = 130, 230
_MAPS, _LEAVES = (1, 8), (6, 20)
"""More maps support larger trees, and less noise on the MLP's inputs."""
_MONOTONE = re.compile(
    r"flow|importance|above|extent|limit|lanes|dual|ref|_met|count|(stroke|street)_length"
)
"""Features with a monotone constraint: a higher value never lowers the class."""
_UNITS, _STEPS, _BATCH, _RATE = 96, 800, 256, 6e-3
_NOISE = (1.3, 0.9)
"""Standard deviations of Gaussian noise on the MLP's inputs, so that it relies on no single one."""
_PREDICTION_BATCH = 1 << 16
_SAVED_KEYS = {"thresholds": "cuts", "mean": "mean", "scale": "scale", "shares": "shares"}

LOCAL = CLASSES.index("local")

_DETAIL = ("maxspeed_kmh", "lanes")
_LINES_ONLY = (*_DETAIL, "ref", "tagged_oneway", "bridge", "tunnel", "roundabout")
_ALL_STREETS_MASKS = {(): 0.5, _DETAIL: 0.25, (*_DETAIL, "ref", "name"): 0.15, _LINES_ONLY: 0.1}
_MAIN_ROADS_MASKS = {(): 0.4, (*_DETAIL, "ref"): 0.2, _LINES_ONLY: 0.4}
"""The tags that each augmentation hides, and its share of the examples."""
_MAX_DRAWS_PER_PIECE = 3
_MAX_EXAMPLES = 80_000
_MIN_MAIN_PIECES = 200
_MIN_LOCAL_SHARE = 0.02
_MANY_UNTAGGED_SHARE, _QUIET_SHARE = 0.1, 0.75
"""The second is the share of the untagged streets that are less important than the median tagged
one. Gaps in a map of main roads give about a half."""


class ClassExamples(NamedTuple):
    """Training rows, drawn so that the classes of each map are nearly balanced."""

    inputs: Floats
    classes: Ints
    source: Ints
    """Each row's map, numbered from 0."""
    shares: Floats
    """The share of each class before balancing, as a mean over the maps."""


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
    """The share of each class in the training maps."""
    maps: int
    """How many maps it learned from; 0 in a model of format 1, which does not say."""

    @classmethod
    def fit(cls, examples: ClassExamples, names: list[str], seed: int) -> "BaseClassifier":
        inputs, classes, source, shares = examples
        random, maps = np.random.default_rng(seed), int(source.max()) + 1
        settings = _TREE_SETTINGS | {
            "num_leaves": int(np.interp(maps, _MAPS, _LEAVES)),
            "min_data_in_leaf": min(200, len(classes) // 50 + 1),
            "monotone_constraints": [int(bool(_MONOTONE.search(name))) for name in names],
        }

        def trees(rows: Ints, label: Ints, rounds: int, start: Floats | None = None) -> Booster:
            data = TrainingRows(inputs[rows], label, None, start, names)
            return boost(settings, data, None, rounds, seed)

        # Each example is compared with one random threshold, so all three share one set of trees.
        # Each map has its own thresholds, so the trees learn the order and not a map's boundaries.
        own = np.stack([_thresholds(classes[source == number]) for number in range(maps)])
        ranked = np.tile(np.flatnonzero(classes > 0), 2 if maps == 1 else 1)
        threshold = random.integers(own.shape[1], size=len(ranked))
        at_least = (classes[ranked] <= threshold + 1).astype(int)
        mean, spread = inputs.mean(axis=0), inputs.std(axis=0)
        scale = np.divide(1, spread, out=np.zeros_like(spread), where=spread > 1e-3)
        noise = float(np.interp(maps, _MAPS, _NOISE))
        return cls(
            trees(np.arange(len(classes)), (classes == 0).astype(int), _MOTORWAY_ROUNDS),
            trees(ranked, at_least, _ORDINAL_ROUNDS, own[source[ranked], threshold]),
            _thresholds(classes),
            _fit_mlp(_standardise(inputs - mean, scale), classes, noise, random),
            mean,
            scale,
            shares,
            maps,
        )

    def probabilities(self, city: City) -> Floats:
        """[pieces, classes]; uniform for a piece that is not a street."""
        table, names = class_features(city), self.ordinal.feature_name()
        if not set(names) <= set(table.columns):
            raise ModelError("This model was fitted on other road features. Fit it again.")
        table = table[names]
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
        arrays["maps"] = np.array([self.maps])
        (folder / "weights.safetensors").write_bytes(save(arrays | self.mlp._asdict()))

    @classmethod
    def load(cls, folder: Path) -> "BaseClassifier":
        arrays = load_file(folder / "weights.safetensors")
        return cls(
            load_trees(folder / "motorway.txt"),
            load_trees(folder / "grade.txt"),
            mlp=MLPWeights(*(arrays[name] for name in MLPWeights._fields)),
            maps=int(arrays.get("maps", [0])[0]),
            **{field: arrays[key] for field, key in _SAVED_KEYS.items()},
        )


def with_motorway(motorway: Floats, at_least: Floats) -> Floats:
    """[pieces, classes], from P(motorway) and the cumulative probabilities of the other classes."""
    others = (1 - motorway) * np.diff(at_least, prepend=0, append=1)
    return np.hstack([motorway, others], dtype=np.float32)


def _thresholds(classes: Ints) -> Floats:
    totals = np.cumsum(np.bincount(classes, minlength=len(CLASSES))[1:] + 1e-3)
    return np.asarray(2 * logit(totals[:-1] / totals[-1]))


def _standardise(centred: Floats, scale: Floats) -> Floats:
    return np.asarray((centred * scale).clip(-3, 3))


def _fit_mlp(
    inputs: Floats, classes: Ints, spread: float, random: np.random.Generator
) -> MLPWeights:
    # Drawing rows from a pool of noise is much faster than drawing new noise for every step.
    noise = spread * random.standard_normal((64 * _BATCH, inputs.shape[1]), np.float32)

    def sample(count: int) -> tuple[Floats, Ints]:
        rows = random.integers(len(classes), size=count)
        return inputs[rows] + noise[random.integers(len(noise), size=count)], classes[rows]

    start = initial_weights(inputs.shape[1], _UNITS, len(CLASSES), int(random.integers(2**31)))
    return train_mlp(start, sample, min(_STEPS, 100 + len(classes) // 20), _BATCH, _RATE)


def augmented_examples(
    training: list[tuple[City, Ints]], main_only: bool, seed: int
) -> ClassExamples:
    """Features and classes of some `scored_pieces` of each city, with tags hidden at random.

    Maps differ most in which tags they lack. Without this augmentation, a model trained on a fully
    tagged city takes a missing ref or name as a sign of a minor road. With `main_only`, features
    are measured as if no local street were mapped.
    """
    random, parts, shares = np.random.default_rng(seed), [], []
    training = [pair for pair in training if len(pair[1])]
    sizes = np.array([len(rows) for _, rows in training])
    # A large map is still one country's way of tagging, so it counts by the root of its size.
    draws = np.minimum(_MAX_DRAWS_PER_PIECE * sizes, _MAX_EXAMPLES * sizes**0.5 / sum(sizes**0.5))
    for number, (city, rows) in enumerate(training):
        classes, places = tagged_classes(city)[rows], np.searchsorted(scored_pieces(city), rows)
        shares.append(np.bincount(classes, minlength=len(CLASSES)) / len(rows))
        chances = np.maximum(shares[-1], _RARE_SHARE)[classes] ** -_BALANCE
        drop_local = main_only and not lacks_local_streets(city)
        for hidden, share in (_MAIN_ROADS_MASKS if main_only else _ALL_STREETS_MASKS).items():
            drawn = _systematic_sample(chances, int(np.ceil(share * draws[number])), random)
            inputs = _augmented_table(city, drop_local, hidden)[places[drawn]].to_numpy(order="c")
            parts.append((inputs, classes[drawn], np.full(len(drawn), number)))
    inputs, classes, source = (np.concatenate(column) for column in zip(*parts, strict=True))
    return ClassExamples(inputs, classes, source, np.mean(shares, axis=0))


def _systematic_sample(chances: Floats, count: int, random: np.random.Generator) -> Ints:
    """Rows drawn in proportion to their `chances`, with as few repeats as those allow."""
    totals = np.cumsum(chances)
    marks = (np.arange(count) + random.random()) * totals[-1] / count
    return np.asarray(np.searchsorted(totals, marks))


def lacks_local_streets(city: City) -> bool:
    """Whether a map has only main roads, so that the lowest of them would rank like local streets.

    Like `is_street`, this uses the tags to tell what the map contains, not to classify any road.
    """
    classes = tagged_classes(city)[is_street(city)]
    main = classes[(classes != NO_CLASS) & (classes != LOCAL)]
    enough = len(main) >= _MIN_MAIN_PIECES and len(np.unique(main)) > 2
    return enough and not may_have_local_streets(city)


def may_have_local_streets(city: City) -> bool:
    """Whether 2% of streets are tagged local, most are untagged, or many quiet ones are."""
    streets = is_street(city)
    classes = tagged_classes(city)[streets]
    local, untagged = np.mean(classes == LOCAL), classes == NO_CLASS
    if local >= _MIN_LOCAL_SHARE or local + untagged.mean() > 0.5:
        return True
    if untagged.mean() < _MANY_UNTAGGED_SHARE:
        return False
    importance = class_features(city)["importance"].to_numpy()[streets]
    return bool(np.mean(importance[untagged] < np.median(importance[~untagged])) > _QUIET_SHARE)


@cached_on_city
def _augmented_table(city: City, main_only: bool, hidden: tuple[str, ...]) -> pl.DataFrame:
    """The features of the `scored_pieces` under one augmentation."""
    kept = is_street(city) & ((tagged_classes(city) != LOCAL) | (not main_only))
    if main_only or hidden:
        streets = StreetNetwork(city, kept, hidden)
        return with_ref_features(streets, feature_table(streets))[scored_pieces(city)]
    return class_features(city)[scored_pieces(city)]
