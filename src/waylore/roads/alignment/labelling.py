"""Every road of a city in another taxonomy."""

from collections.abc import Callable

import numpy as np
import polars as pl

from waylore._core.arrays import Floats, Ints
from waylore._core.display import log
from waylore._io.files import PathLike
from waylore.errors import InputError
from waylore.language import ChatSettings
from waylore.roads.alignment.paper import PaperModel
from waylore.roads.alignment.problem import Problem, pose
from waylore.roads.alignment.streets import StreetModel
from waylore.roads.alignment.taxonomy import Labels, read_taxonomy
from waylore.roads.alignment.verified import read_verified
from waylore.roads.maps import Map, as_city
from waylore.roads.segment_tables import segment_table

METHODS: dict[str, Callable[[Problem], Callable[[Ints], Floats]]] = {
    "streets": StreetModel,
    "paper": PaperModel,
}


def align(
    city: Map,
    to: Labels = "fhwa",
    *,
    labels: PathLike | None = None,
    label_column: str | None = None,
    source: Labels = "osm",
    method: str = "streets",
    chat: ChatSettings | None = None,
    seed: int = 0,
) -> pl.DataFrame:
    """A row per segment, with its `label` among the classes of `to` and the `probability` of that.

    `labels` is a layer of lines whose `label_column` gives some roads' classes. Those roads keep
    them and are marked `verified`; the rest are learned from them and from a language model's
    reading of the classes' descriptions. `source` describes the map's own classes.
    """
    if method not in METHODS:
        raise InputError(f"The method is {method!r}; it must be {' or '.join(METHODS)}.")
    described, targets, city = read_taxonomy(source), read_taxonomy(to), as_city(city)
    targets, known = read_verified(city, targets, labels, label_column)
    problem, verified = pose(city, described, targets, chat, seed), known >= 0
    if not problem.sources and not verified.any():
        raise InputError(
            "The map gives its roads no classes, so there is nothing to align from. Name its class "
            "column highway or road_class, or give some roads' labels with --labels."
        )
    names = pl.Series([*(term.label for term in targets), None])
    for term, votes in zip(problem.sources, problem.poll.votes, strict=True):
        tally = (f"{names[int(c)]} {votes[c]}" for c in np.argsort(-votes) if votes[c])
        log.info("Votes for %s: %s", term.label, ", ".join(tally) or "none")
    probabilities = METHODS[method](problem)(known)
    answers = {
        "label": names.gather(np.where(verified, known, probabilities.argmax(axis=1))),
        "probability": np.where(verified, 1.0, probabilities.max(axis=1)),
        "verified": verified,
        "highway": city.pieces["highway"],
        "pseudo_label": names.gather(problem.pseudo_labels),
    }
    return segment_table(city, np.arange(len(known)), pl.DataFrame(answers))
