"""The hidden folder in which output is made, and the steps that put it in place.

It lies beside the output, so that a rename is atomic. `new` holds what is being written, and `old`
what has stepped aside for it. Its run holds `lock`, which the system frees however the run ends.
"""

import ctypes
import errno
import math
import os
import platform
import re
import shutil
import sys
import tempfile
import time
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

_PREFIX = ".waylore-scratch-"
_OURS = f"{_PREFIX}{zlib.crc32(platform.node().encode()):08x}-"
_STAGING = re.compile(rf"{re.escape(_PREFIX)}[\w-]+[/\\]new[/\\]")
_PATIENCE_S = 7 * 86_400
"""Before a folder is swept whose lock proves nothing, as another machine's may not."""
_STARTING_S = 60
"""Before an empty one is, whose run may be about to lock it."""
_NO_SYNC = (errno.EINVAL, errno.EACCES, errno.EBADF, errno.ENOTSUP)
"""How a system says that it does not sync this kind of file."""


@contextmanager
def staging(folder: Path) -> Iterator[Path]:
    """Yield an empty folder from which files can be moved into `folder`."""
    folder.mkdir(parents=True, exist_ok=True)
    sweep(folder)
    scratch = Path(tempfile.mkdtemp(prefix=_OURS, dir=folder))
    try:
        with (scratch / "lock").open("wb") as file:
            lock(file)
            (scratch / "new").mkdir()
            yield scratch / "new"
    finally:
        _finish(scratch)
        shutil.rmtree(scratch, ignore_errors=True)


def sweep(folder: Path) -> None:
    """Clear up after killed runs, and finish any move that one of them had begun."""
    with suppress(OSError):
        for scratch in folder.glob(f"{_PREFIX}*"):
            with suppress(OSError):
                if _is_abandoned(scratch):
                    _finish(scratch)
                    shutil.rmtree(scratch)


def final_names(text: str) -> str:
    """A text with each path in a scratch folder as it will be once it is in place."""
    return _STAGING.sub("", text)


def lock(file: BinaryIO, wait: bool = False) -> bool:
    """Lock a file until it is closed. `filelock` would add a tenth of a second to every command."""
    try:
        if sys.platform == "win32":
            import msvcrt

            file.seek(0)
            msvcrt.locking(file.fileno(), msvcrt.LK_LOCK if wait else msvcrt.LK_NBLCK, 1)
        else:
            import fcntl

            fcntl.flock(file, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
    except OSError:
        return False
    return True


def sync(*paths: Path) -> None:
    """Have files and folders on the disk. Over a network, only this may show that it is full."""
    for path in paths:
        try:
            handle = os.open(path, os.O_RDWR if sys.platform == "win32" else os.O_RDONLY)
            try:
                os.fsync(handle)
            finally:
                os.close(handle)
        except OSError as error:
            if error.errno not in _NO_SYNC:
                raise


def move_folder(staged: Path, target: Path) -> None:
    """Put a folder in another's place, in one step if the file system can."""
    try:
        staged.rename(target)
    except OSError:
        if not target.is_dir():
            raise
        if not _exchange(staged, target):
            move_in_steps(staged, target)


def move_in_steps(staged: Path, target: Path) -> None:
    """Move what is beside `staged`, then itself. While the rest is mixed, `target` is absent.

    An empty file beside it stands for one to remove.
    """
    scratch = staged.parents[1]
    (scratch / "old").mkdir()
    if target.exists():
        target.rename(scratch / "old" / target.name)
    else:
        (scratch / "old" / target.name).touch()
    _finish(scratch)


def _finish(scratch: Path) -> None:
    for old in scratch.glob("old/*"):
        last, target = scratch / "new" / old.name, scratch.parent / old.name
        if last.exists() and not target.exists():
            for other in set(last.parent.iterdir()) - {last}:
                if other.stat().st_size:
                    other.replace(target.with_name(other.name))
                else:
                    target.with_name(other.name).unlink(missing_ok=True)
            last.rename(target)


def _is_abandoned(scratch: Path) -> bool:
    patience_s: float = _PATIENCE_S
    if scratch.name.startswith(_OURS):
        patience_s = -math.inf if set(scratch.iterdir()) - {scratch / "lock"} else _STARTING_S
    if time.time() - scratch.stat().st_mtime < patience_s:
        return False
    try:  # to make the file would stop its run from removing the folder
        with (scratch / "lock").open("r+b") as file:
            return lock(file)
    except FileNotFoundError:
        return True


def _exchange(first: Path, second: Path) -> bool:
    """Swap two paths at once, where Linux or macOS and the file system can."""
    if sys.platform == "win32":
        return False
    system, one, other = ctypes.CDLL(None), bytes(first), bytes(second)
    current_folder, swap = -100, 2  # AT_FDCWD; RENAME_EXCHANGE, which is macOS's RENAME_SWAP
    if hasattr(system, "renameat2"):
        return not system.renameat2(current_folder, one, current_folder, other, swap)
    return hasattr(system, "renamex_np") and not system.renamex_np(one, other, swap)
