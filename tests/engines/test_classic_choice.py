import numpy as np
import pytest

from waylore.engines.classic.choice import Options, fit_weights

TRUE = np.array([1.5, -0.02, 0.0])


def choices(count):
    random = np.random.default_rng(0)
    clues = (random.normal(size=(3, count, 6)) * [[[1]], [[50]], [[1]]]).astype(np.float32)
    base = np.tile([0, 0, 0, 1, 1, -np.inf], (count, 1))
    utility = base + np.tensordot(TRUE, clues, 1) + random.gumbel(size=base.shape)
    return Options(base, clues), utility.argmax(axis=1)


def test_many_choices_show_the_true_weights():
    options, chosen = choices(8_000)
    weights = fit_weights(options, chosen, np.zeros(3), doubt=0.5)
    assert weights * [1, 50, 1] == pytest.approx(TRUE * [1, 50, 1], abs=0.07)
    probability = options.probabilities(weights)
    assert probability.sum(axis=1) == pytest.approx(1, abs=1e-5)
    assert not probability[:, -1].any()


def test_no_choices_leave_the_usual_weights():
    assert fit_weights(*choices(0), np.array([0.5, 1, 2]), doubt=0.5).tolist() == [0.5, 1, 2]
