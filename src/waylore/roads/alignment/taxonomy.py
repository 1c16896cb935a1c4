"""Taxonomies, or labels with descriptions: built in, read from a CSV file, or given in Python."""

import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import NamedTuple, TypeAlias

import polars as pl

from waylore._core.arrays import Floats
from waylore._io.files import as_path
from waylore._io.limits import SMALL_FILE, check_size
from waylore.errors import InputError, UnavailableError
from waylore.language import quoted
from waylore.trips.readers.columns import normalise
from waylore.trips.readers.delimited import CsvHeader, csv_errors, read_cells, split_line

HIGHWAY_MEANINGS = {
    "motorway": "Entry is restricted and the directions are divided. Expect two lanes or more each "
    "way and a hard shoulder, as on an Autobahn.",
    "trunk": "Only motorways matter more to the country. It may be divided or not.",
    "primary": "Ranks just below trunk. A major highway, of the kind that runs from one large town "
    "to another.",
    "secondary": "Ranks just below primary. It belongs to the national network, though to no major "
    "route, and typically runs from town to town.",
    "tertiary": "Ranks just below secondary. Villages, small towns and a city's local centres are "
    "joined by it, and minor streets reach major roads along it.",
    "unclassified": "Ranks last among through roads, as between hamlets, but is more than a way to "
    "properties.",
    "residential": "People use it to reach housing, which usually stands along it, and not to go "
    "from one settlement to another.",
    "living_street": "By law cars give way to pedestrians here and go very slowly, so children can "
    "play outside their homes.",
    "service": "An alley, or what vehicles use to enter and get around a site such as a car park, "
    "campsite or industrial estate.",
    "busway": "Bus rapid transit has this roadway to itself.",
    "track": "Farm and forestry vehicles are its main users, and it is often unpaved.",
    "pedestrian": "People on foot have this street, typically among shops; any vehicles are let in "
    "only at set hours.",
    "cycleway": "Set aside for cycling.",
    "path": "A path with no one kind of user, and no cars.",
    "footway": "Set aside for walking, like a footpath or sidewalk.",
    "bridleway": "Set aside for riding horses.",
    "steps": "Where a footway climbs by stairs.",
    "corridor": "An indoor hallway.",
    "platform": "Where passengers stand to board a bus or train.",
    "elevator": "A lift from one level to another.",
}
"""From the facts in OpenStreetMap's wiki. `road` is left out: it means an unknown class."""

FHWA_MEANINGS = {
    "Interstate": "No arterial ranks higher. These officially designated routes are divided and "
    "have limited access, so that long-distance travel between the nation's major urban areas has "
    "the greatest mobility.",
    "Other Freeway or Expressway": "Looks like an Interstate but lacks the designation. A barrier "
    "usually separates the directions, traffic enters and leaves by ramps or a very few at-grade "
    "intersections, and abutting land has no direct access.",
    "Principal Arterial": "A metropolitan area's highest-volume corridors, which reach its major "
    "activity centers. Mobility is high, although abutting land may have driveways and other roads "
    "may cross at grade.",
    "Minor Arterial": "Fills in and ties together the higher arterial system, for smaller "
    "geographic areas and moderate trip lengths. Local buses may use it, but it stays outside "
    "neighborhoods.",
    "Major Collector": "Trips pass along it between local roads and arterials, and in denser areas "
    "it also gives land access and circulation. Among collectors it is the longer and faster kind, "
    "with more signals.",
    "Minor Collector": "Trips pass along it between local roads and arterials, and in less dense "
    "areas it also gives land access and circulation. Among collectors it is the shorter and "
    "slower kind, with fewer signals.",
    "Local": "Where trips begin and end, with direct access to abutting land. Its layout often "
    "discourages through traffic. Most mileage is in this class.",
}
"""From the facts in Highway Functional Classification: Concepts, Criteria and Procedures (2013)."""

COLLECTOR = (
    "Collector",
    "Trips pass along it between local roads and arterials. It also gives land access and "
    "circulation within residential, commercial and industrial areas.",
)
"""Replaces Major and Minor Collector for a layer that does not distinguish them."""

