"""Reading a list of road classes as a hierarchy, from its descriptions and its order.

A class has a level on one scale, from 0 for a motorway to 5 for a residential street, or else is of
a kind outside the hierarchy, such as a cycle path. Both are learned from `hierarchies.csv`, which
holds model-written and model-labelled descriptions of other agencies' classes. One description
gives only a rough level, so the result is a sample of readings of the whole list.
"""

from enum import IntEnum
from functools import cache
from itertools import compress
from pathlib import Path
from typing import NamedTuple

import numpy as np
import polars as pl
from scipy.special import softmax

from waylore._core.arrays import Floats, Ints
from waylore.roads.alignment.taxonomy import HIGHWAY_MEANINGS, Taxonomy, Term, term_vectors

MAX_CLASSES = 40
"""The limit exists because memory grows with pieces times classes."""


class WayKind(IntEnum):
    """What a class holds. Only roads are ranked."""

    ROAD = 0
    LANE = 1
    """An alley, a shared street or another class below the ordinary residential street."""
    RAMP = 2
    FOOT = 3
    CYCLE = 4
    BUS = 5
    TRACK = 6
    OTHER = 7


_LANE_FROM = 5.5
_HIGHWAY_LEVELS = {
    "motorway": 0,
    "trunk": 1,
    "primary": 2,
    "secondary": 3,
    "tertiary": 4,
    "unclassified": 4.7,
    "residential": 5,
}
"""These define the scale. OpenStreetMap's other values are for walking, unless listed below."""
_HIGHWAY_KINDS = {
    "living_street": WayKind.LANE,
    "service": WayKind.LANE,
    "busway": WayKind.BUS,
    "track": WayKind.TRACK,
    "cycleway": WayKind.CYCLE,
    "ferry": WayKind.OTHER,
    "construction": WayKind.OTHER,
}
_UNLISTED = "Single classes"
"""The examples that belong to no hierarchy."""
_ROAD_SIMILARITY = 0.55
_WHOLE_FROM = 4
"""A list of sources with fewer classes is not taken to span a network."""

_NAME_WEIGHT = 0.3
_RIDGE = 0.1
_KIND_SHARPNESS = 8.0
_ROAD_DISCOUNT = 0.15
"""Most examples are roads, which would otherwise draw in the rarer kinds."""
_SHRINKAGE = 0.7
_LEVEL_ERROR = 0.6
"""An estimate is pulled towards the mean level by the first factor, and has this deviation."""
_LIST_BIAS = 0.3
_LIST_SCALE = 0.2
"""The deviations of the offset and the log slope that all the estimates of one list share."""
_FAST_BELOW = 1.5
_LEAST_EXAMPLES = 4
_JITTER = 0.25
_ORDERS = {"listed": 0.45, "reversed": 0.05, "any": 0.5}
"""How likely a list is to run from the highest class down, from the lowest up, or neither way."""
_MISPLACED_LANE = 0.1
"""The weight of an ordered list that has a lane above a road."""
_PROPOSALS = 8000
_READINGS = 500


class Readings(NamedTuple):
    """Equally likely readings of a list, with a row for each and a column for each class."""

    kind: Ints
    level: Floats
    """NaN for a class that has none."""


@cache
def example_classes() -> pl.DataFrame:
    """The `system`, `label`, `description`, `kind` and, for a road, `level` of each example."""
    table = pl.read_csv(Path(__file__).with_name("hierarchies.csv"), infer_schema=False)
    level = pl.col("level").cast(pl.Float64, strict=False)
    named = pl.col("level").replace_strict({k.name.lower(): k.value for k in WayKind}, default=None)
    road = pl.when(level < _LANE_FROM).then(WayKind.ROAD.value)
    kind = road.when(level >= _LANE_FROM).then(WayKind.LANE.value)
    return table.with_columns(kind=kind.otherwise(named), level=level)


