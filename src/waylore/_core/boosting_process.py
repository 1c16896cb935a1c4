"""Runs LightGBM in a process of its own, which is kept for the next job.

LightGBM, PyTorch and scikit-learn each load an OpenMP runtime, and on macOS two of them in one
process crash it. `multiprocessing` will not do: it imports the user's script, and PyTorch with it.
"""

import atexit
import os
import pickle
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable
from contextlib import suppress
from importlib.metadata import files
from multiprocessing.spawn import get_executable
from pathlib import Path
from typing import IO, Any, cast

from waylore.errors import UnavailableError

_PROGRAM = Path(__file__).with_name("boosting_worker.py")
_NO_OPENMP = re.compile(r"libg?omp\b|Could not find module .*lib_lightgbm\.dll")
_INSTALL = {
    "darwin": "`brew install libomp`",
    "win32": "`winget install Microsoft.VCRedist.2015+.x64`",
    "linux": "`apt-get install libgomp1` on Debian or Ubuntu, or `dnf install libgomp` on Fedora",
}


class _Trainer:
    """A process that takes one job at a time."""

    def __init__(self, spare_openmp: Path | None = None) -> None:
        self._folder, environment = None, None
        if spare_openmp:
            self._folder = tempfile.TemporaryDirectory(prefix="waylore-openmp-")
            environment = _lend(spare_openmp, Path(self._folder.name))
        pipe = subprocess.PIPE
        self._process = subprocess.Popen(
            [get_executable(), "-P", _PROGRAM],
            stdin=pipe,
            stdout=pipe,
            stderr=subprocess.DEVNULL,
            env=environment,
        )
        self._jobs = cast(IO[bytes], self._process.stdin)
        self._replies = cast(IO[bytes], self._process.stdout)
        pickle.dump(list(map(str, sys.path)), self._jobs)

    def is_running(self) -> bool:
        return self._process.poll() is None

    def train(self, job: dict[str, Any], on_round: Callable[[], object]) -> str:
        """Afterwards the process waits for another job, or is ended if this one failed."""
        try:
            reply = self._ask(job, on_round)
        except BaseException:
            self.close()
            raise
        _idle.append(self)
        return reply

    def _ask(self, job: dict[str, Any], on_round: Callable[[], object]) -> str:
        with suppress(OSError):  # the process has ended, which the reading shows
            pickle.dump(job, self._jobs, protocol=5)
            self._jobs.flush()
        try:
            while (reply := pickle.load(self._replies)) is None:
                on_round()
        except (EOFError, pickle.UnpicklingError):
            raise UnavailableError(
                f"The process that trains with LightGBM ended with code {self._process.wait()}. "
                "If memory ran out, fit on fewer trips."
            ) from None
        if isinstance(reply, Exception):
            raise reply
        return str(reply)

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
        self._replies.close()
        with suppress(OSError):
            self._jobs.close()
        if self._folder:
            self._folder.cleanup()


_idle: list[_Trainer] = []


def train_apart(job: dict[str, Any], on_round: Callable[[], object]) -> str:
    """The text of the model that LightGBM trains for a job of `boosting_worker.py`."""
    for start in (_idle_or_new, lambda: _Trainer(_bundled_openmp())):
        try:
            return start().train(job, on_round)
        except OSError as error:
            if not _NO_OPENMP.search(str(error)):
                raise
    remedy = _INSTALL.get(sys.platform, _INSTALL["linux"])
    raise UnavailableError(f"Training needs the system's OpenMP library. Install it with {remedy}.")


def _idle_or_new() -> _Trainer:
    with suppress(IndexError):
        while not (trainer := _idle.pop()).is_running():
            trainer.close()
        return trainer
    return _Trainer()


def _bundled_openmp() -> Path | None:
    """The OpenMP runtime in scikit-learn's wheel for Linux or macOS. LightGBM's has none."""
    found = (file for file in files("scikit-learn") or () if re.match(r"libg?omp\b", file.name))
    return next((Path(str(file.locate())) for file in found), None)


def _lend(openmp: Path, folder: Path) -> dict[str, str]:
    """An environment in which the loader finds this runtime under the system's name for it."""
    name, variable = "libgomp.so.1", "LD_LIBRARY_PATH"
    if sys.platform == "darwin":
        name, variable = "libomp.dylib", "DYLD_LIBRARY_PATH"
    (folder / name).symlink_to(openmp)
    folders = filter(None, [str(folder), os.environ.get(variable)])
    return os.environ | {variable: os.pathsep.join(folders)}


@atexit.register
def _close_idle() -> None:
    while _idle:
        _idle.pop().close()
