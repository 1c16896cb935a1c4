"""OpenStreetMap's classes to the FHWA's in Baltimore, as verified labels grow scarce.

python benchmarks/road_alignment.py BALTIMORE_FOLDER [--llm NAME] [--base-url URL] [--draws N]
"""

import argparse
from pathlib import Path

import lightgbm as lgb
import numpy as np
import polars as pl
from scipy.sparse import csr_array

from waylore.city import read_city
from waylore.language import ChatSettings
from waylore.roads.alignment import score_table
from waylore.roads.alignment.evaluation import compare, comparisons, scored
from waylore.roads.alignment.kinship import find_kinship
from waylore.roads.alignment.problem import Problem, pose
from waylore.roads.alignment.streets import StreetModel
from waylore.roads.alignment.taxonomy import Term, read_taxonomy
from waylore.roads.alignment.verified import read_verified
from waylore.roads.graph import road_graph
from waylore.roads.splits import macro_f1

UNFAMILIAR = ["Vemma", "Tolk", "Quarn", "Bisk", "Oruna", "Drell"]


def plain_boosting(problem: Problem):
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


def whole_streets(problem: Problem, truth: np.ndarray, pieces: np.ndarray) -> str:
    """Five folds of named streets, so that no label can be carried along the scored one."""
    street, model = problem.city.derived(find_kinship).groups.street, StreetModel(problem)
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
    options = parser.parse_args()
    chat, osm = ChatSettings(options.llm, options.base_url), read_taxonomy("osm")
    city, lines = (
        read_city(options.folder / "map.osm.pbf"),
        options.folder / "functional-classes.parquet",
    )
    fhwa, truth = read_verified(city, read_taxonomy("fhwa"), lines, "functional_class")
    pieces, problem = scored(city, truth), pose(city, osm, fhwa, chat, seed=0)
    renamed = tuple(Term(name, term.meaning) for name, term in zip(UNFAMILIAR, fhwa, strict=True))
    strange = pose(city, osm, renamed, chat, seed=0)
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
