"""Every command, flag, Python name and column in interface.toml is still there."""

import ast
import inspect
import json
import re
import tomllib
from functools import partial
from importlib import import_module
from operator import attrgetter
from pathlib import Path

import numpy as np
import polars as pl
import pytest

import waylore as wl
from tests.released import cases
from waylore.cli import main
from waylore.drawing import Line, View, draw, end_marks, nearby
from waylore.language import Chat, ChatSettings, Message, Request

RELEASED = tomllib.loads(Path(__file__).with_name("interface.toml").read_text())
CITY_TABLES = ("pieces", "pois", "signals", "stops", "rail", "land")


def run(capsys, *words):
    """What a command prints."""
    try:
        main([str(word) for word in words])
    except SystemExit as stop:
        if stop.code:
            pytest.fail(capsys.readouterr().err)
    return capsys.readouterr().out


def flags_in(help_text):
    """Those that the help lists, and not those that a description mentions."""
    listed = re.findall(r"^ {2}(-\S*(?: \S+)*)", help_text, re.MULTILINE)
    return re.findall(r"(?<![\w-])--?[a-z][a-z-]*", " ".join(listed))


def missing(section, name, found):
    return [word for word in RELEASED[section][name].split() if word not in found]


@pytest.fixture(scope="module")
def matched(city):
    return wl.match(cases.read("modes"), city)


@pytest.fixture(scope="module")
def analysis(matched):
    return wl.analyze(matched, output="analysis", engine="classic", budget="10s")


@pytest.fixture(scope="module")
def objects(city, matched, analysis):
    """One of each kind, since some members are not attributes of the class."""
    model, few = wl.load("models/classic-travel-time"), cases.read("clean", 2)
    evaluation, line = analysis.evaluations["travel-time"], Line(few.lon, few.lat)
    chat = Chat(ChatSettings(**cases.SERVER))
    with cases.serving(lambda call: "Hello."):
        [reply] = chat.ask([Request("greeting", [Message("user", "Hello?")])])
    return {
        "Trips": few,
        "Trips.reading": few.reading,
        "City": city,
        "Box": city.box,
        "MatchedTrips": matched,
        "Model": model,
        "Model.task": model.task,
        "Explained": model.explain(few, city, trip=few.ids[0]),
        "Written": model.predict_to_file(few, city, output="written.csv"),
        "Evaluation": evaluation,
        "Evaluation.scores": evaluation.scores[0],
        "Analysis": analysis,
        "RoadModel": wl.roads.load("models/roads-classes"),
        "Chat": chat,
        "Reply": reply,
        "nearby()": nearby(city, line, theta_m=50),
    }


@pytest.mark.parametrize("command", RELEASED["commands"])
def test_a_command_takes_its_flags(command, capsys):
    found = flags_in(run(capsys, *command.split()[1:], "--help"))
    assert missing("commands", command, found) == []


def check_call(function, parameters):
    """`function` takes these parameters, by position and by name, and requires no others."""
    promised = ast.parse(f"def f({parameters}: pass").body[0].args
    signature = inspect.signature(function)
    unnamed, named, keywords = (
        [each.arg for each in kind]
        for kind in (promised.posonlyargs, promised.args, promised.kwonlyargs)
    )
    assert list(signature.parameters)[len(unnamed) :][: len(named)] == named
    signature.bind(*unnamed, *named, **dict.fromkeys(keywords))
    signature.bind(*unnamed, **dict.fromkeys([*named, *keywords]))
    required = [*unnamed, *named][: len(unnamed) + len(named) - len(promised.defaults)]
    defaults = zip(keywords, promised.kw_defaults, strict=True)
    signature.bind(*required, **{name: None for name, default in defaults if default is None})
    if promised.kwarg:
        assert any(each.kind == each.VAR_KEYWORD for each in signature.parameters.values())


@pytest.mark.parametrize("owner", RELEASED["python"])
def test_python_names_take_their_parameters(owner, request):
    is_module = owner.startswith("waylore")
    holder = import_module(owner) if is_module else request.getfixturevalue("objects")[owner]
    broken = {}
    for entry in RELEASED["python"][owner]:
        name, _, parameters = entry.partition("(")
        try:
            member = attrgetter(name)(holder)
            if parameters:
                check_call(member, parameters)
        except (AssertionError, AttributeError, TypeError) as error:
            broken[entry] = error
    assert broken == {}


def test_errors_keep_their_base_classes():
    errors = (wl.InputError, wl.OutputError, wl.ModelError, wl.UnavailableError)
    assert all(issubclass(error, wl.WayloreError) for error in errors)
    assert issubclass(wl.InputError, ValueError)


# A signature cannot show what `**options` takes, so the next tests pass each one.


@pytest.mark.parametrize("method", ["predict", "predict_to_file"])
def test_predict_takes_each_tasks_options(method, city, tmp_path):
    trips = cases.read("clean", 3)

    def answer(task, **options):
        model = wl.load(f"models/classic-{task}")
        if method == "predict":
            return model.predict(trips, city, jobs=1, **options)
        written = model.predict_to_file(trips, city, output=tmp_path / "a.parquet", **options)
        return pl.read_parquet(written.path)

    assert not answer("destination", horizon="any").equals(answer("destination", horizon="near"))
    assert answer("similar", among=cases.read("clean", 9), top=5).height == 15
    assert "leg" in answer("mode", legs=True).columns
    with pytest.raises(wl.InputError):
        answer("anomaly", legs=True)


