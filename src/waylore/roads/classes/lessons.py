"""What a classifier learns from: each training map, and the poorer maps that it might have been.

Maps differ most in what their makers left out. A model that has only seen a fully tagged city takes
a missing ref or name for a sign of a minor road.
"""

from typing import NamedTuple

import numpy as np
import polars as pl

from waylore._core.arrays import Floats, Ints
from waylore.city import City
from waylore.roads.features import partial_survey, survey
from waylore.roads.labels import CLASSES, NO_CLASS, is_street, scored_pieces, tagged_classes

LOCAL = CLASSES.index("local")

_DETAIL = ("maxspeed_kmh", "lanes")
_LINES_ONLY = (*_DETAIL, "ref", "tagged_oneway", "bridge", "tunnel", "roundabout")
_WHOLE_VIEWS = {(): 0.4, _DETAIL: 0.25, (*_DETAIL, "ref", "name"): 0.25, _LINES_ONLY: 0.1}
_MAIN_VIEWS = {(): 0.4, (*_DETAIL, "ref"): 0.2, _LINES_ONLY: 0.4}
"""The tags that each view hides, and its share of the examples."""
_DRAWS = 3
_MOST_EXAMPLES = 120_000
_LEAST_MAIN_PIECES = 200
_STRAY_LOCAL_SHARE = 0.02


class Examples(NamedTuple):
    """Rows of attributes with their classes."""

    attributes: Floats
    classes: Ints


def examples(lessons: list[tuple[City, Ints]], main_only: bool, seed: int) -> Examples:
    """From some `scored_pieces` of each city; `main_only`, as if no local street were mapped."""
    random, parts = np.random.default_rng(seed), []
    thinning = min(_DRAWS, _MOST_EXAMPLES / sum(len(rows) for _, rows in lessons))
    for city, rows in (lesson for lesson in lessons if len(lesson[1])):
        classes, scored = tagged_classes(city), scored_pieces(city)
        for hidden, share in (_MAIN_VIEWS if main_only else _WHOLE_VIEWS).items():
            table = city.derived(_view, main_only and not lacks_local_streets(city), hidden)
            drawn = random.permutation(rows)[: int(np.ceil(len(rows) * share * thinning))]
            values = table[np.searchsorted(scored, drawn)].to_numpy(order="c")
            parts.append(Examples(values, classes[drawn]))
    return Examples(*(np.concatenate(column) for column in zip(*parts, strict=True)))


def lacks_local_streets(city: City) -> bool:
    """Whether a map holds main roads alone, in which the least road there is ranks as a lane would.

    Like `is_street`, this reads the tags for what is on the map, and not for any one road.
    """
    classes = tagged_classes(city)[is_street(city)]
    main = classes[(classes != NO_CLASS) & (classes != LOCAL)]
    enough = len(main) >= _LEAST_MAIN_PIECES and len(np.unique(main)) > 2
    return enough and not may_have_local_streets(city)


def may_have_local_streets(city: City) -> bool:
    """Whether more than a stray few streets are tagged local, or most are not tagged as main."""
    classes = tagged_classes(city)[is_street(city)]
    local, untagged = np.mean(classes == LOCAL), np.mean(classes == NO_CLASS)
    return bool(local >= _STRAY_LOCAL_SHARE or local + untagged > 0.5)


def _view(city: City, main_only: bool, hidden: tuple[str, ...]) -> pl.DataFrame:
    """The attributes of the `scored_pieces`."""
    kept = is_street(city) & ((tagged_classes(city) != LOCAL) | (not main_only))
    view = partial_survey(city, kept, hidden) if main_only or hidden else survey(city)
    return view.table[scored_pieces(city)]
