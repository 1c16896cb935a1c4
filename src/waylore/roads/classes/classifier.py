"""The road classifier, and the table of classes and suspect tags that it gives.

It adjusts the base classifier's probabilities by prior shift, smoothing and label propagation.
"""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import polars as pl
from safetensors.numpy import load_file, save
from scipy.special import expit, logit

from waylore._core.arrays import Array, Bools, Floats, Ints
from waylore._core.display import log
from waylore.city import City
from waylore.city.preparation import splitmix64
from waylore.errors import InputError, ModelError
from waylore.roads.classes.base_classifier import (
    LOCAL,
    BaseClassifier,
    augmented_examples,
    lacks_local_streets,
    may_have_local_streets,
    with_motorway,
)
from waylore.roads.classes.suggestions import suggested_highways
from waylore.roads.classes.ways import way_links
from waylore.roads.features import road_features
from waylore.roads.graph import cached_on_city, components, segment_table
from waylore.roads.labels import (
    CLASSES,
    NO_CLASS,
    check_streets,
    scored_pieces,
    stretches,
    tagged_classes,
)
from waylore.roads.streets import StreetNetwork, group_sum, street_network

_LABELS_FILE = "known.safetensors"
_SAME_PLACE_SHARE = 0.1
"""If more than this share of a map was in the training maps, it counts as the same place."""
ALL_STREETS, MAIN_ROADS = "all-streets", "main-roads"

_SUSPECT_BELOW = 0.03

_TYPICAL_SHARES = np.array([0.055, 0.15, 0.305])
"""Among streets other than motorways, the typical shares that are at least primary, secondary and
tertiary. Chosen on fifteen urban and rural maps in Europe and the Americas."""
_MAX_SHIFT_LOG_ODDS = 1.5

_SMOOTHING_STEPS = 6
_MOTORWAY = CLASSES.index("motorway")
_MIN_MOTORWAY_M, _SHORT_MOTORWAY_ODDS = 2000, 0.05
_PRIOR_WEIGHT_M = 200
"""The base classifier's prediction weighs as much as this length of labelled street."""
_MAX_VOTE_M = 150
_PROPAGATION_STEPS, _PRIOR_SHARE = 24, 0.06
"""Labels propagate for this many steps, and each step mixes in this share of the prior."""
_WAY_FOLDS = 8


class TooFewClassesError(InputError):
    """The training maps have fewer than two classes."""


@dataclass(frozen=True, eq=False)
class RoadClassifier:
    """Base classifiers and the training labels. It reads no class from the map that it predicts."""

    base_classifiers: dict[str, BaseClassifier]
    """One for maps of all streets and one for maps of main roads, if the training maps allowed."""
    keys: Array
    """The sorted keys of the training pieces, whose labels are `classes`."""
    classes: Ints

    @classmethod
    def fit(
        cls,
        cities: Sequence[City],
        seed: int = 0,
        pieces: Sequence[Ints] | None = None,
        kinds: Sequence[str] = (ALL_STREETS, MAIN_ROADS),
    ) -> "RoadClassifier":
        """Learn from the `scored_pieces` of each city, or from those of them in `pieces`."""
        for city in cities:
            check_streets(city)
        chosen = [scored_pieces(city) for city in cities] if pieces is None else pieces
        base_classifiers = {}
        for kind in kinds:
            training = [
                (city, rows[tagged_classes(city)[rows] != LOCAL] if kind == MAIN_ROADS else rows)
                for city, rows in zip(cities, chosen, strict=True)
                if kind == MAIN_ROADS or not lacks_local_streets(city)
            ]
            present = {c for city, rows in training for c in np.unique(tagged_classes(city)[rows])}
            if len(present) > 1:
                names = road_features(cities[0]).columns
                examples = augmented_examples(training, kind == MAIN_ROADS, seed)
                base_classifiers[kind] = BaseClassifier.fit(*examples, names, seed)
        if not base_classifiers:
            raise TooFewClassesError(
                "Learning road classes needs roads of at least two of them: motorway, primary, "
                "secondary, tertiary and local. Give a map whose `highway` tags or class column "
                "use these names, or pass `model=`. For other classes, use alignment."
            )
        return cls(base_classifiers, *_training_labels(cities, chosen))

    def base_for(self, city: City) -> BaseClassifier:
        """The base classifier for this kind of map."""
        check_streets(city)
        model = self.base_classifiers.get(map_kind(city)) or self.base_classifiers.get(ALL_STREETS)
        if model is None or (not model.shares[LOCAL] and may_have_local_streets(city)):
            raise ModelError(
                "The model learned from main roads alone, so it would take this map's other "
                "streets for main roads too. Tag some of them as residential, or fit a model on a "
                "map that has local streets and pass it as `model=`."
            )
        return model

    def probabilities(self, city: City) -> tuple[Floats, Floats]:
        """Twice [pieces, classes]: from the features alone, and with nearby training labels too."""
        model, streets, keys = self.base_for(city), street_network(city), _piece_keys(city)
        place = np.minimum(np.searchsorted(self.keys, keys), len(self.keys) - 1)
        known = np.where((self.keys[place] == keys) & streets.kept, self.classes[place], NO_CLASS)
        same_place = np.mean(known[streets.kept] != NO_CLASS) > _SAME_PLACE_SHARE
        base = model.probabilities(city)
        if not same_place and map_kind(city) == ALL_STREETS:
            base = correct_prior_shift(base, model.shares)
        base = _smooth_along_streets(streets, base)
        return base, _propagate_labels(streets, base, known)

    def save(self, folder: Path) -> None:
        folder.mkdir()
        for kind, model in self.base_classifiers.items():
            model.save(folder / kind)
        (folder / _LABELS_FILE).write_bytes(save({"keys": self.keys, "classes": self.classes}))

    @classmethod
    def load(cls, folder: Path, kinds: list[str]) -> "RoadClassifier":
        return cls(
            {kind: BaseClassifier.load(folder / kind) for kind in kinds},
            **load_file(folder / _LABELS_FILE),
        )


