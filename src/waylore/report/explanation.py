"""What the page of an explanation needs worked out."""

from collections.abc import Sequence
from typing import NamedTuple

import polars as pl

_SMALL_PRINT = ("prompt_tokens", "completion_tokens", "latency_s", "cost_usd")


class Card(NamedTuple):
    """One row of an answer, by how much each part matters to a reader."""

    answer: dict[str, str]
    reasoning: str
    small_print: dict[str, str]

    @classmethod
    def of(cls, facts: dict[str, str]) -> "Card":
        answer = {name: fact for name, fact in facts.items() if (name, fact) != ("status", "ok")}
        small_print = {name: answer.pop(name) for name in _SMALL_PRINT if name in answer}
        return cls(answer, answer.pop("reasoning", ""), small_print)


def captioned(shown: Sequence[str | bytes]) -> list[tuple[str, bytes | None]]:
    """A request's texts, each with the picture that follows it."""
    pairs = zip(shown, [*shown[1:], ""], strict=False)
    return [
        (text, after if isinstance(after, bytes) else None)
        for text, after in pairs
        if isinstance(text, str)
    ]


class Heat(NamedTuple):
    """Attention by point and anchor word. The trained anchors are no words, and kept apart."""

    words: list[str]
    shares: list[tuple[float, ...]]
    least: float
    most: float
    rest: list[float]

    @classmethod
    def of(cls, table: pl.DataFrame) -> "Heat":
        rest = table.get_column("trained anchors", default=pl.zeros(len(table), eager=True))
        words = table.drop("trained anchors", strict=False)
        shares = words.to_numpy()
        return cls(words.columns, words.rows(), shares.min(), shares.max(), rest.to_list())

    def shade(self, share: float) -> float:
        """From 0 to 1. Attention is often nearly even, so the palest cell is the least, not 0."""
        return (share - self.least) / max(self.most - self.least, 1e-9)
