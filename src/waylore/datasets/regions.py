"""Geofabrik's regions, and which of them to fetch for some trips.

Regions overlap (the Alps, DACH), and their `parent` skips levels (California's is North America),
so only their outlines count. One that crosses the antimeridian comes in a part for each side.
"""

import json
import re
from collections.abc import Callable
from difflib import get_close_matches
from typing import Any, NamedTuple
from urllib.parse import quote, urlsplit

import numpy as np
import polars as pl
import shapely

from waylore._core.display import log
from waylore._io.spill import stretches
from waylore.datasets.site import in_units
from waylore.errors import InputError
from waylore.trips import Trips

ENOUGH_SHARE = 0.95
"""The rest may be wild fixes, or the odd fare across a border."""
CHEAP_BYTES = 1_000_000_000
"""An extract up to this size is worth fetching for that rest."""
UNASKED_BYTES = 6_000_000_000
"""Above Germany or France, and below the United States or Europe."""
_CELLS_PER_DEGREE = 2_000
"""About 50 m. The outlines are drawn farther than that outside the borders."""
_OFFERED = 6


class Region(NamedTuple):
    """One extract."""

    id: str
    path: str
    """Of its file on the site. The index never chooses the server."""
    outline: Any
    """GeoJSON, or None."""


class Cover(NamedTuple):
    """How many of the trips' fixes lie in a region."""

    region: Region
    fixes: int


def read_index(text: bytes) -> list[Region]:
    """The regions of index-v1.json that have a PBF file; a ValueError if it is something else."""
    try:
        found = ((one["properties"], one.get("geometry")) for one in json.loads(text)["features"])
        regions = [
            Region(
                re.sub(r"[^A-Za-z0-9/_-]", "_", facts["id"]),
                quote("/" + urlsplit(facts["urls"]["pbf"]).path.lstrip("/"), safe="/%"),
                outline,
            )
            for facts, outline in found
            if isinstance(facts.get("urls", {}).get("pbf"), str)
        ]
    except (KeyError, TypeError, AttributeError, RecursionError) as error:
        raise ValueError("not an index") from error
    if not regions:
        raise ValueError("no regions")
    return regions


def find_region(regions: list[Region], name: str) -> Region:
    """The region with this id, in any case and with spaces for hyphens."""
    known, typed = {region.id: region for region in regions}, "-".join(name.lower().split())
    if typed not in known:
        close = [one for one in known if one.endswith(f"/{typed}")]
        close = close or get_close_matches(typed, known)
        hint = f"Did you mean {' or '.join(close)}?" if close else "Ids are like us/california."
        raise InputError(f"There is no region {name!r}. {hint}")
    return known[typed]


def covers(regions: list[Region], trips: Trips) -> list[Cover]:
    """The regions that hold any fixes, from the smallest in area."""
    cells, found = _cells(trips), []
    lon, lat = (cells[axis].to_numpy() / _CELLS_PER_DEGREE for axis in ("lon", "lat"))
    lon, counts = lon.clip(-179.9995, 179.9995), cells["fixes"].to_numpy()
    for region in regions:
        outline = shapely.from_geojson(json.dumps(region.outline), on_invalid="ignore")
        if outline is None or outline.is_empty:
            continue
        west, _, east, _ = outline.bounds
        near = slice(np.searchsorted(lon, west), np.searchsorted(lon, east, side="right"))
        if near.stop > near.start:
            outline = shapely.make_valid(outline, method="structure")  # a few cross themselves
            shapely.prepare(outline)
            if fixes := counts[near][shapely.intersects_xy(outline, lon[near], lat[near])].sum():
                found.append((outline.area, Cover(region, int(fixes))))
    return [cover for _, cover in sorted(found, key=lambda pair: pair[0])]


def choose(found: list[Cover], trips: Trips, size: Callable[[Region], int | None]) -> Cover:
    """The smallest that holds nearly every fix, or a larger one that holds more and is cheap."""
    total = len(trips.lon)
    if not found:
        raise InputError(
            f"No extract covers these trips ({trips.box}). Check that longitude and latitude are "
            "not swapped."
        )
    enough = [cover for cover in found if cover.fixes >= ENOUGH_SHARE * total]
    if not enough:
        raise _choice_error("No one extract covers these trips.", found, total, size)
    if all(size(cover.region) for cover in enough):  # Russia is wider than Europe, and lighter
        enough.sort(key=lambda cover: size(cover.region) or 0)
    chosen = enough[0]
    for cover in enough[1:]:
        if cover.fixes > chosen.fixes:
            if (size(cover.region) or np.inf) > CHEAP_BYTES:
                log.warning(
                    "A larger extract would cover more: %s", _offer(cover, total, size).strip()
                )
                break
            chosen = cover
    if (size(chosen.region) or 0) > UNASKED_BYTES:
        why = f"An extract that covers these trips is over {in_units(UNASKED_BYTES)}."
        raise _choice_error(why, [one for one in found if one.fixes <= chosen.fixes], total, size)
    return chosen


def coverage(fixes: int, total: int) -> str:
    """A phrase that never rounds some up to all."""
    if fixes == total:
        return f"all {total:,} fixes"
    return f"{1000 * fixes // total / 10}% of the fixes ({total - fixes:,} lie outside)"


def _choice_error(
    why: str, found: list[Cover], total: int, size: Callable[[Region], int | None]
) -> InputError:
    smallest = {cover.fixes: cover for cover in reversed(found)}
    best = sorted(smallest.values(), key=lambda cover: -cover.fixes)[:_OFFERED]
    return InputError("\n".join([f"{why} Choose:", *(_offer(one, total, size) for one in best)]))


def _offer(cover: Cover, total: int, size: Callable[[Region], int | None]) -> str:
    weight = f", in {in_units(known)}" if (known := size(cover.region)) else ""
    return f"  --region {cover.region.id} has {coverage(cover.fixes, total)}{weight}."


def _cells(trips: Trips) -> pl.DataFrame:
    """The fixes in each cell, from the west. A year of a fleet's fixes falls in few cells."""
    parts = [
        pl.DataFrame({"lon": trips.lon[batch], "lat": trips.lat[batch]})
        .group_by((pl.all() * _CELLS_PER_DEGREE).round().cast(pl.Int32))
        .agg(fixes=pl.len().cast(pl.Int64))
        for batch in stretches(len(trips.lon))
    ]
    return pl.concat(parts).group_by("lon", "lat").sum().sort("lon")
