import json
import os
import re
import subprocess
import sys
import threading
import zlib
from collections import Counter
from dataclasses import replace

import polars as pl
import pytest

import waylore as wl
from tests.asking import first, length_m, sensible
from tests.chat_server import ChatServer, batch_output, completion, error, hang
from tests.journeys import labelled_trips
from waylore._core import ragged
from waylore.cli import main
from waylore.tasks.own import SHIPPED
from waylore.trips.clock import as_datetimes
from waylore.workflows.demo.simulator import HELSINKI

ASKING = "--engine trajmllm --max-pictures 1"


def write(trips, path):
    fixes = trips.table[ragged.owners(trips.offsets)]
    fixes.with_columns(time=as_datetimes(trips.time), lon=trips.lon, lat=trips.lat).write_csv(path)


@pytest.fixture
def waylore(simulation, tmp_path, monkeypatch, capsys):
    def run(line, *more, server=None, code=0):
        place = ["--base-url", server.url] if server else []
        with pytest.raises(SystemExit) as stopped:
            main([*line.split(), "--map", str(HELSINKI), *place, *more])
        printed = capsys.readouterr()
        assert stopped.value.code == code, printed.err
        return printed

    write(first(simulation.trips, 100), tmp_path / "trips.csv")
    write(first(simulation.trips, 4), tmp_path / "few.csv")
    monkeypatch.chdir(tmp_path)
    return run


def test_predict_through_batch_files(waylore, tmp_path):
    printed = waylore(f"predict travel-time few.csv {ASKING} --export-requests in.jsonl")
    assert printed.out == "in.jsonl\n"
    lines = batch_output(tmp_path / "in.jsonl", sensible)
    (tmp_path / "out.jsonl").write_text("".join(lines[:0:-1]))
    line = f"predict travel-time few.csv {ASKING} --import-replies out.jsonl -o times.csv"
    assert "3 ok, 1 no reply" in waylore(line).out
    routes = wl.match("few.csv", HELSINKI).routes
    seconds = pl.read_csv("times.csv")["seconds"].to_list()
    assert seconds[0] is None
    assert seconds[1:] == pytest.approx(routes.length_m[1:] / 5, abs=1.1)
    assert "None of the 3 replies" in waylore(f"{line} --theta 30", code=2).err
    waylore(line.replace("-o times.csv", "--export-requests again.jsonl"))
    first_request = (tmp_path / "in.jsonl").read_text().splitlines()[:1]
    assert (tmp_path / "again.jsonl").read_text().splitlines() == first_request


def test_evaluate_scores_a_batch_as_it_would_a_server(waylore, tmp_path):
    line = f"evaluate anomaly trips.csv {ASKING} --sample 4 --json"
    waylore(f"{line} --export-requests in.jsonl")
    (tmp_path / "out.jsonl").write_text("".join(batch_output(tmp_path / "in.jsonl", sensible)))
    imported = json.loads(waylore(f"{line} --import-replies out.jsonl").out)
    again = f"{line} --import-replies out.jsonl --export-requests again.jsonl"
    assert "none is left" in waylore(again, code=2).err
    with ChatServer(sensible) as server:
        asked = json.loads(waylore(f"{line} --llm a", server=server).out)
    assert imported["metrics"] == asked["metrics"]
    assert imported["usage"]["trajmllm"]["requests"] == len(server.calls) >= 7


def test_fit_calibrates_through_batch_files(waylore, tmp_path):
    line = f"fit travel-time trips.csv {ASKING} --max-pictures 0 --calibrate 25"
    waylore(f"{line} --export-requests in.jsonl")
    lines = batch_output(tmp_path / "in.jsonl", sensible)
    assert len(lines) == 10 + 25
    (tmp_path / "out.jsonl").write_text("".join(lines))
    waylore(f"{line} --import-replies out.jsonl -o eta")
    assert (tmp_path / "eta" / "trajmllm" / "calibration.json").exists()
    assert "either -o FOLDER or" in waylore(line, code=2).err


