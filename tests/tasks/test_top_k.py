from collections import Counter

import numpy as np
import polars as pl
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from waylore.tasks.top_k import NO_LABEL, TopK, accuracies

shapes = st.tuples(st.integers(0, 4), st.integers(1, 20))


@given(arrays(np.int64, shapes, elements=st.integers(NO_LABEL, 8)))
def test_votes_are_counted_as_by_hand(votes):
    found = TopK.of_votes(votes, 1.0)
    for row, labels, totals in zip(votes, *found, strict=True):
        expected = (Counter(row[row != NO_LABEL]).most_common(5) + [(NO_LABEL, 0)] * 5)[:5]
        assert list(zip(labels, totals, strict=True)) == expected


@given(arrays(np.float32, shapes, elements=st.sampled_from([0, 0.125, 0.25, 0.5, 1])))
def test_the_best_scores_come_first_and_impossible_ones_never(scores):
    for row, labels, best in zip(scores, *TopK.of_scores(scores), strict=True):
        listed = labels[labels != NO_LABEL]
        assert list(best) == sorted([*row, 0, 0, 0, 0], reverse=True)[:5]
        assert list(row[listed]) == list(best[best > 0])
        assert len(set(listed)) == len(listed)


def test_columns_keep_long_ids_exactly_and_unused_ranks_null():
    names = [(f"id{place}", f"p{place}") for place in range(5)]
    found = TopK.of_votes(np.array([[2**62 + 1, 2**62 + 3, 2**62 + 3], [NO_LABEL] * 3]), 0.25)
    frame = pl.DataFrame(found.columns(names))
    assert frame.row(0)[:6] == (2**62 + 3, 0.5, 2**62 + 1, 0.25, None, None)
    np.testing.assert_equal(tuple(TopK.of_columns(frame, names)), tuple(found))


def test_having_no_answer_is_never_right():
    errors = TopK.of_votes(np.array([[4, 4, 6]] * 4), 1.0).hits(np.array([4, 6, 5, NO_LABEL]))
    assert accuracies(errors) == {"acc1_pct": 25, "acc5_pct": 50}
