"""Gradient-boosted trees: trained by LightGBM, and applied from LightGBM's text format.

This process never loads LightGBM. Training runs in another (`boosting_process.py`), and prediction
walks the trees in a kernel that gives the same numbers.
"""

import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from waylore._core import ragged
from waylore._core.arrays import Array, Bools, Floats, Ints
from waylore._core.boosting_process import train_apart
from waylore._core.display import progress
from waylore._core.jit import lean_kernel
from waylore._core.threads import JOBS, thread_map

_FEW_ROWS = 5_000
"""Below this a second thread gains little, and on a busy machine waiting for it costs minutes."""
_BLOCK_ROWS = 1_024
"""Rows that pass through one tree before the next, so that both stay in the processor's cache."""

_IDENTITY, _EXP, _SIGMOID, _SOFTMAX = range(4)
_INVERSE_LINKS = {
    **dict.fromkeys(("regression", "regression_l1", "huber", "quantile"), _IDENTITY),
    "gamma": _EXP,
    "binary sigmoid:1": _SIGMOID,
    "multiclass": _SOFTMAX,
}
_CATEGORICAL, _DEFAULT_LEFT, _ZERO_IS_MISSING, _NAN_IS_MISSING = 1, 2, 4, 8
"""The bits of a split's `decision_type`."""


@dataclass(frozen=True, eq=False)
class TrainingRows:
    """Features and labels to train on. The fields are the arguments of `lightgbm.Dataset`."""

    data: Array
    label: Array
    weight: Array | None = None
    init_score: Array | None = None
    feature_name: list[str] | Literal["auto"] = "auto"
    categorical_feature: list[int] | Literal["auto"] = "auto"


class _Trees(NamedTuple):
    """The splits and leaves of all trees. A node below zero is the leaf `~node`."""

    root: Ints
    feature: Ints
    threshold: Floats
    """For a categorical split, the number of its bitset."""
    is_categorical: Bools
    nan_goes_left: Bools
    children: Ints
    """[splits, 2]: left and right."""
    leaf_value: Floats
    bitsets: Ints
    """The categories that go left, 32 to a word."""
    bitset_offsets: Ints


class Booster:
    """A trained model, given as the text of `lightgbm.Booster.model_to_string`."""

    def __init__(self, text: str) -> None:
        self.text = text
        self._fields: dict[str, list[str]] = {}
        for name, value in re.findall(r"^(\w+)=(.*)$", text, re.MULTILINE):
            self._fields.setdefault(name, []).append(value)
        self._inverse_link = _INVERSE_LINKS[self._fields["objective"][0].split(" num_class")[0]]
        self._trees = _parse_trees(self._fields)
        self._width, self._classes = len(self.feature_name()), int(self._fields["num_class"][0])

    def num_trees(self) -> int:
        return len(self._trees.root)

    def feature_name(self) -> list[str]:
        return self._fields["feature_names"][0].split(" ")

    def predict(self, features: Array) -> Floats:
        """[rows], or [rows, classes] for a multiclass model."""
        if features.shape[1:] != (self._width,):
            raise ValueError(f"Expected {self._width} features, not {features.shape}.")
        precision = np.float64 if features.dtype == np.float64 else np.float32  # as in LightGBM
        output = np.zeros((len(features), self._classes))

        def predict_block(start: int) -> None:
            rows = slice(start, start + _BLOCK_ROWS)
            block = np.array(features[rows], precision, order="C").astype(np.float64, copy=False)
            _predict(self._trees, self._inverse_link, block, output[rows])

        thread_map(predict_block, range(0, len(features), _BLOCK_ROWS), JOBS.get())
        return output if output.shape[1] > 1 else output[:, 0]


def boost(
    settings: dict[str, Any],
    train: TrainingRows,
    validation: TrainingRows | None,
    rounds: int,
    seed: int,
    patience: int = 30,
) -> Booster:
    """Train for up to `rounds` rounds, repeatably, with early stopping on any validation data."""
    fixed = {"seed": seed, "deterministic": True, "force_col_wise": True, "verbose": -1}
    threads = 1 if len(train.label) < _FEW_ROWS else JOBS.get() or 0
    job = {
        "settings": fixed | settings | {"num_threads": threads},
        "train": vars(train),
        "validation": None if validation is None else vars(validation),
        "rounds": rounds,
        "patience": patience,
    }
    with progress("Growing trees", rounds) as advance:
        return Booster(train_apart(job, lambda: advance(1)))


