"""Which label of one list each label of another belongs under, by a vote over several prompts."""

import unicodedata
from string import ascii_uppercase
from typing import NamedTuple

import numpy as np
import polars as pl

from waylore._core.arrays import Floats, Ints
from waylore._core.display import log
from waylore.errors import InputError, UnavailableError
from waylore.language import Chat, ChatError, ChatSettings, Message, Request, quoted
from waylore.roads.alignment.taxonomy import Labels, Taxonomy, Term, read_spellings, read_taxonomy

LOCAL_LLM = "google/flan-t5-base"
MAX_TARGETS = 500

_SHORTLIST = 3
"""A model small enough to run in process loses its way among more options."""
_MEANING_CHARACTERS = 400


class _Wording(NamedTuple):
    template: str
    names_options: bool
    """If not, a described option is shown without its name, which then cannot mislead."""


_CLOSEST = (
    "Definitions:\n{options}\n\nTerm: {term}\nWhich definition is closest in meaning to the term?"
)
_WORDINGS = (
    _Wording(_CLOSEST, False),
    _Wording(_CLOSEST, True),
    _Wording("Categories:\n{options}\n\nWhich category does this belong to? {term}", False),
)
_ROTATIONS = 3
"""Models favour some places in a list, so each option is shown early, in the middle and late."""
PROMPTS = _ROTATIONS * len(_WORDINGS)


class Poll(NamedTuple):
    """A row for each source label, a column for each target label."""

    votes: Ints
    leaning: Floats
    """The mean probability over the prompts, or the share of votes if the model gives none."""

    @property
    def shares(self) -> Floats:
        """Of the votes, with `leaning` as half a vote more, which settles ties."""
        weights = self.votes + self.leaning / 2
        return np.asarray(weights / np.maximum(weights.sum(axis=1, keepdims=True), 1))

    @property
    def winners(self) -> Ints:
        """The target with most votes; -1 where no prompt was answered."""
        return np.where(self.votes.any(axis=1), self.shares.argmax(axis=1), -1)


def map_labels(source: Labels, target: Labels, *, chat: ChatSettings | None = None) -> pl.DataFrame:
    """For each `source`: the target `label`, its `share` of the votes, and the `runner_up`."""
    sources, targets = read_spellings(source), read_taxonomy(target)
    result = poll(sources, targets, chat)
    names = pl.Series([*(term.label for term in targets), None])
    won = np.arange(len(targets)) == result.winners[:, None]
    others = result._replace(votes=result.votes * ~won, leaning=result.leaning * ~won)
    return pl.DataFrame(
        {
            "source": [term.label for term in sources],
            "label": names.gather(result.winners),
            "share": result.votes.max(axis=1) / PROMPTS,
            "runner_up": names.gather(others.winners),
        }
    )


def poll(sources: Taxonomy, targets: Taxonomy, settings: ChatSettings | None) -> Poll:
    """Put every prompt for every source label to a model, by default a local one."""
    if not 2 <= len(targets) <= MAX_TARGETS:
        raise InputError(
            f"There must be 2 to {MAX_TARGETS} labels to choose from, not {len(targets):,}."
        )
    votes = np.zeros((len(sources), len(targets)), np.int64)
    leaning = np.zeros(votes.shape)
    if not sources:
        return Poll(votes, leaning)
    chat = Chat(settings or ChatSettings(), LOCAL_LLM)
    offered = np.broadcast_to(np.arange(len(targets)), votes.shape)
    if chat.name == LOCAL_LLM and not (_is_latin(sources) and _is_latin(targets)):
        log.warning(
            "%s cannot read this script, so the nearest text in meaning decides.", chat.name
        )
        votes[np.arange(len(sources)), _by_nearness(sources, targets)[:, 0]] = 1
        return Poll(votes, leaning)
    if chat.settings.base_url is None and len(targets) > _SHORTLIST:
        offered = np.sort(_by_nearness(sources, targets)[:, :_SHORTLIST])
    asked = [
        (source, wording, np.roll(order, number + turn * len(order) // _ROTATIONS))
        for number, wording in enumerate(_WORDINGS)
        for source, order in enumerate(offered[:, :: (-1) ** number])
        for turn in range(_ROTATIONS)
    ]
    requests = (
        _request(sources[source], wording, [targets[target] for target in order])
        for source, wording, order in asked
    )
    keys = _keys(offered.shape[1])
    for reply, (source, _, order) in zip(chat.ask(requests, len(asked)), asked, strict=True):
        if reply.failure is None:
            chosen = np.arange(len(order)) == keys.index(reply.value)
            votes[source, order] += chosen
            leaning[source, order] += reply.probabilities or chosen
    if not votes.any():
        raise ChatError(f"{chat.name} answered none of the prompts; name another with --llm.")
    if silent := [term.label for term, row in zip(sources, votes, strict=True) if not row.any()]:
        log.warning("%s chose no label for %s.", chat.name, ", ".join(silent))
    return Poll(votes, leaning / np.maximum(votes.sum(axis=1, keepdims=True), 1))


def _is_latin(terms: Taxonomy) -> bool:
    letters = [c for term in terms for c in term.label + term.meaning if c.isalpha()]
    return 2 * sum(letter.isascii() for letter in letters) >= len(letters)


def _by_nearness(sources: Taxonomy, targets: Taxonomy) -> Ints:
    """For each source label, the targets in the order of a multilingual encoder's liking."""
    from waylore.language.embedding import embed_texts

    try:
        first, second = (embed_texts(list(map(_text, terms))) for terms in (sources, targets))
    except UnavailableError as error:
        raise UnavailableError(f"{error} Or ask a server: --llm NAME --base-url URL.") from error
    return np.argsort(-first @ second.T, kind="stable")


def _request(term: Term, wording: _Wording, options: list[Term]) -> Request:
    keys = _keys(len(options))
    listed = (
        f"({key}) {_text(option, wording.names_options)}"
        for key, option in zip(keys, options, strict=True)
    )
    prompt = wording.template.format(term=_text(term), options="\n".join(listed))
    return Request(term.label, [Message("user", prompt)], options=keys, max_tokens=32)


def _keys(count: int) -> list[str]:
    if count <= len(ascii_uppercase):
        return list(ascii_uppercase[:count])
    return [str(number + 1) for number in range(count)]


def _text(term: Term, named: bool = True) -> str:
    """One plain line, in which nothing can pass for a turn of the conversation."""
    name = term.label.replace("_", " ") if named or not term.meaning else ""
    text = unicodedata.normalize("NFC", ": ".join(filter(None, [name, term.meaning])))
    return quoted(text, _MEANING_CHARACTERS)[1:-1]
