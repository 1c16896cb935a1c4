"""Atomic writes of files and folders.

Output is made in a hidden scratch folder beside its target, so that a rename is atomic. In it,
`new` holds what is being written and `old` what was moved aside. The run that writes holds `lock`,
which the system frees however the run ends.
"""

import ctypes
import errno
import hashlib
import json
import os
import platform
import re
import shutil
import sys
import tempfile
import time
import zlib
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Literal, TypeAlias

from filelock import FileLock

from waylore.errors import InputError, OutputError, WayloreError

PathLike: TypeAlias = str | os.PathLike[str]
Content: TypeAlias = Literal["matches", "an analysis", "a model"]

_RECEIPT = ".waylore.json"
"""Marks a folder as Waylore's output, and lists its kind and the files that Waylore wrote."""

_PREFIX = ".waylore-scratch-"
_HOST_PREFIX = f"{_PREFIX}{zlib.crc32(platform.node().encode()):08x}-"
_STAGING = re.compile(rf"{re.escape(_PREFIX)}[\w-]+[/\\]new[/\\]")
_OTHER_HOST_AGE_S = 7 * 86_400
"""Another machine's lock may not be visible here, so its scratch folder is kept this long."""
_EMPTY_AGE_S = 60
"""An empty scratch folder is kept this long, as its run may be about to lock it."""
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_NO_SYNC = (errno.EINVAL, errno.EACCES, errno.EBADF, errno.ENOTSUP)
"""The errors by which a system says that it cannot sync this kind of file."""


def as_path(path: object, what: str) -> Path:
    """A caller's path, with ~ expanded."""
    if not isinstance(path, str | os.PathLike):
        raise InputError(f"The {what} must be a path; got {type(path).__name__}.")
    return Path(path).expanduser()


def file_digest(path: Path) -> str:
    """The SHA-256 of a file's content."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@contextmanager
def whole_file(path: PathLike) -> Iterator[Path]:
    """Yield a path to write to; the file takes the place of `path` only if the block succeeds."""
    with _staged_file(path) as (staged, target):
        yield staged
        _check_and_sync(staged)
        with suppress(OSError):  # a file that was private stays so
            shutil.copymode(target, staged)
        staged.replace(target)


@contextmanager
def whole_files(path: PathLike) -> Iterator[Path]:
    """As `whole_file`, with any files written beside that one. An empty file means a deletion.

    No system moves several files at once, so `path` is removed first and put back last.
    """
    with _staged_file(path) as (staged, target):
        yield staged
        _check_and_sync(*(files := list(staged.parent.iterdir())))
        (os.replace if files == [staged] else _move_in_steps)(staged, target)


@contextmanager
def whole_folder(path: PathLike, content: Content) -> Iterator[Path]:
    """Yield a folder to fill; it takes the place of `path` only if the block succeeds.

    It replaces only an empty folder, or Waylore's output of the same kind. Added files are kept.
    """
    target = check_folder(path, content)
    with _staged(target) as staged:
        staged.mkdir()
        yield staged
        receipt = {"content": content, "files": _files(staged)}
        (staged / _RECEIPT).write_text(json.dumps(receipt), encoding="utf-8")
        _keep_added_files(check_folder(path, content), staged)
        _check_and_sync(staged, *staged.rglob("*"))
        _move_folder(staged, target)


def temporary_file(name: str) -> AbstractContextManager[Path]:
    """A path among the system's temporary files. After a kill, the next run removes it."""
    return _staged(Path(tempfile.gettempdir(), name))


def check_folder(path: PathLike, content: Content) -> Path:
    """The full path of an output folder, or an error if Waylore may not replace what is there."""
    target = as_path(path, "output").resolve()
    sweep(target.parent)
    if target.is_file():
        raise OutputError(f"{path} is a file; name a folder to write.")
    if Path.cwd().is_relative_to(target):
        raise OutputError(f"{path} is, or holds, the current folder; name a folder inside it.")
    if os.path.ismount(target):
        raise OutputError(f"{path} is a disk or volume of its own; name a folder inside it.")
    if target.exists() and any(target.iterdir()):
        held, _ = _receipt(target)
        if held is None:
            raise OutputError(f"{path} holds files that Waylore did not write; name a new folder.")
        if held != content and (held, content) != ("matches", "an analysis"):  # includes matches
            raise OutputError(f"{path} holds {held}, which would be lost; name another folder.")
    return target


