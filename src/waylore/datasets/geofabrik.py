"""OpenStreetMap extracts from Geofabrik. The region is chosen locally, from the whole index.

Regions overlap (the Alps, DACH), and their `parent` skips levels (California's is North America),
so only their outlines count. One that crosses the antimeridian has a part for each side.
"""

import json
import re
from collections.abc import Callable
from difflib import get_close_matches
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote, urlsplit

import httpx2
import numpy as np
import polars as pl

from waylore._core.display import log
from waylore._io.files import PathLike
from waylore._io.spill import chunks
from waylore.datasets.download import (
    OutputFile,
    RefusedError,
    Site,
    as_size,
    connect,
    failure,
    save,
    stated_bytes,
)
from waylore.errors import InputError
from waylore.trips import Trips, read_trips
from waylore.trips.options import UNTIMED

HOME = "https://download.geofabrik.de"
_CREDIT = (
    "© OpenStreetMap contributors; extract by Geofabrik GmbH. Licence: ODbL 1.0, "
    "https://www.openstreetmap.org/copyright."
)
_MOST_INDEX_BYTES = 50_000_000
_MOST_EXTRACT_BYTES = 200_000_000_000
_ENOUGH_SHARE = 0.95
"""The share of fixes to cover. The rest may be outliers, or rare trips across a border."""
_CHEAP_BYTES = 1_000_000_000
"""A larger extract that covers more fixes is preferred if it is within this size."""
_MOST_AUTO_BYTES = 6_000_000_000
"""The limit without `region`: above Germany or France, below the United States or Europe."""
_CELLS_PER_DEGREE = 2_000
"""About 50 m. The outlines are drawn farther than that outside the borders."""
_OFFERED = 6


class Region(NamedTuple):
    """One extract."""

    id: str
    path: str
    """The path of its file. The index's host is ignored, so it cannot redirect the download."""
    outline: Any
    """GeoJSON, or None."""


class Overlap(NamedTuple):
    """How many of the trips' fixes lie in a region."""

    region: Region
    fixes: int


def download_map(
    trips: object = None,
    output: PathLike | None = None,
    *,
    region: str | None = None,
    mirror: str | None = None,
) -> Path:
    """Fetch the smallest extract that covers the trips, and return its path.

    Args:
        trips: Trips, or anything that `read_trips` takes. No position is sent anywhere.
        output: A .pbf file, or a folder for REGION.osm.pbf; by default the current one.
        region: Geofabrik's id of the extract to fetch instead, such as "us/california".
        mirror: The address of a server that has the same paths as Geofabrik's.
    """
    if trips is None and region is None:
        raise InputError("Say which map to fetch: give the trips to cover, or pass `region=`.")
    with connect(HOME, mirror) as site:
        given = trips if isinstance(trips, Trips | None) else read_trips(trips, columns=UNTIMED)
        if given is not None and not len(given.lon):
            raise InputError("These trips have no fixes to find a map for.")
        index = f"{site.home}/index-v1.json"
        if not (known := read_index(site.read(index, _MOST_INDEX_BYTES))):
            raise failure(index, "it is not Geofabrik's index")
        if region is not None:
            known = [_find_region(known, region)]
        chosen, covered = known[0], ""
        if given is not None:
            found, size = coverages(known, given), cache(site.size)
            if region is None:
                found = [_choose(found, given, lambda one: size(_address(site, one)))]
            chosen, fixes = found[0] if found else (chosen, 0)
            covered = f" It covers {_coverage_text(fixes, len(given.lon))}."
        most_bytes = _MOST_AUTO_BYTES if region is None else _MOST_EXTRACT_BYTES
        target = OutputFile.of(output, chosen.id.replace("/", "-") + ".osm.pbf")
        _fetch(site, chosen, target, most_bytes, covered)
    return target.path


def _address(site: Site, region: Region) -> str:
    """The URL of a region's file. A mirror's index may give Geofabrik's paths, or its own."""
    own = urlsplit(site.home).path
    return f"{site.home}/{region.path.removeprefix(f'{own}/').lstrip('/')}"


def _fetch(site: Site, region: Region, target: OutputFile, most_bytes: int, covered: str) -> None:
    with site.opened(url := _address(site, region)) as reply:
        size = stated_bytes(reply)
        size_text = "its size is not stated" if size is None else as_size(size)
        log.warning("Fetching %s: %s.%s\n%s", region.id, size_text, covered, _CREDIT)
        expected = _checksum(site, reply.url, httpx2.URL(url))
        if expected is None:
            # A PBF file has no end marker, so a truncated one can look like a whole map.
            if size is None and "chunked" not in reply.headers.get("Transfer-Encoding", ""):
                raise failure(url, "with no length and no checksum, it cannot be shown to be whole")
            log.warning("The server has no checksum for it, so only its length is checked.")
        with target.staged(size or 0) as staged:
            digest = save(reply, staged, b"OSMHeader", most_bytes)
            if expected not in (None, digest):
                raise failure(url, "it does not match its checksum (it is replaced once a day)")


