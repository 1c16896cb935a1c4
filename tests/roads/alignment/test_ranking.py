import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from waylore.roads.alignment.definitions import HIGHWAY_MEANINGS
from waylore.roads.alignment.mapping import Poll
from waylore.roads.alignment.ranking import checked_shares
from waylore.roads.alignment.taxonomy import read_taxonomy


def checked(meanings=HIGHWAY_MEANINGS, **votes):
    counts = np.array(list(votes.values()))
    poll = Poll(counts, counts / np.maximum(counts.sum(axis=1, keepdims=True), 1))
    return checked_shares(read_taxonomy({name: meanings.get(name) for name in votes}), poll)


def test_a_reading_that_breaks_the_order_goes_to_its_neighbours():
    votes = {
        "primary": [9, 0, 0],
        "secondary": [1, 0, 8],
        "tertiary": [0, 9, 0],
        "residential": [0, 0, 9],
        "service": [7, 0, 2],
    }
    assert checked(**votes).argmax(axis=1).tolist() == [0, 0, 1, 2, 2]
    assert checked({}, **votes).argmax(axis=1).tolist() == [0, 2, 1, 2, 0]  # not OSM's classes


def test_a_favourite_is_discounted_where_the_vote_is_close():
    found = checked(motorway=[9, 0, 0], primary=[9, 0, 0], secondary=[5, 4, 0], tertiary=[0, 0, 9])
    assert found.argmax(axis=1).tolist() == [0, 0, 1, 2]


def test_a_sound_unanimous_reading_stands():
    votes = {"primary": [0, 9, 0], "residential": [0, 9, 0], "service": [9, 0, 0]}
    assert checked(**votes) == pytest.approx(np.array(list(votes.values())) / 9)


@given(st.lists(st.lists(st.integers(0, 3), min_size=3, max_size=3), min_size=1, max_size=13))
def test_shares_add_up_unless_there_was_no_vote(votes):
    found = checked(**dict(zip(HIGHWAY_MEANINGS, votes, strict=False)))
    assert found.sum(axis=1) == pytest.approx([float(any(row)) for row in votes])
