"""What is asked of a chat model, and what comes back."""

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

# Chat templates mark turns and pictures with <|im_end|>, <image>, [INST] and the like.
_LOOKALIKES = str.maketrans("<>[]", "\u2039\u203a()")


def quoted(text: str, limit: int = 80) -> str:
    """Untrusted text, such as a place's name, as one short JSON string that cannot end early."""
    seen = (" " if c.isspace() else c for c in text if c.isspace() or _visible(c))
    line = " ".join("".join(seen).translate(_LOOKALIKES).split())
    return json.dumps(line if len(line) <= limit else line[: limit - 1] + "…", ensure_ascii=False)


def _visible(character: str) -> bool:
    return unicodedata.category(character) not in ("Cc", "Cf", "Cs")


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
        """In the form of the chat completions API. Text-only servers want a plain string."""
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
    """A conversation that awaits its next turn: JSON of a schema, one of some options, or text."""

    id: str
    """The caller's name for it. The model does not see it, and it is no part of the cache key."""
    messages: Sequence[Message]
    schema: "type[BaseModel] | None" = None
    """Checks the reply. The messages must describe the form themselves."""
    options: Sequence[str] = ()
    max_tokens: int = 600
    """Of the visible reply. A model that reasons unseen is given room for that as well."""

    @property
    def text(self) -> str:
        return "\n".join(p for m in self.messages for p in m.parts if isinstance(p, str))

    @property
    def pictures(self) -> list[Picture]:
        return [p for m in self.messages for p in m.parts if isinstance(p, Picture)]

    @cached_property
    def digest(self) -> str:
        """Of everything that a model is shown."""
        turns = [
            [m.role]
            + [p if isinstance(p, str) else [hashlib.sha256(p.data).hexdigest()] for p in m.parts]
            for m in self.messages
        ]
        content = json.dumps([turns, list(self.options), self.max_tokens])
        return hashlib.sha256(content.encode()).hexdigest()

    def followed_by(self, reply: str, question: str) -> Self:
        """The same conversation, two turns on. Use `dataclasses.replace` to change the schema."""
        turns = [Message("assistant", reply), Message("user", question)]
        return replace(self, messages=[*self.messages, *turns])

    def without_system_turn(self) -> Self:
        """For a model that has no system role: that text opens the user's first turn instead."""
        if len(self.messages) < 2 or self.messages[0].role != "system":
            return self
        system, first, *rest = self.messages
        return replace(self, messages=[Message(first.role, [*system.parts, *first.parts]), *rest])

    def as_json(self) -> list[dict[str, Any]]:
        """The messages for an endpoint, which has to be told the options in words."""
        messages = list(self.messages)
        if self.options:
            listed = json.dumps(list(self.options), ensure_ascii=False)
            demand = f"Reply with exactly one of these, and nothing else: {listed}"
            messages[-1] = Message(messages[-1].role, [*messages[-1].parts, demand])
        return [message.as_json() for message in messages]


@dataclass(frozen=True)
class Completion:
    """One turn of a model, unchecked: what the cache keeps."""

    text: str
    prompt_tokens: int = 0
    completion_tokens: int = 0
    latency_s: float = 0.0
    cut_short: bool = False
    refusal: str | None = None
    probabilities: Sequence[float] = ()
    stored_tokens: int = 0
    """Prompt tokens that the provider wrote to its own cache, for which it may charge more."""
    lost_prompt_tokens: int = 0
    """Paid for an earlier attempt that left no room for the answer."""

    @property
    def answer(self) -> str:
        """Open reasoning models think aloud first, and what they try there is not their answer."""
        return self.text.rpartition("</think>")[2].partition("<think>")[0].strip()


class NoAnswerError(Exception):
    """One request got no answer, for a reason that may pass; so it is counted and never cached."""


@dataclass(frozen=True)
class Reply:
    """The outcome of a request. Tokens, time and cost include a repair, and survive the cache."""

    id: str
    value: Any = None
    """An instance of the schema, the chosen option, or the text; None after a failure."""
    failure: str | None = None
    """A few fixed words for the kind, then perhaps a colon and the details."""
    text: str = ""
    probabilities: Sequence[float] = ()
    """Of each option, from a model in process."""
    prompt_tokens: int = 0
    completion_tokens: int = 0
    latency_s: float = 0.0
    cost_usd: float | None = None
    """None where the price is unknown."""
    cached: bool = False
    repaired: bool = False
