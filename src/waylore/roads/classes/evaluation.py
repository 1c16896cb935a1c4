"""The classifier's scores: in five folds within a city, and on cities that it has not seen."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from waylore.arrays import Ints
from waylore.city import City
from waylore.errors import InputError
from waylore.progress import progress
from waylore.roads.classes.classifier import Classifier, TooFewClassesError, kind_of
from waylore.roads.graph import road_graph
from waylore.roads.labels import scored_pieces, tagged_classes
from waylore.roads.splits import SPLIT_KINDS, SplitKind, folds, macro_f1

_FOLDS = 5


def evaluate(city: City, others: Mapping[str, City], seed: int) -> Iterator[dict[str, Any]]:
    """Rows of `model`, `split`, `city` (None within the city), `pieces`, `macro_f1` and `accuracy`.

    `classify-form` is `classify` without its memory of the training roads: what a new city gets.
    """
    for name, scored in {"The map": city, **others}.items():
        if not len(scored_pieces(scored)):
            raise InputError(f"{name} has no roads with a class, so there is nothing to score.")
    for kind in SPLIT_KINDS:
        for model, predicted in cross_validate(city, kind, seed).items():
            yield {"model": model, "split": kind, "city": None, **_scores(city, predicted)}
    if others:
        classifier = Classifier.fit(
            [city], seed, kinds=sorted({*map(kind_of, (city, *others.values()))})
        )
        for name, other in others.items():
            found = classifier.recalled(other, classifier.verdicts(other))
            predicted = found[scored_pieces(other)].argmax(axis=1)
            yield {
                "model": "classify",
                "split": "transfer",
                "city": name,
                **_scores(other, predicted),
            }


def cross_validate(city: City, kind: SplitKind, seed: int) -> dict[str, Ints]:
    """The class of each of the `scored_pieces`, by a classifier fitted on the other folds."""
    pieces = scored_pieces(city)
    fold = folds(road_graph(city), pieces, kind, seed, _FOLDS)
    full, by_form = np.empty((2, len(pieces)), np.int64)
    with progress(f"Scoring the {kind} split", _FOLDS) as advance:
        for held in (fold == number for number in np.unique(fold)):
            try:
                classifier = Classifier.fit([city], seed, [pieces[~held]], [kind_of(city)])
            except TooFewClassesError as error:
                raise InputError(
                    f"The map has too few classes of road, or too small an area, for a {kind} "
                    "split. Give a larger extract."
                ) from error
            verdicts = classifier.verdicts(city)
            by_form[held] = verdicts[pieces[held]].argmax(axis=1)
            full[held] = classifier.recalled(city, verdicts)[pieces[held]].argmax(axis=1)
            advance(1)
    return {"classify": full, "classify-form": by_form}


def _scores(city: City, predicted: Ints) -> dict[str, float]:
    actual = tagged_classes(city)[scored_pieces(city)]
    return {
        "pieces": len(actual),
        "macro_f1": macro_f1(actual, predicted),
        "accuracy": float(np.mean(actual == predicted)),
    }
