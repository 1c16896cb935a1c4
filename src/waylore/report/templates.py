"""Filling in a page, and writing it. Every value is escaped."""

import base64
from functools import cache

import jinja2

from waylore._io.files import PathLike, as_path, whole_file
from waylore.errors import OutputError
from waylore.report.assets import Assets


def render(template: str, assets: Assets, credit: str, **values: object) -> str:
    """One of this package's templates as HTML. `credit` is the map's, if it is owed any."""
    return _environment().get_template(template).render(assets=assets, credit=credit, **values)


def check_page_path(path: PathLike) -> PathLike:
    """The same path, if it names a page: no input is one, so none can be written over."""
    if as_path(path, "output").suffix.lower() not in (".html", ".htm"):
        raise OutputError(f"This is a web page; end {path} in .html.")
    return path


def write_page(html: str, path: PathLike) -> None:
    """Whole or not at all."""
    with whole_file(check_page_path(path)) as staged:
        staged.write_text(html, encoding="utf-8")


@cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("waylore.report", "html"),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        undefined=jinja2.StrictUndefined,
    )
    environment.filters["number"] = lambda value, places=0: (
        "" if value is None else f"{value:,.{places}f}"
    )
    environment.filters["inline"] = lambda jpeg: (
        f"data:image/jpeg;base64,{base64.b64encode(jpeg).decode()}"
    )
    return environment
