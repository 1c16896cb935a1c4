"""Verified labels: reading an agency's line layer and conflating it with the city's pieces."""

import re
from typing import NamedTuple

import numpy as np
import polars as pl
import shapely
from scipy.spatial import KDTree

from waylore._core import ragged
from waylore._core.arrays import Array, Bools, Floats, Ints
from waylore._core.display import log
from waylore._core.geometry import Box, LocalProjection
from waylore._io.files import PathLike, as_path
from waylore.city import Access, City
from waylore.city.layers import VectorLayer, read_layer
from waylore.city.reading import LAYER_SUFFIXES
from waylore.errors import InputError
from waylore.roads.alignment.taxonomy import (
    COLLECTOR,
    FHWA_SPELLINGS,
    Taxonomy,
    Term,
    read_taxonomy,
    spelling_key,
)

_BLANKS = ("", "n/a", "na", "nan", "null", "<null>", "none", "unknown", "-", "0")
"""Values that mean no label, unless the taxonomy has a class of that name."""
_FHWA_PREFIX = r"(?i)^(\d+[\W_]+(?=[a-z]))?((urban|rural)[\W_]+)?"

_MAX_OFFSET_M = 20.0
"""Two surveys of a street differ by a few metres; a carriageway and its centre line by more."""
_MAX_TURN_RAD = np.radians(30)
_STEP_M = 6.0
_MAX_STRAIGHT_M = 50_000
"""A longer step between two vertices is taken to lead to a bad coordinate, such as 0, 0."""
_TIE_M = 2.0
_MIN_SHARE = 0.5


def read_verified(
    city: City, taxonomy: Taxonomy, lines: PathLike | None, column: str | None
) -> tuple[Taxonomy, Ints]:
    """The classes as a layer uses them, and each piece's index among them, or -1.

    Without `column`, the label column is detected from its values.
    """
    if lines is None:
        if column is not None:
            raise InputError("`label_column=` names a column of `labels=`; give that layer too.")
        return taxonomy, np.full(len(city.pieces), -1)
    path = as_path(lines, "label layer")
    if not path.is_file() or path.suffix.lower() not in LAYER_SUFFIXES:
        raise InputError(f"{lines} is not a file of lines ({', '.join(LAYER_SUFFIXES)}).")
    layer = read_layer(path, "lines", ("LineString",))
    values = _label_column(layer, column, taxonomy, lines).fill_null("")
    spellings = _spellings(taxonomy)
    keys = _spelling_keys(values.unique().sort(), taxonomy)
    if _is_fhwa(taxonomy) and spelling_key(COLLECTOR[0]) in keys.values():
        taxonomy, spellings = _with_collector(taxonomy, spellings, set(keys.values()))
    if unknown := [value for value, key in keys.items() if key not in spellings]:
        raise InputError(
            f"The column {values.name!r} of {lines} holds {_quoted_list(unknown)}, not among the "
            f"classes ({_quoted_list([term.label for term in taxonomy])}). Rename or blank those, "
            "or pass `to=` a CSV file with the label and description of each class in the layer."
        )
    indices = {term.label: index for index, term in enumerate(taxonomy)}
    classes = values.replace_strict({v: indices.get(spellings[k], -1) for v, k in keys.items()})
    if (classes < 0).all():
        raise InputError(f"The column {values.name!r} of {lines} holds no labels.")
    labels = conflate(city, layer.shapes, classes.to_numpy())
    if (labels < 0).all():
        extent = Box(*shapely.total_bounds(layer.shapes))
        raise InputError(
            f"No labelled line of {lines} runs along a road of the map, within {_MAX_OFFSET_M:g} m."
            f" The lines cover {extent}, and the map {city.box}."
        )
    log.info(f"{lines} labels {(labels >= 0).sum():,} of {len(labels):,} road pieces.")
    return taxonomy, labels


