"""When `auto` gives up a slow engine."""

from types import SimpleNamespace

import numpy as np
import polars as pl
import pytest

from waylore.model.blending import EarlyStopping
from waylore.tasks import Protocol, find_task

ACTUAL_S = 1_000.0


def verdicts(trips, *errors_s, shared_s=0.0):
    """On a model with these errors in turn, against a rival's of 100 s. All share `shared_s`."""
    random = np.random.default_rng(0)
    theirs, ours, both = random.normal(size=(3, trips))
    protocol = Protocol("", None, np.full(trips, ACTUAL_S), np.arange(trips))
    task = find_task("travel-time")
    training = SimpleNamespace(task=task, validation_set=protocol, validation=protocol.rows, seed=0)

    def answers(error_s):
        return pl.DataFrame({"seconds": ACTUAL_S + shared_s * both + error_s})

    stopping = EarlyStopping(training, answers(100 * theirs), "classic")
    return [
        stopping.keep_training(SimpleNamespace(predict=lambda _, size=size: answers(size * ours)))
        for size in errors_s
    ]


def test_an_engine_that_is_far_behind_is_given_up_once_it_stops_catching_up():
    assert verdicts(2_000, 1_000, 500, 490) == [True, True, False]


def test_an_engine_that_is_behind_goes_on_while_its_blend_gains():
    assert verdicts(2_000, 130, 130, 131) == [True, True, True]


@pytest.mark.parametrize(("trips", "going_on"), [(100, False), (25_000, True)])
def test_a_small_gain_counts_only_if_there_are_trips_enough_to_show_it(trips, going_on):
    assert verdicts(trips, 150, 150, shared_s=600) == [True, going_on]
