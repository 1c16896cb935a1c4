"""The road classifier, and the table of classes and suspect tags that it gives.

It adjusts the base classifier's probabilities to the map, smooths them and propagates labels.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import polars as pl
from safetensors.numpy import load_file, save
from scipy.special import expit, logit

from waylore._core.arrays import Array, Floats, Ints
from waylore._core.display import log
from waylore.city import City
from waylore.errors import InputError, ModelError
from waylore.roads.classes.adaptation import adapted_to_labels, correct_selection, self_trained
from waylore.roads.classes.base_classifier import (
    LOCAL,
    BaseClassifier,
    augmented_examples,
    lacks_local_streets,
    may_have_local_streets,
    with_motorway,
)
from waylore.roads.classes.calibration import calibrated, recalibrated
from waylore.roads.classes.propagation import (
    discount_short_motorways,
    propagate_labels,
    smooth_along_streets,
)
from waylore.roads.classes.ref_features import class_features
from waylore.roads.classes.suggestions import suggested_highways
from waylore.roads.classes.ways import way_links
from waylore.roads.graph import segment_table
from waylore.roads.labels import (
    CLASSES,
    NO_CLASS,
    check_streets,
    is_street,
    piece_keys,
    scored_pieces,
    stretches,
    tagged_classes,
)
from waylore.roads.streets import street_network

_LABELS_FILE = "known.safetensors"
_SAME_PLACE_SHARE = 0.1
"""If more than this share of a map was in the training maps, it counts as the same place."""
ALL_STREETS, MAIN_ROADS = "all-streets", "main-roads"

_SUSPECT_BELOW = 0.03
_MOST_SHARE_RATIO = 10
"""A class that is this many times as common as in the training maps is not disputed."""

_TYPICAL_SHARES = np.array([0.055, 0.15, 0.305])
"""Among streets other than motorways, the typical shares that are at least primary, secondary and
tertiary. Chosen on fifteen urban and rural maps in Europe and the Americas."""
_MAX_SHIFT_LOG_ODDS = 1.5

_MIDDLE_CLASS_ODDS = np.array([1, 1, 1.4, 1.3, 1], np.float32)
"""In another place the scores are less sharp, and the classes in the middle would seldom win."""


class TooFewClassesError(InputError):
    """The training maps have fewer than two classes."""


@dataclass(frozen=True, eq=False)
class RoadClassifier:
    """Base classifiers and the training labels."""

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
                names = class_features(cities[0]).columns
                examples = augmented_examples(training, kind == MAIN_ROADS, seed)
                base_classifiers[kind] = BaseClassifier.fit(examples, names, seed)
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
        """Twice [pieces, classes]: from the features alone, and with the training labels too.

        Neither reads a class from the map. They weigh all classes alike, and are not calibrated.
        """
        model, streets, known = self.base_for(city), street_network(city), self.known_classes(city)
        base = model.probabilities(city)
        if _labelled_share(city, known) <= _SAME_PLACE_SHARE and map_kind(city) == ALL_STREETS:
            base = correct_prior_shift(base, model.shares, max(model.maps, 1))
            if model.maps:
                base = base * _MIDDLE_CLASS_ODDS / (base @ _MIDDLE_CLASS_ODDS)[:, None]
                by_way = streets.mean(smooth_along_streets(streets, base), streets.tags.way)
                base = self_trained(streets, base, by_way.argmax(axis=1))
        base = smooth_along_streets(streets, base)
        return base, self.given_labels(city, base, known)

    def given_labels(self, city: City, base: Floats, labels: Ints) -> Floats:
        """The `base` probabilities, updated with the classes of some of the map's pieces."""
        streets = street_network(city)
        if (labels == NO_CLASS).all() or not self.base_for(city).maps:
            return propagate_labels(streets, base, labels)
        adapted = discount_short_motorways(streets, adapted_to_labels(streets, base, labels))
        return correct_selection(streets, propagate_labels(streets, adapted, labels), labels)

    def known_classes(self, city: City) -> Ints:
        """Each piece's class in the training maps; NO_CLASS if it was not in them."""
        keys = piece_keys(city)
        place = np.minimum(np.searchsorted(self.keys, keys), len(self.keys) - 1)
        return np.where((self.keys[place] == keys) & is_street(city), self.classes[place], NO_CLASS)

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


