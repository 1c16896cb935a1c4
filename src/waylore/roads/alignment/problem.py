"""A map's classes and a first reading of their targets, from which every method starts."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import polars as pl

from waylore._core.arrays import Floats, Ints
from waylore.city import City
from waylore.errors import InputError
from waylore.language import ChatSettings
from waylore.roads.alignment.hierarchy import MAX_CLASSES
from waylore.roads.alignment.placement import Crosswalk
from waylore.roads.alignment.taxonomy import Taxonomy, Term, spelling_key
from waylore.roads.alignment.voting import LabelVotes, check_targets, collect_votes, names_a_model

_UNKNOWN_TAGS = ("", "road")


@dataclass(frozen=True, eq=False)
class AlignmentProblem:
    """A city and what its classes stand for. It has no verified labels, so all folds share it."""

    city: City
    sources: Taxonomy
    targets: Taxonomy
    source: Ints
    """Each piece's index in `sources`, or -1 if the map gives it no class."""
    reading: Crosswalk | LabelVotes
    """The classes' levels, or a chat model's votes."""
    seed: int

    @cached_property
    def tag(self) -> Ints:
        """Each piece's source label as a number from 0, with link roads numbered separately."""
        link = self.city.pieces["link"].to_numpy()
        return np.unique(2 * self.source + link, return_inverse=True)[1]

    @cached_property
    def shares(self) -> Floats:
        """[sources, targets]: the probabilities for each class's typical road, or its votes."""
        if isinstance(self.reading, LabelVotes):
            return self.reading.shares
        length_m = self.city.network.length_m[::2] * ~self.city.pieces["link"].to_numpy()
        return self.reading.by_class(np.bincount(self.source + 1, length_m)[1:].astype(float))

    @cached_property
    def pseudo_labels(self) -> Ints:
        winners = np.where(self.shares.any(axis=1), self.shares.argmax(axis=1), -1)
        return np.append(winners, -1)[self.source]


def build_problem(
    city: City, described: Taxonomy, targets: Taxonomy, chat: ChatSettings | None, seed: int
) -> AlignmentProblem:
    """Read each class that the map uses. A link road counts as its parent class."""
    meanings = {spelling_key(term.label): term for term in described}
    tags, terms = city.pieces["highway"].fill_null(""), {}
    for tag in tags.unique().sort():
        key = spelling_key(tag)
        if term := meanings.get(key) or meanings.get(key.removesuffix("link")):
            terms[tag] = term
        elif key not in _UNKNOWN_TAGS:
            terms[tag] = Term(tag, "")
    sources = tuple(dict.fromkeys(terms.values()))
    for count, whose in ((len(targets), "`to=` has"), (len(sources), "the map has")):
        if count > MAX_CLASSES:
            raise InputError(f"Roads can have at most {MAX_CLASSES} classes; {whose} {count:,}.")
    check_targets(targets)
    indices = {tag: sources.index(term) for tag, term in terms.items()}
    source = tags.replace_strict(indices, default=-1, return_dtype=pl.Int64).to_numpy()
    if names_a_model(chat) or not sources:
        votes = collect_votes(sources, targets, chat)
        return AlignmentProblem(city, sources, targets, source, votes, seed)
    # Classes that this map lacks still tell where the others stand in their hierarchy.
    whole = len(described) <= MAX_CLASSES and not set(sources).isdisjoint(described)
    listed = tuple(dict.fromkeys((*described, *sources))) if whole else sources
    crosswalk = Crosswalk.read(sources, listed, targets, seed)
    return AlignmentProblem(city, sources, targets, source, crosswalk, seed)