def test_evaluate_compares_models_on_one_sample(waylore, tmp_path):
    def script(call):
        slow = call.body["model"] == "slow"
        answer = {
            "reasoning": "So. " * (50 if slow else 1),
            "seconds": length_m(call) / (1 if slow else 5),
        }
        return completion(json.dumps(answer), delay_s=0.05 * slow)

    line = f"evaluate travel-time trips.csv {ASKING} --engine classic --sample 5 --llm quick"
    line += " --llm slow --input-price 1 --output-price 10 --corpus corpus.jsonl"
    with ChatServer(script) as server:
        found = json.loads(waylore(f"{line} --json", server=server).out)
        printed = waylore(line, server=server).out
    assert len(server.calls) == 10
    assert list(found["metrics"]) == ["mean speed", "classic", "trajmllm quick", "trajmllm slow"]
    assert found["trips"]["test"] == 5
    quick, slow = found["usage"].values()
    assert found["metrics"]["trajmllm quick"]["mae_s"] < found["metrics"]["trajmllm slow"]["mae_s"]
    assert slow["mean_latency_s"] >= 0.05
    assert slow["mean_completion_tokens"] > quick["mean_completion_tokens"]
    dollars = 5 * (slow["mean_prompt_tokens"] + 10 * slow["mean_completion_tokens"]) / 1e6
    assert slow["cost_usd"] == pytest.approx(dollars)
    assert f"{dollars:.4f}" in printed
    corpus = pl.read_ndjson(tmp_path / "corpus.jsonl", schema={"id": pl.String, "model": pl.String})
    assert (len(corpus), corpus["id"].n_unique(), corpus["model"].n_unique()) == (10, 5, 2)


def test_fit_then_predict(waylore):
    with ChatServer(sensible) as server:
        waylore(f"fit travel-time few.csv {ASKING} --rounds 0 --llm a -o eta", server=server)
        line = "predict travel-time few.csv --model eta --llm a -o times.csv"
        assert "4 ok" in waylore(line, server=server).out
    assert [len(call.pictures) for call in server.calls] == [1] * 4


def test_a_model_is_refused_once_its_task_has_changed(waylore, tmp_path):
    task, ids = tmp_path / "why.toml", pl.read_csv("few.csv")["trip_id"].unique()
    task.write_text(SHIPPED["purpose"].read_text())
    pl.DataFrame({"trip_id": ids, "purpose": "work"}).write_csv("labels.csv")
    line = "predict why.toml few.csv --model why --llm a -o why.csv"
    with ChatServer(sensible) as server:
        waylore(f"fit why.toml few.csv {ASKING} --labels labels.csv --llm a -o why", server=server)
        assert "4 ok" in waylore(line, server=server).out
        task.write_text(task.read_text().replace(', "departure"]', "]"))
        assert "has changed" in waylore(line, server=server, code=2).err


def test_explain_with_follow_ups(waylore, tmp_path):
    def script(call):
        turn = len(call.body["messages"]) // 2
        return {"reasoning": f"<b>Turn {turn}</b>\x1b[2J", "seconds": 300 * turn}

    line = "explain travel-time few.csv --engine trajmllm --llm a --trip sim-trip-00002 -o why.html"
    news = ["--follow-up", "There is an accident on the bridge", "--follow-up", "It took 14: why?"]
    with ChatServer(script) as server:
        waylore("predict travel-time few.csv --engine trajmllm --llm a -o t.csv", server=server)
        printed = waylore(line, *news, server=server).out
    assert len(server.calls) == 4 + 2
    assert re.findall(r"seconds: (\d+)", printed) == ["300", "600", "900"]
    assert "\x1b" not in printed
    assert all(text in server.calls[-1].text for text in (*news[1::2], "Turn 1", "Turn 2"))
    page = (tmp_path / "why.html").read_text()
    assert re.findall(r'src="([^"]*)"', page)[1:] == server.calls[-1].pictures
    assert "&lt;b&gt;Turn 3" in page
    assert "accident on the bridge" in page
    assert "://" not in re.sub(r'"data:[^"]*"', "", page)


