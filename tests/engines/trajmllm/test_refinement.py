import json
import re

import pytest

import waylore as wl
from tests.asking import at, first, length_m, sensible
from tests.chat_server import ChatServer
from tests.journeys import labelled_trips
from waylore.engines.trajmllm.prompt import tokens_at_most


@pytest.fixture(autouse=True)
def _own_replies(tmp_path, monkeypatch):
    monkeypatch.setenv("WAYLORE_CACHE", str(tmp_path / "cache"))


@pytest.fixture(scope="module")
def matched(simulation, helsinki):
    return wl.match(first(simulation.trips, 60), helsinki)


def learner(*revisions):
    """Drives at the speed that its knowledge names, and offers these revisions in turn."""

    def script(call):
        if number := re.search(r"Write revision (\d)", call.text):
            knowledge = revisions[min(int(number[1]), len(revisions)) - 1]
            return {
                "reflection": f"Try {knowledge[:9]}",
                "task": "Time it.",
                "knowledge": knowledge,
            }
        speed = re.search(r"Go (\d+) m/s", call.text)
        return {"reasoning": "Divided.", "seconds": length_m(call) / int(speed[1] if speed else 40)}

    return script


def fit(task, trips, script, **options):
    with ChatServer(script) as server:
        options = {"max_pictures": 0} | at(server) | options
        return wl.fit(task, trips, engine="trajmllm", **options), server


def test_only_a_better_prompt_is_kept(matched):
    script = learner("Go 90 m/s", "Go 9 m/s", "Go 20 m/s")
    model, server = fit("travel-time", first(matched, 12), script, max_pictures=2)
    rounds = model.pipeline.chat.refinement.rounds
    assert [past["kept"] for past in rounds] == [True, False, True, False]
    assert model.pipeline.chat.builder.prompt.knowledge == "Go 9 m/s"
    assert model.record["scores"]["mae_s"] == rounds[2]["checking"]
    assert len(server.calls) == 4 * 10 + 3

    reflections = [call for call in server.calls if "Write revision" in call.text]
    assert "Already tried, with no gain: Try Go 90 m/s" in reflections[1].text
    assert all(len(call.pictures) == 2 for call in reflections)
    assert not any("It took" in call.text for call in server.calls if call not in reflections)
    validation = [re.search(r"Starts at .*", call.text)[0] for call in server.calls[5:10]]
    assert not any(start in call.text for start in validation for call in reflections)


def test_a_prompt_is_not_kept_for_failing_where_the_last_answered_wildly(matched):
    def script(call):
        if "Write revision" in call.text:
            return {"reflection": "Give up.", "task": "Say nothing.", "knowledge": "None."}
        return "No." if "Say nothing" in call.text else {"reasoning": "Long.", "seconds": 90_000}

    model, _ = fit("travel-time", first(matched, 12), script, rounds=1, examples=4)
    before, after = model.pipeline.chat.refinement.rounds
    assert after["checking"] < before["checking"]
    assert not after["kept"]


def test_a_prompt_that_overfits_its_examples_is_not_kept(matched):
    truths = {}

    def script(call):
        if "Write revision" in call.text:
            told = re.findall(r"(Starts at [^\n]*).*?It took (\d+) s", call.text, re.S)
            truths.update(told)
            return {"reflection": "Memorise.", "task": "Recall.", "knowledge": "All."}
        start, guess = re.search(r"Starts at .*", call.text)[0], length_m(call) / 10
        if "Recall." in call.text:
            guess = truths.get(start, guess * 0.99)
        return {"reasoning": "So.", "seconds": guess}

    before, after = fit("travel-time", matched, script, rounds=1)[0].pipeline.chat.refinement.rounds
    assert after["teaching"] < before["teaching"]
    assert not after["kept"]


def test_a_refined_prompt_stays_within_the_bound(matched):
    model, server = fit("travel-time", matched, learner("Go 9 m/s. " + "Really. " * 400), rounds=1)
    assert model.pipeline.chat.refinement.rounds[1]["failure"] == "invalid reply"
    assert "too long" in server.calls[-1].text
    assert tokens_at_most(model.pipeline.chat.builder.system) <= 500