FHWA_SPELLINGS = {
    "Interstate": ("1", "Principal Arterial - Interstate"),
    "Other Freeway or Expressway": (
        "2",
        "Other Freeways and Expressways",
        "Other Freeways & Expressways",
        "Principal Arterial - Other Freeways and Expressways",
    ),
    "Principal Arterial": ("3", "Other Principal Arterial", "Principal Arterial - Other"),
    "Minor Arterial": ("4",),
    "Major Collector": ("5",),
    "Minor Collector": ("6",),
    "Local": ("7",),
}
"""The FHWA's own codes and longer names for its classes, which agencies' layers often hold."""

Labels: TypeAlias = str | PathLike[str] | Mapping[str, str | None] | Sequence[str]
"""`fhwa` or `osm`, a CSV file, descriptions by label, or labels alone."""

_BUILT_IN = {"fhwa": FHWA_MEANINGS, "osm": HIGHWAY_MEANINGS}

_MAX_TERM_CHARACTERS = 400
_SPARE_COLUMNS = 40
"""Spare columns for descriptions that contain the separator but are not quoted."""
_SEPARATORS = ",;\t|"
_LABEL_COLUMNS = ("label", "class", "category", "name", "code")
_MEANING_COLUMNS = ("description", "definition", "meaning")


class Term(NamedTuple):
    """A label as the user spells it, and its description, which may be empty."""

    label: str
    meaning: str


Taxonomy: TypeAlias = tuple[Term, ...]


def spelling_key(label: str) -> str:
    """Normalise a label, so that `Minor_Arterial` equals `minor arterial` and `01` equals `1.0`."""
    text = unicodedata.normalize("NFKC", label).casefold().strip()
    if number := re.fullmatch(r"0*(\d+)(\.0+)?", text):
        return number[1]
    return re.sub(r"(?<=[^\W\d])[-\u2013](?=\w)", "", re.sub(r"[\s_]", "", text))


def term_text(term: Term, named: bool = True) -> str:
    """The term on one line, escaped so that it cannot be read as a turn of a conversation."""
    name = term.label.replace("_", " ") if named or not term.meaning else ""
    text = unicodedata.normalize("NFC", ": ".join(filter(None, [name, term.meaning])))
    return quoted(text, _MAX_TERM_CHARACTERS)[1:-1]


def term_vectors(terms: Taxonomy) -> Floats:
    """A unit vector for each term, from the multilingual text encoder."""
    from waylore.language.embedding import embed_texts

    try:
        return embed_texts(list(map(term_text, terms))).astype(float)
    except UnavailableError as error:
        raise UnavailableError(f"{error} Or ask a server: `llm=NAME` `base_url=URL`.") from error


def as_first_released(terms: Taxonomy) -> Taxonomy:
    """The built-in terms as 0.1.0 described them. Replies that users paid for are cached so."""
    earlier = dict(read_taxonomy(Path(__file__).with_name("earlier_descriptions.csv")))
    built_in = {*HIGHWAY_MEANINGS.items(), *FHWA_MEANINGS.items(), COLLECTOR}
    return tuple(Term(t.label, earlier[t.label]) if t in built_in else t for t in terms)


def read_taxonomy(labels: Labels) -> Taxonomy:
    """The terms in the order given, each once, under the first of its spellings."""
    firsts: dict[str, Term] = {}
    for term in read_spellings(labels):
        firsts.setdefault(spelling_key(term.label), term)
    return tuple(firsts.values())


def read_spellings(labels: Labels) -> Taxonomy:
    """The terms in the order given, with a separate term for each spelling of a label."""
    if isinstance(labels, str) and labels.strip().lower() in _BUILT_IN:
        labels = _BUILT_IN[labels.strip().lower()]
    if isinstance(labels, str | PathLike):
        return _terms(_rows(as_path(labels, "list of labels")), str(labels))
    if isinstance(labels, Mapping):
        return _terms(labels.items(), "The list")
    if isinstance(labels, pl.DataFrame) or hasattr(labels, "columns"):
        raise InputError("Give a table's labels as dict(zip(labels, descriptions)).")
    return _terms(((label, None) for label in labels), "The list")


