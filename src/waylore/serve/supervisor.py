"""The main process: it holds the socket, starts the workers and replaces any that dies.

Workers are spawned, since polars hangs in a fork. This process imports none of the library.
"""

import gc
import multiprocessing
import os
import signal
import socket
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from multiprocessing.connection import Connection, wait
from pathlib import Path
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

from waylore._core.options import check_count, listed
from waylore._core.threads import cores
from waylore._io.files import PathLike, as_path, temporary_file
from waylore._io.manifest import MANIFEST
from waylore.errors import InputError, UnavailableError, missing_extra
from waylore.serve.logs import server_log
from waylore.serve.settings import SHUTDOWN_S, TOKEN_VARIABLE, ServerSettings

if TYPE_CHECKING:
    from waylore.city import Profile

_PACKAGES = ("httptools", "orjson", "prometheus_client", "starlette", "swagger_ui", "uvicorn")
_RETRY_S = 5.0
"""The pause before another try, when a worker's replacement could not start."""


def run(
    city: PathLike,
    model: PathLike | Sequence[PathLike] = (),
    *,
    recent: PathLike | None = None,
    host: str = "127.0.0.1",
    port: int = 5000,
    workers: int = 1,
    jobs: int | None = None,
    open: bool = False,
    allow_host: str | Sequence[str] = (),
    allow_origin: str | Sequence[str] = (),
    profile: "Profile | None" = None,
    pois: PathLike | None = None,
    on_ready: Callable[[str], object] | None = None,
    **reading: Any,
) -> None:
    """Answer HTTP requests until SIGTERM or Ctrl-C. Call it under `if __name__ == "__main__":`.

    Args:
        city: The map's file.
        model: The folder of each task's model, or a folder of those. A replaced one is taken up.
        recent: A folder of finished trips, whose traffic adjusts travel times as files appear.
        host: The address to listen on. Any but a loopback one needs WAYLORE_TOKEN, or `open`.
        port: 0 picks a free one.
        workers: Processes.
        jobs: Threads in each for a large request; by default the workers share the cores.
        open: Answer anyone who can reach the address, with no token.
        allow_host: Further names by which clients may call the server.
        allow_origin: The sites whose pages may call it, such as "https://example.org".
        profile: As for `read_city`; by default that of the models.
        pois: As for `read_city`.
        on_ready: Called with the server's URL once every worker answers.
        reading: Keywords of `read_trips`, for the recent trips.
    """
    check_count("workers", workers, 1)
    settings = ServerSettings(
        as_path(city, "map"),
        tuple(found for one in listed(model) for found in _models_in(as_path(one, "model"))),
        None if recent is None else as_path(recent, "folder of recent trips"),
        reading,
        profile,
        None if pois is None else as_path(pois, "POI layer"),
        host,
        port,
        workers,
        max(cores() // workers, 1) if jobs is None else jobs,
        os.environ.get(TOKEN_VARIABLE),
        open,
        tuple(name.lower() for name in listed(allow_host)),
        tuple(origin.lower().removesuffix("/") for origin in listed(allow_origin)),
    )
    if not all(map(find_spec, _PACKAGES)):
        raise missing_extra("serve", "The server needs")
    with _bound(settings) as listener, temporary_file("serve") as folder, _stop_signals() as stop:
        folder.mkdir()
        server_log.info("Loading the map and the models. A first start also compiles, for minutes.")
        pool = _Workers(settings, listener, folder, stop)
        try:
            if pool.start():
                address, port = listener.getsockname()[:2]
                if on_ready is not None:
                    on_ready(f"http://{f'[{address}]' if ':' in address else address}:{port}")
                pool.keep_alive()
        finally:
            listener.close()
            pool.stop()


def _models_in(folder: Path) -> list[Path]:
    """The folder itself, or the models in it, as `analyze` writes them."""
    inside = [] if (folder / MANIFEST).exists() else sorted(folder.glob(f"[!.]*/{MANIFEST}"))
    return [manifest.parent for manifest in inside] or [folder]


def _bound(settings: ServerSettings) -> socket.socket:
    """A socket that refuses connections until the first worker is ready and listens on it."""
    host, port = settings.host, settings.port
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        family, kind, protocol, _, address = min(found)  # IPv4 first, as for localhost
        listener = socket.socket(family, kind, protocol)
    except (OSError, UnicodeError) as error:
        raise InputError(f"`host=` takes an address of this machine, not {host!r}.") from error
    try:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except OSError as error:
        listener.close()
        raise InputError(
            f"Cannot listen on {host}, port {port}: {error.strerror}. Choose another `port=` or "
            "`host=`."
        ) from error
    return listener


@contextmanager
def _stop_signals() -> Iterator[threading.Event]:
    stop, numbers = threading.Event(), [signal.SIGINT, signal.SIGTERM]
    if threading.current_thread() is not threading.main_thread():
        numbers = []
    before = {number: signal.signal(number, lambda *_: stop.set()) for number in numbers}
    try:
        yield stop
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


class _WorkerProcess:
    """A worker, and the pipe on which it sends None when it is ready, or else its error."""

    def __init__(self, settings: ServerSettings, listener: socket.socket, folder: Path) -> None:
        context = multiprocessing.get_context("spawn")
        self.pipe, theirs = context.Pipe(duplex=False)
        self.process = context.Process(target=_work, args=(settings, listener, folder, theirs))
        self.process.start()
        theirs.close()
        self.is_ready = False

    def receive(self) -> Exception | None:
        """Its next message. The pipe of a dead worker has ended, which is an error too."""
        try:
            error: Exception | None = self.pipe.recv()
        except EOFError:
            self.process.join()
            code = self.process.exitcode or 0
            how = f"was killed by signal {-code}" if code < 0 else f"ended with code {code}"
            return UnavailableError(f"Worker {self.process.pid} {how}.")
        self.is_ready = error is None
        return error


def _work(
    settings: ServerSettings, listener: socket.socket, folder: Path, pipe: Connection
) -> None:
    gc.disable()  # until it is ready
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches all; the main process decides
    os.environ["PROMETHEUS_MULTIPROC_DIR"] = str(folder)  # these are read on import
    for name in ("POLARS_MAX_THREADS", "OMP_NUM_THREADS"):
        os.environ.setdefault(name, str(settings.jobs))
    threading.Thread(target=_end_with_parent, daemon=True).start()
    resolve_name("waylore.serve.worker:work")(settings, listener, folder, pipe)


def _end_with_parent() -> None:
    """An orphan would hold the port for ever."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os.kill(os.getpid(), signal.SIGTERM)


class _Workers:
    def __init__(
        self, settings: ServerSettings, listener: socket.socket, folder: Path, stop: threading.Event
    ) -> None:
        self._settings, self._listener, self._folder, self._stop = settings, listener, folder, stop
        self._running: list[_WorkerProcess] = []

    def start(self) -> bool:
        """Whether all became ready before a signal to stop. Raises a worker's error."""
        self._fill()
        while not self._stop.is_set() and not all(one.is_ready for one in self._running):
            for _, error in self._failures():
                raise error
        return not self._stop.is_set()

    def keep_alive(self) -> None:
        retry_at = 0.0
        while not self._stop.is_set():
            for worker, error in self._failures():
                from prometheus_client.multiprocess import mark_process_dead

                server_log.warning("%s Starting another.", error)
                worker.process.join()
                self._running.remove(worker)
                mark_process_dead(worker.process.pid, str(self._folder))  # type: ignore[no-untyped-call]
                if not worker.is_ready:
                    retry_at = time.monotonic() + _RETRY_S
            if time.monotonic() >= retry_at and not self._stop.is_set():
                self._fill()

    def stop(self) -> None:
        deadline = time.monotonic() + SHUTDOWN_S + 2
        for worker in self._running:
            worker.process.terminate()
        for worker in self._running:
            worker.process.join(max(deadline - time.monotonic(), 0))
            with suppress(OSError):
                worker.process.kill()

    def _fill(self) -> None:
        while len(self._running) < self._settings.workers:
            self._running.append(_WorkerProcess(self._settings, self._listener, self._folder))

    def _failures(self) -> Iterator[tuple[_WorkerProcess, Exception]]:
        """Those of the next tenth of a second."""
        readable = wait([worker.pipe for worker in self._running], timeout=0.1)
        for worker in [one for one in self._running if one.pipe in readable]:
            if (error := worker.receive()) is not None and not self._stop.is_set():
                yield worker, error
