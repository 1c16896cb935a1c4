"""One OpenAI-compatible server: its dialect, its faults, and the key that it may be shown."""

import json
import os
import random
import re
import threading
import time
from contextlib import closing
from dataclasses import replace
from typing import Any, NamedTuple

import httpx2
import openai

from waylore._io.limits import MB, NESTING, REPLY, check_json_nesting
from waylore.errors import InputError
from waylore.language.cost import Budget, likely_tokens, prices_of
from waylore.language.messages import Completion, NoAnswerError, Request
from waylore.language.settings import (
    ChatError,
    ChatSettings,
    is_loopback,
    is_openai,
    key_variable,
)
from waylore.language.wire import THINKING_TOKENS, complaint_of, completion_of

ATTEMPTS = 6
FIRST_PAUSE_S = 0.5
_LONGEST_PAUSE_S = 120.0

_PLAIN_HEADERS = {"host", "accept", "accept-encoding", "content-type", "content-length"}
_NO_CREDIT = re.compile(r"insufficient_quota|credit balance|billing_hard_limit", re.I)
_BAD_KEY = re.compile(r"api.key.*(not valid|invalid)|(invalid|incorrect|valid).api.key", re.I)
_NO_MODEL = re.compile(r"model_not_found|(invalid|unknown|not a valid) model|is pinned to", re.I)
_NO_VISION = re.compile(
    r"mmproj|projector|not a multimodal|image.{0,40}(not|only) supported"
    r"|not support.{0,20}(image|vision|multimodal)|missing data required for image",
    re.I,
)
_NO_SYSTEM_ROLE = re.compile(r"system.{0,20}role|role.{0,60}system|developer instruction", re.I)
_TOO_LONG = re.compile(r"context|at most \d+ image|too many (images|tokens)|too (long|large)", re.I)


class _Dialect(NamedTuple):
    """What the server's own answers have shown that it wants."""

    cap_field: str = "max_tokens"  # Ollama would ignore the newer name, and so have no cap
    temperature: bool = True
    system_role: bool = True
    thinks: bool = False


class _PassingError(NoAnswerError):
    """A fault worth another attempt, perhaps after a pause that the server asked for."""

    def __init__(self, reason: str, pause_s: float | None = None) -> None:
        super().__init__(reason)
        self.pause_s = pause_s


class _BoundedClient(openai.DefaultHttpxClient):
    """Reads no more of a response, or of an error, than the limits allow."""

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


