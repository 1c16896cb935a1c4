"""What an engine adds to the contract if it answers by asking a chat model."""

import math
from abc import abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from numbers import Real
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self, TypeAlias

import polars as pl

from waylore._core.options import ALL_CALLS, option
from waylore._io.files import PathLike, as_path
from waylore.engines.base import Config, Estimator, Explanation
from waylore.errors import InputError
from waylore.tasks import Dataset, TrainingData

if TYPE_CHECKING:
    from waylore.language import Chat, ChatSettings, Reply, Request

_ONE_TASK = ("fit", "evaluate", "predict")


@dataclass(frozen=True)
class ChatModelOptions:
    """Which chat model to ask, where, and within what limits."""

    llm: tuple[str, ...] = option(
        (),
        "The model at `base_url=`; without that, a Hugging Face OWNER/NAME or folder to run on "
        "this machine. Only evaluate takes several.",
        metavar="NAME",
        repeatable=True,
        calls=ALL_CALLS,
    )
    base_url: str | None = option(
        None,
        "An OpenAI-compatible server, such as https://api.openai.com/v1. The key is read from "
        "OPENAI_API_KEY for OpenAI, and from WAYLORE_API_KEY for any other.",
        metavar="URL",
        calls=ALL_CALLS,
    )
    max_cost: float | None = option(
        None, "Stop before the run costs more; 5 by default.", metavar="USD", calls=ALL_CALLS
    )
    input_price: float | None = option(
        None, "For a million tokens, if not the list price.", metavar="USD", calls=ALL_CALLS
    )
    output_price: float | None = option(
        None, "For a million tokens, if not the list price.", metavar="USD", calls=ALL_CALLS
    )
    concurrency: int = option(8, "Requests under way at once.", minimum=1, calls=ALL_CALLS)
    timeout_s: float = option(300.0, "How long to wait for one reply.", calls=ALL_CALLS)
    max_tokens: int | None = option(
        None, "A cap on each reply, unseen reasoning included.", minimum=1, calls=ALL_CALLS
    )
    corpus: PathLike | None = option(
        None, "A JSONL file to add requests and replies to.", metavar="FILE", calls=ALL_CALLS
    )

    def chat_settings(self) -> "ChatSettings":
        """For a run that asks one model."""
        from waylore.language import ChatSettings  # pydantic is slow to import

        name, *others = dict.fromkeys(self.llm or [None])
        if others:
            raise InputError("Only evaluate takes more than one `llm=`.")
        prices = self.max_cost, self.input_price, self.output_price
        corpus = None if self.corpus is None else as_path(self.corpus, "corpus")
        limits = self.concurrency, self.timeout_s, self.max_tokens
        return ChatSettings(name, self.base_url, *prices, *limits, corpus)


@dataclass(frozen=True)
class ChatConfig(ChatModelOptions, Config):
    """The options of every chat engine. `waylore.model` applies `ground` and `cascade`."""

    import_replies: tuple[PathLike, ...] = option(
        (),
        "Take the replies from Batch output.",
        metavar="F.jsonl",
        repeatable=True,
        calls=_ONE_TASK,
    )
    ground: object = option(
        None,
        "Add this engine's or model's expected time or suspect stretch to each request.",
        metavar="classic|MODEL",
        calls=_ONE_TASK,
    )
    cascade: float | None = option(
        None,
        "Ask only about trips whose anomaly score by the ground is at least this; 1 is odd.",
        metavar="SCORE",
        calls=_ONE_TASK,
    )
    rounds: int | None = option(
        None,
        "Rounds of refining the prompt: by default 3 in fit and none in evaluate.",
        minimum=0,
        calls=("fit", "evaluate"),
    )
    calibrate: int | None = option(
        None,
        "Ask about so many validation trips, to calibrate the answers and blend them with the "
        'ground\'s: by default 100 with `ground="classic"`, and otherwise none.',
        metavar="TRIPS",
        minimum=0,
        calls=("fit", "evaluate"),
    )
    exports: bool = False
    """Whether `fit` asks nothing, and leaves its requests for `export` to write."""
    refines: bool = True
    """Whether `fit` asks the chat model about examples."""
    cost_share: float = 1.0
    """This model's share of the default limit on cost."""
    test_trips: int = 0
    """How many trips will be asked about after `fit`, under the same limit."""

    def __post_init__(self) -> None:
        super().__post_init__()
        score = self.cascade
        if score is not None and not (isinstance(score, Real) and 0 <= score < math.inf):
            raise InputError(f"`cascade=` is a score from 0 up, where 1 is odd; not {score!r}.")
        if score is not None and self.calibrate:
            raise InputError("`calibrate=` needs an answer for every trip, so takes no `cascade=`.")
        if self.import_replies and len(set(self.llm)) > 1:
            raise InputError("`import_replies=` holds the replies of one model; give one `llm=`.")

    def variants(self) -> dict[str | None, Self]:
        """What `evaluate` compares: one for each `llm`. They share `max_cost` equally."""
        names: list[str | None] = [*dict.fromkeys(self.llm)] or [None]
        limit = None if self.max_cost is None else self.max_cost / len(names)
        shared = replace(self, max_cost=limit, cost_share=1 / len(names), refines=bool(self.rounds))
        return {name: replace(shared, llm=() if name is None else (name,)) for name in names}

    @cached_property
    def backend(self) -> "ChatBackend":
        """Estimators with the same config share it, and so one limit on cost."""
        settings = self.chat_settings()
        limit = settings.default_max_cost_usd * self.cost_share
        return ChatBackend(replace(settings, default_max_cost_usd=limit), self.import_replies)

    def check_ready(self) -> None:
        """Refuse, before any long work, a run that has no way to get its replies."""
        if self.import_replies and self.rounds:
            raise InputError("`rounds=` needs a model to ask, not `import_replies=`.")
        if self.exports and self.rounds:
            raise InputError("`rounds=` needs a model to ask, so its requests cannot be exported.")
        if not self.exports:
            self.backend.check()


