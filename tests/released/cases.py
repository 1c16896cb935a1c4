"""The calls whose answers are stored. Waylore 0.1.0 made them once, and the tests repeat them.

They run in the unpacked archive and use only what the docs of 0.1.0 show.
"""

import os
import socket
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
import polars as pl
from pydantic import BaseModel

import waylore as wl
from tests.chat_server import ChatServer
from waylore.language import Chat, ChatSettings, Message, Request

ARCHIVE = Path(__file__).with_name("0.1.0.tar.xz")
TASKS = ("travel-time", "destination", "similar", "driver", "anomaly", "mode")
ASKED_TASKS = ("travel-time", "destination", "anomaly", "mode", "fare.toml")

_HOST = "chat.invalid"
SERVER = {"llm": "scripted", "base_url": f"http://{_HOST}/v1"}
PAPER = {"preset": "paper"} if hasattr(wl, "export_fit") else {}
"""The changelog's upgrade step. 0.1.0 itself, which `make.py` runs, has no presets."""

# Each saved trajmllm model: its task, and what `fit` was given.
PROMPTS = {
    "plain": ("travel-time", {"rounds": 0, "max_pictures": 0}),
    "pictures": ("destination", {"rounds": 0, "max_pictures": 2, "theta": 60, "without": "poi"}),
    "refined": ("travel-time", {"rounds": 2, "max_pictures": 0, "local_knowledge": "local.txt"}),
    "grounded": ("travel-time", {"rounds": 0, "max_pictures": 0, "ground": "classic"}),
    "cascade": ("anomaly", {"rounds": 0, "max_pictures": 0, "cascade": 1.0}),
    "mode": ("mode", {"rounds": 0, "max_pictures": 0}),
    "toml": ("fare.toml", {"rounds": 0, "max_pictures": 0, "labels": "fares.csv"}),
}


@contextmanager
def serving(script):
    """A scripted server at SERVER's address, which is part of every cached reply's key.

    A fixed port might be taken, so a reserved host name is resolved to a free one.
    """
    resolve = socket.getaddrinfo
    with ChatServer(script) as server:
        port = int(server.url.split(":")[-1].removesuffix("/v1"))

        def redirect(host, *rest, **options):
            address = ("127.0.0.1", port, *rest[1:]) if host == _HOST else (host, *rest)
            return resolve(*address, **options)

        with (
            mock.patch("socket.getaddrinfo", redirect),
            mock.patch.dict(os.environ, no_proxy="*", NO_PROXY="*", WAYLORE_API_KEY="none"),
        ):
            yield server


def float32():
    """trajcogn would use bfloat16 on a CPU that has it, and answer a little differently."""
    return mock.patch("torch.cpu.get_capabilities", dict)


def read(name, count=None):
    trips = wl.read_trips(f"trips/{name}.parquet")
    return trips if count is None else trips.take(np.arange(count))


def _questions(task, count):
    return read({"mode": "modes", "anomaly": "odd"}.get(task, "clean"), count)


def model_answers(model, city):
    """Every form of answer that a saved model gives, by name."""
    task = model.task.name
    if model.engine == "trajmllm":
        return {"predict": model.predict(_questions(task, 3), city)}
    trips = _questions(task, 8)
    tables = {"predict": model.predict(trips, city, **({"top": 3} if task == "similar" else {}))}
    if task == "destination":
        tables["any"] = model.predict(trips, city, horizon="any")
    if task == "mode":
        tables["no-map"] = model.predict(trips)
    if model.engine == "trajcogn":
        tables["embed"] = model.embed(trips, city)
    return tables


def road_answers(model, city, embeddings):
    """Of every tenth road, to keep the archive small."""
    tables = {"classify": model.classify(city).drop("geometry")}
    if embeddings:
        tables["embed"] = model.embed(city, geometry=False)
        tables["gated"] = model.embed(city, gated=True, geometry=False)
    chosen = pl.col("segment_id") % 10 == 0
    return {name: table.filter(chosen).sort("segment_id") for name, table in tables.items()}


