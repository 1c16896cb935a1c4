from dataclasses import replace

import numpy as np
import polars as pl
import pytest

import waylore as wl
from tests.asking import at, first, length_m, requests, sensible
from tests.chat_server import ChatServer
from waylore.tasks import Dataset, find_task

FARE = """
name = "fare"
visible = ["route"]
[prompt]
task = "Say what the trip cost."
[answer.euros]
type = "number"
minimum = 0
maximum = 100
[answer.copy]
type = "text"
"""


@pytest.fixture(scope="module")
def matched(simulation, helsinki):
    return wl.match(first(simulation.trips, 60), helsinki)


@pytest.fixture
def fare(tmp_path):
    def write(old="", new=""):
        (tmp_path / "fare.toml").write_text(FARE.replace(old, new), "utf-8-sig", newline="\r\n")
        return tmp_path / "fare.toml"

    return write


@pytest.mark.parametrize("visible", [[], ["departure"], ["fixes"], ["fixes", "times"]])
def test_only_what_is_visible_reaches_a_request(fare, matched, visible):
    path, trips = fare('["route"]', str(visible)), first(matched.trips, 1)
    later = replace(trips, time=trips.time + 4096, departure=trips.departure + 4096)
    slower = replace(trips, time=trips.departure + (trips.time - trips.departure) * 1.25)
    usual, late, slow = (requests(path, each, matched.city)[0] for each in (trips, later, slower))
    assert (usual.digest != late.digest) == ("departure" in visible)
    assert (usual.digest != slow.digest) == ("times" in visible)
    assert (" fixes, " in usual.text) == ("fixes" in visible)


def test_a_number_is_fitted_scored_and_saved(fare, matched, tmp_path):
    labels = pl.DataFrame({"trip_id": matched.trips.ids, "euros": matched.routes.length_m / 100})

    def script(call):
        if call.body["model"] == "mute":
            return "No."
        return {"reasoning": "By the metre.", "euros": length_m(call) / 100, "copy": "yes"}

    with ChatServer(script) as server:
        options = {"engine": "trajmllm", "labels": labels, "max_pictures": 0}
        found = wl.evaluate(fare(), matched, **options, **at(server, ["able", "mute"])).metrics
        wl.fit(fare(), matched, rounds=0, **options, **at(server)).save(tmp_path / "model")
        fare().unlink()
        table = wl.load(tmp_path / "model", **at(server)).predict(first(matched, 2))
    assert found["trajmllm able"]["mae"] < 0.06 < found["median answer"]["mae"]
    assert found["trajmllm mute"]["mae"] >= 50
    assert table["copy"].to_list() == ["yes", "yes"]


def test_labels_as_a_spreadsheet_saves_them(matched, tmp_path):
    ids = matched.trips.ids.to_list()
    rows = [f"{ids[n]};{' WORK' if n % 4 else 'home'};x" for n in range(58)] + [f"{ids[-1]};;", ""]
    (tmp_path / "l.csv").write_text("\r\n".join(["Trip_ID;Purpose;note", *rows]), "utf-8-sig")
    with ChatServer(sensible) as server:
        options = {"labels": tmp_path / "l.csv", "max_pictures": 0} | at(server)
        found = wl.evaluate("purpose", matched, engine="trajmllm", **options)
    right_pct = 100 * np.mean(found.test_rows % 4 > 0)
    assert found.left_out == {"no label": 2}
    assert found.metrics["trajmllm"]["accuracy_pct"] == pytest.approx(right_pct)
    assert found.metrics["commonest answer"]["accuracy_pct"] == pytest.approx(right_pct)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("trip_id,why\n1,work", "must include trip_id and purpose"),
        ("", "must include trip_id and purpose"),
        ("trip_id,purpose\n1,golf", "'golf'"),
        ("trip_id,purpose\n1,work\n1,home", "two different labels"),
    ],
)
def test_wrong_labels(text, message, tmp_path):
    (tmp_path / "l.csv").write_text(text)
    with pytest.raises(wl.InputError, match=message):
        find_task("purpose", tmp_path / "l.csv")


def test_a_decimal_comma_in_labels_is_read_unless_it_may_part_thousands(fare, tmp_path):
    (path := tmp_path / "l.csv").write_text("trip_id;euros\n1;7,5\n2;12,25")
    assert find_task(fare(), path)._labels["label"].to_list() == [7.5, 12.25]
    path.write_text("trip_id;euros\n1;1,250")
    with pytest.raises(wl.InputError, match="'1,250'"):
        find_task(fare(), path)


def test_scoring_needs_labels(matched):
    with pytest.raises(wl.InputError, match="pass `labels=`"):
        find_task("purpose").exclusions(Dataset(matched))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("visible", "visable", "visable: there is no such key"),
        ('["route"]', '"route"', "visible: it must be a list"),
        ('"route"', '"times"', "need fixes too"),
        ('"route"', '"weather"', "'route', 'fixes', 'times' or 'departure'"),
        ("maximum = 100", "", "answer.euros: a number"),
        ('"text"', '"choice"', "answer.copy: a choice"),
        ("answer.copy", "answer.status", "column status already"),
        ('"fare"', '"mode"', "built-in"),
        ('"fare"', "fare", "not valid TOML"),
    ],
)
def test_a_wrong_file_is_named_with_its_fault(fare, old, new, message):
    with pytest.raises(wl.InputError, match=message):
        find_task(fare(old, new))