def save_trees(trees: Booster, path: Path) -> None:
    """Write a model in LightGBM's text format."""
    path.write_text(trees.text, encoding="utf-8")


def load_trees(path: Path) -> Booster:
    """Read what `save_trees` wrote."""
    return Booster(path.read_text(encoding="utf-8"))


def _parse_trees(fields: dict[str, list[str]]) -> _Trees:
    """Join the trees' lines, and number their splits, leaves and bitsets across all trees."""

    def numbers(name: str, dtype: DTypeLike = np.int64) -> Array:
        return np.array(" ".join(fields.get(name, ())).split(), dtype)

    kind, leaves = numbers("decision_type"), numbers("num_leaves")
    if (kind & _ZERO_IS_MISSING).any() or numbers("is_linear").any():
        raise ValueError("Linear trees and `zero_as_missing` are not supported.")
    first_split, first_leaf = ragged.offsets_from(leaves - 1), ragged.offsets_from(leaves)
    tree, is_categorical = ragged.owners(first_split), kind & _CATEGORICAL > 0
    threshold = numbers("threshold", np.float64)
    threshold[is_categorical] += ragged.offsets_from(numbers("num_cat"))[tree[is_categorical]]
    children = np.column_stack([numbers("left_child"), numbers("right_child")])
    children += np.where(children < 0, -first_leaf[tree, None], first_split[tree, None])
    words = np.diff(numbers("cat_boundaries"))  # below zero where a new tree begins
    return _Trees(
        root=np.where(leaves > 1, first_split[:-1], ~first_leaf[:-1]),
        feature=numbers("split_feature", np.uint32),
        threshold=threshold,
        is_categorical=is_categorical,
        # A split that met no NaN in training takes it for zero.
        nan_goes_left=np.where(kind & _NAN_IS_MISSING, kind & _DEFAULT_LEFT > 0, threshold >= 0),
        children=children,
        leaf_value=numbers("leaf_value", np.float64),
        bitsets=numbers("cat_threshold"),
        bitset_offsets=ragged.offsets_from(words[words > 0]),
    )


@lean_kernel
def _predict(trees: _Trees, inverse_link: int, features: Floats, output: Floats) -> None:
    for tree in range(len(trees.root)):
        column = tree % output.shape[1]
        for row in range(len(features)):
            node = trees.root[tree]
            while node >= 0:
                goes_left = _goes_left(trees, node, features[row, trees.feature[node]])
                node = trees.children[node, 0 if goes_left else 1]
            output[row, column] += trees.leaf_value[~node]
    for row in range(len(output)):
        _apply_inverse_link(inverse_link, output[row])


@lean_kernel
def _goes_left(trees: _Trees, split: int, value: float) -> Any:
    if not trees.is_categorical[split]:
        return trees.nan_goes_left[split] if math.isnan(value) else value <= trees.threshold[split]
    bitset = int(trees.threshold[split])
    start, end = trees.bitset_offsets[bitset], trees.bitset_offsets[bitset + 1]
    if not -1 < value < 32 * (end - start):
        return False
    return trees.bitsets[start + int(value) // 32] >> int(value) % 32 & 1 == 1


@lean_kernel
def _apply_inverse_link(inverse_link: int, scores: Floats) -> None:
    """In place. `math.exp` rounds as LightGBM does, which NumPy's vectorised `exp` does not."""
    if inverse_link == _EXP:
        scores[0] = math.exp(scores[0])
    elif inverse_link == _SIGMOID:
        scores[0] = 1 / (1 + math.exp(-scores[0]))
    elif inverse_link == _SOFTMAX:
        highest, total = -math.inf, 0.0
        for score in scores:
            highest = max(highest, score)
        for label in range(len(scores)):
            scores[label] = math.exp(scores[label] - highest)
            total += scores[label]
        for label in range(len(scores)):
            scores[label] /= total
