"""The ASGI application: it checks the caller, picks the handler and counts the request."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from functools import cache, partial
from typing import NamedTuple
from urllib.parse import quote

from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import HTMLResponse, RedirectResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from waylore.serve import answers, metrics, openapi, page
from waylore.serve.catalog import Catalog
from waylore.serve.guards import Guard, unauthorized, without_token
from waylore.serve.logs import server_log
from waylore.serve.osrm import SERVICES
from waylore.serve.queues import MOST_WAIT_S, WorkQueue, run_inline
from waylore.serve.replies import JsonReply, RefusalError
from waylore.serve.settings import MOST_BODY_BYTES, TRANSFER_S, ServerSettings

_PREDICT = "/v1/predict/"
_MEDIUM_BYTES = 4_096
"""A longer request, of more than about 60 fixes in JSON or 200 points in a URL, is a large one."""
_POLYLINE_PACKING = 5
"""An encoded polyline holds about this many points in the bytes of one written out."""
_GET, _POST = ("GET", "HEAD"), ("POST",)


class _Endpoint(NamedTuple):
    label: str
    """Its name in the metrics and the log."""
    handler: Callable[[Scope, Receive, Send], Awaitable[None]]
    methods: tuple[str, ...] = _GET


class Application:
    """Answers with the catalog's current snapshot. `asgi` is what a server runs."""

    def __init__(self, settings: ServerSettings, catalog: Catalog) -> None:
        self._catalog, self._guard = catalog, Guard(settings)
        self._medium = WorkQueue(threads=2, places=128, most_wait_s=MOST_WAIT_S, jobs=1)
        self._large = WorkQueue(threads=1, places=8, most_wait_s=10, jobs=settings.jobs)
        self._areas = WorkQueue(threads=1, places=64, most_wait_s=10, jobs=1)
        city, has_token = catalog.current.planner.city, settings.token is not None
        documents: dict[str, Callable[[], ASGIApp]] = {
            "/": lambda: HTMLResponse(page.page(city), headers=page.HEADERS),
            "/openapi.json": lambda: JsonReply(openapi.document(catalog.current, has_token)),
            "/docs": openapi.docs_page,
            **{f"/docs/{name}": partial(openapi.docs_file, name) for name in openapi.FILES},
        }
        self._paths = {
            "/health": _Endpoint("health", self._health),
            "/metrics": _Endpoint("metrics", _metrics),
            "/v1/isochrones": _Endpoint("isochrones", self._isochrones),
            **{
                _PREDICT + task: _Endpoint(f"predict/{task}", partial(self._predict, task), _POST)
                for task in catalog.current.models
            },
            **{
                path: _Endpoint("page", partial(self._document, cache(build)))
                for path, build in documents.items()
            },
        }
        self._services = {name: _Endpoint(name, self._osrm) for name in SERVICES}
        # OSRM has these too, so they are refused by name.
        self._services |= dict.fromkeys(("trip", "tile"), _Endpoint("other", self._osrm))
        self.asgi: ASGIApp = self._measured
        if settings.allowed_origins:
            self.asgi = CORSMiddleware(
                self._measured,
                allow_origins=settings.allowed_origins,
                allow_methods=("GET", "POST"),
                allow_headers=("authorization",),
                allow_private_network=True,
            )

    async def _measured(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Count each request, and turn each failure into a reply."""
        began, status = time.perf_counter(), 0

        async def noting_status(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        path, token = without_token(scope["path"])
        scope["path"] = path
        endpoint = self._services.get(path[1:12].partition("/")[0]) or self._paths.get(path)
        label = "other" if endpoint is None else endpoint.label
        try:
            await self._handler(scope, endpoint, token)(scope, receive, noting_status)
        except asyncio.CancelledError:
            raise
        except BaseException as error:  # a panic in polars is no Exception
            reply = _as_refusal(error, label).reply()
            if not status:
                await reply(scope, receive, noting_status)
        metrics.observe(label, status, time.perf_counter() - began)

    def _handler(self, scope: Scope, endpoint: _Endpoint | None, token: str | None) -> ASGIApp:
        headers = dict(scope["headers"])
        self._guard.check_caller(headers)
        if not self._guard.has_token(headers, token):
            if scope["path"] != "/health":
                raise unauthorized()
            return JsonReply({"status": "ok"})  # for a load balancer
        if token and not scope["path"]:  # the page's addresses are relative
            return RedirectResponse(f"./{quote(token)}/")
        if endpoint is None:
            if scope["path"].startswith(_PREDICT):
                tasks = ", ".join(self._catalog.current.models)
                raise RefusalError(404, "NoModel", f"The server has models for {tasks}.")
            raise RefusalError(404, "InvalidUrl", "There is no such path. /docs lists them.")
        if scope["method"] not in endpoint.methods:
            message = f"This path takes {endpoint.methods[0]} requests."
            raise RefusalError(405, "InvalidUrl", message, {"allow": ", ".join(endpoint.methods)})
        return endpoint.handler

    async def _osrm(self, scope: Scope, receive: Receive, send: Send) -> None:
        services, path = self._catalog.current.services, scope["path"]
        query = scope["query_string"].decode("latin-1")

        def work() -> JsonReply:
            status, content = services.answer(path, query)
            return JsonReply(content, status)

        # In one turn, since `services` keeps only the last request that it has parsed.
        if reply := await run_inline(lambda: None if services.is_large(path, query) else work()):
            await reply(scope, receive, send)
            return
        packing = _POLYLINE_PACKING if "/polyline" in path else 1
        with (queue := self._queue(packing * len(path) + len(query))):
            await (await queue.run(work))(scope, receive, send)

    async def _predict(self, task: str, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["query_string"]:
            raise RefusalError(400, "InvalidQuery", "Put the options in the body, beside trips.")
        request = Request(scope, receive)
        stated = int(request.headers.get("content-length", 0))  # a chunked body states none
        if stated > MOST_BODY_BYTES:
            raise _too_big()
        with self._queue(stated):
            body = await _body(request)
        with (queue := self._queue(len(body))):
            work = partial(answers.predict, self._catalog.current, task, body)
            await (await queue.run(work))(scope, receive, send)

    async def _isochrones(self, scope: Scope, receive: Receive, send: Send) -> None:
        query = scope["query_string"].decode("latin-1")
        with self._areas:
            work = partial(answers.isochrones, self._catalog.current, query)
            await (await self._areas.run(work))(scope, receive, send)

    def _queue(self, request_bytes: int) -> WorkQueue:
        return self._medium if request_bytes <= _MEDIUM_BYTES else self._large

    async def _health(self, scope: Scope, receive: Receive, send: Send) -> None:
        now = self._catalog.current
        models = {
            task: {"engine": served.model.engine, "version": served.version}
            for task, served in now.models.items()
        }
        health = {"status": "ok", "models": models, "recent_trips": now.recent_trips}
        await JsonReply(health)(scope, receive, send)

    async def _document(
        self, build: Callable[[], ASGIApp], scope: Scope, receive: Receive, send: Send
    ) -> None:
        with self._medium:
            await (await self._medium.run(build))(scope, receive, send)


async def _metrics(scope: Scope, receive: Receive, send: Send) -> None:
    """In no queue, since the metrics matter most under overload."""
    text = await run_inline(metrics.exposition)
    await Response(text, media_type=CONTENT_TYPE_PLAIN_0_0_4)(scope, receive, send)


async def _body(request: Request) -> bytes:
    body = bytearray()
    async with asyncio.timeout(TRANSFER_S):
        async for part in request.stream():
            body += part
            if len(body) > MOST_BODY_BYTES:
                raise _too_big()
    return bytes(body)


def _too_big() -> RefusalError:
    message = f"The body is over {MOST_BODY_BYTES // 10**6} MB. Send fewer trips at a time."
    return RefusalError(413, "TooBig", message)


def _as_refusal(error: BaseException, label: str) -> RefusalError:
    if isinstance(error, RefusalError):
        return error
    if isinstance(error, TimeoutError | ClientDisconnect):
        return RefusalError(408, "Timeout", "The body did not arrive.", {"connection": "close"})
    server_log.error("A request to %s failed.", label, exc_info=error)
    return RefusalError(500, "InternalError", "The server failed. Its log says where.")
