"""A chat model's majority vote, over several prompts, on where each label of a list belongs."""

from collections.abc import Iterator
from itertools import groupby, product
from string import ascii_uppercase
from typing import NamedTuple

import numpy as np

from waylore._core.arrays import Floats, Ints
from waylore._core.display import log
from waylore.errors import InputError
from waylore.language import Chat, ChatError, ChatSettings, Message, Request
from waylore.roads.alignment.taxonomy import (
    HIGHWAY_MEANINGS,
    Taxonomy,
    Term,
    as_first_released,
    term_text,
    term_vectors,
)

LOCAL_LLM = "google/flan-t5-base"
MAX_TARGETS = 500

_SHORTLIST = 3
"""The options shown to an in-process model, which is too small to choose well among more."""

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


def names_a_model(settings: ChatSettings | None) -> bool:
    """Whether the settings ask for a chat model, by its name, its server or a corpus of replies."""
    return settings is not None and bool(settings.llm or settings.base_url or settings.corpus)


def check_targets(targets: Taxonomy) -> None:
    """Refuse a list that leaves no choice, or is too long for a prompt."""
    if not 2 <= len(targets) <= MAX_TARGETS:
        raise InputError(
            f"There must be 2 to {MAX_TARGETS} labels to choose from, not {len(targets):,}."
        )


def collect_votes(
    sources: Taxonomy, targets: Taxonomy, settings: ChatSettings | None
) -> LabelVotes:
    """Ask a language model, by default a local one, every prompt for every source label."""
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
        (source, order, request)
        for source, wording in enumerate(_wordings(sources, targets, offered, chat))
        for order, request in _prompts(*wording, offered[source])
    ]
    requests = [request for *_, request in asked]
    keys = _option_keys(offered.shape[1])
    for reply, (source, order, _) in zip(chat.ask(requests), asked, strict=True):
        if reply.failure is None:
            chosen = np.arange(len(order)) == keys.index(reply.value)
            votes[source, order] += chosen
            probabilities[source, order] += reply.probabilities or chosen
    if not votes.any():
        raise ChatError(f"{chat.name} answered none of the prompts; pass another as `llm=`.")
    if unanswered := [sources[row].label for row in np.flatnonzero(~votes.any(axis=1))]:
        log.warning("%s chose no label for %s.", chat.name, ", ".join(unanswered))
    return LabelVotes(votes, probabilities / np.maximum(votes.sum(axis=1, keepdims=True), 1))


def _wordings(
    sources: Taxonomy, targets: Taxonomy, offered: Ints, chat: Chat
) -> list[tuple[Term, Taxonomy]]:
    """How to word each source and its options: as 0.1.0 did, if those replies were paid for."""
    wordings, earlier_targets = [(term, targets) for term in sources], as_first_released(targets)
    for row, term in enumerate(as_first_released(sources)):
        prompts = _prompts(term, earlier_targets, offered[row])
        if (term, earlier_targets) != wordings[row] and all(chat.has_paid(r) for _, r in prompts):
            log.info("Replies on %s are cached from its earlier description.", term.label)
            wordings[row] = term, earlier_targets
    return wordings


def _prompts(term: Term, targets: Taxonomy, offered: Ints) -> Iterator[tuple[Ints, Request]]:
    """Each request about a term, with the targets that it lists."""
    for (number, template), turn in product(enumerate(_TEMPLATES), range(_ROTATIONS)):
        order = np.roll(offered[:: (-1) ** number], number + turn * len(offered) // _ROTATIONS)
        yield order, _request(term, *template, [targets[target] for target in order])


def _is_latin(terms: Taxonomy) -> bool:
    letters = [c for term in terms for c in term.label + term.meaning if c.isalpha()]
    return 2 * sum(letter.isascii() for letter in letters) >= len(letters)


def _by_similarity(sources: Taxonomy, targets: Taxonomy) -> Ints:
    """For each source label, the targets by descending similarity of multilingual embeddings."""
    return np.argsort(-term_vectors(sources) @ term_vectors(targets).T, kind="stable")


def _request(term: Term, template: str, named: bool, options: list[Term]) -> Request:
    keys = _option_keys(len(options))
    listed = (
        f"({key}) {term_text(option, named)}" for key, option in zip(keys, options, strict=True)
    )
    prompt = template.format(term=term_text(term), options="\n".join(listed))
    return Request(term.label, [Message("user", prompt)], options=keys, max_tokens=32)


def _option_keys(count: int) -> list[str]:
    if count <= len(ascii_uppercase):
        return list(ascii_uppercase[:count])
    return [str(number + 1) for number in range(count)]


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
