import logging
import signal
import subprocess
import sys
from dataclasses import replace

import geopandas
import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal

import waylore as wl
from tests.asking import sensible
from tests.chat_server import ChatServer
from waylore.batch import journal, partitions
from waylore.cli import main
from waylore.tasks import TASKS
from waylore.workflows import matches
from waylore.workflows.demo.simulator import HELSINKI

KILLED_AFTER_THREE = """
import os, signal, sys
from waylore.batch import journal, partitions
from waylore.cli import main

def add(self, key, tables, add=journal.Journal.add):
    add(self, key, tables)
    if self.keys.index(key) == 2:
        os.kill(os.getpid(), signal.SIGKILL)

partitions.PARTITION_FIXES, journal.Journal.add = 400, add
main(sys.argv[1:])
"""


@pytest.fixture(scope="module")
def trips(simulation):
    """The first partitions hold no trip that has an answer."""
    good = simulation.trips.take(np.arange(120))
    empty = good.select(np.arange(45), np.zeros(46, int), np.zeros(0, int))
    far = replace(good.take(np.arange(30)), lon=good.take(np.arange(30)).lon + 1)
    joined = wl.Trips.join([empty, far, good])
    return replace(joined, table=joined.table.with_columns(trip_id=np.arange(len(joined))))


@pytest.fixture
def small(monkeypatch):
    monkeypatch.setattr(partitions, "PARTITION_FIXES", 400)


def stop_after(patch, count):
    def add(self, key, tables, add=journal.Journal.add):
        add(self, key, tables)
        if self.keys.index(key) == count - 1:
            raise KeyboardInterrupt

    patch.setattr(journal.Journal, "add", add)


def interrupted(write, *arguments, **options):
    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):  # noqa: PT012
        stop_after(patch, 3)
        write(*arguments, **options)


@pytest.mark.parametrize("task", TASKS)
def test_partitions_change_no_answer(task, trips, simulation, helsinki, tmp_path, request):
    if task == "mode":
        model = wl.unfitted(task)
    else:
        model = wl.fit(task, simulation.trips.take(np.arange(300)), helsinki, engine="classic")
    whole = model.predict(trips, helsinki, legs=task == "mode")
    request.getfixturevalue("small")
    written = model.predict_to_file(
        trips, helsinki, output=tmp_path / "out.parquet", legs=task == "mode"
    )
    assert_frame_equal(pl.read_parquet(written.path), whole)
    assert written.statuses["ok"] == (whole["status"] == "ok").sum() > 100
    assert [path.name for path in tmp_path.iterdir()] == ["out.parquet"]


@pytest.mark.parametrize("name", ["out.csv", "out.gpkg", "out.geojson"])
def test_every_format_is_written_in_parts(name, trips, helsinki, tmp_path, small):
    model, read = wl.unfitted("anomaly"), geopandas.read_file
    model.predict_to_file(trips, helsinki, output=tmp_path / name)
    wl.write_table(model.predict(trips, helsinki), tmp_path / f"whole-{name}")
    assert len(read(tmp_path / name)) == len(trips)
    in_parts = read(tmp_path / name).drop(columns="attribution", errors="ignore")
    assert in_parts.equals(read(tmp_path / f"whole-{name}"))


def test_partitions_change_no_match(trips, helsinki, tmp_path, small):
    wl.match_to_folder(trips, helsinki, output=tmp_path / "out")
    whole = wl.match(trips, helsinki)
    for name in ("fix", "traversal", "route"):
        (path,) = (tmp_path / "out").glob(f"{name}*")
        assert_frame_equal(pl.read_parquet(path), getattr(whole, f"{name}_table")())


def test_partitions_change_no_speed(trips, helsinki, tmp_path, small):
    wl.speeds(trips, helsinki, output=tmp_path / "speeds.parquet")
    whole = wl.match(trips, helsinki).speed_table()
    assert len(whole) > 300
    assert_frame_equal(pl.read_parquet(tmp_path / "speeds.parquet"), whole, rel_tol=1e-12)


@pytest.mark.parametrize("command", [["match"], ["predict", "anomaly", "--engine", "classic"]])
def test_a_killed_command_carries_on(command, trips, helsinki, tmp_path, small, capsys):
    source, suffix = tmp_path / "trips.csv", "" if command == ["match"] else ".parquet"
    wl.match(trips, helsinki).fix_table().select("trip_id", "time", "lon", "lat").write_csv(source)
    line = [*command, str(source), "--map", str(HELSINKI), "-o"]
    resumed, straight = (tmp_path / f"{name}{suffix}" for name in ("resumed", "straight"))
    killed = subprocess.run([sys.executable, "-c", KILLED_AFTER_THREE, *line, resumed])
    assert killed.returncode == -signal.SIGKILL
    assert not resumed.exists()
    for output in (resumed, straight):
        with pytest.raises(SystemExit):
            main([*line, str(output)])
    assert capsys.readouterr().err.count("Resuming: 3 of") == 1
    table = "" if suffix else "traversals.parquet"
    assert (resumed / table).read_bytes() == (straight / table).read_bytes()
    assert not list(tmp_path.glob(".*"))


