"""A stream of requests through a server: announced, cached, checked and repaired."""

import itertools
import math
import threading
from collections.abc import Callable, Iterable, Iterator
from functools import partial

from waylore._core.display import log
from waylore.language.cache import ReplyCache
from waylore.language.cost import dollars, likely_tokens
from waylore.language.endpoint import Endpoint
from waylore.language.messages import Completion, NoAnswerError, Reply, Request
from waylore.language.overflow import PromptGauge
from waylore.language.settings import ChatError, ChatSettings, is_loopback
from waylore.language.validation import Turn, answered
from waylore.language.workers import in_order

_SAMPLE = 16
"""Requests held at once to estimate the rest."""


class RemoteModel:
    """A model behind an OpenAI-compatible endpoint."""

    def __init__(self, settings: ChatSettings, name: str, url: str) -> None:
        self._endpoint = Endpoint(settings, name, url)
        self._cache = ReplyCache(url, name, max_tokens=settings.max_tokens)
        self._gauge = PromptGauge(lambda probe, stop: self._completion(probe, stop)[0])
        self._settings, self._noticed, self._lock = settings, is_loopback(url), threading.Lock()

    def replies(
        self, requests: Iterable[Request], total: int, keep: Callable[[Request, Reply], None]
    ) -> Iterator[Reply]:
        stop = threading.Event()

        def work(request: Request) -> Reply:
            reply = answered(request, partial(self._turn, stop=stop))
            if not (reply.failure and stop.is_set()):
                keep(request, reply)
            return reply

        announced = self._announced(iter(requests), total)
        return in_order(work, announced, self._settings.concurrency, stop)

    def _turn(self, request: Request, stop: threading.Event) -> Turn:
        completion, cached = self._completion(request, stop)
        if cut := self._gauge.cut(request, completion.prompt_tokens, stop):
            self._cache.discard(request)  # the server can be given a longer context
            raise NoAnswerError(cut)
        return Turn(completion, self._endpoint.usd(request, completion), cached)

    def _completion(self, request: Request, stop: threading.Event) -> tuple[Completion, bool]:
        """And whether it came from the cache."""
        if completion := self._cache.get(request):
            return completion, True
        with self._cache.claim(request):
            if completion := self._cache.get(request):
                return completion, True
            self._notice()
            completion = self._endpoint.complete(request, stop)
            self._cache.put(request, completion)
            return completion, False

    def _announced(self, requests: Iterator[Request], total: int) -> Iterator[Request]:
        """Pass the requests on, with an estimate ahead of the first that has to be sent."""
        for done, request in enumerate(requests):
            if self._cache.get(request) is None:
                sample = [request, *itertools.islice(requests, _SAMPLE - 1)]
                self._announce(sample, max(total - done, len(sample)))
                while sample:
                    yield sample.pop(0)
                yield from requests
                return
            yield request

    def _announce(self, sample: list[Request], left: int) -> None:
        endpoint, budget = self._endpoint, self._endpoint.budget
        endpoint.require_key()
        new = {r.digest: r for r in sample if self._cache.get(r) is None}.values()
        scale, cap = left / len(sample), self._settings.max_tokens or math.inf
        tokens = scale * sum(map(likely_tokens, new))
        reply_tokens = scale * sum(min(cap, r.max_tokens / 2) for r in new)
        usd = endpoint.prices.usd(tokens, reply_tokens) if endpoint.prices else None
        estimate = (
            f"About {round(scale * len(new)):,} request(s) to {endpoint.model}: "
            f"{tokens:,.0f} tokens in, {reply_tokens:,.0f} out, "
            + ("price unknown." if usd is None else f"{dollars(usd)}.")
        )
        if usd and budget.limit_usd is not None and budget.spent_usd + usd > budget.limit_usd:
            raise ChatError(
                f"{estimate} That would pass --max-cost ({dollars(budget.limit_usd)}), so they "
                "were not sent: raise it, or ask about less."
            )
        # Where money and trips are at stake, a Python caller sees it too.
        (log.info if self._noticed else log.warning)("%s", estimate)

    def _notice(self) -> None:
        """Once, before anything goes to another machine, if only the repair of a cached reply."""
        with self._lock:
            if not self._noticed:
                url = self._endpoint.url
                log.warning(
                    "Your data is leaving this machine: the requests' text and any pictures, with "
                    "the places and times that they show, go%s to %s.",
                    *(", unencrypted," if url.startswith("http:") else "", url),
                )
            self._noticed = True