def test_explain_and_export_requests_take_each_tasks_options(city, tmp_path):
    trips, model = cases.read("clean", 1), wl.load("models/classic-destination")
    model.explain(trips, city, trip=trips.ids[0], horizon="any").save(tmp_path / "why.html")
    for task, options in {"destination": {"horizon": "any"}, "mode": {"legs": True}}.items():
        model = wl.unfitted(task, "trajmllm", max_pictures=0)
        [path] = model.export_requests(trips, city, output=tmp_path / f"{task}.jsonl", **options)
        assert path.read_text()


def test_fit_takes_trajcogns_options(matched):
    length = {"budget": "90s", "steps": 1, "pretraining_steps": 0}
    network = {"backbone": "backbone", "preset": "fast", "without": ["pois"]}
    roads = {"road_model": "models/roads-embeddings"}
    assert wl.fit("driver", matched, engine="trajcogn", **length, **network, **roads).record


def test_evaluate_keeps_to_one_exam_and_a_sample(matched):
    evaluation = wl.evaluate("destination", matched, engine="classic", exam="at 50%", sample=2)
    assert {score.exam for score in evaluation.scores} == {"at 50%"}


def test_unfitted_takes_trajmllms_options(city, tmp_path):
    cost = {"max_cost": 1.0, "input_price": 1.0, "output_price": 2.0, "max_tokens": 500}
    chat = {"concurrency": 1, "timeout_s": 30, "corpus": tmp_path / "corpus.jsonl"}
    given = {"theta": 50, "max_pictures": 0, "local_knowledge": "local.txt", "without": ["poi"]}
    options = {"ground": "models/classic-anomaly", "cascade": 1.0, **cost, **chat, **given}
    model = wl.unfitted("anomaly", "trajmllm", **cases.SERVER, **options)
    with cases.serving(lambda call: {"reasoning": "No.", "score": 0.1, "reason": "ordinary"}):
        assert model.predict(cases.read("odd", 1), city)["status"].to_list() == ["ok"]
    assert "Trams" in (tmp_path / "corpus.jsonl").read_text()


def test_roads_fit_takes_the_encoders_settings(city):
    context = {"text_model": "text-model", "samples": 2, "radius_m": 100, "decay_m": 50}
    model = wl.roads.fit(city, **context, names=False, width=8, layers=1, steps=1)
    assert "e7" in model.embed(city).columns


def test_the_example_of_a_picture_runs(city):
    trips = cases.read("clean", 1)
    trip, view = Line(trips.lon, trips.lat), View.around(trips.lon, trips.lat, size_px=128)
    pois = nearby(city, trip, theta_m=50).pois
    assert draw(city, view, [trip], end_marks(trip), pois=pois).startswith(b"\xff\xd8")
    assert draw(None, view, [trip], format="png").startswith(b"\x89PNG")


def tables(city, matched, analysis):
    """A function for each table in interface.toml."""
    few, roads = matched.take(np.arange(3)), "models/roads-embeddings"
    chat = ChatSettings(**cases.SERVER)

    def predicted(model, **options):
        return wl.load(f"models/{model}").predict(few, **options)

    def labels():
        known = wl.roads.classify(city, "models/roads-classes").head(160)
        label = pl.when(road_class="local").then(pl.lit("Local")).otherwise(pl.lit("Interstate"))
        wl.write_table(known.select("geometry", label=label), "verified.parquet")
        return "verified.parquet"

    return {
        "Trips.table": lambda: matched.trips.table,
        **{f"City.{name}": partial(getattr, city, name) for name in CITY_TABLES},
        **{
            f"MatchedTrips.{name}_table": getattr(matched, f"{name}_table")
            for name in ("fix", "traversal", "route", "speed")
        },
        **{
            f"analyze {name}.parquet": partial(pl.read_parquet, analysis.folder / f"{name}.parquet")
            for name in ("trips", "fixes", "traversals", "routes", "speeds")
        },
        **{f"predict {task}": partial(predicted, f"classic-{task}") for task in cases.TASKS},
        "predict mode --legs": partial(predicted, "classic-mode", legs=True),
        "roads classify": lambda: wl.roads.classify(city, roads),
        "roads embed": lambda: wl.roads.embed(city, roads),
        "roads embed --weights": lambda: wl.roads.load(roads).weights(city),
        "roads evaluate": lambda: wl.roads.evaluate(city, embeddings=False),
        "roads align": lambda: wl.roads.align(city, chat=chat),
        "roads evaluate-alignment": lambda: wl.roads.evaluate_alignment(
            city, labels=labels(), chat=chat
        ),
    }


@pytest.mark.parametrize("name", RELEASED["columns"])
def test_a_table_has_its_columns(name, city, matched, analysis):
    with cases.serving(lambda call: "Local"):
        assert missing("columns", name, tables(city, matched, analysis)[name]().columns) == []


def test_the_json_outputs_have_their_keys(analysis, capsys):
    inspected = json.loads(run(capsys, "inspect", "trips/clean.parquet", "--json"))
    assert missing("keys", "inspect --json", inspected) == []
    evaluated = analysis.evaluations["travel-time"].as_dict()
    assert missing("keys", "evaluate --json", evaluated) == []
    metrics = json.loads((analysis.folder / "metrics.json").read_text())
    for task, names in RELEASED["metrics"].items():
        assert [name for name in names if name not in metrics[task]["classic"]] == []