def own_files(files: list[Path]) -> set[Path]:
    """The files that Waylore wrote in any output folder that holds one of these."""
    folders = {
        above for folder in {path.parent for path in files} for above in (folder, *folder.parents)
    }
    marked = (folder for folder in folders if os.access(folder / _RECEIPT, os.R_OK))
    return {folder / name for folder in marked for name in _receipt(folder)[1]}


def _receipt(folder: Path) -> tuple[str | None, list[str]]:
    """The kind of output in a folder and its files, or (None, []) if it has no valid receipt."""
    try:
        receipt = json.loads((folder / _RECEIPT).read_text(encoding="utf-8"))
        return receipt["content"], receipt["files"]
    except (FileNotFoundError, ValueError, KeyError, TypeError):
        return None, []


@contextmanager
def _staged_file(path: PathLike) -> Iterator[tuple[Path, Path]]:
    target = Path(path).expanduser().resolve()
    if os.path.isdir(target):  # noqa: PTH112 (`is_dir` raises where it may not look)
        raise OutputError(f"{path} is a folder; name a file to write.")
    with _staged(target) as staged:
        yield staged, target


@contextmanager
def _staged(target: Path) -> Iterator[Path]:
    """Yield a path from which to move to the target. Any failure to write is an OutputError."""
    begun = False
    try:
        with _scratch_folder(target.parent) as folder:
            begun = True
            try:
                yield folder / target.name
            except Exception as error:
                # Each library has its own error for a full disk, and few say that this is why.
                if not isinstance(error, WayloreError):
                    _check_room(folder, 1 << 20)  # SQLite frees the space of a failed write
                raise
        _sync(target.parent)
    except Exception as error:
        if not isinstance(error, WayloreError) and (reason := _write_failure(error, begun)):
            raise OutputError(_final_names(f"Cannot write {target}: {reason}.")) from error
        raise


def _write_failure(error: Exception, begun: bool) -> str | None:
    """The system's message if writing the output failed, or None for any other error."""
    for reason in (*map(os.strerror, _NO_ROOM), "disk is full"):  # the last is SQLite's
        if reason in str(error):
            return f"{reason}. Make room, or write somewhere else"
    if isinstance(error, OSError):
        name = str(error.filename)
        if not begun or _final_names(name) != name:
            return error.strerror
    return None


def _check_and_sync(*staged: Path) -> None:
    """Check that finished files are complete, and flush them. GDAL hides some short writes."""
    _check_room(staged[0].parent, 4096)
    _sync(*(path for path in staged if not path.is_symlink()))


def _check_room(folder: Path, spare_bytes: int) -> None:
    """Raise the system's own error if a write in this scratch folder could have been cut short."""
    if sys.platform != "win32":
        import resource

        most = resource.getrlimit(resource.RLIMIT_FSIZE)[0]
        if most != resource.RLIM_INFINITY and any(
            path.lstat().st_size >= most for path in folder.rglob("*") if not path.is_dir()
        ):
            raise OSError(errno.EFBIG, os.strerror(errno.EFBIG))
    (folder.parent / "probe").write_bytes(os.urandom(spare_bytes))  # zeros may take no room


def _files(folder: Path) -> list[str]:
    found = (path for path in folder.rglob("*") if path.is_symlink() or path.is_file())
    return sorted(path.relative_to(folder).as_posix() for path in found)


def _added_files(folder: Path) -> set[str]:
    """The files that Waylore did not write. Retries if another run replaces the folder."""
    while folder.exists():
        with suppress(FileNotFoundError):
            before, files = _receipt(folder), _files(folder)
            if before == _receipt(folder):
                return set(files) - {_RECEIPT, *before[1]}
    return set()


