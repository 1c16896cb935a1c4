"""Mapping one list of labels to another by a language model's majority vote over several prompts.

For roads, the votes on the map's classes are the pseudo-labels from which each method starts.
"""

import unicodedata
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby, product
from string import ascii_uppercase
from typing import NamedTuple

import numpy as np
import polars as pl

from waylore._core.arrays import Floats, Ints
from waylore._core.display import log
from waylore.city import City
from waylore.errors import InputError, UnavailableError
from waylore.language import Chat, ChatError, ChatSettings, Message, Request, quoted
from waylore.roads.alignment.taxonomy import (
    HIGHWAY_MEANINGS,
    Labels,
    Taxonomy,
    Term,
    read_spellings,
    read_taxonomy,
    spelling_key,
)

LOCAL_LLM = "google/flan-t5-base"
MAX_TARGETS = 500

_SHORTLIST = 3
"""The options shown to an in-process model, which is too small to choose well among more."""
_MAX_TERM_CHARACTERS = 400


_CLOSEST = (
    "Definitions:\n{options}\n\nTerm: {term}\nWhich definition is closest in meaning to the term?"
)
_ROTATIONS = 3
"""Models have a position bias, so each option is shown early, in the middle and late."""

_RANKED = ("motorway", "trunk", "primary", "secondary", "tertiary", "residential")
_BELOW_RESIDENTIAL = tuple(
    name for name in HIGHWAY_MEANINGS if name not in (*_RANKED, "unclassified")
)
_DEBIAS_SMOOTHING = 0.5

_MAX_CLASSES = 40
"""The limit exists because memory grows with pieces times classes."""
_UNKNOWN_TAGS = ("", "road")


_TEMPLATES = (
    (_CLOSEST, False),
    (_CLOSEST, True),
    ("Categories:\n{options}\n\nWhich category does this belong to? {term}", False),
)
"""Each prompt, and whether it names an option that has a description. A name may mislead."""
PROMPTS = _ROTATIONS * len(_TEMPLATES)


class LabelVotes(NamedTuple):
    """A model's votes, with a row for each source label and a column for each target label."""

    counts: Ints
    probabilities: Floats
    """The mean probability over the prompts, or the share of votes if the model gives none."""

    @property
    def shares(self) -> Floats:
        """Vote shares, with `probabilities` counted as half a vote to break ties."""
        weights = self.counts + self.probabilities / 2
        return np.asarray(weights / np.maximum(weights.sum(axis=1, keepdims=True), 1))

    @property
    def winners(self) -> Ints:
        """The target with most votes; -1 where no prompt was answered."""
        return np.where(self.counts.any(axis=1), self.shares.argmax(axis=1), -1)


def map_labels(source: Labels, target: Labels, *, chat: ChatSettings | None = None) -> pl.DataFrame:
    """For each `source`: the target `label`, its `share` of the votes, and the `runner_up`."""
    sources, targets = read_spellings(source), read_taxonomy(target)
    result = collect_votes(sources, targets, chat)
    names = pl.Series([*(term.label for term in targets), None])
    won = np.arange(len(targets)) == result.winners[:, None]
    others = result._replace(counts=result.counts * ~won, probabilities=result.probabilities * ~won)
    return pl.DataFrame(
        {
            "source": [term.label for term in sources],
            "label": names.gather(result.winners),
            "share": result.counts.max(axis=1) / PROMPTS,
            "runner_up": names.gather(others.winners),
        }
    )


