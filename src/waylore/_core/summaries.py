"""What an object says of itself, as text in a terminal and as a table in a notebook."""

from collections.abc import Iterable, Sequence
from html import escape
from typing import TypeAlias

Facts: TypeAlias = list[tuple[str, str]]
"""Subjects, and what was found."""


class Summarised:
    """Prints as a heading and its facts."""

    def _summary(self) -> tuple[str, Facts]:
        raise NotImplementedError

    def __repr__(self) -> str:
        title, facts = self._summary()
        width = max((len(subject) for subject, _ in facts), default=0)
        lines = (f"  {subject:{width}}  {finding}" for subject, finding in facts)
        return "\n".join(map(printable, (title, *lines)))

    def _repr_html_(self) -> str:
        title, facts = self._summary()
        return html_table(title, (), facts)


def html_table(title: str, header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """A table whose first column names its rows. Every cell is text."""

    def cell(tag: str, text: str) -> str:
        return f'<{tag} style="text-align:left">{escape(text)}</{tag}>'

    head = f"<thead><tr>{''.join(cell('th', name) for name in header)}</tr></thead>"
    body = "".join(
        f"<tr>{cell('th', name)}{''.join(cell('td', text) for text in rest)}</tr>"
        for name, *rest in rows
    )
    return f"{html_text(title, bold=True)}<table {_PLAIN}>{head if header else ''}{body}</table>"


def html_text(text: str, *, bold: bool = False) -> str:
    """A paragraph."""
    return f"<p {_PLAIN}>{f'<b>{escape(text)}</b>' if bold else escape(text)}</p>"


_PLAIN = 'class="tex2jax_ignore mathjax_ignore"'
"""Or a notebook sets whatever lies between two dollar signs as a formula."""


def printable(text: str) -> str:
    """One line that cannot steer a terminal."""
    return "".join(letter if letter.isprintable() else " " for letter in text)


def counted(count: int, noun: str, several: str | None = None) -> str:
    """Such as "1 fix" or "2,000 trips"."""
    plural = several or noun + ("es" if noun.endswith(("x", "ss")) else "s")
    return f"{count:,} {noun if count == 1 else plural}"


def by_kind(counts: Iterable[tuple[str, int]]) -> str:
    """Counts as a phrase, without the zeros."""
    return ", ".join(f"{count:,} {kind}" for kind, count in counts if count)


def as_distance(metres: float) -> str:
    """In the unit that suits it."""
    if metres < 999.5:
        return f"{metres:.0f} m"
    return f"{metres / 1000:,.{int(metres < 100_000)}f} km"


def as_duration(seconds: float) -> str:
    """In the unit that suits it."""
    if seconds < 120:
        return f"{seconds:.3g} s"
    return f"{seconds / 60:.1f} min" if seconds < 7200 else f"{seconds / 3600:,.1f} h"


def as_figure(value: float) -> str:
    """A score, to about three places and never with an exponent."""
    return f"{value:,.{0 if abs(value) >= 100 else 1 if abs(value) >= 10 else 3}f}"
