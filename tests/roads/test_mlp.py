import warnings

import numpy as np
import pytest

from waylore.roads.mlp import initial_weights, train_mlp


def one_hot_sampler(classes):
    random = np.random.default_rng(0)

    def sample(count):
        labels = random.integers(classes, size=count)
        return np.eye(classes, dtype=np.float32)[labels], labels

    return sample


@pytest.mark.parametrize("classes", [2, 5])
def test_training_learns_the_labels_and_leaves_the_start_unchanged(classes):
    start = initial_weights(classes, 16, classes, seed=0)
    trained = train_mlp(start, one_hot_sampler(classes), 120, 32, 0.01)
    found = trained.probabilities(np.eye(classes, dtype=np.float32))
    np.testing.assert_allclose(found, np.eye(classes), atol=0.05)
    np.testing.assert_array_equal(start.hidden, initial_weights(classes, 16, classes, 0).hidden)


def test_training_continues_from_the_given_weights():
    start = initial_weights(3, 16, 3, seed=0)
    trained = train_mlp(start, one_hot_sampler(3), 1, 32, 1e-6)
    for before, after in zip(start, trained, strict=True):
        np.testing.assert_allclose(after, before, atol=1e-4)


def test_an_interrupt_that_scikit_learn_swallows_still_stops_training():
    def sample(count):
        try:
            raise KeyboardInterrupt
        except KeyboardInterrupt:
            warnings.warn("Training interrupted by user.", stacklevel=1)  # as MLPClassifier does
        return one_hot_sampler(3)(count)

    with pytest.raises(KeyboardInterrupt):
        train_mlp(initial_weights(3, 16, 3, seed=0), sample, 50, 32, 0.01)
