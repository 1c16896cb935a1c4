"""An agency's own labels: from a column of its line layer onto our pieces."""

import re
from typing import NamedTuple

import numpy as np
import polars as pl

from waylore._core.arrays import Ints
from waylore._core.display import log
from waylore._core.geometry import Box
from waylore._io.files import PathLike, as_path
from waylore.city import City
from waylore.city.layers import VectorLayer, read_layer
from waylore.city.reading import LAYER_SUFFIXES
from waylore.errors import InputError
from waylore.roads.alignment.definitions import COLLECTOR, FHWA_SPELLINGS
from waylore.roads.alignment.overlay import REACH_M, overlay
from waylore.roads.alignment.taxonomy import Taxonomy, Term, read_taxonomy, spelling_key

_BLANKS = ("", "n/a", "na", "nan", "null", "<null>", "none", "unknown", "-", "0")
"""What stands for no label, unless the taxonomy has such a class."""
_FHWA_PREFIX = r"(?i)^(\d+[\W_]+(?=[a-z]))?((urban|rural)[\W_]+)?"


class Verified(NamedTuple):
    """The classes as the layer uses them, and each piece's place among them, or -1."""

    taxonomy: Taxonomy
    labels: Ints


def read_verified(
    city: City, taxonomy: Taxonomy, lines: PathLike | None, column: str | None
) -> Verified:
    """Join a layer's labels to the pieces. Without `column`, the one that holds labels is found."""
    if lines is None:
        if column is not None:
            raise InputError("--label-column names a column of --labels; give that layer too.")
        return Verified(taxonomy, np.full(len(city.pieces), -1))
    path = as_path(lines, "label layer")
    if not path.is_file() or path.suffix.lower() not in LAYER_SUFFIXES:
        raise InputError(f"{lines} is not a file of lines ({', '.join(LAYER_SUFFIXES)}).")
    layer = read_layer(path, "lines", ("LineString",))
    values = _column(layer, column, taxonomy, lines).fill_null("")
    spellings = _spellings(taxonomy)
    keys = _keys(values.unique().sort(), taxonomy)
    if _is_fhwa(taxonomy) and spelling_key(COLLECTOR[0]) in keys.values():
        taxonomy, spellings = _with_collector(taxonomy, spellings, set(keys.values()))
    if strange := [value for value, key in keys.items() if key not in spellings]:
        raise InputError(
            f"The column {values.name!r} of {lines} holds {_some(strange)}, not among the classes "
            f"({_some([term.label for term in taxonomy])}). Rename or blank those, or pass --to a "
            "CSV file with the label and description of each class that the layer uses."
        )
    places = {term.label: place for place, term in enumerate(taxonomy)}
    classes = values.replace_strict({v: places.get(spellings[k], -1) for v, k in keys.items()})
    if (classes < 0).all():
        raise InputError(f"The column {values.name!r} of {lines} holds no labels.")
    labels = overlay(city, layer.shapes, classes.to_numpy())
    if (labels < 0).all():
        raise _apart(city, layer, lines)
    log.info(f"{lines} labels {(labels >= 0).sum():,} of {len(labels):,} road pieces.")
    return Verified(taxonomy, labels)


def _column(
    layer: VectorLayer, column: str | None, taxonomy: Taxonomy, lines: PathLike
) -> pl.Series:
    names = [name for name in layer.table.columns if name != "geometry"]
    if column is None:
        fitting = [name for name in names if _holds_labels(layer.text(name), taxonomy)]
        if len(fitting) != 1:
            raise InputError(
                f"Say with --label-column which column of {lines} holds the labels: "
                f"{_some(fitting or names, 40)}."
            )
        [column] = fitting
    elif not layer.has(column):
        raise InputError(f"{lines} has no column {column!r}; it has {_some(names, 40)}.")
    return layer.text(column).alias(column)


def _holds_labels(column: pl.Series, taxonomy: Taxonomy) -> bool:
    """Whether most values are names of classes. Numbers are no sign: they may count lanes."""
    known = {key for key, label in _spellings(taxonomy).items() if label and not key.isdigit()}
    keys = _keys(column.drop_nulls().unique(maintain_order=True).head(1000), taxonomy).values()
    return 2 * sum(key in known for key in keys) >= max(len(keys), 1)


def _keys(values: pl.Series, taxonomy: Taxonomy) -> dict[str, str]:
    """Each value's `spelling_key`. Layers of FHWA classes often put a code or setting in front."""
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
    """The FHWA's classes for a layer that says plain `Collector`: one class in place of two."""
    both = Term(*COLLECTOR)
    kinds = [term.label for term in taxonomy if term.label.endswith(both.label)]
    if any(spellings.get(key) in kinds for key in used):
        log.warning("Lines that say only Collector are left out, since others say which kind.")
        return taxonomy, spellings | {spelling_key(both.label): ""}
    merged = tuple(dict.fromkeys(both if term.label in kinds else term for term in taxonomy))
    return merged, spellings | {spelling_key(both.label): both.label}


def _apart(city: City, layer: VectorLayer, lines: PathLike) -> InputError:
    import shapely

    return InputError(
        f"No labelled line of {lines} runs along a road of the map, within {REACH_M:g} m. The "
        f"lines cover {Box(*shapely.total_bounds(layer.shapes))}, and the map {city.box}."
    )


def _some(names: list[str], most: int = 8) -> str:
    shown = ", ".join(repr(name[:40]) for name in names[:most]) or "none"
    return shown if len(names) <= most else f"{shown} and {len(names) - most:,} more"
