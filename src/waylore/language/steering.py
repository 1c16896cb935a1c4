"""Holding a model in process to a JSON schema: it picks among the tokens that keep it valid."""

import re
from typing import Any

import torch
from llguidance import LLMatcher, LLTokenizer
from llguidance.hf import from_tokenizer
from transformers import LogitsProcessor

from waylore.language.settings import ChatError

_ECHO = 12
"""So many tokens said twice in one string mean that greedy decoding has begun to circle."""
_ENDLESS = re.compile(r"\.\d{6,}$")
"""Greedy decoding may write 1.000… until its tokens run out."""


def vocabulary_of(tokenizer: Any, size: int, ends: list[int]) -> LLTokenizer:
    """The tokenizer in llguidance's form; `size` is the width of the model's output."""
    return from_tokenizer(tokenizer, n_vocab=max(size, len(tokenizer)), eos_token=ends)


class JsonSteering(LogitsProcessor):
    """For one reply. Free text is closed before it uses up the room for the fields after it."""

    def __init__(
        self, vocabulary: LLTokenizer, schema: dict[str, Any], ends: list[int], max_tokens: int
    ) -> None:
        grammar = LLMatcher.grammar_from_json_schema(
            _closed(schema),
            overrides={
                "whitespace_flexible": False,  # or a small model writes blank lines for ever
                "item_separator": ", ",
                "key_separator": ": ",
                "lenient": True,  # pydantic checks what the grammar cannot
            },
        )
        self._matcher = LLMatcher(vocabulary, grammar, log_level=0)
        if self._matcher.is_error():
            raise ChatError(f"The answer's schema cannot be met: {self._matcher.get_error()}")
        [self._quote] = vocabulary.tokenize_str('"')
        self._vocabulary, self._ends, self._left = vocabulary, ends, max_tokens
        self._prose: list[int] = []
        self._begun = False

    def __call__(self, input_ids: torch.LongTensor, scores: torch.FloatTensor) -> Any:
        if self._begun:
            self._prose.append(int(input_ids[0, -1]))
            self._matcher.consume_token(self._prose[-1])
            self._left -= 1
        self._begun = True
        bias = bytearray(self._matcher.compute_logit_bias())
        allowed = torch.frombuffer(bias, dtype=torch.uint8)[: scores.shape[1]] > 0
        # Only inside a string of free text may most of the vocabulary come next.
        if allowed.sum() < len(allowed) / 2:
            self._prose = []
            if _ENDLESS.search(self._vocabulary.decode_str(input_ids[0, -8:].tolist())):
                allowed = self._without_digits(allowed)
        elif allowed[self._quote] and (int(scores.argmax()) in self._ends or self._said_enough()):
            allowed = torch.arange(len(allowed)) == self._quote
        return scores.masked_fill(~allowed.to(scores.device), -torch.inf)

    def _without_digits(self, allowed: torch.Tensor) -> torch.Tensor:
        """Unless a digit must follow, as in a number just above its least."""
        tokens = allowed.nonzero().flatten().tolist()
        others = allowed.clone()
        others[[token for token in tokens if self._vocabulary.decode_str([token]).isdigit()]] = (
            False
        )
        return others if others.any() else allowed

    def _said_enough(self) -> bool:
        prose, last = self._prose, self._prose[-_ECHO:]
        circling = any(prose[at : at + _ECHO] == last for at in range(len(prose) - _ECHO))
        return circling or len(prose) >= self._left


def _closed(schema: Any) -> Any:
    """Pydantic allows further keys by default, and a small model would invent them without end."""
    if isinstance(schema, list):
        return [_closed(item) for item in schema]
    if not isinstance(schema, dict):
        return schema
    closed = {key: _closed(value) for key, value in schema.items()}
    if closed.get("type") == "object" and "properties" in closed:
        closed.setdefault("additionalProperties", False)
    return closed
