"""What goes inside a page so that it needs nothing else: styles, scripts, data, and the policy."""

import base64
import gzip
import hashlib
import json
import re
from collections.abc import Sequence
from importlib.resources import files
from typing import Any, NamedTuple

_MAP_SCRIPTS = ("dom", "data", "painter", "atlas", "explorer")
_POLICY = (
    "default-src 'none'; base-uri 'none'; form-action 'none'; img-src data:; "
    "style-src 'unsafe-inline'; script-src {}"
)


class Assets(NamedTuple):
    """Only `data` comes from the user, and it is in base 64."""

    styles: str
    scripts: Sequence[str] = ()
    data: str = ""

    @classmethod
    def plain(cls, *styles: str) -> "Assets":
        """For a page with no script."""
        return cls("".join(_own(f"styles/{name}.css") for name in ("page", *styles)))

    @classmethod
    def with_map(cls, scripts: Sequence[str], data: dict[str, Any]) -> "Assets":
        """For a page whose map these scripts fill with this data."""
        ours = "\n".join(_own(f"scripts/{name}.js") for name in (*_MAP_SCRIPTS, *scripts))
        text = json.dumps(data, separators=(",", ":"), allow_nan=False)
        return cls(
            _leaflet("leaflet.css") + cls.plain("charts", "map").styles,
            [_leaflet("leaflet.js"), ours],
            base64.b64encode(gzip.compress(text.encode(), 4, mtime=0)).decode(),
        )

    @property
    def policy(self) -> str:
        """A Content-Security-Policy that allows no request, and no script but these."""
        digests = (hashlib.sha256(script.encode()).digest() for script in self.scripts)
        allowed = " ".join(f"'sha256-{base64.b64encode(digest).decode()}'" for digest in digests)
        return _POLICY.format(allowed or "'none'")


def _own(name: str) -> str:
    return files("waylore.report").joinpath(name).read_text(encoding="utf-8")


def _leaflet(name: str) -> str:
    """Without its pointers to other files, none of which the page uses."""
    text = files("xstatic.pkg.leaflet").joinpath("data", name).read_text(encoding="utf-8")
    return re.sub(r"//# sourceMappingURL=.*|[\w-]+: url\(.*\);", "", text)
