import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import minimize

from tests.altered import at_sea, first_fixes, untimed
from waylore._core.geometry import distance_m
from waylore.city import read_city
from waylore.engines import Config
from waylore.engines.classic.destination import ClassicDestination
from waylore.engines.classic.destination.features import Transitions
from waylore.engines.classic.destination.voting import (
    ENDING,
    NARROW,
    ONWARD,
    PrefixNeighbours,
    TrainingEnds,
    count_votes,
    median_places,
)
from waylore.evaluation.scoring import score
from waylore.model.splits import split_trips
from waylore.tasks import Dataset
from waylore.tasks.destination import HORIZONS, TASK, DestinationQuestions
from waylore.workflows.demo.simulator import HELSINKI

PROBABILITIES = [f"probability_{place}" for place in range(1, 6)]


@pytest.fixture(scope="module")
def prepared(simulation, helsinki):
    return split_trips(TASK, Dataset(simulation.trips, helsinki), 0.25, 0)


@pytest.fixture(scope="module")
def model(prepared):
    return ClassicDestination.fit(prepared.training, Config())


@pytest.fixture(scope="module")
def protocol(prepared):
    return TASK.protocol(prepared.test, 0)


@pytest.mark.parametrize("name", [TASK.protocol_names[0], "at 50%"])
def test_it_beats_both_baselines(model, prepared, name):
    protocol = TASK.protocol(prepared.test, 0, name)
    ours = score(TASK, protocol, model.predict)
    for baseline in TASK.baselines(prepared.training).values():
        theirs = score(TASK, protocol, baseline)
        assert ours["mean_error_m"] < 0.85 * theirs["mean_error_m"]
        assert ours["acc5_pct"] > theirs["acc5_pct"]


def test_each_horizon_is_the_better_one_for_its_own_protocol(model, prepared):
    for name in (TASK.protocol_names[0], "at 30%"):
        protocol = TASK.protocol(prepared.test, 0, name)
        errors = {
            horizon: TASK.errors(
                protocol, model.predict(DestinationQuestions(protocol.questions.prefixes, horizon))
            )
            for horizon in HORIZONS
        }
        best = min(errors, key=lambda horizon: errors[horizon]["error_m"].mean())
        assert best == protocol.questions.horizon


def test_probabilities_are_ordered_and_about_right(model, protocol):
    answers = model.predict(protocol.questions)
    probability = answers[PROBABILITIES].to_numpy()
    assert (np.diff(probability) <= 0).all()
    assert probability.sum(axis=1).max() <= 1
    assert all(len(set(row)) == 5 for row in answers.select("^segment_id_.$").iter_rows())
    listed = TASK.errors(protocol, answers)["top5"].mean()
    assert probability.sum(axis=1).mean() == pytest.approx(listed, abs=0.12)


@pytest.mark.parametrize("horizon", HORIZONS)
def test_no_row_depends_on_its_batch(model, protocol, horizon):
    prefixes = protocol.questions.prefixes
    together = model.predict(DestinationQuestions(prefixes, horizon))
    for rows in ([], [0], [123], [200, 3, 3, 77]):
        alone = model.predict(DestinationQuestions(prefixes.take(np.array(rows, int)), horizon))
        assert alone.schema == together.schema
        assert alone.rows() == [together.row(row) for row in rows]


def test_a_saved_model_answers_alike(model, protocol, tmp_path):
    model.save(tmp_path)
    for horizon in HORIZONS:
        questions = DestinationQuestions(protocol.questions.prefixes, horizon)
        assert ClassicDestination.load(tmp_path).predict(questions).equals(model.predict(questions))


def test_a_map_cropped_to_the_prefix_gives_the_same_answer(model, protocol, helsinki):
    prefixes, beyond = protocol.questions.prefixes.trips, 0
    for row in np.argsort(prefixes.at_end(prefixes.lat))[[0, -1]]:
        trips = first_fixes(prefixes.take(np.array([row])), 2)
        crop = read_city(HELSINKI, around=trips.box.grown(120))
        whole, cropped = (
            model.predict(TASK.ask(Dataset(trips, city), TASK.options(horizon="any")).questions)
            for city in (helsinki, crop)
        )
        assert cropped.equals(whole)
        beyond += np.isin(cropped.row(0)[2::2], crop.network.segment_id, invert=True).sum()
    assert beyond > 0