def _checksum(site: Site, reached: httpx2.URL, asked: httpx2.URL) -> str | None:
    """The MD5 published for the URL that was reached, or else for the one that was asked for.

    A name with -latest redirects to the file of the day or to another server, and by the next
    request it may stand for another day.
    """
    for url in dict.fromkeys(f"{one.copy_with(query=None)}.md5" for one in (reached, asked)):
        try:
            found = re.match(rb"\s*([0-9a-f]{32})\b", site.read(url, 100_000).lower())
        except RefusedError:
            continue
        if found is None:
            raise failure(url, "it is not a checksum")
        return found[1].decode()
    return None


def read_index(text: bytes) -> list[Region]:
    """The regions of index-v1.json that have a PBF file; none if it is not such an index."""
    try:
        found = ((one["properties"], one.get("geometry")) for one in json.loads(text)["features"])
        return [
            Region(
                re.sub(r"[^A-Za-z0-9/_-]", "_", facts["id"]),
                quote("/" + urlsplit(facts["urls"]["pbf"]).path.lstrip("/"), safe="/%"),
                outline,
            )
            for facts, outline in found
            if isinstance(facts.get("urls", {}).get("pbf"), str)
        ]
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        return []


def _find_region(regions: list[Region], name: str) -> Region:
    """The region with this id, in any case and with spaces for hyphens."""
    known, typed = {region.id: region for region in regions}, "-".join(name.lower().split())
    if typed not in known:
        close = [one for one in known if one.endswith(f"/{typed}")]
        close = close or get_close_matches(typed, known)
        hint = f"Did you mean {' or '.join(close)}?" if close else "Ids are like us/california."
        raise InputError(f"There is no region {name!r}. {hint}")
    return known[typed]


def coverages(regions: list[Region], trips: Trips) -> list[Overlap]:
    """The regions that hold any fixes, in order of area."""
    import shapely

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
                found.append((outline.area, Overlap(region, int(fixes))))
    return [cover for _, cover in sorted(found, key=lambda pair: pair[0])]


def _choose(found: list[Overlap], trips: Trips, size: Callable[[Region], int | None]) -> Overlap:
    """The smallest region that holds nearly every fix, or a cheap larger one that holds more."""
    total = len(trips.lon)

    def offer(cover: Overlap) -> str:
        size_text = f", in {as_size(known)}" if (known := size(cover.region)) else ""
        return f"`region={cover.region.id!r}` has {_coverage_text(cover.fixes, total)}{size_text}."

    def choice_error(why: str, most_fixes: int) -> InputError:
        smallest = {cover.fixes: cover for cover in reversed(found) if cover.fixes <= most_fixes}
        best = sorted(smallest.values(), key=lambda cover: -cover.fixes)[:_OFFERED]
        return InputError("\n  ".join([f"{why} Choose:", *map(offer, best)]))

    if not found:
        raise InputError(
            f"No extract covers these trips ({trips.box}). Check that longitude and latitude are "
            "not swapped."
        )
    enough = [cover for cover in found if cover.fixes >= _ENOUGH_SHARE * total]
    if not enough:
        raise choice_error("No one extract covers these trips.", total)
    if all(size(cover.region) for cover in enough):  # Russia is wider than Europe, but fewer GB
        enough.sort(key=lambda cover: size(cover.region) or 0)
    chosen = enough[0]
    for cover in enough[1:]:
        if cover.fixes > chosen.fixes:
            if (size(cover.region) or np.inf) > _CHEAP_BYTES:
                log.warning("A larger extract would cover more: %s", offer(cover))
                break
            chosen = cover
    if (size(chosen.region) or 0) > _MOST_AUTO_BYTES:
        why = f"An extract that covers these trips is over {as_size(_MOST_AUTO_BYTES)}."
        raise choice_error(why, chosen.fixes)
    return chosen


def _coverage_text(fixes: int, total: int) -> str:
    """The share of fixes covered, in words. It is rounded down, so 100% means all."""
    if fixes == total:
        return f"all {total:,} fixes"
    return f"{1000 * fixes // total / 10}% of the fixes ({total - fixes:,} lie outside)"


def _cells(trips: Trips) -> pl.DataFrame:
    """Counts of fixes by grid cell, sorted by longitude. There are far fewer cells than fixes."""
    parts = [
        pl.DataFrame({"lon": trips.lon[batch], "lat": trips.lat[batch]})
        .group_by((pl.all() * _CELLS_PER_DEGREE).round().cast(pl.Int32))
        .agg(fixes=pl.len().cast(pl.Int64))
        for batch in chunks(len(trips.lon))
    ]
    return pl.concat(parts).group_by("lon", "lat").sum().sort("lon")
