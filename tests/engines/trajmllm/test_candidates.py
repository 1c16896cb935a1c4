import numpy as np

from tests.asking import first
from waylore.city.area import Area
from waylore.engines.trajmllm.candidates import find_candidates
from waylore.engines.trajmllm.course import Course
from waylore.tasks import Dataset, find_task


def test_the_true_segment_is_often_a_candidate(simulation, helsinki):
    trips = first(simulation.trips, 60)
    data = Dataset(trips.take(np.flatnonzero(trips.fix_counts > 8)), helsinki)
    exam, held = find_task("destination").protocol(data, 0), []
    for index, truth in enumerate(exam.answers.segment_id):
        course = Course.of_match(exam.questions.prefixes, index, on_route=True)
        found = find_candidates(helsinki, course, "near", Area.everywhere())
        roads = found.segment[found.segment >= 0]
        assert len(set(roads)) == len(roads) <= 20
        held.append(truth in helsinki.network.segment_id[roads])
    assert np.mean(held) > 0.45
