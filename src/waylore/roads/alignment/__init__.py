"""Aligning road classes with another taxonomy, and scoring that with ever fewer verified labels."""

from collections.abc import Callable, Mapping, Sequence
from difflib import SequenceMatcher
from itertools import product

import numpy as np
import polars as pl

from waylore._core.arrays import Floats, Ints
from waylore._core.display import log, progress
from waylore._io.files import PathLike
from waylore.city import City
from waylore.errors import InputError
from waylore.language import ChatSettings
from waylore.roads.alignment.paper import PaperModel
from waylore.roads.alignment.problem import AlignmentProblem, build_problem
from waylore.roads.alignment.streets import StreetModel
from waylore.roads.alignment.taxonomy import Labels, read_taxonomy
from waylore.roads.alignment.verified import read_verified
from waylore.roads.graph import Map, as_city, segment_table
from waylore.roads.labels import (
    NO_CLASS,
    SPLIT_KINDS,
    calibration_error,
    folds,
    is_street,
    macro_f1,
    scored_pieces,
    tagged_classes,
)

_METHODS = {"streets": StreetModel, "paper": PaperModel}
_SHARES = (1.0, 0.1, 0.01, 0.001, 0.0)
_MIN_PIECES = 50
_FOLDS = 5
_LOGGED_FROM = 0.1

LabelPredictor = Callable[[Ints], Ints | Floats]
"""From each piece's label, or -1 where it is hidden, to a label or probabilities for each."""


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
    them and are marked `verified`; the rest are learned from them and from the classes'
    descriptions, which a text encoder reads, or the model that `chat` names. `source` describes
    the map's own classes.
    """
    if method not in _METHODS:
        raise InputError(f"The method is {method!r}; it must be {' or '.join(_METHODS)}.")
    described, targets, city = read_taxonomy(source), read_taxonomy(to), as_city(city)
    targets, known = read_verified(city, targets, labels, label_column)
    problem, verified = build_problem(city, described, targets, chat, seed), known >= 0
    if not problem.sources and not verified.any():
        raise InputError(
            "The map gives its roads no classes, so there is nothing to align from. Name its class "
            "column highway or road_class, or give some roads' labels with `labels=`."
        )
    names = pl.Series([*(term.label for term in targets), None])
    for term, shares in zip(problem.sources, problem.shares, strict=True):
        best = (c for c in np.argsort(-shares) if shares[c] >= _LOGGED_FROM)
        tally = ", ".join(f"{names[int(c)]} {shares[c]:.0%}" for c in best)
        log.info("%s is read as: %s", term.label, tally or "no class")
    probabilities = _METHODS[method](problem)(known)
    answers = {
        "label": names.gather(np.where(verified, known, probabilities.argmax(axis=1))),
        "probability": np.where(verified, 1.0, probabilities.max(axis=1)),
        "verified": verified,
        "highway": city.pieces["highway"],
        "pseudo_label": names.gather(problem.pseudo_labels),
    }
    return segment_table(city, np.arange(len(known)), pl.DataFrame(answers))


def evaluate_alignment(
    city: Map,
    to: Labels = "fhwa",
    *,
    labels: PathLike | None,
    label_column: str | None = None,
    source: Labels = "osm",
    draws: int = 1,
    chat: ChatSettings | None = None,
    seed: int = 0,
) -> pl.DataFrame:
    """The `accuracy`, `macro_f1` and `calibration_error` by `method`, `split` and `share`."""
    if labels is None:
        raise InputError("Scores need verified labels: pass `labels=`.")
    described, targets, city = read_taxonomy(source), read_taxonomy(to), as_city(city)
    targets, truth = read_verified(city, targets, labels, label_column)
    pieces = pieces_to_score(city, truth)
    problem = build_problem(city, described, targets, chat, seed)
    return compare(problem, comparisons(problem), truth, pieces, draws=draws)


def pieces_to_score(city: City, truth: Ints) -> Ints:
    """The labelled pieces to score: one for each stretch of street between two junctions."""
    classless = np.flatnonzero(is_street(city) & (tagged_classes(city) == NO_CLASS))
    pieces = np.union1d(scored_pieces(city), classless)
    pieces = pieces[truth[pieces] >= 0]
    if len(pieces) < _MIN_PIECES:
        raise InputError(f"Scores need {_MIN_PIECES} labelled streets; there are {len(pieces)}.")
    return np.asarray(pieces)


def comparisons(problem: AlignmentProblem) -> dict[str, LabelPredictor]:
    """Both methods, the paper's ablations and the baselines, by name."""
    by_spelling = _string_matches(problem)
    return {
        "string matching": lambda _: by_spelling,
        "prompt only": lambda _: problem.pseudo_labels,
        "lookup table": lambda labels: _lookup_table(problem, labels),
        "structure only": PaperModel(problem, semantic=False),
        "no structure": PaperModel(problem, structural=False),
        "direct supervision": PaperModel(problem, pseudo_labels=False),
        "paper": PaperModel(problem),
        "streets": StreetModel(problem),
    }


