"""The default method: a prior from the classes, corrected by labels street by street."""

from typing import NamedTuple

import numpy as np
import polars as pl
from scipy.optimize import minimize
from scipy.sparse import csr_array, hstack
from scipy.sparse.csgraph import dijkstra
from scipy.special import log_softmax, softmax

from waylore._core.arrays import Bools, Floats, Ints
from waylore._core.boosting import TrainingRows, boost
from waylore.city import City
from waylore.roads.alignment.placement import Crosswalk
from waylore.roads.alignment.prior import ClassPrior
from waylore.roads.alignment.problem import AlignmentProblem
from waylore.roads.features import road_features
from waylore.roads.graph import cached_on_city, components
from waylore.roads.labels import SPLIT_KINDS, folds
from waylore.roads.streets import street_network, text_codes

_EFFECT_SCALES = {"tag": 0.5, "link": 4.0, "way": 0.5}
"""Prior standard deviations of the effects, where not 1. Agencies differ most on ramps."""
_SOURCE_SCALES = {"levels": 0.5, "votes": 1.5}
"""The same for a whole class of the map. Levels have already been weighted by the labels."""
_TREES_FROM = 100
_TREES_EQUAL_AT = 400
"""The number of labels at which the trees weigh as much as the regression."""

_FAR_M = 3000
_NEAR_M = 30
_TRAINING_ROWS = 400_000
_BATCH_ROWS = 200_000
_ROUNDS = 100
_TREE_SETTINGS = {
    "objective": "binary",
    "learning_rate": 0.1,
    "num_leaves": 15,
    "feature_fraction": 0.4,
    "max_bin": 63,
    "lambda_l2": 5,
}


class StreetModel:
    """The regression and the trees, blended. Each call fits them anew to a set of labels."""

    def __init__(self, problem: AlignmentProblem) -> None:
        self._problem, groups = problem, find_groups(problem.city)[0]
        effects = [
            indicators(g) * _EFFECT_SCALES.get(name, 1) for name, g in groups._asdict().items()
        ]
        scale = _SOURCE_SCALES["levels" if isinstance(problem.reading, Crosswalk) else "votes"]
        self._design = hstack([indicators(problem.source) * scale, *effects], "csr")
        self._prior = ClassPrior(problem, groups.street)

    def __call__(self, labels: Ints) -> Floats:
        """Each piece's probability of each class, after learning the labels that are not -1."""
        problem, count, wanted = self._problem, (labels >= 0).sum(), np.flatnonzero(labels < 0)
        classes = len(problem.targets)
        learned = fit_effects(np.log(self._prior(labels)), self._design, labels)
        if count >= _TREES_FROM and len(wanted):
            by_trees = tree_probabilities(problem.city, labels, classes, wanted, problem.seed)
            learned[wanted] += (by_trees - learned[wanted]) * count / (count + _TREES_EQUAL_AT)
        if not count:
            return learned
        omitted = _omission_probability(problem, labels)[:, None]
        return np.asarray(learned + (self._prior.unlabelled - learned) * omitted)


def _omission_probability(problem: AlignmentProblem, labels: Ints) -> Floats:
    """For each piece, the probability that it is unlabelled because the layer omits its class.

    Many layers list only the classified roads. The few residential streets in such a layer are
    collectors, which says nothing of the rest. This is detected as a pseudo-label that no line has,
    on a class of the map that is labelled less often than the others.
    """
    known, group = labels >= 0, problem.source + 1
    omitted = (problem.pseudo_labels >= 0) & ~np.isin(problem.pseudo_labels, labels[known])
    usual = known[~omitted].sum() / max((~omitted).sum(), 1)
    coverage = (np.bincount(group, known) + 1) / (np.bincount(group) * usual + 1)
    return np.asarray(omitted * np.maximum(1 - coverage, 0)[group])


class PieceGroups(NamedTuple):
    """Groups whose pieces tend to share a class. Each is a number from 0 per piece, or -1."""

    tag: Ints
    """The map's class, with link roads numbered separately."""
    link: Ints
    network: Ints
    """The letters of the route number: I, US, A, EN."""
    street: Ints
    street_tag: Ints
    """The parts of a street that have one class on the map."""
    stroke: Ints
    run: Ints
    """Pieces that follow one another with no change of name or class."""
    way: Ints


@cached_on_city
def find_groups(city: City) -> tuple[PieceGroups, list[csr_array]]:
    """The groups, and three sparse matrices of metres between the midpoints of adjacent pieces.

    Their paths run along a street; along a street within one class of the map; and along any roads
    of one class.
    """
    streets, pieces = street_network(city), city.pieces
    graph, way, ref = streets.graph, streets.tags.way, streets.tags.ref - 1
    tag, network = (
        pieces.select(text_codes(text) - 1).to_series().to_numpy()
        for text in (pl.col("highway"), pl.col("ref").str.extract(r"^(\pL+)"))
    )
    first, second = graph.edges
    link = pieces["link"].to_numpy()

    def same(group: Ints) -> Bools:
        return np.asarray((group[first] == group[second]) & (group[first] >= 0))

    on_street = same(streets.street) | same(way) | (same(ref) & same(tag))
    on_street |= link[first] & link[second]
    on_run = on_street & same(tag)
    apart_m = (graph.length_m[first] + graph.length_m[second]) / 2
    groups = PieceGroups(
        tag,
        np.where(link, 0, -1),
        network,
        streets.street,
        np.unique(streets.street * (tag.max() + 2) + tag + 1, return_inverse=True)[1],
        streets.stroke,
        components(graph.size, first[on_run], second[on_run]),
        way,
    )
    return groups, [
        csr_array((apart_m[kept], (first[kept], second[kept])), shape=(graph.size,) * 2)
        for kept in (on_street, on_run, same(tag))
    ]


