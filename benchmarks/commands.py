"""Every command and its Python call, on a small and a large input, cold and warm. Needs Linux.

python benchmarks/commands.py DATA FOLDER [--geolife GEOLIFE] [--rows REGEX] [--sizes small]

FOLDER keeps the inputs, and the models that `predict` rows need. Times are wall seconds,
and megabytes are the warm run's peak.

A run starts with no compiled kernels and an empty Waylore cache, and takes the rows in order. So a
cold command pays for what no row above it needed, as it would for a new user; for the whole of its
first-run cost, select it alone. Warm is the same command again. Python's bytecode, language models
and the system's file cache are always warm.

The calls then share one interpreter, with those caches filled and the trips already matched. Cold
is the first call, warm the second, and memory is the interpreter's peak during the call.
"""

import argparse
import functools
import os
import re
import shutil
import subprocess
import sys
import time
from importlib.util import find_spec
from pathlib import Path

from command_rows import ROWS

MAPS = {"small": ("copenhagen", "helsinki"), "large": ("honolulu", "malta")}
"""Of the fleet, and for `roads`."""


def paths_of(size, data, folder):
    fleet_map, roads = (data / "cities" / f"{place}.osm.pbf" for place in MAPS[size])
    paths = {
        "trips": folder / "inputs" / f"{size}.csv",
        "few": folder / "inputs" / f"{size}-few.csv",
        "geolife": folder / "inputs" / f"{size}-geolife",
        "formats": folder / "inputs" / f"{size}-formats",
        "gpx": folder / "inputs" / "drive.gpx",
        "gpx_map": data / "matching-truth-large" / "13" / "roads.osm.pbf",
        "map": fleet_map,
        "roads": roads,
        "baltimore": data / "baltimore" / "map.osm.pbf",
        "verified": data / "baltimore" / "functional-classes.parquet",
        "out": folder / size,
    }
    return {name: str(path) for name, path in paths.items()}


def command_runner(row, paths):
    words = [word.format(**paths) for word in row.command.split()]

    def run():
        # This process must stay small until then: a child starts with its parent's peak.
        process = subprocess.Popen(
            [sys.executable, "-m", "waylore", *words],
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            text=True,
        )
        notes = process.stderr.read()
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            raise RuntimeError(notes[-500:])
        return usage.ru_maxrss / 1024

    return run


def call_runner(row, paths):
    import waylore as wl

    names = {"wl": wl, "model": functools.cache(lambda name: wl.load(f"{paths['out']}/{name}"))}
    if re.search(r"\bmatched\b", row.call):
        names["matched"] = kept(wl.match, paths["trips"], paths["map"])
    if re.search(r"\blegs\b", row.call):
        names["legs"] = kept(wl.read_trips, paths["geolife"])
    call = row.call.format(**{name: repr(path) for name, path in paths.items()})

    def run():
        Path("/proc/self/clear_refs").write_text("5")  # forget the peak so far
        eval(call, names)
        peak_kb = re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]
        return int(peak_kb) / 1024

    return run


@functools.cache
def kept(read, *paths):
    return read(*paths)


def cold_and_warm(run):
    cells = []
    for _ in range(2):
        start = time.perf_counter()
        megabytes = run()
        cells.append(seconds(time.perf_counter() - start))
    return [*cells, f"{megabytes:,.0f}"]


def seconds(value):
    return f"{value:.{2 if value < 1 else 1 if value < 20 else 0}f}"


def print_table(title, rows, runner, options):
    heads = [
        f"{size.title()}, {state}" for size in options.sizes for state in ("cold", "warm", "MB")
    ]
    print(f"\n| {title} | {' | '.join(heads)} |\n|{'---|' * (len(heads) + 1)}", flush=True)
    for row in rows:
        cells = []
        for size in options.sizes:
            try:
                paths = paths_of(size, options.data, options.folder)
                cells += cold_and_warm(runner(row, paths)) if size in row.sizes else [""] * 3
            except Exception as error:  # one row's fault should not cost the whole table
                print(f"{row.name}, {size}: {error}", file=sys.stderr)
                cells += ["failed", "", ""]
        print(f"| {row.name} | {' | '.join(cells)} |", flush=True)


def use_caches(folder):
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # an installed package has its bytecode
    os.environ.update(NUMBA_CACHE_DIR=str(folder / "numba"), WAYLORE_CACHE=str(folder / "waylore"))


def prepare_inputs(options):
    inputs, scratch = options.folder / "inputs", options.folder / "preparing"
    if not inputs.exists():
        shutil.rmtree(scratch, ignore_errors=True)
        scratch.mkdir(parents=True)
        script = Path(__file__).with_name("command_inputs.py")
        geolife = [options.geolife] if options.geolife else []
        subprocess.run([sys.executable, script, options.data, scratch, *geolife], check=True)
        scratch.rename(inputs)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--geolife", type=Path, help="its Data folder, for the mode rows")
    parser.add_argument("--rows", default="", help="only those whose name has this pattern")
    parser.add_argument("--sizes", nargs="+", choices=list(MAPS), default=list(MAPS))
    parser.add_argument("--only", choices=["commands", "calls"])
    options = parser.parse_args()

    prepare_inputs(options)
    use_caches(options.folder / "caches")
    with_modes = (options.folder / "inputs" / "small-geolife").exists()
    rows = [
        row
        for row in ROWS
        if re.search(options.rows, row.name) and (with_modes or "{geolife}" not in row.command)
    ]
    if options.only != "calls":
        shutil.rmtree(options.folder / "caches", ignore_errors=True)
        package = Path(find_spec("waylore").origin).parent
        subprocess.run([sys.executable, "-m", "compileall", "-q", package], check=True)
        print_table("Command", rows, command_runner, options)
    if options.only != "commands":
        print_table("Python call", [row for row in rows if row.call], call_runner, options)


if __name__ == "__main__":
    main()
