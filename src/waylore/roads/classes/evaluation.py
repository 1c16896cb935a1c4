"""The classifier's scores, by cross-validation within a city and by transfer to others."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import polars as pl

from waylore._core.arrays import Ints
from waylore._core.display import progress
from waylore.city import City
from waylore.errors import InputError
from waylore.roads.classes.classifier import RoadClassifier, TooFewClassesError, map_kind, overlaps
from waylore.roads.labels import (
    CLASSES,
    NO_CLASS,
    SPLIT_KINDS,
    check_scorable,
    class_scores,
    folds,
    scored_pieces,
    tagged_classes,
    transfer_pieces,
)


def evaluate_classifier(
    city: City, others: Mapping[str, City], seed: int
) -> Iterator[dict[str, Any]]:
    """Rows of `model`, `split`, `city` (for a transfer only) and the `class_scores`.

    `classify-form` is `classify` without label propagation from the training roads.
    """
    for name, scored in {"The map": city, **others}.items():
        check_scorable(name, scored)
    for name, other in others.items():
        if overlaps(city, other):
            raise InputError(f"{name} has roads of the training map; test on another place.")
    pieces = scored_pieces(city)
    for kind in SPLIT_KINDS:
        for model, predicted in cross_validate(city, folds(city, pieces, kind, seed), seed).items():
            yield {"model": model, "split": kind, **class_scores(city, pieces, predicted)}
    if others:
        kinds = sorted({map_kind(each) for each in (city, *others.values())})
        classifier = RoadClassifier.fit([city], seed, kinds=kinds)
        for name, other in others.items():
            pieces, (base, _) = transfer_pieces(city, other), classifier.probabilities(other)
            found = classifier.given_labels(other, base, np.full(len(base), NO_CLASS))
            scores = class_scores(other, pieces, found[pieces].argmax(axis=1))
            yield {"model": "classify", "split": "transfer", "city": name, **scores}


def cross_validate(city: City, fold: Ints, seed: int) -> dict[str, Ints]:
    """The class of each of the `scored_pieces`, by a classifier fitted on the other folds."""
    pieces = scored_pieces(city)
    full, by_form = np.empty((2, len(pieces)), np.int64)
    with progress("Scoring folds", len(np.unique(fold))) as advance:
        for held in (fold == number for number in np.unique(fold)):
            try:
                classifier = RoadClassifier.fit([city], seed, [pieces[~held]], [map_kind(city)])
            except TooFewClassesError as error:
                raise InputError(
                    "The map has too few classes of road, or too small an area, to hold out a "
                    "fifth of its 1 km blocks. Give a larger extract."
                ) from error
            both = classifier.probabilities(city)
            by_form[held], full[held] = (found[pieces[held]].argmax(axis=1) for found in both)
            advance(1)
    return {"classify": full, "classify-form": by_form}


def held_out_classes(city: City, seed: int) -> pl.DataFrame:
    """Each scored piece's `tag`, and the `answer` predicted while its block was held out."""
    pieces, names = scored_pieces(city), pl.Series(CLASSES)
    predicted = cross_validate(city, folds(city, pieces, "blocks", seed), seed)
    return pl.DataFrame(
        {
            "piece": pieces,
            "way_id": city.way_ids[2 * pieces],
            "length_m": city.network.length_m[2 * pieces],
            "tag": names.gather(tagged_classes(city)[pieces]),
            "answer": names.gather(predicted["classify"]),
        }
    )