def indicators(group: Ints) -> csr_array:
    """A sparse one-hot encoding of each piece's group; -1 gives a row of zeros."""
    rows = np.flatnonzero(group >= 0)
    return csr_array((np.ones(len(rows)), (rows, group[rows])), (len(group), group.max() + 1))


def fit_effects(prior_logits: Floats, design: csr_array, labels: Ints) -> Floats:
    """Probabilities from a logistic regression with `prior_logits` as offsets.

    The weights are the MAP estimate under a standard normal prior, so the scale of a column of
    `design` sets how far it can move the logits. scikit-learn's regression takes no offsets.
    """
    known, classes = np.flatnonzero(labels >= 0), prior_logits.shape[1]
    if not len(known):
        return np.asarray(softmax(prior_logits, axis=1))
    used = np.unique(design[known].indices)
    inputs, offset = design[known][:, used], prior_logits[known]
    one_hot = np.eye(classes)[labels[known]]
    # Preconditioning for L-BFGS: the columns' counts of labelled rows differ a thousandfold.
    scale = 1 / np.sqrt(1 + 0.1 * inputs.power(2).sum(axis=0))[:, None]

    def loss(flat: Floats) -> tuple[float, Floats]:
        weights = flat.reshape(-1, classes) * scale
        logs = log_softmax(inputs @ weights + offset, axis=1)
        gradient = inputs.T @ (np.exp(logs) - one_hot) + weights
        return (weights**2).sum() / 2 - (logs * one_hot).sum(), (gradient * scale).ravel()

    start, options = np.zeros(len(used) * classes), {"maxiter": 200, "ftol": 1e-5}
    best = minimize(loss, start, jac=True, method="L-BFGS-B", options=options)
    weights = best.x.reshape(-1, classes) * scale
    return np.asarray(softmax(design[:, used] @ weights + prior_logits, axis=1))


def tree_probabilities(city: City, labels: Ints, classes: int, wanted: Ints, seed: int) -> Floats:
    """[wanted, classes], from boosted trees on the road features and the nearby labels.

    One binary model scores every class, so rare classes learn from common ones. A training piece
    must not see its own label, so labels are hidden a fold at a time: at random, and by blocks to
    imitate pieces with no label nearby.
    """
    known, random = np.flatnonzero(labels >= 0), np.random.default_rng(seed)
    inputs, targets = [], []
    for kind in SPLIT_KINDS:
        fold = folds(city, known, kind, int(random.integers(2**31)))
        for number in np.unique(fold):
            shown = labels.copy()
            shown[known[fold == number]] = -1
            hidden = random.permutation(known[fold == number])[: _TRAINING_ROWS // 10 // classes]
            inputs.append(_GroupFeatures(city, shown, classes).rows(hidden))
            targets.append((labels[hidden, None] == np.arange(classes)).ravel())
    dataset = TrainingRows(np.vstack(inputs), np.hstack(targets), categorical_feature=[0, 1])
    trees = boost(_TREE_SETTINGS, dataset, None, _ROUNDS, seed)
    group_features = _GroupFeatures(city, labels, classes)
    batches = np.array_split(wanted, 1 + len(wanted) * classes // _BATCH_ROWS)
    scores = np.hstack([trees.predict(group_features.rows(b)) for b in batches]).reshape(
        -1, classes
    )
    return np.asarray(scores / scores.sum(axis=1, keepdims=True))


class _GroupFeatures:
    """Per class: the distance to its nearest label along each path, and its share in each group."""

    def __init__(self, city: City, labels: Ints, classes: int) -> None:
        self._city, self._classes = city, classes
        self._groups, all_paths = find_groups(city)
        members = [np.flatnonzero(labels == label) for label in range(classes)]
        self._distances_m = [
            np.column_stack(
                [dijkstra(paths, indices=m, min_only=True, limit=_FAR_M) for m in members]
            ).astype(np.float32)
            for paths in all_paths
        ]
        self._counts = []
        for group in self._groups:
            seen, size = (labels >= 0) & (group >= 0), (group.max() + 2) * classes
            counts = np.bincount(group[seen] * classes + labels[seen], minlength=size)
            self._counts.append(counts.reshape(-1, classes).astype(np.float32))  # -1 has a row of 0

    def rows(self, pieces: Ints) -> Floats:
        """A row for each of these pieces and each class."""
        groups, columns = self._groups, []
        for distances_m in self._distances_m:
            own_m = np.minimum(distances_m[pieces], _FAR_M) + _NEAR_M
            first_m, second_m = np.hsplit(np.sort(own_m)[:, :2], 2)
            columns += [own_m, np.where(own_m == first_m, second_m, first_m) / own_m]
        with np.errstate(invalid="ignore"):
            for group, counts in zip(groups, self._counts, strict=True):
                columns.append(counts[group[pieces]] / counts[group[pieces]].sum(1, keepdims=True))
        coded = [groups.tag[pieces], groups.network[pieces] + 1, groups.link[pieces]]
        own = np.column_stack([*coded, road_features(self._city)[pieces].to_numpy()])
        return np.hstack(
            [
                np.repeat(own, self._classes, axis=0),
                np.tile(np.eye(self._classes), (len(pieces), 1)),
                np.column_stack([column.ravel() for column in columns]),
            ],
            dtype=np.float32,
        )
