"""Asking a chat model, in this process or on a server, through the reply cache."""

import hashlib
import itertools
import json
import math
import queue
import threading
from collections.abc import Callable, Iterable, Iterator, Sized
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING

from waylore._core.display import counted, log, progress
from waylore._io.cache import cache_folder, read_entry, write_entry
from waylore.errors import missing_extra
from waylore.language.cost import estimate_tokens, format_usd
from waylore.language.failures import FailureMonitor
from waylore.language.jsonl import Corpus
from waylore.language.messages import Completion, NoAnswerError, Reply, Request
from waylore.language.parsing import ChatTurn, ask_with_repair
from waylore.language.settings import ChatError, ChatSettings, is_loopback

if TYPE_CHECKING:
    from waylore.language.decoding import LocalLLM

_EMPTY = "empty reply"
_LOCAL_BATCH = 8
_ESTIMATE_SAMPLE = 16
"""The number of requests from which the cost of a run is estimated."""


class Chat:
    """A chat model with its cache and budget. Each instance may spend `max_cost_usd`."""

    def __init__(self, settings: ChatSettings, local_default: str | None = None) -> None:
        """`local_default` runs locally if the settings name neither a model nor a server."""
        self.settings = settings
        self.name = settings.model_name(local_default)
        self._corpus = Corpus(settings.corpus, self.name) if settings.corpus else None
        self._monitor = FailureMonitor()
        self._expected = 0

    def check(self) -> None:
        """Refuse settings that cannot work, such as a limit without a price. Nothing is sent."""
        _ = self._model

    def expect(self, total: int) -> None:
        """The next `ask` begins a run of so many requests, all of which must fit the limit."""
        self._expected = total

    def has_paid(self, request: Request) -> bool:
        """Whether a server's reply to this request is in the cache. Nothing is sent."""
        return isinstance(self._model, _RemoteModel) and self._model.is_cached(request)

    def ask(self, requests: Iterable[Request], total: int | None = None) -> Iterator[Reply]:
        """A reply for each request, in order. The requests are consumed lazily.

        A stream without a length needs its `total`, for the estimate and the progress bar.
        A failed request gives a reply with a `failure`; a fatal error raises ChatError.
        """
        if total is None:
            if not isinstance(requests, Sized):
                raise TypeError("A stream of requests needs its total.")
            total = len(requests)
        model, monitor = self._model, self._monitor
        later, self._expected = max(self._expected - total, 0), 0
        spent_usd = model.spent_usd
        with progress(f"Asking {self.name}", total) as advance:
            stream = monitor.guard(model.with_estimate(iter(requests), total + later))
            for reply in monitor.watch(model.replies(stream, self._corpus)):
                advance(1)
                yield reply
        if model.spent_usd > spent_usd:
            log.info("Spent on %s so far: %s.", self.name, format_usd(model.spent_usd))

    @cached_property
    def _model(self) -> "_LocalModel | _RemoteModel":
        if self.settings.base_url is None:
            return _LocalModel(self.name, self.settings.max_tokens)
        return _RemoteModel(self.settings, self.name, self.settings.base_url)


class _ReplyCache:
    """One model's completions, a file each, so that a kill or a damaged file loses one at most.

    Only a hash of the request is stored. Changing a key makes users pay for their replies again.
    """

    def __init__(self, *model: object, max_tokens: int | None = None) -> None:
        from pydantic import TypeAdapter

        self._adapter = TypeAdapter(Completion)
        self._model, self._max_tokens = json.dumps(model), max_tokens
        self._folder = cache_folder() / "replies"
        self._warned = False
        with suppress(OSError):
            self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)  # replies describe trips

    def get(self, request: Request) -> Completion | None:
        for cut_short in (False, True):
            with suppress(ValueError):
                if content := read_entry(self._path(request, cut_short)):
                    return self._adapter.validate_json(content)
        return None

    def put(self, request: Request, completion: Completion) -> None:
        content = json.dumps(asdict(completion)).encode()
        if not write_entry(self._path(request, completion.cut_short), content) and not self._warned:
            self._warned = True
            log.warning(
                "Replies cannot be cached in %s, which is full or read-only, so another run would "
                "ask for them again. Set WAYLORE_CACHE to another folder.",
                self._folder,
            )

    def discard(self, request: Request) -> None:
        for cut_short in (False, True):
            with suppress(OSError):
                self._path(request, cut_short).unlink()

    @contextmanager
    def lock(self, request: Request) -> Iterator[None]:
        """Make other threads and runs with the same request wait for this reply, not pay again."""
        from filelock import FileLock

        with ExitStack() as held:
            with suppress(OSError):
                held.enter_context(FileLock(self._folder / "locks" / self._path(request).stem[:4]))
            yield

    def _path(self, request: Request, cut_short: bool = False) -> Path:
        """The token cap is in the key only of a reply that was cut short by it."""
        # The schema constrains a local model's decoding, so it is part of the key.
        schema = request.schema.model_json_schema() if request.schema else None
        cap = [self._max_tokens] if cut_short else []
        content = json.dumps([self._model, request.digest, schema, cap])
        key = hashlib.sha256(content.encode()).hexdigest()
        return self._folder / key[:2] / f"{key}.reply"


