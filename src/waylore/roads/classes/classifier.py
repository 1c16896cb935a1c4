"""The road classifier, and the table of classes and suspect tags that it gives."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import polars as pl
from safetensors.numpy import load_file, save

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
)
from waylore.roads.classes.postprocessing import (
    by_way,
    correct_prior_shift,
    propagate_labels,
    smooth_along_streets,
)
from waylore.roads.features import road_features
from waylore.roads.graph import cached_on_city
from waylore.roads.io import segment_table
from waylore.roads.labels import (
    CLASSES,
    NO_CLASS,
    is_street,
    scored_pieces,
    stretches,
    tagged_classes,
)

_LABELS_FILE = "known.safetensors"
_SAME_PLACE_SHARE = 0.1
"""If more than this share of a map was in the training maps, it counts as the same place."""
ALL_STREETS, MAIN_ROADS = "all-streets", "main-roads"

_SUSPECT_BELOW = 0.03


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
            _check_streets(city)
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
                names = road_features(cities[0]).table.columns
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
        _check_streets(city)
        model = self.base_classifiers.get(map_kind(city)) or self.base_classifiers.get(ALL_STREETS)
        if model is None or (not model.shares[LOCAL] and may_have_local_streets(city)):
            raise ModelError(
                "The model learned from main roads alone, so it would take this map's other "
                "streets for main roads too. Tag some of them as residential, or fit a model on a "
                "map that has local streets and pass it as `model=`."
            )
        return model

    def base_probabilities(self, city: City) -> Floats:
        """[pieces, classes]: smoothed probabilities from the features alone."""
        model, features = self.base_for(city), road_features(city)
        probabilities = model.probabilities(features)
        same_place = (
            np.mean(self._known_classes(city)[is_street(city)] != NO_CLASS) > _SAME_PLACE_SHARE
        )
        if not same_place and map_kind(city) == ALL_STREETS:
            probabilities = correct_prior_shift(probabilities, model.shares)
        return smooth_along_streets(features, probabilities)

    def with_training_labels(self, city: City, base: Floats) -> Floats:
        """The `base` probabilities, updated with the training labels of nearby ways."""
        return propagate_labels(road_features(city), base, self._known_classes(city))

    def _known_classes(self, city: City) -> Ints:
        keys = _piece_keys(city)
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


def overlaps(city: City, other: City) -> bool:
    """Whether `other` shares too many roads with `city` to be a test set for it."""
    return bool(np.isin(_piece_keys(other), _piece_keys(city)).mean() > _SAME_PLACE_SHARE)


def _check_streets(city: City) -> None:
    """Refuse a map whose roads cannot be classified."""
    if city.profile != "car":
        raise InputError(f"Road classes need a map read for the car profile, not {city.profile}.")
    if not is_street(city).any():
        raise InputError("The map has only service roads and paths, which have no road class.")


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


class TagReview(NamedTuple):
    """Each piece's predicted class, and how well its tag is supported."""

    probabilities: Floats
    """[pieces, classes], computed without the map's own class tags."""
    support: Floats
    """For the tagged class, from 0 to 1; NaN where there is none."""
    suggested: Ints
    """For a suspect or untagged piece, the class that its features and neighbours' tags favour."""
    suspect: Bools


def review_tags(classifier: RoadClassifier, city: City, tagged: Ints) -> TagReview:
    """Classify every piece, and score the support for its `tagged` class.

    Support is the geometric mean of two probabilities: from the road's features, and after
    propagating the tags of the ways that it continues. The first alone would flag another country's
    tagging conventions, and the second alone would miss a street that is wrong from end to end.
    """
    base, features = classifier.base_probabilities(city), road_features(city)
    probabilities = classifier.with_training_labels(city, base)
    propagated = propagate_labels(features, base, tagged)
    combined = np.sqrt(by_way(features, base) * propagated)
    support = np.where(tagged == NO_CLASS, np.nan, combined[np.arange(len(tagged)), tagged])
    # The model cannot predict a class that the training maps lacked, so that tag is not disputed.
    learned = classifier.base_for(city).shares[tagged] > 0
    disputed = learned & (probabilities.argmax(axis=1) != tagged)
    suspect = disputed & (support < _SUSPECT_BELOW)
    suggested = np.select(
        [suspect, tagged == NO_CLASS],
        [combined.argmax(axis=1), propagated.argmax(axis=1)],
        NO_CLASS,
    )
    return TagReview(probabilities, support, suggested, suspect)


def class_table(classifier: RoadClassifier, city: City) -> pl.DataFrame:
    """The table that `roads.classify` returns, with a row for each segment of a street."""
    if map_kind(city) == MAIN_ROADS:
        log.info("This map has no local streets, so its roads are ranked as main roads.")
    tagged = tagged_classes(city)
    found, pieces = review_tags(classifier, city, tagged), np.flatnonzero(is_street(city))
    names = pl.Series([*CLASSES, None])  # NO_CLASS is the last
    answers = pl.DataFrame(
        {
            "name": city.pieces["name"],
            "road_class": names[found.probabilities.argmax(axis=1)],
            "probability": found.probabilities.max(axis=1).clip(0, 1),
            "tagged_class": names[tagged],
            "suspect": found.suspect,
            "tag_support": pl.Series(found.support, dtype=pl.Float32, nan_to_null=True),
            "suggested_class": names[found.suggested],
        }
    )
    return segment_table(city, pieces, answers[pieces])
