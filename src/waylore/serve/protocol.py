"""uvicorn's HTTP/1.1, with limits on a request's head, long URLs, and no upgrades."""

import asyncio
from urllib.parse import unquote

import httptools
import orjson
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from waylore.serve.settings import KEEP_ALIVE_S, MOST_HEAD_BYTES, TRANSFER_S

_MOST_PARSED_URL_BYTES = 65_535
_LINGER_S = 2.0


class BoundedProtocol(HttpToolsProtocol):
    """uvicorn itself would keep a head of any size, and wait for it for ever."""

    _held_bytes = 0
    """Received since the parser last handed on a head or some of a body."""
    _timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._close_after(KEEP_ALIVE_S)

    def connection_lost(self, exc: Exception | None) -> None:
        self._close_after(None)
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        self._unset_keepalive_if_required()
        while data and (room := MOST_HEAD_BYTES - self._held_bytes):
            part, data = data[:room], data[room:]
            self._held_bytes += len(part)
            self._parse(part)
            if self.transport.is_closing():
                return
            if self._held_bytes == MOST_HEAD_BYTES:
                self._refuse()
        if self._timer is None and self.cycle.response_complete:
            self._close_after(TRANSFER_S)

    def on_headers_complete(self) -> None:
        if self.parser.should_upgrade():
            return
        self._held_bytes = 0
        if len(self.url) <= _MOST_PARSED_URL_BYTES:
            super().on_headers_complete()
        else:
            (path, _, query), self.url = self.url.partition(b"?"), b"/"
            super().on_headers_complete()  # the request's task starts only after this call
            self.scope["path"] = unquote(path.decode("latin-1"))
            self.scope["raw_path"], self.scope["query_string"] = path, query
        self._close_after(None)

    def on_body(self, body: bytes) -> None:
        self._held_bytes = 0
        super().on_body(body)

    def _parse(self, data: bytes) -> None:
        """Java's client offers HTTP/2 with each request, at which the parser would drop the body.

        Such a request is parsed again without the offer.
        """
        while True:
            try:
                self.parser.feed_data(data)
                return
            except httptools.HttpParserUpgrade as offer:
                kept = [b"%s: %s\r\n" % pair for pair in self.headers if pair[0] != b"upgrade"]
                if len(kept) == len(self.headers):  # CONNECT
                    break
                method, version = self.parser.get_method(), self.parser.get_http_version().encode()
                head = b"%s %s HTTP/%s\r\n%s\r\n" % (method, self.url, version, b"".join(kept))
                data, self.parser = head + data[offer.args[0] :], httptools.HttpRequestParser(self)
            except httptools.HttpParserError:
                break
        self.send_400_response("This is no HTTP/1.1 request.")

    def _should_upgrade(self) -> bool:
        """uvicorn then starts nothing for a request with an offer, and leaves it to `_parse`."""
        return True

    def _refuse(self) -> None:
        """The rest is read and dropped, since closing with data unread would lose the reply."""
        message = f"The URL and headers are over {MOST_HEAD_BYTES // 1000} kB. Send fewer points."
        body = orjson.dumps({"code": "TooBig", "message": message})
        self.transport.write(
            b"HTTP/1.1 414 URI Too Long\r\ncontent-type: application/json\r\nconnection: close\r\n"
            b"content-length: %d\r\n\r\n%s" % (len(body), body)
        )
        self._close_after(_LINGER_S)

    def _close_after(self, seconds: float | None) -> None:
        if self._timer is not None:
            self._timer.cancel()
        self._timer = (
            None if seconds is None else self.loop.call_later(seconds, self.transport.close)
        )
