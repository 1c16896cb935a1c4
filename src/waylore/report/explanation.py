"""What the page of an explanation needs worked out."""

from typing import NamedTuple

import polars as pl


class Heat(NamedTuple):
    """Attention by point and anchor word. The trained anchors are no words, and kept apart."""

    words: list[str]
    shares: list[tuple[float, ...]]
    most: float
    rest: list[float]

    @classmethod
    def of(cls, table: pl.DataFrame) -> "Heat":
        rest = table.get_column("trained anchors", default=pl.zeros(len(table), eager=True))
        words = table.drop("trained anchors", strict=False)
        most = max(float(words.to_numpy().max(initial=0)), 1e-9)
        return cls(words.columns, words.rows(), most, rest.to_list())
