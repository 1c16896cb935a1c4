"""`waylore serve` as a process on a free loopback port. The benchmarks use it too."""

import os
import subprocess
import sys
import time
from contextlib import suppress

import psutil
import requests


class RunningServer:
    """`get` and `post` take a path. Each request has a connection of its own, so any worker may
    answer it."""

    def __init__(self, log_file, *flags, token=None):
        environment = {name: one for name, one in os.environ.items() if name != "WAYLORE_TOKEN"}
        self._log_file, self._token = log_file, token
        with log_file.open("w") as log:
            self.process = subprocess.Popen(
                [sys.executable, "-m", "waylore", "serve", "--port", "0", *map(str, flags)],
                env=environment | ({"WAYLORE_TOKEN": token} if token else {}),
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
            )
        line = self.process.stdout.readline()
        assert line.startswith("Serving at http://127.0.0.1:"), self.log
        self.url = line.split()[-1]
        self.port = int(self.url.rpartition(":")[2])

    def request(self, method, path, headers=None, **options):
        token = {"authorization": f"Bearer {self._token}"} if self._token else {}
        with requests.Session() as session:
            session.trust_env = False  # no proxy
            headers = token | (headers or {})
            return session.request(method, self.url + path, headers=headers, timeout=120, **options)

    def get(self, path, **options):
        return self.request("GET", path, **options)

    def post(self, path, **options):
        return self.request("POST", path, **options)

    @property
    def log(self):
        return self._log_file.read_text()

    @property
    def workers(self):
        found = []
        for child in psutil.Process(self.process.pid).children():
            with suppress(psutil.NoSuchProcess):
                if "--multiprocessing-fork" in child.cmdline():
                    found.append(child)
        return found

    def metric(self, series):
        """The value of a line of `/metrics`, or 0."""
        lines = (line.rpartition(" ") for line in self.get("/metrics").text.splitlines())
        return next((float(value) for name, _, value in lines if name == series), 0)

    def stop(self):
        self.process.terminate()
        self.process.communicate(timeout=60)


def wait_for(condition, most_s=120):
    deadline = time.monotonic() + most_s
    while not condition():
        assert time.monotonic() < deadline, "It never happened."
        time.sleep(0.05)
