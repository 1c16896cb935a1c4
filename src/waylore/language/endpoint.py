"""The client of an OpenAI-compatible server: keys, retries, and adapting to what it accepts."""

import json
import os
import random
import re
import threading
import time
from contextlib import closing
from dataclasses import dataclass, field, replace
from typing import Any
from urllib.parse import parse_qsl

import httpx2
import openai

from waylore._io.limits import MB, NESTING, REPLY, check_json_nesting
from waylore.errors import InputError
from waylore.language import cost
from waylore.language.failures import MORE_TIME
from waylore.language.messages import Completion, NoAnswerError, Request
from waylore.language.parsing import REASONING_TOKENS, ReplyError, parse_completion, parse_reply
from waylore.language.rejections import Rejection
from waylore.language.schemas import response_format
from waylore.language.settings import (
    NO_PROMPT_CACHE,
    NOT_STORED,
    ChatError,
    ChatSettings,
    is_loopback,
    is_openai,
    is_self_hosted,
    key_variable,
)

ATTEMPTS = 6
FIRST_BACKOFF_S = 0.5
_RATE_LIMIT_BACKOFF = 6
"""How much longer to wait after a rate limit, so that the attempts span more than a minute."""
_FEWEST_REPLY_TOKENS = 100
"""A context with less room than this is full."""

_PLAIN_HEADERS = {"host", "accept", "accept-encoding", "content-type", "content-length"}


class _TransientError(NoAnswerError):
    """A failure worth retrying, after the wait that the server asked for, if any."""

    def __init__(self, reason: str, wait_s: float | None = None) -> None:
        super().__init__(reason)
        self.wait_s = wait_s


class _RejectedError(Exception):
    def __init__(self, rejection: Rejection) -> None:
        self.rejection = rejection


@dataclass
class _Job:
    """A request, and what has been changed for it alone."""

    request: Request
    cap: int
    stop: threading.Event
    lacks_room: bool = False
    """Whether the cap was lowered to fit the server's context."""
    without: set[str] = field(default_factory=set)
    """Fields left out as a trial. If the request then succeeds, all later ones leave them out."""


class _BoundedClient(openai.DefaultHttpxClient):
    """Limits the size and the JSON nesting of every response, errors included."""

    def send(self, request: httpx2.Request, **options: Any) -> httpx2.Response:
        content, options["stream"] = bytearray(), True
        with closing(super().send(request, **options)) as response:
            for chunk in response.iter_bytes():
                content += chunk
                if len(content) > REPLY.most * MB:
                    raise NoAnswerError(f"server error: its response is past {REPLY}")
        try:
            check_json_nesting(bytes(content), "its response")
        except InputError:
            raise NoAnswerError(f"server error: its response is past {NESTING}") from None
        response.headers.pop("content-encoding", None)
        return httpx2.Response(
            response.status_code, headers=response.headers, content=bytes(content), request=request
        )