def test_only_sound_partitions_are_kept(trips, helsinki, tmp_path, small, monkeypatch):
    interrupted(wl.match_to_folder, trips, helsinki, output=tmp_path / "out")
    damaged = max(tmp_path.glob(".out.unfinished/*.zip"), key=lambda path: path.stat().st_size)
    content = bytearray(damaged.read_bytes())
    content[len(content) // 2] ^= 1
    damaged.write_bytes(content)
    runs, run = [], matches._match
    monkeypatch.setattr(matches, "_match", lambda *given: runs.append(given[1]) or run(*given))
    wl.match_to_folder(trips, helsinki, output=tmp_path / "out")
    resumed, runs[:] = len(runs), []
    wl.match_to_folder(trips, helsinki, output=tmp_path / "out")
    assert resumed == len(runs) - 2


@pytest.mark.parametrize("change", ["model", "option", "trips", "ids", "map"])
def test_other_work_is_not_resumed(change, simulation, helsinki, tmp_path, small, caplog):
    trips, output = simulation.trips.take(np.arange(100)), tmp_path / "out.parquet"
    model, city, options = wl.unfitted("similar"), helsinki, {}
    interrupted(model.predict_to_file, trips, city, output=output)
    if change == "model":
        model = wl.fit("similar", trips, engine="classic")
    elif change == "option":
        options = {"top": 3}
    elif change == "trips":  # the last trip is in no finished partition, but is searched by all
        trips = trips.take(np.arange(99))
    elif change == "ids":
        trips = replace(trips, table=trips.table.reverse())
    else:
        city = wl.read_city(HELSINKI, profile="bike")
    with caplog.at_level(logging.INFO, "waylore"):
        model.predict_to_file(trips, city, output=output, **options)
    assert "Resuming" not in caplog.text
    assert_frame_equal(pl.read_parquet(output), model.predict(trips, city, **options))


def test_a_model_with_other_names_is_not_resumed(simulation, helsinki, tmp_path, small, caplog):
    trips, output = simulation.trips.take(np.arange(150)), tmp_path / "out.parquet"
    hidden = replace(trips, table=trips.table.with_columns(driver=pl.format("x{}", "driver")))
    old, new = (wl.fit("driver", some, helsinki, engine="classic") for some in (trips, hidden))
    assert old.record["scores"] == new.record["scores"]
    new.save(tmp_path / "new")
    for first, resumes in ((old, False), (wl.load(tmp_path / "new"), True)):
        interrupted(first.predict_to_file, trips, helsinki, output=output)
        with caplog.at_level(logging.INFO, "waylore"):
            wl.load(tmp_path / "new").predict_to_file(trips, helsinki, output=output)
        assert ("Resuming" in caplog.text) == resumes
        assert pl.read_parquet(output)["driver"].str.starts_with("x").all()


def test_a_small_run_clears_up_after_a_large_one(trips, helsinki, tmp_path, small):
    interrupted(wl.match_to_folder, trips, helsinki, output=tmp_path / "out")
    wl.match_to_folder(trips.take(np.array([100])), helsinki, output=tmp_path / "out")
    assert [path.name for path in tmp_path.iterdir()] == ["out"]


@pytest.mark.parametrize("rows", [[100], range(100, 150)])
def test_a_second_run_to_one_output_is_refused(rows, trips, helsinki, tmp_path, small):
    with journal.open_journal(tmp_path / "out", []), pytest.raises(wl.OutputError, match="Another"):
        wl.match_to_folder(trips.take(np.array(rows)), helsinki, output=tmp_path / "out")


@pytest.mark.parametrize("task", ["similar", "mode"])
def test_answers_without_places_are_refused_before_the_work(task, trips, helsinki, tmp_path, small):
    with pytest.MonkeyPatch.context() as patch, pytest.raises(wl.InputError, match="no places"):  # noqa: PT012
        stop_after(patch, 1)
        wl.unfitted(task).predict_to_file(trips, helsinki, output=tmp_path / "out.gpkg")
    assert not list(tmp_path.iterdir())


def test_an_input_is_not_written_over(tmp_path):
    (source := tmp_path / "trips.csv").write_text("lon,lat\n1,2\n")
    with pytest.raises(wl.OutputError, match="also an input"):
        wl.unfitted("mode").predict_to_file([source], output=source)


def test_a_language_model_is_asked_only_for_a_layer_that_can_be_written(
    simulation, helsinki, tmp_path
):
    trips = simulation.trips.take(np.arange(2))
    with ChatServer(sensible) as server:
        options = {"base_url": server.url, "llm": "a", "max_pictures": 1}
        timer, seer = (
            wl.unfitted(task, "trajmllm", **options) for task in ("travel-time", "destination")
        )
        with pytest.raises(wl.InputError, match="places"):
            timer.predict_to_file(trips, helsinki, output=tmp_path / "out.gpkg", geometry=False)
        assert not server.calls
        assert seer.predict_to_file(trips, helsinki, output=tmp_path / "out.gpkg").statuses == {
            "ok": 2
        }
