from dataclasses import replace

import numpy as np
import pytest
from scipy.sparse import csr_array
from scipy.spatial.distance import pdist

from tests import maps
from tests.roads.alignment import towns
from waylore.roads.alignment import paper
from waylore.roads.alignment.paper import WIDTH, deepwalk
from waylore.roads.alignment.problem import build_problem
from waylore.roads.alignment.streets import fit_effects, indicators, tree_probabilities
from waylore.roads.alignment.taxonomy import read_taxonomy
from waylore.roads.graph import road_graph


@pytest.fixture(scope="module")
def problem(town, chat):
    return build_problem(town, read_taxonomy("osm"), read_taxonomy(towns.CLASSES), chat, seed=0)


def test_deepwalk_puts_neighbours_together_and_repeats(town):
    graph = road_graph(town)
    vectors = deepwalk(town, 0)
    apart_m, unlike = pdist(np.column_stack([graph.east_m, graph.north_m])), pdist(vectors)
    assert unlike[apart_m < 400].mean() < 0.6 * unlike[apart_m > 1500].mean()
    np.testing.assert_array_equal(vectors, deepwalk(replace(town), 0))


def test_deepwalk_takes_pieces_with_no_neighbour(read):
    apart = maps.Map()
    for north_m in (0, 100):
        apart.road([(0, north_m), (100, north_m)])
    vectors = deepwalk(read(apart), 0)
    assert vectors.shape == (2, WIDTH)
    assert np.linalg.norm(vectors, axis=1) == pytest.approx(1)


def test_effects_follow_the_prior_until_labels_outweigh_it():
    prior = np.tile(np.log([0.9, 0.1]), (30, 1))
    labels = np.array([1] * 9 + [-1] + [1] + [-1] * 19)
    found = fit_effects(prior, indicators(np.repeat([0, 1, -1], 10)), labels)[9::10, 1]
    assert found[0] > 0.7 > 0.5 > found[1] > found[2] == pytest.approx(0.1)
    assert fit_effects(prior, csr_array((30, 1)), labels) == pytest.approx(np.exp(prior))


def test_pretraining_teaches_the_pseudo_labels(problem):
    nothing = np.full(len(problem.source), -1)
    assert set(problem.pseudo_labels) == {0, 2}
    assert (paper.PaperModel(problem)(nothing).argmax(axis=1) == problem.pseudo_labels).all()


def test_semantic_masking_teaches_the_structural_view(problem, monkeypatch):
    def loss_without_semantics():
        model = paper.PaperModel(problem)
        model._inputs[:, : model._semantic_width] = 0
        found = model(np.full(len(problem.source), -1))
        return -np.log(found[np.arange(len(found)), problem.pseudo_labels]).mean()

    masked = loss_without_semantics()
    monkeypatch.setattr(paper, "_MASKED_SHARE", 0)
    assert masked < loss_without_semantics()


def test_trees_carry_a_label_along_its_street(town):
    truth = np.array([int(towns.true_class(name)[1]) - 1 for name in town.pieces["name"]])
    hidden = np.arange(0, len(truth), 5)
    labels = truth.copy()
    labels[hidden] = -1
    found = tree_probabilities(town, labels, 4, hidden, seed=0)
    assert found.sum(axis=1) == pytest.approx(1)
    assert (found.argmax(axis=1) == truth[hidden]).all()