def collect_votes(
    sources: Taxonomy, targets: Taxonomy, settings: ChatSettings | None
) -> LabelVotes:
    """Ask a language model, by default a local one, every prompt for every source label."""
    if not 2 <= len(targets) <= MAX_TARGETS:
        raise InputError(
            f"There must be 2 to {MAX_TARGETS} labels to choose from, not {len(targets):,}."
        )
    votes = np.zeros((len(sources), len(targets)), np.int64)
    probabilities = np.zeros(votes.shape)
    if not sources:
        return LabelVotes(votes, probabilities)
    chat = Chat(settings or ChatSettings(), LOCAL_LLM)
    offered = np.broadcast_to(np.arange(len(targets)), votes.shape)
    if chat.name == LOCAL_LLM and not (_is_latin(sources) and _is_latin(targets)):
        log.warning(
            "%s cannot read this script, so the nearest text in meaning decides.", chat.name
        )
        votes[np.arange(len(sources)), _by_similarity(sources, targets)[:, 0]] = 1
        return LabelVotes(votes, probabilities)
    if chat.settings.base_url is None and len(targets) > _SHORTLIST:
        offered = np.sort(_by_similarity(sources, targets)[:, :_SHORTLIST])
    asked = [
        (source, template, np.roll(order, number + turn * len(order) // _ROTATIONS))
        for number, template in enumerate(_TEMPLATES)
        for source, order in enumerate(offered[:, :: (-1) ** number])
        for turn in range(_ROTATIONS)
    ]
    requests = (
        _request(sources[source], *template, [targets[target] for target in order])
        for source, template, order in asked
    )
    keys = _option_keys(offered.shape[1])
    for reply, (source, _, order) in zip(chat.ask(requests, len(asked)), asked, strict=True):
        if reply.failure is None:
            chosen = np.arange(len(order)) == keys.index(reply.value)
            votes[source, order] += chosen
            probabilities[source, order] += reply.probabilities or chosen
    if not votes.any():
        raise ChatError(f"{chat.name} answered none of the prompts; pass another as `llm=`.")
    if unanswered := [sources[row].label for row in np.flatnonzero(~votes.any(axis=1))]:
        log.warning("%s chose no label for %s.", chat.name, ", ".join(unanswered))
    return LabelVotes(votes, probabilities / np.maximum(votes.sum(axis=1, keepdims=True), 1))


def _is_latin(terms: Taxonomy) -> bool:
    letters = [c for term in terms for c in term.label + term.meaning if c.isalpha()]
    return 2 * sum(letter.isascii() for letter in letters) >= len(letters)


def _by_similarity(sources: Taxonomy, targets: Taxonomy) -> Ints:
    """For each source label, the targets by descending similarity of multilingual embeddings."""
    from waylore.language.embedding import embed_texts

    try:
        first, second = (embed_texts(list(map(_text, terms))) for terms in (sources, targets))
    except UnavailableError as error:
        raise UnavailableError(f"{error} Or ask a server: `llm=NAME` `base_url=URL`.") from error
    return np.argsort(-first @ second.T, kind="stable")


def _request(term: Term, template: str, named: bool, options: list[Term]) -> Request:
    keys = _option_keys(len(options))
    listed = (f"({key}) {_text(option, named)}" for key, option in zip(keys, options, strict=True))
    prompt = template.format(term=_text(term), options="\n".join(listed))
    return Request(term.label, [Message("user", prompt)], options=keys, max_tokens=32)


def _option_keys(count: int) -> list[str]:
    if count <= len(ascii_uppercase):
        return list(ascii_uppercase[:count])
    return [str(number + 1) for number in range(count)]


def _text(term: Term, named: bool = True) -> str:
    """The term on one line, escaped so that it cannot be read as a turn of the conversation."""
    name = term.label.replace("_", " ") if named or not term.meaning else ""
    text = unicodedata.normalize("NFC", ": ".join(filter(None, [name, term.meaning])))
    return quoted(text, _MAX_TERM_CHARACTERS)[1:-1]


def corrected_shares(sources: Taxonomy, votes: LabelVotes) -> Floats:
    """The vote shares, corrected to respect the order of OpenStreetMap's classes.

    The order of the target classes is unknown, but the mapping must be monotone: if secondary roads
    and residential streets have one target, so must tertiary roads. A service road or path cannot
    take a target of the classes above residential.
    """
    shares = votes.shares
    row_of = {
        term.label: row
        for row, term in enumerate(sources)
        if HIGHWAY_MEANINGS.get(term.label) == term.meaning and shares[row].any()
    }
    ranked = [row_of[name] for name in _RANKED if name in row_of]
    if votes.probabilities[ranked].any():
        # Discount the targets that the model favours whatever the source label.
        scaled = votes.probabilities[ranked]
        scaled /= scaled.sum(axis=0) + _DEBIAS_SMOOTHING
        shares[ranked] = scaled / scaled.sum(axis=1, keepdims=True)
    shares[ranked] = _made_monotone(shares[ranked])
    if "residential" in row_of:
        *higher, lowest = shares[ranked].argmax(axis=1)
        barred = np.isin(np.arange(shares.shape[1]), higher)
        for row in (row_of[name] for name in _BELOW_RESIDENTIAL if name in row_of):
            freed, shares[row, barred] = shares[row, barred].sum(), 0
            shares[row, lowest] += freed
    return shares


def _made_monotone(shares: Floats) -> Floats:
    """Where a winner breaks the order, give its share to the winners of the neighbouring ranks."""
    winners = shares.argmax(axis=1).tolist()
    nearby = [winners[max(rank - 1, 0) : rank + 2] for rank in range(len(shares))]

    def cost(chosen: tuple[int, ...]) -> tuple[int, float]:
        repeats = len(list(groupby(chosen))) - len(set(chosen))
        return repeats, -sum(shares[rank, target] for rank, target in enumerate(chosen))

    amended = shares.copy()
    for rank, chosen in enumerate(min(product(*nearby), key=cost)):
        if chosen != (winner := winners[rank]):
            others = np.setdiff1d(nearby[rank], winner)
            amended[rank, others] += shares[rank, winner] / len(others)
            amended[rank, winner] = 0
    return amended


@dataclass(frozen=True, eq=False)
class AlignmentProblem:
    """A city and the votes on its classes. It has no verified labels, so all folds can share it."""

    city: City
    sources: Taxonomy
    targets: Taxonomy
    source: Ints
    """Each piece's index in `sources`, or -1 if the map gives it no class."""
    votes: LabelVotes
    seed: int

    @cached_property
    def tag(self) -> Ints:
        """Each piece's source label as a number from 0, with link roads numbered separately."""
        link = self.city.pieces["link"].to_numpy()
        return np.unique(2 * self.source + link, return_inverse=True)[1]

    @cached_property
    def pseudo_labels(self) -> Ints:
        return np.append(self.votes.winners, -1)[self.source]


def build_problem(
    city: City, described: Taxonomy, targets: Taxonomy, chat: ChatSettings | None, seed: int
) -> AlignmentProblem:
    """Collect votes on each class that the map uses. A link road counts as its parent class."""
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
        if count > _MAX_CLASSES:
            raise InputError(f"Roads can have at most {_MAX_CLASSES} classes; {whose} {count:,}.")
    indices = {tag: sources.index(term) for tag, term in terms.items()}
    source = tags.replace_strict(indices, default=-1, return_dtype=pl.Int64).to_numpy()
    votes = collect_votes(sources, targets, chat)
    return AlignmentProblem(city, sources, targets, source, votes, seed)
