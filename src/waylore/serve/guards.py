"""Who may ask: the Host header, the origin of a browser's request, and the token."""

import base64
import hmac
import ipaddress
from collections.abc import Mapping
from contextlib import suppress
from functools import lru_cache

from waylore.serve.replies import RefusalError
from waylore.serve.settings import ServerSettings, is_loopback

_TOKEN_PREFIX = "/token/"
_CHALLENGE = {"www-authenticate": 'Basic realm="Waylore: any name, and the token as the password"'}


class Guard:
    """The checks on a request's headers, whose names are in lower case."""

    def __init__(self, settings: ServerSettings) -> None:
        self._token = None if settings.token is None else settings.token.encode()
        self._hosts = (settings.host.lower(), *settings.allowed_hosts)
        self._origins = {origin.encode() for origin in settings.allowed_origins}
        self._is_local = is_loopback(settings.host)
        # The check stops DNS rebinding, and so does a token. Other machines may use any name.
        self._checks_host = self._is_local or self._token is None or bool(settings.allowed_hosts)
        self._knows_host = lru_cache(64)(self._is_known_host)

    def check_caller(self, headers: Mapping[bytes, bytes]) -> None:
        """Refuse an unknown host name, and a request that another site's page makes."""
        host = headers.get(b"host", b"")
        if self._checks_host and not self._knows_host(host[:300]):
            raise RefusalError(
                403,
                "Forbidden",
                "The server does not know the name in the Host header. Call it by its address, "
                "or give it that name with its option allow-host.",
            )
        origin, site = headers.get(b"origin"), headers.get(b"sec-fetch-site")
        if site is None:  # no browser, or one on plain HTTP
            is_own = origin is None or origin.partition(b"://")[2] == host
        else:  # a link may be followed, but an image or a frame would only make work
            is_link = origin is None and headers.get(b"sec-fetch-dest") == b"document"
            is_own = site in (b"same-origin", b"none") or is_link
        if not is_own and self._origins.isdisjoint((origin, b"*")):
            raise RefusalError(
                403,
                "Forbidden",
                "Pages of other sites may call the server only if its option allow-origin names "
                "them.",
            )

    def has_token(self, headers: Mapping[bytes, bytes], in_path: str | None) -> bool:
        """Whether the request has the token, or none is needed."""
        if self._token is None:
            return True
        scheme, _, given = headers.get(b"authorization", b"").partition(b" ")
        if in_path is not None:
            given = in_path.encode(errors="replace")
        elif scheme.lower() == b"basic":
            with suppress(ValueError):
                given = base64.b64decode(given).partition(b":")[2]
        return hmac.compare_digest(given.strip(), self._token)

    def _is_known_host(self, header: bytes) -> bool:
        text = header.decode("latin-1").lower()
        name = text[1:].partition("]")[0] if text.startswith("[") else text.partition(":")[0]
        if name in self._hosts or is_loopback(name):
            return True
        try:
            ipaddress.ip_address(name)
        except ValueError:
            return False
        return not self._is_local


def without_token(path: str) -> tuple[str, str | None]:
    """A path, and any token before it. Some clients can set nothing but a base URL."""
    token = None
    if path.startswith(_TOKEN_PREFIX):
        token, slash, path = path.removeprefix(_TOKEN_PREFIX).partition("/")
        if not slash:
            return "", token
    return "/" + path.lstrip("/"), token  # a base URL that ends in a slash gives two


def unauthorized() -> RefusalError:
    """The refusal of a request without the token. A browser then asks its user for it."""
    return RefusalError(
        401,
        "Unauthorized",
        "Give the server's token as 'Authorization: Bearer TOKEN', as the password of basic "
        "authentication, or as /token/TOKEN before the path.",
        _CHALLENGE,
    )
