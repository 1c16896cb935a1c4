"""Numbers and map text as a prompt holds them, and a bound on its tokens."""

import math
import re

from waylore.language import quoted

_LONGEST_NAME = 40
_COMPASS = ("N", "NE", "E", "SE", "S", "SW", "W", "NW")
_TOKEN = re.compile(rb"[A-Za-z]{1,6}|\S|\n| (?=\d)")


def named(text: str) -> str:
    """Text from the map, which anyone may have written, as short quoted data."""
    return quoted(text, _LONGEST_NAME)


def tokens_at_most(text: str) -> int:
    """More than usual tokenizers make: each digit, mark and non-ASCII byte, and six letters."""
    return len(_TOKEN.findall(text.encode()))


def metres(length_m: float) -> str:
    """To ten metres: no more is true of GPS, and digits are tokens."""
    return f"{round(float(length_m), -1):.0f} m"


def compass(bearing_rad: float) -> str:
    """One of eight directions."""
    return _COMPASS[round(bearing_rad / (math.pi / 4)) % len(_COMPASS)]


def counted(count: int, noun: str) -> str:
    """A number with its noun, such as "1 turn" or "3 turns"."""
    return f"{count} {noun}{'' if count == 1 else 's'}"
