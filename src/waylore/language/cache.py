"""Completions on disk, one small file each: a kill or a damaged file costs one at the most."""

import hashlib
import json
from contextlib import AbstractContextManager
from dataclasses import asdict
from pathlib import Path

from waylore.language.messages import Completion, Request
from waylore.storage import cache_folder, whole_file


class ReplyCache:
    """The completions of one model in one place. Of a request, only a hash is kept."""

    def __init__(self, *model: object) -> None:
        from pydantic import TypeAdapter

        self._reader = TypeAdapter(Completion)
        self._model = json.dumps(model)
        self._folder = cache_folder() / "replies"
        self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)  # replies describe trips

    def get(self, request: Request) -> Completion | None:
        try:
            return self._reader.validate_json(self._path(request).read_bytes())
        except (FileNotFoundError, ValueError):
            return None

    def put(self, request: Request, completion: Completion) -> None:
        with whole_file(self._path(request)) as path:
            path.write_text(json.dumps(asdict(completion)), encoding="utf-8")

    def discard(self, request: Request) -> None:
        self._path(request).unlink(missing_ok=True)

    def claim(self, request: Request) -> AbstractContextManager[object]:
        """Makes a thread or run with the same request wait for this one's answer, not pay again."""
        from filelock import FileLock

        return FileLock(self._folder / "locks" / self._path(request).stem[:4])

    def _path(self, request: Request) -> Path:
        # A model in process is steered by the schema, so it is part of what is asked.
        form = request.schema.model_json_schema() if request.schema else None
        key = hashlib.sha256(json.dumps([self._model, request.digest, form]).encode()).hexdigest()
        return self._folder / key[:2] / f"{key}.json"
