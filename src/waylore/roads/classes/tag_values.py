"""The tags that can be filled in, and which of their values can be typed into OpenStreetMap."""

from typing import Literal, TypeAlias, get_args

import polars as pl

from waylore.city import City
from waylore.errors import InputError

FilledTag: TypeAlias = Literal["maxspeed", "lanes", "surface"]
FILLED_TAGS: tuple[FilledTag, ...] = get_args(FilledTag)

_MAX_LANES = 12
_MIN_UNIT_SHARE = 0.05
"""A unit that fewer of a map's limits have is a slip, such as a bare 25 among limits in mph."""
_NAMED_LIMIT = r"^(none|walk|signals|[A-Z]{2}(-[A-Z0-9]+)?:[a-z_]+:?\d*)$"
_SURFACES = [
    *("paved", "asphalt", "chipseal", "concrete", "concrete:lanes", "concrete:plates"),
    *("paving_stones", "paving_stones:lanes", "grass_paver", "sett", "unhewn_cobblestone"),
    *("cobblestone", "bricks", "metal", "metal_grid", "wood"),
    *("unpaved", "compacted", "fine_gravel", "gravel", "shells", "rock", "pebblestone", "ground"),
    *("dirt", "earth", "grass", "mud", "sand", "woodchips", "snow", "ice", "salt"),
]


def check_tag(target: str) -> FilledTag:
    """Refuse a `target` that is not one of `FILLED_TAGS`."""
    for tag in FILLED_TAGS:
        if tag == target:
            return tag
    raise InputError(f"`target=` is highway, maxspeed, lanes or surface; not {target!r}.")


def typed_values(city: City, tag: FilledTag) -> pl.Series:
    """Each piece's tag as text, whatever it says; null where it has none."""
    texts = city.pieces[tag].cast(pl.String)
    # A layer cannot leave a number out, so it writes 0.
    return texts.set(texts.str.contains(r"^(0|-1)( mph)?$").fill_null(False), None)


def standard_values(city: City, tag: FilledTag) -> pl.Series:
    """Each piece's tag in OpenStreetMap's spelling; null where it is missing or not valid."""
    text = pl.col(tag).cast(pl.String).str.strip_chars()
    if tag == "maxspeed":
        value = _standard_limit(text)
    elif tag == "lanes":
        value = pl.when(pl.col(tag).is_between(1, _MAX_LANES)).then(text)
    else:
        plain = text.str.to_lowercase().str.replace_all(" ", "_")
        value = pl.when(plain.is_in(_SURFACES)).then(plain)
    return city.pieces.select(value.alias(tag)).to_series()


def _standard_limit(text: pl.Expr) -> pl.Expr:
    number = text.str.extract(r"(?i)^([1-9]\d{0,2})(?:[.,]0+)? ?(?:km/h|kmh|kph|mph)?$")
    mph = pl.when(number.is_not_null()).then(text.str.contains("(?i)mph$"))
    return (
        pl.when(mph & (mph.mean() >= _MIN_UNIT_SHARE))
        .then(number + " mph")
        .when(~mph & (1 - mph.mean() >= _MIN_UNIT_SHARE))
        .then(number)
        .when(text.str.contains(_NAMED_LIMIT))
        .then(text)
    )
