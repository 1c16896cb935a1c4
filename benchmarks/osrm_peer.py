"""OSRM's programs, from the `osrm` folder of the wheel `osrm-bindings`."""

import json
import os
import shutil
import socket
import subprocess
import sys
import time
from contextlib import contextmanager

import psutil

_LIMITS = "--max-table-size 10000 --max-matching-size 5000"


def run(package, step, *arguments):
    """The output of `osrm-STEP`, on one thread."""
    command = [package / "bin" / f"osrm-{step}", "--threads", "1", *arguments]
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


def prepared(package, map_file, folder):
    """The map for cars with contraction hierarchies, which `folder` keeps with their CPU time."""
    base, record = folder / "map.osrm", folder / "seconds.json"
    if not record.exists():
        folder.mkdir(parents=True, exist_ok=True)
        copy, start_s = shutil.copyfile(map_file, folder / "map.osm.pbf"), sum(os.times()[2:4])
        run(package, "extract", "-p", package / "share" / "profiles" / "car.lua", copy)
        run(package, "contract", base)
        record.write_text(json.dumps(round(sum(os.times()[2:4]) - start_s, 1)))
    print(f"OSRM's preparation: {record.read_text()} s")
    return base


@contextmanager
def routed(package, base, algorithm="ch"):
    """`osrm-routed` on one thread and a free port of 127.0.0.1. Yields the process and the port."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    flags = f"--ip 127.0.0.1 --port {port} --threads 1 -a {algorithm} {_LIMITS} --verbosity NONE"
    process = psutil.Popen([package / "bin" / "osrm-routed", *flags.split(), base])
    try:
        while not any(link.status == psutil.CONN_LISTEN for link in process.net_connections()):
            if process.poll() is not None:
                sys.exit("OSRM did not start.")
            time.sleep(0.1)
        yield process, port
    finally:
        process.terminate()
        process.wait()
