"""Parsing a server's response, validating the model's answer, and repairing an invalid one."""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

from waylore.language.messages import Completion, NoAnswerError, Reply, Request

if TYPE_CHECKING:
    from pydantic import BaseModel

REASONING_TOKENS = 8000
"""The allowance for hidden reasoning tokens, which count against the cap on a reply."""

_NO_JSON = "it holds no JSON object"
_TRAILING_COMMA = re.compile(r",(?=[ \r]*\n\s*[}\]])")
"""Models often write a comma after an object's last field."""
_DECORATION = " \t\r\n\"'`*.:()[]“”"


class ReplyError(NoAnswerError):
    """An error inside a 200, as OpenRouter sends once a model has begun to answer."""

    def __init__(self, body: Any) -> None:
        super().__init__(f"server error: {error_message(body)[:400]}")
        code = body.get("code") if isinstance(body, dict) else None
        self.body, self.status = body, code if isinstance(code, int) and code >= 400 else 502


def parse_completion(body: Any, latency_s: float = 0.0) -> Completion:
    """The first choice of a response body. Token counts are 0 where the server gave none."""
    try:
        if error := body.get("error") or body["choices"][0].get("error"):
            raise ReplyError(error)
        choice, usage = body["choices"][0], body.get("usage") or {}
        finish = choice.get("finish_reason") or ""
        if finish in ("error", "abort"):
            raise ReplyError(f"the reply broke off with finish_reason {finish}")
        # Gemini adds its cause to the finish reason, and sends no message.
        filtered = finish.startswith("content_filter") and finish
        message = choice.get("message") or {} if finish else choice["message"]
        content = message.get("content") or ""
        if isinstance(content, list):
            content = "".join(part["text"] for part in content if part["type"] == "text")
        prompt_tokens = int(usage.get("prompt_tokens") or 0)
        details = usage.get("prompt_tokens_details") or {}
        # Gemini bills its reasoning, but counts it only in the total.
        rest = int(usage.get("total_tokens") or 0) - prompt_tokens
        return Completion(
            # Not a decoding fallback: a reply cut inside an emoji is valid JSON with a lone
            # surrogate, which the cache's reader and UTF-8 outputs refuse. It becomes "?".
            content.encode(errors="replace").decode(),
            prompt_tokens,
            max(int(usage.get("completion_tokens") or 0), rest),
            latency_s,
            cut_short=finish == "length",
            refusal=error_message(message.get("refusal") or filtered) or None,
            stored_tokens=int(details.get("cache_write_tokens") or 0),
        )
    except (LookupError, TypeError, AttributeError, ValueError, OverflowError):
        raise NoAnswerError("server error: its response is not a chat completion") from None


def error_message(body: Any) -> str:
    """An error body in one line: OpenAI's object, Gemini's array, FastAPI's detail, or text."""
    if isinstance(body, list) and body:
        return error_message(body[0])
    if isinstance(body, dict):
        if inner := body.get("error") or body.get("detail"):
            return error_message(inner)
        fields = [body.get(key) for key in ("message", "msg", "loc", "param", "code", "type")]
        if isinstance(metadata := body.get("metadata"), dict):  # OpenRouter's holds the cause
            fields += [metadata.get("raw"), metadata.get("reasons")]
        fields = [part for part in fields if not isinstance(part, int)]  # the status, repeated
        body = " ".join(dict.fromkeys(str(part) for part in fields if part))
    return " ".join("".join(c if c.isprintable() else " " for c in str(body or "")).split())


class ChatTurn(NamedTuple):
    """A completion with its cost, and whether it came from the cache."""

    completion: Completion
    cost_usd: float | None
    cached: bool


def ask_with_repair(request: Request, ask: Callable[[Request], ChatTurn]) -> Reply:
    """Ask, and after an invalid reply ask once more with the error. A refusal is final."""
    turns, reply, finished = [], Reply(request.id), True
    try:
        turns.append(ask(request))
        reply = parse_reply(request, first := turns[0].completion)
        if reply.failure and not first.refusal:
            turns.append(ask(_repair_request(request, first, reply.failure)))
            reply = parse_reply(request, turns[1].completion)
    except NoAnswerError as error:
        reply, finished = replace(reply, failure=str(error)), False
    completions = [turn.completion for turn in turns]
    costs = [turn.cost_usd for turn in turns if turn.cost_usd is not None]
    return replace(
        reply,
        prompt_tokens=sum(each.prompt_tokens + each.lost_prompt_tokens for each in completions),
        completion_tokens=sum(each.completion_tokens for each in completions),
        latency_s=sum(each.latency_s for each in completions),
        cost_usd=sum(costs) if costs else None,
        cached=finished and all(turn.cached for turn in turns),
        repaired=len(turns) == 2 and not reply.failure,
    )


