"""Time and memory to read a map, and the PBF decoder beside osmium.

python benchmarks/map_reading.py FOLDER [--million-nodes 30]
python benchmarks/map_reading.py MAP.osm.pbf

Given a folder, it generates a country's extract there, once, and reads one town from it. The
country is a square of 1 km tiles, each with a street grid, buildings and cafes. Tiles take their
ids in a random order, so that, as in a real extract, a town's nodes are spread through the file.

The decoder and osmium do the same job: a line and the road tags of every highway in the town, or
in the whole of a given map. Each figure comes from a new process, and includes loading the decoder.
"""

import argparse
import multiprocessing
import os
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from pathlib import Path

import numpy as np
import osmium
import polars as pl
import shapely

from waylore._core.geometry import LocalProjection
from waylore.city import read_city
from waylore.city.area import Area
from waylore.city.osm.road_tags import ROAD_KEYS
from waylore.trips import Trips

ORIGIN = LocalProjection(10.0, 48.0)
STREETS, BUILDINGS, CAFES = 10, 200, 20
NODES_PER_TILE = STREETS**2 + 4 * BUILDINGS + CAFES
TOWN_M = 10_000


def node_lines(tiles, places, side, random):
    """Nodes in osmium's text format, OPL."""
    street = np.stack(np.divmod(np.arange(STREETS**2), STREETS), axis=1) * (1000 / STREETS)
    corners = np.array([[0, 0], [12, 0], [12, 9], [0, 9]])
    houses = random.uniform(0, 1000, (len(tiles), BUILDINGS, 1, 2)) + corners
    cafes = random.uniform(0, 1000, (len(tiles), CAFES, 2))
    streets = np.broadcast_to(street, (len(tiles), *street.shape))
    points = np.concatenate([streets, houses.reshape(len(tiles), -1, 2), cafes], axis=1)
    points += random.normal(0, 1, points.shape)
    points += 1000 * np.stack(np.divmod(places[tiles], side), axis=1)[:, None]
    lon, lat = ORIGIN.to_degrees(*points.reshape(-1, 2).T)
    ids = (tiles[:, None] * NODES_PER_TILE + np.arange(NODES_PER_TILE)).ravel() + 1
    is_cafe = (pl.col("id") - 1) % NODES_PER_TILE >= NODES_PER_TILE - CAFES
    tags = pl.when(is_cafe).then(pl.format("amenity=cafe,name=Cafe{}", "id")).otherwise(pl.lit(""))
    table = pl.DataFrame({"id": ids, "lon": lon.round(7), "lat": lat.round(7)})
    return table.select(pl.format("n{} T{} x{} y{}", "id", tags, "lon", "lat"))


def way_lines(tiles, places, side, _):
    tile_at = np.pad(np.argsort(places).reshape(side, side), (0, 1), mode="edge")
    column, row = np.divmod(places[tiles], side)
    lattice = np.arange(STREETS**2).reshape(STREETS, STREETS)

    def nodes(tile, numbers):
        return tile[:, None, None] * NODES_PER_TILE + numbers + 1

    def streets(lines, next_tile):
        own, onward = nodes(tiles, lines), nodes(next_tile, lines[:, :1])
        return np.dstack(
            [own, np.where((next_tile == tiles)[:, None, None], own[..., -1:], onward)]
        )

    east, north = (
        streets(lattice.T, tile_at[column + 1, row]),
        streets(lattice, tile_at[column, row + 1]),
    )
    outlines = nodes(tiles, STREETS**2 + 4 * np.arange(BUILDINGS)[:, None] + [0, 1, 2, 3, 0])
    kinds = [
        (np.hstack([east, north]), 0, pl.format("highway=residential,name=Street{}", "id")),
        (outlines, 2 * STREETS, pl.lit("building=yes")),
    ]
    parts = []
    for refs, first, tags in kinds:
        ids = tiles[:, None] * (2 * STREETS + BUILDINGS) + first + np.arange(refs.shape[1]) + 1
        table = pl.DataFrame({"id": ids.ravel(), "refs": refs.reshape(ids.size, -1)})
        listed = pl.col("refs").cast(pl.List(pl.String)).list.join(",n")
        parts.append(table.select("id", line=pl.format("w{} T{} Nn{}", "id", tags, listed)))
    return pl.concat(parts).sort("id").drop("id")


