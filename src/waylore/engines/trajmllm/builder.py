"""The prompt builder: questions to requests, and replies to a task's predictions."""

import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self, TypeAlias

import polars as pl

from waylore.engines.chat import ChatBackend, Item
from waylore.engines.trajmllm.config import ViewSettings, pop_names
from waylore.engines.trajmllm.history import History
from waylore.engines.trajmllm.layout import Summary, count_tokens, lay_out
from waylore.engines.trajmllm.presets import template_for
from waylore.engines.trajmllm.prompt import Prompt, read_part
from waylore.engines.trajmllm.templates import Context, Row, TaskTemplate
from waylore.engines.trajmllm.views import interleave
from waylore.errors import InputError, ModelError
from waylore.language import Message, Picture, Reply, Request
from waylore.tasks import Task

_Parse: TypeAlias = Callable[[Any], Row]

_SETTINGS, _HISTORY = "settings.json", "history.safetensors"
_REPLY_COLUMNS = {
    "failure": pl.String,
    "prompt_tokens": pl.Int64,
    "completion_tokens": pl.Int64,
    "latency_s": pl.Float64,
    "cost_usd": pl.Float64,
}
"""The columns that come from a `Reply`, after the task's own and `reasoning`."""


@dataclass(frozen=True, eq=False)
class PromptBuilder:
    """All that decides what a model is shown, whichever model that is."""

    task: Task[Any, Any]
    template: TaskTemplate[Any, Any]
    prompt: Prompt
    settings: ViewSettings
    history: History | None = None

    @cached_property
    def system(self) -> str:
        return self._text(self.prompt)

    @cached_property
    def _system_tokens(self) -> int:
        """Local knowledge comes on top of a request's limit."""
        return count_tokens(self._text(replace(self.prompt, local="")))

    def _text(self, prompt: Prompt) -> str:
        legend = self.template.legend if self.settings.pictures else ""
        return prompt.text(self.template.reply_keys, legend, self.template.reasoning_words)

    def with_settings(self, settings: ViewSettings) -> Self:
        """Another preset brings its own prompt, unless this one was refined or edited."""
        template = template_for(self.task, settings.preset).with_settings(self.template.settings())
        is_shipped = replace(self.prompt, local="") == self.template.prompt
        prompt = replace(template.prompt, local=self.prompt.local) if is_shipped else self.prompt
        return replace(self, template=template, prompt=prompt, settings=settings)

    def request(self, questions: Any, item: Item) -> tuple[Request, _Parse]:
        """The request, and the function that turns the value of its reply into a row."""
        without = self.settings.without
        hint = None if "hint" in without else item.hint
        context = Context(self.settings, hint, None if "history" in without else self.history)
        query, schema, parse = self.template.spec(questions, item.position, context)
        if isinstance(query, Summary):
            shown = lay_out(query, self.settings.pictures, self._system_tokens)
        else:
            shown = interleave(query, self.template.layers, self.settings)
        parts = [part if isinstance(part, str) else Picture(part) for part in shown]
        messages = [Message("system", self.system), Message("user", parts)]
        return Request(item.name, messages, schema), parse

    def answer(self, questions: Any, items: Sequence[Item], backend: ChatBackend) -> pl.DataFrame:
        """A row per item. Requests are built lazily, since their pictures take much memory."""
        parsers = []

        def requests() -> Iterator[Request]:
            for item in items:
                request, parse = self.request(questions, item)
                parsers.append(parse)
                yield request

        replies = list(backend.ask(requests(), len(items))) if items else []
        return self.frame(zip(parsers, replies, strict=True))

    def frame(self, replies: Iterable[tuple[_Parse, Reply]]) -> pl.DataFrame:
        """Where a reply failed, `failure` says why and the task's columns are null."""
        rows = []
        for parse, reply in replies:
            row = {name: getattr(reply, name) for name in _REPLY_COLUMNS}
            if reply.failure is None:
                row |= {**parse(reply.value), "reasoning": reply.value.reasoning}
            rows.append(row)
        schema: dict[str, Any] = {**self.template.columns, "reasoning": pl.String, **_REPLY_COLUMNS}
        return pl.DataFrame(rows, schema)

    def stored_settings(self) -> dict[str, Any]:
        """The content of settings.json."""
        return self.settings.stored() | self.template.settings()

    def save(self, folder: Path) -> None:
        """As text that a user may edit."""
        self.prompt.save(folder)
        text = json.dumps(self.stored_settings(), indent=1, ensure_ascii=False)
        (folder / _SETTINGS).write_text(text + "\n", encoding="utf-8")
        if self.history is not None:
            self.history.save(folder / _HISTORY)

    @classmethod
    def load(cls, task: Task[Any, Any], folder: Path) -> Self:
        try:
            prompt, text = Prompt.load(folder), read_part(folder / _SETTINGS)
        except InputError as error:
            raise ModelError(str(error)) from error
        try:
            stored = dict(json.loads(text))
            template = template_for(task, stored.get("preset", "paper")).with_settings(stored)
            without = pop_names(stored, "without")
            settings = ViewSettings(**stored, without=without)
        except (ValueError, TypeError) as error:
            raise ModelError(f"{folder / _SETTINGS} cannot be used: {error}") from error
        history = History.load(folder / _HISTORY) if (folder / _HISTORY).exists() else None
        return cls(task, template, prompt, settings, history)
