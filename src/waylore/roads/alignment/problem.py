"""What every method of alignment starts from: a city, and a model's votes on its classes."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import polars as pl

from waylore._core.arrays import Ints
from waylore.city import City
from waylore.errors import InputError
from waylore.language import ChatSettings
from waylore.roads.alignment.mapping import Poll, poll
from waylore.roads.alignment.taxonomy import Taxonomy, Term, spelling_key

MAX_CLASSES = 40
"""Memory grows with pieces times classes."""
_NO_CLASS = ("", "road")


@dataclass(frozen=True, eq=False)
class Problem:
    """Holds no verified label, so that one serves every fold of an evaluation."""

    city: City
    sources: Taxonomy
    targets: Taxonomy
    source: Ints
    """Each piece's place in `sources`, or -1 if the map gives it no class."""
    poll: Poll
    seed: int

    @cached_property
    def tag(self) -> Ints:
        """A number from 0 for each piece's source label, with links apart."""
        link = self.city.pieces["link"].to_numpy()
        return np.unique(2 * self.source + link, return_inverse=True)[1]

    @cached_property
    def pseudo_labels(self) -> Ints:
        return np.append(self.poll.winners, -1)[self.source]


def pose(
    city: City, described: Taxonomy, targets: Taxonomy, chat: ChatSettings | None, seed: int
) -> Problem:
    """Ask a model about each class that the map uses. A link has the class that it is a link of."""
    meanings = {spelling_key(term.label): term for term in described}
    tags, terms = city.pieces["highway"].fill_null(""), {}
    for tag in tags.unique().sort():
        key = spelling_key(tag)
        if term := meanings.get(key) or meanings.get(key.removesuffix("link")):
            terms[tag] = term
        elif key not in _NO_CLASS:
            terms[tag] = Term(tag, "")
    sources = tuple(dict.fromkeys(terms.values()))
    for count, whose in ((len(targets), "--to has"), (len(sources), "the map has")):
        if count > MAX_CLASSES:
            raise InputError(f"Roads can have at most {MAX_CLASSES} classes; {whose} {count:,}.")
    places = {tag: sources.index(term) for tag, term in terms.items()}
    source = tags.replace_strict(places, default=-1, return_dtype=pl.Int64).to_numpy()
    return Problem(city, sources, targets, source, poll(sources, targets, chat), seed)
