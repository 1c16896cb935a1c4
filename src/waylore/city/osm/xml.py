"""Converts OpenStreetMap XML to PBF, without the elements that it marks as deleted."""

import ctypes
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from xml.parsers import expat

from waylore._io import limits
from waylore.city.osm.pbf import OsmFormatError

_FORMATS = {".gz": "osm.gz", ".bz2": "osm.bz2"}
_DELETION = re.compile(rb"""["'](?:delete|false)["']""")
"""The values of `action="delete"` and `visible="false"`. Most files have neither."""
_DELETION_BYTES = 8


def convert_xml(path: Path, converted: Path) -> None:
    """Write the elements of an XML file, plain or compressed, to an uncompressed PBF file."""
    import osmium

    source = osmium.io.File(str(path.absolute()), _FORMATS.get(path.suffix.lower(), "osm"))
    target = osmium.io.File(str(converted), "pbf,pbf_compression=none,add_metadata=false")
    deleted = _deleted(path) if _may_have_deletions(path) else set()
    try:
        with _closing(osmium.SimpleWriter(target)) as writer:
            if not deleted:
                osmium.apply(osmium.io.Reader(source), writer)
                return
            for element in osmium.FileProcessor(source):
                if (element.type_str(), element.id) not in deleted:
                    writer.add(element)
    except (RuntimeError, ValueError, osmium.InvalidLocationError) as error:
        raise OsmFormatError(str(error)) from error


@contextmanager
def _closing(writer: Any) -> Iterator[Any]:
    """Close an osmium writer. After a full disk it is leaked, because freeing it aborts Python."""
    try:
        yield writer
        writer.close()
    except BaseException:
        try:
            writer.close()
        except RuntimeError:
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(writer))
        raise


def _chunks(path: Path) -> Iterator[bytes]:
    """The unpacked content. osmium refuses entities, but not a huge size or an endless tag."""
    with path.open("rb") as file:
        content, given, unclosed = limits.unpacked(file, path.suffix, path), 0, 0
        try:
            while data := content.read(1 << 20):
                given += len(data)
                # Bytes are weighted as for PBF, so that one limit serves both formats.
                limits.check_expansion(given * limits.NUMBER_BYTES, file.tell(), path)
                unclosed = 0 if b"<" in data else unclosed + len(data)
                limits.LINE.check(unclosed, path)
                yield data
        except (OSError, EOFError, zlib.error) as error:
            raise OsmFormatError(str(error)) from error


def _may_have_deletions(path: Path) -> bool:
    """Search the text for a deletion mark. If there is none, every chunk has passed its checks."""
    tail = b""
    for data in _chunks(path):
        text, tail = tail + data, data[-_DELETION_BYTES:]
        if (b"delete" in text or b"false" in text) and _DELETION.search(text):
            return True
    return False


def _deleted(path: Path) -> set[tuple[str, int]]:
    """The type's initial and the id of each element whose last version is marked as deleted."""
    deleted = set()

    def start(name: str, attributes: dict[str, str]) -> None:
        if name in ("node", "way", "relation"):
            element = name[0], int(attributes.get("id", 0))
            if attributes.get("action") == "delete" or attributes.get("visible") == "false":
                deleted.add(element)
            else:
                deleted.discard(element)

    def refuse_entity(*_: object) -> None:
        raise OsmFormatError("XML entities are not supported")

    parser = expat.ParserCreate()
    parser.StartElementHandler, parser.EntityDeclHandler = start, refuse_entity
    try:
        for data in _chunks(path):
            parser.Parse(data)
    except (expat.ExpatError, ValueError, LookupError) as error:
        raise OsmFormatError(str(error)) from error
    return deleted