class _RemoteModel:
    """A model behind an OpenAI-compatible endpoint."""

    def __init__(self, settings: ChatSettings, name: str, url: str) -> None:
        from waylore.language.endpoint import ChatEndpoint  # loads openai
        from waylore.language.truncation import TruncationDetector

        self._endpoint = ChatEndpoint(settings, name, url)
        self._cache = _ReplyCache(self._endpoint.url, name, max_tokens=settings.max_tokens)
        self._truncation = TruncationDetector(lambda probe, stop: self._completion(probe, stop)[0])
        self._settings, self._warned, self._lock = settings, is_loopback(url), threading.Lock()

    @property
    def spent_usd(self) -> float:
        """Nothing, if the price is only assumed."""
        return self._endpoint.budget.spent_usd if self._endpoint.prices else 0.0

    def is_cached(self, request: Request) -> bool:
        return self._cache.get(request) is not None

    def replies(self, requests: Iterator[Request], corpus: Corpus | None) -> Iterator[Reply]:
        stop = threading.Event()

        def work(request: Request) -> Reply:
            reply = self._reply(request, stop)
            if reply.cached and reply.failure == _EMPTY:  # 0.1.0 cached some errors as such
                reply = self._reply(request, stop)
            if corpus and not (reply.failure and stop.is_set()):
                corpus.add(request, reply)
            return reply

        return _map_in_order(work, requests, self._endpoint.concurrency, stop)

    def _reply(self, request: Request, stop: threading.Event) -> Reply:
        asked: list[Request] = []

        def turn(each: Request) -> ChatTurn:
            asked.append(each)
            return self._turn(each, stop)

        reply = ask_with_repair(request, turn)
        if reply.failure == _EMPTY:  # a fault of the server, such as a model still warming up
            for each in asked:
                self._cache.discard(each)
        return reply

    def _turn(self, request: Request, stop: threading.Event) -> ChatTurn:
        completion, cached = self._completion(request, stop)
        if cut := self._truncation.check(request, completion.prompt_tokens, stop):
            self._cache.discard(request)  # the server can be given a longer context
            raise NoAnswerError(cut)
        return ChatTurn(completion, self._endpoint.usd(request, completion), cached)

    def _completion(self, request: Request, stop: threading.Event) -> tuple[Completion, bool]:
        """The completion, and whether it came from the cache."""
        if completion := self._cache.get(request):
            return completion, True
        with self._cache.lock(request):
            if completion := self._cache.get(request):
                return completion, True
            self._warn_of_upload()
            completion = self._endpoint.complete(request, stop)
            self._cache.put(request, completion)
            return completion, False

    def with_estimate(self, requests: Iterator[Request], total: int) -> Iterator[Request]:
        """Yield the requests, logging a cost estimate before the first that is not cached."""
        for done, request in enumerate(requests):
            if self._cache.get(request) is None:
                sample = [request, *itertools.islice(requests, _ESTIMATE_SAMPLE - 1)]
                self._log_estimate(sample, max(total - done, len(sample)))
                while sample:
                    yield sample.pop(0)
                yield from requests
                return
            yield request

    def _log_estimate(self, sample: list[Request], left: int) -> None:
        endpoint, budget = self._endpoint, self._endpoint.budget
        endpoint.require_key()
        new = {r.digest: r for r in sample if self._cache.get(r) is None}.values()
        scale, cap = left / len(sample), self._settings.max_tokens or math.inf
        tokens = scale * sum(map(estimate_tokens, new))
        reply_tokens = scale * sum(min(cap, r.max_tokens / 2) for r in new)
        usd = budget.prices.usd(tokens, reply_tokens)
        usd += tokens * budget.prices.cache_write / 1e6 if endpoint.writes_prompt_cache else 0
        estimate = (
            f"About {counted(round(scale * len(new)), 'request')} to {endpoint.model}: "
            f"{tokens:,.0f} tokens in, {reply_tokens:,.0f} out, "
            + (f"{format_usd(usd)}." if endpoint.prices else "price unknown.")
        )
        if usd and budget.spent_usd + usd > budget.limit_usd:
            spent = f"{format_usd(budget.spent_usd)} is spent and " if budget.spent_usd else ""
            raise ChatError(
                f"{estimate} They were not sent, since {spent}{budget.limit_text}. Raise it to at "
                f"least {math.ceil(budget.spent_usd + usd):,}, or make fewer requests."
            )
        # For another machine it is a warning, which a Python caller sees by default.
        (log.info if self._warned else log.warning)("%s", estimate)

    def _warn_of_upload(self) -> None:
        """Warn once before anything goes to another machine, even the repair of a cached reply."""
        with self._lock:
            if not self._warned:
                url = self._endpoint.url
                log.warning(
                    "Your data is leaving this machine: the requests' text and any pictures, with "
                    "the places and times that they show, go%s to %s.",
                    *(", unencrypted," if url.startswith("http:") else "", url),
                )
            self._warned = True


