"""Requests to a chat model, and its replies."""

import base64
import hashlib
import io
import json
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal, Self

if TYPE_CHECKING:
    from pydantic import BaseModel

# Chat templates use special tokens such as <|im_end|>, <image> and [INST].
_TEMPLATE_ESCAPES = str.maketrans("<>[]", "\u2039\u203a()")


def quoted(text: str, limit: int = 80) -> str:
    """Untrusted text, such as a place's name, as one short JSON string that it cannot escape."""
    hidden = ("Cc", "Cf", "Cs")  # control, format and surrogate characters
    seen = (c for c in text if c.isspace() or unicodedata.category(c) not in hidden)
    line = " ".join("".join(seen).translate(_TEMPLATE_ESCAPES).split())
    return json.dumps(line if len(line) <= limit else line[: limit - 1] + "…", ensure_ascii=False)


@dataclass(frozen=True)
class Picture:
    """The bytes of a JPEG or PNG file."""

    data: bytes

    @cached_property
    def size_px(self) -> tuple[int, int]:
        from PIL import Image

        return Image.open(io.BytesIO(self.data)).size

    @property
    def url(self) -> str:
        kind = "png" if self.data.startswith(b"\x89PNG") else "jpeg"
        return f"data:image/{kind};base64,{base64.b64encode(self.data).decode()}"


@dataclass(frozen=True)
class Message:
    """One turn: a text, or texts and pictures in reading order."""

    role: Literal["system", "user", "assistant"]
    content: str | Sequence[str | Picture]

    @property
    def parts(self) -> Sequence[str | Picture]:
        return [self.content] if isinstance(self.content, str) else self.content

    def as_json(self) -> dict[str, Any]:
        """In the format of the chat completions API. Text-only servers require a plain string."""
        texts = [part for part in self.parts if isinstance(part, str)]
        if len(texts) == len(self.parts):
            return {"role": self.role, "content": "\n".join(texts)}
        content = [
            {"type": "text", "text": part}
            if isinstance(part, str)
            else {"type": "image_url", "image_url": {"url": part.url}}
            for part in self.parts
        ]
        return {"role": self.role, "content": content}


@dataclass(frozen=True)
class Request:
    """A conversation to continue, with JSON of a schema, one of some options, or free text."""

    id: str
    """The caller's name for it. The model does not see it, and it is not in the cache key."""
    messages: Sequence[Message]
    schema: "type[BaseModel] | None" = None
    """Validates the reply. The messages must describe the format themselves."""
    options: Sequence[str] = ()
    max_tokens: int = 600
    """The cap on the visible reply. A reasoning model gets more for its reasoning tokens."""

    @property
    def text(self) -> str:
        return "\n".join(p for m in self.messages for p in m.parts if isinstance(p, str))

    @property
    def pictures(self) -> list[Picture]:
        return [p for m in self.messages for p in m.parts if isinstance(p, Picture)]

    @cached_property
    def digest(self) -> str:
        """A hash of everything that the model is shown. Cache keys and Batch ids depend on it."""
        turns = [
            [m.role]
            + [p if isinstance(p, str) else [hashlib.sha256(p.data).hexdigest()] for p in m.parts]
            for m in self.messages
        ]
        content = json.dumps([turns, list(self.options), self.max_tokens])
        return hashlib.sha256(content.encode()).hexdigest()

    def followed_by(self, reply: str, question: str) -> Self:
        """The conversation with a reply and a further question added, under the same schema."""
        turns = [Message("assistant", reply), Message("user", question)]
        return replace(self, messages=[*self.messages, *turns])

    def without_system_turn(self) -> Self:
        """For a model with no system role: the system text starts the first user turn instead."""
        if len(self.messages) < 2 or self.messages[0].role != "system":
            return self
        system, first, *rest = self.messages
        return replace(self, messages=[Message(first.role, [*system.parts, *first.parts]), *rest])

    def as_json(self) -> list[dict[str, Any]]:
        """The messages for a server, with the options listed in the last one."""
        messages = list(self.messages)
        if self.options:
            listed = json.dumps(list(self.options), ensure_ascii=False)
            demand = f"Reply with exactly one of these, and nothing else: {listed}"
            messages[-1] = Message(messages[-1].role, [*messages[-1].parts, demand])
        return [message.as_json() for message in messages]


@dataclass(frozen=True)
class Completion:
    """A model's raw output, before validation. The reply cache stores these fields by name."""

    text: str
    prompt_tokens: int = 0
    completion_tokens: int = 0
    latency_s: float = 0.0
    cut_short: bool = False
    refusal: str | None = None
    probabilities: Sequence[float] = ()
    stored_tokens: int = 0
    """Prompt tokens written to the provider's prompt cache, which may cost more."""
    lost_prompt_tokens: int = 0
    """Prompt tokens of an earlier attempt whose reply was used up by reasoning."""

    @property
    def answer(self) -> str:
        """The text without the <think> block that open reasoning models write first."""
        return self.text.rpartition("</think>")[2].partition("<think>")[0].strip()


class NoAnswerError(Exception):
    """One request failed, perhaps transiently. The failure is counted and never cached."""


@dataclass(frozen=True)
class Reply:
    """The outcome of a request. Tokens, time and cost include any repair, also when cached."""

    id: str
    value: Any = None
    """An instance of the schema, the chosen option, or the text; None after a failure."""
    failure: str | None = None
    """The kind of failure in a few fixed words, then optionally a colon and the details."""
    text: str = ""
    probabilities: Sequence[float] = ()
    """The probability of each option, if the model runs in this process."""
    prompt_tokens: int = 0
    completion_tokens: int = 0
    latency_s: float = 0.0
    cost_usd: float | None = None
    """None where the price is unknown."""
    cached: bool = False
    repaired: bool = False