def is_of_roads(terms: Taxonomy) -> bool:
    """Whether a list is short enough to be a hierarchy, and mostly like the examples of ways."""
    if len(terms) > MAX_CLASSES:
        return False
    ways = example_classes().filter(pl.col("kind") != WayKind.OTHER.value)
    nearest = (class_vectors(terms) @ _vectors(ways).T).max(axis=1)
    tagged = [_highway_place(term) is not None for term in terms]
    return bool(np.mean((nearest > _ROAD_SIMILARITY) | tagged) > 0.5)


def read_hierarchy(terms: Taxonomy, seed: int, partial: bool = False) -> Readings:
    """Readings of a list. OpenStreetMap's own values have known places.

    A `partial` list may hold only some of a network's classes.
    """
    examples, places = example_classes(), list(map(_highway_place, terms))
    tagged = sum(place is not None for place in places)
    described = any(p is not None and term.meaning for p, term in zip(places, terms, strict=True))
    is_osm = described or 2 * tagged > len(terms)
    if not is_osm and not (partial and len(terms) < _WHOLE_FROM):
        return sample_readings(terms, examples, seed)
    estimate, kinds = _estimates(terms, examples)
    mean = examples["level"].drop_nulls().to_numpy().mean()
    levels = (mean + (estimate - mean) / _SHRINKAGE).clip(0, _LANE_FROM)
    alone = zip(kinds.argmax(axis=1), levels, strict=True)
    kind, level = zip(
        *(known or read for known, read in zip(places, alone, strict=True)), strict=True
    )
    return Readings(np.tile(kind, (_READINGS, 1)), np.tile(level, (_READINGS, 1)))


def _highway_place(term: Term) -> tuple[WayKind, float] | None:
    """The kind and level of a `highway` value, unless the user has given it another meaning."""
    name = term.label.removesuffix("_link")
    if term.meaning not in ("", HIGHWAY_MEANINGS.get(name)):
        return None
    if name in _HIGHWAY_LEVELS:
        return WayKind.ROAD if name == term.label else WayKind.RAMP, float(_HIGHWAY_LEVELS[name])
    if name in _HIGHWAY_KINDS or name in HIGHWAY_MEANINGS:
        return _HIGHWAY_KINDS.get(name, WayKind.FOOT), _LANE_FROM
    return None


def sample_readings(terms: Taxonomy, examples: pl.DataFrame, seed: int) -> Readings:
    """Readings drawn in proportion to how well they fit the texts, by importance sampling.

    Each proposal spaces its levels like one of the example hierarchies, and hands them to the
    classes from the highest down: in the list's order, against it, or by the texts alone.
    """
    random, rows = np.random.default_rng(seed), np.arange(_PROPOSALS)
    estimate, kind_probabilities = _estimates(terms, examples)
    kind = _draw(
        np.broadcast_to(kind_probabilities, (_PROPOSALS, len(terms), len(WayKind))), random
    )
    waiting = kind == WayKind.ROAD
    slots = _spaced_levels(waiting.sum(axis=1), examples, random)
    order = random.choice(list(_ORDERS), _PROPOSALS, p=list(_ORDERS.values()))
    mean = examples["level"].drop_nulls().to_numpy().mean()

    bias = random.normal(0, _LIST_BIAS, (_PROPOSALS, 1))
    slope = _SHRINKAGE * random.lognormal(0, _LIST_SCALE, (_PROPOSALS, 1))

    def likelihood(levels: Floats) -> Floats:
        error = (estimate - mean - bias - slope * (levels[:, None] - mean)) / _LEVEL_ERROR
        return np.asarray((1 + error**2 / 8) ** -4.5)  # Student's t, for texts that mislead

    # Relative to the mean over all levels, so that readings with different kinds are comparable.
    usual = likelihood(np.linspace(0, _LANE_FROM, _PROPOSALS)).mean(axis=0)
    level, log_weight = np.full(kind.shape, np.nan), np.zeros(_PROPOSALS)
    for name, step in (("listed", 1), ("reversed", -1)):
        below_lane = np.cumsum(kind[:, ::step] == WayKind.LANE, axis=1) * waiting[:, ::step]
        log_weight[(order == name) & below_lane.any(axis=1)] += np.log(_MISPLACED_LANE)
    for slot in slots.T:
        fits, left = likelihood(slot) / usual * waiting, waiting.sum(axis=1)
        first, last = waiting.argmax(axis=1), len(terms) - 1 - waiting[:, ::-1].argmax(axis=1)
        drawn = _draw(fits, random)
        chosen = np.where(order == "any", drawn, np.where(order == "listed", first, last))
        fit = np.where(order == "any", fits.sum(axis=1) / np.maximum(left, 1), fits[rows, chosen])
        active = rows[left > 0]
        log_weight[active] += np.log(fit[active])
        level[active, chosen[active]], waiting[active, chosen[active]] = slot[active], False
    kept = random.choice(_PROPOSALS, _READINGS, p=softmax(log_weight))
    return Readings(kind[kept], level[kept])


