"""Replies and errors as JSON."""

import asyncio
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import orjson
from starlette.types import Receive, Scope, Send

from waylore.serve.settings import TRANSFER_S

_PART_CELLS = 10_000
"""orjson holds the GIL, so a matrix is written in parts that each take half a millisecond."""
_PART_BYTES = 1 << 18
_HEADERS = [
    (b"content-type", b"application/json"),
    (b"x-content-type-options", b"nosniff"),
    (b"cache-control", b"no-store"),
]


class RefusalError(Exception):
    """A request that is not answered. Its reply has OSRM's shape, on every path."""

    def __init__(
        self, status: int, code: str, message: str, headers: Mapping[str, str] | None = None
    ) -> None:
        super().__init__(message)
        self.status, self.code, self.headers = status, code, headers

    def reply(self) -> "JsonReply":
        return JsonReply({"code": self.code, "message": str(self)}, self.status, self.headers)


class JsonReply:
    """An ASGI response. The JSON is written at once, in the calling thread."""

    def __init__(
        self,
        content: Mapping[str, Any],
        status: int = 200,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        self.status, self._parts = status, _parts(content)
        self._headers = [(b"content-length", b"%d" % sum(map(len, self._parts))), *_HEADERS]
        if headers:
            self._headers += [(name.encode(), value.encode()) for name, value in headers.items()]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await send({"type": "http.response.start", "status": self.status, "headers": self._headers})
        *first, last = self._parts
        if first:
            async with asyncio.timeout(TRANSFER_S):
                for part in first:
                    await send({"type": "http.response.body", "body": part, "more_body": True})
                    await asyncio.sleep(0)  # `send` yields only to a client that falls behind
        await send({"type": "http.response.body", "body": last})


def _parts(content: Mapping[str, Any]) -> Sequence[bytes]:
    large = {
        name: value
        for name, value in content.items()
        if isinstance(value, np.ndarray) and value.size > _PART_CELLS
    }
    if not large:
        whole = _dumps(content)
        return [whole[at : at + _PART_BYTES] for at in range(0, len(whole), _PART_BYTES)]
    parts: list[bytes] = []
    for name, matrix in large.items():
        step = max(_PART_CELLS * len(matrix) // matrix.size, 1)
        opening = (b"]," if parts else b"{") + _dumps(name) + b":["
        for row in range(0, len(matrix), step):
            parts.append((b"," if row else opening) + _dumps(matrix[row : row + step])[1:-1])
    rest = {name: value for name, value in content.items() if name not in large}
    return [*parts, (b"]," if rest else b"]") + _dumps(rest)[1:]]


def _dumps(value: object) -> bytes:
    return orjson.dumps(value, option=orjson.OPT_SERIALIZE_NUMPY)