def map_kind(city: City) -> str:
    """Which base classifier a map needs."""
    return MAIN_ROADS if lacks_local_streets(city) else ALL_STREETS


def overlaps(city: City, other: City) -> bool:
    """Whether `other` shares too many roads with `city` to be a test set for it."""
    return bool(np.isin(_piece_keys(other), _piece_keys(city)).mean() > _SAME_PLACE_SHARE)


@cached_on_city
def _piece_keys(city: City) -> Array:
    """A hash of each piece's id, ends and name. Ids alone could collide between line layers."""
    network, names = city.network, city.pieces["name"].fill_null("")
    hashes = {name: zlib.crc32(name.encode()) for name in names.unique()}
    ends = (
        np.rint(axis[vertex[::2]] * 1e5).astype(np.int64)
        for vertex in city.end_vertices
        for axis in (network.lon, network.lat)
    )
    return splitmix64(network.segment_id[::2], *ends, names.replace_strict(hashes).to_numpy())


def _training_labels(cities: Sequence[City], pieces: Sequence[Ints]) -> tuple[Array, Ints]:
    keys, classes = [], []
    for city, rows in zip(cities, pieces, strict=True):
        given = np.isin(stretches(city), stretches(city)[rows])
        keys.append(_piece_keys(city)[given])
        classes.append(tagged_classes(city)[given].astype(np.int8))
    distinct, first = np.unique(np.concatenate(keys), return_index=True)
    return distinct, np.concatenate(classes)[first]


def class_table(classifier: RoadClassifier, city: City) -> pl.DataFrame:
    """The table that `roads.classify` returns, with a row for each segment of a street.

    A tag's support is the geometric mean of two probabilities: from the road's features, and after
    propagating the tags of the ways that it continues. The first alone would flag another country's
    tagging conventions, and the second alone would miss a street that is wrong from end to end.
    """
    if map_kind(city) == MAIN_ROADS:
        log.info("This map has no local streets, so its roads are ranked as main roads.")
    base, probabilities = classifier.probabilities(city)
    streets, tagged = street_network(city), tagged_classes(city)
    propagated = _propagate_labels(streets, base, tagged)
    combined = np.sqrt(streets.mean(base, streets.tags.way) * propagated)
    support = np.where(tagged == NO_CLASS, np.nan, combined[np.arange(len(tagged)), tagged])
    # The model cannot predict a class that the training maps lacked, so that tag is not disputed.
    learned = classifier.base_for(city).shares[tagged] > 0
    disputed = learned & (probabilities.argmax(axis=1) != tagged)
    suspect = disputed & (support < _SUSPECT_BELOW)
    suggested = np.where(suspect, combined.argmax(axis=1), propagated.argmax(axis=1))
    suggested[~suspect & (tagged != NO_CLASS)] = NO_CLASS
    names = pl.Series([*CLASSES, None])  # NO_CLASS is the last
    answers = {
        "name": city.pieces["name"],
        "road_class": names[probabilities.argmax(axis=1)],
        "probability": probabilities.max(axis=1).clip(0, 1),
        "tagged_class": names[tagged],
        "suspect": suspect,
        "tag_support": pl.Series(support, dtype=pl.Float32, nan_to_null=True),
        "suggested_class": names[suggested],
        "highway": city.pieces["highway"],
        "suggested_highway": suggested_highways(streets, suggested),
        "url": way_links(city),
    }
    pieces = np.flatnonzero(streets.kept)
    return segment_table(city, pieces, pl.DataFrame(answers)[pieces])


