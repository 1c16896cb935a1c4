"""Noticing that a server dropped part of a prompt without saying so, as Ollama does."""

import io
import math
import threading
from collections.abc import Callable

from waylore._core.display import log
from waylore.language.cost import fewest_tokens, picture_tokens
from waylore.language.messages import Completion, Message, NoAnswerError, Picture, Request

PROBE = "Say OK."
_SMALLEST_FULL_CONTEXT = 1024


class PromptGauge:
    """Holds the prompt tokens that a server reports against the fewest that a request can have.

    A picture costs from 64 tokens to thousands, so a low count alone proves nothing. When it is
    suspect, two tiny requests measure this model's rate, once for each size of picture.
    """

    def __init__(self, ask: Callable[[Request, threading.Event], Completion]) -> None:
        self._ask, self._lock = ask, threading.Lock()
        self._rates: dict[tuple[int, int], int] = {}

    def cut(self, request: Request, counted: int, stop: threading.Event) -> str | None:
        """The failure to report, if the server cannot have read the whole request."""
        least, pictures = fewest_tokens(request.text), request.pictures
        if counted >= least and _suspect(counted, least, pictures):
            smallest = min((picture.size_px for picture in pictures), key=math.prod)
            least += int(0.95 * len(pictures) * self._rate(smallest, stop))
        if not 0 < counted < least:
            return None
        return (
            f"prompt cut: the server read {counted:,} tokens of at least {least:,}; raise its "
            "context (Ollama: OLLAMA_CONTEXT_LENGTH)" + " or lower --max-pictures" * bool(pictures)
        )

    def _rate(self, size_px: tuple[int, int], stop: threading.Event) -> int:
        with self._lock:
            if size_px not in self._rates:
                try:
                    bare, shown = (self._ask(p, stop).prompt_tokens for p in _probes(size_px))
                except NoAnswerError as error:
                    if stop.is_set():
                        raise
                    log.warning("Whether the server drops pictures cannot be checked (%s).", error)
                    bare = shown = 0
                self._rates[size_px] = shown - bare
            return self._rates[size_px]


def _suspect(counted: int, text_tokens: int, pictures: list[Picture]) -> bool:
    if not pictures or counted < _SMALLEST_FULL_CONTEXT:
        return False
    brim_full = counted >= 0.97 * 2 ** math.ceil(math.log2(counted))
    return brim_full or counted < text_tokens + sum(map(picture_tokens, pictures))


def _probes(size_px: tuple[int, int]) -> list[Request]:
    from PIL import Image

    Image.new("RGB", size_px, "white").save(blank := io.BytesIO(), "PNG")
    contents: list[list[str | Picture]] = [[PROBE], [Picture(blank.getvalue()), PROBE]]
    return [Request("probe", [Message("user", content)], max_tokens=16) for content in contents]
