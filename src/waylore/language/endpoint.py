"""The client of an OpenAI-compatible server: keys, retries, and adapting to what it accepts."""

import json
import os
import random
import re
import threading
import time
from contextlib import closing
from dataclasses import replace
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
        self._reasons: bool | None = None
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
        cap = self._settings.max_tokens or request.max_tokens
        if self._reasons and not self._settings.max_tokens:
            cap += REASONING_TOKENS
        first, allowed = self._send(request, cap, stop)
        if first.cut_short and allowed == request.max_tokens and self._may_reason(request, first):
            certain = _hides_reasoning(request, first)
            second, allowed = self._send(request, allowed + REASONING_TOKENS, stop)
            if not self._reasons:
                self._reasons = certain or not second.cut_short or "</think>" in second.text
            cap = request.max_tokens + REASONING_TOKENS
            first = replace(
                second,
                lost_prompt_tokens=first.prompt_tokens,
                completion_tokens=first.completion_tokens + second.completion_tokens,
                latency_s=first.latency_s + second.latency_s,
            )
        if first.cut_short and allowed < cap:  # not to be cached: the context can be made longer
            raise NoAnswerError(f"too long: the server has room for a reply of {allowed:,} tokens")
        return first

    def usd(self, request: Request, completion: Completion) -> float | None:
        return self.prices.cost_of(request, completion) if self.prices else None

    def _may_reason(self, request: Request, cut: Completion) -> bool:
        """Whether to try again, with more tokens, a reply that was cut short."""
        if self._settings.max_tokens or parse_reply(request, cut).failure is None:
            return False
        # Some chat templates open <think> themselves, so reasoning looks like prose until it ends.
        prose = not cut.answer.startswith(("{", "```"))
        return _hides_reasoning(request, cut) or (prose and self._reasons is not False)

    def _send(self, request: Request, cap: int, stop: threading.Event) -> tuple[Completion, int]:
        """A completion, and the cap on its tokens, which the server may have made smaller."""
        started = failed_at = time.monotonic()
        failures, on_trial = 0, set[str]()
        while not stop.is_set():
            body = self._body(request, cap, without := self._refused | on_trial)
            try:
                try:
                    completion = self._attempt(request, body, cap, stop)
                except _RejectedError as error:
                    cap = self._adapt(error.rejection, request, body, without, cap, on_trial)
                    continue
            except _TransientError as error:
                # While others get through, a request that is rate limited only awaits its turn.
                limited = str(error).startswith("rate limited")
                failures += not (limited and self._last_success > failed_at)
                failed_at = time.monotonic()
                self._give_up_or_wait(error, failures, started, stop)
                continue
            self._refused |= on_trial
            self._takes_schemas |= "response_format" in body
            return completion, cap
        raise NoAnswerError("stopped")

    def _body(self, request: Request, cap: int, without: set[str]) -> dict[str, Any]:
        messages = (request.without_system_turn() if "system" in without else request).as_json()
        # Ollama would ignore the newer name, and so have no cap.
        cap_field = "max_completion_tokens" if "max_tokens" in without else "max_tokens"
        optional = {"temperature": 0, **response_format(request), **NOT_STORED, **NO_PROMPT_CACHE}
        accepted = {name: value for name, value in optional.items() if name not in without}
        return {"model": self.model, "messages": messages, cap_field: cap, **accepted}

    def _adapt(
        self,
        rejection: Rejection,
        request: Request,
        body: dict[str, Any],
        without: set[str],
        cap: int,
        on_trial: set[str],
    ) -> int:
        """Change what the server objects to and return the next cap, or raise."""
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
            smaller = max(cap // 2, request.max_tokens) if room is None else room
            if not _FEWEST_REPLY_TOKENS <= smaller < cap:
                raise NoAnswerError(f"too long: {said}") from None
            return smaller
        elif "max_tokens" in body and "max_tokens" in rejection.message:
            self._refused.add("max_tokens")
            self._reasons = True  # as do the models that need the newer name
            return self._settings.max_tokens or request.max_tokens + REASONING_TOKENS
        elif "response_format" in body and not self._takes_schemas:
            on_trial.add("response_format")  # some servers do not say what they object to
        else:
            raise NoAnswerError(f"rejected: {said}") from None
        return cap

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

    def _attempt(
        self, request: Request, body: dict[str, Any], cap: int, stop: threading.Event
    ) -> Completion:
        """Send a request once, within the budget."""
        estimate = cost.estimate_tokens(request)
        reserved = self.budget.reserve(estimate, cap)
        spent, overrun = 0.0, None
        try:
            if stop.is_set():
                raise NoAnswerError("stopped")
            spent = reserved  # a request whose answer is lost may be billed all the same
            completion = self._post(body)
            spent = self.budget.prices.cost_of(request, completion)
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


def _hides_reasoning(request: Request, cut: Completion) -> bool:
    """Whether reasoning used up the cap: it is marked, or under a byte of answer came per token."""
    return "</think>" in cut.text or len(cut.answer.encode()) < request.max_tokens
