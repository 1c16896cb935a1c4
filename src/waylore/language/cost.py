"""Token estimates, prices, and the spending limit of a run."""

import math
import re
import threading
from typing import NamedTuple

from waylore.language.messages import Completion, Picture, Request
from waylore.language.settings import ChatError, ChatSettings

_PIXELS_PER_TOKEN = 750
"""Typical of large vision models, which use 600 to 1,000 tokens for a square of 768 px."""

_MARGIN = 1.25
"""The safety factor on a prompt's estimated tokens."""

_PUNCTUATION = r"[!-/:-@\[-`{-~]"
_PRETOKEN = re.compile(rf"{_PUNCTUATION}?[A-Za-z][^\W\d_]*|[0-9]{{1,3}}|{_PUNCTUATION}+")


class Prices(NamedTuple):
    """US dollars per million tokens."""

    input: float
    output: float
    cache_write: float = 0.0
    """On top of `input`, for tokens that the provider writes to its prompt cache."""

    def usd(self, prompt_tokens: float, completion_tokens: float) -> float:
        return (prompt_tokens * self.input + completion_tokens * self.output) / 1e6

    def cost_of(self, request: Request, completion: Completion) -> float:
        """The cost of a completion, estimated if the server reported no usage."""
        read = completion.prompt_tokens or estimate_tokens(request)
        read += completion.lost_prompt_tokens
        written = completion.completion_tokens or len(completion.text) // 3
        return self.usd(read, written) + completion.stored_tokens * self.cache_write / 1e6


_TYPICAL_PRICES = Prices(1.0, 5.0)
"""Those of the default model, for keeping a paid model of unknown price to the default limit."""


def find_prices(settings: ChatSettings, model: str, url: str) -> Prices | None:
    """The user's prices, or else the provider's."""
    if settings.input_price is not None and settings.output_price is not None:
        return Prices(settings.input_price, settings.output_price)
    return list_prices(model, url)


def list_prices(model: str, url: str) -> Prices | None:
    """The provider's prices, if genai-prices has them."""
    from genai_prices import Usage, calc_price

    def list_price(**tokens: int) -> float:
        # A small sample, since very long prompts have higher rates.
        return float(calc_price(Usage(**tokens), model, provider_api_url=url).total_price) * 1000

    try:
        plain, output = list_price(input_tokens=1000), list_price(output_tokens=1000)
        stored = list_price(input_tokens=1000, cache_write_tokens=1000)
    except LookupError:
        return None
    # A price of zero in the list means that it is unknown, not that the model is free.
    return Prices(plain, output, max(stored - plain, 0)) if plain and output else None


def min_tokens(text: str) -> int:
    """A lower bound for any tokenizer, since a token seldom spans two words or numbers."""
    return int(0.85 * len(_PRETOKEN.findall(text)))


def picture_tokens(picture: Picture) -> int:
    """The typical number of tokens for a picture."""
    return math.prod(picture.size_px) // _PIXELS_PER_TOKEN


def estimate_tokens(request: Request) -> int:
    """The estimated number of prompt tokens, for an unknown tokenizer."""
    text = request.text + " ".join(request.options)
    framing = 8 * len(request.messages)
    return len(text.encode()) // 3 + framing + sum(map(picture_tokens, request.pictures))


class CostBudget:
    """Reserves a request's highest likely cost before it is sent, and records the actual after."""

    def __init__(self, settings: ChatSettings, prices: Prices | None, paid: bool) -> None:
        """`paid` says whether a model of unknown price is likely to cost money."""
        self.prices = prices or (_TYPICAL_PRICES if paid else Prices(0, 0))
        self.spent_usd = 0.0
        given = settings.max_cost_usd
        self.limit_usd = settings.default_max_cost_usd if given is None else given
        self.limit_text = f"`max_cost=` is {format_usd(self.limit_usd)}"
        self.limit_text += " by default" if given is None else ""
        if paid and prices is None:
            self.limit_text += (
                f" (at a typical ${self.prices.input:g} and ${self.prices.output:g} for a million "
                "tokens in and out: pass the true `input_price=` and `output_price=`)"
            )
        self._reserved_usd: list[float] = []
        self._overrun: float | None = None  # the highest ratio of actual to estimated tokens
        self._changed = threading.Condition()

    def reserve(self, prompt_tokens: int, max_tokens: int) -> float:
        """Wait until a request fits within the limit, and return the amount reserved."""
        with self._changed:
            while True:
                read = prompt_tokens * _MARGIN * (self._overrun or 1)
                most = self.prices.usd(read, max_tokens) + read * self.prices.cache_write / 1e6
                if not most:
                    break
                # Some models charge 30 times the usual for a picture: send the first one alone.
                known = self._overrun is not None or not self._reserved_usd
                if known and self.spent_usd + sum(self._reserved_usd) + most <= self.limit_usd:
                    break
                if not self._reserved_usd:
                    raise ChatError(
                        f"Stopped at {format_usd(self.spent_usd)}: the next request may cost "
                        f"{format_usd(most)}, and {self.limit_text}. The replies so far are "
                        "cached, so another run continues from here."
                    )
                self._changed.wait()
            self._reserved_usd.append(most)
            return most

    def settle(self, reserved_usd: float, spent_usd: float, overrun: float | None = None) -> None:
        """Replace a reservation by the actual cost. `overrun` is actual over estimated tokens."""
        with self._changed:
            self._reserved_usd.remove(reserved_usd)
            self.spent_usd += spent_usd
            if overrun is not None:
                self._overrun = max(self._overrun or 1, overrun)
            self._changed.notify_all()


def format_usd(usd: float) -> str:
    """To the cent, or to two significant figures below ten cents."""
    places = 2 if usd >= 0.1 or usd <= 0 else 1 - math.floor(math.log10(usd))
    return f"${usd:,.{places}f}"
