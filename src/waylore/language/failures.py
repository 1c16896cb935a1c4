"""Counting a run's failed requests, and stopping a run in which all fail for one reason."""

from collections import Counter
from collections.abc import Iterable, Iterator

from waylore._core.display import log
from waylore.language.messages import Reply, Request, quoted
from waylore.language.settings import ChatError

FAILURES_IN_A_ROW = 8

MORE_CONTEXT = (
    "Give the model a longer context (Ollama: OLLAMA_CONTEXT_LENGTH; llama-server: -c; vLLM: "
    "max-model-len), or lower `max_pictures=`."
)
MORE_TIME = "Raise `timeout_s=`, or name a smaller model with `llm=`."
_OUTAGES = {
    "rate limited": "Lower `concurrency=`, or try again later.",
    "server error": "See the server's log or status page, and try again later.",
    "no connection": "Check the server at `base_url=`, and try again.",
    "timed out": MORE_TIME,
}
"""The kinds of failure that say nothing about a request, each with its advice."""
_ADVICE = _OUTAGES | {
    "too long": MORE_CONTEXT,
    "prompt cut": MORE_CONTEXT,
    "reply cut short": "Raise `max_tokens=`, or name a stronger model with `llm=`.",
    "empty reply": "Raise `max_tokens=`, or name another model with `llm=`.",
    "invalid reply": "Name a stronger model with `llm=`.",
    "rejected": "Check that `llm=` is a chat model, and `base_url=` an OpenAI-compatible server.",
}


class FailureMonitor:
    """Trips when the first requests to a model fail alike, or later ones meet an outage.

    Failures from the cache do not count: they cost nothing, and would stop every later run.
    """

    def __init__(self) -> None:
        self._answered = False
        self._kind, self._streak = "", 0
        self._fatal: str | None = None

    def guard(self, requests: Iterable[Request]) -> Iterator[Request]:
        """The requests, until the monitor trips. Then it raises ChatError in place of the next."""
        for request in requests:
            if message := self._fatal:
                self._fatal, self._streak = None, 0
                raise ChatError(message)
            yield request

    def watch(self, replies: Iterable[Reply]) -> Iterator[Reply]:
        """The replies. Each kind of failure is logged once, and their counts at the end."""
        failures, total = Counter[str](), 0
        for reply in replies:
            total += 1
            if reply.failure is None:
                self._answered, self._streak, self._fatal = True, 0, None
            else:
                kind = reply.failure.partition(":")[0]
                if kind not in failures:
                    log.warning("No answer for %s (%s).", reply.id, _described(reply))
                failures[kind] += 1
                if not reply.cached:
                    self._count(kind, _described(reply))
            yield reply
        if failures.total() > 1 or (failures and not self._answered):
            kinds = ", ".join(f"{count:,} {kind}" for kind, count in failures.most_common())
            advice = "" if self._answered else f" {_advice(failures.most_common(1)[0][0])}"
            log.warning("%s of %s requests failed: %s.%s", failures.total(), total, kinds, advice)

    def _count(self, kind: str, failure: str) -> None:
        self._kind, self._streak = kind, self._streak + 1 if kind == self._kind else 1
        if self._streak >= FAILURES_IN_A_ROW and (kind in _OUTAGES or not self._answered):
            self._fatal = (
                f"Stopped, since {self._streak} requests in a row failed for one reason "
                f"({failure}). {_advice(kind)}"
            )


def _described(reply: Reply) -> str:
    """The failure, with the start of an invalid reply: that may be a refusal in plain words."""
    failure = reply.failure or ""
    if failure.startswith("invalid reply") and reply.text:
        return f"{failure}; the model wrote {quoted(reply.text, 120)}"
    return failure


def _advice(kind: str) -> str:
    return _ADVICE.get(kind, "Name another model with `llm=`.")
