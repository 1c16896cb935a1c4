"""Noticing that a server has dropped part of a prompt without saying so."""

import io
import math
import threading
from collections.abc import Callable

from PIL import Image

from waylore._core.display import log
from waylore.language import cost
from waylore.language.messages import Completion, Message, NoAnswerError, Picture, Request

PROBE = "Say OK."
_MIN_CONTEXT_TOKENS = 1024


class TruncationDetector:
    """Detects silent context overflow, where a server such as Ollama drops part of the prompt.

    It compares the reported prompt tokens with a lower bound. A picture takes from 64 tokens to
    thousands, so when a count looks low, two small probes measure this model's tokens per picture.
    """

    def __init__(self, ask: Callable[[Request, threading.Event], Completion]) -> None:
        self._ask, self._lock = ask, threading.Lock()
        self._picture_tokens: dict[tuple[int, int], int] = {}

    def check(self, request: Request, reported: int, stop: threading.Event) -> str | None:
        """The failure to report, if the server cannot have read the whole request."""
        minimum, pictures = cost.min_tokens(request.text), request.pictures
        if pictures and reported >= max(minimum, _MIN_CONTEXT_TOKENS):
            near_power_of_two = reported >= 0.97 * 2 ** math.ceil(math.log2(reported))
            if near_power_of_two or reported < minimum + sum(map(cost.picture_tokens, pictures)):
                smallest = min((picture.size_px for picture in pictures), key=math.prod)
                minimum += int(0.95 * len(pictures) * self._measure(smallest, stop))
        if not 0 < reported < minimum:
            return None
        return f"prompt cut: the server read {reported:,} tokens of at least {minimum:,}"

    def _measure(self, size_px: tuple[int, int], stop: threading.Event) -> int:
        with self._lock:
            if size_px not in self._picture_tokens:
                Image.new("RGB", size_px, "white").save(blank := io.BytesIO(), "PNG")
                picture = Picture(blank.getvalue())
                turns = Message("user", [PROBE]), Message("user", [picture, PROBE])
                probes = (Request("probe", [turn], max_tokens=16) for turn in turns)
                try:
                    bare, shown = (self._ask(probe, stop).prompt_tokens for probe in probes)
                except NoAnswerError as error:
                    if stop.is_set():
                        raise
                    log.warning("Whether the server drops pictures cannot be checked (%s).", error)
                    bare = shown = 0
                self._picture_tokens[size_px] = shown - bare
            return self._picture_tokens[size_px]
