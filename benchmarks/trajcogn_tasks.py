"""trajcogn beside classic and auto on the test trips, at fixed steps, with the processor time.

Usage: python benchmarks/trajcogn_tasks.py TRIPS MAP TASK=STEPS... [--pretraining-steps N]
"""

import argparse
import time

import waylore as wl


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source")
    parser.add_argument("map")
    parser.add_argument("runs", nargs="+", metavar="TASK=STEPS")
    parser.add_argument("--pretraining-steps", type=int, default=100)
    options = parser.parse_intermixed_args()
    trips = wl.read_trips(options.source)
    matched = wl.match(trips, wl.read_city(options.map, around=trips))
    for task, steps in (run.split("=") for run in options.runs):
        start, first = time.process_time(), options.pretraining_steps
        print(wl.evaluate(task, matched, steps=int(steps), pretraining_steps=first))
        print(f"{time.process_time() - start:.0f} CPU s in all\n", flush=True)


if __name__ == "__main__":
    main()
