"""Requests and their replies as JSONL, in the form used for fine-tuning chat models."""

import json
import os
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

from waylore.errors import OutputError
from waylore.language.messages import Reply, Request

_OPENING = b'{"digest": "'


class Corpus:
    """Adds to its file, each exchange once, so resumed runs and several models can share it."""

    def __init__(self, path: Path, model: str) -> None:
        self._path, self._model = Path(path).expanduser(), model
        self._lock = threading.Lock()
        self._held: set[tuple[str, str, str, bool]] = set()
        with self._opened() as file:
            file.seek(0)
            for line in file:
                if _is_cut_short(line):
                    file.truncate(file.tell() - len(line))
                    break
                try:
                    self._note(json.loads(line))
                except (ValueError, LookupError, TypeError, RecursionError):
                    raise OutputError(
                        f"{path} is not a corpus of Waylore's; name a new file."
                    ) from None

    def add(self, request: Request, reply: Reply) -> None:
        row = {
            "digest": request.digest,
            "id": request.id,
            "model": self._model,
            "failure": reply.failure,
            "repaired": reply.repaired,
            "prompt_tokens": reply.prompt_tokens,
            "completion_tokens": reply.completion_tokens,
            "latency_s": reply.latency_s,
            "cost_usd": reply.cost_usd,
            "messages": [*request.as_json(), {"role": "assistant", "content": reply.text}],
        }
        with self._lock:
            if self._note(row):
                with self._opened() as file:
                    _append(file.fileno(), json.dumps(row).encode() + b"\n")

    @contextmanager
    def _opened(self) -> Iterator[BinaryIO]:
        from filelock import FileLock

        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with ExitStack() as held:
                target = self._path.resolve()
                with suppress(OSError):  # the file may be writable where its folder is not
                    held.enter_context(FileLock(target.with_name(f".{target.name}.lock")))
                yield held.enter_context(self._path.open("a+b"))
        except OSError as error:
            raise OutputError(f"Cannot write {self._path}: {error.strerror}.") from error

    def _note(self, row: dict[str, Any]) -> bool:
        """Whether the exchange is new. An answer to a request that once failed is."""
        key = (row["digest"], row["id"], row["model"], row["failure"] is None)
        new = key not in self._held
        self._held.add(key)
        return new


def _is_cut_short(line: bytes) -> bool:
    """A kill may have come in the middle of the last line."""
    return not line.endswith(b"\n") and line.startswith(_OPENING[: len(line)])


def _append(handle: int, line: bytes) -> None:
    """Add a whole line or, on a full disk, nothing."""
    size = os.fstat(handle).st_size
    try:
        while line:
            line = line[os.write(handle, line) :]
    except BaseException:
        os.ftruncate(handle, size)
        raise
