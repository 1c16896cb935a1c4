"""A stream of requests through a Hugging Face model in this process."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING

from waylore.errors import missing_extra
from waylore.language.cache import ReplyCache
from waylore.language.messages import Completion, NoAnswerError, Reply, Request
from waylore.language.validation import Turn, answered

if TYPE_CHECKING:
    from waylore.language.decoding import Decoder

_BATCH = 8


class LocalModel:
    """Loads its weights only when the cache lacks a reply."""

    def __init__(self, name: str, max_tokens: int | None) -> None:
        self._name, self._max_tokens = name, max_tokens
        # A folder's weights can be trained further under the same name.
        files = sorted(Path(name).glob("*.safetensors")) if Path(name).is_absolute() else []
        stamps = [(file.stat().st_size, file.stat().st_mtime_ns) for file in files]
        # Steering closes free text by the room left, so here the cap shapes whole replies too.
        self._cache = ReplyCache("in process", name, stamps, max_tokens)

    def replies(
        self, requests: Iterable[Request], total: int, keep: Callable[[Request, Reply], None]
    ) -> Iterator[Reply]:
        stream = iter(requests)
        while batch := list(itertools.islice(stream, _BATCH)):
            ask = partial(self._turn, ranked=self._ranked(batch))
            for request in batch:
                reply = answered(request, ask)
                keep(request, reply)
                yield reply

    def _ranked(self, batch: list[Request]) -> dict[str, Completion | NoAnswerError]:
        """The choices among options that the cache lacks, made together."""
        new = {r.digest: r for r in batch if r.options and self._cache.get(r) is None}
        return dict(zip(new, self._decoder.choose(list(new.values())), strict=True)) if new else {}

    def _turn(self, request: Request, ranked: dict[str, Completion | NoAnswerError]) -> Turn:
        if completion := self._cache.get(request):
            return Turn(completion, 0.0, cached=True)
        outcome = ranked.get(request.digest) or self._decoder.write(
            request, self._max_tokens or request.max_tokens
        )
        if isinstance(outcome, NoAnswerError):
            raise outcome
        self._cache.put(request, outcome)
        return Turn(outcome, 0.0, cached=False)

    @cached_property
    def _decoder(self) -> "Decoder":
        try:
            from waylore.language.decoding import Decoder

            return Decoder(self._name)
        except ImportError as error:
            lack = str(error).strip().partition("\n")[0]
            need = f"Running {self._name} in process failed ({lack}). It needs"
            raise missing_extra("neural", need, " (or name a server with --base-url)") from error
