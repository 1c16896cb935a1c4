"""OpenStreetMap's classes to the FHWA's in Baltimore, as verified labels grow scarce.

python benchmarks/road_alignment.py BALTIMORE_FOLDER [--llm NAME] [--base-url URL] [--draws N]
    [--only wordings|methods]

Errors were studied on one half of the city's 1 km blocks. The other half is scored apart.
"""

import argparse
from pathlib import Path

import lightgbm as lgb
import numpy as np
import polars as pl
from scipy.sparse import csr_array

from waylore.city import read_city
from waylore.language import ChatSettings
from waylore.roads.alignment import (
    compare,
    comparisons,
    pieces_to_score,
    score_table,
)
from waylore.roads.alignment.problem import AlignmentProblem, build_problem
from waylore.roads.alignment.streets import StreetModel, find_groups
from waylore.roads.alignment.taxonomy import Term, read_taxonomy
from waylore.roads.alignment.verified import read_verified
from waylore.roads.graph import road_graph
from waylore.roads.labels import calibration_error, folds, macro_f1

HALVES_SEED = 20
UNFAMILIAR = ["Vemma", "Tolk", "Quarn", "Bisk", "Oruna", "Drell"]

# The same classes as a user might describe them.
WORDINGS = {
    "plain": [
        "A freeway of the nation's top network, which joins its urban areas and is built for "
        "high speeds and long trips, with limited access.",
        "A freeway outside the nation's top network. A barrier parts its two directions, and it"
        " has very few intersections.",
        "One of the busiest routes between the main centres of a metropolitan area, with "
        "intersections and driveways.",
        "Serves trips of moderate length and smaller areas, and connects them to the busiest "
        "routes.",
        "Gathers trips within a district, at low speeds, and funnels them to the main routes.",
        "Serves the homes and properties beside it, at the start or end of a trip, and is not "
        "for passing along.",
    ],
    "technical": [
        "The top class of arterial: a limited-access, divided highway built for mobility and "
        "long-distance travel between the major urban areas of the nation.",
        "An arterial whose directions of travel are kept apart by a barrier, with entry limited"
        " to ramps or a very few at-grade intersections. It does not serve abutting land.",
        "Serves the major centres of a metropolitan area, on its highest-volume corridors, with"
        " a high degree of mobility. It has at-grade intersections and driveways.",
        "Serves trips of moderate length and smaller geographic areas, and connects them to the"
        " higher arterial system.",
        "Gathers traffic from local roads and funnels it to the arterial network, at lower "
        "speeds and over shorter distances.",
        "Provides direct access to abutting land at the start or end of a trip, and is often "
        "designed to discourage through traffic.",
    ],
}


def plain_boosting(problem: AlignmentProblem):
    """LightGBM on the class and tags of a piece and their means over its neighbours."""
    graph = road_graph(problem.city)
    tags = problem.city.pieces.select(
        "maxspeed_kmh", "lanes", "oneway", "bridge", "tunnel", pl.col("name", "ref").is_null()
    )
    own = np.column_stack(
        [
            np.eye(problem.tag.max() + 1)[problem.tag],
            tags.cast(pl.Float32).fill_null(0).to_numpy(),
            graph.length_m,
            np.diff(graph.offsets),
        ]
    )
    first, second = graph.edges
    mean = csr_array((1 / np.diff(graph.offsets)[first], (first, second)), (graph.size,) * 2)
    inputs = np.hstack([own, mean @ own, mean @ (mean @ own)])
    settings = {"objective": "multiclass", "num_class": len(problem.targets), "verbose": -1}

    def guess(labels: np.ndarray) -> np.ndarray:
        trees = lgb.train(settings, lgb.Dataset(inputs[labels >= 0], labels[labels >= 0]), 50)
        return trees.predict(inputs).argmax(axis=1)

    return guess


def whole_streets(problem: AlignmentProblem, truth: np.ndarray, pieces: np.ndarray) -> str:
    """Five folds of named streets, so that no label can be carried along the scored one."""
    street, model = find_groups(problem.city)[0].street, StreetModel(problem)
    fold = np.random.default_rng(0).integers(5, size=street.max() + 1)[street[pieces]]
    guess = np.empty(len(pieces), int)
    for number in range(5):
        labels = np.full(len(truth), -1)
        labels[pieces[fold != number]] = truth[pieces[fold != number]]
        guess[fold == number] = model(labels).argmax(axis=1)[pieces[fold == number]]
    return f"{(guess == truth[pieces]).mean():.1%} {macro_f1(truth[pieces], guess):.3f}"


