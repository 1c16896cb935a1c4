"""OpenStreetMap's classes to the FHWA's in Baltimore, as verified labels grow scarce.

python benchmarks/road_alignment.py BALTIMORE_FOLDER [--llm NAME] [--base-url URL] [--draws N]
    [--wording plain|technical]
"""

import argparse
from pathlib import Path

import lightgbm as lgb
import numpy as np
import polars as pl
from scipy.sparse import csr_array

from waylore.city import read_city
from waylore.language import ChatSettings
from waylore.roads.alignment import compare, comparisons, pieces_to_score, score_table
from waylore.roads.alignment.streets import StreetModel, find_groups
from waylore.roads.alignment.taxonomy import Term, read_taxonomy
from waylore.roads.alignment.verified import read_verified
from waylore.roads.alignment.voting import AlignmentProblem, build_problem
from waylore.roads.graph import road_graph
from waylore.roads.labels import macro_f1

UNFAMILIAR = ["Vemma", "Tolk", "Quarn", "Bisk", "Oruna", "Drell"]

# The built-in descriptions of the two lists share phrases, which a user's own would not.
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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--llm")
    parser.add_argument("--base-url")
    parser.add_argument("--draws", type=int, default=10)
    parser.add_argument("--wording", choices=WORDINGS, help="other descriptions of the classes")
    options = parser.parse_args()
    chat, osm = ChatSettings(options.llm, options.base_url), read_taxonomy("osm")
    city, lines = (
        read_city(options.folder / "map.osm.pbf"),
        options.folder / "functional-classes.parquet",
    )
    fhwa, truth = read_verified(city, read_taxonomy("fhwa"), lines, "functional_class")
    if options.wording:
        fhwa = tuple(map(Term, (term.label for term in fhwa), WORDINGS[options.wording]))
    pieces, problem = pieces_to_score(city, truth), build_problem(city, osm, fhwa, chat, seed=0)
    renamed = tuple(Term(name, term.meaning) for name, term in zip(UNFAMILIAR, fhwa, strict=True))
    strange = build_problem(city, osm, renamed, chat, seed=0)
    model = StreetModel(strange)
    for posed, methods, shares in (
        (problem, comparisons(problem), (1, 0.1, 0.01, 0.001, 0)),
        (strange, {"unfamiliar names": lambda labels: model(labels).argmax(1)}, (0.01, 0.001, 0)),
        (problem, {"plain LightGBM": plain_boosting(problem)}, (1,)),
    ):
        scores = compare(posed, methods, truth, pieces, shares, options.draws)
        print(score_table(scores), end="\n\n", flush=True)
    print("streets, with whole streets held out:", whole_streets(problem, truth, pieces))


if __name__ == "__main__":
    main()
