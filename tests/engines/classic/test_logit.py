import numpy as np
import pytest

from waylore.engines.classic.logit import ChoiceSets, fit_logit

TRUE = np.array([1.5, -0.02, 0.0])


def simulated_choices(count):
    random = np.random.default_rng(0)
    features = (random.normal(size=(3, count, 6)) * [[[1]], [[50]], [[1]]]).astype(np.float32)
    offset = np.tile([0, 0, 0, 1, 1, -np.inf], (count, 1))
    utility = offset + np.tensordot(TRUE, features, 1) + random.gumbel(size=offset.shape)
    return ChoiceSets(offset, features), utility.argmax(axis=1)


def test_many_choices_recover_the_true_weights():
    choices, chosen = simulated_choices(8_000)
    weights = fit_logit(choices, chosen, np.zeros(3), prior_sd=0.5)
    assert weights * [1, 50, 1] == pytest.approx(TRUE * [1, 50, 1], abs=0.07)
    probability = choices.probabilities(weights)
    assert probability.sum(axis=1) == pytest.approx(1, abs=1e-5)
    assert not probability[:, -1].any()


def test_no_choices_leave_the_prior_weights():
    assert fit_logit(*simulated_choices(0), np.array([0.5, 1, 2]), prior_sd=0.5).tolist() == [
        0.5,
        1,
        2,
    ]
