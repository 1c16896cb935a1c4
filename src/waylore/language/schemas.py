"""A reply's JSON schema, in the forms that constrained decoding needs."""

import re
from collections.abc import Callable
from typing import Any, TypeAlias

from waylore.language.messages import Request

Schema: TypeAlias = dict[str, Any]

_NOT_STRICT = ("title", "default", "minLength", "maxLength")
"""Keywords that constrain nothing, or that OpenAI's strict mode has refused."""
_LONGEST_REPETITION = 2000
"""llama.cpp refuses a grammar with a higher bound."""


def closed(schema: Schema) -> Schema:
    """Pydantic allows further keys by default, and a small model would invent them without end."""
    return _rewritten(schema, _closed)


def response_format(request: Request, *, bounded: bool = False) -> dict[str, Any]:
    """The field that asks a server for structured output, if the request has a schema.

    `bounded` ends each free text at about half of the reply's tokens. Otherwise a small model
    repeats itself until they run out, and never reaches its answer.
    """
    if request.schema is None:
        return {}
    name = re.sub(r"[^\w-]", "_", request.schema.__name__, flags=re.ASCII)[:64]
    schema = _rewritten(request.schema.model_json_schema(), _strict)
    if bounded and (characters := 2 * request.max_tokens) < _LONGEST_REPETITION:
        limited = {"type": "string", "maxLength": characters}
        schema = _rewritten(schema, lambda node: limited if node == {"type": "string"} else node)
    form = {"name": name, "strict": True, "schema": schema}
    return {"response_format": {"type": "json_schema", "json_schema": form}}


def _closed(node: Schema) -> Schema:
    return {"additionalProperties": False} | node if "properties" in node else node


def _strict(node: Schema) -> Schema:
    """Strict mode requires every key. What it cannot enforce, pydantic checks afterwards."""
    kept = {key: value for key, value in _closed(node).items() if key not in _NOT_STRICT}
    return kept | {"required": [*node["properties"]]} if "properties" in node else kept


def _rewritten(node: Schema, change: Callable[[Schema], Schema]) -> Schema:
    """Apply a change to a schema and to each schema inside it."""
    copy = dict(node)
    for key, value in node.items():
        if key in ("properties", "$defs"):
            copy[key] = {name: _rewritten(inner, change) for name, inner in value.items()}
        elif key in ("anyOf", "oneOf", "allOf", "prefixItems"):
            copy[key] = [_rewritten(inner, change) for inner in value]
        elif key in ("items", "additionalProperties") and isinstance(value, dict):
            copy[key] = _rewritten(value, change)
    return change(copy)
