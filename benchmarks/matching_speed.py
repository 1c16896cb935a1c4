"""Fixes matched per second and peak memory, beside fastmm and Leuven. Each runs in its own process.

    python benchmarks/matching_speed.py TRIPS MAP --table-m 2000 [--no-leuven]

Preparation and reading are outside the timed loops, but inside "whole command" and every peak.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time

RUNS = ("waylore, 1 thread", "waylore, 2 threads", "fastmm", "leuven")
PEER_TRIPS = {"fastmm": 30_000, "leuven": 40}


def loop_rate(options):
    import numpy as np
    from peers import FastMM, Leuven

    from waylore.city import read_city
    from waylore.trips import read_trips

    trips, city = read_trips(options.trips), read_city(options.map)
    if options.only in PEER_TRIPS:  # an even sample, since these take long
        trips = trips.take(np.arange(0, len(trips), -(-len(trips) // PEER_TRIPS[options.only])))
        peer = FastMM(city, options.table_m) if options.only == "fastmm" else Leuven(city)
        tracks, start = peer.prepare(trips), time.perf_counter()
        for track in tracks:
            peer.match(track)
        return len(trips.lon) / (time.perf_counter() - start)

    from waylore._core import ragged
    from waylore.batch.partitions import PARTITION_FIXES
    from waylore.matching import match_trips

    match_trips(trips.take(np.arange(1)), city)
    repeats, start = -(-1_000_000 // len(trips.lon)), time.perf_counter()
    for _ in range(repeats):
        for span in ragged.batches(trips.offsets, PARTITION_FIXES):
            match_trips(trips.take(np.arange(*span)), city, jobs=RUNS.index(options.only) + 1)
    return repeats * len(trips.lon) / (time.perf_counter() - start)


def measured(command, **environment):
    """A command's output, its wall seconds and its peak megabytes."""
    with tempfile.TemporaryFile("w+") as output:
        start = time.perf_counter()
        process = subprocess.Popen(
            command, stdout=output, stderr=subprocess.DEVNULL, env=os.environ | environment
        )
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start
        if status:
            sys.exit(f"Failed: {' '.join(command)}")
        output.seek(0)
        return output.read(), seconds, usage.ru_maxrss / 1024


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trips")
    parser.add_argument("map")
    parser.add_argument("--table-m", type=float, default=2000, help="the reach of fastmm's table")
    parser.add_argument("--no-leuven", action="store_true")
    parser.add_argument("--only", choices=RUNS, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.only:
        print(f"\nrate={loop_rate(options)}", flush=True)
        return
    rates = {}
    for run in RUNS[: -1 if options.no_leuven else None]:
        output, _, megabytes = measured([sys.executable, *sys.argv, "--only", run])
        rates[run] = rate = float(output.split("rate=")[1].split()[0])
        print(f"{run:24}{rate:12,.0f} fixes/s{megabytes:8,.0f} MB", flush=True)
    waylore = [sys.executable, "-m", "waylore"]
    fixes = json.loads(measured([*waylore, "inspect", options.trips, "--json"])[0])["rows_kept"]
    with tempfile.TemporaryDirectory() as folder:
        command = [*waylore, "match", options.trips, "--map", options.map, "--jobs", "1"]
        _, seconds, megabytes = measured([*command, "-o", f"{folder}/out"], WAYLORE_CACHE=folder)
    run, rate = "waylore, whole command", fixes / seconds
    print(f"{run:24}{rate:12,.0f} fixes/s{megabytes:8,.0f} MB{seconds:8.1f} s")
    loop, whole = rates[RUNS[0]] / rates["fastmm"], rate / rates["fastmm"]
    print(f"Against fastmm's loop: {loop:.1f}x on one thread, {whole:.1f}x for the whole command")


if __name__ == "__main__":
    main()