def _keep_added_files(old: Path, new: Path) -> None:
    for name in _added_files(old):
        if (new / name).exists():
            raise OutputError(f"{old / name} was not written by this command; move it first.")
        (new / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy2(old / name, new / name, follow_symlinks=False)


@contextmanager
def _scratch_folder(folder: Path) -> Iterator[Path]:
    """Yield an empty folder from which files can be moved into `folder`."""
    folder.mkdir(parents=True, exist_ok=True)
    sweep(folder)
    scratch = Path(tempfile.mkdtemp(prefix=_HOST_PREFIX, dir=folder))
    try:
        with ExitStack() as held:
            with suppress(OSError, NotImplementedError):  # some file systems have no locks
                held.enter_context(FileLock(scratch / "lock", timeout=0))
            (scratch / "new").mkdir()
            yield scratch / "new"
    finally:
        _finish(scratch)
        shutil.rmtree(scratch, ignore_errors=True)


def sweep(folder: Path) -> None:
    """Remove the scratch folders of killed runs, and finish any move that they had begun."""
    with suppress(OSError):
        for scratch in folder.glob(f"{_PREFIX}*"):
            with suppress(OSError, NotImplementedError):  # a live run's lock raises TimeoutError
                if _is_old_enough(scratch):
                    with FileLock(scratch / "lock", timeout=0):
                        _finish(scratch)
                    shutil.rmtree(scratch, ignore_errors=True)  # its run may be removing it too


def _final_names(text: str) -> str:
    """The text, with each path in a scratch folder replaced by its final path."""
    return _STAGING.sub("", text)


def _sync(*paths: Path) -> None:
    """Flush files and folders to disk. On a network disk, only this may show that it is full."""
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


def _move_folder(staged: Path, target: Path) -> None:
    """Replace a folder, atomically if the file system can."""
    try:
        staged.rename(target)
    except OSError:
        if not target.is_dir():
            raise
        if not _exchange(staged, target):
            _move_in_steps(staged, target)


def _move_in_steps(staged: Path, target: Path) -> None:
    """Move `target` aside, then move the siblings of `staged` into place, then `staged` itself.

    So `target` is absent while old and new files are mixed. An empty sibling means a deletion.
    """
    scratch = staged.parents[1]
    (scratch / "old").mkdir()
    if target.exists():
        target.rename(scratch / "old" / target.name)
    else:
        (scratch / "old" / target.name).touch()
    _finish(scratch)


def _finish(scratch: Path) -> None:
    """Complete a move that `_move_in_steps` began, perhaps in a run that was killed."""
    for old in scratch.glob("old/*"):
        last, target = scratch / "new" / old.name, scratch.parent / old.name
        if last.exists() and not target.exists():
            for other in set(last.parent.iterdir()) - {last}:
                if other.stat().st_size:
                    other.replace(target.with_name(other.name))
                else:
                    target.with_name(other.name).unlink(missing_ok=True)
            last.rename(target)


def _is_old_enough(scratch: Path) -> bool:
    """Whether a free lock on this scratch folder would prove that its run has ended."""
    age_s = time.time() - scratch.stat().st_mtime
    if not scratch.name.startswith(_HOST_PREFIX):
        return age_s >= _OTHER_HOST_AGE_S
    return bool(set(scratch.iterdir()) - {scratch / "lock"}) or age_s >= _EMPTY_AGE_S


def _exchange(first: Path, second: Path) -> bool:
    """Swap two paths atomically. Returns False if the system or the file system cannot."""
    if sys.platform == "win32":
        return False
    system, one, other = ctypes.CDLL(None), bytes(first), bytes(second)
    current_folder, swap = -100, 2  # AT_FDCWD; RENAME_EXCHANGE, which is macOS's RENAME_SWAP
    if hasattr(system, "renameat2"):
        return not system.renameat2(current_folder, one, current_folder, other, swap)
    return hasattr(system, "renamex_np") and not system.renamex_np(one, other, swap)
