"""A town with an agency's layer, and a scripted model that goes by words in the descriptions."""

import re

import geopandas
import shapely

from tests import maps

BLOCK_M = 300
SIZE = 9
CLASSES = {"K1": "Takes heavy traffic.", "K2": "Gathers from a quarter.", "K3": "Serves houses."}


def reader(call):
    """Picks the option that shares a telling word with the term, or else the first."""
    options = re.findall(r"^\((\w+)\) (.*)", call.text, re.M)
    term = re.sub(r"(?m)^\(\w+\) .*", "", call.text)
    words = [word for word in ("heavy", "houses") if word in term]
    words += ["heavy", "highest-volume"] * ("major highway" in term)
    words += ["houses", "trips begin"] * ("housing" in term)
    return next((key for key, text in options if any(w in text for w in words)), options[0][0])


def write_lines(path, lines, crs=4326, **columns):
    """Lines in metres, as lists of points or as shapes."""
    shapes = [shapely.LineString(line) if isinstance(line, list) else line for line in lines]
    shapes = shapely.transform(shapes, maps.degrees, interleaved=False)
    frame = geopandas.GeoDataFrame(columns, geometry=list(shapes), crs=4326).to_crs(crs)
    frame.to_parquet(path) if path.suffix == ".parquet" else frame.to_file(path)
    return path


def write_town(path):
    """Every fourth street is primary, the rest residential."""
    return maps.write_grid(path, SIZE, SIZE, BLOCK_M, main_every=4)


def true_class(name):
    """Streets 2 and 6, and those avenues, are a class that the map does not show."""
    return ["K1", "K3", "K2", "K3"][int(name.split()[1]) % 4]


def write_agency(path, keep=lambda name, block: True, spell=str):
    """A line for each block of each street, surveyed 3 m off."""
    rows = [
        (f"{kind} {number}", block, [(3 + x, 3 + y)[::way] for x in (x0, x0 + BLOCK_M)])
        for kind, way in (("Street", 1), ("Avenue", -1))
        for number, y in enumerate(range(0, SIZE * BLOCK_M, BLOCK_M))
        for block, x0 in enumerate(range(0, (SIZE - 1) * BLOCK_M, BLOCK_M))
    ]
    names, _, lines = zip(*(row for row in rows if keep(*row[:2])), strict=True)
    return write_lines(path, lines, street=names, kind=[spell(true_class(n)) for n in names])
