"""From a model's words to a checked value, or to the reason why there is none."""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

from waylore.language.messages import Completion, NoAnswerError, Reply, Request

if TYPE_CHECKING:
    from pydantic import BaseModel

_NO_JSON = "it holds no JSON object"
_LAST_COMMA = re.compile(r",(?=[ \r]*\n\s*[}\]])")
"""Models end an object's last line as they end the others."""
_DECORATION = " \t\r\n\"'`*.:()[]“”"


class Turn(NamedTuple):
    """A completion, and how it was come by."""

    completion: Completion
    cost_usd: float | None
    cached: bool


def answered(request: Request, ask: Callable[[Request], Turn]) -> Reply:
    """Ask, and if the reply cannot be used, ask once more. A refusal is not argued with."""
    turns, reply = [], Reply(request.id)
    try:
        turns.append(ask(request))
        reply = checked(request, first := turns[0].completion)
        if reply.failure and not first.refusal:
            turns.append(ask(_repair(request, first, reply.failure)))
            reply = checked(request, turns[1].completion)
    except NoAnswerError as error:
        reply = replace(reply, failure=str(error))
    costs = [turn.cost_usd for turn in turns if turn.cost_usd is not None]
    return replace(
        reply,
        prompt_tokens=sum(
            t.completion.prompt_tokens + t.completion.lost_prompt_tokens for t in turns
        ),
        completion_tokens=sum(turn.completion.completion_tokens for turn in turns),
        latency_s=sum(turn.completion.latency_s for turn in turns),
        cost_usd=sum(costs) if costs else None,
        cached=bool(turns) and all(turn.cached for turn in turns),
        repaired=len(turns) == 2 and not reply.failure,
    )


def checked(request: Request, completion: Completion) -> Reply:
    """The reply that a completion amounts to."""
    value, failure = None, None
    try:
        value = _value(request, completion)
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


def _repair(request: Request, completion: Completion, failure: str) -> Request:
    """The request that shows a model its mistake."""
    demand = "Reply again, briefly."
    if request.schema and (_NO_JSON in failure or completion.cut_short):
        # The least that will do, in words: shown a schema or a template, a small model copies it.
        keys = request.schema.model_json_schema().get("required", [])
        listed = " and ".join(json.dumps(key, ensure_ascii=False) for key in keys)
        demand = f"Convert your answer to JSON, with the keys {listed}."
    elif request.schema:
        demand = "Reply again with one corrected JSON object, and nothing else."
    again = request.followed_by(
        completion.answer or "(nothing)", f"That cannot be used ({failure}). {demand}"
    )
    return replace(again, max_tokens=request.max_tokens * (2 if completion.cut_short else 1))


def _value(request: Request, completion: Completion) -> Any:
    if completion.refusal:
        raise ValueError(f"refused: {completion.refusal}")
    text = completion.answer
    if not text:
        cause = ": it used up its tokens; raise --max-tokens" if completion.cut_short else ""
        raise ValueError(f"empty reply{cause}")
    try:
        if request.schema:
            return _instance(request.schema, text)
        return _option(request.options, text) if request.options else text
    except ValueError as error:
        if completion.cut_short:
            raise ValueError("reply cut short: it used up its tokens") from error
        raise


def _instance(schema: "type[BaseModel]", text: str) -> "BaseModel":
    from pydantic import ValidationError

    found, problem = [], _NO_JSON
    for candidate in _objects(_LAST_COMMA.sub("", text)):
        try:
            instance = schema.model_validate_json(candidate)
            json.dumps(instance.model_dump(exclude_unset=True), allow_nan=False, default=str)
            found.append(instance)
        except ValidationError as error:
            problem = "; ".join(
                f"{'.'.join(map(str, fault['loc']))}: {fault['msg']}".removeprefix(": ")
                for fault in error.errors()[:5]
            )
        except ValueError:  # pydantic takes NaN and Infinity for floats, even in quotes
            problem = "a number is not finite"
    if not found:
        raise ValueError(f"invalid reply: {problem}")
    if any(other != found[0] for other in found):
        raise ValueError("invalid reply: it holds several different answers")
    return found[0]


def _objects(text: str) -> Iterator[str]:
    """The outermost JSON objects among prose and code fences."""
    decoder, end = json.JSONDecoder(strict=False), 0  # models break lines inside strings
    for opening in re.finditer(r'\{\s*"', text):
        if opening.start() < end:
            continue
        try:
            value, end = decoder.raw_decode(text, opening.start())
            yield json.dumps(value)
        except json.JSONDecodeError as error:
            end = error.pos  # an object inside a broken one is not the answer
        except (RecursionError, ValueError):  # endless brackets, or endless digits
            return


def _option(options: Sequence[str], text: str) -> str:
    """Only the option itself will do: in "not a local road" an option is named, not chosen."""
    if text in options:
        return text
    said = {_plain(text), _plain(re.sub(r"^\W*(the )?answer( is)?\W*?:?", "", text, flags=re.I))}
    named = {option for option in options if _plain(option) in said}
    if len(named) != 1:
        raise ValueError("invalid reply: it is not exactly one of the options")
    return named.pop()


def _plain(text: str) -> str:
    return text.strip(_DECORATION).casefold()
