"""Shares and hours as people say them, and the parts that every page is made of."""

from collections.abc import Sequence
from typing import NamedTuple


class Tile(NamedTuple):
    """One figure at the top of a page."""

    label: str
    figure: str
    lines: Sequence[str]
    alarming: bool = False


class Finding(NamedTuple):
    """A short claim, and the sentence that backs it."""

    claim: str
    detail: str


def percent(part: float, whole: float = 1) -> str:
    """Never rounded to none or all unless it is that."""
    share = 100 * part / whole if whole else 0
    if 0 < share < 0.1:
        return "under 0.1%"
    if 99.9 < share < 100:
        return "over 99.9%"
    return f"{share:.1f}%" if 0 < share < 10 or 90 < share < 100 else f"{share:.0f}%"


def hour_span(hour: int) -> str:
    """08:00 to 09:00."""
    return f"{hour:02}:00 to {hour + 1:02}:00"


def tally(counts: dict[str, int]) -> list[str]:
    """Counts by reason, the commonest first."""
    ranked = sorted(counts.items(), key=lambda pair: (-pair[1], pair[0]))
    return [f"{count:,} {reason}" for reason, count in ranked if count]
