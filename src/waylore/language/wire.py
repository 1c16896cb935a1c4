"""The chat completions format, as servers and Batch files really write it."""

from typing import Any

from waylore.language.messages import Completion, NoAnswerError

THINKING_TOKENS = 8000
"""Room for unseen reasoning, which counts against the cap on a reply."""


def completion_of(body: Any, latency_s: float = 0.0) -> Completion:
    """The first choice of a response body. Token counts are 0 where the server gave none."""
    try:
        choice, usage = body["choices"][0], body.get("usage") or {}
        content = choice["message"].get("content") or ""
        if isinstance(content, list):
            content = "".join(part["text"] for part in content if part["type"] == "text")
        ending = choice.get("finish_reason")
        refusal = choice["message"].get("refusal") or (ending == "content_filter" and "filtered")
        prompt_tokens = int(usage.get("prompt_tokens") or 0)
        details = usage.get("prompt_tokens_details") or {}
        # Gemini bills its reasoning, but counts it only in the total.
        rest = int(usage.get("total_tokens") or 0) - prompt_tokens
        return Completion(
            _encodable(content),
            prompt_tokens,
            max(int(usage.get("completion_tokens") or 0), rest),
            latency_s,
            cut_short=ending == "length",
            refusal=complaint_of(refusal) or None,
            stored_tokens=int(details.get("cache_write_tokens") or 0),
        )
    except (LookupError, TypeError, AttributeError, ValueError, OverflowError):
        raise NoAnswerError("server error: its response is not a chat completion") from None


def _encodable(text: str) -> str:
    """A reply that ends inside an emoji holds half a surrogate pair, which UTF-8 cannot."""
    return text.encode(errors="replace").decode()


def complaint_of(body: Any) -> str:
    """An error body in one line: OpenAI's object, Gemini's array, FastAPI's detail, or text."""
    if isinstance(body, list) and body:
        return complaint_of(body[0])
    if isinstance(body, dict):
        if inner := body.get("error") or body.get("detail"):
            return complaint_of(inner)
        said = (body.get(key) for key in ("message", "msg", "loc", "param", "code", "type"))
        body = " ".join(dict.fromkeys(str(part) for part in said if part))
    return " ".join("".join(c if c.isprintable() else " " for c in str(body or "")).split())
