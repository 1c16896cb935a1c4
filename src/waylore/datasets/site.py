"""A web server from which files come whole, or an error says why not."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path

import httpx2

from waylore._core.display import progress
from waylore.errors import InputError, UnavailableError
from waylore.language.settings import is_loopback

STALL_S = 60.0
_AS_STORED = {"Accept-Encoding": "identity"}  # or the stated length is not the file's
_ADVICE = "Nothing was saved. Try again later, or name another server with --mirror."


class RefusedError(UnavailableError):
    """The server says that it has no such file, or will not hand it over."""


class Site:
    """Requests to one server, and to wherever it redirects them."""

    def __init__(self, home: str, client: httpx2.Client) -> None:
        self.home, self._client = home, client

    @contextmanager
    def opened(
        self, url: httpx2.URL | str, method: str = "GET", *, compressed: bool = False
    ) -> Iterator[httpx2.Response]:
        """A successful reply that is not a web page, with its body still to be read."""
        headers = {} if compressed else _AS_STORED
        try:
            with self._client.stream(method, url, headers=headers) as reply:
                _check(reply)
                yield reply
        except httpx2.ReadTimeout as error:
            raise failure(url, f"nothing came for {STALL_S:g} s") from error
        except (httpx2.RemoteProtocolError, httpx2.ReadError) as error:
            raise failure(url, "the connection broke before the end") from error
        except (httpx2.HTTPError, httpx2.InvalidURL) as error:
            raise failure(url, str(error).rstrip(".") or "no connection") from error

    def read(self, url: httpx2.URL | str, most_bytes: int) -> bytes:
        """A small file."""
        with self.opened(url, compressed=True) as reply:
            return b"".join(_body(reply, most_bytes))

    def size(self, url: str) -> int | None:
        """A file's bytes, if the server will say."""
        try:
            with self.opened(url, "HEAD") as reply:
                return stated_bytes(reply)
        except UnavailableError:
            return None


@contextmanager
def connect(usual: str, mirror: str | None) -> Iterator[Site]:
    """A site or its mirror, through the environment's proxy unless it is on this machine."""
    home = usual if mirror is None else mirror
    try:
        url, local = httpx2.URL(home), is_loopback(home)
    except (httpx2.InvalidURL, TypeError, ValueError):
        url, local = httpx2.URL(), False
    if url.scheme not in ("http", "https") or not url.host or url.query or url.fragment:
        raise InputError("--mirror takes a web address, such as https://example.org/geofabrik.")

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
    reply: httpx2.Response, path: Path, mark: bytes, most_bytes: int, likely_bytes: int | None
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
    """The length of the body, which a server that streams it does not give."""
    length = reply.headers.get("Content-Length", "")
    return int(length) if length.isdecimal() else None


def failure(
    url: httpx2.URL | str, reason: str, kind: type[UnavailableError] = UnavailableError
) -> UnavailableError:
    """The error for a download, without any password or token that its address holds."""
    public = httpx2.URL(url).copy_with(userinfo=b"", query=None)
    return kind(f"Cannot download {public}: {reason}. {_ADVICE}")


def in_units(size: float) -> str:
    """Bytes, as people say them."""
    return f"{size / 1e9:.1f} GB" if size >= 1e9 else f"{size / 1e6:.{int(size < 1e7)}f} MB"


def _check(reply: httpx2.Response) -> None:
    if (status := reply.status_code) != 200:
        reason = f"the server answered {status} {httpx2.codes.get_reason_phrase(status)}".rstrip()
        raise failure(reply.url, reason, RefusedError if status in (403, 404) else UnavailableError)
    if reply.headers.get("Content-Type", "").lower().startswith("text/html"):
        raise failure(reply.url, "a web page came instead; this network may want you to sign in")


def _body(reply: httpx2.Response, most_bytes: int) -> Iterator[bytes]:
    too_large = failure(reply.url, f"it is larger than {in_units(most_bytes)}")
    if (stated_bytes(reply) or 0) > most_bytes:
        raise too_large
    count = 0
    for chunk in reply.iter_bytes():
        if (count := count + len(chunk)) > most_bytes:
            raise too_large
        yield chunk