def class_vectors(terms: Taxonomy) -> Floats:
    """A unit vector for each class. Its name is encoded apart, so that a code does little harm."""
    names = [Term(term.label, "") for term in terms]
    meanings = [Term("", term.meaning) if term.meaning else term for term in terms]
    name, meaning = np.split(term_vectors((*names, *meanings)), 2)
    vectors = _NAME_WEIGHT * name + meaning
    return np.asarray(vectors / np.linalg.norm(vectors, axis=1, keepdims=True))


def _vectors(examples: pl.DataFrame) -> Floats:
    return class_vectors(tuple(map(Term, examples["label"], examples["description"])))


def _estimates(terms: Taxonomy, examples: pl.DataFrame) -> tuple[Floats, Floats]:
    """Each term's level and its probability of each kind, by kernel ridge regression."""
    known, asked = _vectors(examples), class_vectors(terms)

    def regress(inputs: Floats, outputs: Floats) -> Floats:
        mean, kernel = outputs.mean(axis=0), np.exp(inputs @ inputs.T - 1) + 1
        weights = np.linalg.solve(kernel + _RIDGE * np.eye(len(inputs)), outputs - mean)
        return np.asarray((np.exp(asked @ inputs.T - 1) + 1) @ weights + mean)

    level = examples["level"].to_numpy()
    kinds = regress(known, np.eye(len(WayKind))[examples["kind"].to_numpy()])
    kinds[:, WayKind.ROAD] -= _ROAD_DISCOUNT
    ranked = ~np.isnan(level)
    return regress(known[ranked], level[ranked]), softmax(_KIND_SHARPNESS * kinds, axis=1)


def _spaced_levels(counts: Ints, examples: pl.DataFrame, random: np.random.Generator) -> Floats:
    """So many ascending levels in each row, from an example with about as many classes."""
    roads = examples.filter(pl.col("system") != _UNLISTED, kind=WayKind.ROAD.value)
    systems = roads.group_by("system", maintain_order=True).agg("level")
    known = [np.sort(levels) for levels in systems["level"].to_list()]
    known += [each[each >= _FAST_BELOW] for each in known]  # a city may not list motorways
    levels = np.zeros((len(counts), counts.max()))
    for count in np.unique(counts[counts > 0]):
        rows, places = np.flatnonzero(counts == count), np.linspace(1, 0, count)[::-1]
        gaps = np.array([abs(len(each) - count) for each in known])
        nearest = compress(known, gaps <= np.sort(gaps)[_LEAST_EXAMPLES - 1])
        stretched = [np.interp(places, np.linspace(0, 1, len(each)), each) for each in nearest]
        drawn = random.choice(np.array(stretched), len(rows))
        levels[rows, :count] = np.sort(random.normal(drawn, _JITTER))
    return levels


def _draw(weights: Floats, random: np.random.Generator) -> Ints:
    """An index along the last axis, in proportion to the weights."""
    return np.asarray((weights / random.exponential(size=weights.shape)).argmax(axis=-1))
