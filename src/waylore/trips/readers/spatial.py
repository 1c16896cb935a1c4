"""The layers of a GeoPackage, GeoJSON file or shapefile, or of a zip file of them.

GDAL chooses its driver by content, and some of its formats name other files and hosts to read.
So a file is passed to GDAL only if its content matches its extension.
"""

import json
import re
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import IO, NamedTuple

import polars as pl
import pyarrow
import pyogrio

from waylore._core.geometry import wkb_type
from waylore._io import limits
from waylore.errors import InputError
from waylore.trips.readers.frames import TableBatches, arrow_batches, read_errors, stated_crs

_SIGNATURES = {".gpkg": b"SQLite format 3\0", ".shp": b"\0\0\x27\x0a"}
_JSON = (".geojson", ".json")
_LAST_STRAIGHT_TYPE = 6
"""WKB's MultiPolygon. The collections and curves after it may hold arcs."""
_CRS_KEY = re.compile(
    r"""(?i)["'](?:c|\\u00[46]3)(?:r|\\u00[57]2)(?:s|\\u00[57]3)["']\s*:\s*(?=[{/])"""
)
_UNREADABLE = (
    pyogrio.errors.DataSourceError,
    pyogrio.errors.DataLayerError,
    pyarrow.ArrowException,
    zipfile.BadZipFile,
    RuntimeError,
)


class LayerSource(NamedTuple):
    """A layer that has geometries."""

    name: str
    kind: str
    """The geometry type, such as LineString."""
    address: str
    """The path by which GDAL opens its file."""


def list_layers(path: Path, file: str) -> list[LayerSource]:
    """The layers of a file. `file` names it in messages."""
    with _gdal_errors(file):
        if path.suffix.lower() == ".zip":
            addresses = _zipped_addresses(path, file)
        else:
            with path.open("rb") as content:
                addresses = [_address(str(path.absolute()), content, path.stat().st_size, file)]
        return [
            LayerSource(name, kind, address)
            for address in addresses
            for name, kind in pyogrio.list_layers(address)
            if kind is not None
        ]


def open_layer(path: Path, file: str, name: str | None, encoding: str | None) -> TableBatches:
    """The layer of this name, or the only one."""
    layers = list_layers(path, file)
    chosen = [layer for layer in layers if name in (None, layer.name)]
    if len(chosen) != 1:
        names = ", ".join(layer.name for layer in layers)
        raise InputError(f"Choose a layer of {file} with `layer=`. It has: {names}.")
    return open_source(chosen[0], path, file, encoding)


def open_source(
    source: LayerSource, path: Path, file: str, encoding: str | None = None
) -> TableBatches:
    """Open one of the layers that `list_layers` found. Only a shapefile has an `encoding`."""
    is_geojson = source.address.startswith("GeoJSON:")
    # As text, times keep their zone or their lack of one, and dates their order.
    as_text = {"DATE_AS_STRING": "YES"} if is_geojson else {}
    crs = []

    def batches() -> Iterator[pl.DataFrame]:
        read = 0
        with (
            _gdal_errors(file),
            pyogrio.open_arrow(
                source.address,
                layer=source.name,
                encoding=encoding if path.suffix.lower() == ".shp" else None,
                return_fids=True,
                datetime_as_string=True,
                use_pyarrow=True,
                **as_text,
            ) as (meta, reader),
        ):
            limits.COLUMNS.check(len(reader.schema), file)
            crs.append(meta["crs"])
            yield pl.DataFrame()
            for batch in arrow_batches(reader, meta["geometry_name"] or "wkb_geometry", path):
                read += len(batch)
                yield _without_curves(batch, meta["fid_column"], source)
        if is_geojson and path.suffix.lower() in _JSON:
            _check_features(path.read_bytes(), read, file)

    next(opened := batches())  # opens the layer, which sets `crs`
    return TableBatches(opened, stated_crs(crs[0]))