def _terms(rows: Iterable[tuple[object, object]], source: str) -> Taxonomy:
    terms: dict[str, Term] = {}
    meanings: dict[str, str] = {}
    for row in rows:
        # `c == c` is false for NaN, which pandas uses for a missing value.
        term = Term(*(" ".join(str(c).split()) if c is not None and c == c else "" for c in row))
        if term.meaning and not term.label:
            raise InputError(f"{source} has a description with no label: {term.meaning[:60]!r}.")
        if not term.label:
            continue
        if meanings.setdefault(spelling_key(term.label), term.meaning) != term.meaning:
            raise InputError(f"{source} describes {term.label!r} twice; keep one description.")
        terms[term.label] = term
    if not terms:
        raise InputError(f"{source} has no labels.")
    return tuple(terms.values())


def _rows(path: Path) -> list[tuple[str, str]]:
    if not path.is_file():
        raise InputError(f"{path} is neither a CSV file nor one of {', '.join(_BUILT_IN)}.")
    check_size(path, SMALL_FILE)
    with csv_errors(str(path)):
        lines = path.read_text(encoding="utf-8-sig").split("\n")
        header = _find_header(lines, path)
        body = [line for line in lines[header.lines :] if line.strip()]
        numbers = list(map(str, range(len(header.names) + _SPARE_COLUMNS)))
        rows = read_cells("\n".join(body) + "\n", header.separator, numbers).fill_null("").rows()
    return [_term_cells(row, header, path) for row in rows if not _is_skipped(row, header)]


def _find_header(lines: list[str], path: Path) -> CsvHeader:
    """The first line that names the labels and descriptions, or else the labels alone."""
    headers = [
        CsvHeader(number + 1, separator, names)
        for number, line in enumerate(lines[:100])
        for separator in sorted(_SEPARATORS, key=line.count, reverse=True)
        if _column(names := [normalise(n) for n in split_line(line, separator)], _LABEL_COLUMNS)
        is not None
    ]
    described = [h for h in headers if _column(h.names, _MEANING_COLUMNS) is not None]
    if not headers:
        first = next((line for line in lines if line.strip()), "")
        raise InputError(
            f"{path} needs the header label,description above its rows; it starts {first[:60]!r}."
        )
    if not described and sum(map(bool, headers[0].names)) > 1:
        raise InputError(
            f"{path} does not say which of its columns ({lines[headers[0].lines - 1][:60]}) "
            "describes the labels. Name it description, or keep only the labels."
        )
    return (described or headers)[0]


def _column(names: list[str], choices: tuple[str, ...]) -> int | None:
    found = (name for choice in choices for name in names if name in (choice, f"{choice}s"))
    return next((names.index(name) for name in found), None)


def _is_skipped(row: tuple[str, ...], header: CsvHeader) -> bool:
    """Whether a row is a comment, a Markdown rule or a repeated header."""
    repeated = [normalise(cell) for cell in row[: len(header.names)]] == header.names
    return repeated or bool(re.match(r"#\s|```|[-:+= ]{3,}$", "".join(row).strip()))


def _term_cells(row: tuple[str, ...], header: CsvHeader, path: Path) -> tuple[str, str]:
    label, meaning = (_column(header.names, names) for names in (_LABEL_COLUMNS, _MEANING_COLUMNS))
    assert label is not None
    last = max(column for column, name in enumerate(header.names) if name)
    cells = list(row)
    if surplus := [cell.strip() for cell in row[last + 1 :] if cell.strip()]:
        if meaning not in (last, None):
            raise InputError(
                f"The row of {row[label]!r} in {path} has more cells than the header. "
                f"Put quotes round cells that hold {header.separator!r}."
            )
        cells[last] = f"{header.separator} ".join([row[last].strip(), *surplus])
    return cells[label], "" if meaning is None else cells[meaning]