class _LocalModel:
    """A Hugging Face model in this process. Its weights load only when the cache lacks a reply."""

    spent_usd = 0.0

    def __init__(self, name: str, max_tokens: int | None) -> None:
        self._name, self._max_tokens = name, max_tokens
        # A folder's weights can be fine-tuned further under the same name.
        files = sorted(Path(name).glob("*.safetensors")) if Path(name).is_absolute() else []
        stamps = [(file.stat().st_size, file.stat().st_mtime_ns) for file in files]
        # Constrained decoding ends strings by the tokens left, so the cap is in every key.
        self._cache = _ReplyCache("in process", name, stamps, max_tokens)

    def with_estimate(self, requests: Iterator[Request], total: int) -> Iterator[Request]:
        """It costs nothing, so there is no estimate."""
        return requests

    def replies(self, requests: Iterator[Request], corpus: Corpus | None) -> Iterator[Reply]:
        while batch := list(itertools.islice(requests, _LOCAL_BATCH)):
            # Multiple-choice requests are scored as one batch.
            new = {r.digest: r for r in batch if r.options and self._cache.get(r) is None}
            choices = dict(zip(new, self._llm.choose([*new.values()]), strict=True)) if new else {}
            for request in batch:
                reply = ask_with_repair(request, partial(self._turn, choices=choices))
                if corpus:
                    corpus.add(request, reply)
                yield reply

    def _turn(self, request: Request, choices: dict[str, Completion | NoAnswerError]) -> ChatTurn:
        if completion := self._cache.get(request):
            return ChatTurn(completion, 0.0, cached=True)
        max_tokens = self._max_tokens or request.max_tokens
        outcome = choices.get(request.digest) or self._llm.generate(request, max_tokens)
        if isinstance(outcome, NoAnswerError):
            raise outcome
        self._cache.put(request, outcome)
        return ChatTurn(outcome, 0.0, cached=False)

    @cached_property
    def _llm(self) -> "LocalLLM":
        try:
            from waylore.language.decoding import LocalLLM
        except ImportError as error:
            cause = str(error).strip().partition("\n")[0]
            need = f"Running {self._name} in process failed ({cause}). It needs"
            raise missing_extra("neural", need, " (or name a server with `base_url=`)") from error
        try:
            return LocalLLM(self._name)
        except ImportError as error:  # such as torchvision, for a model that also reads videos
            cause = " ".join(str(error).split()).partition(". ")[0]
            raise ChatError(
                f"{self._name} needs a library of its own ({cause}). Install that with pip, or "
                "name a server with `base_url=`."
            ) from error


def _map_in_order(
    work: Callable[[Request], Reply],
    requests: Iterator[Request],
    width: Callable[[], int],
    stop: threading.Event,
) -> Iterator[Reply]:
    """A lazy, ordered map on up to `width()` threads. A slow request holds up no later one.

    The first error sets `stop`, and is raised once the requests in flight have ended, since they
    are paid for. The threads are daemons because Ctrl-C would have to wait for an executor's.
    """
    ended: queue.SimpleQueue[None] = queue.SimpleQueue()
    replies: dict[int, Reply] = {}
    errors: list[Exception] = []

    @contextmanager
    def stopping_on_error() -> Iterator[None]:
        try:
            yield
        except Exception as error:
            errors.append(error)
            stop.set()

    def run(number: int, request: Request) -> None:
        with stopping_on_error():
            replies[number] = work(request)
        ended.put(None)

    waiting, running, given = enumerate(requests), 0, 0
    try:
        while True:
            with stopping_on_error():
                while running < width() and not errors and (job := next(waiting, None)):
                    threading.Thread(target=run, args=job, daemon=True).start()
                    running += 1
            if not running:
                break
            ended.get()
            running -= 1
            while given in replies and not errors:
                yield replies.pop(given)
                given += 1
    finally:
        stop.set()
    if errors:
        raise errors[0]
