"""An OpenStreetMap extract from Geofabrik. The region is chosen here, from the whole index."""

import re
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

import httpx2

from waylore._core.display import log
from waylore._io.files import PathLike
from waylore.datasets.site import RefusedError, Site, connect, failure, in_units, save, stated_bytes
from waylore.datasets.target import Target
from waylore.errors import InputError

if TYPE_CHECKING:
    from waylore.datasets.regions import Region

HOME = "https://download.geofabrik.de"
INDEX = "index-v1.json"
CREDIT = (
    "© OpenStreetMap contributors; extract by Geofabrik GmbH. Licence: ODbL 1.0, "
    "https://www.openstreetmap.org/copyright."
)
MOST_INDEX_BYTES = 50_000_000
MOST_EXTRACT_BYTES = 200_000_000_000
_SUFFIX = ".osm.pbf"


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
    from waylore.datasets import regions
    from waylore.trips import Trips, read_trips
    from waylore.trips.options import UNTIMED

    if trips is None and region is None:
        raise InputError("Say which map: for some trips (--for), or of a region (--region).")
    with connect(HOME, mirror) as site:
        given = trips
        if not isinstance(given, Trips | None):
            given = read_trips(given, columns=UNTIMED)
        if given is not None and not len(given.lon):
            raise InputError("These trips have no fixes to find a map for.")
        try:
            known = regions.read_index(site.read(f"{site.home}/{INDEX}", MOST_INDEX_BYTES))
        except ValueError as error:
            raise failure(f"{site.home}/{INDEX}", "it is not Geofabrik's index") from error
        if region is not None:
            known = [regions.find_region(known, region)]
        chosen, covered = known[0], ""
        if given is not None:
            found, size = regions.covers(known, given), cache(site.size)
            if region is None:
                found = [regions.choose(found, given, lambda one: size(_address(site, one)))]
            chosen, fixes = found[0] if found else (chosen, 0)
            covered = f" It covers {regions.coverage(fixes, len(given.lon))}."
        most_bytes = regions.UNASKED_BYTES if region is None else MOST_EXTRACT_BYTES
        target = Target.of(output, chosen.id.replace("/", "-") + _SUFFIX)
        _fetch(site, chosen, target, most_bytes, covered)
    return target.path


def _address(site: Site, region: "Region") -> str:
    """A mirror's index may give Geofabrik's paths, or its own."""
    own = urlsplit(site.home).path
    return f"{site.home}/{region.path.removeprefix(f'{own}/').lstrip('/')}"


def _fetch(site: Site, region: "Region", target: Target, most_bytes: int, covered: str) -> None:
    with site.opened(url := _address(site, region)) as reply:
        size = stated_bytes(reply)
        weight = "its size is not stated" if size is None else in_units(size)
        log.warning("Fetching %s: %s.%s\n%s", region.id, weight, covered, CREDIT)
        expected = _checksum(site, reply.url, httpx2.URL(url))
        if expected is None:
            # A PBF file has no mark at its end, so half of one can look like a map.
            if size is None and "chunked" not in reply.headers.get("Transfer-Encoding", ""):
                raise failure(url, "with no length and no checksum, it cannot be shown to be whole")
            log.warning("The server has no checksum for it, so only its length is checked.")
        with target.staged(size or 0) as staged:
            digest = save(reply, staged, b"OSMHeader", most_bytes, None)
            if expected not in (None, digest):
                raise failure(url, "it does not match its checksum (it is replaced once a day)")


def _checksum(site: Site, reached: httpx2.URL, asked: httpx2.URL) -> str | None:
    """The MD5 that lies beside the file itself, or else beside the name that led to it.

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
