"""What a server's error means. Providers share few codes, so most are known by their wording."""

import re
from collections.abc import Mapping
from typing import NamedTuple, Self

from waylore.language.parsing import error_message

_MAX_WAIT_S = 120.0

_NO_CREDIT = re.compile(
    r"insufficient_quota|credit.balance|billing_(hard_limit|not_active)|(spend|usage).limit"
    r"|key limit exceeded",
    re.I,
)
_BAD_KEY = re.compile(r"api.key.*(not valid|invalid)|(invalid|incorrect|valid).api.key", re.I)
_FLAGGED = re.compile(r"flagged|moderation|guardrail|request blocked|content_(filter|policy)", re.I)
_NO_MODEL = re.compile(r"model_not_found|(invalid|unknown|not a valid) model|is pinned to", re.I)
_NO_VISION = re.compile(
    r"mmproj|projector|not a multimodal|image.{0,40}(not|only) supported|that support image"
    r"|not support.{0,20}(image|vision|multimodal)|missing data required for image",
    re.I,
)
_TOO_LONG = re.compile(r"context|at most \d+ image|too many (images|tokens)|too (long|large)", re.I)
_FIELDS = {
    "response_format": re.compile(r"response.?format|schema|grammar|structured.output", re.I),
    "prompt_cache_options": re.compile(r"prompt_cache_options"),
    "store": re.compile(r"\bstore\b"),
    "temperature": re.compile(r"temperature"),
    "system": re.compile(r"system.{0,20}role|role.{0,60}system|developer instruction", re.I),
}
# vLLM has worded this in three ways. The newest may give a lower bound only, which is of no use.
_CONTEXT_TOKENS = re.compile(r"maximum context length is (\d{1,9})")
_PROMPT_TOKENS = re.compile(
    r"(?:\(|request has |prompt contains )(\d{1,9}) (?:in the messages|input tokens)"
)
# Gemini puts these among the error's details.
_RETRY_DELAY = re.compile(r'"retryDelay":\s*"(\d+(?:\.\d+)?)s"')
_DAILY_QUOTA = re.compile(r'"quotaId":\s*"[^"]*PerDay')


class Rejection(NamedTuple):
    """An error from a server, whether by HTTP status or inside a 200."""

    status: int
    message: str
    wait_s: float | None = None
    """How long the server asks the client to wait."""
    daily_quota: bool = False

    @classmethod
    def of(cls, status: int, body: object, headers: Mapping[str, str], text: str) -> Self:
        """From a response's parsed body, its headers and its whole text."""
        daily_quota = bool(_DAILY_QUOTA.search(text))
        return cls(status, error_message(body), _wait_s(headers, text), daily_quota)

    @property
    def flags_input(self) -> bool:
        """A content filter refused this one input."""
        return self.status in (400, 403) and bool(_FLAGGED.search(self.message))

    @property
    def rate_limited(self) -> bool:
        # OpenRouter's 402 with a wait is a limit on the requests in flight.
        return self.status == 429 or (self.status == 402 and self.wait_s is not None)

    @property
    def transient(self) -> bool:
        return self.rate_limited or self.status in (408, 409) or self.status >= 500

    @property
    def too_long(self) -> bool:
        return self.status == 413 or bool(_TOO_LONG.search(self.message))

    @property
    def room_tokens(self) -> int | None:
        """What the context leaves for a reply, if the message says."""
        context, prompt = _CONTEXT_TOKENS.search(self.message), _PROMPT_TOKENS.search(self.message)
        return int(context[1]) - int(prompt[1]) if context and prompt else None

    @property
    def named_fields(self) -> list[str]:
        """The optional parts of a request that the message objects to."""
        if _CONTEXT_TOKENS.search(self.message):  # it may count the schema among the tokens
            return []
        named = [name for name, words in _FIELDS.items() if words.search(self.message)]
        if self.transient:  # Ollama answers 500 to a schema that it cannot compile
            return [name for name in named if name == "response_format" and self.status == 500]
        return named

    def fatal_advice(self, model: str, key_advice: str) -> str | None:
        """What to do, if no later request can succeed either."""
        status, message = self.status, self.message
        if self.daily_quota:
            return "The quota for today is used up. The replies so far are cached."
        if (status == 402 and not self.rate_limited) or _NO_CREDIT.search(message):
            return (
                "The account has no credit left, or has reached its spending limit. The replies "
                "so far are cached."
            )
        if status in (401, 403) or _BAD_KEY.search(message):
            return key_advice
        if _NO_VISION.search(message):
            return (
                f"{model} cannot see pictures there: name a vision model with `llm=`, or send "
                "text alone with `max_pictures=0`."
            )
        if status in (404, 405) or 300 <= status < 400 or _NO_MODEL.search(message):
            return f"Check `llm=` ({model}) and `base_url=`, which usually ends in /v1."
        return None


def _wait_s(headers: Mapping[str, str], text: str) -> float | None:
    for header, unit_s in (("retry-after-ms", 0.001), ("retry-after", 1)):
        if re.fullmatch(r"\d+(\.\d+)?", asked := headers.get(header, "")):
            return min(float(asked) * unit_s, _MAX_WAIT_S)
    delay = _RETRY_DELAY.search(text)
    return min(float(delay[1]), _MAX_WAIT_S) if delay else None