def wordings(problem: AlignmentProblem, chat, truth: np.ndarray, pieces: np.ndarray, draws: int):
    """Accuracy with 1% of the labels and with none, as the list of classes is put in other ways."""
    city, fhwa, osm = problem.city, problem.targets, read_taxonomy("osm")
    held_out = np.zeros(len(truth), bool)
    held_out[pieces] = folds(city, pieces, "blocks", HALVES_SEED, 2) == 1
    names, random = [term.label for term in fhwa], np.random.default_rng(0)
    shuffles = [random.permutation(len(fhwa)) for _ in range(5)]
    listed = [np.arange(len(fhwa))]
    for wording, meanings in {"built in": [term.meaning for term in fhwa], **WORDINGS}.items():
        for form, labels, orders in (
            ("as listed", names, listed),
            ("nonsense names", UNFAMILIAR, listed),
            ("shuffled", names, shuffles),
            ("nonsense names, shuffled", UNFAMILIAR, shuffles),
        ):
            rows = []
            for order in orders:
                terms = tuple(Term(labels[c], meanings[c]) for c in order)
                model = StreetModel(build_problem(city, osm, terms, chat, seed=0))
                answers = np.where(truth >= 0, np.argsort(order)[truth], -1)
                count = -(-draws // len(orders))
                rows.append(
                    few_labels(model, answers, pieces, held_out, 0, 1, city)
                    + few_labels(model, answers, pieces, held_out, 0.01, count, city)
                )
            cells = "{:.1%} ({:.1%}) error {:.3f} | {:.1%} ({:.1%}) error {:.3f}"
            print(f"{wording:10}{form:26}", cells.format(*np.mean(rows, axis=0)), flush=True)


def few_labels(model, truth, pieces, held_out, share: float, draws: int, city) -> list[float]:
    """Accuracy on all pieces and on the held-out half, and the calibration error on that half."""
    rows, fold = [], folds(city, pieces, "random", 0, 5)
    for draw in range(draws):
        random, found = np.random.default_rng([0, draw]), np.zeros((len(truth), truth.max() + 1))
        for number in range(5):  # the same folds and draws as in `compare`
            others = random.permutation(pieces[fold != number])
            given, labels = others[: round(share * len(others))], np.full(len(truth), -1)
            labels[given] = truth[given]
            found[pieces[fold == number]] = model(labels)[pieces[fold == number]]
        right = found.argmax(axis=1) == truth
        error = calibration_error(found.max(axis=1)[held_out], right[held_out])
        rows.append((right[pieces].mean(), right[held_out].mean(), error))
    return np.mean(rows, axis=0).tolist()


def methods(problem: AlignmentProblem, truth: np.ndarray, pieces: np.ndarray, draws: int) -> None:
    """Every method by the share of labels. Draws of a tenth differ little, so there are two."""
    every = comparisons(problem)
    for chosen, shares, count in (
        (every, (0.01, 0.001, 0), draws),
        (every, (1, 0.1), 2),
        ({"plain LightGBM": plain_boosting(problem)}, (1,), 1),
    ):
        scores = compare(problem, chosen, truth, pieces, shares, count)
        print(score_table(scores), end="\n\n", flush=True)
    print("streets, with whole streets held out:", whole_streets(problem, truth, pieces))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--llm")
    parser.add_argument("--base-url")
    parser.add_argument("--draws", type=int, default=10)
    parser.add_argument("--only", choices=("wordings", "methods"))
    options = parser.parse_args()
    chat = ChatSettings(options.llm, options.base_url)
    city = read_city(options.folder / "map.osm.pbf")
    lines = options.folder / "functional-classes.parquet"
    fhwa, truth = read_verified(city, read_taxonomy("fhwa"), lines, "functional_class")
    pieces = pieces_to_score(city, truth)
    problem = build_problem(city, read_taxonomy("osm"), fhwa, chat, seed=0)
    if options.only != "methods":
        print("No labels | 1% of them: accuracy, (on the held-out half), calibration error there")
        wordings(problem, chat, truth, pieces, options.draws)
    if options.only != "wordings":
        methods(problem, truth, pieces, options.draws)


if __name__ == "__main__":
    main()
