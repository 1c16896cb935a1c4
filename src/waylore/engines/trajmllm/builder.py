"""Questions to requests, and replies to a task's predictions."""

import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, Self, TypeAlias

import polars as pl

from waylore.engines.chat import Item
from waylore.engines.trajmllm.anomaly import Anomaly
from waylore.engines.trajmllm.config import ViewSettings
from waylore.engines.trajmllm.destination import Destination
from waylore.engines.trajmllm.mode import Mode
from waylore.engines.trajmllm.own import Own
from waylore.engines.trajmllm.prompt import Prompt, read_part
from waylore.engines.trajmllm.sequence import interleave
from waylore.engines.trajmllm.subject import Row, Subject
from waylore.engines.trajmllm.travel_time import TravelTime
from waylore.errors import InputError, ModelError
from waylore.language import Message, Picture, Reply, Request
from waylore.tasks import Task
from waylore.tasks.mode.task import MODES
from waylore.tasks.own import OwnTask

Ask: TypeAlias = Callable[[Iterable[Request], int], Iterable[Reply]]
"""Gives a reply for each of so many requests, in order."""

_SETTINGS = "settings.json"
_ACCOUNT = {
    "reasoning": pl.String,
    "failure": pl.String,
    "prompt_tokens": pl.Int64,
    "completion_tokens": pl.Int64,
    "latency_s": pl.Float64,
    "cost_usd": pl.Float64,
}
"""The columns beside every task's own."""


class Enquiry(NamedTuple):
    """A request, and how to read the value of a reply to it."""

    request: Request
    read: Callable[[Any], Row]


@dataclass(frozen=True, eq=False)
class PromptBuilder:
    """All that decides what a model is shown, whichever model that is."""

    task: Task[Any, Any]
    prompt: Prompt
    settings: ViewSettings
    modes: tuple[str, ...] = MODES

    @classmethod
    def initial(cls, task: Task[Any, Any]) -> Self:
        return cls(task, _subject(task, MODES).prompt, ViewSettings())

    @cached_property
    def subject(self) -> Subject[Any, Any]:
        return _subject(self.task, self.modes)

    @cached_property
    def system(self) -> str:
        return self.prompt.text(self.subject.form, pictured=self.settings.pictures > 0)

    def enquiry(self, questions: Any, item: Item) -> Enquiry:
        case, schema, read = self.subject.pose(questions, item.position, item.hint)
        shown = interleave(case, self.subject.layers, self.settings)
        parts = [part if isinstance(part, str) else Picture(part) for part in shown]
        messages = [Message("system", self.system), Message("user", parts)]
        return Enquiry(Request(item.name, messages, schema), read)

    def answer(self, questions: Any, items: Sequence[Item], ask: Ask) -> pl.DataFrame:
        """A row per item. Each request is drawn when it is wanted, and then let go."""
        readers = []

        def requests() -> Iterator[Request]:
            for item in items:
                request, read = self.enquiry(questions, item)
                readers.append(read)
                yield request

        replies = list(ask(requests(), len(items))) if items else []
        return self.frame(zip(readers, replies, strict=True))

    def frame(self, exchanges: Iterable[tuple[Callable[[Any], Row], Reply]]) -> pl.DataFrame:
        """Where a reply failed, `failure` says why and the task's columns are null."""
        rows = []
        for read, reply in exchanges:
            row = {name: getattr(reply, name) for name in _ACCOUNT if name != "reasoning"}
            if reply.failure is None:
                row |= {**read(reply.value), "reasoning": reply.value.reasoning}
            rows.append(row)
        return pl.DataFrame(rows, {**self.subject.columns, **_ACCOUNT})

    def facts(self) -> dict[str, Any]:
        """The settings, ready for JSON."""
        modes = {"modes": self.modes} if self.task.name == "mode" else {}
        return asdict(self.settings) | modes

    def save(self, folder: Path) -> None:
        """As text that a user may edit."""
        self.prompt.save(folder)
        facts = json.dumps(self.facts(), indent=1, ensure_ascii=False)
        (folder / _SETTINGS).write_text(facts + "\n", encoding="utf-8")

    @classmethod
    def load(cls, task: Task[Any, Any], folder: Path) -> Self:
        try:
            prompt, text = Prompt.load(folder), read_part(folder / _SETTINGS)
        except InputError as error:
            raise ModelError(str(error)) from error
        try:
            facts = dict(json.loads(text))
            modes, without = (_names(facts, key) for key in ("modes", "without"))
            settings = ViewSettings(**facts, without=without)
        except (ValueError, TypeError) as error:
            raise ModelError(f"{folder / _SETTINGS} cannot be used: {error}") from error
        return cls(task, prompt, settings, modes or MODES)


def _names(facts: dict[str, Any], key: str) -> tuple[str, ...]:
    names = facts.pop(key, [])
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        raise ValueError(f"{key} must be a list of names.")
    return tuple(names)


def _subject(task: Task[Any, Any], modes: tuple[str, ...]) -> Subject[Any, Any]:
    if isinstance(task, OwnTask):
        return Own(task.definition)
    if task.name == "mode":
        return Mode(modes)
    subjects: dict[str, Subject[Any, Any]] = {
        "travel-time": TravelTime(),
        "destination": Destination(),
        "anomaly": Anomaly(),
    }
    return subjects[task.name]