@pytest.mark.parametrize("detail", [r'"([A-Z][^"]{6,})"', r"\b(\d\d:\d[1-9])\b", r"(\d\d[1-9]) s"])
def test_a_saved_model_says_nothing_about_its_examples(matched, tmp_path, detail):
    copied = []

    def script(call):
        if "Write revision" not in call.text:
            return learner()(call)
        copied.append(re.search(detail, call.text.partition("# Trip 1")[2])[1])
        mended = "leave out" in call.text and "Write revision 2" in call.text
        knowledge = "Go 9 m/s" if mended else f"Go 9 m/s, as at {copied[-1]}"
        return {"reflection": f"See {copied[-1]}.", "task": "Time it.", "knowledge": knowledge}

    model, _ = fit("travel-time", matched, script, rounds=2)
    model.save(tmp_path / "model")
    saved = {path.name: path.read_text() for path in (tmp_path / "model").rglob("*.txt")}
    assert saved["knowledge.txt"] == "Go 9 m/s\n"
    assert not any(one in text for one in copied for text in saved.values())
    rounds = json.loads((tmp_path / "model/rounds.json").read_text())
    assert [past["kept"] for past in rounds] == [True, False, True]
    assert {v for past in rounds for v in past.values() if isinstance(v, str)} == {"invalid reply"}


def test_a_saved_model_is_text_that_can_be_edited(matched, tmp_path, caplog):
    folder, trip = tmp_path / "model", first(matched, 1)
    model, fitted_at = fit("travel-time", matched, learner("Go 9 m/s"), rounds=1, theta=50)
    model.save(folder)
    files = [path.read_bytes() for path in folder.rglob("*") if path.is_file()]
    assert not any(fitted_at.url.encode() in content for content in files)
    assert (folder / "trajmllm/knowledge.txt").read_text() == "Go 9 m/s\n"
    assert json.loads((folder / "trajmllm/settings.json").read_text())["theta_m"] == 50
    with pytest.raises(wl.InputError, match="Choose a language model"):
        wl.load(folder).predict(trip)

    with ChatServer(learner()) as server, caplog.at_level("INFO"):
        before = wl.load(folder, **at(server)).predict(trip)["seconds"].item()
        (folder / "trajmllm/knowledge.txt").write_bytes("\ufeffGo 3 m/s\r\n".encode())
        after = wl.load(folder, **at(server)).predict(trip)["seconds"].item()
    assert after == pytest.approx(3 * before)
    assert caplog.text.count("has been edited") == 1

    for text in ('{"theta": 5}', '{"theta_m": -1}', "{", '{"without": "poi"}', "[1]"):
        (folder / "trajmllm/settings.json").write_text(text)
        with pytest.raises(wl.ModelError, match=r"settings\.json cannot be used"):
            wl.load(folder)
    (folder / "trajmllm/task.txt").unlink()
    with pytest.raises(wl.ModelError, match=r"Cannot read .*task\.txt"):
        wl.load(folder)


def test_a_grounded_model_keeps_its_ground(matched, tmp_path):
    model, _ = fit("travel-time", matched, sensible, rounds=0, ground="classic")
    model.save(tmp_path / "model")
    files = [
        each.export_requests(first(matched, 2), output=tmp_path / "r.jsonl")[0].read_text()
        for each in (model, wl.load(tmp_path / "model", llm="scripted"))
    ]
    assert files[0] == files[1]
    assert "A statistical model expects" in files[0]


@pytest.mark.parametrize("task", ["destination", "anomaly", "mode"])
def test_the_other_tasks_are_told_the_true_answers(task, matched, tmp_path):
    names = ("foot", "vélo", "tram", "car", "TGV")
    trips = labelled_trips(10, names=names) if task == "mode" else matched
    revise = learner("Look harder.")
    model, server = fit(
        task, trips, lambda c: revise(c) if "Write revision" in c.text else sensible(c), rounds=1
    )
    [reflection] = [call for call in server.calls if "Write revision" in call.text]
    assert re.search(r"It ended \d+ m|The trip was abnormal|The mode was", reflection.text)
    assert not model.pipeline.chat.refinement.rounds[1]["kept"]
    model.save(tmp_path / "model")
    assert ("vélo" in wl.load(tmp_path / "model").pipeline.chat.builder.system) == (task == "mode")


def test_a_model_that_answers_nothing_is_not_fitted(matched):
    with pytest.raises(wl.ModelError, match="answered none"):
        fit("travel-time", matched, lambda call: "No idea.")
