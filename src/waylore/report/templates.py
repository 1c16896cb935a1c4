"""Filling in a page. Every value is escaped."""

import base64

import jinja2

from waylore.tables import ATTRIBUTION


def render(template: str, **values: object) -> str:
    """One of this package's templates as HTML."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("waylore.report", "."),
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
    return environment.get_template(template).render(attribution=ATTRIBUTION, **values)
