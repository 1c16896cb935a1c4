import numpy as np

from tests.asking import first
from waylore.city.area import Area
from waylore.engines.trajmllm.candidates import find_candidates
from waylore.engines.trajmllm.trajectory import Trajectory
from waylore.tasks import Dataset, find_task


def test_the_true_segment_is_often_a_candidate(simulation, helsinki):
    trips = first(simulation.trips, 60)
    data = Dataset(trips.take(np.flatnonzero(trips.fix_counts > 8)), helsinki)
    protocol, held = find_task("destination").protocol(data, 0), []
    for index, truth in enumerate(protocol.answers.segment_id):
        prefix = Trajectory.of_match(protocol.questions.prefixes, index, on_route=True)
        found = find_candidates(helsinki, prefix, "near", Area.everywhere())
        roads = found.segment[found.segment >= 0]
        assert len(set(roads)) == len(roads) <= 20
        held.append(truth in helsinki.network.segment_id[roads])
    assert np.mean(held) > 0.45
