"""The table of `roads classify`, and what makes a tag suspect."""

from typing import NamedTuple

import numpy as np
import polars as pl

from waylore._core.arrays import Bools, Floats, Ints
from waylore._core.display import log
from waylore.city import City
from waylore.roads.classes.classifier import MAIN, Classifier, kind_of
from waylore.roads.classes.witnesses import by_way, corroborated
from waylore.roads.features import survey
from waylore.roads.labels import CLASSES, NO_CLASS, is_street, tagged_classes
from waylore.roads.segment_tables import segment_table

SUSPECT_BELOW = 0.03


class Review(NamedTuple):
    """Per piece."""

    probabilities: Floats
    """[pieces, classes], which no tag of the map has a part in."""
    support: Floats
    """For the tagged class, from 0 to 1; NaN where there is none."""
    suggested: Ints
    """The tag to give a suspect or untagged piece, by its form and its neighbours' tags."""
    suspect: Bools


def review(classifier: Classifier, city: City, tagged: Ints) -> Review:
    """Classify every piece, and weigh its class as `tagged`.

    A tag needs two kinds of support: the road's form, and the tags of the ways that it continues.
    The first alone would dispute every habit of another country, and the second alone would miss a
    street that is wrong from end to end. So their geometric mean is taken.
    """
    verdicts, view = classifier.verdicts(city), survey(city)
    probabilities = classifier.recalled(city, verdicts)
    heard = corroborated(view, verdicts, tagged)
    backing = np.sqrt(by_way(view, verdicts) * heard)
    support = np.where(tagged == NO_CLASS, np.nan, backing[np.arange(len(tagged)), tagged])
    # A class that the training maps lacked is no surer to be wrong for that.
    disputed = (probabilities.argmax(axis=1) != tagged) & (
        classifier.judge(city).shares[tagged] > 0
    )
    suspect = disputed & (support < SUSPECT_BELOW)
    suggested = np.select(
        [suspect, tagged == NO_CLASS], [backing.argmax(axis=1), heard.argmax(axis=1)], NO_CLASS
    )
    return Review(probabilities, support, suggested, suspect)


def class_table(classifier: Classifier, city: City) -> pl.DataFrame:
    """A row for each segment of a street."""
    if kind_of(city) == MAIN:
        log.info("This map has no local streets, so its roads are ranked as main roads.")
    tagged = tagged_classes(city)
    found, pieces = review(classifier, city, tagged), np.flatnonzero(is_street(city))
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
