"""The client of an OpenAI-compatible server: retries, quirks, keys and context overflow."""

import io
import json
import math
import os
import random
import re
import threading
import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from typing import Any, NamedTuple

import httpx2
import openai
from PIL import Image

from waylore._core.display import log
from waylore._io.limits import MB, NESTING, REPLY, check_json_nesting
from waylore.errors import InputError
from waylore.language import cost
from waylore.language.messages import Completion, Message, NoAnswerError, Picture, Request
from waylore.language.parsing import REASONING_TOKENS, error_message, parse_completion
from waylore.language.settings import ChatError, ChatSettings, is_loopback, is_openai, key_variable

ATTEMPTS = 6
FIRST_BACKOFF_S = 0.5
_MAX_RETRY_AFTER_S = 120.0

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

PROBE = "Say OK."
_MIN_CONTEXT_TOKENS = 1024


class _Quirks(NamedTuple):
    """The request fields that this server accepts, as learned from its responses."""

    cap_field: str = "max_tokens"  # Ollama would ignore the newer name, and so have no cap
    temperature: bool = True
    system_role: bool = True
    reasons: bool = False


class _TransientError(NoAnswerError):
    """A failure worth retrying, after the server's Retry-After if it gave one."""

    def __init__(self, reason: str, retry_after_s: float | None = None) -> None:
        super().__init__(reason)
        self.retry_after_s = retry_after_s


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
        self.model, self.url, self._settings = model, url, settings
        self.prices = cost.find_prices(settings, model, url)
        if settings.max_cost_usd is not None and self.prices is None:
            raise ChatError(
                f"`max_cost=` needs the price of {model} at {url}, which is not known. Pass "
                "`input_price=` and `output_price=`, in dollars per million tokens."
            )
        self.budget = cost.CostBudget(settings.max_cost_usd, self.prices)
        self._quirks, self._last_response = _Quirks(), 0.0
        self._key = os.environ.get(key_variable(url), "").strip()
        if not re.fullmatch(r"[!-~]*", self._key):
            raise ChatError(f"{key_variable(url)} must be printable ASCII, with no spaces.")
        # The SDK would also retry fatal errors (no credit, no vision), so `complete` retries.
        self._client = openai.OpenAI(
            api_key="unset",
            base_url=url,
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

    def complete(self, request: Request, stop: threading.Event) -> Completion:
        """Send a request, with retries. NoAnswerError fails this request, and ChatError the run."""
        started, failures, wasted = time.monotonic(), 0, Completion("")
        while not stop.is_set():
            quirks = self._quirks
            try:
                completion = self._attempt(request, quirks, stop)
            except _TransientError as error:
                failures += 1
                if failures < ATTEMPTS:
                    backoff_s = FIRST_BACKOFF_S * 2 ** (failures - 1) * random.uniform(0.75, 1)
                    stop.wait(backoff_s if error.retry_after_s is None else error.retry_after_s)
                    continue
                if self._last_response < started and str(error).startswith("no connection"):
                    raise ChatError(f"{self.url} cannot be reached ({error}).") from None
                raise
            if completion is None:
                continue
            # Under a byte of answer per allowed token means that reasoning used up the cap.
            spent = completion.cut_short and len(completion.answer.encode()) < request.max_tokens
            if spent and not quirks.reasons and not self._settings.max_tokens:
                self._quirks, wasted = self._quirks._replace(reasons=True), completion
                continue
            return replace(
                completion,
                lost_prompt_tokens=wasted.prompt_tokens,
                completion_tokens=completion.completion_tokens + wasted.completion_tokens,
                latency_s=completion.latency_s + wasted.latency_s,
            )
        raise NoAnswerError("stopped")

    def usd(self, request: Request, completion: Completion) -> float | None:
        return self.prices.cost_of(request, completion) if self.prices else None

    def _attempt(
        self, request: Request, quirks: _Quirks, stop: threading.Event
    ) -> Completion | None:
        """Send a request once. None means that the run stopped, or that the quirks changed."""
        cap = self._settings.max_tokens or request.max_tokens + REASONING_TOKENS * quirks.reasons
        messages = (request if quirks.system_role else request.without_system_turn()).as_json()
        body = {"model": self.model, "messages": messages, quirks.cap_field: cap}
        if quirks.temperature:
            body["temperature"] = 0
        estimate = cost.estimate_tokens(request)
        reserved = self.budget.reserve(estimate, cap)
        spent, overrun = 0.0, None
        try:
            if stop.is_set():
                return None
            spent = reserved  # a request whose answer is lost may be billed all the same
            completion = self._post(body)
            spent = self.usd(request, completion) or 0
            overrun = completion.prompt_tokens / estimate
            return completion
        except openai.APIStatusError as error:
            spent, self._last_response = 0.0, time.monotonic()
            self._adapt_or_raise(error, quirks)
            return None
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
        response = self._client.post("/chat/completions", body=body, cast_to=httpx2.Response)
        self._last_response = ended = time.monotonic()
        try:
            completion = parse_completion(json.loads(response.content), ended - started)
        except (ValueError, NoAnswerError):
            raise _TransientError("server error: its response is not a chat completion") from None
        refusal = completion.refusal and self._redacted(completion.refusal)
        return replace(completion, text=self._without_key(completion.text), refusal=refusal)

    def _adapt_or_raise(self, error: openai.APIStatusError, quirks: _Quirks) -> None:
        status, message = error.status_code, self._redacted(error_message(error.body))
        if advice := self._fatal_advice(status, message):
            raise ChatError(f"{self.url} answered {status} ({message}). {advice}") from None
        if status in (408, 409, 429) or status >= 500:
            kind = "rate limited" if status == 429 else "server error"
            wait_s = _retry_after_s(error.response)
            raise _TransientError(f"{kind}: {status} {message}", wait_s) from None
        if quirks.temperature and "temperature" in message:
            self._quirks = self._quirks._replace(temperature=False)
        elif quirks.system_role and _NO_SYSTEM_ROLE.search(message):
            self._quirks = self._quirks._replace(system_role=False)
        elif _TOO_LONG.search(message) or status == 413:
            raise NoAnswerError(f"too long: {message}") from None
        elif quirks.cap_field == "max_tokens" and "max_tokens" in message:
            self._quirks = self._quirks._replace(cap_field="max_completion_tokens", reasons=True)
        else:
            raise NoAnswerError(f"rejected: {status} {message}") from None

    def _fatal_advice(self, status: int, message: str) -> str | None:
        if status == 402 or _NO_CREDIT.search(message):
            return "The account has no credit left. The replies so far are cached."
        if status in (401, 403) or _BAD_KEY.search(message):
            state = "Check it" if self._key else "It is not set"
            return f"The key for this server is read from {key_variable(self.url)}. {state}."
        if _NO_VISION.search(message):
            return f"{self.model} cannot see pictures there: name a vision model with `llm=`."
        if status in (404, 405) or 300 <= status < 400 or _NO_MODEL.search(message):
            return f"Check `llm=` ({self.model}) and `base_url=`, which usually ends in /v1."
        return None

    def _set_headers(self, request: httpx2.Request) -> None:
        """Add the key, and strip the OpenAI account headers that the SDK sends to any server."""
        if not is_openai(self.url):
            for name in set(request.headers) - _PLAIN_HEADERS - {"user-agent"}:
                del request.headers[name]
        if self._key:
            request.headers["Authorization"] = f"Bearer {self._key}"

    def _without_key(self, text: str) -> str:
        # A short key is a placeholder, such as "none", and would match ordinary words.
        return text.replace(self._key, "[key]") if len(self._key) >= 8 else text

    def _redacted(self, message: str) -> str:
        """A server's error message without the key, which it may quote whole or starred out."""
        return re.sub(r"\S*\*{3,}\S*", "[key]", self._without_key(message)[:400])


def _retry_after_s(response: httpx2.Response) -> float | None:
    for header, unit_s in (("retry-after-ms", 0.001), ("retry-after", 1)):
        if re.fullmatch(r"\d+(\.\d+)?", asked := response.headers.get(header, "")):
            return min(float(asked) * unit_s, _MAX_RETRY_AFTER_S)
    return None


class TruncationDetector:
    """Detects silent context overflow, where a server such as Ollama drops part of the prompt.

    It compares the reported prompt tokens with a lower bound. A picture takes from 64 tokens to
    thousands, so when a count looks low, two small probes measure this model's tokens per picture.
    """

    def __init__(self, ask: Callable[[Request, threading.Event], Completion]) -> None:
        self._ask, self._lock = ask, threading.Lock()
        self._picture_tokens: dict[tuple[int, int], int] = {}

    def check(self, request: Request, reported: int, stop: threading.Event) -> str | None:
        """The failure to report, if the server cannot have read the whole request."""
        minimum, pictures = cost.min_tokens(request.text), request.pictures
        if pictures and reported >= max(minimum, _MIN_CONTEXT_TOKENS):
            near_power_of_two = reported >= 0.97 * 2 ** math.ceil(math.log2(reported))
            if near_power_of_two or reported < minimum + sum(map(cost.picture_tokens, pictures)):
                smallest = min((picture.size_px for picture in pictures), key=math.prod)
                minimum += int(0.95 * len(pictures) * self._measure(smallest, stop))
        if not 0 < reported < minimum:
            return None
        advice = " or lower `max_pictures=`" if pictures else ""
        return (
            f"prompt cut: the server read {reported:,} tokens of at least {minimum:,}; raise its "
            f"context (Ollama: OLLAMA_CONTEXT_LENGTH){advice}"
        )

    def _measure(self, size_px: tuple[int, int], stop: threading.Event) -> int:
        with self._lock:
            if size_px not in self._picture_tokens:
                Image.new("RGB", size_px, "white").save(blank := io.BytesIO(), "PNG")
                picture = Picture(blank.getvalue())
                turns = Message("user", [PROBE]), Message("user", [picture, PROBE])
                probes = (Request("probe", [turn], max_tokens=16) for turn in turns)
                try:
                    bare, shown = (self._ask(probe, stop).prompt_tokens for probe in probes)
                except NoAnswerError as error:
                    if stop.is_set():
                        raise
                    log.warning("Whether the server drops pictures cannot be checked (%s).", error)
                    bare = shown = 0
                self._picture_tokens[size_px] = shown - bare
            return self._picture_tokens[size_px]
