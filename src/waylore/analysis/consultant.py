"""The trajmllm engine joined to a chat model and, if asked, to what another engine says."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import polars as pl

from waylore._core.display import log, progress
from waylore._io.files import PathLike, as_path
from waylore.engines.base import Explanation
from waylore.engines.trajmllm.questioner import Ask, Item, Questioner
from waylore.errors import OutputError
from waylore.language import Chat, ChatSettings, Reply, Request, export_requests, import_replies

if TYPE_CHECKING:
    from waylore.analysis.model import Model

_FOLLOW_UP = (
    "{}\n\nReply in the same JSON form: respond to this under reasoning, and give your answer as "
    "it now stands."
)


@dataclass(frozen=True, eq=False)
class Channel:
    """Where replies come from: one chat model with one budget, or the files of a batch."""

    settings: ChatSettings
    reply_files: Sequence[PathLike] = ()

    def check(self) -> None:
        """Refuse, before any long work, a model that is not named or cannot be placed."""
        if not self.reply_files:
            self.settings.model_name()

    @cached_property
    def _chat(self) -> Chat:
        return Chat(self.settings)

    def ask(self, requests: Iterable[Request], total: int) -> Iterable[Reply]:
        if self.reply_files:
            return import_replies(requests, self.reply_files, self.settings)
        return self._chat.ask(requests, total)


@dataclass(frozen=True, eq=False)
class Consultant:
    """Answers a task's questions by asking."""

    questioner: Questioner
    channel: Channel
    ground: "Model | None" = None
    """Its answers go into the requests."""
    cascade: float | None = None
    """The least anomaly score, by `ground`, of a trip that is asked about."""
    rounds: Sequence[dict[str, Any]] = ()
    """How the prompt was refined."""

    def predict(self, questions: Any, names: pl.Series | None = None) -> pl.DataFrame:
        """`names` tell the questions apart in logs and files."""
        return self._predict(questions, names, self.channel.ask)

    def export(self, questions: Any, names: pl.Series, output: PathLike) -> list[Path]:
        """Write what `predict` would ask as OpenAI Batch files, and return them."""
        if as_path(output, "request file").suffix.lower() != ".jsonl":
            raise OutputError(f"Requests are written as JSON Lines; end {output} in .jsonl.")
        items, _ = self.items(questions, names)

        def requests() -> Iterator[Request]:
            with progress("Drawing", len(items)) as advance:
                for item in items:
                    yield self.questioner.enquiry(questions, item).request
                    advance(1)

        return export_requests(requests(), output, self.channel.settings)

    def explain(
        self, questions: Any, names: pl.Series, follow_ups: Sequence[str]
    ) -> tuple[pl.DataFrame, Explanation]:
        """For a single question: the prediction, and the conversation behind it."""
        replies: list[Reply] = []

        def ask(requests: Iterable[Request], total: int) -> list[Reply]:
            replies.extend(self.channel.ask(requests, total))
            return replies

        answer = self._predict(questions, names, ask)
        if not replies:
            if follow_ups:
                log.warning("The model was not asked about this trip, so takes no follow-up.")
            return answer, Explanation()
        request, read = self.questioner.enquiry(questions, self.items(questions, names)[0][0])
        shown = [
            part if isinstance(part, str) else part.data for part in request.messages[-1].parts
        ]
        reply, turns = replies[0], []
        for text in follow_ups:
            if reply.failure:
                log.warning("There is no answer to follow up with %r.", text)
                continue
            request = request.followed_by(reply.text, _FOLLOW_UP.format(text))
            [reply] = self.channel.ask([request], 1)
            turns.append((text, self.questioner.frame([(read, reply)])))
        return answer, Explanation(prompt=self.questioner.system, shown=shown, follow_ups=turns)

    def items(
        self, questions: Any, names: pl.Series | None
    ) -> tuple[list[Item], pl.DataFrame | None]:
        """The questions to ask, and the ground's answers to all."""
        called = [str(name) for name in (range(len(questions)) if names is None else names)]
        if self.ground is None:
            return [Item(*pair) for pair in enumerate(called)], None
        hints = self.ground.answer(questions)
        return [
            Item(position, called[position], hint)
            for position, hint in enumerate(hints.iter_rows(named=True))
            if self.cascade is None or hint["score"] >= self.cascade
        ], hints

    def _predict(self, questions: Any, names: pl.Series | None, ask: Ask) -> pl.DataFrame:
        items, hints = self.items(questions, names)
        asked = self.questioner.answer(questions, items, ask)
        if hints is None or self.cascade is None or self.ground is None:
            return asked
        log.info("The cascade asked about %s of %s trips.", f"{len(items):,}", f"{len(hints):,}")
        # The trips asked about stay above the rest, in the order that the language model gives.
        asked = asked.with_columns(
            pl.col("score") + self.cascade,
            answered_by=pl.lit("trajmllm"),
            position=pl.Series([item.position for item in items], dtype=pl.UInt32),
        )
        rest = (
            hints.select(name for name in asked.columns if name in hints.columns)
            .with_row_index("position")
            .join(asked, "position", "anti")
            .with_columns(answered_by=pl.lit(self.ground.engine))
        )
        return pl.concat([asked, rest], how="diagonal_relaxed").sort("position").drop("position")