class ChatEndpoint:
    """A model on a server. Thread-safe."""

    def __init__(self, settings: ChatSettings, model: str, url: str) -> None:
        self.model, self._settings = model, settings
        self.url, _, query = url.partition("?")
        self._is_azure = bool(query)
        self.prices = cost.find_prices(settings, model, self.url)
        if settings.max_cost_usd is not None and self.prices is None:
            raise ChatError(
                f"`max_cost=` needs the price of {model} at {self.url}, which is not known. Pass "
                "`input_price=` and `output_price=`, in dollars per million tokens."
            )
        self._key_variable = key_variable(self.url)
        self._key = os.environ.get(self._key_variable, "").strip()
        if not re.fullmatch(r"[!-~]*", self._key):
            raise ChatError(f"{self._key_variable} must be printable ASCII, with no spaces.")
        paid = bool(self._key) and not is_self_hosted(self.url)
        self.budget = cost.CostBudget(settings, self.prices, paid)

        # What is learned of the server. Each is a single assignment, and so needs no lock.
        self._refused: set[str] = set()
        if self._key_variable != "OPENAI_API_KEY":  # Gemini, for one, refuses unknown fields
            self._refused |= {*NOT_STORED, *NO_PROMPT_CACHE}
        self._reasons: bool | None = None  # None until more tokens have been tried
        self._takes_schemas = False
        self._first_latency_s: float | None = None
        self._last_response = self._last_success = 0.0

        # The SDK would also retry fatal errors (no credit, no vision), so `complete` retries.
        self._client = openai.OpenAI(
            api_key="unset",
            base_url=self.url,
            default_query=dict(parse_qsl(query)),
            max_retries=0,
            timeout=httpx2.Timeout(settings.timeout_s, connect=min(settings.timeout_s, 10)),
            http_client=_BoundedClient(
                follow_redirects=False,  # trips go only to the server that was named
                trust_env=not is_loopback(url),  # no proxy for a server on this machine
                event_hooks={"request": [self._set_headers]},
            ),
        )

    def require_key(self) -> None:
        if is_openai(self.url) and not self._key:
            raise ChatError("Set OPENAI_API_KEY, or export the requests as a batch, with no key.")

    @property
    def writes_prompt_cache(self) -> bool:
        """Whether the provider may charge for writing prompts to its cache."""
        return bool(NO_PROMPT_CACHE.keys() & self._refused)

    def concurrency(self) -> int:
        """How many requests may be in flight. One, until a reply shows what the server accepts."""
        if self._first_latency_s is None:
            return 1
        if not is_self_hosted(self.url):
            return self._settings.concurrency
        # Ollama answers one at a time, and a request's wait in its queue counts as its time.
        in_time = int(self._settings.timeout_s / 2 / max(self._first_latency_s, 1e-3))
        return max(1, min(in_time, self._settings.concurrency))

    def complete(self, request: Request, stop: threading.Event) -> Completion:
        """Send a request, with retries. NoAnswerError fails this request, and ChatError the run."""
        job = _Job(request, self._cap(request, bool(self._reasons)), stop)
        completion = self._send(job)
        if job.cap == request.max_tokens and self._may_reason(request, completion):
            job = _Job(request, self._cap(request, reasons=True), stop)
            cut, completion = completion, self._send(job)
            ended = not completion.cut_short or "</think>" in completion.text
            self._reasons = self._reasons or ended or _hides_reasoning(request, cut)
            completion = replace(
                completion,
                lost_prompt_tokens=cut.prompt_tokens,
                completion_tokens=cut.completion_tokens + completion.completion_tokens,
                latency_s=cut.latency_s + completion.latency_s,
            )
        return completion

    def usd(self, request: Request, completion: Completion) -> float | None:
        return self.prices.cost_of(request, completion) if self.prices else None

    def _cap(self, request: Request, reasons: bool) -> int:
        return self._settings.max_tokens or request.max_tokens + REASONING_TOKENS * reasons

    def _may_reason(self, request: Request, reply: Completion) -> bool:
        """Whether to try a reply again with more tokens."""
        if not reply.cut_short or self._settings.max_tokens:
            return False
        # Some chat templates open <think> themselves, so reasoning looks like prose until it ends.
        prose = self._reasons is None and not reply.answer.startswith(("{", "```"))
        usable = parse_reply(request, reply).failure is None
        return not usable and (prose or _hides_reasoning(request, reply))

    def _send(self, job: _Job) -> Completion:
        started = failed_at = time.monotonic()
        failures = 0
        while not job.stop.is_set():
            try:
                if completion := self._attempt(job):
                    return completion
            except _TransientError as error:
                # While others get through, a request that is rate limited only awaits its turn.
                limited = str(error).startswith("rate limited")
                failures += not (limited and self._last_success > failed_at)
                failed_at = time.monotonic()
                self._give_up_or_wait(error, failures, started, job.stop)
        raise NoAnswerError("stopped")

    def _attempt(self, job: _Job) -> Completion | None:
        """None means that the request has been changed to suit the server."""
        without, request = self._refused | job.without, job.request
        messages = (request.without_system_turn() if "system" in without else request).as_json()
        # Ollama would ignore the newer name, and so have no cap.
        cap_field = "max_completion_tokens" if "max_tokens" in without else "max_tokens"
        schema = response_format(request, bounded=is_self_hosted(self.url))
        optional = {"temperature": 0, **schema, **NOT_STORED, **NO_PROMPT_CACHE}
        body = {"model": self.model, "messages": messages, cap_field: job.cap}
        body |= {name: value for name, value in optional.items() if name not in without}
        try:
            completion = self._post_within_budget(job, body)
        except _RejectedError as error:
            self._adapt_or_raise(job, error.rejection, without)
            return None
        self._refused |= job.without
        self._takes_schemas |= "response_format" in body
        if _filled_context(job, completion):  # not to be cached: the context can be made longer
            written = completion.completion_tokens
            raise NoAnswerError(
                f"too long: the context was full after a reply of {written:,} tokens"
            )
        return completion

    def _adapt_or_raise(self, job: _Job, rejection: Rejection, without: set[str]) -> None:
        said = self._redacted(f"{rejection.status} {rejection.message}")
        if rejection.flags_input:
            raise NoAnswerError(f"refused: {said}") from None
        state = "Check it" if self._key else "It is not set"
        key_advice = f"The key for this server is read from {self._key_variable}. {state}."
        if advice := rejection.fatal_advice(self.model, key_advice):
            raise ChatError(f"{self.url} answered {said.rstrip('.')}. {advice}") from None
        if named := set(rejection.named_fields) - without:
            self._refused |= named
        elif rejection.transient:
            kind = "rate limited" if rejection.rate_limited else "server error"
            raise _TransientError(f"{kind}: {said}", rejection.wait_s) from None
        elif rejection.too_long:
            room = rejection.room_tokens
            smaller = max(job.cap // 2, job.request.max_tokens) if room is None else room
            if not _FEWEST_REPLY_TOKENS <= smaller < job.cap:
                raise NoAnswerError(f"too long: {said}") from None
            job.cap, job.lacks_room = smaller, True
        elif "max_tokens" in rejection.message and "max_tokens" not in without:
            self._refused.add("max_tokens")
            self._reasons = True  # as do the models that need the newer name
            job.cap = self._cap(job.request, reasons=True)
        elif job.request.schema and not (self._takes_schemas or "response_format" in without):
            job.without.add("response_format")  # some servers do not say what they object to
        else:
            raise NoAnswerError(f"rejected: {said}") from None

    def _give_up_or_wait(
        self, error: _TransientError, failures: int, started: float, stop: threading.Event
    ) -> None:
        kind = str(error).partition(":")[0]
        if kind == "timed out" and failures > 1 and not self._last_response:
            raise ChatError(f"{self.url} has answered nothing ({error}). {MORE_TIME}") from None
        if failures >= ATTEMPTS:
            if kind == "no connection" and self._last_response < started:
                raise ChatError(
                    f"{self.url} cannot be reached ({error}). Start the server, or check "
                    "`base_url=`."
                ) from None
            raise error
        backoff_s = FIRST_BACKOFF_S * 2 ** (failures - 1) * random.uniform(0.75, 1)
        backoff_s *= _RATE_LIMIT_BACKOFF if kind == "rate limited" else 1
        stop.wait(backoff_s if error.wait_s is None else error.wait_s)

    def _post_within_budget(self, job: _Job, body: dict[str, Any]) -> Completion:
        estimate = cost.estimate_tokens(job.request)
        reserved = self.budget.reserve(estimate, job.cap)
        spent, overrun = 0.0, None
        try:
            if job.stop.is_set():
                raise NoAnswerError("stopped")
            spent = reserved  # a request whose answer is lost may be billed all the same
            completion = self._post(body)
            spent = self.budget.prices.cost_of(job.request, completion)
            overrun = completion.prompt_tokens / estimate
            return completion
        except _RejectedError:
            spent = 0.0
            raise
        except openai.APIConnectionError as error:
            if isinstance(error.__cause__, NoAnswerError):
                raise error.__cause__ from None
            if isinstance(error.__cause__, httpx2.ConnectError | httpx2.ConnectTimeout):
                spent = 0.0
            elif isinstance(error, openai.APITimeoutError):
                raise _TransientError(f"timed out: after {self._settings.timeout_s:g} s") from None
            cause = self._redacted(str(error.__cause__))
            raise _TransientError(f"no connection: {cause}") from None
        finally:
            self.budget.settle(reserved, spent, overrun)

    def _post(self, body: dict[str, Any]) -> Completion:
        started = time.monotonic()
        try:
            response = self._client.post("/chat/completions", body=body, cast_to=httpx2.Response)
        except openai.APIStatusError as error:
            self._last_response, response = time.monotonic(), error.response
            rejection = Rejection.of(error.status_code, error.body, response.headers, response.text)
            raise _RejectedError(rejection) from None
        self._last_response = ended = time.monotonic()
        try:
            completion = parse_completion(json.loads(response.content), ended - started)
        except ReplyError as error:
            rejection = Rejection.of(error.status, error.body, response.headers, response.text)
            raise _RejectedError(rejection) from None
        except (ValueError, NoAnswerError):
            raise _TransientError("server error: its response is not a chat completion") from None
        self._last_success = ended
        if self._first_latency_s is None:
            self._first_latency_s = completion.latency_s
        refusal = completion.refusal and self._redacted(completion.refusal)
        return replace(completion, text=self._without_key(completion.text), refusal=refusal)

    def _set_headers(self, request: httpx2.Request) -> None:
        """Add the key, and strip the OpenAI account headers that the SDK sends to any server."""
        if not is_openai(self.url):
            for name in set(request.headers) - _PLAIN_HEADERS - {"user-agent"}:
                del request.headers[name]
        if self._key and self._is_azure:  # its dated versions read a bearer as an Entra ID token
            request.headers["api-key"] = self._key
        elif self._key:
            request.headers["Authorization"] = f"Bearer {self._key}"

    def _without_key(self, text: str) -> str:
        # A short key is a placeholder, such as "none", and would match ordinary words.
        return text.replace(self._key, "[key]") if len(self._key) >= 8 else text

    def _redacted(self, message: str) -> str:
        """A server's error message without the key, which it may quote whole or starred out."""
        return re.sub(r"\S*\*{3,}\S*", "[key]", self._without_key(message)[:400])


def _filled_context(job: _Job, reply: Completion) -> bool:
    """llama-server reports a full context as it does the cap. Its contexts are multiples of 256."""
    total = reply.prompt_tokens + reply.completion_tokens
    early = 0 < reply.completion_tokens < job.cap and total % 256 == 0
    return reply.cut_short and (job.lacks_room or early)


def _hides_reasoning(request: Request, cut: Completion) -> bool:
    """Whether reasoning used up the cap: it is marked, or under a byte of answer came per token."""
    return "</think>" in cut.text or len(cut.answer.encode()) < request.max_tokens