@dataclass(frozen=True, eq=False)
class ChatBackend:
    """Where replies come from: one chat model with one budget, or the files of a batch."""

    settings: "ChatSettings"
    reply_files: Sequence[PathLike] = ()

    def check(self) -> None:
        """Refuse a model that is not named, an unknown server, or a limit without a price."""
        if not self.reply_files:
            self.settings.model_name()
            if self.settings.max_cost_usd is not None:
                self._chat.check()

    def expect(self, total: int) -> None:
        """The next `ask` begins a run of so many requests, all of which must fit the limit."""
        if not self.reply_files:
            self._chat.expect(total)

    @cached_property
    def _chat(self) -> "Chat":
        from waylore.language import Chat

        return Chat(self.settings)

    def ask(self, requests: "Iterable[Request]", total: int) -> "Iterable[Reply]":
        """A reply for each of so many requests, in order."""
        from waylore.language import import_replies

        if self.reply_files:
            return import_replies(requests, self.reply_files, self.settings)
        return self._chat.ask(requests, total)


class Item(NamedTuple):
    """One of some questions to ask."""

    position: int
    name: str
    """For logs and files. The chat model does not see it."""
    hint: Mapping[str, Any] | None = None
    """Another engine's answer."""


AddHints: TypeAlias = Callable[[Any, Sequence[Item]], Sequence[Item]]


def items_named(names: Iterable[object]) -> list[Item]:
    """An item for each question."""
    return [Item(position, str(name)) for position, name in enumerate(names)]


class Refinement(NamedTuple):
    """The few trips that a prompt was refined on, and how it went."""

    train: Dataset
    validation: Dataset
    """Those that the answers were calibrated on, if they were."""
    scores: dict[str, float]
    rounds: list[dict[str, Any]]


class ChatEstimator(Estimator[Any, Any]):
    """It makes one request for each question, and saves a prompt that users may edit.

    It chooses its own few validation trips, since each costs a request.
    """

    fewest_trips: ClassVar[int] = 4
    backend: ChatBackend
    refinement: Refinement | None

    @classmethod
    @abstractmethod
    def fit(
        cls, training: TrainingData[Any, Any], config: Any, /, add_hints: AddHints | None = None
    ) -> Self:
        """Refine the prompt on a few trips if `config.refines`, and calibrate on some more.

        With `add_hints`, these are validation trips if there are any, since the engine behind
        the hints would seem never to err on its own training trips.
        """

    @classmethod
    def uses_hints(cls) -> bool:
        return False

    def predict(self, questions: Any) -> pl.DataFrame:
        return self.answer(questions, items_named(range(len(questions))))

    @abstractmethod
    def answer(self, questions: Any, items: Sequence[Item]) -> pl.DataFrame:
        """A row per item, with a `failure` where no valid reply came."""

    @abstractmethod
    def export(self, questions: Any, items: Sequence[Item], output: PathLike) -> list[Path]:
        """Write what `fit` left unasked and `answer` would ask as Batch files; return them."""

    def review(self, questions: Dataset, items: Sequence[Item]) -> pl.DataFrame:
        """Whether the detour in each item's hint is padding: `score`, `verdict`, `reasoning`."""
        raise NotImplementedError

    @abstractmethod
    def converse(
        self, questions: Any, items: Sequence[Item], follow_ups: Sequence[str]
    ) -> tuple[pl.DataFrame, Explanation]:
        """For one item or none: the answer, and the conversation behind it."""

    @abstractmethod
    def prompt_digest(self) -> str:
        """Of all that users may edit."""
