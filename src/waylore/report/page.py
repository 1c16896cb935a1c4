"""What all pages share: tiles, findings, and rendering a template as one self-contained file."""

import base64
import gzip
import hashlib
import json
import re
from collections.abc import Sequence
from functools import cache
from importlib.resources import files
from typing import Any, NamedTuple

import jinja2

from waylore._io.files import PathLike, as_path, whole_file
from waylore.errors import OutputError


class Tile(NamedTuple):
    """One figure at the top of a page."""

    label: str
    figure: str
    lines: Sequence[str]
    alarming: bool = False


def render(template: str, credit: str, **values: object) -> str:
    """A template as HTML, with every value escaped. `credit` is the map's attribution, if any."""
    return _environment().get_template(template).render(credit=credit, **values)


def render_with_map(
    template: str, credit: str, scripts: Sequence[str], data: dict[str, Any], **values: object
) -> str:
    """As `render`, with a map that these scripts fill with `data`, which is embedded in base 64."""
    names = (f"scripts/{name}.js" for name in ("explorer", "map", "renderer", *scripts))
    own = "\n".join(files("waylore.report").joinpath(name).read_text("utf-8") for name in names)
    sources = _leaflet("leaflet.js"), own
    text = json.dumps(data, separators=(",", ":"), allow_nan=False)
    values |= {
        "scripts": {_base64(hashlib.sha256(code.encode()).digest()): code for code in sources},
        "leaflet_css": _leaflet("leaflet.css"),
        "data": _base64(gzip.compress(text.encode(), 6, mtime=0)),
    }
    return render(template, credit, **values)


def check_page_path(path: PathLike) -> PathLike:
    """The same path, if it ends in .html. No input does, so none can be overwritten."""
    if as_path(path, "output").suffix.lower() not in (".html", ".htm"):
        raise OutputError(f"This is a web page; end {path} in .html.")
    return path


def write_page(html: str, path: PathLike) -> None:
    """Write a page atomically."""
    with whole_file(check_page_path(path)) as staged:
        staged.write_text(html, encoding="utf-8")


def _leaflet(name: str) -> str:
    """One of Leaflet's files, without its links to others, none of which the page uses."""
    text = files("xstatic.pkg.leaflet").joinpath("data", name).read_text(encoding="utf-8")
    return re.sub(r"//# sourceMappingURL=.*|[\w-]+: url\(.*\);", "", text)


def _base64(content: bytes) -> str:
    return base64.b64encode(content).decode()


@cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("waylore.report", "templates"),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        undefined=jinja2.StrictUndefined,
    )
    environment.filters["number"] = lambda value, places=0: f"{value:,.{places}f}"
    environment.filters["base64"] = _base64
    environment.filters["split_at_code"] = re.compile(r"`([^`]+)`").split
    return environment
