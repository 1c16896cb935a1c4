"""The requests of the default preset."""

import re
from dataclasses import replace
from itertools import combinations

import numpy as np
import pytest

import waylore as wl
from tests.asking import TASKS, first, requests
from tests.drives import drive, read_town
from tests.journeys import as_trips
from tests.maps import grid
from waylore.city.area import Area
from waylore.engines.chat import Item
from waylore.engines.trajmllm.fast.roads_ahead import likeliest, reach_m, roads_ahead
from waylore.engines.trajmllm.history import History
from waylore.engines.trajmllm.trajectory import Trajectory
from waylore.language.cost import estimate_tokens
from waylore.tasks import Dataset, find_task

CORNERS = (0, 0), (2000, 0), (2000, 1000), (3000, 1000)


@pytest.fixture(scope="module")
def town(tmp_path_factory):
    """With long Chinese names everywhere."""
    town = grid(21, 11, 200)
    for way, (_, tags) in town.ways.items():
        tags["name"] = f"{way}" + "长安街" * 30
    for east in range(100, 4000, 100):
        town.node((east, 10), name=f"{east}" + "餐厅" * 40, amenity="hospital")
    return read_town(tmp_path_factory.mktemp("town"), town)


def text_of(task, tracks, town, **options):
    return requests(task, as_trips(tracks), town, max_pictures=0, **options)[0].text


@pytest.mark.parametrize("task", TASKS)
def test_any_trip_fits_in_2000_tokens_or_gets_a_status(task, town):
    laps = drive(*[(0, 0), (4000, 0), (4000, 1000), (0, 1000)] * 5, every_s=2)
    parked, road = np.array([[200.0, 0, 0], [200, 0, 30], [200, 0, 90]]), drive(*CORNERS)
    wild, leaving, same_instant = road.copy(), drive((3000, 0), (9000, 0)), road * [1, 1, 0]
    wild[9, :2], same_instant[5:, 2] = (400_000, 900_000), 60
    tracks = [laps, parked, road[:2], road[:1], road[:0], wild, leaving, leaving[-9:], same_instant]
    trips = as_trips([*tracks, road])
    untimed = replace(trips, time=trips.time * np.nan, departure=trips.departure * np.nan)
    found = [*requests(task, trips, town), *requests(task, untimed, town)]
    assert len(found) >= 3
    for request in found:
        assert estimate_tokens(request) <= 2000
        assert 1 <= len(request.pictures) <= 2
        assert not re.search(r"\bnan\b|\binf\b", request.text)


def test_a_detour_is_shown_beside_the_expected_route(town):
    round_the_block = (0, 400), (1600, 400), (1600, 1000), (2000, 1000), (2000, 400), (4000, 400)
    [request] = requests("anomaly", as_trips([drive(*round_the_block)]), town)
    lengths = re.findall(r"driven (\d+) m .*expected (\d+) m", request.text)
    (driven, expected), (part, instead) = np.array(lengths, int)
    assert (driven, expected) == (5200, 4000)
    assert part < 2600
    assert part - instead >= 900
    assert len(request.pictures) == 2


def test_halts_shifted_fixes_and_the_maps_edge_are_told(town):
    waiting = np.vstack([drive((0, 0), (900, 0)), drive((900, 0), (3000, 0), start_s=390)])
    assert "Halts of a minute or more: 300 s at fix 6." in text_of("anomaly", [waiting], town)
    shifted = drive((0, 1000), (4000, 1000))
    shifted[10:14, 1] += 300
    assert "Steps from fix 7, in metres: 150 150 335" in text_of("anomaly", [shifted], town)
    assert re.search(r"unmapped land: \d+-40", text_of("anomaly", [drive((0, 0), (6000, 0))], town))


def test_candidates_lie_ahead_and_apart(town):
    prefix = Trajectory.of_match(
        wl.match(as_trips([drive((0, 1000), (2100, 1000))]), town), 0, on_route=True
    )
    reach = reach_m(prefix, "near")
    found = likeliest(town, roads_ahead(town, prefix, "near", Area.everywhere(), None), reach, None)
    assert len(found) == 20
    assert min(abs(a.place - b.place) for a, b in combinations(found, 2)) >= 0.15 * reach
    assert all(one.place.real >= 0 for one in found)


def test_the_last_segment_is_usually_within_a_candidate(simulation, helsinki):
    trips = first(simulation.trips, 60)
    data = Dataset(trips.take(np.flatnonzero(trips.fix_counts > 8)), helsinki)
    protocol, held = find_task("destination").protocol(data, 0), []
    for index, truth in enumerate(protocol.answers.segment_id):
        prefix = Trajectory.of_match(protocol.questions.prefixes, index, on_route=True)
        ahead = roads_ahead(helsinki, prefix, "near", Area.everywhere(), None)
        found = likeliest(helsinki, ahead, reach_m(prefix, "near"), None) if ahead else []
        held.append(any(truth in helsinki.network.segment_id[one.segments] for one in found))
    assert np.mean(held) > 0.65


def past(*starts_and_speeds):
    return as_trips([drive(*CORNERS, speed_mps=v, start_s=s) for s, v in starts_and_speeds])


@pytest.mark.parametrize(
    ("task", "told"),
    [
        ("travel-time", "4000 m in 800 s"),
        ("destination", "Past trips that came this way"),
        ("anomaly", "same places drove 4000 m."),
    ],
)
def test_history_holds_only_trips_that_had_ended(task, told, town):
    model, asked = wl.unfitted(task, "trajmllm", max_pictures=0), past((5000, 5))
    questions = model.task.protocol(Dataset(asked, town), 0, model.task.protocol_names[0]).questions
    if task == "anomaly":
        questions = Dataset(asked, town)

    def text(trips):
        builder = replace(model.pipeline.chat.builder, history=History.of(Dataset(trips, town), 0))
        return builder.request(questions, Item(0, ""))[0].text

    # The second is under way at the departure, and the third is the trip itself.
    assert text(past((0, 5), (4900, 4), (5000, 5), (9000, 8))) == text(past((0, 5)))
    assert told in text(past((0, 5)))
    assert "ast trip" not in text(past((4900, 4))).split("# Format")[1]


def test_recent_traffic_stops_at_the_departure(town, tmp_path):
    model = wl.unfitted("travel-time", "trajmllm", max_pictures=0)

    def text(*recent):
        options = {"recent": past(*recent), "output": tmp_path / "asked.jsonl"}
        return model.export_requests(past((5000, 10)), town, **options)[0].read_text()

    ended = (2000, 5), (2500, 5), (3000, 5)
    assert "the 3 trips that ended in the last hour" in text(*ended)
    assert "100% of this route" in text(*ended)
    assert text((-9000, 20), *ended, (4900, 2), (6000, 2)) == text(*ended)


def test_the_papers_own_ablations_imply_its_preset(town):
    assert "Stretch S2" in text_of("anomaly", [drive(*CORNERS)], town, without="order")
    with pytest.raises(wl.InputError, match='Only `preset="paper"`'):
        wl.unfitted("anomaly", "trajmllm", preset="fast", without="order")
