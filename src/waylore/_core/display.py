"""What the user sees: log messages, progress bars, summaries of objects and formatted numbers."""

import logging
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from html import escape
from typing import TypeAlias

from tqdm import tqdm

from waylore._core import processes

Advance: TypeAlias = Callable[[float], object]
Facts: TypeAlias = list[tuple[str, str]]
"""The rows of a summary, each a label and a value."""

log = logging.getLogger("waylore")
"""The command line shows `info` and above; Python shows `warning` and above by default."""

_NO_MATHJAX = 'class="tex2jax_ignore mathjax_ignore"'
"""Without this, a notebook renders the text between two dollar signs as a formula."""


@contextmanager
def progress(label: str, total: float) -> Iterator[Advance]:
    """Show a bar with the time left once a step has run for two seconds; yields `advance(n)`."""
    with tqdm(
        desc=label,
        total=total,
        disable=processes.rank() > 0,
        delay=2,
        mininterval=0.2 if sys.stderr.isatty() else 15,
        maxinterval=60,
        smoothing=0,
        leave=False,
        position=None if sys.stderr.isatty() else 0,  # nested bars would put cursor codes in a log
        bar_format="{desc}: {percentage:3.0f}% |{bar:24}| {elapsed} gone, {remaining} left",
    ) as bar:
        yield lambda amount: bar.update(min(amount, total - bar.n))


class Summarised:
    """Shows `_summary` as text in a terminal, and as a table in a notebook."""

    def _summary(self) -> tuple[str, Facts]:
        raise NotImplementedError

    def __repr__(self) -> str:
        title, facts = self._summary()
        width = max((len(label) for label, _ in facts), default=0)
        lines = (f"  {label:{width}}  {value}" for label, value in facts)
        return "\n".join(map(printable, (title, *lines)))

    def _repr_html_(self) -> str:
        title, facts = self._summary()
        return html_table(title, (), facts)


def html_table(title: str, header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """A table whose first column holds the row headers. Every cell is escaped."""

    def cell(tag: str, text: str) -> str:
        return f'<{tag} style="text-align:left">{escape(text)}</{tag}>'

    head = f"<thead><tr>{''.join(cell('th', name) for name in header)}</tr></thead>"
    body = "".join(
        f"<tr>{cell('th', name)}{''.join(cell('td', text) for text in rest)}</tr>"
        for name, *rest in rows
    )
    return (
        f"{html_text(title, bold=True)}<table {_NO_MATHJAX}>{head if header else ''}{body}</table>"
    )


def html_text(text: str, *, bold: bool = False) -> str:
    """A paragraph of escaped text."""
    return f"<p {_NO_MATHJAX}>{f'<b>{escape(text)}</b>' if bold else escape(text)}</p>"


def printable(text: str) -> str:
    """The text on one line, with spaces in place of control characters."""
    return "".join(letter if letter.isprintable() else " " for letter in text)


def counted(count: int, noun: str, several: str | None = None) -> str:
    """Such as "1 fix" or "2,000 trips"."""
    plural = several or noun + ("es" if noun.endswith(("x", "ss")) else "s")
    return f"{count:,} {noun if count == 1 else plural}"


def by_kind(counts: Iterable[tuple[str, int]]) -> str:
    """Such as "3 matched, 1 dropped". Counts of zero are left out."""
    return ", ".join(f"{count:,} {kind}" for kind, count in counts if count)


def percent(part: float, whole: float = 1) -> str:
    """A share as text, never rounded to 0% or 100%."""
    share = 100 * part / whole if whole else 0
    if 0 < share < 0.1:
        return "under 0.1%"
    if 99.9 < share < 100:
        return "over 99.9%"
    return f"{share:.1f}%" if 0 < share < 10 or 90 < share < 100 else f"{share:.0f}%"


def as_distance(metres: float) -> str:
    """A distance in m or km."""
    if metres < 999.5:
        return f"{metres:.0f} m"
    return f"{metres / 1000:,.{int(metres < 100_000)}f} km"


def as_duration(seconds: float) -> str:
    """A duration in s, min or h."""
    if seconds < 120:
        return f"{seconds:.3g} s"
    return f"{seconds / 60:.1f} min" if seconds < 7200 else f"{seconds / 3600:,.1f} h"


def as_figure(value: float) -> str:
    """A score, to about three significant digits and never with an exponent."""
    return f"{value:,.{0 if abs(value) >= 100 else 1 if abs(value) >= 10 else 3}f}"
