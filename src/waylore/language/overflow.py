"""Noticing that a server dropped part of a prompt without saying so, as Ollama does."""

import io
import math
from collections.abc import Callable

from waylore.language.cost import fewest_tokens, picture_tokens
from waylore.language.messages import Completion, Message, NoAnswerError, Picture, Request

PROBE = "Say OK."
_SMALLEST_FULL_CONTEXT = 1024


def check_whole(request: Request, counted: int, ask: Callable[[Request], Completion]) -> None:
    """Raise NoAnswerError if the server counted fewer prompt tokens than the request must have.

    A picture costs from 64 tokens to thousands, so a low count alone proves nothing. When it is
    suspect, two tiny requests through `ask` (which caches) measure this model's rate.
    """
    least, pictures = fewest_tokens(request.text), request.pictures
    if counted >= least and _suspect(counted, least, pictures):
        smallest = min((picture.size_px for picture in pictures), key=math.prod)
        bare, shown = (ask(probe).prompt_tokens for probe in _probes(smallest))
        least += int(0.95 * len(pictures) * (shown - bare))
    if 0 < counted < least:
        raise NoAnswerError(
            f"prompt cut: the server read {counted:,} tokens of at least {least:,}; raise its "
            "context (Ollama: OLLAMA_CONTEXT_LENGTH) or lower --max-pictures"
        )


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
