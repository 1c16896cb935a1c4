"""Alignment beside its baselines, as verified labels grow scarce."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from difflib import SequenceMatcher
from itertools import product

import numpy as np
import polars as pl

from waylore._core.arrays import Floats, Ints
from waylore._core.display import progress
from waylore._io.files import PathLike
from waylore.city import City
from waylore.errors import InputError
from waylore.language import ChatSettings
from waylore.roads.alignment.paper import PaperModel
from waylore.roads.alignment.problem import Problem, pose
from waylore.roads.alignment.streets import StreetModel
from waylore.roads.alignment.taxonomy import Labels, read_taxonomy
from waylore.roads.alignment.verified import read_verified
from waylore.roads.graph import road_graph
from waylore.roads.labels import NO_CLASS, is_street, scored_pieces, tagged_classes
from waylore.roads.maps import Map, as_city
from waylore.roads.splits import SPLIT_KINDS, folds, macro_f1

SHARES = (1.0, 0.1, 0.01, 0.001, 0.0)
MIN_PIECES = 50
_FOLDS = 5

Guess = Callable[[Ints], Ints]
"""From each piece's label, or -1 where it is hidden, to a label for every piece."""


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
    """The `accuracy` and `macro_f1` of each `method`, `split` and `share` of the labels."""
    if labels is None:
        raise InputError("Scores need verified labels: pass --labels.")
    described, targets, city = read_taxonomy(source), read_taxonomy(to), as_city(city)
    targets, truth = read_verified(city, targets, labels, label_column)
    pieces = scored(city, truth)
    problem = pose(city, described, targets, chat, seed)
    return compare(problem, comparisons(problem), truth, pieces, draws=draws)


def scored(city: City, truth: Ints) -> Ints:
    """The labelled pieces that count: one for each stretch of street between two junctions."""
    classless = np.flatnonzero(is_street(city) & (tagged_classes(city) == NO_CLASS))
    pieces = np.union1d(scored_pieces(city), classless)
    pieces = pieces[truth[pieces] >= 0]
    if len(pieces) < MIN_PIECES:
        raise InputError(f"Scores need {MIN_PIECES} labelled streets; there are {len(pieces)}.")
    return np.asarray(pieces)


def comparisons(problem: Problem) -> dict[str, Guess]:
    """Our method, the paper's, and what they are measured against."""

    def likeliest(model: Callable[[Ints], Floats]) -> Guess:
        return lambda labels: model(labels).argmax(axis=1)

    spelt_alike = _string_matches(problem)
    return {
        "string matching": lambda _: spelt_alike,
        "prompt only": lambda _: problem.pseudo_labels,
        "lookup table": lambda labels: _looked_up(problem, labels),
        "structure only": likeliest(PaperModel(problem, semantic=False)),
        "no structure": likeliest(PaperModel(problem, structural=False)),
        "direct supervision": likeliest(PaperModel(problem, pseudo_labels=False)),
        "paper": likeliest(PaperModel(problem)),
        "streets": likeliest(StreetModel(problem)),
    }


def compare(
    problem: Problem,
    methods: Mapping[str, Guess],
    truth: Ints,
    pieces: Ints,
    shares: Sequence[float] = SHARES,
    draws: int = 1,
) -> pl.DataFrame:
    """Five folds, whose predictions are pooled; the scores are means over the draws of labels."""
    rows = []
    rounds = [(s, draw) for s in shares for draw in range(draws if 0 < s < 1 else 1)]
    with progress("Scoring", len(SPLIT_KINDS) * len(rounds) * _FOLDS) as advance:
        for kind, (share, draw) in product(SPLIT_KINDS, rounds):
            fold = folds(road_graph(problem.city), pieces, kind, problem.seed, _FOLDS)
            guesses, shown = np.empty((len(methods), len(pieces)), np.int64), []
            for test, labels in _lessons(truth, pieces, fold, share, [problem.seed, draw]):
                guesses[:, test] = [method(labels)[pieces[test]] for method in methods.values()]
                shown.append((labels >= 0).sum())
                advance(1)
            actual = truth[pieces]
            rows += [
                (
                    name,
                    kind,
                    share,
                    np.mean(shown),
                    (guess == actual).mean(),
                    macro_f1(actual, guess),
                )
                for name, guess in zip(methods, guesses, strict=True)
            ]
    names = ["method", "split", "share", "labels", "accuracy", "macro_f1"]
    table = pl.DataFrame(rows, names, orient="row")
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
    return "\n".join(lines)


def _lessons(
    truth: Ints, pieces: Ints, fold: Ints, share: float, seed: list[int]
) -> Iterator[tuple[Ints, Ints]]:
    """For each fold: its places in `pieces`, and a share of the others' labels, one at least."""
    random = np.random.default_rng(seed)
    for number in np.unique(fold):
        others = random.permutation(pieces[fold != number])
        shown = others[: max(round(share * len(others)), share > 0)]
        labels = np.full(len(truth), -1)
        labels[shown] = truth[shown]
        yield np.flatnonzero(fold == number), labels


def _string_matches(problem: Problem) -> Ints:
    """The target whose name is spelt most like each piece's source label."""
    closest = [
        np.argmax(
            [
                SequenceMatcher(None, s.label.lower(), t.label.lower()).ratio()
                for t in problem.targets
            ]
        )
        for s in problem.sources
    ]
    return np.array([*closest, -1])[problem.source]


def _looked_up(problem: Problem, labels: Ints) -> Ints:
    """The commonest label shown for each piece's tag, or else the commonest of all."""
    tag, shown = problem.tag, labels >= 0
    counts = np.zeros((tag.max() + 1, len(problem.targets)))
    np.add.at(counts, (tag[shown], labels[shown]), 1)
    return np.asarray((counts + counts.sum(axis=0) / (shown.sum() + 1)).argmax(axis=1)[tag])