def correct_prior_shift(probabilities: Floats, shares: Floats) -> Floats:
    """Correct for prior shift, from the training maps' class `shares` to those of a typical city.

    Mappers in different towns put the boundary between two classes in different places.
    """
    if not shares[1:].all():
        return probabilities
    shift = logit(_TYPICAL_SHARES) - logit(_cumulative_shares(shares))
    shift = shift.clip(-_MAX_SHIFT_LOG_ODDS, _MAX_SHIFT_LOG_ODDS)
    at_least = np.maximum.accumulate(expit(logit(_cumulative_shares(probabilities)) + shift), 1)
    return with_motorway(probabilities[:, :1], at_least)


def _cumulative_shares(shares: Floats) -> Floats:
    totals = np.cumsum(shares[..., 1:], axis=-1, dtype=np.float64)
    return np.asarray(totals[..., :-1] / totals[..., -1:])


def _smooth_along_streets(streets: StreetNetwork, probabilities: Floats) -> Floats:
    """Average the probabilities over the next few pieces, the stroke and the named street."""
    stroke, street = (streets.mean(probabilities, by) for by in (streets.stroke, streets.street))
    blend = 2 * streets.spread(probabilities, _SMOOTHING_STEPS) + stroke + street
    blend[_short_motorways(streets, blend), _MOTORWAY] *= _SHORT_MOTORWAY_ODDS
    return np.asarray(blend / blend.sum(axis=1, keepdims=True))


def _propagate_labels(streets: StreetNetwork, base: Floats, known: Ints) -> Floats:
    """Update the base probabilities with the `known` classes of nearby ways.

    A way's own label is left out when predicting it. Otherwise a model applied to its training map
    would repeat every tag, right or wrong.
    """
    has_class, result = known != NO_CLASS, base
    if has_class.any():
        result = _propagate(streets, base, known)
        fold = splitmix64(streets.city.way_ids[::2]) % np.uint64(_WAY_FOLDS)
        for number in np.unique(fold[has_class]):
            held_out = has_class & (fold == number)
            others = np.where(held_out, NO_CLASS, known)
            result[held_out] = _propagate(streets, base, others)[held_out]
    return streets.mean(result, streets.tags.way)  # since a way has one tag


def _short_motorways(streets: StreetNetwork, probabilities: Floats) -> Bools:
    """Predicted motorways too short to be real, such as ramps and roads without junctions."""
    graph, (first, second) = streets.graph, streets.moves.pieces
    predicted = streets.mean(probabilities, streets.tags.way).argmax(axis=1) == _MOTORWAY
    joined = predicted[first] & predicted[second]
    run_m = group_sum(graph.length_m, components(graph.size, first[joined], second[joined]))
    across_m = np.hypot(np.ptp(graph.east_m), np.ptp(graph.north_m))
    return np.asarray(predicted & (run_m < min(_MIN_MOTORWAY_M, across_m / 2)))


def _propagate(streets: StreetNetwork, base: Floats, known: Ints) -> Floats:
    labelled = np.flatnonzero(known != NO_CLASS)
    one_hot = np.zeros_like(base)
    one_hot[labelled, known[labelled]] = 1
    vote_m = np.minimum(streets.graph.length_m, _MAX_VOTE_M) / 2
    prior = _PRIOR_WEIGHT_M * base
    for number in range(len(CLASSES)):
        for group in (streets.stroke, streets.street):
            prior[:, number] += group_sum(one_hot[:, number] * vote_m, group)
    prior /= prior.sum(axis=1, keepdims=True)

    # Labelled pieces are clamped, so only the others are iterated.
    free = np.flatnonzero((known == NO_CLASS) & streets.kept)
    step = (1 - _PRIOR_SHARE) * streets.step[free]
    fixed, within, current = step @ one_hot + _PRIOR_SHARE * prior[free], step[:, free], prior[free]
    for _ in range(_PROPAGATION_STEPS):
        current = within @ current + fixed
    prior[free] = current
    return np.asarray(prior)
