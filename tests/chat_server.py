"""A scripted OpenAI-compatible server on loopback.

    with ChatServer(lambda call: '{"minutes": 7}') as server:
        Chat(ChatSettings(llm="scripted", base_url=server.url))
    server.calls[0].text

A script takes a `Call` and returns the model's text, a dict (sent as the JSON text of the reply),
or a `Response`: see `completion`, `error` and `hang`. A list of those is played in order.
"""

import json
import threading
from collections import Counter
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from waylore.language.truncation import PROBE


@dataclass
class Call:
    body: dict
    headers: dict
    attempt: int  # 1 for the first time that these messages arrive

    @property
    def parts(self):
        contents = (message["content"] for message in self.body["messages"])
        return [
            part
            for content in contents
            for part in ([{"text": content}] if isinstance(content, str) else content)
        ]

    @property
    def text(self):
        return "\n".join(part["text"] for part in self.parts if "text" in part)

    @property
    def pictures(self):
        return [part["image_url"]["url"] for part in self.parts if "image_url" in part]


@dataclass
class Response:
    body: object  # bytes go as they are
    status: int = 200
    headers: dict = field(default_factory=dict)
    delay_s: float = 0.0


def completion(content, *, finish="stop", refusal=None, prompt_tokens=None, delay_s=0.0):
    """A 200. Unless `prompt_tokens` is given, the server counts them itself."""
    message = {"role": "assistant", "content": content, "refusal": refusal}
    usage = {"prompt_tokens": prompt_tokens, "completion_tokens": len(content or "") // 4 + 1}
    choice = {"index": 0, "message": message, "finish_reason": finish}
    return Response({"choices": [choice], "usage": usage}, delay_s=delay_s)


def error(status, message="Something went wrong.", **fields):
    """An error in OpenAI's form, which asks for only a moment's pause before a retry."""
    return Response({"error": {"message": message, **fields}}, status, {"retry-after-ms": "1"})


def hang(seconds=60):
    """Silence until the client gives up or the server closes."""
    return Response(b"", 504, delay_s=seconds)


def batch_output(request_file, script):
    """The lines that the Batch API would give for a file of requests."""
    lines = []
    for line in request_file.read_text().splitlines():
        row = json.loads(line)
        call = Call(row["body"], {}, 1)
        response = _response(script(call), call, 800)
        outcome = {"status_code": response.status, "body": response.body}
        lines.append(json.dumps({"custom_id": row["custom_id"], "response": outcome}) + "\n")
    return lines


def _response(said, call, picture_tokens, context=None):
    if not isinstance(said, Response):
        said = completion(said if isinstance(said, str) else json.dumps(said))
    if not isinstance(said.body, dict) or "usage" not in said.body:
        return said
    usage = dict(said.body["usage"])
    if usage["prompt_tokens"] is None:
        tokens = len(call.text) // 2 + 5 + picture_tokens * len(call.pictures)
        while context and tokens > context:  # as Ollama does, a picture at a time
            tokens -= picture_tokens
        usage["prompt_tokens"] = tokens
    body = said.body | {"usage": usage, "model": call.body["model"]}
    return Response(body, said.status, said.headers, said.delay_s)


class ChatServer:
    """`calls` holds what arrived, but for the client's measuring `probes`."""

    def __init__(self, script, picture_tokens=800, context=None, route="/v1/chat/completions"):
        if isinstance(script, list):
            lines = iter(script)
            script = lambda call: next(lines)  # noqa: E731
        self.script, self.picture_tokens, self.context = script, picture_tokens, context
        self.calls, self.probes, self.most_at_once = [], [], 0
        self._at_once, self._seen = 0, Counter()
        self._lock, self._closed = threading.Lock(), threading.Event()
        self._http = _Server(("127.0.0.1", 0), _Handler)
        self._http.respond, self._http.route = self._respond, route
        self.url = f"http://127.0.0.1:{self._http.server_port}/v1"

    def __enter__(self):
        threading.Thread(target=self._http.serve_forever, args=[0.01], daemon=True).start()
        return self

    def __exit__(self, *_):
        self._closed.set()
        self._http.shutdown()
        self._http.server_close()

    def _respond(self, body, headers):
        with self._lock:
            key = hash(json.dumps(body["messages"]))
            self._seen[key] += 1
            call = Call(body, headers, self._seen[key])
            (self.probes if call.text == PROBE else self.calls).append(call)
            self._at_once += 1
            self.most_at_once = max(self.most_at_once, self._at_once)
        said = "OK" if call.text == PROBE else self.script(call)
        response = _response(said, call, self.picture_tokens, self.context)
        self._closed.wait(response.delay_s)
        with self._lock:
            self._at_once -= 1
        return response


class _Server(ThreadingHTTPServer):
    request_queue_size = 128


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        try:
            length = int(self.headers["content-length"])
            if len(raw := self.rfile.read(length)) < length:
                return
            headers = {name.lower(): value for name, value in self.headers.items()}
            response = error(404, "Not found")
            if self.path == self.server.route:
                response = self.server.respond(json.loads(raw), headers)
            body = response.body
            data = body if isinstance(body, bytes) else json.dumps(body).encode()
            self.send_response(response.status)
            fixed = {"content-type": "application/json", "content-length": len(data)}
            for name, value in (fixed | response.headers).items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(data)
        except ConnectionError:  # the client timed out, or was killed
            pass

    def log_message(self, *_):
        pass