def _labelled_share(city: City, labels: Ints) -> float:
    return float(np.mean(labels[is_street(city)] != NO_CLASS))


def overlaps(city: City, other: City) -> bool:
    """Whether `other` shares too many roads with `city` to be a test set for it."""
    return bool(np.isin(piece_keys(other), piece_keys(city)).mean() > _SAME_PLACE_SHARE)


def _training_labels(cities: Sequence[City], pieces: Sequence[Ints]) -> tuple[Array, Ints]:
    keys, classes = [], []
    for city, rows in zip(cities, pieces, strict=True):
        given = np.isin(stretches(city), stretches(city)[rows])
        keys.append(piece_keys(city)[given])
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
    model, known = classifier.base_for(city), classifier.known_classes(city)
    untagged = tagged == NO_CLASS
    labels = np.where(untagged, known, tagged) if model.maps else tagged
    is_new = (labels != known).any()
    propagated = classifier.given_labels(city, base, labels) if is_new else probabilities
    answer, chances = probabilities.argmax(axis=1), probabilities
    if model.maps:
        # The map's tags fill its gaps. A tagged road gets a class that is independent of them.
        answer = np.where(untagged, propagated.argmax(axis=1), answer)
        chances = calibrated(probabilities, _labelled_share(city, known))
        chances = recalibrated(chances, tagged, scored_pieces(city))
        chances[untagged] = calibrated(propagated[untagged], _labelled_share(city, labels))
    combined = np.sqrt(streets.mean(base, streets.tags.way) * propagated)
    support = np.where(untagged, np.nan, combined[np.arange(len(tagged)), tagged])
    # The model cannot predict a class that the training maps lacked, so that tag is not disputed.
    disputed = (model.shares[tagged] > 0) & (answer != tagged)
    if model.maps:  # nor is a class that they hardly had, or one that would be suggested again
        counts = np.bincount(tagged[scored_pieces(city)], minlength=len(CLASSES))
        is_learnt = _MOST_SHARE_RATIO * model.shares * counts.sum() >= counts
        disputed &= is_learnt[tagged] & (combined.argmax(axis=1) != tagged)
    suspect = disputed & (support < _SUSPECT_BELOW)
    suggested = np.where(suspect, combined.argmax(axis=1), propagated.argmax(axis=1))
    suggested[~suspect & ~untagged] = NO_CLASS
    names = pl.Series([*CLASSES, None])  # NO_CLASS is the last
    answers = {
        "name": city.pieces["name"],
        "road_class": names[answer],
        "probability": chances[np.arange(len(answer)), answer].clip(0, 1),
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


def correct_prior_shift(probabilities: Floats, shares: Floats, maps: int = 1) -> Floats:
    """Correct for prior shift, from the training maps' class `shares` to those of a typical city.

    Mappers in different towns put the boundary between two classes in different places. The more
    `maps` a model learned from, the nearer it is to typical already.
    """
    if not shares[1:].all():
        return probabilities
    shift = logit(_TYPICAL_SHARES) - logit(_cumulative_shares(shares))
    shift = shift.clip(-_MAX_SHIFT_LOG_ODDS, _MAX_SHIFT_LOG_ODDS) / maps
    at_least = np.maximum.accumulate(expit(logit(_cumulative_shares(probabilities)) + shift), 1)
    return with_motorway(probabilities[:, :1], at_least)


def _cumulative_shares(shares: Floats) -> Floats:
    totals = np.cumsum(shares[..., 1:], axis=-1, dtype=np.float64)
    return np.asarray(totals[..., :-1] / totals[..., -1:])
