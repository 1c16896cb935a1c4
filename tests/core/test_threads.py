import threading

import pytest

from waylore._core.threads import JOBS, thread_map


@pytest.mark.parametrize("jobs", [None, 1, 3])
def test_results_keep_their_order(jobs):
    assert thread_map(lambda n: n * n, range(50), jobs) == [n * n for n in range(50)]
    assert thread_map(abs, [], jobs) == []


def test_work_on_a_thread_starts_no_more_threads():
    assert thread_map(lambda _: JOBS.get(), range(4), 2) == [1] * 4


def test_one_job_stays_on_the_calling_thread():
    assert set(thread_map(lambda _: threading.get_ident(), range(4), 1)) == {threading.get_ident()}