def _label_column(
    layer: VectorLayer, column: str | None, taxonomy: Taxonomy, lines: PathLike
) -> pl.Series:
    names = [name for name in layer.table.columns if name != "geometry"]
    if column is None:
        fitting = [name for name in names if _holds_labels(layer.text(name), taxonomy)]
        if len(fitting) != 1:
            raise InputError(
                f"Say with `label_column=` which column of {lines} holds the labels: "
                f"{_quoted_list(fitting or names, 40)}."
            )
        [column] = fitting
    elif not layer.has(column):
        raise InputError(f"{lines} has no column {column!r}; it has {_quoted_list(names, 40)}.")
    return layer.text(column).alias(column)


def _holds_labels(column: pl.Series, taxonomy: Taxonomy) -> bool:
    """Whether most values are names of classes. Numbers do not count, since they may be lanes."""
    known = {key for key, label in _spellings(taxonomy).items() if label and not key.isdigit()}
    values = column.drop_nulls().unique(maintain_order=True).head(1000)
    keys = _spelling_keys(values, taxonomy).values()
    return 2 * sum(key in known for key in keys) >= max(len(keys), 1)


def _spelling_keys(values: pl.Series, taxonomy: Taxonomy) -> dict[str, str]:
    """Each value's `spelling_key`, without the code or Urban/Rural prefix of an FHWA class."""
    prefix = _FHWA_PREFIX if _is_fhwa(taxonomy) else ""
    return {value: spelling_key(re.sub(prefix, "", value)) for value in values}


def _is_fhwa(taxonomy: Taxonomy) -> bool:
    return taxonomy == read_taxonomy("fhwa")


def _spellings(taxonomy: Taxonomy) -> dict[str, str]:
    """The label that each spelling stands for, which is empty for a blank."""
    spellings = dict.fromkeys(_BLANKS, "") | {term.label: term.label for term in taxonomy}
    if _is_fhwa(taxonomy):
        spellings |= {other: name for name, others in FHWA_SPELLINGS.items() for other in others}
    return {spelling_key(spelling): label for spelling, label in spellings.items()}


def _with_collector(
    taxonomy: Taxonomy, spellings: dict[str, str], used: set[str]
) -> tuple[Taxonomy, dict[str, str]]:
    """Merge the FHWA's two collector classes, for a layer that says only `Collector`."""
    both = Term(*COLLECTOR)
    kinds = [term.label for term in taxonomy if term.label.endswith(both.label)]
    if any(spellings.get(key) in kinds for key in used):
        log.warning("Lines that say only Collector are left out, since others say which kind.")
        return taxonomy, spellings | {spelling_key(both.label): ""}
    merged = tuple(dict.fromkeys(both if term.label in kinds else term for term in taxonomy))
    return merged, spellings | {spelling_key(both.label): both.label}


def _quoted_list(names: list[str], most: int = 8) -> str:
    shown = ", ".join(repr(name[:40]) for name in names[:most]) or "none"
    return shown if len(names) <= most else f"{shown} and {len(names) - most:,} more"


class _Stations(NamedTuple):
    """Points sampled at even steps along some lines."""

    line: Ints
    position: Floats  # [stations, 2], metres east and north
    heading: Floats  # [stations, 2], of length 1
    length_m: Floats  # of line that each represents

    def take(self, rows: Array) -> "_Stations":
        return _Stations._make(column[rows] for column in self)

    def keys(self) -> Floats:
        """Position and undirected heading as coordinates, so that crossing lines are far apart."""
        east, north = self.heading.T
        doubled_angle = np.column_stack([east**2 - north**2, 2 * east * north])
        return np.hstack([self.position, doubled_angle * _MAX_OFFSET_M * 0.75])


