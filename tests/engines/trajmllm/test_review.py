"""`analyze` with a chat model."""

import numpy as np
import polars as pl
import pytest

import waylore as wl
from tests.asking import at, first, sensible
from tests.chat_server import ChatServer, error
from tests.drives import drive, read_town
from tests.journeys import as_trips
from waylore.language import ChatError
from waylore.tasks import TASKS, find_task


@pytest.fixture(autouse=True)
def _own_replies(tmp_path, monkeypatch):
    monkeypatch.setenv("WAYLORE_CACHE", str(tmp_path / "cache"))


def round_by(north):
    return drive((0, 200), (1000, 200), (1000, north), (1600, north), (1600, 200), (2400, 200))


def test_the_top_detours_are_reviewed_and_ranked_by_their_verdicts(tmp_path):
    def script(call):
        if "driven 6000 m" in call.text:
            return {"reasoning": "The bridge is shut.", "verdict": "Road layout", "score": 0.1}
        if "driven 5200 m" in call.text:
            return {"reasoning": "No halt.", "verdict": "detour", "score": 0.9}
        return error(400)

    trips = as_trips([drive((0, 200), (2400, 200)), *map(round_by, (1400, 1600, 1800, 2000))])
    with ChatServer(script) as server:
        options = {"engine": "classic", "sample": 3, "output": tmp_path / "out", **at(server)}
        wl.analyze(trips, read_town(tmp_path), **options)
    assert len(server.calls) == 3
    table = pl.read_parquet(tmp_path / "out" / "trips.parquet")
    assert table["review_verdict"].to_list() == [None, None, "detour", None, "road layout"]
    detours, _ = find_task("anomaly").trip_lists(table.with_columns(row=np.arange(5)))
    assert detours.rows.tolist() == [2, 3, 1, 4]
    assert table["review_reason"][4] == "The bridge is shut."


def test_with_no_detour_nothing_is_asked(tmp_path):
    with ChatServer(lambda call: error(400)) as server:
        options = {"engine": "classic", "output": tmp_path / "out", **at(server)}
        found = wl.analyze(as_trips([drive((0, 200), (2400, 200))]), read_town(tmp_path), **options)
    assert not server.calls
    assert found.trips["review_score"].to_list() == [None]


def test_a_named_engine_is_scored_on_a_sample_under_one_limit(
    simulation, helsinki, tmp_path, monkeypatch
):
    for name in TASKS.keys() - {"travel-time", "destination", "anomaly"}:
        monkeypatch.delitem(TASKS, name)
    trips = first(simulation.trips, 40)
    options = {"engine": "trajmllm", "sample": 2, "max_pictures": 0, "output": tmp_path / "out"}
    with ChatServer(sensible) as server:
        analysis = wl.analyze(trips, helsinki, **options, **at(server))
        # A reply costs about a cent, so that no task alone would pass this limit.
        prices = {"input_price": 0, "output_price": 300, "max_tokens": 40, "max_cost": 0.06}
        with pytest.raises(ChatError, match="`max_cost=`"):
            wl.analyze(trips, helsinki, **options, **at(server, "dear"), **prices)
    assert set(analysis.metrics["travel-time (sample)"]) == {"classic", "trajmllm"}
    assert analysis.evaluations["travel-time (sample)"].trips["test"] == 2