def _without_curves(batch: pl.DataFrame, fid: str, source: LayerSource) -> pl.DataFrame:
    """Replace arcs, which GeoPackage allows and GEOS does not, by GDAL's lines along them."""
    if batch.schema.get("geometry") != pl.Binary:
        return batch
    heads = batch["geometry"].bin.slice(0, 5)
    curved = [head for head in heads.drop_nulls().unique() if wkb_type(head) > _LAST_STRAIGHT_TYPE]
    if not curved:
        return batch
    rows = heads.is_in(curved).arg_true()
    fids = batch[fid].gather(rows).to_numpy()
    lines = pyogrio.raw.read(source.address, layer=source.name, columns=[], fids=fids)[2]
    shapes = batch["geometry"].to_numpy().copy()
    shapes[rows] = lines
    return batch.with_columns(geometry=pl.Series(shapes.tolist(), dtype=pl.Binary))


@contextmanager
def _gdal_errors(file: str) -> Iterator[None]:
    try:
        with read_errors(file, *_UNREADABLE):
            yield
    except UnboundLocalError as error:  # pyogrio's, for a .prj that it cannot decode
        raise InputError(f"Cannot read {file}: its coordinate system is not UTF-8 text.") from error


def _zipped_addresses(path: Path, file: str) -> list[str]:
    addresses = []
    with zipfile.ZipFile(path) as archive:
        members = limits.zip_members(archive, file)
        limits.check_expansion(sum(m.file_size for m in members), path.stat().st_size, file)
        for member in members:
            name = PurePosixPath(member.filename)
            if name.suffix.lower() in (*_SIGNATURES, *_JSON) and not name.name.startswith("."):
                with archive.open(member) as content:
                    place = f"/vsizip/{{{path.absolute()}}}/{name}"
                    addresses.append(_address(place, content, member.file_size, file))
    return addresses


def _address(place: str, content: IO[bytes], size: int, file: str) -> str:
    suffix = Path(place).suffix.lower()
    if suffix in _JSON:
        limits.WHOLE_FILE.check(size / limits.MB, file)
        return f"{_json_driver(content.read(size), file)}:{place}"
    if content.read(len(_SIGNATURES[suffix])) != _SIGNATURES[suffix]:
        raise InputError(f"Cannot read {file}: its content is not that of a {suffix} file.")
    return place


def _json_driver(content: bytes, file: str) -> str:
    limits.check_json_nesting(content, file)
    text = content.decode("latin-1")  # one character per byte; GDAL does the decoding
    if not re.match(r"(\xef\xbb\xbf)?\s*\{", text):
        raise InputError(f"Cannot read {file}: GeoJSON is UTF-8 text that begins with {{.")
    if any(_is_link(text, key.end(), file) for key in _CRS_KEY.finditer(text)):
        raise InputError(
            f"{file} gives its coordinate system as a link, which Waylore does not follow. "
            "Save it again in WGS84, or as a GeoPackage."
        )
    if re.search(r"\}[ \t\r]*\n\s*\x1e?\{", text):
        return "GeoJSONSeq"
    if re.search(r'"geometryType"\s*:\s*"esriGeometry', text):
        return "ESRIJSON"
    return "GeoJSON"


def _is_link(text: str, start: int, file: str) -> bool:
    """Whether GDAL might fetch this `crs` member, as the GeoJSON of 2008 allowed."""
    try:
        pairs = json.JSONDecoder(object_pairs_hook=list).raw_decode(text, start)[0]
    except ValueError as error:
        raise InputError(f'Cannot read {file}: its "crs" is not valid JSON ({error}).') from error
    kinds = (str(value).lower() for key, value in pairs if key.lower() == "type")
    return any(kind.startswith(("link", "url")) for kind in kinds)


def _check_features(content: bytes, read: int, file: str) -> None:
    """Refuse a collection with members not typed Feature, which GDAL silently skips."""
    if content.count(b'"geometry"') <= read or b'"FeatureCollection"' not in content:
        return
    try:
        found = len(json.loads(content).get("features", []))
    except (ValueError, TypeError, AttributeError) as error:
        raise InputError(f"Cannot read {file}: it is not valid JSON ({error}).") from error
    if found > read:
        raise InputError(
            f"Only {read:,} of the {found:,} features in {file} can be read. "
            'Each needs "type": "Feature".'
        )
