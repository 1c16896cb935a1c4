"""The estimator: it sends the builder's requests to a chat model and reads the replies."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar, Self, cast

import numpy as np
import polars as pl

from waylore._core.display import log, progress
from waylore._io.files import PathLike, as_path
from waylore.engines.base import Explanation
from waylore.engines.chat import AddHints, ChatBackend, ChatEstimator, Item, Refinement, items_named
from waylore.engines.trajmllm.builder import PromptBuilder
from waylore.engines.trajmllm.config import TrajMLLMConfig, ViewSettings
from waylore.engines.trajmllm.prompt import read_part
from waylore.engines.trajmllm.refinement import PromptExamples, refine
from waylore.engines.trajmllm.templates import template_for
from waylore.errors import OutputError
from waylore.language import ChatSettings, Request, export_requests
from waylore.tasks import Task, TrainingData

_ROUNDS = 3
_FOLLOW_UP = (
    "{}\n\nReply in the same JSON form: respond to this under reasoning, and give your answer as "
    "it now stands."
)


@dataclass(frozen=True, eq=False)
class TrajMLLM(ChatEstimator):
    """One class serves every task, through the task's template."""

    task: ClassVar[Task[Any, Any]]
    builder: PromptBuilder
    backend: ChatBackend
    refinement: Refinement | None = None

    @classmethod
    def for_task(cls, task: Task[Any, Any]) -> type[Self]:
        return cast(type[Self], type(cls.__name__, (cls,), {"task": task}))

    @classmethod
    def uses_hints(cls) -> bool:
        return template_for(cls.task).uses_hints

    @classmethod
    def unfitted(cls) -> Self:
        """With the shipped prompt and the default settings."""
        template = template_for(cls.task)
        builder = PromptBuilder(cls.task, template, template.prompt, ViewSettings())
        return cls(builder, ChatBackend(ChatSettings()))

    def configured(self, config: TrajMLLMConfig) -> Self:
        builder = replace(self.builder, settings=config.applied_to(self.builder.settings))
        if config.local_knowledge is not None:
            local = read_part(as_path(config.local_knowledge, "local knowledge"))
            builder = replace(builder, prompt=replace(builder.prompt, local=local))
        return replace(self, builder=builder, backend=config.backend)

    @classmethod
    def fit(
        cls,
        training: TrainingData[Any, Any],
        config: TrajMLLMConfig,
        /,
        add_hints: AddHints | None = None,
    ) -> Self:
        pool, seed = training.train, training.seed
        builder = cls.unfitted().configured(config).builder
        builder = replace(builder, template=builder.template.fitted(pool))
        if not config.refines:
            return cls(builder, config.backend)
        rows = np.random.default_rng(seed).permutation(len(pool))[: config.examples]
        train, validation = (pool.take(half) for half in np.array_split(rows, 2))
        examples = []
        for data in (train, validation):
            protocol = cls.task.protocol(data, seed)
            items: Sequence[Item] = items_named(data.trips.ids.gather(protocol.rows))
            items = items if add_hints is None else add_hints(protocol.questions, items)
            examples.append(PromptExamples(protocol, items))
        rounds = _ROUNDS if config.rounds is None else config.rounds
        log.info("Refining the prompt on %d trips, in up to %d rounds.", len(rows), rounds)
        best, history = refine(builder, examples, config.backend, rounds)
        refinement = Refinement(train, validation, best.scores[1], history)
        return cls(best.builder, config.backend, refinement)

    def answer(self, questions: Any, items: Sequence[Item]) -> pl.DataFrame:
        return self.builder.answer(questions, items, self.backend)

    def export(self, questions: Any, items: Sequence[Item], output: PathLike) -> list[Path]:
        if as_path(output, "request file").suffix.lower() != ".jsonl":
            raise OutputError(f"Requests are written as JSON Lines; end {output} in .jsonl.")

        def requests() -> Iterator[Request]:
            with progress("Drawing", len(items)) as advance:
                for item in items:
                    yield self.builder.request(questions, item)[0]
                    advance(1)

        return export_requests(requests(), output, self.backend.settings, self.backend.reply_files)

    def converse(
        self, questions: Any, items: Sequence[Item], follow_ups: Sequence[str]
    ) -> tuple[pl.DataFrame, Explanation]:
        if not items:
            if follow_ups:
                log.warning("The model was not asked about this trip, so takes no follow-up.")
            return self.builder.frame([]), Explanation()
        request, parse = self.builder.request(questions, items[0])
        parts = request.messages[-1].parts
        shown = [part if isinstance(part, str) else part.data for part in parts]
        [reply] = self.backend.ask([request], 1)
        answer, turns = self.builder.frame([(parse, reply)]), []
        for text in follow_ups:
            if reply.failure:
                log.warning("There is no answer to follow up with %r.", text)
                continue
            request = request.followed_by(reply.text, _FOLLOW_UP.format(text))
            [reply] = self.backend.ask([request], 1)
            turns.append((text, self.builder.frame([(parse, reply)])))
        return answer, Explanation(prompt=self.builder.system, shown=shown, follow_ups=turns)

    def save(self, folder: Path) -> None:
        """The server is left out: a model's folder must not decide where trips are sent."""
        self.builder.save(folder)

    @classmethod
    def load(cls, folder: Path) -> Self:
        return cls(PromptBuilder.load(cls.task, folder), ChatBackend(ChatSettings()))

    def settings(self) -> dict[str, Any]:
        return {"llm": self.backend.settings.llm}

    def prompt_digest(self) -> str:
        editable = [self.builder.prompt, self.builder.stored_settings()]
        return hashlib.sha256(repr(editable).encode()).hexdigest()
