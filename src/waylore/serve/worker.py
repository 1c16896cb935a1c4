"""One worker process: it loads the map and the models, warms them up, and runs uvicorn."""

import gc
import socket
import sys
import threading
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path

import orjson
import uvicorn
from tqdm import tqdm

from waylore._core.threads import JOBS
from waylore.errors import WayloreError
from waylore.serve import answers, metrics
from waylore.serve.app import Application
from waylore.serve.catalog import Catalog, Snapshot
from waylore.serve.examples import example_bodies, example_line
from waylore.serve.logs import configure_logs
from waylore.serve.protocol import BoundedProtocol
from waylore.serve.replies import RefusalError
from waylore.serve.settings import KEEP_ALIVE_S, SHUTDOWN_S, ServerSettings

_MOST_CONNECTIONS = 4096
_CONNECTION_AGE_S = 30
"""Clients then connect anew, so that a worker that replaced a dead one gets its share."""
_LAST_REQUESTS_S = 1
"""After SIGTERM, the time for requests that are on their way over open connections."""


def work(settings: ServerSettings, listener: socket.socket, folder: Path, pipe: Connection) -> None:
    """Serve until SIGTERM. `folder` is shared by the workers, and goes when the server stops."""
    configure_logs()
    tqdm.set_lock(threading.RLock())  # its own is a semaphore, which would be reported as leaked
    JOBS.set(settings.jobs)
    try:
        catalog = Catalog(settings, folder)
        app = Application(settings, catalog)
        _warm_up(catalog.current)
        listener.listen()  # which fails if another program has taken the port meanwhile
    except (WayloreError, OSError) as error:
        pipe.send(error)
        return
    # A full collection of all that the imports made would pause every request for 0.1 s.
    gc.freeze()
    gc.enable()
    # A small request gives up the GIL several times, and would wait 5 ms to get it back each time.
    sys.setswitchinterval(0.0002)
    _allow_files(2 * _MOST_CONNECTIONS)
    threading.Thread(target=catalog.watch, daemon=True).start()
    config = uvicorn.Config(
        app.asgi,
        interface="asgi3",
        http=BoundedProtocol,
        ws="none",
        lifespan="off",
        log_config=None,
        access_log=False,
        proxy_headers=False,
        server_header=False,
        workers=1,
        limit_concurrency=_MOST_CONNECTIONS,
        limit_connection_max_age=_CONNECTION_AGE_S,
        timeout_keep_alive=KEEP_ALIVE_S,
        timeout_lame_duck=_LAST_REQUESTS_S,
        timeout_graceful_shutdown=SHUTDOWN_S,
    )
    _WorkerServer(config, pipe).run([listener])


def _warm_up(snapshot: Snapshot) -> None:
    """Ask each form of question, about two trips, since one alone would skip the reader."""
    for task, bodies in example_bodies(snapshot, example_line(snapshot.planner)).items():
        for body in bodies.values():
            trips = [body["trips"][0] | {"trip_id": number} for number in range(2)]
            with suppress(RefusalError):  # the model may belong to another part of the map
                answers.predict(snapshot, task, orjson.dumps(body | {"trips": trips}))


def _allow_files(count: int) -> None:
    """The usual limit of 1,024 open files would drop connections that could have got a 503."""
    if sys.platform != "win32":
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        if 0 <= soft < count:
            resource.setrlimit(resource.RLIMIT_NOFILE, (hard if 0 <= hard < count else count, hard))


class _WorkerServer(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, pipe: Connection) -> None:
        super().__init__(config)
        self._pipe = pipe

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        metrics.WORKERS.set(1)
        self._pipe.send(None)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        for server in self.servers:  # first, so that no connection is accepted and then dropped
            server.close()
        await super().shutdown(sockets)
