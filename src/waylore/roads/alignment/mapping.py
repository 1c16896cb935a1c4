"""Mapping any list of labels to another: by level if both are of roads, or else by votes."""

import numpy as np
import polars as pl

from waylore.language import ChatSettings
from waylore.roads.alignment.hierarchy import is_of_roads
from waylore.roads.alignment.placement import Crosswalk
from waylore.roads.alignment.taxonomy import Labels, read_spellings, read_taxonomy, spelling_key
from waylore.roads.alignment.voting import PROMPTS, check_targets, collect_votes, names_a_model


def map_labels(source: Labels, target: Labels, *, chat: ChatSettings | None = None) -> pl.DataFrame:
    """For each `source`: the target `label`, its `share` of the votes, and the `runner_up`.

    Unless `chat` names a model, two lists of road classes are matched by level, and `share` is
    then a probability.
    """
    sources, targets = read_spellings(source), read_taxonomy(target)
    check_targets(targets)
    distinct = {spelling_key(term.label): term for term in sources}
    listed = tuple(distinct.values())
    if not names_a_model(chat) and is_of_roads(targets) and is_of_roads(listed):
        rows = tuple(distinct[spelling_key(term.label)] for term in sources)
        scores = Crosswalk.read(rows, listed, targets, seed=0).by_class()
        share = scores.max(axis=1)
    else:
        votes = collect_votes(sources, targets, chat)
        scores, share = votes.shares * (votes.counts > 0), votes.counts.max(axis=1) / PROMPTS
    best = np.argsort(-scores, kind="stable")[:, :2]
    first, second = np.where(np.take_along_axis(scores, best, axis=1) > 0, best, -1).T
    names = pl.Series([*(term.label for term in targets), None])
    return pl.DataFrame(
        {
            "source": [term.label for term in sources],
            "label": names.gather(first),
            "share": share,
            "runner_up": names.gather(second),
        }
    )
