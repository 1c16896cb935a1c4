"""Tokens and dollars: what a request should cost, and the limit on a run."""

import math
import re
import threading
from typing import NamedTuple

from waylore.language.messages import Completion, Picture, Request
from waylore.language.settings import ChatError, ChatSettings

_PIXELS_A_TOKEN = 750
"""Between the large vision models, which spend 600 to 1,000 tokens on a square of 768 px."""

_MARGIN = 1.25
"""Set aside over a prompt's estimate, for the error of that estimate."""

_MARK = r"[!-/:-@\[-`{-~]"
_PIECE = re.compile(rf"{_MARK}?[A-Za-z][^\W\d_]*|[0-9]{{1,3}}|{_MARK}+")


class Prices(NamedTuple):
    """US dollars for a million tokens."""

    input: float
    output: float
    storing: float = 0.0
    """On top of `input`, for tokens that the provider writes to its prompt cache."""

    def usd(self, prompt_tokens: float, completion_tokens: float) -> float:
        return (prompt_tokens * self.input + completion_tokens * self.output) / 1e6

    def charge(self, request: Request, completion: Completion) -> float:
        """What a completion cost; by estimate if the server counted no tokens."""
        read = (completion.prompt_tokens or likely_tokens(request)) + completion.lost_prompt_tokens
        written = completion.completion_tokens or len(completion.text) // 3
        return self.usd(read, written) + completion.stored_tokens * self.storing / 1e6


def prices_of(settings: ChatSettings, model: str, url: str) -> Prices | None:
    """The user's prices, or else the provider's in the list that genai-prices ships."""
    if settings.input_price is not None and settings.output_price is not None:
        return Prices(settings.input_price, settings.output_price)
    from genai_prices import Usage, calc_price

    def listed(**tokens: int) -> float:
        # A small sample, since very long prompts have dearer rates.
        return float(calc_price(Usage(**tokens), model, provider_api_url=url).total_price) * 1000

    try:
        plain, output = listed(input_tokens=1000), listed(output_tokens=1000)
        stored = listed(input_tokens=1000, cache_write_tokens=1000)
    except LookupError:
        return None
    # The list has some models with no prices, which is not to say that they are free.
    return Prices(plain, output, max(stored - plain, 0)) if plain and output else None


def fewest_tokens(text: str) -> int:
    """A floor for any tokenizer: a token seldom spans two words, numbers or runs of marks."""
    return int(0.85 * len(_PIECE.findall(text)))


def picture_tokens(picture: Picture) -> int:
    """What a picture usually costs."""
    return math.prod(picture.size_px) // _PIXELS_A_TOKEN


def likely_tokens(request: Request) -> int:
    """An estimate of the prompt, for a tokenizer that is not known."""
    text = request.text + " ".join(request.options)
    framing = 8 * len(request.messages)
    return len(text.encode()) // 3 + framing + sum(map(picture_tokens, request.pictures))


class Budget:
    """Sets aside the most that a request can cost before it is sent, and settles up after."""

    def __init__(self, limit_usd: float | None, prices: Prices | None) -> None:
        self.limit_usd, self.spent_usd = limit_usd, 0.0
        self._prices = prices or Prices(0, 0)
        self._held_usd: list[float] = []
        self._excess: float | None = None  # the most that a prompt has been, over its estimate
        self._changed = threading.Condition()

    def hold(self, prompt_tokens: int, max_tokens: int) -> float:
        """Wait until the limit has room for a request, and return the sum set aside."""
        with self._changed:
            while True:
                read = prompt_tokens * _MARGIN * (self._excess or 1)
                most = self._prices.usd(read, max_tokens) + read * self._prices.storing / 1e6
                if self.limit_usd is None:
                    break
                # Some models charge 30 times the usual for a picture: the first request goes alone.
                known = self._excess is not None or not self._held_usd
                if known and self.spent_usd + sum(self._held_usd) + most <= self.limit_usd:
                    break
                if not self._held_usd:
                    raise ChatError(
                        f"Stopped at {dollars(self.spent_usd)}: the next request may cost "
                        f"{dollars(most)}, and --max-cost is {dollars(self.limit_usd)}. The "
                        "replies so far are kept; run it again, or with a higher limit, to go on."
                    )
                self._changed.wait()
            self._held_usd.append(most)
            return most

    def settle(self, held_usd: float, spent_usd: float, excess: float | None = None) -> None:
        """Replace a sum set aside by what was spent; `excess` is prompt tokens over estimated."""
        with self._changed:
            self._held_usd.remove(held_usd)
            self.spent_usd += spent_usd
            if excess is not None:
                self._excess = max(self._excess or 1, excess)
            self._changed.notify_all()


def dollars(usd: float) -> str:
    """To the cent, or to two figures below ten cents."""
    places = 2 if usd >= 0.1 or usd <= 0 else 1 - math.floor(math.log10(usd))
    return f"${usd:,.{places}f}"
