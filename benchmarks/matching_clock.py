"""How much the matcher's use of the fixes' times moves the travel-time score of a driven route.

    python benchmarks/matching_clock.py TRIPS MAP [--trips 60000]

The same trips are matched with their own times, with a fix a minute whatever the clock said, and
with no times, which also makes the matcher take sparse fixes for points placed by hand. All routes
then get their times by one rule, and are scored on the trips that are whole in every match.
"""

import argparse
from dataclasses import replace

import numpy as np

import waylore as wl
from waylore._core import ragged
from waylore.matching import match_trips


def match_at(trips, city, time):
    """Match with these times, and then put the real ones back for the engine to learn from."""
    matched = match_trips(replace(trips, time=time), city)
    routes, placed = matched.routes, matched.fix_rows >= 0
    # All routes are laid end to end, a metre apart, so that one interpolation serves them all.
    owner, fix_owner = ragged.owners(routes.offsets), ragged.owners(trips.offsets)[placed]
    starts_m = np.cumsum(routes.length_m + 1) - routes.length_m - 1
    exit_m = np.cumsum(routes.metres, dtype=float) + owner
    fix_m = np.maximum.accumulate(starts_m[fix_owner] + matched.fixes.along_m[placed])
    first, last = trips.at_start(trips.time)[owner], trips.at_end(trips.time)[owner]
    exit_ = np.interp(exit_m, fix_m, trips.time[placed]).clip(first, last)
    exit_ = np.where(np.diff(owner, append=-1) != 0, last, exit_)
    enter = np.where(np.diff(owner, prepend=-1) != 0, first, np.roll(exit_, 1))
    return replace(matched, trips=trips, enter=enter, exit=np.maximum(exit_, enter))


def compare(matches):
    usable = True
    for matched in matches.values():
        placed, trips = (matched.fix_rows >= 0).astype(float), matched.trips
        usable &= matched.whole & (trips.at_start(placed) == 1) & (trips.at_end(placed) == 1)
        usable &= matched.routes.length_m >= 300
    print(f"{usable.sum():,} of {len(usable):,} trips are whole in every match")
    for name, matched in matches.items():
        found = wl.evaluate("travel-time", matched.take(np.flatnonzero(usable)), engine="classic")
        print(f"{name:16}MAE {found.metrics['classic']['mae_s']:.2f} s", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source")
    parser.add_argument("map")
    parser.add_argument("--trips", type=int, default=60_000)
    options = parser.parse_args()
    trips, city = wl.read_trips(options.source), wl.read_city(options.map)
    trips = trips.take(np.unique(np.linspace(0, len(trips) - 1, options.trips).astype(int)))
    clocks = {
        "own times": trips.time,
        "even times": 60.0 * np.arange(len(trips.time)),
        "no times": np.full(len(trips.time), np.nan),
    }
    compare({name: match_at(trips, city, time) for name, time in clocks.items()})


if __name__ == "__main__":
    main()
