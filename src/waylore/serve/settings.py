"""What a server is started with, and its limits."""

import ipaddress
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from waylore._core.options import check_count
from waylore.errors import InputError

if TYPE_CHECKING:
    from waylore.city import Profile

TOKEN_VARIABLE = "WAYLORE_TOKEN"
MOST_HEAD_BYTES = 256_000
"""The URL and the headers. OSRM's coordinates are in the URL."""
MOST_BODY_BYTES = 2_000_000
TRANSFER_S = 30.0
"""For a client to send a request's head or its body, or to take a large reply."""
KEEP_ALIVE_S = 75
"""Longer than the 60 s of nginx's and AWS's pools, so that they close an idle connection first."""
SHUTDOWN_S = 25
"""For requests to finish after SIGTERM. Kubernetes kills a process after 30 s."""

_TOKEN = re.compile(r"[\w.~+=-]{16,}", re.ASCII)
_HOST_NAME = re.compile(r"[\w.-]+", re.ASCII)
_ORIGIN = re.compile(r"\*|[a-z][a-z0-9+.-]*://([\w.-]+|\[[0-9a-f:]+\])(:\d+)?", re.ASCII)


@dataclass(frozen=True)
class ServerSettings:
    """The validated keywords of `run`. Each worker gets a copy."""

    map: Path
    models: tuple[Path, ...] = ()
    recent: Path | None = None
    reading: Mapping[str, Any] = field(default_factory=dict)
    """Keywords of `read_trips`, for the recent trips."""
    profile: "Profile | None" = None
    pois: Path | None = None
    host: str = "127.0.0.1"
    port: int = 5000
    workers: int = 1
    jobs: int = 1
    token: str | None = field(default=None, repr=False)
    no_token: bool = False
    allowed_hosts: tuple[str, ...] = ()
    allowed_origins: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        check_count("jobs", self.jobs, 1)
        if not 0 <= self.port <= 65_535:
            raise InputError(f"`port=` takes a number up to 65535, not {self.port}.")
        if self.recent is not None and not self.recent.is_dir():
            raise InputError(f"`recent=` takes a folder to watch, and {self.recent} is not one.")
        for name in self.allowed_hosts:
            if not _HOST_NAME.fullmatch(name):
                raise InputError(
                    f"`allow_host=` takes a name alone, such as eta.example.org; not {name!r}."
                )
        for origin in self.allowed_origins:
            if not _ORIGIN.fullmatch(origin):
                raise InputError(
                    f"`allow_origin=` takes an origin, such as https://example.org; not {origin!r}."
                )
        self._check_token()

    def _check_token(self) -> None:
        if self.token is None:
            if not self.no_token and not is_loopback(self.host):
                raise InputError(
                    f"On {self.host or 'every address'}, other machines could ask this server. Put "
                    f"a secret in {TOKEN_VARIABLE}, or pass `open=True` to answer anyone."
                )
        elif self.no_token:
            raise InputError(f"`open=True` asks for no token, but {TOKEN_VARIABLE} is set.")
        elif not _TOKEN.fullmatch(self.token):
            raise InputError(
                f"{TOKEN_VARIABLE} must be 16 or more letters, digits or ._~+=- signs, so that it "
                "fits in a URL. `openssl rand -hex 16` makes one."
            )


def is_loopback(host: str) -> bool:
    """Whether a name or address means this machine alone."""
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False
