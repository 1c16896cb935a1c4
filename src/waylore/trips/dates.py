"""Dates as text. Whether the day or the month comes first is settled by all of them together."""

import re
from collections.abc import Iterable
from datetime import date

from waylore.errors import InputError
from waylore.trips.options import DATE_ORDERS
from waylore.trips.rows import Account

DAY_S = 86_400

_MONTHS = ("JAN", "FEB", "MAR", "APR", "MAY", "JUN", "JUL", "AUG", "SEP", "OCT", "NOV", "DEC")
_WORDS = {"dmy": "day first", "mdy": "month first", "ymd": "year first"}


def is_date(text: str) -> bool:
    """Whether the text is a date in any order."""
    return bool(_readings(text))


def read_dates(texts: Iterable[str], order: str | None, account: Account) -> dict[str, float]:
    """Each readable date's midnight, in seconds since 1970."""
    readings = {text: found for text in sorted(texts) if (found := _readings(text))}
    open_ones = {text: found for text, found in readings.items() if "any" not in found}
    chosen = _settle(open_ones, order) if open_ones else "any"
    if open_ones:
        account.note("dates", _WORDS[chosen])
    return {
        text: float(((found.get("any") or found[chosen]) - date(1970, 1, 1)).days * DAY_S)
        for text, found in readings.items()
    }


def _settle(readings: dict[str, dict[str, date]], given: str | None) -> str:
    misfit = {
        order: next((text for text, found in readings.items() if order not in found), None)
        for order in DATE_ORDERS
    }
    fitting = [order for order in DATE_ORDERS if misfit[order] is None]
    if not fitting:
        raise InputError(
            f"The dates mix orders: {misfit['dmy']} is not day first and {misfit['mdy']} is not "
            "month first. Write them all one way, such as 2024-01-31."
        )
    if given is not None:
        if given not in fitting:
            raise InputError(f"The date {misfit[given]} does not fit --date-order {given}.")
        return given
    # Dots are the mark of countries that put the day first.
    if "dmy" in fitting and all("." in text for text in readings):
        return "dmy"
    for text, found in readings.items():
        if len({found[order] for order in fitting}) > 1:
            ways = (f"{found[o].day} {found[o]:%B %Y} (--date-order {o})" for o in fitting)
            raise InputError(
                f"The date {text} is ambiguous: say whether it is {' or '.join(ways)}."
            )
    return fitting[0]


def _readings(text: str) -> dict[str, date]:
    """What a date means in each order that fits it, or under "any" if it settles its own."""
    numbers = re.findall(r"\d+", text)
    months = [word[:3] for word in re.findall(r"[A-Z]+", text.upper()) if word[:3] in _MONTHS]
    if len(numbers) == 1 and (packed := re.fullmatch(r"(\d{4}|\d\d)(\d\d)(\d\d)", text)):
        numbers = list(packed.groups())
    if len(months) == 1 and len(numbers) == 2:
        day, year = numbers if len(numbers[0]) <= 2 else numbers[::-1]
        ways = {"any": (year, str(_MONTHS.index(months[0]) + 1), day)}
    elif len(numbers) == 3 and not months:
        a, b, c = numbers
        ways = {"any": (a, b, c)} if len(a) == 4 else {"dmy": (c, b, a), "mdy": (c, a, b)}
        if len(a) == len(b) == len(c) == 2:
            ways["ymd"] = (a, b, c)
    else:
        return {}
    return {order: found for order, parts in ways.items() if (found := _date(*parts))}


def _date(year: str, month: str, day: str) -> date | None:
    if len(year) not in (2, 4) or len(month) > 2 or len(day) > 2:
        return None
    century = 0 if len(year) == 4 else 1900 if int(year) >= 70 else 2000
    try:
        return date(century + int(year), int(month), int(day))
    except ValueError:
        return None
