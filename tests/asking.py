"""What the tests of trajmllm share: its requests without a server, and a model that answers."""

import re

import numpy as np

import waylore as wl
from waylore.engines.chat import Item
from waylore.tasks import Dataset

TASKS = ("travel-time", "destination", "anomaly", "mode", "purpose")


def requests(task, trips, city, questions=None, **options):
    """The request for each trip that has one, or for each of these questions."""
    model = wl.unfitted(task, "trajmllm", **options)
    if questions is None:
        questions = model.task.ask(Dataset(trips, city), model.task.options()).questions
    items = (Item(position, "") for position in range(len(questions)))
    return [model.pipeline.chat.builder.request(questions, item)[0] for item in items]


def first(trips, count):
    return trips.take(np.arange(count))


def length_m(call):
    return int(re.search(r"(\d+) m long", call.text)[1])


def sensible(call):
    """A valid reply for any of TASKS. Travel time is at 5 m/s."""
    answers = {
        '"seconds"': {"seconds": max(length_m(call), 5) / 5},
        '"ranking"': {"ranking": [{"candidate": 1, "probability": 0.9}]},
        '"first_fix"': {"score": 0.25, "reason": "ordinary"},
        '"verdict"': {"verdict": "errand", "score": 0.25},
        '"purpose"': {"purpose": "Work", "probability": 0.6},
        '"mode"': {"mode": "car", "probability": 0.7},
    }
    form = call.body["messages"][0]["content"].splitlines()[-1]
    return {"reasoning": "Because.", **next(v for key, v in answers.items() if key in form)}


def at(server, llm="scripted"):
    return {"llm": llm, "base_url": server.url}