class Endpoint:
    """Safe to call from many threads."""

    def __init__(self, settings: ChatSettings, model: str, url: str) -> None:
        self.model, self.url, self._settings = model, url, settings
        self.prices = prices_of(settings, model, url)
        if settings.max_cost_usd is not None and self.prices is None:
            raise ChatError(
                f"--max-cost needs the price of {model} at {url}, which is not known: give "
                "--input-price and --output-price, in dollars for a million tokens."
            )
        self.budget = Budget(settings.max_cost_usd, self.prices)
        self._dialect, self._heard_at = _Dialect(), 0.0
        self._key = os.environ.get(key_variable(url), "").strip()
        if not re.fullmatch(r"[!-~]*", self._key):
            raise ChatError(f"{key_variable(url)} holds a space or an odd character; set it again.")
        # The SDK would retry a spent quota and a missing projector, so retries are made here.
        self._client = openai.OpenAI(
            api_key="unset",
            base_url=url,
            max_retries=0,
            timeout=httpx2.Timeout(settings.timeout_s, connect=min(settings.timeout_s, 10)),
            http_client=_BoundedClient(
                follow_redirects=False,  # trips go to the server that was named, or nowhere
                trust_env=not is_loopback(url),  # nor through a proxy, if it is on this machine
                event_hooks={"request": [self._sign]},
            ),
        )

    def require_key(self) -> None:
        if is_openai(self.url) and not self._key:
            raise ChatError("Set OPENAI_API_KEY, or use --export-requests, which needs no key.")

    def complete(self, request: Request, stop: threading.Event) -> Completion:
        """The model's next turn; NoAnswerError fails this request, and ChatError the run."""
        began, faults, wasted = time.monotonic(), 0, Completion("")
        while not stop.is_set():
            dialect = self._dialect
            try:
                completion = self._attempt(request, dialect, stop)
            except _PassingError as fault:
                faults += 1
                if faults < ATTEMPTS:
                    backoff_s = FIRST_PAUSE_S * 2 ** (faults - 1) * random.uniform(0.75, 1)
                    stop.wait(backoff_s if fault.pause_s is None else fault.pause_s)
                    continue
                if self._heard_at < began and str(fault).startswith("no connection"):
                    raise ChatError(f"{self.url} cannot be reached ({fault}).") from None
                raise
            if completion is None:
                continue
            # Cut off with less than a byte to show for each token: the rest went on reasoning.
            starved = completion.cut_short and len(completion.answer.encode()) < request.max_tokens
            if starved and not dialect.thinks and not self._settings.max_tokens:
                self._dialect, wasted = self._dialect._replace(thinks=True), completion
                continue
            return replace(
                completion,
                lost_prompt_tokens=wasted.prompt_tokens,
                completion_tokens=completion.completion_tokens + wasted.completion_tokens,
                latency_s=completion.latency_s + wasted.latency_s,
            )
        raise NoAnswerError("stopped")

    def usd(self, request: Request, completion: Completion) -> float | None:
        return self.prices.charge(request, completion) if self.prices else None

    def _attempt(
        self, request: Request, dialect: _Dialect, stop: threading.Event
    ) -> Completion | None:
        """None if the server wants another dialect."""
        cap = self._settings.max_tokens or request.max_tokens + THINKING_TOKENS * dialect.thinks
        messages = (request if dialect.system_role else request.without_system_turn()).as_json()
        body = {"model": self.model, "messages": messages, dialect.cap_field: cap}
        if dialect.temperature:
            body["temperature"] = 0
        estimate = likely_tokens(request)
        held = self.budget.hold(estimate, cap)
        spent, excess = 0.0, None
        try:
            if stop.is_set():
                return None
            spent = held  # a request whose answer is lost may be billed all the same
            completion = self._post(body)
            spent, excess = self.usd(request, completion) or 0, completion.prompt_tokens / estimate
            return completion
        except openai.APIStatusError as error:
            spent, self._heard_at = 0.0, time.monotonic()
            self._adapt_or_raise(error, dialect)
            return None
        except openai.APIConnectionError as error:
            if isinstance(error.__cause__, NoAnswerError):
                raise error.__cause__ from None
            if isinstance(error.__cause__, httpx2.ConnectError | httpx2.ConnectTimeout):
                spent = 0.0
            elif isinstance(error, openai.APITimeoutError):
                raise _PassingError(f"timed out: after {self._settings.timeout_s:g} s") from None
            raise _PassingError(f"no connection: {self._safe(str(error.__cause__))}") from None
        finally:
            self.budget.settle(held, spent, excess)

    def _post(self, body: dict[str, Any]) -> Completion:
        began = time.monotonic()
        response = self._client.post("/chat/completions", body=body, cast_to=httpx2.Response)
        self._heard_at = time.monotonic()
        try:
            completion = completion_of(json.loads(response.content), self._heard_at - began)
        except (ValueError, NoAnswerError):
            raise _PassingError("server error: its response is not a chat completion") from None
        refusal = completion.refusal and self._safe(completion.refusal)
        return replace(completion, text=self._without_key(completion.text), refusal=refusal)

    def _adapt_or_raise(self, error: openai.APIStatusError, dialect: _Dialect) -> None:
        status, said = error.status_code, self._safe(complaint_of(error.body))
        if advice := self._final_advice(status, said):
            raise ChatError(f"{self.url} answered {status} ({said}). {advice}") from None
        if status in (408, 409, 429) or status >= 500:
            kind = "rate limited" if status == 429 else "server error"
            raise _PassingError(f"{kind}: {status} {said}", _pause_s(error.response)) from None
        if dialect.temperature and "temperature" in said:
            self._dialect = self._dialect._replace(temperature=False)
        elif dialect.system_role and _NO_SYSTEM_ROLE.search(said):
            self._dialect = self._dialect._replace(system_role=False)
        elif _TOO_LONG.search(said) or status == 413:
            raise NoAnswerError(f"too long: {said}") from None
        elif dialect.cap_field == "max_tokens" and "max_tokens" in said:
            self._dialect = self._dialect._replace(cap_field="max_completion_tokens", thinks=True)
        else:
            raise NoAnswerError(f"rejected: {status} {said}") from None

    def _final_advice(self, status: int, said: str) -> str | None:
        if status == 402 or _NO_CREDIT.search(said):
            return "The account has no credit left. The replies so far are kept."
        if status in (401, 403) or _BAD_KEY.search(said):
            state = "Check it" if self._key else "It is not set"
            return f"The key for this server is read from {key_variable(self.url)}. {state}."
        if _NO_VISION.search(said):
            return f"{self.model} cannot see pictures there: name a vision model with --llm."
        if status in (404, 405) or 300 <= status < 400 or _NO_MODEL.search(said):
            return f"Check --llm ({self.model}) and --base-url, which usually ends in /v1."
        return None

    def _sign(self, request: httpx2.Request) -> None:
        """The SDK adds an OpenAI account's details from the environment, whatever the server."""
        if not is_openai(self.url):
            for name in set(request.headers) - _PLAIN_HEADERS - {"user-agent"}:
                del request.headers[name]
        if self._key:
            request.headers["Authorization"] = f"Bearer {self._key}"

    def _without_key(self, text: str) -> str:
        # A short key is a placeholder, such as "none", and would match ordinary words.
        return text.replace(self._key, "[key]") if len(self._key) >= 8 else text

    def _safe(self, complaint: str) -> str:
        """Servers quote a wrong key, whole or with its middle starred out."""
        return re.sub(r"\S*\*{3,}\S*", "[key]", self._without_key(complaint)[:400])


def _pause_s(response: httpx2.Response) -> float | None:
    for header, unit_s in (("retry-after-ms", 0.001), ("retry-after", 1)):
        if re.fullmatch(r"\d+(\.\d+)?", asked := response.headers.get(header, "")):
            return min(float(asked) * unit_s, _LONGEST_PAUSE_S)
    return None