def write_country(path, side):
    random = np.random.default_rng(0)
    places = random.permutation(side**2)
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        text, partial = Path(folder, "part.opl"), Path(folder, path.name)
        with osmium.SimpleWriter(osmium.io.File(str(partial), "pbf,add_metadata=false")) as writer:
            for lines in (node_lines, way_lines):
                for tiles in np.array_split(np.arange(side**2), side**2 // 1000 + 1):
                    table = lines(tiles, places, side, random)
                    table.write_csv(text, include_header=False, quote_style="never")
                    osmium.apply(osmium.io.Reader(text), writer)
        partial.replace(path)


def town_trips(shift_m):
    """A thousand trips across a town, one of them with a fix on the far side of the country."""
    ends = np.random.default_rng(0).uniform(0, TOWN_M, (1000, 2, 2)) + 15_000 + shift_m
    points = np.linspace(ends[:, 0], ends[:, 1], 40, axis=1).reshape(-1, 2)
    points[20] = 170_000
    table = pl.DataFrame({"trip_id": np.arange(1000)})
    clock = np.arange(40_000) * 30.0
    return Trips(table, np.arange(1001) * 40, *ORIGIN.to_degrees(*points.T), clock, clock[::40])


def read_town(path, shift_m):
    return f"{len(read_city(path, around=town_trips(shift_m))):,} segments"


def highways_by_decoder(path, box):
    from waylore.city.osm.extract import TagFilter, read_extract

    area = Area.of_box(box) if box else Area.everywhere()
    extract = read_extract(path, area, TagFilter(["highway"], ROAD_KEYS))
    ways = extract.ways.with_tags(["highway"], ROAD_KEYS)
    return count_highways(ways, extract.lines(ways["nodes"]), box)


def highways_by_osmium(path, box):
    """Uses osmium's compiled filters and geometry factory, so that Python sees only highways."""
    ways = osmium.FileProcessor(path, osmium.osm.NODE | osmium.osm.WAY).with_locations()
    ways = ways.with_filter(osmium.filter.EntityFilter(osmium.osm.WAY))
    factory, tags, lines = osmium.geom.WKBFactory(), [], []
    for way in ways.with_filter(osmium.filter.KeyFilter("highway")):
        with suppress(osmium.InvalidLocationError, RuntimeError):  # clipped, or a single point
            lines.append(factory.create_linestring(way))
            tags.append(dict(way.tags))
    table = pl.DataFrame(tags, dict.fromkeys(["highway", *ROAD_KEYS], pl.String))
    return count_highways(table, shapely.from_wkb(lines), box)


def count_highways(table, lines, box):
    kept = shapely.intersects(lines, shapely.box(*box)) if box else shapely.is_geometry(lines)
    return f"{kept.sum():,} highways, {table.filter(kept)['name'].count():,} named"


def measured(job, *args):
    wall_s, cpu_s = time.perf_counter(), time.process_time()
    result = job(*args)
    wall_s, cpu_s = time.perf_counter() - wall_s, time.process_time() - cpu_s
    peak_mb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    return f"{wall_s:6.2f} s  {cpu_s:6.2f} s CPU  {peak_mb:5.0f} MB  {result}"


def in_new_process(job, *args):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(job, *args).result()


def country(folder, million_nodes):
    side = round((million_nodes * 1e6 / NODES_PER_TILE) ** 0.5)
    path = folder / f"country-{side}km.osm.pbf"
    if not path.exists():
        folder.mkdir(parents=True, exist_ok=True)
        in_new_process(write_country, path, side)
    return path


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("path", type=Path, help="an extract, or a folder for the generated one")
    parser.add_argument("--million-nodes", type=float, default=30)
    options = parser.parse_args()
    path, box, runs = options.path, None, []
    if not path.is_file():
        path = country(path, options.million_nodes)
        box = town_trips(0).take(np.arange(1, 1000)).box.grown(2000)
        shifts_m = {"first read": 0, "again": 0, "300 m along": 300}
        shifts_m |= {f"{km} km along": 1000 * km for km in (10, 20, 30)}
        runs = [(label, read_town, shift_m) for label, shift_m in shifts_m.items()]
    runs += [("decoder", highways_by_decoder, box), ("osmium", highways_by_osmium, box)]
    print(f"{path.name}, {path.stat().st_size / 1e6:.1f} MB")
    with tempfile.TemporaryDirectory() as cache:
        os.environ["WAYLORE_CACHE"] = cache
        for label, job, argument in runs:
            print(f"{label:12}", in_new_process(measured, job, path, argument))


if __name__ == "__main__":
    main()
