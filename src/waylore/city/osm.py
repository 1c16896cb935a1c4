"""An OpenStreetMap file to the roads and surroundings of an area."""

import ctypes
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from waylore._io import limits
from waylore._io.files import temporary_file
from waylore.city import rules
from waylore.city.area import Area
from waylore.city.extract import Extract, flattened, read_extract
from waylore.city.model import Profile
from waylore.city.pieces import Roads, cut
from waylore.city.prepared import Prepared
from waylore.city.protobuf import DamageError
from waylore.city.restrictions import RESTRICTION_KEYS, banned_turns
from waylore.city.sieve import Sieve
from waylore.city.surroundings import DETAIL_KEYS, MAIN_KEYS, find_surroundings
from waylore.errors import InputError

_XML_FORMATS = {".gz": "osm.gz", ".bz2": "osm.bz2"}
_FACING = "traffic_signals:direction"
_SIEVE = Sieve(
    ("highway", *RESTRICTION_KEYS, *MAIN_KEYS),
    (*rules.ROAD_KEYS, *DETAIL_KEYS, _FACING, "type", "except"),
)


def prepare_osm(path: Path, area: Area, profile: Profile) -> Prepared:
    """Everything in the file that reaches into the area."""
    try:
        extract = _read(path, area)
    except DamageError as error:
        raise InputError(
            f"Cannot read {path} as an OpenStreetMap extract: {error}. Download or export it again."
        ) from error
    pieces = cut(_roads(extract, profile))
    network = pieces.network._replace(banned_turns=banned_turns(extract.relations, pieces, profile))
    tables = {"pieces": pieces.table, **find_surroundings(extract, area)}
    return Prepared(network, tables, extract.box)


def _read(path: Path, area: Area) -> Extract:
    if path.suffix.lower() == ".pbf":
        return read_extract(path, area, _SIEVE)
    import osmium

    _check_xml(path)
    with temporary_file("map.osm.pbf") as converted:
        source = osmium.io.File(str(path.absolute()), _XML_FORMATS.get(path.suffix.lower(), "osm"))
        target = osmium.io.File(str(converted), "pbf,pbf_compression=none,add_metadata=false")
        try:
            with _closing(osmium.SimpleWriter(target)) as writer:
                osmium.apply(osmium.io.Reader(source), writer)
        except (RuntimeError, ValueError, osmium.InvalidLocationError) as error:
            raise DamageError(str(error)) from error
        return read_extract(converted, area, _SIEVE)


@contextmanager
def _closing(writer: Any) -> Iterator[Any]:
    """A writer that has met a full disk aborts the process when it is freed, so it never is."""
    try:
        yield writer
        writer.close()
    except BaseException:
        try:
            writer.close()
        except RuntimeError:
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(writer))
        raise


def _check_xml(path: Path) -> None:
    """osmium refuses entities, but unpacks any amount, and holds a tag of any length."""
    with path.open("rb") as file:
        content, given, unclosed = limits.unpacked(file, path.suffix, path), 0, 0
        try:
            while data := content.read(1 << 20):
                given += len(data)
                limits.check_expansion(given * limits.NUMBER_BYTES, file.tell(), path)  # as PBF
                unclosed = 0 if b"<" in data else unclosed + len(data)
                limits.LINE.check(unclosed, path)
        except (OSError, EOFError, zlib.error) as error:
            raise DamageError(str(error)) from error


def _roads(extract: Extract, profile: Profile) -> Roads:
    table, neighbours = (
        rules.roads(ways.having(["highway"], rules.ROAD_KEYS), profile)
        for ways in (extract.ways, extract.neighbours)
    )
    offsets, node = flattened(table["nodes"])
    signals = extract.nodes.having(["highway"], [_FACING]).filter(highway="traffic_signals")
    facing = [
        np.isin(node, signals.filter(pl.col(_FACING).ne_missing(other))["id"].to_numpy())
        for other in ("backward", "forward")
    ]
    return Roads(
        table.drop("nodes").rename({"id": "way_id"}),
        offsets,
        node,
        *extract.locate(node),
        signal=np.column_stack(facing),
        outside_nodes=flattened(neighbours["nodes"])[1],
    )