def conflate(city: City, lines: Array, classes: Ints) -> Ints:
    """The class of the lines that run along more than half of each piece, or -1.

    A line of class -1 is matched too, so that its street does not get a neighbouring line's class.
    """
    network, box = city.network, city.box
    frame = LocalProjection.around(network.lon, network.lat)
    ours = _stations(network.lon, network.lat, ragged.owners(network.vertex_offsets), frame, box)
    parts, feature = shapely.get_parts(lines, return_index=True)
    points, part = shapely.get_coordinates(parts, return_index=True)
    theirs = _stations(points[:, 0], points[:, 1], part, frame, box.grown(_MAX_OFFSET_M))
    found = np.full(len(city.pieces), -1)
    if not len(theirs.line):
        return found

    near, partner = _nearest(ours, theirs)
    ours, theirs = ours.take(near), theirs.take(partner)
    kept = _is_nearest_piece(city, ours, theirs) & (classes[feature[theirs.line]] >= 0)
    width = max(classes.max() + 1, 1)
    pairs, pair = np.unique(
        ours.line[kept] * width + classes[feature[theirs.line[kept]]], return_inverse=True
    )
    piece, shared_m = pairs // width, np.bincount(pair, ours.length_m[kept])
    most = shared_m > _MIN_SHARE * network.length_m[2 * piece]
    found[piece[most]] = pairs[most] % width
    return found


def _stations(lon: Floats, lat: Floats, line: Ints, frame: LocalProjection, box: Box) -> _Stations:
    """Stations on the straight parts of the lines that overlap a box."""
    near = (np.maximum(lon[:-1], lon[1:]) >= box.west) & (np.minimum(lon[:-1], lon[1:]) <= box.east)
    near &= np.maximum(lat[:-1], lat[1:]) >= box.south
    near &= np.minimum(lat[:-1], lat[1:]) <= box.north
    start = np.flatnonzero(near & (line[:-1] == line[1:]))
    vertices = np.column_stack(frame.to_metres(lon, lat))
    step = vertices[start + 1] - vertices[start]
    length_m = np.hypot(*step.T)
    counts = np.ceil(length_m / _STEP_M).astype(np.int64) * (length_m <= _MAX_STRAIGHT_M)
    stretch = np.repeat(np.arange(len(start)), counts)
    share = (np.arange(len(stretch)) - ragged.offsets_from(counts)[stretch] + 0.5) / counts[stretch]
    return _Stations(
        line[start][stretch],
        vertices[start][stretch] + step[stretch] * share[:, None],
        step[stretch] / length_m[stretch, None],
        length_m[stretch] / counts[stretch],
    )


def _nearest(stations: _Stations, others: _Stations) -> tuple[Ints, Ints]:
    """The stations that have a parallel one of `others` beside them, and the nearest such."""
    reach_m = 1.3 * _MAX_OFFSET_M
    _, other = KDTree(others.keys()).query(stations.keys(), distance_upper_bound=reach_m)
    rows = np.flatnonzero(other < len(others.line))
    stations, others = stations.take(rows), others.take(other[rows])
    parallel = np.abs(np.vecdot(stations.heading, others.heading)) >= np.cos(_MAX_TURN_RAD)
    abreast = np.abs(np.vecdot(stations.position - others.position, others.heading)) <= _STEP_M
    kept = rows[parallel & abreast & (np.abs(_offset_m(stations, others)) <= _MAX_OFFSET_M)]
    return kept, other[kept]


def _offset_m(stations: _Stations, others: _Stations) -> Floats:
    """How far each station lies to the right of the other's line."""
    east, north = (stations.position - others.position).T
    return np.asarray(east * others.heading[:, 1] - north * others.heading[:, 0])


def _is_nearest_piece(city: City, ours: _Stations, theirs: _Stations) -> Bools:
    """Whether no other piece is nearer to the line, except for the opposite carriageway.

    Otherwise a side road or alley that the agency does not list would take the main road's class.
    """
    rival = np.arange(len(ours.line))
    if len(rival):
        rows, nearest = _nearest(theirs, ours)
        rival[rows] = nearest
    rivals = ours.take(rival)
    as_near = np.abs(_offset_m(ours, theirs)) <= np.abs(_offset_m(rivals, theirs)) + _TIE_M
    wrong_way = (city.network.access == Access.WRONG_WAY).reshape(-1, 2)
    flow = wrong_way[:, 1].astype(int) - wrong_way[:, 0]
    opposed = flow[ours.line] * flow[rivals.line] * np.vecdot(ours.heading, rivals.heading) < 0
    road_class = city.network.road_class[::2]
    return np.asarray(as_near | (opposed & (road_class[ours.line] == road_class[rivals.line])))
