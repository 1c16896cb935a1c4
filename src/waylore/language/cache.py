"""Completions on disk, one small file each: a kill or a damaged file costs one at the most."""

import hashlib
import json
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict
from pathlib import Path

from waylore._core.display import log
from waylore._io.cache import cache_folder, recall, remember
from waylore.language.messages import Completion, Request


class ReplyCache:
    """The completions of one model in one place. Of a request, only a hash is kept."""

    def __init__(self, *model: object, max_tokens: int | None = None) -> None:
        from pydantic import TypeAdapter

        self._reader = TypeAdapter(Completion)
        self._model, self._max_tokens = json.dumps(model), max_tokens
        self._folder = cache_folder() / "replies"
        self._warned = False
        with suppress(OSError):
            self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)  # replies describe trips

    def get(self, request: Request) -> Completion | None:
        for cut_short in (False, True):
            with suppress(ValueError):
                if content := recall(self._path(request, cut_short)):
                    return self._reader.validate_json(content)
        return None

    def put(self, request: Request, completion: Completion) -> None:
        content = json.dumps(asdict(completion)).encode()
        if not remember(self._path(request, completion.cut_short), content) and not self._warned:
            self._warned = True
            log.warning(
                "Replies cannot be kept in %s, which is full or read-only, so another run would "
                "ask for them again. Set WAYLORE_CACHE to another folder.",
                self._folder,
            )

    def discard(self, request: Request) -> None:
        for cut_short in (False, True):
            with suppress(OSError):
                self._path(request, cut_short).unlink()

    @contextmanager
    def claim(self, request: Request) -> Iterator[None]:
        """Makes a thread or run with the same request wait for this one's answer, not pay again."""
        from filelock import FileLock

        with ExitStack() as held:
            with suppress(OSError):
                held.enter_context(FileLock(self._folder / "locks" / self._path(request).stem[:4]))
            yield

    def _path(self, request: Request, cut_short: bool = False) -> Path:
        """Only a reply that ran into the cap depends on it, and is paid for again if it rises."""
        # A model in process is steered by the schema, so it is part of what is asked.
        form = request.schema.model_json_schema() if request.schema else None
        cap = [self._max_tokens] if cut_short else []
        key = hashlib.sha256(
            json.dumps([self._model, request.digest, form, cap]).encode()
        ).hexdigest()
        return self._folder / key[:2] / f"{key}.reply"