@pytest.mark.parametrize("alter", [lambda trips: first_fixes(trips, 1), untimed, at_sea])
def test_a_poor_prefix_is_answered_near_where_it_is(model, protocol, helsinki, alter):
    trips = alter(protocol.questions.prefixes.trips)
    answers = model.predict(DestinationQuestions(Dataset(trips, helsinki).matched, "near"))
    here = (trips.at_end(trips.lon), trips.at_end(trips.lat))
    assert distance_m(*here, answers["lon"].to_numpy(), answers["lat"].to_numpy()).max() < 1_000
    assert answers.select(pl.all_horizontal(pl.col(PROBABILITIES).is_finite()).all()).item()


@pytest.mark.parametrize("alter", [lambda trips: trips, untimed, at_sea])
def test_the_fewest_trips_can_be_learnt_from(prepared, helsinki, alter, tmp_path):
    trips = alter(prepared.test.trips.take(np.arange(TASK.fewest_trips)))
    small = split_trips(TASK, Dataset(trips, helsinki), 0.1, 0)
    ClassicDestination.fit(small.training, Config()).save(tmp_path)
    for name in TASK.protocol_names[:2]:
        scores = score(
            TASK, TASK.protocol(small.test, 0, name), ClassicDestination.load(tmp_path).predict
        )
        assert scores["mean_error_m"] < 1_000


def random_neighbours(random, blocks, segments, ends):
    """The same neighbours for a question on each of these segments."""
    squares = np.tile(random.uniform(0, 3, (blocks, 64)).astype(np.float32), (len(segments), 1, 1))
    near = np.tile(np.arange(blocks), (len(segments), 1))
    estimate = np.zeros((len(segments), 2), np.float32)
    return PrefixNeighbours(near, squares, np.array(segments), estimate, ends)


@given(st.integers(0, 2**32), st.integers(1, 6))
def test_the_place_has_the_least_expected_distance(seed, blocks):
    random = np.random.default_rng(seed)
    end = random.exponential(500, (blocks, 2, 64)).astype(np.float32)
    ends = TrainingEnds(np.zeros((blocks, 64), np.uint32), end, np.zeros_like(end))
    neighbours, none = random_neighbours(random, blocks, [0], ends), np.zeros(0, np.float32)
    nobody = Transitions(np.zeros(2, np.int64), none.astype(np.uint32), none, none)
    found = median_places(neighbours, np.zeros((1, 2), np.float32), nobody, 1.0, 0.1)[0]

    def expected_m(place):
        apart_m = np.hypot(end[:, 0] - place[0], end[:, 1] - place[1])
        return np.average(apart_m, weights=(1 + neighbours.squares[0].astype(float)) ** -4)

    least_m = minimize(expected_m, [400, 400], method="Nelder-Mead").fun
    assert expected_m([found.real, found.imag]) < 1.02 * least_m


@given(seed=st.integers(0, 2**32))
def test_votes_are_counted_as_by_brute_force(model, seed):
    near, random = model.horizons["near"], np.random.default_rng(seed)
    known, segments, transitions = near.known, near.candidates, near.transitions
    segment = random.integers(len(known) + 1)
    neighbours = random_neighbours(random, 5, [segment, segment], near.ends)
    count = count_votes(neighbours, segments, transitions)

    votes = {NARROW: (near.ends.candidate[:5].ravel(), (1 + neighbours.squares[1].ravel()) ** -4)}
    for source, table in zip((ENDING, ONWARD), transitions, strict=True):
        run = slice(*table.offsets[segment : segment + 2])
        votes[source] = (table.candidate[run], table.votes[run])
    listed = (count.candidate[1] >= 0) & (count.candidate[1] < len(known))
    candidates = count.candidate[1, listed]
    assert count.candidate[1, 0] == segment
    assert len(set(candidates)) == len(candidates) > 5
    for source, (candidate, vote) in votes.items():
        own = np.bincount(candidate, vote, len(known) + 1)
        around = np.bincount(segments.zone, own)[segments.zones].sum(axis=1)
        found = count.votes[1, listed, :, source]
        np.testing.assert_allclose(found[:, 0], own[candidates], rtol=1e-4)
        np.testing.assert_allclose(found[:, 2], around[candidates], rtol=1e-4)