@pytest.mark.parametrize("task", ["travel-time", "anomaly", "mode", "similar"])
def test_explain_by_classic(waylore, task, tmp_path):
    trip = "sim-trip-00001"
    printed = waylore(f"explain {task} few.csv --engine classic --trip {trip} -o why.html").out
    assert printed.startswith(f"{task} of trip {trip}, by classic")
    assert "status: ok" in printed
    assert f"match_id: {trip}" not in printed
    assert (tmp_path / "why.html").read_text().count("data:image/jpeg") == 1


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("predict mode few.csv --engine trajmllm -o m.csv", "Choose a language model"),
        ("predict mode few.csv --engine trajmllm", "either -o OUT"),
        ("predict driver few.csv --engine trajmllm -o m.csv", "answers only travel-time"),
        ("predict mode few.csv --engine classic --llm a -o m.csv", "trajmllm engine only"),
        ("predict mode few.csv --engine classic --export-requests r.jsonl", "makes no requests"),
        ("predict mode few.csv --engine trajmllm --export-requests few.csv", "in .jsonl"),
        ("predict purpose few.csv --engine classic -o m.csv", "--engine trajmllm"),
        ("predict mine.toml few.csv --engine trajmllm -o m.csv", "Cannot read the task"),
        ("evaluate anomaly trips.csv --exam odd", "'shift 300 m'"),
        ("analyze trips.csv --engine trajmllm -o all", "--llm"),
        ("analyze trips.csv --llm a -o all", "Say where a runs"),
        ("analyze trips.csv --sample 5 -o all", "--sample is only for"),
        ("explain mode few.csv --engine classic --trip 77", "no trip '77'"),
        ("explain mode few.csv --engine classic --trip 1 -o few.csv", "in .html"),
        ("explain mode few.csv --engine classic --trip 1 --follow-up why", "takes no --follow-up"),
    ],
)
def test_mistakes(waylore, line, message):
    assert message in waylore(line, code=2).err


def test_a_thousand_trips_through_faults_and_a_kill(tmp_path):
    trips = labelled_trips(1000, every_s=120)
    write(
        replace(trips, time=trips.time + 60 * ragged.owners(trips.offsets)), tmp_path / "trips.csv"
    )
    halfway, lock, replies = threading.Event(), threading.Lock(), Counter()

    def script(call):
        trip = call.body["messages"][1]["content"]
        lot, repair = zlib.crc32(str(trip).encode()) % 100, len(call.body["messages"]) > 2
        if lot < 9 and call.attempt == 1:
            return hang() if lot == 0 else error(429 if lot < 5 else 500)
        with lock:
            replies[str(trip), repair] += 1
            if len(replies) == 500:
                halfway.set()
        return "{broken" if lot >= 97 or (lot >= 92 and not repair) else sensible(call)

    with ChatServer(script) as server:
        line = "predict mode trips.csv --engine trajmllm --without image --llm a -o modes.csv"
        options = ["--base-url", server.url, "--timeout-s", "3", "--concurrency", "16"]
        command = [sys.executable, "-m", "waylore", *line.split(), *options]
        place = {"cwd": tmp_path, "env": os.environ | {"WAYLORE_CACHE": str(tmp_path / "cache")}}
        with subprocess.Popen(command, **place) as doomed:
            assert halfway.wait(300)
            doomed.kill()
        assert not (tmp_path / "modes.csv").exists()
        subprocess.run(command, check=True, **place)

    table = pl.read_csv(tmp_path / "modes.csv")
    asked = {trip for trip, _ in replies}
    hopeless = sum(zlib.crc32(trip.encode()) % 100 >= 97 for trip in asked)
    assert table["trip_id"].equals(trips.ids)
    assert len(asked) == 1000
    assert Counter(table["status"]) == {"ok": 1000 - hopeless, "invalid reply": hopeless}
    assert table["mode"].null_count() == hopeless > 0
    assert replies.total() - len(replies) <= 16


@pytest.mark.parametrize(
    ("line", "requests"),
    [
        ("evaluate travel-time trips.csv --test trips2.csv --rounds 1 --examples 4", 19),
        ("evaluate travel-time trips.csv --test trips2.csv --calibrate 20", 30),
        ("fit travel-time trips.csv -o eta --calibrate 20 --examples 4 --rounds 0", 24),
    ],
)
def test_a_run_of_several_steps_over_the_limit_sends_nothing(waylore, simulation, line, requests):
    write(first(simulation.trips, 260), "trips.csv")
    write(simulation.trips.take(range(260, 290)), "trips2.csv")
    line += " --sample 10" * line.startswith("evaluate")
    price = 5.5e6 / 300 / requests  # each step alone is under $5
    line += f" {ASKING} --llm dear --input-price 0 --output-price {price}"
    with ChatServer(sensible) as server:
        printed = waylore(line, server=server, code=2)
    assert f"About {requests} requests" in printed.err
    assert not server.calls