def segment_ids(city):
    """`align` is the documented call that lists every segment. It asks the chat model."""
    table = wl.roads.align(city, _CLASSES, chat=ChatSettings(**SERVER))
    return table.select("segment_id", "way_id").sort("segment_id")


def _predict(task, city, **options):
    model = wl.unfitted(task, "trajmllm", **SERVER, **PAPER, **options)
    return model.predict(_questions(task, 2), city)


def _follow_up(city, **options):
    model = wl.unfitted("travel-time", "trajmllm", **SERVER, **PAPER, **options)
    trips = read("clean", 1)
    explained = model.explain(trips, city, trip=trips.ids[0], follow_ups=["It is snowing."])
    return pl.DataFrame({"printed": ["Snow slows it." in str(explained)]})


def fit_prompt(name, city):
    task, options = PROMPTS[name]
    trips = read("modes" if task == "mode" else "clean")
    return wl.fit(task, trips, city, engine="trajmllm", examples=4, **SERVER, **PAPER, **options)


def _refine(city):
    return fit_prompt("refined", city).predict(read("clean", 1), city)


_CLASSES = {"Through": "Carries traffic across town.", "Access": "Gives access to houses."}


def _align(city):
    table = wl.roads.align(city, "fhwa", chat=ChatSettings(**SERVER))
    return table.select("highway", "pseudo_label").unique().sort("highway")


def _map_labels(_):
    return wl.roads.map_labels(["avenue", "alley"], _CLASSES, chat=ChatSettings(**SERVER))


class Place(BaseModel):
    reasoning: str
    open_at_night: bool


def _chat(_):
    prompt = "Is the café open at night? Reply in JSON: reasoning, open_at_night."
    request = Request("cafe", [Message("user", prompt)], schema=Place)
    [reply] = Chat(ChatSettings(**SERVER)).ask([request])
    return pl.DataFrame([reply.value.model_dump()])


_FORMS = {"text": {"max_pictures": 0}, "pictures": {}}

# Calls that 0.1.0 paid for. Each takes the city and gives a table.
CACHED = {
    **{
        f"{name}-{form}": partial(call, **options)
        for form, options in _FORMS.items()
        for name, call in {
            **{task: partial(_predict, task) for task in ASKED_TASKS},
            "grounded-travel-time": partial(_predict, "travel-time", ground="classic"),
            "grounded-anomaly": partial(_predict, "anomaly", ground="classic"),
            "follow-up": _follow_up,
        }.items()
    },
    "purpose-text": partial(_predict, "purpose", max_pictures=0),
    "refining": _refine,
    "align": _align,
    "map-labels": _map_labels,
    "chat": _chat,
}

# Batch files: the task and the options of each export.
BATCHES = {
    **{f"{task}-text": (task, _FORMS["text"]) for task in ASKED_TASKS},
    "travel-time-pictures": ("travel-time", _FORMS["pictures"]),
}


def export_batch(name, city, output):
    task, options = BATCHES[name]
    model = wl.unfitted(task, "trajmllm", **PAPER, **options)
    model.export_requests(_questions(task, 2), city, output=output)


def import_batch(name, city):
    task, options = BATCHES[name]
    model = wl.unfitted(
        task, "trajmllm", import_replies=f"batches/{name}.jsonl", **PAPER, **options
    )
    return model.predict(_questions(task, 2), city)


def export_evaluation(city, output):
    wl.export_exam("travel-time", read("clean"), city, output=output, max_pictures=0, **PAPER)


def import_evaluation(city):
    options = {"engine": "trajmllm", "import_replies": "batches/evaluate.jsonl", "max_pictures": 0}
    metrics = wl.evaluate("travel-time", read("clean"), city, **PAPER, **options).metrics
    [scores] = (scores for scores in metrics.values() if "failed_pct" in scores)
    return pl.DataFrame([{name: scores[name] for name in ("mae_s", "failed_pct")}])