def parse_reply(request: Request, completion: Completion) -> Reply:
    """Validate a completion against the request's schema or options."""
    value, failure = None, None
    try:
        value = _parse_value(request, completion)
    except ValueError as error:
        failure = str(error)
    return Reply(
        request.id,
        value,
        failure,
        completion.text,
        tuple(completion.probabilities),
        completion.prompt_tokens,
        completion.completion_tokens,
        completion.latency_s,
    )


def _repair_request(request: Request, completion: Completion, failure: str) -> Request:
    """The follow-up request that tells the model why its reply was invalid."""
    instruction = "Reply again, briefly."
    if request.schema and (_NO_JSON in failure or completion.cut_short):
        # Only the required keys, in words, because a small model copies a schema or template.
        keys = request.schema.model_json_schema().get("required", [])
        listed = " and ".join(json.dumps(key, ensure_ascii=False) for key in keys)
        instruction = f"Convert your answer to JSON, with the keys {listed}."
    elif request.schema:
        instruction = "Reply again with one corrected JSON object, and nothing else."
    # This prompt is in the cache key of paid replies, so it keeps the spelling of version 0.1.0.
    failure = failure.replace("`max_tokens=`", "--max-tokens")
    again = request.followed_by(
        completion.answer or "(nothing)", f"That cannot be used ({failure}). {instruction}"
    )
    return replace(again, max_tokens=request.max_tokens * (2 if completion.cut_short else 1))


def _parse_value(request: Request, completion: Completion) -> Any:
    if completion.refusal:
        raise ValueError(f"refused: {completion.refusal}")
    text = completion.answer
    if not text:
        cause = ": it used up its tokens; raise `max_tokens=`" if completion.cut_short else ""
        raise ValueError(f"empty reply{cause}")
    try:
        if request.schema:
            return _parse_json(request.schema, text)
        return _parse_option(request.options, text) if request.options else text
    except ValueError as error:
        if completion.cut_short:
            raise ValueError("reply cut short: it used up its tokens") from error
        raise


def _parse_json(schema: "type[BaseModel]", text: str) -> "BaseModel":
    from pydantic import ValidationError

    found, problem = [], _NO_JSON
    for candidate in _json_objects(_TRAILING_COMMA.sub("", text)):
        try:
            instance = schema.model_validate_json(candidate)
            json.dumps(instance.model_dump(exclude_unset=True), allow_nan=False, default=str)
            found.append(instance)
        except ValidationError as error:
            problem = "; ".join(
                f"{'.'.join(map(str, issue['loc']))}: {issue['msg']}".removeprefix(": ")
                for issue in error.errors()[:5]
            )
        except ValueError:  # pydantic takes NaN and Infinity for floats, even in quotes
            problem = "a number is not finite"
    if not found:
        raise ValueError(f"invalid reply: {problem}")
    if any(other != found[0] for other in found):
        raise ValueError("invalid reply: it holds several different answers")
    return found[0]


def _json_objects(text: str) -> Iterator[str]:
    """The outermost JSON objects among prose and code fences."""
    decoder, end = json.JSONDecoder(strict=False), 0  # allows line breaks inside strings
    for opening in re.finditer(r'\{\s*"', text):
        if opening.start() < end:
            continue
        try:
            value, end = decoder.raw_decode(text, opening.start())
            yield json.dumps(value)
        except json.JSONDecodeError as error:
            end = error.pos  # an object inside a broken one is not the answer
        except (RecursionError, ValueError):  # too deeply nested, or too many digits
            return


def _parse_option(options: Sequence[str], text: str) -> str:
    """The reply must be the option alone: "not a local road" mentions one without choosing it."""
    if text in options:
        return text
    bare = re.sub(r"^\W*(the )?answer( is)?\W*?:?", "", text, flags=re.I)
    forms = {form.strip(_DECORATION).casefold() for form in (text, bare)}
    named = {option for option in options if option.strip(_DECORATION).casefold() in forms}
    if len(named) != 1:
        raise ValueError("invalid reply: it is not exactly one of the options")
    return named.pop()
