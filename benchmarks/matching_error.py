"""Route error on drives with known routes, beside fastmm.

    python benchmarks/matching_error.py FOLDER [--no-peer]

FOLDER holds a folder for each drive, with roads.osm.pbf, track.csv and route.csv. The error is
(length wrongly added + length missed) / true length, over whole directed edges, capped at 1.
"""

import argparse
from itertools import pairwise
from pathlib import Path

import numpy as np
import polars as pl
from peers import FastMM

from waylore._core.geometry import distance_m
from waylore.city import read_city
from waylore.matching import match_trips
from waylore.trips import read_trips

INTERVALS_S = (1, 5, 15, 30, 60, 120)


def edges_along(lon, lat):
    points = zip(np.round(lon, 6).tolist(), np.round(lat, 6).tolist(), strict=True)
    return {(*start, *end) for start, end in pairwise(points)}


def edges_of(city, segments):
    network, edges = city.network, set()
    for segment in set(segments):
        start, end = network.vertex_offsets[segment >> 1 : (segment >> 1) + 2]
        step = -1 if segment & 1 else 1
        edges |= edges_along(network.lon[start:end][::step], network.lat[start:end][::step])
    return edges


def length_m(edges):
    return distance_m(*np.array(list(edges), float).reshape(-1, 4).T).sum()


def route_error(found, true):
    return min(length_m(found ^ true) / length_m(true), 1)


def thinned(trips, every):
    fixes = np.unique(np.append(np.arange(0, len(trips.lon), every), len(trips.lon) - 1))
    return trips.select(np.array([0]), np.array([0, len(fixes)]), fixes)


def load(drive):
    trips = read_trips(pl.read_csv(drive / "track.csv").with_columns(trip_id=pl.lit(drive.name)))
    route = pl.read_csv(drive / "route.csv")
    true = edges_along(route["lon"].to_numpy(), route["lat"].to_numpy())
    return trips, read_city(drive / "roads.osm.pbf"), true


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--no-peer", action="store_true")
    options, rows = parser.parse_args(), []
    for drive in sorted(options.folder.iterdir()):
        trips, city, true = load(drive)
        peer = None if options.no_peer else FastMM(city, 3000)
        for every in INTERVALS_S:
            track = thinned(trips, every)
            found = {"waylore": match_trips(track, city).routes.segment.tolist()}
            if peer:
                found["fastmm"] = peer.segments(peer.prepare(track)[0])
            for matcher, segments in found.items():
                error = 100 * route_error(edges_of(city, segments), true)
                rows.append((matcher, every, error))
    table = pl.DataFrame(rows, ["matcher", "interval_s", "error"], orient="row")
    table = table.pivot("interval_s", index="matcher", aggregate_function="mean")
    with pl.Config(float_precision=2):
        print(table)


if __name__ == "__main__":
    main()