def compare(
    problem: AlignmentProblem,
    methods: Mapping[str, LabelPredictor],
    truth: Ints,
    pieces: Ints,
    shares: Sequence[float] = _SHARES,
    draws: int = 1,
) -> pl.DataFrame:
    """Five-fold cross-validation with pooled predictions, averaged over the draws of labels."""
    rows = []
    rounds = [(s, draw) for s in shares for draw in range(draws if 0 < s < 1 else 1)]
    with progress("Scoring", len(SPLIT_KINDS) * len(rounds) * _FOLDS) as advance:
        for kind, (share, draw) in product(SPLIT_KINDS, rounds):
            fold = folds(problem.city, pieces, kind, problem.seed, _FOLDS)
            predictions, shown = np.empty((len(methods), len(pieces)), np.int64), []
            confidences = np.full(predictions.shape, np.nan)
            random = np.random.default_rng([problem.seed, draw])
            for test in (fold == number for number in np.unique(fold)):
                others = random.permutation(pieces[~test])
                given = others[: max(round(share * len(others)), share > 0)]  # at least one
                labels = np.full(len(truth), -1)
                labels[given] = truth[given]
                for row, method in enumerate(methods.values()):
                    found = method(labels)[pieces[test]]
                    if found.ndim > 1:
                        confidences[row, test], found = found.max(axis=1), found.argmax(axis=1)
                    predictions[row, test] = found
                shown.append(len(given))
                advance(1)
            for name, predicted, confidence in zip(methods, predictions, confidences, strict=True):
                right = predicted == truth[pieces]
                scores = right.mean(), macro_f1(truth[pieces], predicted)
                error = calibration_error(confidence, right)
                rows.append((name, kind, share, np.mean(shown), *scores, error))
    names = ["method", "split", "share", "labels", "accuracy", "macro_f1", "calibration_error"]
    table = pl.DataFrame(rows, names, orient="row").fill_nan(None)
    return table.group_by(names[:3], maintain_order=True).mean().with_columns(pieces=len(pieces))


def score_table(scores: pl.DataFrame) -> str:
    """`evaluate_alignment`'s result as text, with a block for each split."""
    lines = [f"Accuracy and macro-F1 on {scores['pieces'][0]:,} pieces, by share of labels used"]
    for (kind,), part in scores.group_by("split", maintain_order=True):
        shares = part["share"].unique(maintain_order=True)
        lines += ["", f"{kind:18}" + "".join(f"{f'{100 * share:g}%':>14}" for share in shares)]
        for (name,), rows in part.group_by("method", maintain_order=True):
            cells = (f"{a:.1%} {f:.3f}" for a, f in rows.select("accuracy", "macro_f1").rows())
            lines.append(f"{name:18}" + "".join(f"{cell:>14}" for cell in cells))
        if errors := part.filter(method="streets")["calibration_error"].to_list():
            lines.append(f"{'calibration error':18}" + "".join(f"{e:>14.3f}" for e in errors))
    return "\n".join(lines)


def _string_matches(problem: AlignmentProblem) -> Ints:
    """The target whose name is spelt most like each piece's source label."""
    names = [term.label.lower() for term in problem.targets]
    closest = [
        np.argmax([SequenceMatcher(None, term.label.lower(), name).ratio() for name in names])
        for term in problem.sources
    ]
    return np.array([*closest, -1])[problem.source]


def _lookup_table(problem: AlignmentProblem, labels: Ints) -> Ints:
    """The commonest training label of each piece's tag, or else the commonest overall."""
    tag, shown = problem.tag, labels >= 0
    counts = np.zeros((tag.max() + 1, len(problem.targets)))
    np.add.at(counts, (tag[shown], labels[shown]), 1)
    return np.asarray((counts + counts.sum(axis=0) / (shown.sum() + 1)).argmax(axis=1)[tag])
