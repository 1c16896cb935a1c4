"""HTTP downloads that either complete or raise a clear error, and where they are saved."""

import hashlib
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

import httpx2

from waylore._core.display import progress
from waylore._io.files import PathLike, as_path, whole_file
from waylore.errors import InputError, OutputError, UnavailableError
from waylore.language.settings import is_loopback

STALL_S = 60.0


class RefusedError(UnavailableError):
    """The server answered 403 or 404."""


class Site:
    """An HTTP client for one server and its redirects."""

    def __init__(self, home: str, client: httpx2.Client) -> None:
        self.home, self._client = home, client

    @contextmanager
    def opened(
        self, url: httpx2.URL | str, method: str = "GET", *, compressed: bool = False
    ) -> Iterator[httpx2.Response]:
        """Stream a successful response that is not an HTML page."""
        # With compression, the stated length would not be the file's.
        headers = {} if compressed else {"Accept-Encoding": "identity"}
        try:
            with self._client.stream(method, url, headers=headers) as reply:
                if (status := reply.status_code) != 200:
                    answer = f"{status} {httpx2.codes.get_reason_phrase(status)}".rstrip()
                    kind = RefusedError if status in (403, 404) else UnavailableError
                    raise failure(reply.url, f"the server answered {answer}", kind)
                if reply.headers.get("Content-Type", "").lower().startswith("text/html"):
                    reason = "a web page came instead; this network may want you to sign in"
                    raise failure(reply.url, reason)
                yield reply
        except httpx2.ReadTimeout as error:
            raise failure(url, f"nothing came for {STALL_S:g} s") from error
        except (httpx2.RemoteProtocolError, httpx2.ReadError) as error:
            raise failure(url, "the connection broke before the end") from error
        except (httpx2.HTTPError, httpx2.InvalidURL) as error:
            raise failure(url, str(error).rstrip(".") or "no connection") from error

    def read(self, url: httpx2.URL | str, most_bytes: int) -> bytes:
        """Fetch a small file into memory."""
        with self.opened(url, compressed=True) as reply:
            return b"".join(_body(reply, most_bytes))

    def size(self, url: str) -> int | None:
        """A file's size in bytes, if the server states it."""
        try:
            with self.opened(url, "HEAD") as reply:
                return stated_bytes(reply)
        except UnavailableError:
            return None


@contextmanager
def connect(usual: str, mirror: str | None) -> Iterator[Site]:
    """Connect to a site or its mirror, through the environment's proxy unless it is local."""
    home = usual if mirror is None else mirror
    try:
        url, local = httpx2.URL(home), is_loopback(home)
    except (httpx2.InvalidURL, TypeError, ValueError):
        url, local = httpx2.URL(), False
    if url.scheme not in ("http", "https") or not url.host or url.query or url.fragment:
        raise InputError("`mirror=` takes a web address, such as https://example.org/geofabrik.")

    def stay_encrypted(request: httpx2.Request) -> None:
        if url.scheme == "https" and request.url.scheme != "https":
            raise failure(home, "it redirects to an unencrypted address")

    try:
        client = httpx2.Client(
            headers={"User-Agent": f"waylore/{version('waylore')}"},
            timeout=STALL_S,
            follow_redirects=True,
            trust_env=not local,
            event_hooks={"request": [stay_encrypted]},
        )
    except (ImportError, ValueError, httpx2.InvalidURL) as error:
        raise UnavailableError(
            "Cannot use the proxy in HTTPS_PROXY, HTTP_PROXY or ALL_PROXY. It must be a web "
            "address; a SOCKS one needs `pip install socksio`."
        ) from error
    with client:
        yield Site(str(url).rstrip("/"), client)


def save(
    reply: httpx2.Response, path: Path, mark: bytes, most_bytes: int, likely_bytes: int = 0
) -> str:
    """Write the body of a file that has `mark` among its first bytes, and return its MD5."""
    digest, start = hashlib.md5(usedforsecurity=False), b""
    total = stated_bytes(reply) or likely_bytes or most_bytes
    with path.open("wb") as file, progress("Downloading", total) as advance:
        for chunk in _body(reply, most_bytes):
            start += chunk[: 16 - len(start)]
            if len(start) == 16 and mark not in start:
                break
            file.write(chunk)
            digest.update(chunk)
            advance(len(chunk))
    if mark not in start:
        raise failure(reply.url, "what came is another kind of file")
    return digest.hexdigest()


def stated_bytes(reply: httpx2.Response) -> int | None:
    """The Content-Length, which a chunked response does not have."""
    length = reply.headers.get("Content-Length", "")
    return int(length) if length.isdecimal() else None


def failure(
    url: httpx2.URL | str, reason: str, kind: type[UnavailableError] = UnavailableError
) -> UnavailableError:
    """The error for a download, without any password or token that its address holds."""
    public = httpx2.URL(url).copy_with(userinfo=b"", query=None)
    advice = "Nothing was saved. Try again later, or name another server with `mirror=`."
    return kind(f"Cannot download {public}: {reason}. {advice}")


def as_size(size: float) -> str:
    """A size in MB or GB."""
    return f"{size / 1e9:.1f} GB" if size >= 1e9 else f"{size / 1e6:.{int(size < 1e7)}f} MB"


def _body(reply: httpx2.Response, most_bytes: int) -> Iterator[bytes]:
    too_large = failure(reply.url, f"it is larger than {as_size(most_bytes)}")
    if (stated_bytes(reply) or 0) > most_bytes:
        raise too_large
    count = 0
    for chunk in reply.iter_bytes():
        if (count := count + len(chunk)) > most_bytes:
            raise too_large
        yield chunk


class OutputFile(NamedTuple):
    """The file that a download is saved as. It may be replaced only if the user named it."""

    path: Path
    named: bool

    @classmethod
    def of(cls, output: PathLike | None, usual_name: str) -> "OutputFile":
        """The named file, or the usual name in the named folder or the current one."""
        path = as_path("." if output is None else output, "output")
        if path.is_dir() or not (path.suffix or path.exists()):
            target = cls(path / usual_name, named=False)
        elif path.suffix.lower() == (suffix := Path(usual_name).suffix):
            target = cls(path, named=True)
        else:
            raise OutputError(f"Name a folder, or a file that ends in {suffix}; not {output}.")
        target._check_free()
        return target

    @contextmanager
    def staged(self, room_bytes: int) -> Iterator[Path]:
        """Yield a temporary path, after checking that its disk has `room_bytes` free."""
        with whole_file(self.path) as staged:
            if (free := shutil.disk_usage(staged.parent).free) < room_bytes:
                raise OutputError(
                    f"{self.path} needs {as_size(room_bytes)}, and its disk has {as_size(free)} "
                    "free. Make room, or write somewhere else."
                )
            yield staged
            self._check_free()  # the file may have appeared during the download

    def _check_free(self) -> None:
        if not self.named and os.path.lexists(self.path):
            raise OutputError(
                f"{self.path} is there already. To replace it, name it with `output=`."
            )
