"""A loopback server that stands in for UCI and Geofabrik, and can misbehave."""

import threading
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


@dataclass
class Reply:
    body: bytes = b""
    status: int = 200
    headers: dict = field(default_factory=dict)
    framing: str = "length"  # or "chunked", or "close"
    stated: int | None = None
    cut: int | None = None
    stall: bool = False
    then: object = None


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_GET(self):
        server = self.server
        server.seen.append((self.command, self.path, dict(self.headers)))
        reply = server.files.get(self.path, Reply(status=404))
        reply = Reply(reply) if isinstance(reply, bytes) else reply
        self.send_response(reply.status)
        framing = {
            "length": {"Content-Length": str(reply.stated or len(reply.body))},
            "chunked": {"Transfer-Encoding": "chunked"},
            "close": {},
        }[reply.framing]
        for header in {"Connection": "close", **framing, **reply.headers}.items():
            self.send_header(*header)
        self.end_headers()
        if self.command == "HEAD":
            return
        if reply.then:
            reply.then()
        body = reply.body
        if reply.framing == "chunked":
            body = b"%x\r\n%b\r\n0\r\n\r\n" % (len(body), body)
        with suppress(OSError):
            self.wfile.write(body[: reply.cut])
        if reply.stall:
            server.over.wait()

    do_HEAD = do_GET  # noqa: N815

    def log_message(self, *_):
        pass


@contextmanager
def serving(files):
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.files, server.seen, server.over = files, [], threading.Event()
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.over.set()
            server.shutdown()
